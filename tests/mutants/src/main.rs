//! Mutation testing of the protocol, on Linux. `docs/verification.md` gives the method and the score.
//!
//! cargo-mutants chooses the mutants, but would build each by itself, which takes many hours. Here a copy of the project is
//! built once, with every mutant behind a switch. Each mutant then meets only the tests that reach it.

mod alone;
mod compile;
mod flavour;
mod journal;
mod mutant;
mod process;
mod report;
mod schemata;
mod suite;
mod tree;
mod trials;

use anyhow::Result;
use clap::Parser;
use flavour::Flavour;
use journal::Journal;
use std::path::Path;
use std::time::{Duration, Instant};
use tree::Tree;
use trials::Trials;

/// Tries the tests against each mutant of the protocol. It goes on from where it last stopped.
#[derive(Parser)]
struct Options {
    /// Start no test after this many seconds
    #[arg(long, value_name = "SECONDS")]
    time: Option<u64>,
    /// Give each mutant only its likeliest tests, up to this many seconds of them
    #[arg(long, value_name = "SECONDS", default_value_t = f64::INFINITY)]
    effort: f64,
    /// Try only the mutants that have one of these in their names
    #[arg(long, value_name = "TEXT")]
    mutant: Vec<String>,
    /// Try only the tests that have one of these in their names
    #[arg(long, value_name = "TEXT")]
    test: Vec<String>,
    /// Measure and try the chosen tests again, as you must if you have changed them
    #[arg(long, requires = "test")]
    again: bool,
    /// Leave out these builds of the tests
    #[arg(long, value_name = "BUILD", value_delimiter = ',')]
    without: Vec<Flavour>,
    /// How many tests run at a time
    #[arg(long, default_value_t = std::thread::available_parallelism().map_or(1, usize::from))]
    jobs: usize,
}

impl Options {
    fn wants_mutant(&self, name: &str) -> bool {
        self.mutant.is_empty() || self.mutant.iter().any(|text| name.contains(text))
    }

    fn wants_test(&self, name: &str) -> bool {
        self.test.is_empty() || self.test.iter().any(|text| name.contains(text))
    }
}

/// Shares out work among threads, until the time is up.
#[derive(Clone, Copy)]
struct Workers {
    count: usize,
    deadline: Option<Instant>,
}

impl Workers {
    fn have_time(self) -> bool {
        self.deadline.is_none_or(|deadline| Instant::now() < deadline)
    }

    fn each<T: Send>(self, items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
        let items = std::sync::Mutex::new(items.into_iter());
        let next = || items.lock().unwrap().next().filter(|_| self.have_time());
        std::thread::scope(|scope| {
            let worker = || std::iter::from_fn(next).try_for_each(&work);
            let threads = Vec::from_iter((0..self.count).map(|_| scope.spawn(worker)));
            threads.into_iter().try_for_each(|thread| thread.join().expect("no worker panics"))
        })
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let deadline = options.time.map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let workers = Workers { count: options.jobs, deadline };
    let project = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let folder = project.join("target/mutants");
    std::fs::create_dir_all(&folder)?;

    let tree = Tree::read(&project)?;
    let mutants = mutant::list(&tree, &folder)?;
    let journal = Journal::open(&folder.join("results.jsonl"))?;
    let mut programs = Vec::new();
    for flavour in Flavour::ALL.into_iter().filter(|it| !options.without.contains(it)) {
        programs.extend(compile::programs(flavour, &tree, &mutants, &journal, &folder)?);
    }
    let tests = suite::measure(&programs, &mutants, &options, workers, &folder)?;
    alone::try_all(&tree, &mutants, &tests, &journal, (&options, workers), &folder)?;
    let trials = Trials::new(&mutants, &tests, &journal, &options, workers);
    trials.run(&folder.join("sifted.jsonl"))?;
    report::write(&mutants, &tests, &journal, &folder.join("survivors.txt"))
}
