//! Guest backtraces, which read the same whether the frames were compiled or interpreted.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use stackwalk::Frame;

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
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestBacktrace {
    file: Arc<str>,
    frames: Vec<GuestFrame>,
    /// The frames that are resuming a continuation, as indices in order. Only dumps list them.
    resumers: Vec<usize>,
    overflowed: bool,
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
        Self { file, frames, resumers: Vec::new(), overflowed: false }
    }

    /// Each of `stacks` has been resumed by the next.
    pub(crate) fn of_chain<'a>(
        file: Arc<str>,
        stacks: impl Iterator<Item = &'a [GuestFrame]>,
    ) -> Self {
        let mut backtrace = Self::new(file, Vec::new());
        for frames in stacks {
            backtrace.resumers.extend(Some(backtrace.frames.len()).filter(|&younger| younger > 0));
            backtrace.frames.extend_from_slice(frames);
        }
        backtrace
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
        &self.frames
    }
}

impl fmt::Display for GuestBacktrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let with_versions = f.alternate();
        // What is shown of a frame. Equal neighbours share a line.
        let row = |(index, frame): (usize, _)| {
            let resumes = self.resumers.binary_search(&index).is_ok();
            (place(frame), frame.version.filter(|_| with_versions), resumes)
        };
        let rows: Vec<_> = self.frames.iter().enumerate().map(row).collect();
        let describe = |run: &&[_]| {
            let ((function, line, outdated), version, resumes) = run[0];
            let text = if outdated { " before a reload" } else { "" };
            let mut row = format!("  at {function} ({}:{line}{text})", self.file);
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
