//! Live reload through the library.

use std::io;
use std::time::Duration;

use exuvia::{Error, Jit, Vm};

use crate::live::{dump_with, eventually, program, vm, while_running};

#[track_caller]
fn reload(vm: &Vm, source: &str) -> String {
    vm.reload(program(source)).unwrap().to_string()
}

#[test]
fn reload_tells_changes_of_code_from_changes_of_place() {
    let vm = vm(
        "fn a() { return b(); }\nfn b() { return 1; }\nfn c() {}\nfn main() { return a(); }",
        |_| (),
    );
    let source = "fn b() { return d(); } fn a() { return b(); } // swapped\n\
                  fn d() { return 2; }\n\nfn main() { return a(); }";
    assert_eq!(reload(&vm, source), "redefined `b`; added `d`; deleted `c`");
    assert_eq!(reload(&vm, source), "nothing changed");
    let source = format!("fn c() {{}}\n{source}");
    assert_eq!(reload(&vm, &source), "added `c`; moved `b`, `a`, `d` and `main`");
    assert_eq!(vm.run(&[], &mut io::sink()).unwrap(), 2);
}

#[test]
fn changed_arity_changes_nothing() {
    let vm = vm("fn a() { return 1; } fn b() {} fn main() { return a(); }", |_| ());
    let refused = vm.reload(program("fn new() {} fn a() { return 2; } fn b(x) {} fn main() {}"));
    assert!(matches!(refused, Err(Error::Arity { old: 0, new: 1, .. })), "{refused:?}");
    assert_eq!(
        reload(&vm, "fn new(x) {} fn a() { return 1; } fn b() {} fn main() { return a(); }"),
        "added `new`"
    );
    assert_eq!(vm.run(&[], &mut io::sink()).unwrap(), 1);
}

#[test]
fn backtrace_tells_old_frames_from_new_and_a_deleted_function_still_runs() {
    let old = "fn main() { while !go() { sleep(1); } gone(); }
        fn gone() { fail(0); }
        fn fail(x) { 1 / x; }
        fn go() {}";
    let new = "\n\n\n\nfn fail(x) { 1 / x; }\nfn go() { return 1; }\nfn main() {}";
    for jit in [Jit::Off, Jit::Eager] {
        let vm = vm(old, |options| options.jit = jit);
        let ended = while_running(&vm, || {
            dump_with(&vm, "main sleeps");
            assert_eq!(reload(&vm, new), "redefined `go` and `main`; deleted `gone`; moved `fail`");
        });
        let expected = "division by zero
  at fail (test.exu:5)
  at gone (test.exu:2 before a reload)
  at main (test.exu:1 before a reload)";
        assert_eq!(ended.unwrap_err().to_string(), expected);
    }
}

#[test]
fn redefined_function_follows_its_source_until_it_is_edited_itself() {
    let source = |gap, f, g| {
        format!(
            "{gap}fn f() {{ return {f}; }} fn g() {{ return {g}; }}
             fn main() {{ redefine(f, g); while f() == 2 {{ sleep(1); }} return f(); }}"
        )
    };
    for (f, g) in [(1, 7), (7, 2)] {
        let vm = vm(&source("", 1, 2), |_| ());
        let ended = while_running(&vm, || {
            dump_with(&vm, "main sleeps");
            assert_eq!(reload(&vm, &source("\n", 1, 2)), "moved `f`, `g` and `main`");
            reload(&vm, &source("\n", f, g));
        });
        assert_eq!(ended.unwrap(), 7);
    }
}

/// `check` and `answer` change together, and `hold` keeps the text of an old assertion in use.
#[test]
fn under_constant_reloads_new_code_never_calls_old_and_old_frames_stay_whole() {
    let source = |n: usize| {
        format!(
            r#"fn check() {{ assert(answer() >= {n}); }} fn answer() {{ return {n}; }}
               fn hold(c) {{ recv(c); assert(0, "text {n}"); }}
               fn checker() {{ while 1 {{ check(); }} }}
               fn main() {{
                 let c = chan(0);
                 while answer() < 1 {{ sleep(1); }}
                 spawn hold(c); spawn checker();
                 while answer() < 40 {{ block(1); }}
                 send(c, 0); recv(c);
               }}"#
        )
    };
    for jit in [Jit::Off, Jit::Eager] {
        let vm = vm(&source(0), |options| {
            (options.jit, options.verify) = (jit, true);
            options.recompile_every = Some(Duration::from_millis(1));
        });
        let ended = while_running(&vm, || {
            reload(&vm, &source(1));
            dump_with(&vm, "`hold` waits");
            (2..=40).for_each(|n| _ = reload(&vm, &source(n)));
        });
        let Err(Error::Runtime(error)) = ended else { panic!("{ended:?}") };
        assert!(error.message.ends_with("text 1"), "{error}");
    }
}

#[test]
fn old_code_is_held_by_a_parked_task_and_freed_unasked_once_it_ends() {
    let source = |worker, go| {
        format!(
            "fn worker(c) {{ recv(c); return {worker}; }} fn go() {{ return {go}; }}
             fn main() {{
                let c = chan(0); spawn worker(c);
                while !go() {{ sleep(1); }}
                send(c, 0); sleep(1_000_000_000);
             }}"
        )
    };
    let vm = vm(&source(1, 0), |options| options.jit = Jit::Eager);
    let ended = while_running(&vm, || {
        dump_with(&vm, "`worker` waits");
        reload(&vm, &source(2, 0));
        eventually(|| vm.stats().cycles, |&cycles| cycles > 0);
        dump_with(&vm, "`worker` version 1, by 1 task of `worker`");
        reload(&vm, &source(2, 1));
        eventually(|| vm.dump().unwrap(), |dump| dump.retired.is_empty());
        vm.interrupt();
    });
    assert!(matches!(ended, Err(Error::Interrupted)));
}
