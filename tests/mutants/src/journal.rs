//! What has been learnt of each mutant. It is appended to a file as it comes, so that a run can stop anywhere.

use crate::mutant::Mutant;
use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::marker::PhantomData;
use std::path::Path;
use std::sync::{Arc, Mutex};

/// The first two have the compiler's reason, and the others the name of a test.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Event {
    Unviable(String),
    /// It may be viable, but cannot be put behind a switch.
    Unswitchable(String),
    Passed(String),
    Failed(String),
    /// The test ran out of time, which counts for nothing until it has done so on idle cores.
    TimedOut {
        test: String,
        is_asleep: bool,
    },
    /// The test ran out of time on idle cores.
    Hung(String),
    /// The test that killed it has gone.
    Revived,
}

#[derive(Clone, Default)]
pub(crate) struct History {
    /// The last event, unless that has left it alive.
    pub(crate) verdict: Option<Event>,
    pub(crate) is_unswitchable: bool,
    pub(crate) passed: Arc<HashSet<String>>,
}

impl History {
    pub(crate) fn has_switch(&self) -> bool {
        !self.is_unswitchable && !matches!(self.verdict, Some(Event::Unviable(_)))
    }

    /// The test that has failed or run out of time.
    pub(crate) fn killer(&self) -> Option<&str> {
        match self.verdict.as_ref()? {
            Event::Failed(test) | Event::TimedOut { test, .. } | Event::Hung(test) => Some(test),
            _ => None,
        }
    }

    fn add(&mut self, event: Event) {
        self.verdict = match event {
            Event::Passed(test) => {
                Arc::make_mut(&mut self.passed).insert(test);
                None
            }
            Event::Unswitchable(_) => {
                self.is_unswitchable = true;
                None
            }
            Event::Revived => None,
            verdict => Some(verdict),
        };
    }
}

pub(crate) struct Journal {
    log: Log<(String, Event)>,
    histories: Mutex<HashMap<String, History>>,
}

impl Journal {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (log, events) = Log::open(path)?;
        let mut histories = HashMap::<String, History>::new();
        for (key, event) in events {
            histories.entry(key).or_default().add(event);
        }
        Ok(Self { log, histories: Mutex::new(histories) })
    }

    pub(crate) fn of(&self, mutant: &Mutant) -> History {
        self.histories.lock().unwrap().get(&mutant.key).cloned().unwrap_or_default()
    }

    pub(crate) fn record(&self, mutant: &Mutant, event: Event) -> Result<()> {
        self.log.append(&(mutant.key.clone(), event.clone()))?;
        self.histories.lock().unwrap().entry(mutant.key.clone()).or_default().add(event);
        Ok(())
    }
}

/// A file with one JSON value on each line.
pub(crate) struct Log<T>(File, PhantomData<T>);

impl<T: Serialize + DeserializeOwned> Log<T> {
    /// Also gives the values that it has.
    pub(crate) fn open(path: &Path) -> Result<(Self, Vec<T>)> {
        let file = File::options().create(true).append(true).open(path)?;
        let values = fs::read_to_string(path)?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?;
        Ok((Self(file, PhantomData), values))
    }

    pub(crate) fn append(&self, value: &T) -> Result<()> {
        // In one write, so that the lines of two threads do not mix.
        Ok((&self.0).write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
    }
}
