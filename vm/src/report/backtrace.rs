//! Guest backtraces, which read the same whether the frames were compiled or interpreted.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use stackwalk::Frame;

use super::{Path, Step};

/// A long backtrace shows this many lines from each end.
const LINES_AT_EACH_END: usize = 20;

/// A place that is on an overflowed stack this often is part of the runaway recursion.
const RUNAWAY_FRAMES: usize = 32;

/// One call of a guest function that has not returned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct GuestFrame {
    /// The name of the function that was called.
    pub function: Arc<str>,
    /// The source line that it has reached.
    pub line: u32,
    /// Which of the function's bodies it is running, counted from 1, or `None` if it is interpreted.
    pub version: Option<u32>,
    /// Whether a [reload](crate::Vm::reload) has since changed, moved or deleted the function, so
    /// that `line` counts in an earlier text of the file.
    pub outdated: bool,
}

/// The guest frames of one task, through all the continuations that it has resumed.
///
/// The alternate form, `{:#}`, also shows the version of each.
#[derive(Clone)]
pub struct GuestBacktrace {
    table: Arc<FrameTable>,
    /// Only in a dump does it show who resumes a continuation.
    path: Path,
    /// Made when it is first asked for.
    frames: OnceLock<Box<[GuestFrame]>>,
    overflowed: bool,
}

/// What the backtraces of one dump share.
pub(crate) struct FrameTable {
    pub(crate) file: Arc<str>,
    /// `None` for an address that stands for no line.
    pub(crate) frames: Vec<Option<GuestFrame>>,
}

fn place(frame: &GuestFrame) -> (&str, u32, bool) {
    (&frame.function, frame.line, frame.outdated)
}

/// An overflowed stack has up to a million frames. This leaves out, before any is decoded, most of
/// the repeats that [`GuestBacktrace::of_overflow`] has no use for.
pub(crate) fn without_repeats(frames: &[Frame]) -> Vec<Frame> {
    const RECENT: usize = 61;
    let mut recent = [(0, 0); RECENT];
    let mut kept = Vec::new();
    for &frame in frames.iter().rev() {
        let word = match frame {
            Frame::Marker(word) => word as usize,
            _ => frame.code().map_or(0, |pc| pc.0),
        };
        let (last, count) = &mut recent[word % RECENT];
        (*last, *count) = (word, if *last == word { *count + 1 } else { 1 });
        if *count <= RUNAWAY_FRAMES {
            kept.push(frame);
        }
    }
    kept.reverse();
    kept
}

impl GuestBacktrace {
    pub(crate) fn new(file: Arc<str>, frames: Vec<GuestFrame>) -> Self {
        let path = (0..frames.len()).map(Step::Frame).collect();
        Self::along(
            Arc::new(FrameTable { file, frames: frames.into_iter().map(Some).collect() }),
            path,
        )
    }

    pub(crate) fn along(table: Arc<FrameTable>, path: Path) -> Self {
        Self { table, path, frames: OnceLock::new(), overflowed: false }
    }

    /// How deep a stack gets, and which call finds it full, depend on the sizes of frames. So this
    /// keeps each place once, from the oldest up to the last one of the runaway recursion.
    pub(crate) fn of_overflow(file: Arc<str>, all: &[GuestFrame]) -> Self {
        let mut counts = HashMap::new();
        let mut frames = Vec::new();
        for frame in all.iter().rev() {
            *counts.entry(place(frame)).or_insert_with(|| {
                frames.push(frame.clone());
                0
            }) += 1;
        }
        if let Some(last) = frames.iter().rposition(|frame| counts[&place(frame)] >= RUNAWAY_FRAMES)
        {
            frames.truncate(last + 1);
        }
        frames.reverse();
        Self { overflowed: true, ..Self::new(file, frames) }
    }

    /// The frames, youngest first. After a stack overflow, each place appears once.
    pub fn frames(&self) -> &[GuestFrame] {
        self.frames.get_or_init(|| self.calls().map(|(frame, _)| frame.clone()).collect())
    }

    /// Each frame, and whether it is resuming a continuation.
    pub(super) fn calls(&self) -> impl Iterator<Item = (&GuestFrame, bool)> {
        let mut resumes = false;
        self.path.steps().filter_map(move |step| {
            let Step::Frame(index) = step else {
                resumes = true;
                return None;
            };
            Some((self.table.frames[index].as_ref()?, std::mem::take(&mut resumes)))
        })
    }
}

impl PartialEq for GuestBacktrace {
    fn eq(&self, other: &Self) -> bool {
        (&self.table.file, self.overflowed) == (&other.table.file, other.overflowed)
            && self.calls().eq(other.calls())
    }
}

impl Eq for GuestBacktrace {}

impl fmt::Debug for GuestBacktrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GuestBacktrace")
            .field("file", &self.table.file)
            .field("frames", &Vec::from_iter(self.calls().map(|(frame, _)| frame)))
            .field("overflowed", &self.overflowed)
            .finish()
    }
}

impl fmt::Display for GuestBacktrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let with_versions = f.alternate();
        // What is shown of a frame. Equal neighbours share a line.
        let row =
            |(frame, resumes)| (place(frame), frame.version.filter(|_| with_versions), resumes);
        let rows: Vec<_> = self.calls().map(row).collect();
        let describe = |run: &&[_]| {
            let ((function, line, outdated), version, resumes) = run[0];
            let text = if outdated { " before a reload" } else { "" };
            let mut row = format!("  at {function} ({}:{line}{text})", self.table.file);
            match version {
                Some(version) => row += &format!(", version {version}"),
                None if with_versions => row += ", interpreted",
                None => {}
            }
            if resumes {
                row += ", resuming the continuation above";
            }
            if run.len() > 1 {
                row += &format!(", {} times", run.len());
            }
            row
        };
        let runs: Vec<_> = rows.chunk_by(PartialEq::eq).collect();
        let (younger, rest) = runs.split_at(runs.len().min(LINES_AT_EACH_END));
        let (hidden, older) = rest.split_at(rest.len().saturating_sub(LINES_AT_EACH_END));

        let mut lines = Vec::new();
        if self.overflowed {
            lines.push("  ... the recursion goes on; each place is shown once".to_owned());
        }
        lines.extend(younger.iter().map(describe));
        if !hidden.is_empty() {
            let frames: usize = hidden.iter().map(|run| run.len()).sum();
            lines.push(format!("  ... {frames} more"));
        }
        lines.extend(older.iter().map(describe));
        f.write_str(&lines.join("\n"))
    }
}
