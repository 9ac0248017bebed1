//! Each round is one stress program at full size, or the library alone, in one mode. It has a process of its
//! own, so that it can neither take the soak down nor disturb its census.

use std::process::Command;
use std::time::Duration;

use exuvia::{Options, Program, Reclaim, Vm};
use testkit::Example;

use crate::{Failure, library};

/// A round that takes this long has hung, and is killed.
const HANG_SECONDS: u32 = 600;

pub(crate) enum Round {
    Program(usize, Box<(Example, Options)>),
    Library(usize),
}

impl Round {
    /// Counting up, the programs take turns, and each pass over them has the next mode.
    pub(crate) fn of_program(number: usize) -> Self {
        let mut programs = Example::stress();
        let (pass, turn) = (number / programs.len(), number % programs.len());
        let mut options = churning();
        options.reclaim = [Reclaim::Concurrent, Reclaim::StopTheWorld][pass % 2];
        options.homes = [None, Some(2)][pass / 2 % 2];
        options.carriers = [options.carriers, 16, 1][pass % 3];
        Self::Program(number, Box::new((programs.swap_remove(turn), options)))
    }

    pub(crate) fn describe(&self) -> String {
        let (number, (Example { name, .. }, Options { reclaim, carriers, homes, .. })) = match self
        {
            Self::Program(number, program) => (number, &**program),
            &Self::Library(number) => {
                return format!("the library's round {number}: {:?}", library::mode(number));
            }
        };
        let homes = homes.map_or(String::new(), |homes| format!(", {homes} homes"));
        format!("round {number}: {name}, {reclaim:?}, {carriers} carriers{homes}")
    }

    pub(crate) fn run_in_child(&self) -> Result<(), Failure> {
        let args = match self {
            Self::Program(number, _) => format!("--round {number}"),
            Self::Library(number) => format!("--library --round {number}"),
        };
        let status = Command::new(std::env::current_exe()?).args(args.split(' ')).status()?;
        if !status.success() {
            let round = self.describe();
            return Err(format!("{round}: {status}; `{args}` repeats it").into());
        }
        Ok(())
    }

    pub(crate) fn run(self) -> Result<(), Failure> {
        // SAFETY: `alarm` has no preconditions.
        unsafe { libc::alarm(HANG_SECONDS) };
        let (Example { name, source, args, expected }, options) = match self {
            Self::Program(_, program) => *program,
            Self::Library(number) => return library::run(number),
        };
        let args: Vec<_> = args.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        let vm = Vm::new(Program::parse(&name, source)?, options)?;
        let mut output = Vec::new();
        vm.run(&args, &mut output)?;
        let output = String::from_utf8(output)?;
        if output != expected {
            return Err(format!("expected {expected:?}, but it printed {output:?}").into());
        }
        if vm.stats().bodies_freed == 0 {
            return Err("no body was freed".into());
        }
        Ok(())
    }
}

/// Constant recompilation, with every free verified.
pub(crate) fn churning() -> Options {
    let mut options = Options::default();
    options.recompile_every = Some(Duration::from_millis(1));
    options.verify = true;
    options
}
