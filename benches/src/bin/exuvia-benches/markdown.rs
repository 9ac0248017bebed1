//! The results as Markdown tables.

use crate::format::{exact, grouped, quantity, significant};
use crate::job::{Target, Unit};
use crate::report::{CurveResult, Report, RowResult, Side};
use crate::sample::Summary;

const NOT_RUN: &str = "not run";

pub(crate) fn render(report: &Report) -> String {
    let mut blocks = vec![format!("Measured on {}.\n", report.machine)];
    if report.smoke {
        blocks.push("A smoke run: it checks answers, and its figures mean nothing.\n".to_owned());
    }
    if !report.peers.is_empty() {
        let versions =
            report.peers.iter().map(|(peer, version)| format!("- {peer}: `{version}`\n"));
        blocks.push(versions.collect());
    }
    blocks
        .push("Each figure is a median, with its quartiles and the number of values.\n".to_owned());
    let header = ["benchmark", "what", "Exuvia", "against", "ratio", "target", "result"];
    blocks.push(table(header.map(str::to_owned).into(), report.rows.iter().map(row)));
    blocks.extend(report.curves.iter().filter(|curve| !curve.lines.is_empty()).map(curve));
    blocks.extend(report.failures.iter().map(|failure| {
        failure.lines().fold("Failed:\n\n".to_owned(), |block, line| block + "    " + line + "\n")
    }));
    blocks.join("\n")
}

fn table(header: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rule = vec!["---".to_owned(); header.len()];
    let lines = [header, rule].into_iter().chain(rows);
    lines.map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}

fn row(row: &RowResult) -> Vec<String> {
    let side = |side: &Side| match (side.summary, &side.command) {
        (Some(constant), None) => quantity(constant.median, row.unit),
        (summary, _) => figure(summary, row.unit),
    };
    let theirs = row.theirs.as_ref().map(|theirs| format!("{}: {}", theirs.label, side(theirs)));
    let target = row.target.map(|target| match target {
        Target::SpeedupAtLeast(bound) => format!("at least {}×", exact(bound)),
        Target::CostAtMost(bound) => format!("at most {}×", exact(bound)),
        Target::CostBelow(bound) => format!("below {}×", exact(bound)),
    });
    let result = row.met.map(|met| if met { "met" } else { "**missed**" }.to_owned());
    let always = [format!("`{}`", row.benchmark), row.what.clone(), side(&row.ours)];
    let sometimes = [theirs, ratio(row), target, result].map(Option::unwrap_or_default);
    always.into_iter().chain(sometimes).collect()
}

/// The ratio, the same way up as its target.
fn ratio(row: &RowResult) -> Option<String> {
    let cost = row.ratio?;
    let as_speed = match row.target {
        Some(target) => matches!(target, Target::SpeedupAtLeast(_)),
        None => cost < 1.0,
    };
    let (ratio, of) = match row.unit {
        Unit::Nanoseconds if as_speed => (cost.recip(), "speed"),
        Unit::Nanoseconds => (cost, "time"),
        Unit::Bytes => (cost, "memory"),
        Unit::Count => (cost, "number"),
    };
    Some(format!("{}× the {of}", significant(ratio)))
}

fn figure(summary: Option<Summary>, unit: Unit) -> String {
    let Some(Summary { count, lower_quartile, median, upper_quartile, .. }) = summary else {
        return NOT_RUN.to_owned();
    };
    let [low, median, high] = [lower_quartile, median, upper_quartile].map(|v| quantity(v, unit));
    match count {
        1 => format!("{median} (n=1)"),
        _ => format!("{median} ({low} to {high}, n={count})"),
    }
}

fn curve(curve: &CurveResult) -> String {
    let labels = curve.lines.iter().map(|line| line.label.clone());
    let rows = curve.counts.iter().enumerate().map(|(index, &count)| {
        let times =
            curve.lines.iter().map(|line| figure(line.nanoseconds[index], Unit::Nanoseconds));
        [grouped(count)].into_iter().chain(times).collect()
    });
    let header = [curve.counted.clone()].into_iter().chain(labels).collect();
    format!("{} (`{}`):\n\n{}", curve.title, curve.benchmark, table(header, rows))
}
