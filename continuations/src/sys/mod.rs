//! Every call to the operating system, and all machine code. A port adds one module that defines the
//! names used below.

mod arch;
#[cfg_attr(all(not(loom), not(windows)), path = "linux/mod.rs")]
#[cfg_attr(all(not(loom), windows), path = "windows/mod.rs")]
#[cfg_attr(loom, path = "model.rs")]
mod imp;

use std::ops::Range;

use stackwalk::StackAddr;

pub(crate) use self::arch::{Callee, FloatControl};
pub(crate) use self::imp::{
    Chunk, Context, Errno, GuardedStack, IS_MODEL, Link, for_each_frame, mapping_limit,
    name_mapping_limits, physical_memory, release_pages,
};

/// A multiple of every supported page size: the size of a guard, and the unit of a stack's.
pub(crate) const GRANULE: usize = 64 << 10;

/// Leaves out of the coming core dump the private memory that the process has reserved and not
/// touched: that of stacks, of task records, and any other. On Windows it does nothing.
///
/// Call it from the handler of a fatal signal, just before the process dies. It is async-signal-safe.
/// Without it each stack is dumped at its full size: as a hole in a file, but as zeros through a pipe.
/// `systemd-coredump` and Apport take it through a pipe. With 1,000 continuations on 16 MiB stacks, this call cut the core
/// of a debug build of the `exuvia` command from 16,095 MiB to 40 MiB.
///
/// Install the handler with `SA_ONSTACK`, and afterwards restore the default action and raise the signal again. Other
/// threads run on meanwhile, and the core may lack what they write to fresh memory.
///
/// Do not call it in a process that will go on: it splits mappings, and what is written to the gaps
/// afterwards is in no dump. It leaves out at most 30,000 gaps, and none without `/proc`. If another
/// thread is in it already, it returns at once.
pub fn trim_core_dump() {
    imp::trim_core_dump();
}

/// How a run of a [`Context`] ended, with the word that it gave.
pub(crate) enum Stop {
    Suspended(usize),
    Ended(usize),
}

/// What [`for_each_frame`] finds. Its pointers are good while the frame is live.
pub(crate) struct Frame {
    pub(crate) sp: StackAddr,
    pub(crate) handlers: Handlers,
}

/// The cleanups and catches of a frame's function.
pub(crate) enum Handlers {
    None,
    /// They are listed in the format that gcc and LLVM share.
    Table {
        table: *const u8,
        /// The offset in the function of the call that the frame is in.
        call: usize,
        /// The function. It may be left empty if rustc did not compile it.
        code: *const [u8],
    },
    #[allow(dead_code, reason = "only Windows has other formats")]
    Unreadable,
}

/// Tells AddressSanitizer that these bytes of a stack no longer hold the frames that it has marked.
#[inline]
pub(crate) fn unpoison(bytes: &Range<usize>) {
    unsafe extern "C" {
        fn __asan_unpoison_memory_region(start: usize, len: usize);
    }
    if cfg!(feature = "sanitizer") {
        // SAFETY: it only changes the sanitizer's own records.
        unsafe { __asan_unpoison_memory_region(bytes.start, bytes.len()) };
    }
}
