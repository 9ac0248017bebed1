//! Suspending a thread, which the system does in one call. No signal is sent, and no handler runs.

use super::context::Registers;
use super::{Context, Refused, check, thread_id};
use crate::sys::{Counters, Stopped, Tick, Turn};
use std::os::windows::io::{AsRawHandle, BorrowedHandle, OwnedHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};
use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, WAIT_OBJECT_0};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, ResumeThread, SuspendThread, WaitForSingleObject,
};

#[derive(Debug)]
pub(crate) struct ThreadHandle {
    pub(super) id: i32,
    pub(super) handle: OwnedHandle,
}

impl ThreadHandle {
    pub(crate) fn of_caller() -> Result<Self, Refused> {
        // Unlike `OpenThread`, this makes no access check, which a thread that impersonates a client could fail.
        // SAFETY: the pseudo-handle is always valid.
        let handle = unsafe { BorrowedHandle::borrow_raw(GetCurrentThread()) }.try_clone_to_owned();
        let handle = handle.map_err(|cause| Refused { call: "DuplicateHandle", cause })?;
        Ok(Self { id: thread_id(), handle })
    }

    pub(crate) fn id(&self) -> i32 {
        self.id
    }

    pub(crate) fn has_exited(&self) -> bool {
        // SAFETY: the handle has the right.
        unsafe { WaitForSingleObject(self.handle.as_raw_handle(), 0) == WAIT_OBJECT_0 }
    }
}

pub(crate) struct Suspension {
    thread: OwnedHandle,
    /// It points into `registers`, whose buffer does not move.
    stopped: Option<Stopped<'static>>,
    registers: Registers,
}

impl Suspension {
    pub(crate) fn ask(_: &Turn, thread: &ThreadHandle, _: Signal) -> Result<Option<Self>, Refused> {
        match Self::of(thread) {
            // The handle has the rights, so that is how the system says that the thread is ending.
            Err(it) if it.cause.raw_os_error() == Some(ERROR_ACCESS_DENIED as i32) => Ok(None),
            Err(_) if thread.has_exited() => Ok(None),
            outcome => outcome.map(|it| (!thread.has_exited()).then_some(it)),
        }
    }

    fn of(thread: &ThreadHandle) -> Result<Self, Refused> {
        let refused = |cause| Refused { call: "DuplicateHandle", cause };
        let thread = thread.handle.try_clone().map_err(refused)?;
        // SAFETY: the handle has the right.
        check("SuspendThread", unsafe { SuspendThread(thread.as_raw_handle()) } != u32::MAX)?;
        let mut this = Self { thread, stopped: None, registers: Registers::new() };
        // SAFETY: the handle has the right. The context is lent out only while `this` keeps the thread suspended.
        let context = unsafe {
            let context = this.registers.read(this.thread.as_raw_handle())?;
            std::mem::transmute::<Context<'_>, Context<'static>>(context)
        };
        this.stopped = Some(Stopped { context, since: Instant::now() });
        Ok(this)
    }

    pub(crate) fn stopped(&self) -> Option<Stopped<'_>> {
        self.stopped
    }

    /// The thread has stopped.
    pub(crate) fn sp(&self) -> crate::addr::StackAddr {
        self.stopped.expect("it has stopped").context.sp()
    }

    /// Each thread has stopped by the time that it has been asked.
    pub(crate) fn await_stops(_deadline: Instant, _is_enough: impl FnMut() -> bool) {}
}

impl Drop for Suspension {
    fn drop(&mut self) {
        // SAFETY: the handle has the right. It fails only for a thread that has been ended meanwhile.
        unsafe { ResumeThread(self.thread.as_raw_handle()) };
    }
}

impl fmt::Debug for Suspension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.thread.fmt(f)
    }
}

/// There is nothing to choose or to install.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signal;

impl Signal {
    pub(crate) const FOR_INTERRUPTS: Self = Self;
    pub(crate) const FOR_SAMPLING: Self = Self;

    pub(crate) fn numbered(_number: i32) -> Option<Self> {
        Some(Self)
    }

    pub(crate) fn number(self) -> i32 {
        0
    }

    pub(crate) fn counters(self) -> Counters {
        Counters::default()
    }

    pub(crate) fn install(self) -> Result<(), Refused> {
        Ok(())
    }

    pub(crate) fn unblock(self) {}

    pub(crate) fn is_blocked_by(self, _thread: i32) -> bool {
        false
    }

    pub(crate) fn interrupt(
        self,
        thread: &ThreadHandle,
        serve_for_it: impl FnOnce(Context<'_>),
    ) -> Result<(), Refused> {
        if let Some(turn) = Turn::take(Instant::now() + Duration::from_millis(2))
            && let Some(suspension) = Suspension::ask(&turn, thread, self)?
            && let Some(stopped) = suspension.stopped()
        {
            serve_for_it(stopped.context);
        }
        Ok(())
    }
}

pub(crate) fn serve_interrupts_with(_serve: fn(Option<Tick>, Context<'_>) -> bool) {}

/// The bytes that a stack must have free for our handler to run on it: none, since Windows runs none there.
pub fn stack_room() -> usize {
    0
}

pub(crate) enum CpuTimer {}

impl CpuTimer {
    pub(crate) fn start(_: Signal, _token: u32, _period: Duration) -> Result<Self, Refused> {
        let why = "Windows has no timer on a thread's CPU time: use an `Interrupter`";
        Err(Refused { call: "sampling", cause: io::Error::new(io::ErrorKind::Unsupported, why) })
    }
}
