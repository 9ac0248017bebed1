//! Channels, continuations, time and the built-ins that manage code.

use crate::support::{PLACES, Script, prints_everywhere, prints_in_all_modes};

#[test]
fn channels_keep_order_and_capacity() {
    prints_everywhere(
        "fn produce(c, n) { for i in 0..n { send(c, i); } }
         fn test() {
            let c = chan(3);
            produce(c, 3);
            print(recv(c), recv(c), recv(c));
            for capacity in 0..3 {
                let c = chan(capacity);
                spawn produce(c, 200);
                for i in 0..200 { assert(recv(c) == i); }
                free(c);
            }
            send(c, 1);
            print(free(c));
         }",
        "0 1 2\n0\n",
    );
}

#[test]
fn waiters_are_served_in_order() {
    // On one carrier, the next sender cannot start until this one has parked.
    Script::new(
        "fn sender(c, i, all) { if i < 4 { spawn sender(c, i + 1, all); } else { spawn last(all); } send(c, i); }
         fn last(all) { send(all, 0); }
         fn main() {
            let c = chan(0);
            let all = chan(0);
            compile(sender);
            spawn sender(c, 0, all);
            recv(all);
            print(recv(c), recv(c), recv(c), recv(c), recv(c));
         }",
    )
    .run("--carriers 1")
    .printed("0 1 2 3 4\n");
}

#[test]
fn continuations_pass_values_both_ways() {
    prints_everywhere(
        "fn echo(x) { let a = suspend(x); let b = suspend(a + 1); return a * b; }
         fn test() {
            let k = cont echo(1);
            print(done(k), resume(k, 99), resume(k, 6), done(k), resume(k, 7), done(k));
            free(k);
            free(cont echo(2));
            let suspended = cont echo(3);
            resume(suspended, 0);
            free(suspended);
         }",
        "0 1 7 0 42 1\n",
    );
}

#[test]
fn suspend_leaves_only_the_innermost_continuation() {
    prints_everywhere(
        "fn inner(c) { suspend(recv(c)); sleep(1); return recv(c); }
         fn middle(c) { let k = cont inner(c); suspend(10 + resume(k, 0)); return 20 + resume(k, 0); }
         fn feed(c) { send(c, 1); send(c, 2); }
         fn test() {
            let c = chan(0);
            let k = cont middle(c);
            spawn feed(c);
            print(resume(k, 0), resume(k, 0));
         }",
        "11 22\n",
    );
}

#[test]
fn any_task_may_resume_a_continuation_next() {
    prints_in_all_modes(
        "fn count() { let n = 0; while 1 { n += 1; yield(); suspend(n); } }
         fn step(k, out) { send(out, resume(k, 0)); }
         fn main() {
            let k = cont count();
            let out = chan(0);
            for i in 0..50 {
                spawn step(k, out);
                assert(recv(out) + 1 == resume(k, 0));
            }
            print(resume(k, 0));
         }",
        "101\n",
    );
}

#[test]
fn waits_last_at_least_as_long_as_asked() {
    prints_everywhere(
        "fn test() {
            let t0 = nanos();
            sleep(3);
            let t1 = nanos();
            block(3);
            let t2 = nanos();
            spin(3);
            print(t1 - t0 >= 3_000_000, t2 - t1 >= 3_000_000, nanos() - t2 >= 3_000_000);
            print(sleep(-1), block(-1), spin(-1), sleep(0));
         }",
        "1 1 1\n0 0 0 0\n",
    );
}

#[test]
fn main_is_carrier_zero_and_tasks_run_on_the_others() {
    Script::new(
        "fn where() { return carrier(); }
         fn task(out) { send(out, resume(cont where(), 0)); }
         fn main() {
            let out = chan(0);
            for i in 0..100 { spawn task(out); }
            for i in 0..100 { let n = recv(out); assert(1 <= n && n <= 3); }
            print(carrier(), resume(cont where(), 0));
         }",
    )
    .run("--carriers 3")
    .printed("0 0\n");
}

#[test]
fn redefinition_reaches_every_later_call() {
    prints_everywhere(
        "fn f(n) { if n { redefine(f, g); return 100 + f(0); } return 1; }
         fn g(n) { return 2; }
         fn h(n) { return 3; }
         fn test() {
            let value = f;
            let unstarted = cont f(0);
            print(f(1), value(0), resume(unstarted, 0));
            redefine(g, h);
            redefine(f, g);
            print(f(0), g(0));
            redefine(f, f);
            print(f(0));
         }",
        "102 2 2\n2 3\n1\n",
    );
}

#[test]
fn no_call_runs_old_source_after_redefine_returns() {
    prints_in_all_modes(
        "fn f() { return 0; }
         fn one() { return 1; }
         fn two() { return 2; }
         fn meddle() { while 1 { recompile(f); f(); yield(); } }
         fn main() {
            spawn meddle();
            for i in 0..15 {
                redefine(f, one);
                assert(f() == 1);
                redefine(f, two);
                assert(f() == 2);
            }
            print(f());
         }",
        "2\n",
    );
}

const LIFE_CYCLE: &str = "
    fn f() {}
    fn test() {
        print(versions(f), compile(f), compile(f), versions(f));
        print(recompile(f), recompile(f), versions(f));
        print(reclaim(), versions(f), reclaim());
    }";

#[test]
fn bodies_are_counted_retired_and_freed() {
    for place in PLACES {
        let script = Script::new(format!("{LIFE_CYCLE}\n{place}"));
        script.run("").printed("0 1 1 1\n1 1 3\n2 1 0\n");
        script.run("--jit eager --verify").printed("0 1 1 1\n1 1 3\n2 1 0\n");
        script.run("--reclaim stop-the-world --verify").printed("0 1 1 1\n1 1 3\n2 1 0\n");
        script.run("--reclaim off").printed("0 1 1 1\n1 1 3\n0 3 0\n");
        script.run("--jit off").printed("0 0 0 0\n0 0 0\n0 0 0\n");
    }
}

#[test]
fn jit_modes_compile_when_they_say() {
    let script = Script::new(
        "fn straight() {}
         fn looping() { while 0 {} }
         fn main() {
            straight();
            looping();
            print(versions(straight), versions(looping));
            for i in 0..10000 { straight(); }
            print(versions(straight));
         }",
    );
    script.run("--jit auto").printed("0 1\n1\n");
    script.run("--jit eager").printed("1 1\n1\n");
    script.run("--jit off").printed("0 0\n0\n");
}

#[test]
fn only_compiled_frames_hold_a_body() {
    let script = Script::new(
        "fn work() { suspend(0); }
         fn main() {
            let interpreted = cont work();
            resume(interpreted, 0);
            compile(work);
            recompile(work);
            print(reclaim());
            let compiled = cont work();
            resume(compiled, 0);
            recompile(work);
            print(reclaim(), reclaim());
            free(compiled);
            print(reclaim());
         }",
    );
    script.run("--verify").printed("1\n0 0\n1\n");
    script.run("--verify --reclaim stop-the-world").printed("1\n0 0\n1\n");
}

#[test]
fn chain_of_two_thousand_continuations_parks_whole() {
    let script = Script::new(
        "fn deeper(n) { if n { return 1 + resume(cont deeper(n - 1), 0); } yield(); }
         fn test() { print(deeper(2000)); }
         fn main() { let out = chan(0); spawn task(out); recv(out); }
         fn task(out) { send(out, test()); }",
    );
    script.run("--jit eager --recompile-every 1ms --verify").printed("2000\n");
}
