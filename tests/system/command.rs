//! The command line, exit statuses, statistics and the ways a run is cut short.

use std::io::{BufRead, BufReader};
use std::process::Child;

use crate::support::{Finished, Script};

const SUM: &str = "fn main(a, b) { print(a + b); }";

#[test]
fn arguments_may_be_negative_and_mix_with_options() {
    let script = Script::new(SUM);
    script.run("-5 2").printed("-3\n");
    script.run("--jit off -9223372036854775808 --carriers=1 -1").printed("9223372036854775807\n");
}

#[test]
fn sizes_and_durations_take_the_usual_spellings() {
    let script = Script::new(SUM);
    for size in ["65536", "64KiB", "64k", "64KB", "1MiB", "1.5mb", "1GiB"] {
        script.run(&format!("1 2 --code-cache {size}")).printed("3\n");
    }
    for duration in ["1ms", "500us", "500µs", "2s", "0.5s", "1min", "0", "500years"] {
        script.run(&format!("1 2 --recompile-every {duration}")).printed("3\n");
    }
}

#[test]
fn bad_usage_is_status_two_and_runs_nothing() {
    let script = Script::new(SUM);
    for (args, message) in [
        ("", "Usage"),
        ("run missing.exu", "cannot read missing.exu"),
        ("check .", "cannot read ."),
        ("run test.exu 1", "`main` takes 2 arguments, but was given 1"),
        ("run test.exu 1 two", "invalid value 'two'"),
        ("run test.exu 1 9223372036854775808", "too large"),
        ("run test.exu 1 2 --jit sometimes", "possible values: auto, eager, off"),
        ("run test.exu 1 2 --code-cache lots", "--code-cache"),
        ("run test.exu 1 2 --code-cache 1TiB", "limits of 1024 to 1073741824"),
        ("run test.exu 1 2 --recompile-every 5", "unit"),
        ("run test.exu 1 2 --carriers 0", "carriers is 0, outside the limits of 1 to 1024"),
        ("run test.exu 1 2 --carriers 100000", "limits of 1 to 1024"),
        ("run test.exu 1 2 --homes 1", "homes is 1"),
        ("run test.exu 1 2 --stats-json missing/stats.json", "cannot write missing/stats.json"),
    ] {
        let run = Finished::of(&mut script.exuvia(args));
        run.failed(2, message);
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn statistics_count_what_happened() {
    let script = Script::new(
        "fn f(out) { send(out, 0); }
         fn main() {
            let out = chan(0);
            compile(f);
            recompile(f);
            recompile(f);
            reclaim();
            recompile(f);
            spawn f(out);
            recv(out);
         }",
    );
    let (run, stats) = script.run_with_stats("--stats");
    run.printed("");
    let counts = ["tasks_spawned", "bodies_compiled", "bodies_retired", "bodies_freed", "cycles"];
    assert_eq!(counts.map(|key| stats[key]), [1, 4, 3, 2, 1]);
    assert!(stats["stacks_walked"] > 0 && stats["code_bytes_peak"] > 0, "{stats:?}");
    assert!(stats["pause_p99_ns"] <= stats["pause_max_ns"], "{stats:?}");
    assert!(run.stderr.contains("4 compiled, 3 retired, 2 freed"), "{}", run.stderr);
}

#[test]
fn stopping_a_busy_carrier_counts_as_a_pause() {
    let (run, stats) = Script::new(
        "fn busy(ready) { send(ready, 0); while 1 {} }
         fn f() {}
         fn main() {
            let ready = chan(1);
            spawn busy(ready);
            recv(ready);
            for i in 0..20 { recompile(f); reclaim(); sleep(1); }
         }",
    )
    .run_with_stats("--reclaim stop-the-world");
    run.printed("");
    assert!(stats["pause_p99_ns"] > 0, "{stats:?}");
}

#[test]
fn statistics_are_written_after_an_error() {
    let script = Script::new("fn main() { compile(main); assert(0); }");
    let (run, stats) = script.run_with_stats("");
    run.failed(1, "assertion failed");
    assert_eq!(stats["bodies_compiled"], 1);
}

/// Starts a program, and waits for its first line.
fn started(script: &Script) -> Child {
    let mut child = script.command("--stats-json stats.json").spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "1\n");
    child
}

#[test]
fn closed_pipe_ends_the_run_quietly() {
    let script =
        Script::new("fn talk() { while 1 { print(1); } } fn main() { spawn talk(); talk(); }");
    let mut child = started(&script);
    drop(child.stdout.take());
    let run = Finished::from(child.wait_with_output().unwrap());
    assert_eq!((run.status, &*run.stderr), (Some(141), ""));
    assert_eq!(script.stats().unwrap()["tasks_spawned"], 1);
}

#[test]
fn ctrl_c_ends_the_run_quietly() {
    for waiting in ["while 1 {}", "sleep(1_000_000_000);", "spin(1_000_000_000);"] {
        let script = Script::new(format!(
            "fn wait() {{ {waiting} }} fn main() {{ spawn wait(); print(1); wait(); }}"
        ));
        let child = started(&script);
        // SAFETY: `kill` has no preconditions, and the child has not been waited for.
        unsafe { libc::kill(child.id().cast_signed(), libc::SIGINT) };
        let run = Finished::from(child.wait_with_output().unwrap());
        assert_eq!((run.status, &*run.stderr), (Some(130), ""));
        assert_eq!(script.stats().unwrap()["tasks_spawned"], 1);
    }
}

#[test]
fn full_disk_is_an_error_that_names_the_cause() {
    let script = Script::new(SUM);
    let full = std::fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
    Finished::of(script.command("1 2").stdout(full)).failed(1, "cannot write the output: No space");
}
