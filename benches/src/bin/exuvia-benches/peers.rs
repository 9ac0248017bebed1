//! How to find, build and start a program that we run beside.

use std::fmt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::output_of;

/// A command line. `{out}` stands for the directory that peers are built into.
type Words = &'static [&'static str];

/// All commands but `run` run in `benches/peers`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Peer {
    /// `--without` takes it in any case.
    pub(crate) name: &'static str,
    /// These succeed if it is installed, and the first prints a version.
    pub(crate) checks: &'static [Words],
    pub(crate) how_to_get: &'static str,
    pub(crate) build: &'static [Words],
    pub(crate) run: Words,
}

impl Peer {
    /// Its version, or `None` if it is not installed.
    pub(crate) fn version(&self, out: &Path) -> Option<String> {
        let checks = self.checks.iter().map(|check| output_of(&mut in_sources(check, out)));
        let outputs = checks.collect::<Result<Vec<_>>>().ok()?;
        outputs[0].lines().next().map(str::to_owned)
    }

    pub(crate) fn build(&self, out: &Path) -> Result<()> {
        self.build.iter().try_for_each(|step| output_of(&mut in_sources(step, out)).map(drop))
    }

    pub(crate) fn command(&self, out: &Path) -> Command {
        command(self.run, out)
    }
}

fn in_sources(words: Words, out: &Path) -> Command {
    let mut command = command(words, out);
    command.current_dir(crate::workspace().join("benches/peers"));
    command
}

fn command(words: Words, out: &Path) -> Command {
    let mut words = words.iter().map(|word| match word.strip_prefix("{out}") {
        Some(rest) => out.join(rest.trim_start_matches('/')).into_os_string(),
        None => word.into(),
    });
    let mut command = Command::new(words.next().expect("a peer's command names a program"));
    command.args(words);
    command
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
