//! Programs that a test talks to while they run.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStderr, ChildStdout, Command};
use std::time::{Duration, Instant};

use exuvia::{Dump, Error, Options, Program, Vm};

use crate::support::Script;

/// A run of the command. It is killed when dropped.
pub(crate) struct Live {
    child: Child,
    stdout: BufReader<ChildStdout>,
    stderr: BufReader<ChildStderr>,
}

#[track_caller]
fn read_through(stream: &mut impl BufRead, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        assert_ne!(stream.read_line(&mut text).unwrap(), 0, "no {end:?} in {text:?}");
    }
    text
}

impl Live {
    pub(crate) fn start(script: &Script, args: &str) -> Self {
        Self::of(&mut script.command(args))
    }

    pub(crate) fn of(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { child, stdout, stderr }
    }

    /// Asserts the next line of standard output.
    #[track_caller]
    pub(crate) fn prints(&mut self, line: &str) {
        let mut printed = String::new();
        if self.stdout.read_line(&mut printed).unwrap() == 0 {
            panic!("it ended before printing {line:?}: {:?}", self.end());
        }
        assert_eq!(printed.trim_end(), line);
    }

    /// Standard error, up to the end of the first line that ends with `end`.
    #[track_caller]
    pub(crate) fn says(&mut self, end: &str) -> String {
        read_through(&mut self.stderr, &format!("{end}\n"))
    }

    pub(crate) fn id(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub(crate) fn signal(&self, signal: i32) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.id(), signal) }, 0);
    }

    /// Asks for dumps until one has all of `parts`.
    #[track_caller]
    pub(crate) fn dump_with(&mut self, parts: &[&str]) -> String {
        let dump = || {
            self.signal(libc::SIGQUIT);
            self.says("\n")
        };
        eventually(dump, |dump| parts.iter().all(|part| dump.contains(part)))
    }

    /// Waits for the end, and gives the signal that caused it.
    pub(crate) fn killer(&mut self) -> Option<i32> {
        self.child.wait().unwrap().signal()
    }

    /// Waits for the exit status and the rest of standard error.
    pub(crate) fn end(&mut self) -> (Option<i32>, String) {
        let mut rest = String::new();
        self.stderr.read_to_string(&mut rest).unwrap();
        (self.child.wait().unwrap().code(), rest)
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Looks until it sees something acceptable. The limit only turns a hang into a failure.
#[track_caller]
pub(crate) fn eventually<T: std::fmt::Debug>(
    mut look: impl FnMut() -> T,
    accept: impl Fn(&T) -> bool,
) -> T {
    let began = Instant::now();
    loop {
        let seen = look();
        if accept(&seen) {
            return seen;
        }
        assert!(began.elapsed() < Duration::from_secs(60), "it got no further than {seen:#?}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub(crate) fn dump_with(vm: &Vm, part: &str) -> Dump {
    eventually(|| vm.dump().unwrap(), |dump| dump.to_string().contains(part))
}

pub(crate) fn program(source: &str) -> Program {
    Program::parse("test.exu", source).unwrap()
}

pub(crate) fn vm(source: &str, configure: impl FnOnce(&mut Options)) -> Vm {
    let mut options = Options::default();
    options.carriers = 2;
    configure(&mut options);
    Vm::new(program(source), options).unwrap()
}

/// Runs `vm` to its end, and `test` meanwhile. A panic in `test` interrupts it.
pub(crate) fn while_running(vm: &Vm, test: impl FnOnce()) -> Result<i64, Error> {
    struct InterruptOnPanic<'a>(&'a Vm);
    impl Drop for InterruptOnPanic<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                self.0.interrupt();
            }
        }
    }
    std::thread::scope(|scope| {
        let run = scope.spawn(|| vm.run(&[], &mut io::sink()));
        let _guard = InterruptOnPanic(vm);
        test();
        run.join().unwrap()
    })
}
