//! The results as Markdown tables.

use crate::format::{exact, grouped, quantity, significant};
use crate::job::{Target, Unit};
use crate::report::{CurveResult, Report, RowResult, Side};
use crate::sample::Summary;

const NOT_RUN: &str = "not run";
const LEGEND: &str = "Figures read: median (quartiles, number of values).\n";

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
    blocks.push(LEGEND.to_owned());
    let header = ["what", "Exuvia", "against", "ratio"];
    let above = [None].into_iter().chain(report.rows.iter().map(Some));
    let rows = report.rows.iter().zip(above).map(|(this, above)| row(this, above, &report.curves));
    blocks.push(table(header.map(str::to_owned).into(), rows));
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

/// Leaves out what the row above says, and the figures that a curve gives.
fn row(row: &RowResult, above: Option<&RowResult>, curves: &[CurveResult]) -> Vec<String> {
    let above = above.filter(|above| above.benchmark == row.benchmark);
    let is_in_curve = |summary| {
        let curves = curves.iter().filter(|curve| curve.benchmark == row.benchmark);
        curves.flat_map(|curve| &curve.lines).any(|line| line.nanoseconds.contains(&Some(summary)))
    };
    let side = |side: &Side, above: Option<&Side>| match side.summary {
        Some(constant) if side.command.is_none() => quantity(constant.median, row.unit),
        Some(summary) if is_in_curve(summary) => "below".to_owned(),
        Some(_) if above.is_some_and(|above| above.summary == side.summary) => "ditto".to_owned(),
        summary => figure(summary, row.unit),
    };
    let [what, ours] = match above {
        Some(above) if above.what == row.what && above.ours.summary == row.ours.summary => {
            Default::default()
        }
        Some(_) => [row.what.clone(), side(&row.ours, None)],
        None => {
            let what = row.what.strip_prefix(&format!("{} ", row.benchmark)).unwrap_or(&row.what);
            [format!("`{}`: {what}", row.benchmark), side(&row.ours, None)]
        }
    };
    let theirs = row.theirs.as_ref().map(|theirs| {
        format!("{}: {}", theirs.label, side(theirs, above.and_then(|above| above.theirs.as_ref())))
    });
    vec![what, ours, theirs.unwrap_or_default(), ratio(row).unwrap_or_default()]
}

/// One line for whoever tunes the row.
pub(crate) fn against_its_bound(row: &RowResult) -> String {
    let bound = row.target.map_or(String::new(), |target| match target {
        Target::SpeedupAtLeast(bound) => format!(" (≥{}×)", exact(bound)),
        Target::CostAtMost(bound) => format!(" (≤{}×)", exact(bound)),
        Target::CostBelow(bound) => format!(" (<{}×)", exact(bound)),
    });
    let theirs = row.theirs.as_ref().map_or("", |side| &side.label);
    let ratio = ratio(row).unwrap_or_default();
    format!("{}: {}, against {theirs}: {ratio}{bound}", row.benchmark, row.what)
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
    Some(format!("{}× {of}", significant(ratio)))
}

fn figure(summary: Option<Summary>, unit: Unit) -> String {
    let Some(Summary { count, lower_quartile, median, upper_quartile, .. }) = summary else {
        return NOT_RUN.to_owned();
    };
    let [low, median, high] = [lower_quartile, median, upper_quartile].map(|v| quantity(v, unit));
    let symbol = median.find(' ').map_or("", |space| &median[space..]);
    let bare = low.strip_suffix(symbol).zip(high.strip_suffix(symbol));
    let (low, high) = bare.unwrap_or((&low, &high));
    match count {
        1 => format!("{median} (n=1)"),
        _ => format!("{median} ({low}–{high}, n={count})"),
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
