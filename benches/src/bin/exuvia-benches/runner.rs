//! Builds the programs, and runs a benchmark's jobs in turn.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use crate::job::{Benchmark, Job, Program, STATS_FILE};
use crate::memory::{LEAST_TO_TOUCH, Memory, TIME_TO_GO_IDLE};
use crate::peers::Peer;
use crate::process;
use crate::sample::Sample;

/// Unless the user gives a number, a job is run no more often than this, whatever its allowance.
const MOST_RUNS: usize = 101;
const TIMEOUT: Duration = Duration::from_secs(300);

/// The programs that jobs run.
pub(crate) struct Programs {
    this: PathBuf,
    exuvia: PathBuf,
    /// Where Cargo builds.
    pub(crate) target_dir: PathBuf,
    /// The peers that were built, with their versions.
    pub(crate) peers: BTreeMap<&'static Peer, String>,
}

/// The runs of one job, or why they stopped.
pub(crate) struct Runs<'a> {
    pub(crate) job: &'a Job,
    pub(crate) samples: Result<Vec<Sample>>,
}

impl Runs<'_> {
    /// How much of its share the job has had. At 1 it is done.
    pub(crate) fn progress(&self, allowance: Duration, repetitions: Option<usize>) -> f64 {
        let Ok(samples) = &self.samples else { return 1.0 };
        let of = |count: usize| samples.len() as f64 / count as f64;
        let idle = if self.job.memory == Memory::Idle { TIME_TO_GO_IDLE } else { Duration::ZERO };
        let used: Duration = samples.iter().map(|sample| idle + sample.wall_time).sum();
        let (fewest, most) = (self.job.fewest_runs, MOST_RUNS);
        repetitions.map_or(used.div_duration_f64(allowance).clamp(of(most), of(fewest)), of)
    }
}

/// Builds in the profile of this binary.
fn build_exuvia(target_dir: &Path) -> Result<PathBuf> {
    let (profile, folder) =
        if cfg!(debug_assertions) { ("dev", "debug") } else { ("release", "release") };
    let status = Command::new("cargo")
        .args(["build", "--package", "exuvia", "--profile", profile, "--target-dir"])
        .arg(target_dir)
        .current_dir(crate::workspace())
        .status();
    ensure!(status.context("cannot start cargo")?.success(), "cannot build exuvia");
    Ok(target_dir.join(folder).join("exuvia"))
}

impl Programs {
    /// Builds `exuvia` unless it is given, and those of `peers` that are installed.
    pub(crate) fn build(
        exuvia: Option<&Path>,
        peers: impl IntoIterator<Item = &'static Peer>,
    ) -> Result<Self> {
        let this = std::env::current_exe()?;
        let target_dir =
            this.ancestors().nth(2).context("run this through `cargo run`")?.to_owned();
        let exuvia = match exuvia {
            Some(given) => fs::canonicalize(given)
                .with_context(|| format!("cannot find {}", given.display()))?,
            None => build_exuvia(&target_dir)?,
        };
        let mut programs = Self { this, exuvia, target_dir, peers: BTreeMap::new() };
        let out = programs.peers_dir();
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
        for peer in peers {
            let Some(version) = peer.version(&out) else {
                eprintln!("{peer} is missing, so its figures are left out: {}", peer.how_to_get);
                continue;
            };
            eprintln!("Building for {peer} ({version})");
            peer.build(&out).with_context(|| format!("cannot build for {peer}"))?;
            programs.peers.insert(peer, version);
        }
        Ok(programs)
    }

    fn peers_dir(&self) -> PathBuf {
        self.target_dir.join("peers")
    }

    /// Runs whichever job is furthest behind, until each has had its `repetitions` or else used its
    /// allowance. So the runs of quick and slow jobs are spread over the same stretch of time.
    pub(crate) fn run<'a>(
        &self,
        benchmark: &'a Benchmark,
        repetitions: Option<usize>,
        progress: &ProgressBar,
    ) -> Vec<Runs<'a>> {
        let mut all: Vec<_> = (benchmark.jobs().into_iter())
            .filter(|job| job.peer().is_none_or(|peer| self.peers.contains_key(peer)))
            .map(|job| Runs { job, samples: Ok(Vec::new()) })
            .collect();
        let progress_of = |runs: &Runs<'_>| runs.progress(benchmark.allowance, repetitions);
        while let Some(runs) = (all.iter_mut())
            .filter(|runs| progress_of(runs) < 1.0)
            .min_by(|a, b| progress_of(a).total_cmp(&progress_of(b)))
        {
            progress.set_message(format!("{:.0}%: {}", 100.0 * progress_of(runs), runs.job));
            let last = runs.samples.as_ref().ok().and_then(|samples| samples.last());
            let bytes = last.map_or(benchmark.memory, |sample| sample.peak_bytes);
            match self.prepare(runs.job.memory, bytes).and_then(|()| self.run_once(runs.job)) {
                Ok(sample) => runs.samples.as_mut().expect("a failed job is done").push(sample),
                Err(error) => runs.samples = Err(error),
            }
            // So that no job always runs in the wake of the same one.
            all.reverse();
        }
        all
    }

    /// For a run that needs so many bytes.
    fn prepare(&self, memory: Memory, bytes: u64) -> Result<()> {
        match memory {
            _ if bytes < LEAST_TO_TOUCH => {}
            Memory::JustUsed => {
                // With a margin, for the kernel's own tables.
                let bytes = (bytes + bytes / 8).to_string();
                process::output_of(Command::new(&self.this).args(["touch", &bytes]))?;
            }
            Memory::Idle => std::thread::sleep(TIME_TO_GO_IDLE),
        }
        Ok(())
    }

    fn run_once(&self, job: &Job) -> Result<Sample> {
        let scratch = tempfile::tempdir()?;
        let guest = |file: PathBuf| {
            let mut command = Command::new(&self.exuvia);
            command.arg("run").arg(file);
            command
        };
        let mut command = match job.program {
            Program::Guest(file) => guest(crate::workspace().join(file)),
            Program::Generated(source) => {
                let file = scratch.path().join(source.to_string());
                source.write(BufWriter::new(File::create(&file)?))?;
                guest(file)
            }
            Program::Probe => {
                let mut command = Command::new(&self.this);
                command.arg("probe");
                command
            }
            Program::Peer(peer) => peer.command(&self.peers_dir()),
        };
        let finished = process::measure(command.args(&job.args).current_dir(&scratch), TIMEOUT)?;

        let mut sample = Sample::new(&finished, job.answer)?;
        let read = |file| fs::read_to_string(scratch.path().join(file)).context(file);
        if job.args.iter().any(|arg| arg == STATS_FILE) {
            sample.add_stats(&read(STATS_FILE)?)?;
        }
        if let Some(file) = job.writes {
            ensure!(!read(file)?.is_empty(), "{file} is empty");
        }
        Ok(sample)
    }
}
