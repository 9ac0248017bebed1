//! Tries the mutants that cannot be put behind a switch, such as those in constants. Each has a build of its own, so it
//! meets only its library's unit tests.

use crate::compile;
use crate::journal::{Event, Journal};
use crate::mutant::Mutant;
use crate::process::cores_are_idle;
use crate::suite::Test;
use crate::tree::Tree;
use crate::trials::{FIRST_GRACE, GRACE_ON_IDLE_CORES, try_test};
use crate::{Options, Workers};
use anyhow::Result;
use std::path::Path;

pub(crate) fn try_all(
    tree: &Tree,
    mutants: &[Mutant],
    tests: &[Test],
    journal: &Journal,
    (options, workers): (&Options, Workers),
    folder: &Path,
) -> Result<()> {
    let is_due = |mutant: &&Mutant| {
        let history = journal.of(mutant);
        let is_untried = history.passed.is_empty() || options.again;
        history.is_unswitchable && history.verdict.is_none() && is_untried
    };
    let due =
        Vec::from_iter(mutants.iter().filter(is_due).filter(|it| options.wants_mutant(&it.name)));
    eprintln!("{} mutants are to be built one by one", due.len());
    // They share a copy of the project.
    Workers { count: 1, ..workers }.each(due, |mutant| {
        let mut mutated = tree.clone();
        mutated.set(&mutant.file, mutant.applied_to(tree.text(&mutant.file)?));
        let events = match compile::unit_tests(&mutated, mutant.library(), folder)? {
            Err(reason) => vec![Event::Unviable(reason)],
            Ok(program) => attack(mutant, tests.iter().filter_map(|it| it.as_built_in(&program)))?,
        };
        // Only now, or one that was cut short would pass for tried.
        events.into_iter().try_for_each(|event| journal.record(mutant, event))
    })
}

fn attack<'a>(mutant: &Mutant, tests: impl Iterator<Item = Test<'a>>) -> Result<Vec<Event>> {
    let mut tests = Vec::from_iter(tests);
    tests.sort_by(|a, b| a.baseline.seconds.total_cmp(&b.baseline.seconds));
    let mut events = Vec::new();
    for test in tests {
        match try_test(&test, mutant, FIRST_GRACE)? {
            failure @ Event::Failed(_) => return Ok(vec![failure]),
            // At once, since the build is not kept.
            Event::TimedOut { test: name, .. } if cores_are_idle()? => {
                let again = try_test(&test, mutant, GRACE_ON_IDLE_CORES)?;
                if matches!(again, Event::TimedOut { .. }) && cores_are_idle()? {
                    return Ok(vec![Event::Hung(name)]);
                }
            }
            Event::TimedOut { .. } => {}
            passed => events.push(passed),
        }
    }
    Ok(events)
}
