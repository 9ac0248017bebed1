//! Looking at the threads and memory of this process from outside those threads.
//!
//! Nothing here uses the heap, so other threads may be suspended (rule 11). That rules out a Toolhelp snapshot. Every
//! thread is suspended to be read, which it cannot notice.

use super::stack::{first_stack_of, query, running_stack_of};
use super::{Refused, Signal, Suspension, ThreadHandle, thread_id, thread_stack};
use crate::addr::{StackAddr, StackBounds};
use crate::sys::{ThreadState, words_in};
use std::ffi::c_void;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::{io, ptr};
use windows_sys::Win32::Foundation::{
    ERROR_INVALID_PARAMETER, HANDLE, NTSTATUS, RtlNtStatusToDosError, STATUS_NO_MORE_ENTRIES,
};
use windows_sys::Win32::System::Memory::{MEM_COMMIT, PAGE_GUARD, PAGE_NOACCESS};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetThreadId, OpenThread, THREAD_GET_CONTEXT, THREAD_QUERY_INFORMATION,
    THREAD_SUSPEND_RESUME, THREAD_SYNCHRONIZE,
};

const RIGHTS: u32 =
    THREAD_SUSPEND_RESUME | THREAD_GET_CONTEXT | THREAD_QUERY_INFORMATION | THREAD_SYNCHRONIZE;

#[link(name = "ntdll", kind = "raw-dylib")]
unsafe extern "system" {
    fn NtGetNextThread(
        process: HANDLE,
        after: HANDLE,
        rights: u32,
        attributes: u32,
        flags: u32,
        next: *mut HANDLE,
    ) -> NTSTATUS;
    fn NtQueryInformationThread(
        thread: HANDLE,
        class: u32,
        to: *mut c_void,
        len: u32,
        written: *mut u32,
    ) -> NTSTATUS;
}

/// That of a thread which is older than this library, from when it was first seen on no added fiber.
#[derive(Default)]
pub(crate) struct OwnStack(Option<StackBounds>);

pub(crate) struct Process;

impl Process {
    pub(crate) fn open() -> Result<Self, Refused> {
        Ok(Self)
    }

    pub(crate) fn caller(&self) -> Result<(i32, StackBounds), Refused> {
        Ok((thread_id(), thread_stack()?))
    }

    /// Threads come in the order of their creation, so all are counted that are there as the call ends.
    pub(crate) fn count_threads(&self) -> Result<usize, Refused> {
        let mut count = 0;
        self.for_each_thread(|_| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }

    pub(crate) fn for_each_thread(
        &self,
        mut visit: impl FnMut(i32) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        let mut last: Option<ThreadHandle> = None;
        loop {
            let (after, mut next) = (
                last.as_ref().map_or(ptr::null_mut(), |it| it.handle.as_raw_handle()),
                ptr::null_mut(),
            );
            // SAFETY: `after` is null or open, and `next` is valid for the call.
            match unsafe { NtGetNextThread(GetCurrentProcess(), after, RIGHTS, 0, 0, &mut next) } {
                0 => {}
                STATUS_NO_MORE_ENTRIES => return Ok(()),
                status => {
                    // SAFETY: it has no preconditions.
                    let cause =
                        io::Error::from_raw_os_error(
                            unsafe { RtlNtStatusToDosError(status) } as i32
                        );
                    return Err(Refused { call: "NtGetNextThread", cause });
                }
            }
            // SAFETY: the handle is new, and has the right.
            let thread = last.insert(unsafe {
                ThreadHandle {
                    id: GetThreadId(next).cast_signed(),
                    handle: OwnedHandle::from_raw_handle(next),
                }
            });
            if !thread.has_exited() {
                visit(thread.id)?;
            }
        }
    }

    /// No other thread gets the id while the result lives.
    pub(crate) fn open_thread(&self, id: i32) -> Result<Option<ThreadHandle>, Refused> {
        // SAFETY: it has no preconditions.
        let handle = unsafe { OpenThread(RIGHTS, 0, id.cast_unsigned()) };
        match super::check("OpenThread", !handle.is_null()) {
            Err(it) if it.cause.raw_os_error() == Some(ERROR_INVALID_PARAMETER as i32) => Ok(None),
            outcome => outcome.map(|()| {
                // SAFETY: the handle is new.
                Some(ThreadHandle { id, handle: unsafe { OwnedHandle::from_raw_handle(handle) } })
            }),
        }
    }

    /// No thread is read in its sleep, so the number is never compared.
    pub(crate) fn run_time(&self, thread: &ThreadHandle) -> Option<u64> {
        (!thread.has_exited()).then_some(0)
    }

    pub(crate) fn waiter(&self, _thread: &ThreadHandle) -> Option<crate::sys::Sleeper> {
        None
    }

    pub(crate) fn state_of(&self, thread: &ThreadHandle, _signal: Signal) -> ThreadState {
        // Wine lists a thread before it can run. Its registers would never come while its creator is suspended.
        let live = |_| ThreadState::Live { is_masked: false, sleeper: None };
        information_block(thread).map_or(ThreadState::Unknown, live)
    }

    pub(crate) fn is_in_handler(&self, _sp: StackAddr, _end: StackAddr) -> bool {
        false
    }

    pub(crate) fn own_stack(
        &self,
        thread: &ThreadHandle,
        _suspension: Option<&Suspension>,
        known: &mut OwnStack,
        sp: Option<StackAddr>,
    ) -> Option<StackBounds> {
        let block = information_block(thread)?;
        // SAFETY: the thread is suspended.
        unsafe { first_stack_of(block) }.or_else(|| {
            // SAFETY: as above.
            known.0 = known.0.or_else(|| sp.map(|_| unsafe { running_stack_of(block) }));
            known.0
        })
    }

    /// Whatever switches stacks must tell the system where the new one ends. The thread is suspended, or is the caller.
    pub(crate) fn end_of_unknown_stack(&self, thread: i32, sp: StackAddr) -> StackAddr {
        let block = self.open_thread(thread).ok().flatten().and_then(|it| information_block(&it));
        // SAFETY: the thread cannot exit meanwhile.
        let running = block.map(|it| unsafe { running_stack_of(it) }).filter(|it| it.contains(sp));
        running.map_or(StackAddr(sp.0.next_multiple_of(super::PROBE_STEP)), |it| it.high)
    }

    /// It passes over guards, and so always reaches the end.
    pub(crate) fn read(&self, memory: StackBounds, visit: impl FnMut(&[usize])) -> bool {
        self.read_used_pages(memory, visit);
        true
    }

    /// `memory` is a fiber's that has been added, or is of a suspended thread, so nobody releases it meanwhile.
    pub(crate) fn read_used_pages(&self, memory: StackBounds, mut visit: impl FnMut(&[usize])) {
        let mut start = memory.low.0;
        while start < memory.high.0
            && let pages = query(start)
            && pages.RegionSize > 0
        {
            let end = memory.high.0.min(pages.BaseAddress.addr() + pages.RegionSize);
            if pages.State == MEM_COMMIT && pages.Protect & (PAGE_GUARD | PAGE_NOACCESS) == 0 {
                // SAFETY: they are committed, and stay so.
                unsafe { words_in(start..end) }.for_each(|word| visit(&[word]));
            }
            start = end;
        }
    }
}

fn information_block(thread: &ThreadHandle) -> Option<usize> {
    // `THREAD_BASIC_INFORMATION`, of which it is the second word.
    let mut basics = [0_usize; 6];
    let (handle, len) = (thread.handle.as_raw_handle(), size_of_val(&basics) as u32);
    // SAFETY: the handle has the right, and the place has that length.
    let status = unsafe {
        NtQueryInformationThread(handle, 0, basics.as_mut_ptr().cast(), len, ptr::null_mut())
    };
    Some(basics[1]).filter(|&block| status == 0 && block != 0)
}
