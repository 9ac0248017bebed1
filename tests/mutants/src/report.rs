//! The score, and a list of the mutants that have not been killed.

use crate::journal::{Event, Journal};
use crate::mutant::Mutant;
use crate::suite::Test;
use anyhow::Result;
use std::fmt::Write;
use std::path::Path;

pub(crate) fn write(
    mutants: &[Mutant],
    tests: &[Test],
    journal: &Journal,
    path: &Path,
) -> Result<()> {
    let [mut unviable, mut failed, mut hung, mut timed_out, mut alive] = [0; 5];
    let mut list = String::new();
    for mutant in mutants {
        let history = journal.of(mutant);
        let (count, remark) = match history.verdict {
            Some(Event::Unviable(_)) => (&mut unviable, None),
            Some(Event::Failed(_)) => (&mut failed, None),
            Some(Event::Hung(_)) => (&mut hung, None),
            Some(Event::TimedOut { test, .. }) => {
                (&mut timed_out, Some(format!("timed out in {test}")))
            }
            _ if history.is_unswitchable => {
                (&mut alive, Some(format!("passed {} unit tests", history.passed.len())))
            }
            _ => {
                let reaching =
                    tests.iter().filter(|it| it.baseline.reached.contains(&mutant.number));
                let (passed, left): (Vec<_>, Vec<_>) =
                    reaching.partition(|it| history.passed.contains(&it.name));
                (
                    &mut alive,
                    Some(format!("passed {} of {}", passed.len(), passed.len() + left.len())),
                )
            }
        };
        *count += 1;
        if let Some(remark) = remark {
            writeln!(list, "{} ({remark})", mutant.name)?;
        }
    }
    std::fs::write(path, list)?;

    let (killed, tried) = (failed + hung, failed + hung + timed_out + alive);
    println!(
        "{killed} of {tried} mutants are killed: {:.1}%",
        100.0 * f64::from(killed) / f64::from(tried)
    );
    println!("{failed:6} failed a test");
    println!("{hung:6} made a test hang on idle cores");
    println!("{timed_out:6} timed out, and await a run on idle cores");
    println!("{alive:6} are alive");
    println!("Another {unviable} do not compile.");
    println!("{} lists those that are not killed.", path.display());
    Ok(())
}
