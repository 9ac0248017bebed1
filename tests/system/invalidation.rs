//! `invalidate`: compiled frames that go on in the interpreter.

use testkit::Example;

use crate::support::{PLACES, Script, repeated};

#[test]
fn evacuation_is_exact_with_every_reclaimer_and_with_copied_stacks() {
    let example = Example::named("evacuate");
    let script = Script::new(&example.source);
    for mode in ["--verify", "--verify --reclaim stop-the-world", "--homes 2", "--debug-info"] {
        let (run, stats) = script.run_with_stats(&format!("{} {mode}", example.args));
        run.printed(&example.expected);
        assert_eq!(stats["bodies_invalidated"], 1, "{mode}");
    }
    script.run("1000 --reclaim off").printed("bodies of inside: 1\n3003000\n");
}

#[test]
fn frame_keeps_its_variables_and_half_evaluated_expressions_however_many() {
    for count in [3, 30, 100, 1500] {
        let variables = repeated(count, |i| format!("let v{i} = x * {i} + x; "));
        let sum = repeated(count, |i| format!("v{i} + "));
        let expected = 7 * count * (count + 1) / 2 + 100 * (7 + 5) + 9;
        for place in PLACES {
            Script::new(format!(
                "fn leave() {{ invalidate(f); reclaim(); print(versions(f)); return 5; }}
                 fn f(x) {{ {variables} let k = 9; let y = 100 * (x + leave()); return {sum} y + k; }}
                 fn test() {{ print(f(7)); }}
                 {place}"
            ))
            .run("--jit eager --verify")
            .printed(&format!("0\n{expected}\n"));
        }
    }
}

#[test]
fn variables_that_ride_through_a_poll_or_a_builtin_reach_the_interpreter() {
    for (count, wait) in [1, 5, 9].into_iter().flat_map(|count| [(count, ""), (count, "yield();")])
    {
        let variables = repeated(count, |i| format!("let v{i} = x + {i}; "));
        let steps = repeated(count, |i| format!("v{i} += {i} + 1; "));
        let checks = repeated(count, |i| format!("assert(v{i} == x + {i} + rounds * ({i} + 1)); "));
        Script::new(format!(
            "fn count(x, stop, out) {{
                {variables}
                let rounds = 0;
                send(out, 0);
                while !done(stop) {{ for i in 0..1000 {{ {steps} rounds += 1; {wait} }} }}
                {checks}
                send(out, 1);
             }}
             fn nothing() {{}}
             fn main() {{
                let stop = cont nothing();
                let out = chan(1);
                spawn count(100, stop, out);
                recv(out);
                sleep(5);
                invalidate(count);
                reclaim();
                resume(stop, 0);
                print(versions(count), recv(out));
             }}"
        ))
        .run("")
        .printed("0 1\n");
    }
}

#[test]
fn each_frame_goes_on_in_the_source_that_it_began_with() {
    Script::new(
        "fn f(x) { return suspend(0) + x; }
         fn g(x) { return suspend(0) * x; }
         fn main() {
            let old = cont f(10);
            resume(old, 0);
            redefine(f, g);
            let new = cont f(10);
            resume(new, 0);
            print(versions(f), invalidate(f), reclaim(), versions(f));
            print(resume(old, 3), resume(new, 3));
         }",
    )
    .run("--jit eager --verify")
    .printed("2 0 2 0\n13 30\n");
}

#[test]
fn loop_on_another_carrier_is_left_at_its_poll_and_a_spin_where_it_returns() {
    for wait in ["", "spin(1);"] {
        Script::new(format!(
            "fn count(started, n, out) {{
                let sum = 0;
                send(started, 0);
                let rounds = 0;
                while rounds < n {{ sum += 3; {wait} rounds += 1; }}
                send(out, sum);
             }}
             fn main(n) {{
                let started = chan(1);
                let out = chan(0);
                spawn count(started, n, out);
                recv(started);
                invalidate(count);
                reclaim();
                print(versions(count), recv(out) == 3 * n);
             }}"
        ))
        .run(if wait.is_empty() { "2000000" } else { "50" })
        .printed("0 1\n");
    }
}

#[test]
fn backtrace_has_each_frame_once_before_and_after_it_has_landed() {
    let run = Script::new(
        "fn inner(x) {\n invalidate(inner); invalidate(outer); reclaim();\n return 1 / x;\n}
         fn outer(x) {\n return inner(x) + 1;\n}
         fn main() { outer(0); }",
    )
    .run("--jit eager");
    let frames = Vec::from_iter(run.stderr.lines().filter(|line| line.contains("test.exu")));
    let [inner, outer, main] = frames[..] else { panic!("{run:#?}") };
    assert!(inner.contains("inner") && inner.contains("test.exu:3"), "{inner}");
    assert!(outer.contains("outer") && outer.contains("test.exu:6"), "{outer}");
    assert!(main.contains("main"), "{main}");
}

#[test]
fn function_of_the_same_name_shadows_the_built_in() {
    Script::new("fn invalidate(a, b) { return a + b; } fn main() { print(invalidate(1, 2)); }")
        .run("")
        .printed("3\n");
}

#[test]
fn full_cache_evicts_parked_bodies_only_when_asked_to() {
    let script = Script::new(
        "fn work(x) { return suspend(0) + x; }
         fn main() {
            let held = chan(100);
            let compiled = 0;
            for i in 0..100 {
                compiled += recompile(work);
                let k = cont work(i);
                resume(k, 0);
                send(held, k);
            }
            let sum = 0;
            for i in 0..100 { sum += resume(recv(held), 1); }
            print(compiled == 100, sum);
         }",
    );
    for mode in ["", "--reclaim stop-the-world"] {
        script.run(&format!("--code-cache 4KiB --verify {mode}")).printed("0 5050\n");
        script
            .run(&format!("--code-cache 4KiB --verify --evict-parked {mode}"))
            .printed("1 5050\n");
    }
}
