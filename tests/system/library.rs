//! `exuvia` as a library.

use std::io::{self, Write};

use exuvia::{Error, Jit, Options, Program, Vm};

use crate::live::vm;

#[test]
fn snippet_of_the_manual_runs_a_program() -> Result<(), Box<dyn std::error::Error>> {
    let program = Program::parse("double.exu", "fn main(n) { print(2 * n); }")?;
    let vm = Vm::new(program, Options::default())?;
    let mut output = Vec::new();
    vm.run(&[21], &mut output)?;
    assert_eq!(output, b"42\n");
    Ok(())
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
