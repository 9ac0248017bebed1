//! Runs Exuvia beside its peers, and reports each ratio.

mod chart;
mod format;
mod job;
mod markdown;
mod memory;
mod peers;
mod process;
mod report;
mod runner;
mod sample;
mod sources;
mod suites;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use indicatif::{ProgressBar, ProgressStyle};

use crate::job::{Benchmark, Job};
use crate::peers::Peer;
use crate::report::Report;
use crate::runner::Programs;
use crate::suites::{Probe, Scale};

/// Runs Exuvia beside the peers that are installed, and reports each ratio.
///
/// A wrong answer or a failed run gives exit status 1. A ratio beyond its row's bound is only named.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
struct Options {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "BENCHMARK", value_parser = benchmark_names())]
    names: Vec<String>,

    /// Run every job this many times [default: as often as fits its allowance]
    #[arg(long, short, value_name = "N", default_value_if("smoke", "true", "1"))]
    repetitions: Option<NonZero<usize>>,

    /// Only check the answers: small sizes, one run, no bounds, and no cranelift-jit to build
    #[arg(long)]
    smoke: bool,

    /// Peers to leave out
    #[arg(long, value_name = "PEER", value_delimiter = ',', value_parser = peer_names(), ignore_case = true)]
    without: Vec<String>,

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
    /// Touch so many bytes of memory, as the benchmarks do before a run
    #[command(hide = true)]
    Touch { bytes: usize },
}

fn benchmark_names() -> PossibleValuesParser {
    suites::all().map(|listing| PossibleValue::new(listing.name).help(listing.about)).into()
}

fn peer_names() -> PossibleValuesParser {
    let benchmarks = Vec::from_iter(suites::all().map(|listing| (listing.build)(Scale::Smoke)));
    let peers = benchmarks.iter().flat_map(Benchmark::jobs).filter_map(Job::peer);
    BTreeSet::from_iter(peers.map(|peer| peer.name)).into()
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the package is in the workspace")
}

fn main() -> ExitCode {
    let options = Options::parse();
    let result = match &options.command {
        Some(Command::Redraw { results }) => redraw(results),
        Some(Command::Probe(probe)) => probe.run(),
        Some(Command::Touch { bytes }) => memory::touch(*bytes),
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
        progress.set_prefix(*name);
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
    for row in report.rows.iter().filter(|row| row.met == Some(false)) {
        eprintln!("Beyond its bound: {}", markdown::against_its_bound(row));
    }
    eprintln!("\nThe table, the JSON and the charts are in {}", out.display());
    ensure!(report.failures.is_empty(), "{} of the jobs failed", report.failures.len());
    Ok(())
}

impl Options {
    fn benchmarks(&self) -> Vec<(&'static str, Benchmark)> {
        let scale = if self.smoke { Scale::Smoke } else { Scale::Full };
        suites::all()
            .filter(|listing| {
                self.names.is_empty() || self.names.iter().any(|name| name == listing.name)
            })
            .map(|listing| (listing.name, (listing.build)(scale)))
            .collect()
    }

    fn wants(&self, peer: &Peer) -> bool {
        let is_left_out = self.without.iter().any(|name| name.eq_ignore_ascii_case(peer.name));
        // That peer builds a second Cranelift, which takes minutes.
        !(is_left_out || self.smoke && peer.name == "cranelift-jit")
    }
}
