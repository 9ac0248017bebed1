//! Times against a count, on log-log axes, with each line named at its end.

use super::{Axis, BLUE, END, GREEN, INK, MIDDLE, ORANGE, PURPLE, Point, Svg, WIDTH};
use crate::format::{exact, grouped, quantity, scaled};
use crate::job::{Pen, Unit};
use crate::report::CurveResult;
use crate::sample::Summary;

const HEIGHT: f64 = 460.0;
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 256.0;
const TOP: f64 = 78.0;
const BOTTOM: f64 = HEIGHT - 58.0;
const LABEL_HEIGHT: f64 = 18.0;

struct Label {
    line_end: Point,
    y: f64,
    colour: &'static str,
    text: String,
}

/// `None` if nothing was measured.
pub(crate) fn curve(curve: &CurveResult) -> Option<String> {
    // Zero has no logarithm, and stands one step to the left of the least other count.
    let least = *curve.counts.iter().find(|&&count| count > 0)? as f64;
    let places: Vec<_> =
        curve.counts.iter().map(|&count| (count as f64).max(least / 10.0)).collect();
    let x = Axis::spanning(places.iter().copied(), LEFT..RIGHT)?;
    let summaries = curve.lines.iter().flat_map(|line| line.nanoseconds.iter().flatten());
    let quartiles = summaries.flat_map(|summary| [summary.lower_quartile, summary.upper_quartile]);
    let y = Axis::spanning(quartiles, BOTTOM..TOP)?.in_whole_decades();

    let title = format!("{}, against {}", curve.title, curve.counted);
    let subtitle = "Lower is better. Medians and quartiles; both axes are logarithmic.";
    let mut svg = Svg::new(HEIGHT, &title, subtitle);
    for nanos in y.ticks() {
        let (value, symbol) = scaled(nanos, Unit::Nanoseconds);
        svg.grid_line((LEFT, y.at(nanos)), (RIGHT, y.at(nanos)));
        svg.text((LEFT - 12.0, y.at(nanos)), INK, END, &(exact(value) + symbol));
    }
    for (&count, &place) in curve.counts.iter().zip(&places) {
        svg.grid_line((x.at(place), TOP), (x.at(place), BOTTOM + 5.0));
        svg.text((x.at(place), BOTTOM + 18.0), INK, MIDDLE, &grouped(count));
    }
    svg.text((LEFT.midpoint(RIGHT), BOTTOM + 42.0), INK, MIDDLE, &curve.counted);

    let mut labels = Vec::new();
    for line in &curve.lines {
        let measured: Vec<(f64, Summary)> = (places.iter().zip(&line.nanoseconds))
            .filter_map(|(&place, &summary)| Some((x.at(place), summary?)))
            .collect();
        let Some(&(last_x, last)) = measured.last() else { continue };
        let colour = draw_line(&mut svg, line.pen, &measured, &y);
        let text = format!("{}: {}", line.label, quantity(last.median, Unit::Nanoseconds));
        let line_end = (last_x, y.at(last.median));
        labels.push(Label { line_end, y: line_end.1, colour, text });
    }
    draw_labels(&mut svg, labels);
    Some(svg.finish())
}

/// Gives the colour that it used.
fn draw_line(svg: &mut Svg, pen: Pen, measured: &[(f64, Summary)], y: &Axis) -> &'static str {
    let (colour, style, radius) = match pen {
        Pen::Ours => (GREEN, r#"stroke-width="3.5""#, 5.0),
        Pen::OursDashed => (GREEN, r#"stroke-width="1.5" stroke-dasharray="6 4""#, 3.0),
        Pen::Baseline => (BLUE, r#"stroke-width="2""#, 3.5),
        Pen::FirstPeer => (ORANGE, r#"stroke-width="2""#, 3.5),
        Pen::SecondPeer => (PURPLE, r#"stroke-width="2""#, 3.5),
    };
    let medians: Vec<_> = measured.iter().map(|&(x, summary)| (x, y.at(summary.median))).collect();
    svg.line(&medians, colour, style);
    for &(x, summary) in measured {
        let quartiles = [summary.lower_quartile, summary.upper_quartile].map(|q| (x, y.at(q)));
        svg.line(&quartiles, colour, r#"stroke-width="1.5""#);
        svg.dot((x, y.at(summary.median)), radius, colour);
    }
    colour
}

/// Moves labels down until they are clear of each other, and ties each to its line.
fn draw_labels(svg: &mut Svg, mut labels: Vec<Label>) {
    labels.sort_by(|a, b| a.y.total_cmp(&b.y));
    let mut highest_free = f64::MIN;
    for Label { line_end: (end_x, end_y), y, colour, text } in labels {
        let y = y.max(highest_free);
        highest_free = y + LABEL_HEIGHT;
        svg.line(&[(end_x + 7.0, end_y), (RIGHT + 17.0, y)], colour, r#"stroke-opacity="0.5""#);
        svg.text((RIGHT + 21.0, y), colour, r#"font-weight="600""#, &text);
    }
}
