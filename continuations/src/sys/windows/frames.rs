//! The caller's frames, as the system's unwinder finds them.

use std::ffi::c_void;
use std::hint::black_box;
use std::ops::ControlFlow;
use std::{mem, ptr};

use stackwalk::StackAddr;
use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, RtlCaptureContext, RtlLookupFunctionEntry, RtlVirtualUnwind, UNW_FLAG_EHANDLER,
};

use crate::sys::{Frame, Handlers};

#[repr(align(16))]
struct Registers(CONTEXT);

/// Gives the frame that has it a language handler, and so shows which is Rust's.
struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        black_box(());
    }
}

#[inline(never)]
pub(crate) fn for_each_frame(visit: &mut dyn FnMut(Frame) -> ControlFlow<()>) {
    let _cleanup = Cleanup;
    // SAFETY: all zeros is valid for it.
    let Registers(registers) = &mut unsafe { mem::zeroed() };
    // SAFETY: the place is aligned, and the call only fills it in.
    unsafe { RtlCaptureContext(registers) };
    // SAFETY: the registers are those of this frame, and then of each older one.
    let Some(own) = (unsafe { step(registers) }) else { return };
    // SAFETY: as above.
    while let Some(Step { handler, mut frame }) = unsafe { step(registers) } {
        if handler == 0 {
            frame.handlers = Handlers::None;
        } else if handler != own.handler || cfg!(target_env = "msvc") {
            frame.handlers = Handlers::Unreadable;
        }
        if visit(frame).is_break() {
            return;
        }
    }
}

struct Step {
    /// The address of the function that reads the frame's table.
    handler: usize,
    frame: Frame,
}

/// Describes a frame, and makes `registers` those of its caller.
///
/// # Safety
/// They are those of a live frame of this stack, at a call.
unsafe fn step(registers: &mut CONTEXT) -> Option<Step> {
    let (pc, sp) = (registers.Rip, StackAddr(registers.Rsp as usize));
    let (mut image, mut table, mut establisher) = (0, ptr::null_mut::<c_void>(), 0);
    // SAFETY: the frame keeps its function's entry valid, and the places are ours.
    unsafe {
        let entry = RtlLookupFunctionEntry(pc, &mut image, ptr::null_mut()).as_ref()?;
        let handler = RtlVirtualUnwind(
            // Only such a handler can stop a panic. Compilers set this flag wherever they might.
            UNW_FLAG_EHANDLER,
            image,
            pc,
            entry,
            registers,
            &mut table,
            &mut establisher,
            ptr::null_mut(),
        );
        let start = image as usize + entry.BeginAddress as usize;
        let len = (entry.EndAddress - entry.BeginAddress) as usize;
        let code = ptr::slice_from_raw_parts(ptr::with_exposed_provenance(start), len);
        let handlers = Handlers::Table { table: table.cast(), call: pc as usize - 1 - start, code };
        Some(Step { handler: handler.map_or(0, |it| it as usize), frame: Frame { sp, handlers } })
    }
}
