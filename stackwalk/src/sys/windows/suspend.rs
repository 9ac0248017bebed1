//! In place of signals: a thread is suspended, and its sender does the work. A signal's number is only a name.

use super::context::Registers;
use super::{Context, Refused, check};
use std::cell::UnsafeCell;
use std::os::windows::io::{AsRawHandle, BorrowedHandle, OwnedHandle};
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{fmt, io};
use windows_sys::Win32::System::Threading::{GetCurrentThread, ResumeThread, SuspendThread};

pub(crate) const INTERRUPT_SIGNAL: i32 = 23;
pub(crate) const SAMPLE_SIGNAL: i32 = 27;
pub(crate) const SIGNALS: usize = 65;

#[expect(dead_code, reason = "no handler runs here")]
pub(crate) trait Handler {
    fn own(number: i32, token: u32, periods: u64, context: Context<'_>);
    fn foreign(number: i32);
}

pub(crate) fn can_handle(number: i32) -> bool {
    (1..SIGNALS as i32).contains(&number)
}

pub(crate) fn install_handler<H: Handler>(_number: i32) -> Result<(), Refused> {
    Ok(())
}

pub(crate) fn unblock(_number: i32) {}

pub(crate) fn is_blocking(_tid: i32, _number: i32) -> bool {
    false
}

/// The bytes that a stack must have free for our handler to run on it: none, since Windows runs none there.
pub fn stack_room() -> usize {
    0
}

pub(crate) struct Target {
    thread: OwnedHandle,
    /// It belongs to whoever has stopped the thread.
    registers: UnsafeCell<Registers>,
}

impl Target {
    pub(crate) const SERVES_ITSELF: bool = false;

    pub(crate) fn of_caller() -> Result<Self, Refused> {
        // Unlike `OpenThread`, this makes no access check, which a thread that impersonates a client could fail.
        // SAFETY: the pseudo-handle is always valid.
        let this = unsafe { BorrowedHandle::borrow_raw(GetCurrentThread()) };
        let registers = Registers::new().into();
        let refused = |cause| Refused { call: "DuplicateHandle", cause };
        Ok(Self { thread: this.try_clone_to_owned().map_err(refused)?, registers })
    }

    /// # Safety
    /// It is another thread, which the caller alone may stop, and has not. The result is not used after `resume`.
    pub(crate) unsafe fn interrupt(
        &self,
        _number: i32,
        _tid: i32,
    ) -> Result<Option<Context<'_>>, Refused> {
        // SAFETY: nobody has the last context any more.
        let (thread, registers) =
            (self.thread.as_raw_handle(), unsafe { &mut *self.registers.get() });
        // SAFETY: the handle has the right.
        check("SuspendThread", unsafe { SuspendThread(thread) } != u32::MAX)?;
        // SAFETY: the handle has the right, and the caller resumes it.
        unsafe { registers.read(thread) }.inspect_err(|_| self.let_go()).map(Some)
    }

    pub(crate) fn resume(&self, _state: &AtomicU32) {
        self.let_go();
    }

    fn let_go(&self) {
        // SAFETY: the handle has the right. It fails only for a thread that has been ended meanwhile.
        unsafe { ResumeThread(self.thread.as_raw_handle()) };
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.thread.fmt(f)
    }
}

pub(crate) enum CpuTimer {}

impl CpuTimer {
    pub(crate) fn start(_number: i32, _token: u32, _period: Duration) -> Result<Self, Refused> {
        let why = "Windows has no timer on a thread's CPU time: use an `Interrupter`";
        Err(Refused { call: "sampling", cause: io::Error::new(io::ErrorKind::Unsupported, why) })
    }
}
