//! The places in a region that can change after it is published.

use super::table::{Destination, Patching, Site, State};
use crate::arch::{self, Branch};
use crate::body::BodyId;
use crate::code::{Entry, Region};
use crate::error::Error;
use crate::ledger::{Callee, Ledger, Place};
use crate::reclaim::Core;
use stackwalk::CodeAddr;
use std::ops::Range;
use std::sync::Arc;

/// A direct call or jump that can be [pointed elsewhere](crate::Patches::point). It keeps nothing alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallSite {
    pub(super) body: BodyId,
    pub(super) offset: u32,
}

impl CallSite {
    /// How many bytes a site's [veneer](Region::call_site) takes.
    pub const VENEER_LEN: usize = arch::VENEER_LEN;

    /// The body that it lies in.
    pub fn body(self) -> BodyId {
        self.body
    }

    /// Where in that body.
    pub fn offset(self) -> usize {
        self.offset as usize
    }

    /// For the C API.
    ///
    /// # Safety
    /// One was declared there.
    #[doc(hidden)]
    pub unsafe fn from_parts(body: BodyId, offset: usize) -> Self {
        Self { body, offset: offset as u32 }
    }
}

/// Eight bytes of a body that can be [changed](crate::Patches::set). It keeps nothing alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataWord {
    pub(crate) body: BodyId,
    pub(crate) offset: u32,
}

impl DataWord {
    /// The body that it lies in.
    pub fn body(self) -> BodyId {
        self.body
    }

    /// Where in that body.
    pub fn offset(self) -> usize {
        self.offset as usize
    }

    /// For the C API.
    ///
    /// # Safety
    /// One was declared there.
    #[doc(hidden)]
    pub unsafe fn from_parts(body: BodyId, offset: usize) -> Self {
        Self { body, offset: offset as u32 }
    }
}

/// Where a [`CallSite`] leads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Target {
    /// One body, current or retired. It lives as long as the site leads to it.
    Body(BodyId),
    /// The instruction that lies this many bytes into a body, as for on-stack replacement. That body lives as long as
    /// the site leads there.
    Within(BodyId, usize),
    /// Wherever the entry's cell leads. The cache relinks the site whenever that changes, and treats it as it does a
    /// [call through the cell](Region::calls_through).
    Entry(Entry),
    /// Code outside the cache, at any distance.
    Host(CodeAddr),
}

impl From<BodyId> for Target {
    fn from(body: BodyId) -> Self {
        Self::Body(body)
    }
}

impl<F> From<&Entry<F>> for Target {
    fn from(entry: &Entry<F>) -> Self {
        Self::Entry(entry.untyped())
    }
}

impl Target {
    /// # Panics
    /// If it is an entry of another cache.
    pub(super) fn expect_in(self, core: &Arc<Core>) -> Self {
        if let Self::Entry(entry) = &self {
            entry.state_in(core);
        }
        self
    }

    /// The one body that it names.
    pub(super) fn body(&self) -> Option<BodyId> {
        match *self {
            Self::Body(body) | Self::Within(body, _) => Some(body),
            Self::Entry(_) | Self::Host(_) => None,
        }
    }

    /// If it is a body, that is in the ledger.
    pub(super) fn check_offset(&self, core: &Core, ledger: &Ledger) -> Result<(), Error> {
        let &Self::Within(body, offset) = self else { return Ok(()) };
        // Until it is published, only its room is known.
        let published = core.store.index.locate(body.slot).map(|it| it.len);
        let reason = if offset >= published.unwrap_or(ledger.body(body.slot).extent().size - 1) {
            "it lies past the end of its body"
        } else if !offset.is_multiple_of(arch::INSTRUCTION_ALIGNMENT) {
            "no instruction can begin there"
        } else {
            return Ok(());
        };
        Err(Error::Declaration { what: "a target", offset, reason })
    }

    /// Has the site at `place` keep it. If it is a body, that is in the ledger.
    pub(super) fn link(
        &self,
        core: &Arc<Core>,
        ledger: &mut Ledger,
        (caller, offset): Place,
    ) -> Destination {
        let (callee, address) = match self {
            Self::Body(body) => (Some(Callee::Body(body.slot)), ledger.start(body.slot)),
            Self::Within(body, offset) => {
                (Some(Callee::Body(body.slot)), CodeAddr(ledger.start(body.slot).0 + offset))
            }
            Self::Entry(entry) => (Some(Callee::Entry(entry.state_in(core).clone())), CodeAddr(0)),
            Self::Host(address) => (None, *address),
        };
        callee.iter().for_each(|callee| ledger.add_call(caller, Some(offset), callee));
        Destination { callee, address }
    }
}

impl Region {
    /// Declares that the instruction which has been written at `offset` is a call site, and leads to `target`. The
    /// cache fills in its displacement as the region is published.
    ///
    /// | on | it is | and |
    /// | --- | --- | --- |
    /// | x86-64 | `call` or `jmp` with a 32-bit displacement | `(offset + 1) % 8` is at most 4 |
    /// | aarch64 | `bl` or `b` | `offset` is a multiple of 4 |
    ///
    /// The [`CallSite::VENEER_LEN`] bytes at `veneer`, a multiple of 8, are the cache's. It puts a jump there for a
    /// target that is out of reach. On aarch64 that changes `x16`, and must lie within 128 MiB of the site.
    ///
    /// # Panics
    /// If `target` is an entry of another cache.
    pub fn call_site(
        &mut self,
        offset: usize,
        veneer: usize,
        target: impl Into<Target>,
    ) -> Result<CallSite, Error> {
        let (start, target) = (self.address().0, target.into().expect_in(&self.core));
        let refuse = |reason| Error::Declaration { what: "a call site", offset, reason };
        let instruction = self.vacant(offset, Branch::LEN).map_err(refuse)?;
        let branch =
            Branch::decode(&self.bytes_mut()?[offset..], start + offset).map_err(refuse)?;

        let refuse = |reason| Error::Declaration { what: "a veneer", offset: veneer, reason };
        let jump = self.vacant_words(veneer, CallSite::VENEER_LEN).map_err(refuse)?;
        if jump.start < instruction.end && instruction.start < jump.end {
            return Err(refuse("it overlaps its site"));
        }
        branch.to(start + veneer).ok_or(refuse("it is out of its site's reach"))?;

        let (store, site) =
            (&self.core.store, CallSite { body: self.body(), offset: offset as u32 });
        let (table, place) = (&store.features.get::<Patching>().0, (site.body.slot, site.offset));
        let destination = store.change(|ledger| {
            if let Some(body) = target.body() {
                ledger.find_callable(body)?;
            }
            target.check_offset(&self.core, ledger)?;
            Ok::<_, Error>(target.link(&self.core, ledger, place))
        })?;
        let veneer = CodeAddr(start + veneer);
        table
            .lock()
            .sites
            .insert(place, Site { branch, veneer, destination, state: State::Declared });
        self.declared.extend([instruction, jump].map(|bytes| (bytes.start, bytes.end)));
        Ok(site)
    }

    /// Declares that the 8 bytes at `offset`, a multiple of 8, may be changed. They begin as you write them.
    ///
    /// The code loads them with one instruction. On x86-64 they may also be an immediate.
    pub fn data_word(&mut self, offset: usize) -> Result<DataWord, Error> {
        let refuse = |reason| Error::Declaration { what: "a data word", offset, reason };
        let bytes = self.vacant_words(offset, size_of::<u64>()).map_err(refuse)?;
        self.declared.insert(bytes.start, bytes.end);
        Ok(DataWord { body: self.body(), offset: offset as u32 })
    }

    pub(crate) fn vacant_words(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<Range<usize>, &'static str> {
        if offset.is_multiple_of(8) {
            self.vacant(offset, len)
        } else {
            Err("it is not at a multiple of 8 bytes")
        }
    }

    fn vacant(&self, offset: usize, len: usize) -> Result<Range<usize>, &'static str> {
        let end = offset
            .checked_add(len)
            .filter(|&end| end <= self.len)
            .ok_or("it ends past the region")?;
        match self.declared.range(..end).next_back() {
            Some((_, &taken)) if taken > offset => Err("it overlaps an earlier declaration"),
            _ => Ok(offset..end),
        }
    }
}
