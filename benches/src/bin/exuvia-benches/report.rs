//! The results of a run: what `results.json` holds, and the table and the charts are made from.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::format::quantity;
use crate::job::{Benchmark, Curve, Figure, Origin, Pen, Row, Target, Unit};
use crate::runner::Runs;
use crate::sample::Summary;
use crate::{chart, markdown};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) machine: String,
    /// The version of each peer that ran.
    pub(crate) peers: BTreeMap<String, String>,
    /// The sizes were too small for the targets to apply.
    pub(crate) smoke: bool,
    pub(crate) rows: Vec<RowResult>,
    pub(crate) curves: Vec<CurveResult>,
    pub(crate) failures: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RowResult {
    pub(crate) benchmark: String,
    pub(crate) what: String,
    pub(crate) unit: Unit,
    pub(crate) ours: Side,
    pub(crate) theirs: Option<Side>,
    /// Our median over theirs.
    pub(crate) ratio: Option<f64>,
    pub(crate) target: Option<Target>,
    pub(crate) met: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Side {
    pub(crate) label: String,
    pub(crate) is_peer: bool,
    /// `None` for a constant.
    pub(crate) command: Option<String>,
    /// `None` if the job failed, or its peer is missing.
    pub(crate) summary: Option<Summary>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CurveResult {
    pub(crate) benchmark: String,
    pub(crate) title: String,
    pub(crate) counted: String,
    pub(crate) counts: Vec<u64>,
    pub(crate) lines: Vec<LineResult>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LineResult {
    pub(crate) label: String,
    pub(crate) pen: Pen,
    /// One for each count.
    pub(crate) nanoseconds: Vec<Option<Summary>>,
}

impl Report {
    pub(crate) fn add(&mut self, name: &str, benchmark: &Benchmark, runs: &[Runs<'_>]) {
        for Runs { job, samples } in runs {
            self.failures.extend(samples.as_ref().err().map(|error| format!("{job}: {error:#}")));
        }
        for row in &benchmark.rows {
            self.add_row(name, row, runs);
        }
        if let Some(curve) = &benchmark.curve {
            self.add_curve(name, curve, runs);
        }
    }

    fn add_row(&mut self, name: &str, row: &Row, runs: &[Runs<'_>]) {
        let mut side = |figure: &Figure| Side {
            label: figure.label.clone(),
            is_peer: figure.job().is_some_and(|job| job.peer().is_some()),
            command: figure.job().map(ToString::to_string),
            summary: self.summarise(figure, runs),
        };
        let (ours, theirs) = (side(&row.ours), row.theirs.as_ref().map(side));
        let medians = (ours.summary.zip(theirs.as_ref().and_then(|side| side.summary)))
            .map(|(ours, theirs)| (ours.median, theirs.median))
            // A zero is something that never happened, such as a pause, and has no ratio.
            .filter(|&(ours, theirs)| ours > 0.0 && theirs > 0.0);
        let target = row.target.filter(|_| !self.smoke);
        self.rows.push(RowResult {
            benchmark: name.to_owned(),
            what: row.what.clone(),
            unit: row.ours.unit,
            ours,
            theirs,
            ratio: medians.map(|(ours, theirs)| ours / theirs),
            target,
            met: target.zip(medians).map(|(target, (ours, theirs))| target.is_met(ours, theirs)),
        });
    }

    fn add_curve(&mut self, name: &str, curve: &Curve, runs: &[Runs<'_>]) {
        let lines = curve.lines.iter().map(|line| LineResult {
            label: line.label.to_owned(),
            pen: line.pen,
            nanoseconds: line.figures.iter().map(|figure| self.summarise(figure, runs)).collect(),
        });
        let lines = lines.filter(|line| line.nanoseconds.iter().any(Option::is_some)).collect();
        self.curves.push(CurveResult {
            benchmark: name.to_owned(),
            title: curve.title.to_owned(),
            counted: curve.counted.to_owned(),
            counts: curve.counts.clone(),
            lines,
        });
    }

    fn summarise(&mut self, figure: &Figure, runs: &[Runs<'_>]) -> Option<Summary> {
        let (job, metric) = match &figure.origin {
            Origin::Measured(job, metric) => (job, metric),
            Origin::Fixed(value) => return Summary::of(vec![*value]),
        };
        let samples = runs.iter().find(|runs| runs.job == job)?.samples.as_ref().ok()?;
        let values: Result<Vec<_>> = samples.iter().map(|sample| sample.values(metric)).collect();
        let values = values.map_err(|error| self.failures.push(format!("{job}: {error:#}")));
        Summary::of(values.ok()?.concat())
    }

    /// Writes the JSON, the table and the charts into `dir`.
    pub(crate) fn write(&self, dir: &Path) -> Result<()> {
        let write = |name: &str, text: String| {
            let file = dir.join(name);
            fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))
        };
        write("results.json", serde_json::to_string_pretty(self)? + "\n")?;
        write("results.md", markdown::render(self))?;
        let curves = self.curves.iter().map(|curve| (&*curve.benchmark, chart::curve(curve)));
        for (name, svg) in curves.chain([("ratios", chart::ratios(&self.rows))]) {
            svg.map_or(Ok(()), |svg| write(&format!("{name}.svg"), svg))?;
        }
        Ok(())
    }
}

pub(crate) fn describe_machine() -> Result<String> {
    let read = |file| fs::read_to_string(file).context(file);
    let field = |text: &str, name| {
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    };
    let model = field(&read("/proc/cpuinfo")?, "model name");
    let kibibytes = field(&read("/proc/meminfo")?, "MemTotal").context("no MemTotal")?;
    Ok(format!(
        "{} CPUs ({}), {} of memory, Linux {}",
        std::thread::available_parallelism()?,
        model.as_deref().unwrap_or(std::env::consts::ARCH),
        quantity(kibibytes.trim_end_matches(" kB").parse::<f64>()? * 1024.0, Unit::Bytes),
        read("/proc/sys/kernel/osrelease")?.trim(),
    ))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::job::{Job, Program, row};
    use crate::peers::Peer;
    use crate::process::Finished;
    use crate::sample::Sample;

    fn took<'a>(job: &'a Job, millis: &[u64]) -> Runs<'a> {
        let sample = |&millis: &u64| {
            let wall_time = Duration::from_millis(millis);
            Sample::new(&Finished { wall_time, peak_bytes: 1, stdout: String::new() }, None)
        };
        Runs { job, samples: millis.iter().map(sample).collect() }
    }

    #[test]
    fn verdicts_follow_the_medians_and_a_missing_peer_has_none() {
        let ours = Job::new(Program::Probe, "", None);
        const GO: Peer = Peer { name: "Go", checks: &[], how_to_get: "", build: &[], run: &[] };
        let [go, beam] =
            [&GO, &Peer { name: "BEAM", ..GO }].map(|peer| Job::new(Program::Peer(peer), "", None));
        let time = || row("a < b", ours.time());
        let rows = [
            time().speedup(go.time(), 4.0),
            time().speedup(go.time(), 4.1),
            time().cost(go.time(), 0.25),
            time().cost(go.time(), 0.24),
            time().below(ours.time()),
            time().speedup(beam.time(), 1.0),
        ];
        let mut report = Report::default();
        report.add("b", &Benchmark::new(1, rows), &[took(&ours, &[9, 10, 500]), took(&go, &[40])]);

        let verdicts: Vec<_> = report.rows.iter().map(|row| row.met).collect();
        let [met, unmet] = [Some(true), Some(false)];
        assert_eq!(verdicts, [met, unmet, met, unmet, unmet, None]);
        assert!(report.failures.is_empty());
        let table = markdown::render(&report);
        let lines = "| `b`: a < b | 10.0 ms (9.00–500, n=3) | Go: 40.0 ms (n=1) | 4.00× speed |\n\
                     |  |  | Go: ditto | 4.00× speed |";
        assert!(table.contains(lines), "{table}");
        let line = markdown::against_its_bound(&report.rows[1]);
        assert_eq!(line, "b: a < b, against Go: 4.00× speed (≥4.1×)");
        assert!(chart::ratios(&report.rows).unwrap().contains(">a &lt; b<"));
    }

    #[test]
    fn slow_job_runs_three_times_and_a_quick_one_stops_at_its_allowance() {
        let job = Job::new(Program::Probe, "", None);
        let is_done = |millis: &[u64], repetitions| {
            took(&job, millis).progress(Duration::from_secs(1), repetitions) >= 1.0
        };
        assert!(!is_done(&[5000; 2], None) && is_done(&[5000; 3], None));
        assert!(!is_done(&[100; 9], None) && is_done(&[100; 10], None));
        assert!(!is_done(&[1; 100], None) && is_done(&[1; 101], None));
        assert!(!is_done(&[5000; 4], Some(5)) && is_done(&[1], Some(1)));
    }

    #[test]
    fn reading_that_was_never_printed_is_a_failure() {
        let job = Job::new(Program::Probe, "churn", None);
        let rows = [row("cost", job.reading("body_ns", Unit::Nanoseconds))];
        let mut report = Report::default();
        report.add("b", &Benchmark::new(1, rows), &[took(&job, &[1])]);
        assert_eq!(report.failures, ["exuvia-benches probe churn: no reading of body_ns"]);
    }
}
