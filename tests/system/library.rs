//! `exuvia` as a library.

use std::io::{self, Write};

use exuvia::{Error, Jit, Options, Program, Vm};

fn vm(source: &str, configure: impl FnOnce(&mut Options)) -> Vm {
    let mut options = Options::default();
    options.carriers = 2;
    configure(&mut options);
    Vm::new(Program::parse("test.exu", source).unwrap(), options).unwrap()
}

#[test]
fn run_gives_the_value_of_main_and_writes_to_the_callers_writer() {
    let vm = vm("fn main(a, b) { print(a, b); return a * b; }", |_| ());
    let mut output = Vec::new();
    assert!(matches!(vm.run(&[1], &mut output), Err(Error::Arguments { arity: 2, given: 1, .. })));
    assert_eq!(vm.run(&[6, 7], &mut output).unwrap(), 42);
    assert!(matches!(vm.run(&[6, 7], &mut output), Err(Error::AlreadyRun)));
    assert_eq!(output, b"6 7\n");
}

#[test]
fn runtime_error_is_a_value_with_functions_lines_and_versions() {
    let vm = vm("fn f(x) {\n1 / x; }\nfn main() { compile(f); recompile(f); f(0); }", |_| ());
    let Err(Error::Runtime(error)) = vm.run(&[], &mut io::sink()) else { panic!("no error") };
    assert_eq!(error.message, "division by zero");
    let frames = error.backtrace.frames().iter();
    let frames: Vec<_> =
        frames.map(|frame| (&*frame.function, frame.line, frame.version)).collect();
    assert_eq!(frames, [("f", 2, Some(2)), ("main", 3, None)]);
}

#[test]
fn panic_in_the_writer_is_an_error() {
    struct Panicky;
    impl Write for Panicky {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            panic!("a planted panic")
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let vm = vm("fn main() { print(1); }", |options| options.jit = Jit::Eager);
    assert!(matches!(vm.run(&[], &mut Panicky), Err(Error::Output(_))));
}

#[test]
fn vms_in_one_process_do_not_disturb_each_other() {
    let endless = vm("fn main() { while 1 { recompile(main); reclaim(); } }", |_| ());
    std::thread::scope(|scope| {
        let running = scope.spawn(|| endless.run(&[], &mut io::sink()));
        let mut output = Vec::new();
        let skynet = vm(include_str!("../../examples/skynet.exu"), |options| options.verify = true);
        let result = skynet.run(&[10_000], &mut output);
        endless.interrupt();
        assert_eq!((result.unwrap(), &*output), (0, &b"49995000\n"[..]));
        assert!(matches!(running.join().unwrap(), Err(Error::Interrupted)));
    });
}

/// Counts are of the whole process, so the test runs again in a process of its own.
#[test]
fn dropped_vm_leaves_no_thread_mapping_or_descriptor() {
    const ALONE: &str = "EXUVIA_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", "library::dropped_vm_leaves_no_thread_mapping_or_descriptor"]);
        // The allocator keeps an arena for each thread that it has seen at once.
        alone.env(ALONE, "1").env("MALLOC_ARENA_MAX", "1");
        alone.env("GLIBC_TUNABLES", "glibc.pthread.stack_cache_size=0:glibc.malloc.mmap_max=0");
        assert!(crate::support::Finished::of(&mut alone).success().contains("1 passed"));
        return;
    }

    // `block` and `spin` keep their home, so each run has just one of them, and starts it last.
    let run_and_drop = |last| {
        let source = "
            fn busy(how, ready, a, b, c, d) {
                send(ready, 0);
                if how == 0 { while 1 {} }
                if how == 1 { recv(chan(0)); }
                if how == 2 { sleep(1_000_000_000); }
                if how == 5 { block(1_000_000_000); }
                if how == 4 { spin(1_000_000_000); }
                suspend(0);
            }
            fn host(how, ready) { resume(cont busy(how, ready, 0, 0, 0, 0), 0); }
            fn main(last) {
                let ready = chan(1);
                for how in 0..4 { spawn host(how, ready); recv(ready); }
                spawn host(last, ready);
                recv(ready);
            }";
        let vm = vm(source, |options| {
            (options.carriers, options.homes, options.verify) = (4, Some(2), true);
            options.recompile_every = Some(std::time::Duration::from_millis(1));
        });
        vm.run(&[last], &mut io::sink()).unwrap();
    };
    let census = || {
        let count = |directory| std::fs::read_dir(directory).unwrap().count();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        (count("/proc/self/task"), count("/proc/self/fd"), maps.lines().count())
    };
    run_and_drop(4);
    // A thread that has been joined can stay in `/proc` a little longer.
    let settled = || {
        while census().0 > 2 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        census()
    };
    // SAFETY: `alarm` has no preconditions. It fails the test if a thread never goes.
    unsafe { libc::alarm(120) };
    let before = settled();
    for last in [4, 5, 4, 5] {
        run_and_drop(last);
    }
    assert_eq!(settled(), before);
}
