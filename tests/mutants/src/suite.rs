//! The tests: how long each takes with no mutant on, and which mutants it reaches.

use crate::compile::Program;
use crate::journal::Log;
use crate::mutant::{Mutant, digest};
use crate::process::{self, Ending, Time};
use crate::{Options, Workers, tree};
use anyhow::{Result, ensure};
use mutant_switch::{OFF, ON, WATCHED};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::process::Command;
use tempfile::NamedTempFile;

/// A test may take this many times as long as it does with no mutant on, and some seconds of grace.
const SLOWDOWN: f64 = 5.0;

pub(crate) struct Test<'a> {
    /// With the name of its program.
    pub(crate) name: String,
    program: &'a Program,
    /// `None` if the whole program is one test.
    filter: Option<String>,
    /// How many switches the program has.
    switches: usize,
    pub(crate) baseline: Baseline,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Baseline {
    has_passed: bool,
    pub(crate) seconds: f64,
    /// The numbers of the mutants.
    pub(crate) reached: BTreeSet<usize>,
}

impl Test<'_> {
    /// The same test in another build of its program, or `None` if `program` is no such build.
    pub(crate) fn as_built_in<'a>(&self, program: &'a Program) -> Option<Test<'a>> {
        (program.name == self.program.name).then(|| Test {
            name: self.name.clone(),
            program,
            filter: self.filter.clone(),
            switches: self.switches,
            baseline: self.baseline.clone(),
        })
    }

    pub(crate) fn run_with(&self, mutants: &[&Mutant], grace: Time) -> Result<Ending> {
        let allowed = self.baseline.seconds * SLOWDOWN;
        let limit = Time { running: allowed + grace.running, asleep: allowed + grace.asleep };
        let mut switches = vec![OFF; self.switches];
        mutants.iter().for_each(|it| switches[it.number] = ON);
        Ok(self.run(&mut switches, limit)?.0)
    }

    fn run(&self, switches: &mut Vec<u8>, limit: Time) -> Result<(Ending, Time)> {
        let file = NamedTempFile::new()?;
        fs::write(&file, &switches)?;
        let mut command = self.program.command();
        command.env(mutant_switch::VARIABLE, file.path());
        command.args(self.filter.iter().flat_map(|filter| ["--exact", filter]));
        let result = process::run(command, limit)?;
        *switches = fs::read(file)?;
        Ok(result)
    }

    fn measure(&self) -> Result<Baseline> {
        let mut switches = vec![WATCHED; self.switches];
        let (ending, time) = self.run(&mut switches, Time { running: 120.0, asleep: 120.0 })?;
        let reached = (0..self.switches).filter(|&it| switches[it] != WATCHED).collect();
        Ok(Baseline {
            has_passed: ending == Ending::Passed,
            seconds: time.running + time.asleep,
            reached,
        })
    }
}

impl Program {
    fn command(&self) -> Command {
        let mut command = self.flavour.running(&self.path);
        command.current_dir(&self.package).envs([
            ("RUST_BACKTRACE", "0"),
            ("ASAN_OPTIONS", "detect_leaks=0"),
            ("PROPTEST_MAX_SHRINK_ITERS", "0"),
            ("LOOM_MAX_PREEMPTIONS", "2"),
        ]);
        command
    }

    /// A program with no harness ignores `--list`, and runs.
    fn filters(&self) -> Result<Vec<Option<String>>> {
        let list = tree::output(self.command().arg("--list"))?;
        if !list.ends_with(" benchmarks\n") {
            return Ok(vec![None]);
        }
        let names = list.lines().filter_map(|line| line.strip_suffix(": test"));
        // Those pass when a model fails, so a mutant that hid a planted bug would seem killed.
        Ok(names.filter(|it| !it.starts_with("planted::")).map(|it| Some(it.into())).collect())
    }
}

/// Gives the tests that pass with no mutant on. Each is measured once for each list of mutants.
pub(crate) fn measure<'a>(
    programs: &'a [Program],
    mutants: &[Mutant],
    options: &Options,
    workers: Workers,
    folder: &Path,
) -> Result<Vec<Test<'a>>> {
    let list = digest(Vec::from_iter(mutants.iter().map(|it| &it.key)));
    let path = folder.join(format!("baseline-{list}.jsonl"));
    let read = || {
        Log::<(String, Baseline)>::open(&path).map(|it| (it.0, HashMap::<_, _>::from_iter(it.1)))
    };
    let (log, known) = read()?;
    let mut tests = Vec::new();
    for program in programs {
        for filter in program.filters()? {
            let name = format!("{} {}", program.name, filter.as_deref().unwrap_or("main"));
            let (switches, baseline) = (mutants.len(), Baseline::default());
            tests.push(Test { name, program, filter, switches, baseline });
        }
    }
    let is_due =
        |it: &&Test| !known.contains_key(&it.name) || options.again && options.wants_test(&it.name);
    let due = Vec::from_iter(tests.iter().filter(is_due));
    eprintln!("measuring {} of {} tests", due.len(), tests.len());
    workers.each(due, |test| log.append(&(test.name.clone(), test.measure()?)))?;

    let (_, mut known) = read()?;
    ensure!(
        tests.iter().all(|it| known.contains_key(&it.name)),
        "the time ran out: run this again"
    );
    tests.retain_mut(|test| {
        test.baseline = known.remove(&test.name).expect("checked above");
        if !test.baseline.has_passed {
            eprintln!("leaving out {}, which fails with no mutant on", test.name);
        }
        test.baseline.has_passed
    });
    Ok(tests)
}
