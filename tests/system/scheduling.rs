//! Preemption, deadlock and the end of the program.

use crate::support::{MODES, Script, prints_in_all_modes, repeated};

#[test]
fn neither_loops_nor_recursion_starve_other_tasks() {
    let script = Script::new(
        "fn looper() { while 1 {} }
         fn tree(n) { if n { tree(n - 1); tree(n - 1); } }
         fn nested() { resume(cont looper(), 0); }
         fn answer(out) { sleep(1); yield(); send(out, 42); }
         fn main() {
            let out = chan(0);
            spawn looper();
            spawn tree(100);
            spawn nested();
            sleep(20);
            spawn answer(out);
            print(recv(out));
         }",
    );
    for mode in MODES {
        script.run(&format!("--carriers 1 {mode}")).printed("42\n");
    }
}

#[test]
fn task_that_takes_a_slice_to_copy_home_still_gets_turns() {
    let locals = repeated(1000, |i| format!("let v{i} = 0; "));
    // On one carrier, one continuation finishes each time `work` is preempted and loses its home.
    let script = Script::new(format!(
        "fn rival() {{ while 1 {{ yield(); }} }}
         fn nothing() {{}}
         fn finisher(first) {{ for k in first..first + 40 {{ resume(k, 0); yield(); }} }}
         fn work(first) {{
            spawn finisher(first);
            let wasted = 0;
            for k in first..first + 40 {{
                let steps = 0;
                while !done(k) {{ steps += 1; }}
                wasted += steps < 2;
            }}
            return wasted;
         }}
         fn deep(n, first) {{ {locals} if n {{ return deep(n - 1, first); }} return work(first); }}
         fn task(first, out) {{ send(out, deep(1500, first)); }}
         fn main() {{
            let first = cont nothing();
            for i in 1..40 {{ assert(cont nothing() == first + i); }}
            let out = chan(0);
            for i in 0..4 {{ spawn rival(); }}
            spawn task(first, out);
            assert(recv(out) < 10, \"turns ended at their first step\");
         }}"
    ));
    script.run("--carriers 1 --homes 2 --jit off").printed("");
}

#[test]
fn work_on_the_way_back_from_a_recursion_is_preempted() {
    let work = repeated(300, |i| format!("x = x / d + {i}; "));
    // Between its two resumes the worker makes no call and goes round no loop.
    let script = Script::new(format!(
        "fn nothing() {{}}
         fn back(n, d, bottom) {{
            if n == 0 {{ return resume(bottom, 0); }}
            let x = back(n - 1, d, bottom);
            {work}
            return x;
         }}
         fn worker(n, bottom, top) {{ let x = back(n, 3, bottom); resume(top, x); }}
         fn watcher(bottom, top, out) {{
            while !done(bottom) {{ yield(); }}
            let turns = 0;
            while !done(top) {{ turns += 1; yield(); }}
            send(out, turns);
         }}
         fn main(n) {{
            let bottom = cont nothing();
            let top = cont nothing();
            let out = chan(0);
            spawn watcher(bottom, top, out);
            spawn worker(n, bottom, top);
            print(recv(out) > 1);
         }}"
    ));
    script.run("200000 --carriers 1 --jit eager").printed("1\n");
    script.run("10000 --carriers 1 --jit off").printed("1\n");
}

#[test]
fn preempted_loop_keeps_its_registers() {
    let sum = "fn sum(seed, out) {
        let a = seed; let b = 1; let c = 2; let d = 3; let e = 4; let f = 5; let g = 6;
        let h = 7; let j = 8; let k = 9; let l = 10; let m = 11; let n = 12;
        for i in 0..20_000_000 {
            a += i; b += a; c += b; d += c; e += d; f += e; g += f;
            h += g; j += h; k += j; l += k; m += l; n += m;
        }
        send(out, n);
    }";
    let main = "fn main() {
        let out = chan(1);
        sum(1, out);
        let expected = recv(out);
        for i in 0..3 { spawn sum(1, out); }
        for i in 0..3 { print(recv(out) == expected); }
    }";
    let script = Script::new(format!("{sum}{main}"));
    script.run("--carriers 2 --homes 2 --recompile-every 5ms").printed("1\n1\n1\n");
}

#[test]
fn cycle_reaches_a_task_that_only_loops() {
    let script = Script::new(
        "fn looper(ready) { send(ready, 0); while 1 {} }
         fn other() {}
         fn main() {
            let ready = chan(1);
            spawn looper(ready);
            recv(ready);
            compile(other);
            recompile(looper);
            recompile(other);
            print(reclaim(), versions(looper));
         }",
    );
    script.run("--verify").printed("1 2\n");
    script.run("--verify --reclaim stop-the-world").printed("1 2\n");
}

#[test]
fn program_ends_with_main_whatever_the_tasks_do() {
    let for_ever = ["sleep", "block", "spin"].map(|wait| format!("{wait}({});", i64::MAX));
    for busy in for_ever.iter().map(String::as_str).chain(["while 1 {}", "recv(chan(0));"]) {
        prints_in_all_modes(
            &format!(
                "fn busy(ready) {{ send(ready, 0); {busy} }}
                 fn main() {{ let ready = chan(1); spawn busy(ready); print(recv(ready)); return 7; }}"
            ),
            "0\n",
        );
    }
}

#[test]
fn lines_from_many_tasks_stay_whole() {
    prints_in_all_modes(
        r#"fn talk(out) { for i in 0..50 { print("a", 1, "b", 2); } send(out, 0); }
           fn main() {
            let out = chan(0);
            for i in 0..8 { spawn talk(out); }
            for i in 0..8 { recv(out); }
           }"#,
        &"a 1 b 2\n".repeat(400),
    );
}

#[test]
fn main_can_deadlock_alone_or_after_the_last_task_ends() {
    for source in [
        "fn main() { send(chan(0), 1); }",
        "fn brief() { block(5); } fn main() { spawn brief(); recv(chan(1)); }",
    ] {
        Script::new(source).run("").failed(1, "deadlock");
    }
}

#[test]
fn task_in_block_leaves_its_home_to_the_tasks_that_share_it() {
    let script = Script::new(
        "fn waiter(gate, out) { send(out, 0); send(out, recv(gate)); }
         fn blocker(out) { send(out, 0); block(1_000_000_000); }
         fn nested(out) { resume(cont blocker(out), 0); }
         fn main() {
            let gate = chan(0);
            let out = chan(1000);
            for i in 0..300 { spawn waiter(gate, out); }
            for i in 0..300 { recv(out); }
            spawn blocker(out);
            spawn nested(out);
            recv(out);
            recv(out);
            sleep(20);
            for i in 0..300 { send(gate, 1); }
            let woken = 0;
            for i in 0..300 { woken += recv(out); }
            print(woken);
         }",
    );
    for options in ["--carriers 3", "--carriers 3 --homes 2 --recompile-every 1ms --verify"] {
        assert_eq!(script.run(options).success(), "300\n");
    }
}
