//! Every benchmark. Each suite holds its own rows, probes and peers.
//!
//! A *probe* measures the libraries. It runs in a process of its own, so that the kernel's count of
//! its memory is its own, and prints [readings and an answer](crate::sample).

mod calls;
mod cycles;
mod installs;
mod tasks;
mod workload;

use anyhow::Result;

use crate::job::Benchmark;

/// The most that ten times the work may cost, and still count as linear.
const LINEAR: f64 = 12.0;
/// The most that far more of something may cost, and still count as flat.
const FLAT: f64 = 2.0;

/// A benchmark that the command line can name.
pub(crate) struct Listing {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) build: fn(Scale) -> Benchmark,
}

pub(crate) fn all() -> impl Iterator<Item = &'static Listing> {
    [calls::BENCHMARKS, installs::BENCHMARKS, cycles::BENCHMARKS, tasks::BENCHMARKS]
        .into_iter()
        .flatten()
}

#[derive(clap::Subcommand)]
pub(crate) enum Probe {
    #[command(flatten)]
    Calls(calls::Probe),
    #[command(flatten)]
    Installs(installs::Probe),
    #[command(flatten)]
    Cycles(cycles::Probe),
    #[command(flatten)]
    Tasks(tasks::Probe),
}

impl Probe {
    pub(crate) fn run(&self) -> Result<()> {
        match self {
            Self::Calls(probe) => probe.run(),
            Self::Installs(probe) => probe.run(),
            Self::Cycles(probe) => probe.run(),
            Self::Tasks(probe) => probe.run(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scale {
    Full,
    Smoke,
}

impl Scale {
    fn pick(self, full: u64, smoke: u64) -> u64 {
        if self == Self::Full { full } else { smoke }
    }

    fn million(self) -> u64 {
        self.pick(1_000_000, 10_000)
    }
}

fn sum_below(n: u64) -> u64 {
    n * (n - 1) / 2
}

fn powers_of_ten(from: u64, to: u64) -> Vec<u64> {
    std::iter::successors(Some(from), |n| Some(n * 10)).take_while(|&n| n <= to).collect()
}
