//! A flame graph, as an SVG file with no script in it.
//!
//! A box is a function, as wide as its share of the samples, standing on its caller. Lines would
//! splinter the boxes, so they go in each box's tooltip and in a table under the graph.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use super::samples::{Profile, SiteId, Tier};

const PAGE_WIDTH: f64 = 1200.0;
const MARGIN: f64 = 24.0;
const GRAPH_WIDTH: f64 = PAGE_WIDTH - 2.0 * MARGIN;
const HEADER_HEIGHT: f64 = 76.0;
const ROW_HEIGHT: f64 = 22.0;
/// The advance of the 12-pixel monospaced font, rounded up.
const CHARACTER_WIDTH: f64 = 7.3;
/// Narrower boxes are left out, which bounds the size of the file.
const NARROWEST_BOX: f64 = 0.5;
const LINES_IN_TABLE: usize = 8;
const LINES_IN_TOOLTIP: usize = 5;

const STYLE: &str =
    "text { font: 12px 'DejaVu Sans Mono', Menlo, Consolas, monospace; fill: #1f2328 }
.title { font-size: 18px; font-weight: bold } .heading { font-weight: bold } .note { fill: #59636e }
.end { text-anchor: end } g:hover > rect { stroke: #1f2328 }";

/// A function, reached by one chain of callers.
#[derive(Default)]
struct Node<'a> {
    samples: u64,
    by_line: BTreeMap<u32, u64>,
    callees: BTreeMap<(&'a str, Tier), Node<'a>>,
}

impl<'a> Node<'a> {
    fn root(profile: &'a Profile) -> Node<'a> {
        let mut root = Node::default();
        for (stack, &samples) in &profile.stacks {
            root.samples += samples;
            let mut node = &mut root;
            for site in stack.iter().map(|&id| profile.site(id)) {
                node = node.callees.entry((&site.function, site.tier)).or_default();
                node.samples += samples;
                if let Some(line) = site.line {
                    *node.by_line.entry(line).or_default() += samples;
                }
            }
        }
        root
    }

    /// How many rows of boxes stand on this one.
    fn rows(&self, total: u64) -> usize {
        let drawn =
            self.callees.values().filter(|node| width(node.samples, total) >= NARROWEST_BOX);
        drawn.map(|node| 1 + node.rows(total)).max().unwrap_or(0)
    }
}

struct Page<'a, W> {
    out: W,
    profile: &'a Profile,
    total: u64,
}

pub(super) fn write(profile: &Profile, out: impl Write) -> io::Result<()> {
    let root = Node::root(profile);
    let mut by_youngest_site = BTreeMap::new();
    for (stack, samples) in &profile.stacks {
        if let Some(&site) = stack.last() {
            *by_youngest_site.entry(site).or_default() += samples;
        }
    }
    let hottest = largest(&by_youngest_site, LINES_IN_TABLE);
    let ground = HEADER_HEIGHT + root.rows(root.samples) as f64 * ROW_HEIGHT;
    let table_rows = if hottest.is_empty() { 0 } else { hottest.len() + 2 };

    let mut page = Page { out, profile, total: root.samples };
    page.header(ground + table_rows as f64 * ROW_HEIGHT + MARGIN)?;
    page.callees(&root, MARGIN, ground - ROW_HEIGHT)?;
    page.table(&hottest, ground + ROW_HEIGHT)?;
    writeln!(page.out, "</svg>")
}

impl<W: Write> Page<'_, W> {
    fn header(&mut self, height: f64) -> io::Result<()> {
        writeln!(
            self.out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{PAGE_WIDTH}" height="{height}" viewBox="0 0 {PAGE_WIDTH} {height}">
<style>{STYLE}</style>
<rect width="100%" height="100%" fill="white"/>"#
        )?;
        let Profile { file, period, duration, .. } = self.profile;
        self.text(MARGIN, 18.0, "title", &shorten(file, GRAPH_WIDTH / 1.5))?;
        let (total, cpu) = (self.total, self.cpu_time(self.total));
        let summary = match total {
            0 => format!("No samples: no carrier ran for {period:.1?} of CPU time"),
            _ => {
                format!("{cpu} of CPU time in {}, sampled every {period:.1?}", rounded(*duration))
            }
        };
        self.text(MARGIN, 40.0, "note", &summary)?;

        let mut right = PAGE_WIDTH - MARGIN;
        for tier in Tier::ALL.into_iter().rev() {
            let left = right - tier.name().len() as f64 * CHARACTER_WIDTH;
            self.rectangle(left - 26.0, 40.0, 20.0, &colour("", tier))?;
            self.text(left, 40.0, "note", tier.name())?;
            right = left - 46.0;
        }
        Ok(())
    }

    /// Draws the row that stands on `caller`, and all that stands on that.
    fn callees(&mut self, caller: &Node<'_>, mut x: f64, y: f64) -> io::Result<()> {
        for (&(name, tier), node) in &caller.callees {
            let (width, share) = (width(node.samples, self.total), self.share(node.samples));
            if width >= NARROWEST_BOX {
                let cpu = self.cpu_time(node.samples);
                write!(self.out, "<g><title>{} ({}): {cpu}, {share}", Xml(name), tier.name())?;
                for (line, samples) in largest(&node.by_line, LINES_IN_TOOLTIP) {
                    write!(self.out, "\nline {line}: {}", self.share(samples))?;
                }
                write!(self.out, "</title>")?;
                self.rectangle(x, y, (width - 1.0).max(NARROWEST_BOX), &colour(name, tier))?;
                let (full, room) = (format!("{name} {share}"), width - 10.0);
                let label = if shorten(&full, room) == full { full } else { shorten(name, room) };
                self.text(x + 5.0, y, "name", &label)?;
                writeln!(self.out, "</g>")?;
                self.callees(node, x, y - ROW_HEIGHT)?;
            }
            x += width;
        }
        Ok(())
    }

    fn table(&mut self, hottest: &[(SiteId, u64)], mut y: f64) -> io::Result<()> {
        const BAR_LEFT: f64 = 480.0;
        if !hottest.is_empty() {
            self.text(MARGIN, y, "heading", "Hottest lines, not counting their callees")?;
        }
        for &(site, samples) in hottest {
            y += ROW_HEIGHT;
            let site = self.profile.site(site);
            let line = site.line.map(|line| format!(":{line}")).unwrap_or_default();
            self.text(MARGIN, y, "name", &(shorten(&site.function, 240.0) + &line))?;
            let cpu = self.cpu_time(samples);
            self.text(BAR_LEFT - 80.0, y, "note end", &cpu)?;
            self.text(BAR_LEFT - 12.0, y, "end", &self.share(samples))?;
            let length = (PAGE_WIDTH - MARGIN - BAR_LEFT) * samples as f64 / self.total as f64;
            self.rectangle(BAR_LEFT, y, length, &colour(&site.function, site.tier))?;
        }
        Ok(())
    }

    fn cpu_time(&self, samples: u64) -> String {
        rounded(self.profile.cpu_time(samples))
    }

    fn share(&self, samples: u64) -> String {
        format!("{:.1}%", 100.0 * samples as f64 / self.total as f64)
    }

    /// Like `text`, it fills the row whose top is at `y`.
    fn rectangle(&mut self, x: f64, y: f64, width: f64, fill: &str) -> io::Result<()> {
        let height = ROW_HEIGHT - 1.0;
        write!(
            self.out,
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" rx="2" fill="{fill}"/>"#
        )
    }

    fn text(&mut self, x: f64, y: f64, class: &str, text: &str) -> io::Result<()> {
        let baseline = y + 15.0;
        write!(self.out, r#"<text x="{x:.1}" y="{baseline}" class="{class}">{}</text>"#, Xml(text))
    }
}

fn rounded(time: Duration) -> String {
    if time < Duration::from_secs(1) { format!("{time:.0?}") } else { format!("{time:.2?}") }
}

fn width(samples: u64, total: u64) -> f64 {
    GRAPH_WIDTH * samples as f64 / total as f64
}

fn largest<K: Copy>(samples: &BTreeMap<K, u64>, count: usize) -> Vec<(K, u64)> {
    let mut all: Vec<_> = samples.iter().map(|(&key, &samples)| (key, samples)).collect();
    all.sort_by_key(|&(_, samples)| Reverse(samples));
    all.truncate(count);
    all
}

/// The tier picks the hue. The name picks the shade, so that neighbours differ.
fn colour(name: &str, tier: Tier) -> String {
    let shade = name.bytes().fold(8u32, |hash, byte| (hash * 31 + u32::from(byte)) % 17);
    match tier {
        Tier::Compiled => format!("hsl({},92%,{}%)", 20 + shade * 3 / 2, 68 + shade % 5),
        Tier::Interpreted => format!("hsl({},70%,{}%)", 194 + shade * 3 / 2, 75 + shade % 5),
        Tier::Runtime => "hsl(210,10%,83%)".into(),
    }
}

/// As much of `text` as fits in `room` pixels, or nothing if that is too little to read.
fn shorten(text: &str, room: f64) -> String {
    match (room / CHARACTER_WIDTH) as usize {
        fits if text.chars().count() <= fits => text.into(),
        0..3 => String::new(),
        fits => text.chars().take(fits - 1).chain(['…']).collect(),
    }
}

/// Text as the content of an element. XML has no way to write most control characters.
struct Xml<'a>(&'a str);

impl fmt::Display for Xml<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' => write!(f, "&#{};", u32::from(character)),
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => write!(f, "{}", character.escape_default()),
            _ => write!(f, "{character}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::profile::samples::tests::example;

    fn svg(profile: &Profile) -> String {
        let mut bytes = Vec::new();
        write(profile, &mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn box_is_as_wide_as_its_share_and_lists_its_lines() {
        let svg = svg(&example("a.exu"));
        let page = roxmltree::Document::parse(&svg).unwrap();
        let tooltip = "work (compiled): 600ms, 60.0%\nline 12: 50.0%\nline 13: 10.0%";
        let title = page.descendants().find(|node| node.text() == Some(tooltip)).unwrap();
        let width: f64 = title.next_sibling().unwrap().attribute("width").unwrap().parse().unwrap();
        assert_eq!((width + 1.0).round(), (0.6 * GRAPH_WIDTH).round());
    }

    #[test]
    fn file_name_stays_text() {
        let svg = svg(&example("<script>]]>&\u{1}é.exu"));
        let page = roxmltree::Document::parse(&svg).unwrap();
        assert!(page.descendants().any(|node| node.text() == Some(r"<script>]]>&\u{1}é.exu")));
    }

    #[test]
    fn empty_profile_says_so() {
        let svg = svg(&Profile::new("a.exu".into(), Duration::from_millis(10)));
        roxmltree::Document::parse(&svg).unwrap();
        assert!(svg.contains("No samples") && !svg.contains("NaN"));
    }
}
