//! Guest backtraces, which read the same whether the frames were compiled or interpreted.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::GuestFrame;

/// A long backtrace shows this many lines from each end.
const LINES_AT_EACH_END: usize = 20;

/// A place that is on an overflowed stack this often is part of the runaway recursion.
const RUNAWAY_FRAMES: usize = 32;

/// The guest frames of one task, through all the continuations that it has resumed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestBacktrace {
    file: Arc<str>,
    frames: Vec<GuestFrame>,
    overflowed: bool,
}

fn place(frame: &GuestFrame) -> (&str, u32) {
    (&frame.function, frame.line)
}

impl GuestBacktrace {
    pub(crate) fn new(file: Arc<str>, frames: Vec<GuestFrame>) -> Self {
        Self { file, frames, overflowed: false }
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
        Self { file, frames, overflowed: true }
    }

    /// The frames, youngest first. After a stack overflow, each place appears once.
    pub fn frames(&self) -> &[GuestFrame] {
        &self.frames
    }

    fn describe(&self, repeats: &[GuestFrame]) -> String {
        let GuestFrame { function, line, .. } = &repeats[0];
        let file = &self.file;
        match repeats.len() {
            1 => format!("  at {function} ({file}:{line})"),
            times => format!("  at {function} ({file}:{line}), {times} times"),
        }
    }
}

impl fmt::Display for GuestBacktrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs: Vec<_> = self.frames.chunk_by(|a, b| place(a) == place(b)).collect();
        let (younger, rest) = runs.split_at(runs.len().min(LINES_AT_EACH_END));
        let (hidden, older) = rest.split_at(rest.len().saturating_sub(LINES_AT_EACH_END));

        let mut lines = Vec::new();
        if self.overflowed {
            lines.push("  ... the recursion goes on; each place is shown once".to_owned());
        }
        lines.extend(younger.iter().map(|run| self.describe(run)));
        if !hidden.is_empty() {
            let frames: usize = hidden.iter().map(|run| run.len()).sum();
            lines.push(format!("  ... {frames} more"));
        }
        lines.extend(older.iter().map(|run| self.describe(run)));
        f.write_str(&lines.join("\n"))
    }
}
