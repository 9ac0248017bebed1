//! What a call that asks nothing needs of its thread, in Rust and in C.

use super::running::Running;
use crate::addr::{CodeAddr, StackAddr};
use crate::call::Call;
use crate::error::Error;
use crate::registry::{CarrierRecord, Registry};
use crate::sync::{CARRIER, Cell, LAST_CALL};
use crate::{arch, sys};
use std::ptr;

/// Two thread-locals for the price of one. It is not kept across a switch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ThisThread {
    carrier: *const (),
    last_call: *const (),
}

impl ThisThread {
    /// Reads them afresh, so that the caller may have been on another thread a moment ago.
    #[inline(always)]
    pub fn get() -> Self {
        #[inline]
        extern "C" fn read() -> ThisThread {
            sys::using_thread_locals(|| ThisThread {
                carrier: CARRIER.with(Cell::get),
                last_call: LAST_CALL.with(Cell::get),
            })
        }
        arch::call_opaquely(read)
    }

    /// As [`Running::in_registry`].
    #[inline(always)]
    pub fn running_in<'a>(self, registry: &Registry) -> Option<Running<'a>> {
        // SAFETY: the pointer is set only while `attach` holds the record.
        let record = unsafe { self.carrier.cast::<CarrierRecord>().as_ref() }?;
        (record.registry == *registry && record.runs_or_has_jumped_to(arch::stack_pointer()))
            .then_some(Running(record))
    }

    /// Opens a call that asks nothing, of what `load` gives from `cell`, on the stack that has `sp`.
    #[inline(always)]
    pub fn begin_call(
        self,
        registry: &Registry,
        sp: StackAddr,
        load: impl Fn() -> Option<CodeAddr>,
        cell: impl Fn() -> CodeAddr,
    ) -> Result<Option<(Call, CodeAddr)>, Error> {
        // SAFETY: `get` has just read it.
        unsafe { Call::begin(&registry.shared.calls, self.last_call, sp, load, cell) }
    }
}

/// Where C's inline functions find the same two, and what they read in a carrier's record. It is good for the thread's life.
#[repr(C)]
pub struct ThreadLayout {
    carrier: *const (),
    last_call: *const (),
    poll_offset: usize,
    loaded_offset: usize,
}

impl ThreadLayout {
    /// That of the calling thread.
    #[inline(never)]
    pub fn of_caller() -> Self {
        Self {
            carrier: CARRIER.with(|it| ptr::from_ref(it).cast()),
            last_call: LAST_CALL.with(|it| ptr::from_ref(it).cast()),
            poll_offset: std::mem::offset_of!(CarrierRecord, word),
            loaded_offset: CarrierRecord::RECENTLY_LOADED_OFFSET,
        }
    }
}

/// What the records of this registry's calls say that they belong to.
pub fn call_table_number(registry: &Registry) -> u64 {
    registry.shared.calls.number
}
