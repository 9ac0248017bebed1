//! Programs written to crash, hang or corrupt the VM, beyond the plain errors and limits.

use crate::support::{MODES, Script, prints_in_all_modes, repeated};

#[test]
fn forged_handle_of_an_unused_slot_or_a_later_generation_names_nothing() {
    for forgery in [
        "send(chan(1) + 1, 0);",
        "free(chan(1) + 1);",
        "let c = chan(1); free(c); free(c + (1 << 26));",
        "resume(cont main() + 1, 0);",
        "let k = cont main(); free(k); resume(k + (1 << 26), 0);",
        "let k = cont main(); free(k ^ (1 << 60));",
    ] {
        Script::new(format!("fn main() {{ {forgery} }}")).run("").failed(1, "is not a live");
    }
}

#[test]
fn only_one_of_many_tasks_frees_a_handle() {
    for make in ["chan(1)", "cont main()"] {
        let script = Script::new(format!(
            "fn rival(h, start) {{ recv(start); free(h); print(1); }}
             fn main() {{
                let h = {make};
                let start = chan(8);
                for i in 0..8 {{ spawn rival(h, start); }}
                for i in 0..8 {{ send(start, 0); }}
                recv(chan(0));
             }}"
        ));
        for mode in MODES {
            let run = script.run(&format!("--carriers 4 {mode}"));
            run.failed(1, "is not a live");
            assert!(run.stdout.lines().count() <= 1, "{run:#?}");
        }
    }
}

/// No task here runs long enough to be preempted: each hands its carrier to the next.
#[test]
fn endless_relays_of_short_tasks_starve_nobody() {
    for relay in ["spawn heir();", "let c = chan(0); spawn give(c); spawn take(c);"] {
        let script = Script::new(format!(
            "fn heir() {{ spawn heir(); }}
             fn give(c) {{ while 1 {{ send(c, 0); }} }}
             fn take(c) {{ while 1 {{ recv(c); }} }}
             fn answer(out) {{ sleep(1); yield(); send(out, 42); }}
             fn start(out) {{ spawn answer(out); for i in 0..3 {{ {relay} }} }}
             fn main() {{ let out = chan(0); spawn start(out); print(recv(out)); }}"
        ));
        for mode in MODES {
            script.run(&format!("--carriers 1 {mode}")).printed("42\n");
        }
    }
}

#[test]
fn long_chain_of_continuations_parks_and_returns_through_retired_code() {
    prints_in_all_modes(
        "fn link(depth) {
            if depth { return resume(cont link(depth - 1), 0) + 1; }
            recompile(link);
            yield();
            reclaim();
            sleep(1);
         }
         fn task(out) { send(out, link(300)); }
         fn main() { let out = chan(0); spawn task(out); print(recv(out)); }",
        "300\n",
    );
}

#[test]
fn compiler_and_reclaimer_run_on_the_last_of_a_stack() {
    let locals = repeated(16_000, |i| format!("let v{i} = n;"));
    let nest = format!("{}x{}", "(x * ".repeat(100), " + 1)".repeat(100));
    // About 120 of these frames fit, so it compiles only in the last few.
    let run = Script::new(format!(
        "fn nest(x) {{ return {nest}; }}
         fn dive(n) {{ {locals} if n > 110 {{ print(recompile(nest)); reclaim(); }} dive(n + 1); }}
         fn main() {{ dive(0); }}"
    ))
    .run("--verify");
    run.failed(1, "stack overflow");
    assert!(run.stdout.starts_with("1\n"), "{run:#?}");
}

#[test]
fn values_continuations_sleepers_and_deep_stacks_run_out_of_memory_cleanly() {
    for source in [
        "fn main() { let c = chan(1 << 30); while 1 { send(c, 1); } }",
        "fn main() { while 1 { cont main(); } }",
        "fn doze() { sleep(1 << 40); } fn main() { while 1 { spawn doze(); } }",
        "fn dive(n, c) { if n { dive(n - 1, c); } recv(c); }
         fn main() { compile(dive); while 1 { spawn dive(50_000, chan(0)); sleep(1); } }",
    ] {
        Script::new(source).run("--homes 2 --max-memory 40MiB").failed(1, "limit");
    }
}
