//! From the frames that `stackwalk` finds to function, version and line.
//!
//! An interpreted frame is a [`Marker`]. A compiled frame is an address, whose body carries a
//! [`Tag`] and a line table.

use codecache::CodeCache;
use stackwalk::Frame;

use super::{DefinitionId, FunctionId, Functions, Revision};
use crate::limits;
use crate::report::GuestFrame;

/// The upper half of a marker or a tag.
fn pack(function: FunctionId, revision: Revision) -> u64 {
    ((revision.index() * limits::FUNCTIONS) as u64 | u64::from(function.0)) << 32
}

/// The word that an interpreted frame shows to walkers: its revision and function above its line.
#[derive(Clone, Copy)]
pub(crate) struct Marker(u64);

impl Marker {
    pub(crate) fn new(function: FunctionId, revision: Revision) -> Self {
        Self(pack(function, revision))
    }

    pub(crate) fn at(self, line: u32) -> u64 {
        self.0 | u64::from(line)
    }

    /// The function, its revision and the line.
    pub(crate) fn decode(word: u64) -> (FunctionId, Revision, u32) {
        let upper = (word >> 32) as usize;
        let (function, revision) = (upper % limits::FUNCTIONS, upper / limits::FUNCTIONS);
        (FunctionId(function as u32), Revision(revision as u16), word as u32)
    }
}

/// What the cache knows a body by. It is laid out as a [`Marker`], with a version for the line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    pub(crate) function: FunctionId,
    pub(crate) revision: Revision,
    /// Counts the function's bodies from 1.
    pub(crate) version: u32,
}

impl Tag {
    pub(crate) fn encode(self) -> u64 {
        pack(self.function, self.revision) | u64::from(self.version)
    }

    pub(crate) fn decode(word: u64) -> Self {
        let (function, revision, version) = Marker::decode(word);
        Self { function, revision, version }
    }
}

/// In a precise walk, a word is no frame: by it an interpreted frame holds the pads of the compiled one that it replaces.
pub(crate) fn is_word(frame: Frame) -> bool {
    matches!(frame, Frame::Word(_))
}

/// Gives `None` for an address that is in no body. The frame's stack must not have run since it
/// was walked, or its body may have been replaced by another.
///
/// # Safety
///
/// The caller is a running carrier, or has stopped the world.
pub(crate) unsafe fn decode_frame(
    functions: &Functions,
    cache: &CodeCache,
    frame: Frame,
) -> Option<GuestFrame> {
    let (function, revision, line, version) = if let Frame::Marker(word) = frame {
        let (function, revision, line) = Marker::decode(word);
        (function, revision, line, None)
    } else {
        let pc = frame.code()?;
        let body = cache.lookup(pc)?;
        let Tag { function, revision, version } = Tag::decode(body.tag);
        let line = cache.symbol(body.body)?.line_at(pc.0 - body.start.0)?;
        (function, revision, line, Some(version))
    };
    let function = functions.get(function);
    // SAFETY: a reload walks before it frees, and a running carrier or a stop holds that walk up.
    let is_of = |source: DefinitionId| unsafe { source.get() }.revision == revision;
    let outdated =
        function.is_deleted() || !(is_of(function.written()) || is_of(function.current()));
    Some(GuestFrame { function: function.name.clone(), line, version, outdated })
}
