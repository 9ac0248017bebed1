//! SVG charts. They have no background, and mid-tones that read on white and on near-black alike.

mod curve;
mod ratios;

use std::fmt::Display;
use std::ops::Range;

pub(crate) use curve::curve;
pub(crate) use ratios::ratios;

const INK: &str = "#737d89";
const GREEN: &str = "#1f9d55";
const BLUE: &str = "#3b82e6";
const ORANGE: &str = "#d9701e";
const PURPLE: &str = "#a865d9";
const RED: &str = "#e5484d";

const WIDTH: f64 = 840.0;
const MARGIN: f64 = 12.0;

const START: &str = "";
const MIDDLE: &str = r#"text-anchor="middle""#;
const END: &str = r#"text-anchor="end""#;

type Point = (f64, f64);

struct Svg(String);

impl Svg {
    fn new(height: f64, title: &str, subtitle: &str) -> Self {
        let fonts = "-apple-system, 'Segoe UI', 'Noto Sans', Helvetica, Arial, sans-serif";
        let mut svg = Self(String::new());
        svg.add(format_args!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="{fonts}" font-size="13">"#
        ));
        svg.add(format_args!("<title>{}</title>", html_escape::encode_text(title)));
        svg.text((MARGIN, 20.0), INK, r#"font-size="18" font-weight="600""#, title);
        svg.text((MARGIN, 44.0), INK, START, subtitle);
        svg
    }

    fn add(&mut self, element: impl Display) {
        self.0 += &format!("{element}\n");
    }

    /// Text whose middle is at the height of the point.
    fn text(&mut self, (x, y): Point, colour: &str, style: &str, text: &str) {
        let (y, text) = (y + 4.5, html_escape::encode_text(text));
        self.add(format_args!(
            r#"<text x="{x:.1}" y="{y:.1}" fill="{colour}" {style}>{text}</text>"#
        ));
    }

    fn line(&mut self, points: &[Point], colour: &str, style: &str) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let points = points.join(" ");
        self.add(format_args!(
            r#"<polyline points="{points}" fill="none" stroke="{colour}" {style}/>"#
        ));
    }

    fn grid_line(&mut self, from: Point, to: Point) {
        self.line(&[from, to], INK, r#"stroke-opacity="0.22""#);
    }

    fn dot(&mut self, (x, y): Point, radius: f64, colour: &str) {
        self.add(format_args!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}" fill="{colour}"/>"#));
    }

    fn finish(self) -> String {
        self.0 + "</svg>\n"
    }
}

/// A logarithmic axis.
struct Axis {
    exponents: Range<f64>,
    pixels: Range<f64>,
}

impl Axis {
    /// The shortest, of a decade or more, that holds all of `values`. They must be positive.
    fn spanning(values: impl Iterator<Item = f64> + Clone, pixels: Range<f64>) -> Option<Self> {
        let low = values.clone().reduce(f64::min)?.log10();
        let high = values.reduce(f64::max)?.log10();
        Some(Self { exponents: low..high.max(low + 1.0), pixels })
    }

    fn in_whole_decades(self) -> Self {
        Self { exponents: self.exponents.start.floor()..self.exponents.end.ceil(), ..self }
    }

    fn at(&self, value: f64) -> f64 {
        let Range { start: low, end: high } = self.exponents;
        let along = (value.log10() - low) / (high - low);
        self.pixels.start + along * (self.pixels.end - self.pixels.start)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let exponents = self.exponents.start.ceil() as i32..=self.exponents.end.floor() as i32;
        exponents.map(|exponent| 10f64.powi(exponent))
    }
}
