//! Exits: calls of the host that the precise walker can see through, and invalidation can divert.
//!
//! An exit is a few bytes in the cache. They name the host's function and jump to one shim, whose frame is:
//!
//! ```text
//!   older   | the compiled caller, with its stack arguments |
//!           | return address                                |  where a diversion changes it
//!   fp      | the caller's frame pointer                    |
//!           | Exit                                          |
//!           | a copy of the stack arguments                 |
//!   younger | the host's function                           |
//! ```
//!
//! No Rust frame lies between the shim and the host, so the host gets every callee-saved register as compiled code left
//! it, and a parked stack grows by only 48 bytes. An unwinder pops the anchor through the shim's personality routine.

use super::arch;
use crate::code::Region;
use crate::error::Error;
use crate::sys::Cleanup;
use stackwalk::internal::Running;
use stackwalk::{Anchor, Anchors, CodeAddr, StackAddr};
use std::ffi::c_void;
use std::mem::MaybeUninit;

/// What the shim keeps next to its frame record.
#[repr(C, align(16))]
pub(super) struct Exit {
    anchor: MaybeUninit<Anchor>,
    /// Where it has been pushed.
    anchors: Option<Anchors>,
}

/// A frame pointer points at one.
#[repr(C)]
pub(super) struct FrameRecord {
    caller: StackAddr,
    return_addr: usize,
}

impl FrameRecord {
    /// The anchor for the frame that `record` returns to.
    ///
    /// # Safety
    /// `record` is that of a live frame.
    pub(super) unsafe fn anchor_of_caller(record: *const Self) -> Anchor {
        // SAFETY: the frame is live.
        let (caller, slot) = unsafe { ((*record).caller, &raw const (*record).return_addr) };
        Anchor::exit_through(caller, StackAddr(slot.expose_provenance()))
    }
}

impl Region {
    /// How many bytes an [exit](Self::write_exit) takes.
    pub const EXIT_LEN: usize = 32;

    /// Writes an *exit* at `offset`, a multiple of 8. To call it is to call `host` with an
    /// [anchor](stackwalk::Anchor::exit_through) pushed, which is popped as `host` returns or unwinds. Under
    /// [`Walker::Precise`](crate::Walker::Precise), call each host function that may reach a safepoint in this way.
    ///
    /// `host` is any function with this system's C convention, whose arguments are no wider than 128 bits. Those that
    /// do not fit in registers take `stack_arguments` bytes, not counting the 32 that Windows always reserves.
    ///
    /// # Errors
    /// [`Error::Declaration`] if there is no such room at `offset`, or the arguments take over 65,520 bytes.
    pub fn write_exit(
        &mut self,
        offset: usize,
        host: CodeAddr,
        stack_arguments: usize,
    ) -> Result<(), Error> {
        let refuse = |reason| Error::Declaration { what: "an exit", offset, reason };
        self.vacant_words(offset, Self::EXIT_LEN).map_err(refuse)?;
        let bytes = stack_arguments.checked_next_multiple_of(16).and_then(|it| it.try_into().ok());
        let bytes = bytes.ok_or(refuse("its arguments take over 65,520 bytes of the stack"))?;
        self.write(offset, &arch::exit_to(host, bytes))
    }
}

/// Pushes the anchor, unless no walk would look for it: the thread is not running as a carrier.
///
/// # Safety
/// `record` is the shim's, which calls [`leave`] before its frame goes.
pub(super) unsafe extern "C" fn enter(record: *mut FrameRecord) {
    // SAFETY: the shim has left that room on the running stack, and its record leads to its caller.
    unsafe {
        let exit = record.cast::<Exit>().sub(1);
        let place = (&raw mut (*exit).anchor).cast();
        let push = |running: Running<'_>| {
            let anchor = FrameRecord::anchor_of_caller(record);
            let pushed = running.push(place, anchor);
            pushed.unwrap_or_else(|misuse| panic!("cannot anchor a call of the host: {misuse}"))
        };
        (&raw mut (*exit).anchors).write(Running::here().ok().map(push));
    }
}

/// # Safety
/// `record` has been given to [`enter`], and the caller runs on its stack.
pub(super) unsafe extern "C" fn leave(record: *mut FrameRecord) {
    // SAFETY: `enter` has filled it, and pushed the anchor if it names a list.
    unsafe {
        let exit = record.cast::<Exit>().sub(1);
        if let Some(anchors) = (*exit).anchors.take() {
            anchors.pop(&*(&raw const (*exit).anchor).cast());
        }
    }
}

impl Cleanup for Exit {
    /// A thread that is cancelled while blocked must not touch its anchors, and loses them as it exits.
    unsafe fn run(frame_pointer: *mut c_void) {
        if Running::here().is_ok() {
            // SAFETY: the shim is in its call of the host, the only one that unwinds, and an unwinder runs on the stack
            // that it unwinds.
            unsafe { leave(frame_pointer.cast()) }
        }
    }
}

/// The host function of [`arch::safepoint_exit`].
#[cfg(feature = "cranelift")]
pub(super) extern "C-unwind" fn safepoint() {
    if let Some(carrier) = stackwalk::Carrier::current() {
        carrier.safepoint();
    }
}
