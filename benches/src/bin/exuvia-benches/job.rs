//! The words of the benchmark table: a job is a process to run, a figure is something read from its
//! runs, and a row holds one figure against another.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::memory::Memory;
use crate::peers::Peer;
use crate::sources::Source;

/// A job that passes this to `--stats-json` has the file's numbers among its readings.
pub(crate) const STATS_FILE: &str = "stats.json";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Program {
    /// `exuvia run` of a file, named from the workspace's root.
    Guest(&'static str),
    Generated(Source),
    /// This binary's `probe` subcommand.
    Probe,
    Peer(&'static Peer),
}

#[derive(Clone, PartialEq)]
pub(crate) struct Job {
    pub(crate) label: String,
    pub(crate) program: Program,
    pub(crate) args: Vec<String>,
    /// What it must print on a line of its own. With `None` it checks itself, and prints no answer.
    pub(crate) answer: Option<u64>,
    /// A file that it must leave behind, not empty.
    pub(crate) writes: Option<&'static str>,
    pub(crate) memory: Memory,
    /// It is run this often, whatever its allowance.
    pub(crate) fewest_runs: usize,
}

impl Job {
    pub(crate) fn new(program: Program, args: impl Display, answer: Option<u64>) -> Self {
        let label = match program {
            Program::Peer(peer) => peer.to_string(),
            _ => "Exuvia".to_owned(),
        };
        Self {
            label,
            program,
            args: Vec::new(),
            answer,
            writes: None,
            memory: Memory::JustUsed,
            fewest_runs: 3,
        }
        .with(args)
    }

    /// The same job with more arguments, split at spaces.
    pub(crate) fn with(&self, args: impl Display) -> Self {
        let mut job = self.clone();
        job.args.extend(args.to_string().split_whitespace().map(str::to_owned));
        job
    }

    pub(crate) fn called(self, label: impl Display) -> Self {
        Self { label: label.to_string(), ..self }
    }

    pub(crate) fn writing(self, file: &'static str) -> Self {
        Self { writes: Some(file), ..self }
    }

    /// For a job that is so slow that its spread does not matter, or that prints many values in a run.
    pub(crate) fn once_is_enough(self) -> Self {
        Self { fewest_runs: 1, ..self }
    }

    pub(crate) fn on_idle_memory(self) -> Self {
        Self { memory: Memory::Idle, ..self }
    }

    pub(crate) fn peer(&self) -> Option<&'static Peer> {
        match self.program {
            Program::Peer(peer) => Some(peer),
            _ => None,
        }
    }

    pub(crate) fn time(&self) -> Figure {
        self.figure(Metric::WallTime, Unit::Nanoseconds)
    }

    pub(crate) fn memory(&self) -> Figure {
        self.figure(Metric::PeakMemory, Unit::Bytes)
    }

    pub(crate) fn reading(&self, name: impl Display, unit: Unit) -> Figure {
        self.figure(Metric::Readings(name.to_string()), unit)
    }

    pub(crate) fn first_reading(&self, name: impl Display, unit: Unit) -> Figure {
        self.figure(Metric::FirstReading(name.to_string()), unit)
    }

    pub(crate) fn p99(&self, name: impl Display, unit: Unit) -> Figure {
        self.figure(Metric::P99(name.to_string()), unit)
    }

    fn figure(&self, metric: Metric, unit: Unit) -> Figure {
        Figure { label: self.label.clone(), unit, origin: Origin::Measured(self.clone(), metric) }
    }
}

impl Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.program {
            Program::Guest(file) => write!(f, "exuvia run {file}"),
            Program::Generated(source) => write!(f, "exuvia run {source}"),
            Program::Probe => write!(f, "exuvia-benches probe"),
            Program::Peer(peer) => write!(f, "{peer}:"),
        }?;
        self.args.iter().try_for_each(|arg| write!(f, " {arg}"))
    }
}

#[derive(Clone)]
pub(crate) enum Metric {
    WallTime,
    PeakMemory,
    /// Every value that a run printed under this name.
    Readings(String),
    FirstReading(String),
    /// The least of them that 99 in a hundred do not exceed.
    P99(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    Nanoseconds,
    Bytes,
    Count,
}

#[derive(Clone)]
pub(crate) struct Figure {
    pub(crate) label: String,
    pub(crate) unit: Unit,
    pub(crate) origin: Origin,
}

#[derive(Clone)]
pub(crate) enum Origin {
    Measured(Job, Metric),
    Fixed(f64),
}

impl Figure {
    pub(crate) fn fixed(label: &str, value: u64, unit: Unit) -> Self {
        Self { label: label.to_owned(), unit, origin: Origin::Fixed(value as f64) }
    }

    pub(crate) fn called(self, label: impl Display) -> Self {
        Self { label: label.to_string(), ..self }
    }

    pub(crate) fn job(&self) -> Option<&Job> {
        match &self.origin {
            Origin::Measured(job, _) => Some(job),
            Origin::Fixed(_) => None,
        }
    }
}

/// A bound on the ratio of two medians. Every figure that has one is a cost: less is better.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    /// Theirs over ours is this or more.
    SpeedupAtLeast(f64),
    /// Ours over theirs is this or less.
    CostAtMost(f64),
    /// Ours over theirs is less than this.
    CostBelow(f64),
}

impl Target {
    pub(crate) fn is_met(self, ours: f64, theirs: f64) -> bool {
        match self {
            Self::SpeedupAtLeast(bound) => theirs / ours >= bound,
            Self::CostAtMost(bound) => ours / theirs <= bound,
            Self::CostBelow(bound) => ours / theirs < bound,
        }
    }
}

pub(crate) struct Row {
    pub(crate) what: String,
    pub(crate) ours: Figure,
    pub(crate) theirs: Option<Figure>,
    pub(crate) target: Option<Target>,
}

pub(crate) fn row(what: impl Display, ours: Figure) -> Row {
    Row { what: what.to_string(), ours, theirs: None, target: None }
}

impl Row {
    pub(crate) fn beside(self, theirs: Figure) -> Self {
        Self { theirs: Some(theirs), ..self }
    }

    pub(crate) fn speedup(self, theirs: Figure, at_least: f64) -> Self {
        Self { target: Some(Target::SpeedupAtLeast(at_least)), ..self.beside(theirs) }
    }

    pub(crate) fn cost(self, theirs: Figure, at_most: f64) -> Self {
        Self { target: Some(Target::CostAtMost(at_most)), ..self.beside(theirs) }
    }

    pub(crate) fn below(self, theirs: Figure) -> Self {
        Self { target: Some(Target::CostBelow(1.0)), ..self.beside(theirs) }
    }
}

/// Times against a count, drawn as a log-log chart.
pub(crate) struct Curve {
    pub(crate) title: &'static str,
    pub(crate) counted: &'static str,
    pub(crate) counts: Vec<u64>,
    pub(crate) lines: Vec<Line>,
}

/// A figure for each of its curve's counts.
pub(crate) struct Line {
    pub(crate) label: &'static str,
    pub(crate) pen: Pen,
    pub(crate) figures: Vec<Figure>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pen {
    Ours,
    OursDashed,
    Baseline,
    FirstPeer,
    SecondPeer,
}

impl Curve {
    pub(crate) fn new(title: &'static str, counted: &'static str, counts: &[u64]) -> Self {
        Self { title, counted, counts: counts.to_vec(), lines: Vec::new() }
    }

    pub(crate) fn line(
        mut self,
        label: &'static str,
        pen: Pen,
        at: impl Fn(u64) -> Figure,
    ) -> Self {
        let figures = self.counts.iter().map(|&count| at(count)).collect();
        self.lines.push(Line { label, pen, figures });
        self
    }
}

/// Rows whose jobs take turns, so that a change in the machine's speed touches them alike.
pub(crate) struct Benchmark {
    /// About how much time each job gets for its runs.
    pub(crate) allowance: Duration,
    /// How many bytes are touched before a job's first run. Its own peak is known after that.
    pub(crate) memory: u64,
    pub(crate) rows: Vec<Row>,
    pub(crate) curve: Option<Curve>,
}

impl Benchmark {
    pub(crate) fn new(allowance_seconds: u64, rows: impl Into<Vec<Row>>) -> Self {
        Self {
            allowance: Duration::from_secs(allowance_seconds),
            memory: 0,
            rows: rows.into(),
            curve: None,
        }
    }

    /// For jobs that need up to so many bytes.
    pub(crate) fn needing(self, memory: u64) -> Self {
        Self { memory, ..self }
    }

    pub(crate) fn with(self, curve: Curve) -> Self {
        Self { curve: Some(curve), ..self }
    }

    /// Each job once, however many figures are read from it.
    pub(crate) fn jobs(&self) -> Vec<&Job> {
        let in_rows = self.rows.iter().flat_map(|row| [&row.ours].into_iter().chain(&row.theirs));
        let lines = self.curve.iter().flat_map(|curve| &curve.lines);
        let mut jobs = Vec::new();
        for job in in_rows.chain(lines.flat_map(|line| &line.figures)).filter_map(Figure::job) {
            if !jobs.contains(&job) {
                jobs.push(job);
            }
        }
        jobs
    }
}
