//! Every runtime error reads the same from compiled and interpreted code, wherever it happens.

use crate::support::{MODES, PLACES, Script, repeated};

/// The frames older than `test` in each of the [`PLACES`].
const OLDER: [&[&str]; 3] = [&["main"], &["task"], &["outer", "task"]];

/// Asserts that `statement` fails with `message` and the right backtrace. It may use `helpers`.
#[track_caller]
fn fails(helpers: &str, statement: &str, message: &str) {
    for (place, older) in PLACES.into_iter().zip(OLDER) {
        let script = Script::new(format!(
            "fn fault(zero) {{\n{statement}\nprint(0); }}\nfn test() {{ print(1);\nfault(0);\n}}\n\
             {place} {helpers}"
        ));
        let older: String =
            older.iter().map(|name| format!("  at {name} (test.exu:7)\n")).collect();
        let expected =
            format!("error: {message}\n  at fault (test.exu:2)\n  at test (test.exu:5)\n{older}");
        for mode in ["--jit off", "--jit eager --homes 2"] {
            let run = script.run(mode);
            assert_eq!(
                (run.status, &*run.stdout, &*run.stderr),
                (Some(1), "1\n", &*expected),
                "{mode}"
            );
        }
    }
}

#[test]
fn division_by_zero() {
    fails("", "let unused = 1 / zero;", "division by zero");
    fails("", "1 % 0;", "division by zero");
}

#[test]
fn failed_assertion() {
    fails("", "assert(zero);", "assertion failed");
    fails("", r#"assert(zero, "{why} \"not\"");"#, r#"assertion failed: {why} "not""#);
}

#[test]
fn integer_that_names_nothing() {
    fails("", "send(1, 1);", "1 is not a live channel");
    fails("", "resume(-1, 0);", "-1 is not a live continuation");
    fails("", "zero();", "0 is not a live function");
    fails("", "free(7);", "7 is not a live channel or continuation");
}

#[test]
fn handle_of_another_kind() {
    fails("", "recv(fault);", "function 1 is not a live channel");
    fails("", "compile(fault + 1000);", "function 1001 is not a live function");
    fails("", "let f = fault + (1 << 40); spawn f(0);", "function 1 is not a live function");
    fails("", "done(fault);", "function 1 is not a live continuation");
    fails("", "free(fault);", "function 1 is not a live channel or continuation");
}

#[test]
fn stale_handle_does_not_reach_the_slots_next_tenant() {
    for (statements, kind) in [
        ("let c = chan(1); free(c); let next = chan(1); send(c, 1);", "channel"),
        ("let c = chan(1); free(c); free(c);", "channel"),
        ("let k = cont main(); free(k); let next = cont main(); done(k);", "continuation"),
        ("let k = cont main(); free(k); free(k);", "continuation"),
    ] {
        let script = Script::new(format!("fn main() {{ {statements} }}"));
        for mode in MODES {
            script.run(mode).failed(1, &format!("{kind} 1 is not a live {kind}"));
        }
    }
}

#[test]
fn wrong_argument_count_through_a_variable() {
    for call in ["f(1, 2);", "spawn f(1, 2);", "cont f(1, 2);"] {
        fails("", &format!("let f = fault; {call}"), "`fault` takes 1 argument, but was given 2");
    }
    fails(
        "",
        "redefine(fault, test);",
        "cannot redefine `fault`, of arity 1, as `test`, of arity 0",
    );
}

#[test]
fn misused_continuation() {
    fails(
        "fn nothing() {}",
        "let k = cont nothing(); resume(k, 0); resume(k, 0);",
        "cannot resume a continuation that has finished",
    );
    let parker = "fn park(ready) { send(ready, 0); recv(chan(0)); } fn host(k) { resume(k, 0); }";
    let parked = "let ready = chan(0); let k = cont park(ready); spawn host(k); recv(ready);";
    let in_use = "a continuation that is running or parked within a task";
    fails(parker, &format!("{parked} resume(k, 0);"), &format!("cannot resume {in_use}"));
    fails(parker, &format!("{parked} free(k);"), &format!("cannot free {in_use}"));
}

#[test]
fn continuation_cannot_resume_itself() {
    let script = Script::new(
        "fn own() { resume(suspend(0), 0); } fn main() { let k = cont own(); resume(k, 0); resume(k, k); }",
    );
    for mode in MODES {
        script.run(mode).failed(1, "cannot resume a continuation that is running");
    }
}

#[test]
fn suspend_outside_a_continuation() {
    for place in &PLACES[..2] {
        let script = Script::new(format!("fn test() {{ suspend(1); }}\n{place}"));
        for mode in MODES {
            script
                .run(mode)
                .failed(1, "`suspend` outside a continuation\n  at test (test.exu:1)\n");
        }
    }
}

#[test]
fn channel_with_waiters_cannot_be_freed() {
    // One carrier runs `waiter` until it parks before it runs `freer`.
    let script = Script::new(
        "fn freer(c) { free(c); }
         fn waiter(c) { spawn freer(c); recv(c); }
         fn main() { spawn waiter(chan(0)); recv(chan(0)); }",
    );
    for mode in MODES {
        let run = script.run(&format!("--carriers 1 {mode}"));
        run.failed(1, "cannot free a channel that has waiters\n  at freer (test.exu:1)\n");
    }
}

#[test]
fn bad_channel_capacity() {
    fails("", "chan(-1);", "a channel's capacity is -1, outside the limits of 0 to 1073741824");
}

#[test]
fn handle_freed_while_another_task_uses_it_is_an_error() {
    for (make, use_it) in [("chan(1)", "send(h, 1); recv(h);"), ("cont forever()", "resume(h, 0);")]
    {
        let script = Script::new(format!(
            "fn forever() {{ while 1 {{ suspend(0); }} }}
             fn user(h, ready) {{ {use_it} send(ready, 0); while 1 {{ {use_it} }} }}
             fn main() {{
                let h = {make};
                let ready = chan(1);
                spawn user(h, ready);
                recv(ready);
                free(h);
                while 1 {{ free({make}); }}
             }}"
        ));
        for mode in MODES {
            let run = script.run(mode);
            run.failed(
                1,
                if run.stderr.contains("at user") { "is not a live" } else { "cannot free" },
            );
        }
    }
}

#[test]
fn stack_overflow_reads_the_same_at_any_depth() {
    for (place, older) in PLACES.into_iter().zip(OLDER) {
        let script = Script::new(format!(
            "fn leaf(n) {{ return twig(n); }} fn twig(n) {{ return n; }}
             fn ping(n) {{ leaf(n);
                return 1 + pong(n); }}
             fn pong(n) {{ return 1 + ping(n + 1); }}
             fn test() {{ ping(0); }}\n{place}"
        ));
        let older: String =
            older.iter().map(|name| format!("  at {name} (test.exu:6)\n")).collect();
        let expected = format!(
            "error: stack overflow: the limit is 16 MiB
  ... the recursion goes on; each place is shown once
  at pong (test.exu:4)\n  at ping (test.exu:3)\n  at test (test.exu:5)\n{older}"
        );
        for mode in ["--jit off", "--jit auto"] {
            let run = script.run(mode);
            assert_eq!((run.status, run.stderr), (Some(1), expected.clone()));
        }
    }
}

#[test]
fn frames_larger_than_a_guard_page_overflow_cleanly() {
    let lets = repeated(9000, |i| format!("let v{i} = n;"));
    let script = Script::new(format!(
        "fn big(n) {{ {lets} big(n); }} fn test() {{ big(1); }}\n{}",
        PLACES[2]
    ));
    for mode in ["--jit off", "--jit eager"] {
        script.run(mode).failed(1, "stack overflow");
    }
}

#[test]
fn registers_left_by_the_scheduler_are_not_taken_for_frames() {
    // An optimised build passes some of these zeros through the frame pointer's register.
    let script = Script::new(
        "fn bad(a, b, c, d, e) { 1 / a; }
         fn host(a, b, c, d, e) { resume(cont bad(a, b, c, d, e), 0); }
         fn main() { spawn host(0, 0, 0, 0, 0); recv(chan(0)); }",
    );
    let expected = "error: division by zero\n  at bad (test.exu:1)\n  at host (test.exu:2)\n";
    assert_eq!(script.run("--jit off").stderr, expected);
}

#[test]
fn long_backtraces_are_folded_and_cut() {
    let script = Script::new(
        "fn even(n) { if n { odd(n - 1); } same(500); }
         fn odd(n) { even(n - 1); }
         fn same(n) { assert(n);
            same(n - 1); }
         fn main() { even(1000); }",
    );
    let interpreted = script.run("--jit off");
    interpreted.failed(1, "  at same (test.exu:3)\n  at same (test.exu:4), 500 times\n  at even");
    interpreted.failed(1, "\n  ... 964 more\n");
    for mode in MODES {
        assert_eq!(script.run(mode).stderr, interpreted.stderr);
    }
}

#[test]
fn error_in_a_task_ends_main_whatever_it_is_doing() {
    let forever = 1_000_000_000;
    for waiting in [
        "while 1 {}".to_owned(),
        "recv(chan(0));".to_owned(),
        format!("sleep({forever});"),
        format!("block({forever});"),
        format!("spin({forever});"),
    ] {
        let script = Script::new(format!(
            "fn bad() {{ sleep(5); assert(0); }} fn wait() {{ {waiting} }}
             fn main() {{ spawn bad(); resume(cont wait(), 0); print(1); }}"
        ));
        for mode in ["--jit off", "--jit eager"] {
            let run = script.run(mode);
            run.failed(1, "assertion failed\n  at bad (test.exu:1)\n");
            assert_eq!(run.stdout, "");
        }
    }
}
