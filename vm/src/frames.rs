//! From the frames that `stackwalk` finds to function, version and line.
//!
//! An interpreted frame is a [`Marker`]. A compiled frame is an address, whose body carries a
//! [`Tag`] and a line table.

use std::sync::Arc;

use stackwalk::Frame;

use crate::bytecode::FunctionId;
use crate::machine::Machine;

/// The word that an interpreted frame shows to walkers: its function above its line.
#[derive(Clone, Copy)]
pub(crate) struct Marker(u64);

impl Marker {
    pub(crate) fn new(function: FunctionId) -> Self {
        Self(u64::from(function.0) << 32)
    }

    pub(crate) fn at(self, line: u32) -> u64 {
        self.0 | u64::from(line)
    }

    /// The function and the line.
    pub(crate) fn decode(word: u64) -> (FunctionId, u32) {
        (FunctionId((word >> 32) as u32), word as u32)
    }
}

/// What the cache knows a body by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    pub(crate) function: FunctionId,
    /// Counts the function's bodies from 1.
    pub(crate) version: u32,
}

impl Tag {
    pub(crate) fn encode(self) -> u64 {
        u64::from(self.function.0) << 32 | u64::from(self.version)
    }

    pub(crate) fn decode(word: u64) -> Self {
        Self { function: FunctionId((word >> 32) as u32), version: word as u32 }
    }
}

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
}

impl Machine {
    /// Gives `None` for an address that is in no body. The frame's stack must not have run since it
    /// was walked, or its body may have been replaced by another.
    pub(crate) fn decode(&self, frame: Frame) -> Option<GuestFrame> {
        let (function, line, version) = if let Frame::Marker(word) = frame {
            let (function, line) = Marker::decode(word);
            (function, line, None)
        } else {
            let pc = frame.code()?;
            let body = self.cache.lookup(pc)?;
            let Tag { function, version } = Tag::decode(body.tag);
            (function, self.cache.symbol(body.body)?.line_at(pc.0 - body.start.0)?, Some(version))
        };
        Some(GuestFrame { function: self.functions.get(function).name.clone(), line, version })
    }
}
