//! The stress programs at full size. Each round is one program in one mode, in a process of its
//! own, so that it can neither take the soak down nor disturb its census.

use std::process::Command;
use std::time::Duration;

use exuvia::{Options, Program, Reclaim, Vm};
use testkit::Example;

use crate::Failure;

/// A round that takes this long has hung, and is killed.
const HANG_SECONDS: u32 = 600;

pub(crate) struct Round {
    number: usize,
    program: Example,
    options: Options,
}

impl Round {
    /// Counting up, the programs take turns, and each pass over them has the next mode.
    pub(crate) fn new(number: usize) -> Self {
        let mut programs = Example::stress();
        let (pass, turn) = (number / programs.len(), number % programs.len());
        let mut options = churning();
        options.reclaim = [Reclaim::Concurrent, Reclaim::StopTheWorld][pass % 2];
        options.homes = [None, Some(2)][pass / 2 % 2];
        options.carriers = [options.carriers, 16, 1][pass % 3];
        let program = programs.swap_remove(turn);
        Self { number, program, options }
    }

    pub(crate) fn describe(&self) -> String {
        let Options { reclaim, carriers, homes, .. } = self.options;
        let homes = homes.map_or(String::new(), |homes| format!(", {homes} homes"));
        let (number, name) = (self.number, &self.program.name);
        format!("round {number}: {name}, {reclaim:?}, {carriers} carriers{homes}")
    }

    pub(crate) fn run_in_child(&self) -> Result<(), Failure> {
        let number = self.number.to_string();
        let status = Command::new(std::env::current_exe()?).args(["--round", &number]).status()?;
        if !status.success() {
            let round = self.describe();
            return Err(format!("{round}: {status}; `--round {number}` repeats it").into());
        }
        Ok(())
    }

    pub(crate) fn run(self) -> Result<(), Failure> {
        // SAFETY: `alarm` has no preconditions.
        unsafe { libc::alarm(HANG_SECONDS) };
        let Example { name, source, args, expected } = self.program;
        let args: Vec<_> = args.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        let vm = Vm::new(Program::parse(&name, source)?, self.options)?;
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
