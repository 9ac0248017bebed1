//! The dump of all stacks: on `SIGQUIT`, on a deadlock and through the library.

use std::io;

use exuvia::dump::{Activity, Owner};
use exuvia::{Error, Jit};

use crate::live::{Live, dump_with, vm, while_running};
use crate::support::{MODES, Script};

const STUCK: &str = "fn giver(c) { sleep(5); send(c, 1); }
    fn taker(c) { resume(cont middle(c), 0); }
    fn middle(c) { resume(cont take(c), 0); }
    fn take(c) { recv(c); }
    fn pause() { suspend(0); }
    fn main() {
        let a = chan(0); let b = chan(0); let c = chan(0);
        spawn giver(a);
        for i in 0..3 { spawn taker(b); }
        resume(cont pause(), 0);
        let unstarted = cont pause();
        resume(cont take(c), 0);
    }";

#[test]
fn deadlock_shows_every_stack_through_its_continuations() {
    let expected = "error: deadlock: every task is waiting
main waits to receive from channel 3
  at take (test.exu:4), TIER
  at main (test.exu:12), TIER, resuming the continuation above
1 task of `giver` waits to send on channel 1
  at giver (test.exu:1), TIER
3 tasks of `taker` wait to receive from channel 2
  at take (test.exu:4), TIER
  at middle (test.exu:3), TIER, resuming the continuation above
  at taker (test.exu:2), TIER, resuming the continuation above
1 continuation is suspended
  at pause (test.exu:5), TIER
1 continuation has not started
carriers 1 and 2 are idle
no retired body is held
";
    let script = Script::new(STUCK);
    for (mode, tier) in [("--jit off", "interpreted"), ("--jit eager", "version 1")] {
        for homes in ["", "--homes 2"] {
            let run = script.run(&format!("--carriers 2 {mode} {homes}"));
            assert_eq!((run.status, run.stderr), (Some(1), expected.replace("TIER", tier)));
        }
    }
    for mode in MODES {
        script.run(mode).failed(1, "1 task of `giver` waits to send on channel 1\n  at giver");
    }
}

#[test]
fn tasks_on_channels_of_their_own_are_one_group() {
    let run = Script::new(
        "fn stuck() { recv(chan(0)); } fn main() { for i in 0..50000 { spawn stuck(); } stuck(); }",
    )
    .run("--jit eager");
    run.failed(1, "50000 tasks of `stuck` wait to receive from channels ");
    run.failed(1, " and 49997 others\n  at stuck (test.exu:1), version 1\n");
    assert!(run.stderr.lines().count() < 10, "{}", run.stderr);
}

#[test]
fn many_different_stacks_and_versions_fit_a_screen_and_none_goes_uncounted() {
    let source = "fn dive(ready, n) { if n { dive(ready, n - 1); } send(ready, 0); recv(chan(0)); }
        fn main() {
            let ready = chan(0);
            for n in 0..60 { spawn dive(ready, n); recv(ready); recompile(dive); }
            recv(ready);
        }";
    let ended = vm(source, |options| options.jit = Jit::Eager).run(&[], &mut io::sink());
    let Err(Error::Deadlock(dump)) = ended else { panic!("{ended:?}") };
    let (brief, full) = (dump.to_string(), format!("{dump:#}"));
    assert!(brief.lines().count() < 25, "{brief}");
    assert!(brief.contains("\n57 tasks of `dive` wait to receive from channels "), "{brief}");
    assert!(
        brief.contains(", with 57 other stacks\n") && brief.ends_with("  ... 52 more"),
        "{brief}"
    );
    assert_eq!(full.matches("\n1 task of `dive`").count(), 60);
    assert!(full.contains("at dive (test.exu:1), version 60, 60 times"), "{full}");
    assert!(full.ends_with("`dive` version 60, by 1 task of `dive`"), "{full}");
}

#[test]
fn sigquit_shows_each_activity_and_the_program_goes_on() {
    let script = Script::new(
        "fn sleeper(ready) { send(ready, 0); sleep(1_000_000_000); }
         fn blocker(ready) { send(ready, 0); block(1_000_000_000); }
         fn spinner(ready) { send(ready, 0); resume(cont burn(), 0); }
         fn burn() { spin(1_000_000_000); }
         fn late() {}
         fn main() {
            let ready = chan(1);
            spawn sleeper(ready); recv(ready);
            spawn blocker(ready); recv(ready);
            spawn spinner(ready); recv(ready);
            spawn late();
            print(1);
            sleep(1_000_000_000);
         }",
    );
    for (mode, tier) in [("off", "interpreted"), ("eager", "version 1")] {
        let mut live = Live::start(&script, &format!("--carriers 3 --jit {mode}"));
        live.prints("1");
        let parts = [
            &format!("dump of all stacks:\nmain sleeps\n  at main (test.exu:13), {tier}\n"),
            &format!("1 task of `sleeper` sleeps\n  at sleeper (test.exu:1), {tier}\n"),
            "1 task of `blocker` blocks carrier ",
            "1 task of `spinner` runs on carrier ",
            &format!("  at burn (test.exu:4), {tier}\n  at spinner (test.exu:3), {tier}, resuming"),
            " is idle\n",
        ];
        live.dump_with(&parts);
        live.dump_with(&parts);
        live.signal(libc::SIGTERM);
        assert_eq!(live.end(), (Some(143), String::new()));
    }
}

#[test]
fn spin_is_dumped_even_without_interrupts_and_so_are_the_tasks_that_it_holds_up() {
    let source = "fn late() {}
        fn spinner(ready) { send(ready, 0); spin(1_000_000_000); }
        fn main() { let ready = chan(1); spawn spinner(ready); recv(ready); spawn late(); send(chan(0), 0); }";
    let vm = vm(source, |options| (options.carriers, options.interrupts) = (1, false));
    let ended = while_running(&vm, || {
        let dump = dump_with(
            &vm,
            "main waits to send on channel 2
  at main (test.exu:3), interpreted
1 task of `late` has not started
1 task of `spinner` runs on carrier 1
  at spinner (test.exu:2), interpreted
no retired",
        );
        assert!(dump.idle_carriers.is_empty());
        vm.interrupt();
    });
    assert!(matches!(ended, Err(Error::Interrupted)));
}

#[test]
fn retired_bodies_name_their_holders() {
    let source = "fn wait(ready) { send(ready, 0); recv(chan(0)); }
        fn unused() {}
        fn main() {
            let ready = chan(0);
            for i in 0..40 { spawn wait(ready); recv(ready); }
            compile(unused); recompile(unused); recompile(wait); recompile(main);
            recv(ready);
        }";
    let ended = vm(source, |options| options.jit = Jit::Eager).run(&[], &mut io::sink());
    let Err(Error::Deadlock(dump)) = ended else { panic!("{ended:?}") };
    let text = dump.to_string();
    let held = "still held:\n  `main` version 1, by main\n  `wait` version 1, by 40 tasks of `wait`\n1 retired body (";
    assert!(text.contains(held) && text.ends_with("for the next cycle to free"), "{text}");

    let wait = &dump.groups[dump.retired[1].holders[0]];
    assert_eq!((&wait.owner, wait.activity), (&Owner::Task("wait".into()), Activity::Receiving));
    assert_eq!((wait.count, wait.places.len()), (40, 40));
}

#[test]
fn each_dump_of_a_busy_program_counts_every_task_once() {
    let source = "fn inner(c) { while 1 { suspend(recv(c)); } }
        fn taker(c) { let k = cont inner(c); while 1 { resume(k, 0); } }
        fn giver(c) { while 1 { send(c, 1); yield(); } }
        fn main() { for i in 0..10 { let c = chan(0); spawn taker(c); spawn giver(c); } recv(chan(0)); }";
    let vm = vm(source, |options| {
        (options.homes, options.verify) = (Some(2), true);
        options.recompile_every = Some(std::time::Duration::from_millis(1));
    });
    assert_eq!(vm.dump().unwrap().groups, []);
    let ended = while_running(&vm, || {
        dump_with(&vm, "main waits");
        for _ in 0..30 {
            let dump = vm.dump().unwrap();
            let tasks = dump.groups.iter().filter(|group| matches!(group.owner, Owner::Task(_)));
            assert_eq!(tasks.clone().map(|group| group.count).sum::<usize>(), 20, "{dump:#}");
            let takers = tasks.filter(|group| group.activity == Activity::Receiving);
            for taker in takers {
                let frames = taker.backtrace.frames().iter().map(|frame| &*frame.function);
                assert_eq!(Vec::from_iter(frames), ["inner", "taker"], "{dump:#}");
            }
        }
        vm.interrupt();
    });
    assert!(matches!(ended, Err(Error::Interrupted)));
    assert!(vm.dump().unwrap().groups.iter().all(|group| group.owner != Owner::Main));
}
