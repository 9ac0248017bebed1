//! For loom: addresses with only heap memory to stand for them. A model runs no machine code, and would spend most
//! of its time mapping memory.

pub(crate) use super::native::*;
use crate::config::Config;
use crate::error::Error;
use crate::stats::{Backing, Coherence};

use stackwalk::CodeAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub(crate) struct CodeMemory {
    base: usize,
    bytes: Box<[AtomicU8]>,
}

impl CodeMemory {
    /// Not a canonical address, so no real pointer on a stack is taken for code. Like a real one, it has no top bit.
    const BASE: usize = if cfg!(target_arch = "x86_64") { 0x40de << 48 } else { 0xc0de << 32 };

    pub(crate) fn new(len: usize, _hint: usize, _config: &Config) -> Result<Self, Error> {
        // So that the caches of one model do not overlap.
        thread_local!(static MADE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
        let base = Self::BASE + ((MADE.replace(MADE.get() + 1) % 256) << 31);
        // SAFETY: zero is an `AtomicU8`.
        Ok(Self { base, bytes: unsafe { Box::new_zeroed_slice(len).assume_init() } })
    }

    pub(crate) fn range(&self) -> Range<CodeAddr> {
        self.address(0)..self.address(self.bytes.len())
    }

    pub(crate) fn address(&self, offset: usize) -> CodeAddr {
        CodeAddr(self.base.wrapping_add(offset))
    }

    pub(crate) fn ensure_not_forked(&self) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn commit(&self, _bytes: Range<usize>) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn writable(&self, offset: usize) -> std::ptr::NonNull<u8> {
        std::ptr::NonNull::from(&self.bytes[offset..]).cast()
    }

    pub(crate) fn is_staged(&self) -> bool {
        false
    }

    pub(crate) unsafe fn stage(&self, _bytes: Range<usize>) {}

    pub(crate) unsafe fn staged(&self, _bytes: Range<usize>) -> &[u8] {
        &[]
    }

    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.bytes[offset..]
            .iter()
            .zip(bytes)
            .for_each(|(place, &byte)| place.store(byte, Relaxed));
        Ok(())
    }

    pub(crate) unsafe fn replace(&self, offset: usize, bytes: &[u8]) -> Result<bool, Error> {
        // SAFETY: a model's threads switch only at loom's own operations.
        unsafe { self.write(offset, bytes) }.map(|()| true)
    }

    pub(crate) unsafe fn fill_with_traps(&self, _range: Range<usize>) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn executable_alias(&self, _address: usize) -> Option<usize> {
        None
    }

    pub(crate) fn make_visible(
        &self,
        _extents: impl Iterator,
        _: super::Fetched,
    ) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) unsafe fn release(&self, _pages: Range<usize>) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn methods(&self) -> (Backing, Coherence) {
        Default::default()
    }

    pub(crate) fn dump_only(&self, _resident: impl Iterator) {}

    pub(crate) fn snapshot(&self, _resident: Vec<Range<usize>>) -> Result<Snapshot<'_>, Error> {
        Err(Error::Forked)
    }

    pub(crate) unsafe fn take_over(&self, _: Result<Snapshot<'_>, Error>, _: Option<&str>) -> bool {
        false
    }
}
