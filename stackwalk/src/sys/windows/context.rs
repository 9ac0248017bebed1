//! The registers of a suspended thread.

use super::{Refused, check};
use crate::addr::{CodeAddr, StackAddr, StackBounds, WORD};
use crate::sys::x86_64::LEGACY_REGISTERS;
use crate::sys::{Caller, words_in};
use std::ffi::c_void;
use std::mem::offset_of;
use std::ops::Range;
use std::{fmt, ptr};
use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, CONTEXT_FULL_AMD64, CONTEXT_XSTATE_AMD64, GetEnabledXStateFeatures, GetThreadContext,
    GetXStateFeaturesMask, InitializeContext, LocateXStateFeature, SetXStateFeaturesMask,
};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

/// Room for all the registers of one thread. Only the system knows how much that is. It does not use the heap, whose
/// lock a suspended thread may hold.
pub(crate) struct Registers {
    /// Null until it is first needed.
    buffer: *mut c_void,
    len: u32,
    flags: u32,
    /// The `xsave` components other than the x87 and XMM registers.
    extended: u64,
}

impl Registers {
    pub(crate) fn new() -> Self {
        // SAFETY: it has no preconditions.
        let extended = unsafe { GetEnabledXStateFeatures() } & !0b11;
        let flags = CONTEXT_FULL_AMD64 | if extended == 0 { 0 } else { CONTEXT_XSTATE_AMD64 };
        let mut len = 0;
        // SAFETY: with no buffer, it only gives the length that one needs.
        unsafe { InitializeContext(ptr::null_mut(), flags, &mut ptr::null_mut(), &mut len) };
        Self { buffer: ptr::null_mut(), len, flags, extended }
    }

    /// A thread that has been told to suspend may run on until this returns.
    ///
    /// # Safety
    /// `thread` has the right to read a context, and is suspended for as long as the result is used.
    pub(crate) unsafe fn read(&mut self, thread: HANDLE) -> Result<Context<'_>, Refused> {
        if self.buffer.is_null() {
            // SAFETY: it asks for new memory.
            self.buffer = unsafe {
                VirtualAlloc(
                    ptr::null(),
                    self.len as usize,
                    MEM_RESERVE | MEM_COMMIT,
                    PAGE_READWRITE,
                )
            };
            check("VirtualAlloc", !self.buffer.is_null())?;
        }
        let (buffer, mut context, mut len) = (self.buffer, ptr::null_mut(), self.len);
        // SAFETY: the first call lays out a context in the buffer, and the others fill it in.
        unsafe {
            check(
                "InitializeContext",
                InitializeContext(buffer, self.flags, &mut context, &mut len) != 0,
            )?;
            if self.extended != 0 {
                check("SetXStateFeaturesMask", SetXStateFeaturesMask(context, self.extended) != 0)?;
            }
            check("GetThreadContext", GetThreadContext(thread, context) != 0)?;
            context.expose_provenance();
            Ok(Context(&*context))
        }
    }
}

// SAFETY: it owns the buffer.
unsafe impl Send for Registers {}

impl Drop for Registers {
    fn drop(&mut self) {
        if !self.buffer.is_null() {
            // SAFETY: nothing borrows it.
            unsafe { VirtualFree(self.buffer, 0, MEM_RELEASE) };
        }
    }
}

/// Windows has no alternate stacks.
pub(crate) struct SignalStack {
    pub(crate) frames: Range<StackAddr>,
}

impl SignalStack {
    pub(crate) fn of_caller(_sp: StackAddr) -> Option<Self> {
        None
    }

    /// # Safety
    /// As on Linux.
    pub(crate) unsafe fn disarmed_in(_frames: StackBounds) -> Option<Self> {
        None
    }

    pub(crate) fn interrupted_in(&self, _bounds: StackBounds) -> Option<StackAddr> {
        None
    }

    pub(crate) fn interrupted_at(&self) -> impl Iterator<Item = StackAddr> {
        std::iter::empty()
    }
}

/// The registers of a thread at the instruction where it was stopped.
#[derive(Clone, Copy)]
pub struct Context<'a>(&'a CONTEXT);

impl<'a> Context<'a> {
    /// How many bytes below [`sp`](Self::sp) may hold live data.
    pub const RED_ZONE: usize = 0;

    /// The address of the next instruction.
    pub fn pc(self) -> CodeAddr {
        CodeAddr(self.0.Rip as usize)
    }

    /// The stack pointer.
    pub fn sp(self) -> StackAddr {
        StackAddr(self.0.Rsp as usize)
    }

    pub(crate) fn lowest_live(self) -> StackAddr {
        super::stack::above_the_guard(self.sp())
    }

    /// The frame pointer register. Code built without frame pointers keeps anything there.
    pub fn fp(self) -> StackAddr {
        StackAddr(self.0.Rbp as usize)
    }

    /// # Safety
    /// The thread is running compiled code, on a stack that is still there.
    pub(crate) unsafe fn caller(self) -> Caller {
        // SAFETY: that code is mapped, and the word at the stack pointer is read only where it is a return address.
        unsafe { crate::sys::x86_64::caller(self.pc().0, self.sp().0, self.fp().0) }
    }

    pub(crate) fn signal_stack(self) -> Option<SignalStack> {
        None
    }

    /// Every word of the registers that the system has saved: the general ones, the PC, and the whole of the
    /// floating-point, vector, mask and matrix ones.
    pub fn registers(self) -> impl Iterator<Item = usize> + 'a {
        let start = ptr::from_ref(self.0).addr();
        let (context, mut in_use) = (ptr::with_exposed_provenance(start), 0);
        // SAFETY: `Registers::read` has made the context, and it only reads that.
        unsafe { GetXStateFeaturesMask(context, &mut in_use) };
        let extended =
            (2..u64::BITS).filter(move |index| in_use >> index & 1 == 1).filter_map(move |index| {
                let mut len = 0;
                // SAFETY: as above.
                let area = unsafe { LocateXStateFeature(context, index, &mut len) }.addr();
                (area != 0).then_some(area..area + len as usize)
            });
        let general = start + offset_of!(CONTEXT, Rax)..start + offset_of!(CONTEXT, Rip) + WORD;
        let floats = start + offset_of!(CONTEXT, Anonymous);
        let floats = floats + LEGACY_REGISTERS.start..floats + LEGACY_REGISTERS.end;
        // SAFETY: each lies in the buffer, which lives for `'a`.
        [general, floats].into_iter().chain(extended).flat_map(|it| unsafe { words_in(it) })
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pc {}, sp {}, fp {}", self.pc(), self.sp(), self.fp())
    }
}
