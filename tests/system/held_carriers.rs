//! Cycles get past a carrier that is held in `spin` or `block`, and keep the body that called it.

use crate::support::{Finished, Script};

#[test]
fn held_carrier_keeps_its_body_and_delays_no_cycle() {
    for wait in ["spin", "block"] {
        let script = Script::new(format!(
            "fn hold(ready) {{ send(ready, 0); {wait}(1_000_000_000); }}
             fn other() {{}}
             fn main() {{
                 let ready = chan(1);
                 compile(hold);
                 compile(other);
                 spawn hold(ready);
                 recv(ready);
                 recompile(hold);
                 recompile(other);
                 print(reclaim(), versions(hold), versions(other));
             }}"
        ));
        script.run("--verify").printed("1 2 1\n");
        script.run("--verify --reclaim stop-the-world").printed("1 2 1\n");
    }
}

#[test]
fn reclaim_gets_past_a_spinning_task_and_keeps_the_body_that_it_is_in() {
    // The program ends while the task still spins. Waiting for it would outlast the cycle's deadline.
    let script = Script::new(
        r#"
        fn spinner(ready) { send(ready, 0); spin(200000); print("the spin ended"); }
        fn bystander() { return 1; }
        fn main() {
            compile(bystander);
            let ready = chan(1);
            spawn spinner(ready);
            recv(ready);
            recompile(spinner);
            recompile(bystander);
            for round in 0..3 {
                reclaim();
                print(versions(spinner), versions(bystander));
                sleep(20);
            }
        }"#,
    );
    for reclaimer in ["concurrent", "stop-the-world", "concurrent --verify"] {
        script.run(&format!("--jit eager --reclaim {reclaimer}")).printed("2 1\n2 1\n2 1\n");
    }
}

#[test]
fn caller_of_a_spin_runs_on_afterwards_and_is_then_freed() {
    let script = Script::new(
        r#"
        fn spinner(events) { send(events, 1); spin(2000); return 42; }
        fn task(events) { send(events, resume(cont spinner(events), 0)); }
        fn main() {
            let events = chan(1);
            spawn task(events);
            recv(events);
            recompile(spinner);
            for round in 0..10 { reclaim(); }
            print(recv(events));
            while versions(spinner) > 1 { reclaim(); }
        }"#,
    );
    let runs = ["concurrent", "stop-the-world"].map(|reclaimer| {
        script.command(&format!("--jit eager --reclaim {reclaimer}")).spawn().unwrap()
    });
    for run in runs {
        Finished::from(run.wait_with_output().unwrap()).printed("42\n");
    }
}
