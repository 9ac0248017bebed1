//! Runs guest programs with the `exuvia` command.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

/// Options under which every program must behave alike. With two homes, parked tasks are copied
/// all the time.
pub(crate) const MODES: [&str; 5] = [
    "--jit auto",
    "--jit off",
    "--jit eager",
    "--jit off --homes 2",
    "--jit eager --homes 2 --recompile-every 1ms --verify",
];

/// Ways for `main` to run `test()`: itself, in a task, and two continuations deep in a task. Each is
/// one line, to go after the program.
pub(crate) const PLACES: [&str; 3] = [
    "fn main() { test(); }",
    "fn task(out) { send(out, test()); } fn main() { let out = chan(0); spawn task(out); recv(out); }",
    "fn outer() { resume(cont test(), 0); } fn task(out) { send(out, resume(cont outer(), 0)); } \
     fn main() { let out = chan(0); spawn task(out); recv(out); }",
];

pub(crate) const EXUVIA: &str = env!("CARGO_BIN_EXE_exuvia");

/// A run that takes this long has hung. It is killed, so that its test fails.
const HANG_SECONDS: u32 = 120;

/// A program saved as `test.exu` in a directory of its own, which is where it runs.
pub(crate) struct Script {
    directory: TempDir,
}

impl Script {
    pub(crate) fn new(source: impl AsRef<[u8]>) -> Self {
        let script = Self { directory: TempDir::new().unwrap() };
        std::fs::write(script.path("test.exu"), source).unwrap();
        script
    }

    /// A copy of `examples/NAME.exu`.
    pub(crate) fn example(name: &str) -> Self {
        Self::new(testkit::Example::named(name).source)
    }

    /// A file in the script's directory.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// `exuvia` with `args`, which are split at spaces.
    pub(crate) fn exuvia(&self, args: &str) -> Command {
        let mut command = Command::new(EXUVIA);
        command.args(args.split_whitespace()).current_dir(&self.directory);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let arm_alarm = || {
            // SAFETY: `alarm` has no preconditions.
            unsafe { libc::alarm(HANG_SECONDS) };
            Ok(())
        };
        // SAFETY: `alarm` may be called between `fork` and `exec`.
        unsafe { command.pre_exec(arm_alarm) };
        command
    }

    /// `exuvia run test.exu` with `args`, not yet started.
    pub(crate) fn command(&self, args: &str) -> Command {
        self.exuvia(&format!("run test.exu {args}"))
    }

    pub(crate) fn run(&self, args: &str) -> Finished {
        Finished::of(&mut self.command(args))
    }

    /// Runs with `--stats-json` as well.
    pub(crate) fn run_with_stats(&self, args: &str) -> (Finished, Stats) {
        let finished = self.run(&format!("{args} --stats-json stats.json"));
        let stats = self.stats().unwrap_or_else(|| panic!("no statistics: {finished:#?}"));
        (finished, stats)
    }

    /// Runs `tool` in the script's directory, and gives its standard output.
    #[track_caller]
    pub(crate) fn run_tool(&self, tool: &str, args: impl IntoIterator<Item: AsRef<str>>) -> String {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=10", "240", tool]).current_dir(self.path(""));
        command.args(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        // No settings of the user's, no cache in their home, and no download of symbols.
        command.env("HOME", self.path("")).env_remove("DEBUGINFOD_URLS").stdin(Stdio::null());
        Finished::of(&mut command).success().to_owned()
    }

    /// What a run has written to `stats.json`.
    pub(crate) fn stats(&self) -> Option<Stats> {
        serde_json::from_slice(&std::fs::read(self.path("stats.json")).ok()?).ok()
    }
}

/// Makes `command` start under a limit, one of libc's `RLIMIT_` constants.
pub(crate) fn limited(mut command: Command, resource: impl TryInto<u8>, value: u64) -> Command {
    let resource = resource.try_into().ok().unwrap();
    let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: `limit` is valid for the read.
    let restrict = move || match unsafe { libc::setrlimit(resource.into(), &raw const limit) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    // SAFETY: `setrlimit` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(restrict) };
    command
}

pub(crate) type Stats = std::collections::BTreeMap<String, u64>;

/// What a run did.
#[derive(Debug)]
pub(crate) struct Finished {
    /// `None` if a signal killed it.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    args: String,
}

impl Finished {
    pub(crate) fn of(command: &mut Command) -> Self {
        let args = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self { args, ..command.output().unwrap().into() }
    }

    /// Asserts success, and gives standard output.
    #[track_caller]
    pub(crate) fn success(&self) -> &str {
        assert_eq!(self.status, Some(0), "{self:#?}");
        &self.stdout
    }

    /// Asserts success with exactly this output.
    #[track_caller]
    pub(crate) fn printed(&self, expected: &str) {
        assert_eq!(self.success(), expected, "{}", self.args);
    }

    /// Asserts this exit status, with `message` somewhere on standard error.
    #[track_caller]
    pub(crate) fn failed(&self, status: i32, message: &str) {
        let as_expected = self.status == Some(status) && self.stderr.contains(message);
        assert!(as_expected, "expected status {status} and {message:?}: {self:#?}");
    }
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
            args: String::new(),
        }
    }
}

/// Asserts that `source` prints `expected` in all the [`MODES`].
#[track_caller]
pub(crate) fn prints_in_all_modes(source: &str, expected: &str) {
    let script = Script::new(source);
    for mode in MODES {
        script.run(mode).printed(expected);
    }
}

/// As [`prints_in_all_modes`], with the `test()` of `source` run in all the [`PLACES`].
#[track_caller]
pub(crate) fn prints_everywhere(source: &str, expected: &str) {
    for place in PLACES {
        prints_in_all_modes(&format!("{source}\n{place}"), expected);
    }
}

/// `piece(0)` to `piece(count - 1)`, joined.
pub(crate) fn repeated(count: usize, piece: impl Fn(usize) -> String) -> String {
    (0..count).map(piece).collect()
}
