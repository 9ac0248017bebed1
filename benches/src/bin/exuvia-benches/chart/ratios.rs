//! A bar for each comparison with a peer: to the right where we win, to the left where we lose.

use super::{Axis, END, GREEN, INK, MARGIN, MIDDLE, RED, START, Svg, WIDTH};
use crate::format::{exact, significant};
use crate::job::Unit;
use crate::report::RowResult;

const LEFT: f64 = 372.0;
const RIGHT: f64 = WIDTH - 168.0;
const TOP: f64 = 68.0;
const BAR_PITCH: f64 = 22.0;
/// Above the first bar of each workload.
const GROUP_GAP: f64 = 8.0;

struct Bar<'a> {
    row: &'a RowResult,
    peer: &'a str,
    /// Theirs over ours.
    advantage: f64,
}

/// `None` if no peer ran.
pub(crate) fn ratios(rows: &[RowResult]) -> Option<String> {
    let bars: Vec<_> = rows.iter().filter_map(Bar::of).collect();
    let groups: Vec<_> = bars.chunk_by(|a, b| a.row.what == b.row.what).collect();
    if groups.is_empty() {
        return None;
    }
    let values = bars.iter().map(|bar| bar.advantage).chain([1.0]);
    let x = Axis::spanning(values, LEFT..RIGHT)?;

    let bottom = TOP + bars.len() as f64 * BAR_PITCH + (groups.len() + 1) as f64 * GROUP_GAP;
    let subtitle = "The peer's time or memory over ours, on a logarithmic axis.";
    let mut svg = Svg::new(bottom + 32.0, "Exuvia beside its peers", subtitle);
    for tick in x.ticks() {
        svg.grid_line((x.at(tick), TOP), (x.at(tick), bottom));
        let label = match tick {
            ..1e3 => exact(tick) + "×",
            ..1e6 => exact(tick / 1e3) + "k×",
            _ => exact(tick / 1e6) + "M×",
        };
        svg.text((x.at(tick), bottom + 14.0), INK, &format!(r#"{MIDDLE} font-size="11""#), &label);
    }

    let mut y = TOP + BAR_PITCH / 2.0;
    for group in groups {
        y += GROUP_GAP;
        svg.text((MARGIN, y), INK, r#"font-weight="600""#, &group[0].row.what);
        for bar in group {
            bar.draw(&mut svg, &x, y);
            y += BAR_PITCH;
        }
    }
    svg.line(&[(x.at(1.0), TOP), (x.at(1.0), bottom)], INK, "");
    Some(svg.finish())
}

impl<'a> Bar<'a> {
    fn of(row: &'a RowResult) -> Option<Self> {
        let peer = row.theirs.as_ref().filter(|side| side.is_peer)?;
        Some(Self { row, peer: &peer.label, advantage: row.ratio?.recip() })
    }

    fn draw(&self, svg: &mut Svg, x: &Axis, y: f64) {
        let wins = self.advantage >= 1.0;
        let (colour, times) =
            if wins { (GREEN, self.advantage) } else { (RED, self.advantage.recip()) };
        let how = match (self.row.unit, wins) {
            (Unit::Nanoseconds, true) => "faster",
            (Unit::Nanoseconds, false) => "slower",
            (_, true) => "smaller",
            (_, false) => "larger",
        };
        svg.text((LEFT - 14.0, y), INK, END, self.peer);
        svg.line(&[(x.at(1.0), y), (x.at(self.advantage), y)], colour, r#"stroke-width="12""#);

        let end = x.at(self.advantage.max(1.0));
        svg.text((end + 8.0, y), colour, START, &format!("{}× {how}", significant(times)));
    }
}
