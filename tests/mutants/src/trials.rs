//! Tries each mutant against the tests that reach it, until one of them fails.

use crate::flavour::Flavour;
use crate::journal::{Event, History, Journal, Log};
use crate::mutant::Mutant;
use crate::process::{self, Ending, Time};
use crate::suite::Test;
use crate::{Options, Workers};
use anyhow::Result;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Mutex;

/// The seconds of tests that each pass gives a mutant. Most die cheaply, and show which tests to try on their neighbours.
const EFFORTS_BEFORE_SIFTING: [f64; 2] = [0.1, 0.4];
const EFFORTS_AFTER_SIFTING: [f64; 4] = [2.0, 8.0, 30.0, f64::INFINITY];

/// How many mutants are on at once while they are sifted.
const CROWD: usize = 32;

pub(crate) const FIRST_GRACE: Time = Time { running: 0.5, asleep: 0.5 };
pub(crate) const GRACE_ON_IDLE_CORES: Time = Time { running: 1.5, asleep: 10.0 };

/// How many timeouts are confirmed between two looks at the cores. Tests that only sleep all run at once.
const BATCH: usize = 40;

/// A test that has failed must fail again within this many runs, so that a rare failure of its own kills nothing.
const RERUNS: usize = 4;

pub(crate) struct Trials<'a> {
    mutants: &'a [Mutant],
    tests: &'a [Test<'a>],
    journal: &'a Journal,
    options: &'a Options,
    workers: Workers,
    /// For each mutant, how many tests reach it.
    reach: Vec<f64>,
}

impl<'a> Trials<'a> {
    pub(crate) fn new(
        mutants: &'a [Mutant],
        tests: &'a [Test<'a>],
        journal: &'a Journal,
        options: &'a Options,
        workers: Workers,
    ) -> Self {
        let mut reach = vec![0.0; mutants.len()];
        tests.iter().flat_map(|it| &it.baseline.reached).for_each(|&number| reach[number] += 1.0);
        Self { mutants, tests, journal, options, workers, reach }
    }

    /// `sifted` names a file that lists the tests which have sifted the mutants.
    pub(crate) fn run(&self, sifted: &Path) -> Result<()> {
        self.forget_missing_killers()?;
        loop {
            if self.options.test.is_empty() && self.options.mutant.is_empty() {
                self.attack_all(&EFFORTS_BEFORE_SIFTING)?;
                self.sift_all(sifted)?;
                self.attack_all(&EFFORTS_AFTER_SIFTING)?;
            } else {
                self.attack_all(&[self.options.effort])?;
            }
            let alive = self.alive().len();
            self.confirm_timeouts()?;
            if self.alive().len() == alive || !self.workers.have_time() {
                return Ok(());
            }
        }
    }

    fn forget_missing_killers(&self) -> Result<()> {
        let names = HashSet::<&str>::from_iter(self.tests.iter().map(|it| it.name.as_str()));
        let is_left_out = |test: &str| self.options.without.contains(&Flavour::of(test));
        for mutant in self.mutants {
            if self
                .journal
                .of(mutant)
                .killer()
                .is_some_and(|it| !names.contains(it) && !is_left_out(it))
            {
                self.journal.record(mutant, Event::Revived)?;
            }
        }
        Ok(())
    }

    fn alive(&self) -> Vec<&'a Mutant> {
        let is_alive = |it: History| it.verdict.is_none() && !it.is_unswitchable;
        self.chosen().filter(|it| is_alive(self.journal.of(it))).collect()
    }

    fn attack_all(&self, efforts: &[f64]) -> Result<()> {
        for &effort in efforts.iter().filter(|&&it| it <= self.options.effort) {
            let alive = self.alive();
            eprintln!("{} mutants are alive, and get {effort} s of tests each", alive.len());
            self.workers.each(alive, |mutant| self.attack(mutant, effort))?;
        }
        Ok(())
    }

    /// Runs each test once with crowds of the mutants that are alive, to find cheaply those that it kills. One mutant may
    /// hide another, so none counts as having passed.
    fn sift_all(&self, record: &Path) -> Result<()> {
        let (log, done) = Log::<String>::open(record)?;
        let mut due = Vec::from_iter(self.tests.iter().filter(|it| !done.contains(&it.name)));
        due.sort_by(|a, b| a.baseline.seconds.total_cmp(&b.baseline.seconds));
        eprintln!("sifting them with {} tests", due.len());
        self.workers.each(due, |test| {
            let mut untried =
                Vec::from_iter(test.baseline.reached.iter().map(|&it| &self.mutants[it]));
            untried.retain(|it| {
                let history = self.journal.of(it);
                history.verdict.is_none() && !history.passed.contains(&test.name)
            });
            // Neighbours go in different crowds.
            let crowds = untried.len().div_ceil(CROWD).max(3);
            for first in 0..crowds {
                self.sift(test, untried.iter().copied().skip(first).step_by(crowds).collect())?;
            }
            if self.workers.have_time() { log.append(&test.name) } else { Ok(()) }
        })
    }

    fn sift(&self, test: &Test, mut crowd: Vec<&Mutant>) -> Result<()> {
        crowd.retain(|it| self.journal.of(it).verdict.is_none() && self.workers.have_time());
        match crowd[..] {
            [] => Ok(()),
            [mutant] => match try_test(test, mutant, FIRST_GRACE)? {
                // It would hide what another worker has found meanwhile.
                Event::Passed(_) => Ok(()),
                verdict => self.journal.record(mutant, verdict),
            },
            _ if test.run_with(&crowd, FIRST_GRACE)? == Ending::Passed => Ok(()),
            _ => crowd
                .chunks(crowd.len().div_ceil(2))
                .try_for_each(|half| self.sift(test, half.into())),
        }
    }

    fn chosen(&self) -> impl Iterator<Item = &'a Mutant> {
        self.mutants.iter().filter(|it| self.options.wants_mutant(&it.name))
    }

    fn attack(&self, mutant: &Mutant, mut effort: f64) -> Result<()> {
        let passed = self.journal.of(mutant).passed;
        for test in self.likeliest_first(mutant) {
            if test.baseline.seconds > effort || !self.workers.have_time() {
                continue;
            }
            effort -= test.baseline.seconds;
            if self.options.again || !passed.contains(&test.name) {
                self.journal.record(mutant, try_test(test, mutant, FIRST_GRACE)?)?;
                if self.journal.of(mutant).verdict.is_some() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// A test is likely to fail if it has killed others in the mutant's file, or reaches code there that few tests do.
    fn likeliest_first(&self, mutant: &Mutant) -> Vec<&Test<'a>> {
        let neighbours = Vec::from_iter(self.mutants.iter().filter(|it| it.file == mutant.file));
        let mut kills = HashMap::<String, f64>::new();
        for neighbour in &neighbours {
            if let Some(test) = self.journal.of(neighbour).killer() {
                let weight = if neighbour.function == mutant.function { 5.0 } else { 1.0 };
                *kills.entry(test.into()).or_default() += weight;
            }
        }
        let numbers = neighbours[0].number..neighbours[0].number + neighbours.len();
        let promise = |test: &Test| {
            let nearby = test.baseline.reached.range(numbers.clone());
            let rarity = nearby.map(|&number| 1.0 / self.reach[number]).sum::<f64>();
            let kills = kills.get(&test.name).unwrap_or(&0.0);
            (rarity + kills.sqrt()) / (test.baseline.seconds + 0.01)
        };
        let tests = self.tests.iter().filter(|it| it.baseline.reached.contains(&mutant.number));
        let mut tests = Vec::from_iter(
            tests.filter(|it| self.options.wants_test(&it.name)).map(|it| (promise(it), it)),
        );
        tests.sort_by(|a, b| b.0.total_cmp(&a.0));
        tests.into_iter().map(|it| it.1).collect()
    }

    fn confirm_timeouts(&self) -> Result<()> {
        for (wants_sleepers, count) in [(true, BATCH), (false, self.workers.count)] {
            let due = Vec::from_iter(self.chosen().filter_map(|mutant| {
                let Event::TimedOut { test, is_asleep } = self.journal.of(mutant).verdict? else {
                    return None;
                };
                let test = self.tests.iter().find(|it| it.name == test)?;
                (is_asleep == wants_sleepers).then_some((mutant, test))
            }));
            eprintln!("{} timeouts are to be tried again on idle cores", due.len());
            for batch in due.chunks(BATCH) {
                if !self.workers.have_time() || !process::cores_are_idle()? {
                    return Ok(());
                }
                let events = Mutex::new(Vec::new());
                Workers { count, ..self.workers }.each(batch.into(), |(mutant, test)| {
                    let event = match try_test(test, mutant, GRACE_ON_IDLE_CORES)? {
                        // One that has spun among the sleepers waits for a core of its own.
                        Event::TimedOut { test, is_asleep } if is_asleep || !wants_sleepers => {
                            Event::Hung(test)
                        }
                        other => other,
                    };
                    events.lock().unwrap().push((mutant, event));
                    Ok(())
                })?;
                // Other work may have begun meanwhile.
                if process::cores_are_idle()? {
                    events
                        .into_inner()
                        .unwrap()
                        .into_iter()
                        .try_for_each(|(mutant, event)| self.journal.record(mutant, event))?;
                }
            }
        }
        Ok(())
    }
}

pub(crate) fn try_test(test: &Test, mutant: &Mutant, grace: Time) -> Result<Event> {
    let name = test.name.clone();
    match test.run_with(&[mutant], grace)? {
        Ending::Passed => {}
        Ending::TimedOut { is_asleep } => return Ok(Event::TimedOut { test: name, is_asleep }),
        Ending::Failed => {
            for _ in 0..RERUNS {
                if test.run_with(&[mutant], grace)? != Ending::Passed {
                    return Ok(Event::Failed(name));
                }
            }
        }
    }
    Ok(Event::Passed(name))
}
