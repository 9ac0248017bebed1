//! `--profile`.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::{Finished, Script};

/// `heavy` does three times the work of `light`, in the same loop. They take turns often, so that a
/// change in the machine's speed touches both, and for a varying time, so that the turns cannot fall
/// into step with the sampler.
const THREE_TO_ONE: &str = "\
fn heavy(n) { let x = 1; for i in 0..n { x = x * 3 + i / 7; } return x; }
fn light(n) { let x = 1; for i in 0..n { x = x * 3 + i / 7; } return x; }
fn main(millis) {
    let n = 1;
    while nanos() < millis * 1000000 {
        n = (n * 75 + 74) % 65537;
        heavy(3 * n);
        light(n);
    }
}";

const CONSTANT_RECOMPILATION: &str =
    "--jit eager --code-cache 64KiB --recompile-every 1ms --profile-rate 1000";

/// The lines of a `.folded` file: each stack's frames, oldest first, and its samples.
struct Folded(Vec<(String, u64)>);

impl Folded {
    fn read(script: &Script) -> Self {
        let text = std::fs::read_to_string(script.path("out.folded")).unwrap();
        let parse = |line: &str| {
            let (stack, samples) = line.rsplit_once(' ').unwrap();
            (stack.to_owned(), samples.parse().unwrap())
        };
        Self(text.lines().map(parse).collect())
    }

    fn of(script: &Script, args: &str) -> Self {
        script.run(&format!("{args} --profile out.folded")).success();
        Self::read(script)
    }

    fn samples(&self, counts: impl Fn(&str) -> bool) -> u64 {
        self.0.iter().filter(|(stack, _)| counts(stack)).map(|(_, samples)| samples).sum()
    }

    /// The stack with the most samples among those that contain `part`.
    #[track_caller]
    fn hottest_with(&self, part: &str) -> &str {
        let stacks = self.0.iter().filter(|(stack, _)| stack.contains(part));
        let hottest = stacks.max_by_key(|(_, samples)| samples);
        &hottest.unwrap_or_else(|| panic!("no {part} in {:?}", self.0)).0
    }
}

/// Some tens of milliseconds of CPU time however loaded the machine is, on one line.
const BURN: &str = "fn burn() { for i in 0..500000 { nanos(); } }";

#[test]
fn stack_has_names_and_lines_through_nested_continuations() {
    let script = Script::new(format!(
        "{BURN}
        fn inner() {{ burn(); }}
        fn outer() {{
            resume(cont inner(), 0);
        }}
        fn task(out) {{ send(out, resume(cont outer(), 0)); }}
        fn main() {{ let out = chan(0); spawn task(out); recv(out); }}"
    ));
    for (jit, expected) in [
        ("off", "task:6;outer:4;inner:2;burn:1"),
        ("eager", "task:6_[j];outer:4_[j];inner:2_[j];burn:1_[j]"),
        ("auto", "task:6;outer:4;inner:2;burn:1_[j]"),
    ] {
        let profile = Folded::of(&script, &format!("--jit {jit} --profile-rate 1000"));
        assert_eq!(profile.hottest_with("burn"), expected);
    }
}

#[test]
fn sample_keeps_its_name_after_its_address_is_reused() {
    // The body of `first` is freed just before `second`, which is as long, is compiled.
    let source = format!(
        "{}\n{}\nfn nothing() {{}}
        fn main() {{ first(); redefine(first, nothing); reclaim(); second(); print(versions(first)); }}",
        BURN.replace("burn", "first"),
        BURN.replace("burn", "second"),
    );
    let script = Script::new(source);
    script.run("--jit eager --profile-rate 1000 --profile out.folded").printed("1\n");
    let profile = Folded::read(&script);
    assert_eq!(profile.hottest_with("first"), "main:4_[j];first:1_[j]");
    assert_eq!(profile.hottest_with("second"), "main:4_[j];second:2_[j]");
}

#[test]
fn deep_stack_keeps_its_youngest_frames() {
    let script = Script::new(format!(
        "{BURN}\nfn down(n) {{ if n {{ down(n - 1); }} else {{ burn(); }} }}\nfn main() {{ down(5000); }}"
    ));
    let expected = format!("[older frames];{}burn:1_[j]", "down:2_[j];".repeat(127));
    let profile = Folded::of(&script, "--jit eager --profile-rate 1000");
    assert_eq!(profile.hottest_with("burn"), expected);
}

/// Runs [`THREE_TO_ONE`] until `split` gives enough milliseconds of `heavy` and
/// `light` to judge by. A loaded machine gives fewer in the same wall time.
fn assert_three_to_one(file: &str, split: impl Fn(&Script) -> [f64; 2]) {
    let script = Script::new(THREE_TO_ONE);
    let mut total = [0.0; 2];
    while total[0] + total[1] < 2000.0 {
        let args = format!("2500 {CONSTANT_RECOMPILATION} --profile {file}");
        let (finished, stats) = script.run_with_stats(&args);
        finished.success();
        assert!(stats["bodies_freed"] > 0, "{stats:?}");
        let [heavy, light] = split(&script);
        assert!(heavy > 0.0);
        total = [total[0] + heavy, total[1] + light];
    }
    // At least 200 ticks of the slowest kernel clock; the bounds are five standard deviations out.
    let share = total[0] / (total[0] + total[1]);
    assert!((0.6..0.9).contains(&share), "{total:?}");
}

#[test]
fn known_split_survives_constant_recompilation() {
    assert_three_to_one("out.folded", |script| {
        let profile = Folded::read(script);
        assert_eq!(profile.hottest_with("heavy"), "main:7_[j];heavy:1_[j]");
        assert_eq!(profile.samples(|stack| stack.contains("main:8_[j];heavy")), 0);
        assert_eq!(profile.samples(|stack| stack.contains("main:7_[j];light")), 0);
        ["heavy", "light"].map(|name| profile.samples(|stack| stack.contains(name)) as f64)
    });
}

#[test]
#[ignore = "needs go"]
fn go_tool_pprof_shows_the_known_split() {
    assert_three_to_one("out.pb.gz", |script| {
        let mut pprof = Command::new("go");
        pprof.args(["tool", "pprof", "-top", "-unit=ms"]).arg(script.path("out.pb.gz"));
        let top = Finished::of(&mut pprof);
        ["heavy", "light"].map(|name| {
            let row = top.success().lines().find(|row| row.ends_with(name));
            let flat = row.and_then(|row| row.trim_start().split_once("ms"));
            flat.unwrap_or_else(|| panic!("no {name}: {top:#?}")).0.parse().unwrap()
        })
    });
}

#[test]
fn profiling_changes_no_result_of_a_busy_scheduler() {
    let args = "10000 --homes 2 --recompile-every 1ms --verify --profile-rate 10000";
    let script = Script::example("skynet");
    script.run(&format!("{args} --profile out.svg")).printed("49995000\n");
    let svg = std::fs::read_to_string(script.path("out.svg")).unwrap();
    let page = roxmltree::Document::parse(&svg).unwrap();
    assert!(page.descendants().any(|node| node.text() == Some("test.exu")));
}

#[test]
fn profile_is_written_after_a_runtime_error_or_a_deadlock() {
    for (ending, message) in [("assert(0, \"boom\");", "boom"), ("recv(chan(0));", "deadlock")] {
        let script = Script::new(format!("{BURN}\nfn main() {{ burn(); {ending} }}"));
        script.run("--profile out.folded --profile-rate 1000").failed(1, message);
        assert_eq!(Folded::read(&script).hottest_with("burn"), "main:2;burn:1_[j]");
    }
}

#[test]
fn profile_is_written_after_ctrl_c() {
    let script = Script::new(format!("{BURN}\nfn main() {{ burn(); print(1); sleep(200000); }}"));
    let mut run = script.command("--profile out.folded --profile-rate 1000").spawn().unwrap();
    BufReader::new(run.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: the process is our child, and has not been waited for.
    unsafe { libc::kill(run.id() as i32, libc::SIGINT) };
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert_eq!(Folded::read(&script).hottest_with("burn"), "main:2;burn:1_[j]");
}

#[test]
fn bad_profile_options_are_refused_before_the_run() {
    let script = Script::new("fn main() { print(1); }");
    for (args, message) in [
        ("--profile out.txt", "must end in .pb.gz, .folded or .svg"),
        ("--profile missing/out.svg", "cannot write missing/out.svg"),
        ("--profile out.svg --profile-rate 0", "the profile rate is 0"),
        ("--profile out.svg --profile-rate 10001", "limits of 1 to 10000"),
        ("--profile-rate 10", "--profile <FILE>"),
    ] {
        let finished = script.run(args);
        finished.failed(2, message);
        assert_eq!(finished.stdout, "");
    }
}

#[test]
fn refused_timer_is_an_error_that_names_the_call() {
    let forbid_timers = || {
        let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is valid for the call. Each timer counts as a pending signal.
        unsafe { libc::setrlimit(libc::RLIMIT_SIGPENDING, &none) };
        Ok(())
    };
    let script = Script::new("fn main() {}");
    let mut command = script.command("--profile out.svg");
    // SAFETY: `setrlimit` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(forbid_timers) };
    let refused = Finished::of(&mut command);
    refused.failed(1, "timer_create failed");
    refused.failed(1, "ulimit -i");
}

#[test]
fn empty_profile_comes_with_a_warning() {
    let run = Script::new("fn main() {}").run("--profile out.folded --profile-rate 1");
    run.failed(0, "warning: the profile is empty");
}
