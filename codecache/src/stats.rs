//! The cache's counters.
//!
//! To add one, give `Stats` a field, and count it where it happens: in the ledger, for `Ledger::fill_in`, in `Space`, or
//! else in `Store::counters`. For `--stats`, add a key in `vm/src/inspect/stats.rs`.

use std::fmt;

/// A snapshot of the cache's counters. Bytes include each body's padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bodies ever published.
    pub installed: u64,
    /// Bodies ever retired, the evicted among them.
    pub retired: u64,
    /// Bodies ever retired to make room.
    pub evicted: u64,
    /// Bodies ever [invalidated](crate::CodeCache::invalidate).
    pub invalidated: u64,
    /// Bodies ever freed.
    pub freed: u64,
    /// Cycles that ran to their end.
    pub cycles: u64,
    /// Cycles that gave up on a carrier.
    pub failed_cycles: u64,
    /// Stacks that those cycles walked.
    pub stacks_walked: u64,
    /// Parked stacks known to hold code, as of the last cycle.
    pub summarised_stacks: usize,
    /// Bytes now reserved, current or retired.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Bytes of pads, which is all that invalidated bodies keep for their frames. They lie outside the capacity.
    pub pad_bytes: usize,
    /// Bytes of code pages that have not gone back to the system.
    pub resident_bytes: usize,
    /// About how many bytes the cache takes to keep track of its bodies and their entries. That leaves out what they were
    /// given: symbols, attachments, and declared calls and sites.
    ///
    /// It comes to about 80 bytes for each body, 4 for each 32 bytes of code, and 96 for each entry.
    pub metadata_bytes: usize,
    /// What the code lies in.
    pub backing: Backing,
    /// How new code is made visible to every core.
    pub coherence: Coherence,
}

/// What a cache's code lies in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// A memfd, mapped twice, since anonymous shared memory could not be.
    /// `ulimit -f` must then be at least the capacity plus a page, and perf does not read a runtime's own map file for it.
    Memfd,
    /// Anonymous shared memory, mapped twice.
    /// Under strict overcommit, the whole capacity counts as committed.
    #[default]
    SharedMemory,
    /// Private memory, for a [debugger](crate::Config::debuggable).
    Private,
    /// On Windows, a section, mapped twice.
    Section,
}

/// How a cache keeps a core from running what lay at an address before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coherence {
    /// A core-serialising `membarrier`: for each patch, and for each batch. On x86-64, only the first batch after a
    /// cycle has freed code needs one.
    #[default]
    Membarrier,
    /// Each new body's pages are taken out of the page tables, since that call was refused. The kernel then
    /// flushes every core that has used them, as when a library is replaced.
    Unmapping,
    /// Each new body's pages are mapped anew, since an emulator was seen to run stale code otherwise.
    Remapping,
    /// On Windows, `FlushInstructionCache` for each body, and `FlushProcessWriteBuffers` where Linux has `membarrier`.
    Flushing,
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memfd => "a memfd",
            Self::SharedMemory => "shared memory",
            Self::Private => "private memory",
            Self::Section => "a section",
        })
    }
}

impl fmt::Display for Coherence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Membarrier => "membarrier",
            Self::Unmapping => "unmapping",
            Self::Remapping => "remapping",
            Self::Flushing => "flushing",
        })
    }
}
