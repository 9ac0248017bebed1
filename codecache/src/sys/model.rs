//! For loom: addresses with nothing behind them. A model runs no machine code, and would spend most
//! of its time mapping memory.

pub(crate) use super::linux::*;
use crate::config::Config;
use crate::error::Error;
use crate::stats::{Backing, Coherence};

use stackwalk::CodeAddr;
use std::ops::Range;

pub(crate) struct CodeMemory {
    base: usize,
    len: usize,
}

impl CodeMemory {
    /// Not a canonical address, so no real pointer on a stack is taken for code.
    const BASE: usize = if cfg!(target_arch = "x86_64") { 0xc0de << 48 } else { 0xc0de << 32 };

    pub(crate) fn new(len: usize, _config: &Config) -> Result<Self, Error> {
        // So that the caches of one model do not overlap.
        thread_local!(static MADE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
        Ok(Self { base: Self::BASE + ((MADE.replace(MADE.get() + 1) % 256) << 31), len })
    }

    pub(crate) fn range(&self) -> Range<CodeAddr> {
        self.address(0)..self.address(self.len)
    }

    pub(crate) fn address(&self, offset: usize) -> CodeAddr {
        CodeAddr(self.base + offset)
    }

    pub(crate) fn ensure_not_forked(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Leaked: a model seldom asks, and has no memory of its own to lend.
    pub(crate) fn writable(&self, _offset: usize) -> Option<std::ptr::NonNull<u8>> {
        Some(std::ptr::NonNull::from(vec![0_u8; self.len].leak()).cast())
    }

    pub(crate) unsafe fn write(&self, _offset: usize, _bytes: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) unsafe fn fill_with_traps(&self, _range: Range<usize>) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn flush(&self, _bytes: Range<usize>) {}

    pub(crate) fn make_runnable(&self, _extents: impl Iterator) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) unsafe fn release(&self, _pages: Range<usize>) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn methods(&self) -> (Backing, Coherence) {
        Default::default()
    }

    pub(crate) fn dump_only(&self, _resident: impl Iterator) {}

    pub(crate) fn snapshot(&self, _resident: impl Iterator) -> Result<Snapshot, Error> {
        Err(Error::Forked)
    }

    pub(crate) unsafe fn take_over(&self, _snapshot: Snapshot) -> Result<(), Error> {
        Err(Error::Forked)
    }

    pub(crate) fn shut_out(&self) {}
}
