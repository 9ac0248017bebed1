//! Runs Exuvia beside its peers, and reports each ratio against its target.

mod chart;
mod format;
mod job;
mod markdown;
mod peers;
mod probes;
mod process;
mod report;
mod runner;
mod sample;
mod sources;
mod table;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};

use crate::job::{Benchmark, Job};
use crate::peers::Peer;
use crate::probes::Probe;
use crate::report::Report;
use crate::runner::Programs;
use crate::table::{Name, Scale};

/// Runs Exuvia beside the peers that are installed, and reports each ratio against its target.
///
/// A wrong answer or a failed run gives exit status 1. A missed target does not.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Options {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "BENCHMARK")]
    names: Vec<Name>,

    /// Run every job this many times [default: 3 to 101, fewer for slow jobs]
    #[arg(long, short, value_name = "N", default_value_if("smoke", "true", "1"))]
    repetitions: Option<NonZero<usize>>,

    /// Only check the answers: small sizes, one run, no targets, and no cranelift-jit to build
    #[arg(long)]
    smoke: bool,

    /// Peers to leave out
    #[arg(long, value_name = "PEER", value_delimiter = ',')]
    without: Vec<Peer>,

    /// The `exuvia` command to measure [default: build it from this checkout]
    #[arg(long, value_name = "FILE")]
    exuvia: Option<PathBuf>,

    /// Where to write the table, the JSON and the charts [default: target/benchmarks]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make the table and the charts again, beside the results.json of an earlier run
    Redraw { results: PathBuf },
    /// Run one library measurement in this process, as the benchmarks do in a child
    #[command(subcommand)]
    Probe(Probe),
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the package is in the workspace")
}

fn main() -> ExitCode {
    let options = Options::parse();
    let result = match &options.command {
        Some(Command::Redraw { results }) => redraw(results),
        Some(Command::Probe(probe)) => probe.run(),
        None => run(&options),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn redraw(results: &Path) -> Result<()> {
    let cannot_read = || format!("cannot read {}", results.display());
    let json = fs::read_to_string(results).with_context(cannot_read)?;
    let report: Report = serde_json::from_str(&json).with_context(cannot_read)?;
    report.write(&results.with_file_name(""))
}

fn run(options: &Options) -> Result<()> {
    ensure!(options.smoke || !cfg!(debug_assertions), "measure with --release, or pass --smoke");
    let benchmarks = options.benchmarks();
    let jobs = benchmarks.iter().flat_map(|(_, benchmark)| benchmark.jobs());
    let peers: BTreeSet<_> =
        jobs.filter_map(Job::peer).filter(|&peer| options.wants(peer)).collect();
    let programs = Programs::build(options.exuvia.as_deref(), peers)?;

    let out = options.out.clone().unwrap_or_else(|| programs.target_dir.join("benchmarks"));
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let mut report = Report {
        machine: report::describe_machine()?,
        peers: programs.peers.iter().map(|(peer, text)| (peer.to_string(), text.clone())).collect(),
        smoke: options.smoke,
        ..Report::default()
    };
    // An unwritable directory is found before any time is spent.
    report.write(&out)?;

    let style = ProgressStyle::with_template("{elapsed:>4} [{pos}/{len}] {prefix}, {wide_msg}")?;
    let progress = ProgressBar::new(benchmarks.len() as u64).with_style(style);
    progress.enable_steady_tick(Duration::from_secs(1));
    for (name, benchmark) in &benchmarks {
        progress.set_prefix(name.clone());
        let runs = programs.run(benchmark, options.repetitions.map(NonZero::get), &progress);
        report.add(name, benchmark, &runs);
        // After each, so that an interrupted run keeps what it has.
        report.write(&out)?;
        let seconds = progress.elapsed().as_secs();
        progress.suspend(|| eprintln!("Ran {name} ({seconds} s so far)"));
        progress.inc(1);
    }
    progress.finish_and_clear();

    io::stdout().write_all(markdown::render(&report).as_bytes())?;
    eprintln!("\nThe table, the JSON and the charts are in {}", out.display());
    ensure!(report.failures.is_empty(), "{} of the jobs failed", report.failures.len());
    Ok(())
}

impl Options {
    fn benchmarks(&self) -> Vec<(String, Benchmark)> {
        let scale = if self.smoke { Scale::Smoke } else { Scale::Full };
        (Name::value_variants().iter())
            .filter(|name| self.names.is_empty() || self.names.contains(name))
            .filter_map(|name| Some((name.to_possible_value()?, name.benchmark(scale))))
            .map(|(name, benchmark)| (name.get_name().to_owned(), benchmark))
            .collect()
    }

    fn wants(&self, peer: Peer) -> bool {
        // That peer builds a second Cranelift, which takes minutes.
        !(self.without.contains(&peer) || self.smoke && peer == Peer::CraneliftJit)
    }
}
