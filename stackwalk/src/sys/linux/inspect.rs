//! Looking at the threads and memory of this process from outside those threads.
//!
//! Once it is open nothing here allocates or locks, so other threads may be suspended (rule 11). And nothing faults,
//! so they may also exit.

use super::procfs::{File, Status};
use super::{PROBE_STEP, Refused, Signal, ThreadHandle, is_under_valgrind, thread_id, try_read};
use crate::addr::{CodeAddr, StackAddr, StackBounds, WORD};
use crate::sys::{Sleeper, ThreadState};
use std::cell::RefCell;
use std::io;

/// Elsewhere a return address may be only in the link register, which the kernel does not show.
const RETURN_ADDRESSES_ARE_ON_THE_STACK: bool = cfg!(target_arch = "x86_64");

/// How many pages' entries are asked for at a time.
const ENTRIES: usize = 512;

/// The most bytes that one call is asked for.
const READ_AT_ONCE: usize = 4 * PROBE_STEP;

pub(crate) struct Process {
    pub(super) layout: super::own_stack::Layout,
    caller_stack: StackBounds,
    /// The directory of its threads.
    tasks: File,
    /// Whether the kernel shows where a thread sleeps, and lets its stack be read with no risk of a fault.
    can_read_sleepers: bool,
    /// Without it every page is taken to be in use.
    page_map: Option<File>,
    page_size: usize,
    /// They are not on the caller's stack, where they would be read in turn. One read may be made inside another.
    buffers: [RefCell<Box<[usize]>>; 2],
    entries: RefCell<Box<[u8]>>,
}

impl Process {
    pub(crate) fn open() -> Result<Self, Refused> {
        // The `/proc` of another namespace has other threads under these ids.
        if Status::of_caller()?.id != thread_id() {
            let cause = io::Error::other("it is of another PID namespace");
            return Err(Refused { call: "finding this process's threads in /proc", cause });
        }
        // Under an emulator it is that which sleeps, on a stack of its own.
        let here = StackAddr::of_caller();
        let tasks = File::open(format_args!("/proc/self/task"))?;
        let is_truthful = system_call_of(&tasks, thread_id())
            .is_some_and(|it| it.1.sp.0.abs_diff(here.0) < 1 << 16);
        Ok(Self {
            layout: super::own_stack::Layout::find(),
            caller_stack: super::own_stack::of_caller()?,
            tasks,
            can_read_sleepers: RETURN_ADDRESSES_ARE_ON_THE_STACK && is_truthful && has_safe_reads(),
            page_map: File::open(format_args!("/proc/thread-self/pagemap"))
                .ok()
                .filter(|_| is_truthful),
            // SAFETY: it only reads a constant of the process.
            page_size: unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize,
            buffers: [(); 2].map(|()| RefCell::new(vec![0; READ_AT_ONCE / WORD].into())),
            entries: RefCell::new(vec![0; ENTRIES * 8].into()),
        })
    }

    /// Its id, and its own stack.
    pub(crate) fn caller(&self) -> Result<(i32, StackBounds), Refused> {
        Ok((thread_id(), self.caller_stack))
    }

    /// How many there were at one instant of the call.
    pub(crate) fn count_threads(&self) -> Result<usize, Refused> {
        let lacking = || Refused {
            call: "counting threads in /proc",
            cause: io::ErrorKind::Unsupported.into(),
        };
        Some(Status::of_caller()?.threads).filter(|&count| count > 0).ok_or_else(lacking)
    }

    pub(crate) fn for_each_thread(
        &self,
        mut visit: impl FnMut(i32) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        File::open(format_args!("/proc/self/task"))?
            .for_each_name(|name| name.parse().map_or(Ok(()), &mut visit))
    }

    /// Gives `None` if it has gone.
    pub(crate) fn open_thread(&self, id: i32) -> Result<Option<ThreadHandle>, Refused> {
        Ok(Some(ThreadHandle::with_id(id)))
    }

    /// A number that changes whenever the thread runs, or `None` once the thread is no longer counted.
    pub(crate) fn run_time(&self, thread: &ThreadHandle) -> Option<u64> {
        /// The low bits of a clock's id that choose one thread's time on a core, as `pthread_getcpuclockid` does.
        const THREAD_SCHEDULER_CLOCK: libc::clockid_t = 0b110;
        let clock = (!thread.id()).checked_mul(8)? | THREAD_SCHEDULER_CLOCK;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid for the call.
        let status = unsafe { libc::syscall(libc::SYS_clock_gettime, clock, &mut time) };
        (status == 0).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    /// The thread, if it sleeps in a call whose purpose is to wait. That spares [`state_of`](Self::state_of), which takes
    /// the kernel several times as long.
    pub(crate) fn waiter(&self, thread: &ThreadHandle) -> Option<Sleeper> {
        let (number, sleeper) =
            self.can_read_sleepers.then(|| system_call_of(&self.tasks, thread.id()))??;
        is_wait(number, sleeper.arguments).then_some(sleeper)
    }

    pub(crate) fn state_of(&self, thread: &ThreadHandle, signal: Signal) -> ThreadState {
        let Ok(status) = Status::of(thread.id()) else { return ThreadState::Unknown };
        // Valgrind blocks signals for its own ends, and passes them on.
        let is_masked = status.blocks(signal.number()) && !is_under_valgrind();
        if status.has_exited() || is_masked && is_kernel_worker(thread.id()) {
            return ThreadState::Frameless;
        }
        // In any other state it waits for the kernel, as for a page, where a program cannot know that it will.
        let call =
            (status.state == 'S').then(|| system_call_of(&self.tasks, thread.id())).flatten();
        // A thread that waits for signals has those unblocked, and would take ours for one of them.
        let is_masked =
            is_masked || call.is_some_and(|(number, _)| number == libc::SYS_rt_sigtimedwait);
        ThreadState::Live {
            is_masked,
            sleeper: call.filter(|_| self.can_read_sleepers).map(|it| it.1),
        }
    }

    /// How far to read from a stack pointer that is on no known stack.
    pub(crate) fn end_of_unknown_stack(&self, _thread: i32, sp: StackAddr) -> StackAddr {
        StackAddr(sp.0.saturating_add(1 << 20))
    }

    /// Gives `visit` the aligned words of `memory`, in order, up to the first that cannot be read. Says whether all could.
    pub(crate) fn read(&self, memory: StackBounds, mut visit: impl FnMut(&[usize])) -> bool {
        let free = self.buffers.iter().find_map(|it| it.try_borrow_mut().ok());
        let mut buffer = free.expect("reads nest only once");
        let (mut start, end) = (memory.low.0.next_multiple_of(WORD), memory.high.0 & !(WORD - 1));
        let mut step = READ_AT_ONCE;
        while start < end {
            let len = (step - start % PROBE_STEP).min(end - start);
            let words = &mut buffer[..len / WORD];
            if !try_read(start, words) {
                // Some of those pages may be readable.
                if std::mem::replace(&mut step, PROBE_STEP) == PROBE_STEP {
                    return false;
                }
                continue;
            }
            super::mark_defined(words);
            visit(words);
            start += len;
        }
        true
    }

    /// As `read`, for private memory of which little may ever have been written. It passes over guards.
    pub(crate) fn read_used_pages(&self, memory: StackBounds, mut visit: impl FnMut(&[usize])) {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        let pages = memory.low.0 / self.page_size..memory.high.0.div_ceil(self.page_size);
        let mut entries = self.entries.borrow_mut();
        for first in pages.clone().step_by(ENTRIES) {
            let entries = &mut entries[..8 * ENTRIES.min(pages.end - first)];
            if !self.page_map.as_ref().is_some_and(|it| it.fill_from(8 * first, entries)) {
                entries.fill(!0);
            }
            for (page, &entry) in (first..).zip(entries.as_chunks().0) {
                if u64::from_ne_bytes(entry) & PRESENT_OR_SWAPPED != 0 {
                    let [low, high] = [page, page + 1].map(|it| StackAddr(it * self.page_size));
                    self.read(
                        StackBounds { low: low.max(memory.low), high: high.min(memory.high) },
                        &mut visit,
                    );
                }
            }
        }
    }
}

/// The number of the call that a thread sleeps in, and its registers there.
fn system_call_of(tasks: &File, id: i32) -> Option<(libc::c_long, Sleeper)> {
    let mut buffer = [0; 256];
    let text =
        tasks.open_within(format_args!("{id}/syscall")).and_then(|it| it.read(&mut buffer)).ok()?;
    // A thread that runs has a word here, and one that sleeps outside any call has no arguments.
    let mut fields = str::from_utf8(text).ok()?.split_ascii_whitespace();
    let (number, mut words) = (fields.next()?.parse().ok()?, [0; 8]);
    for word in &mut words {
        *word = usize::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok()?;
    }
    let [arguments @ .., sp, pc] = words;
    let awaits_mutex = number == libc::SYS_futex && is_wait_for_a_mutex(arguments);
    Some((number, Sleeper { sp: StackAddr(sp), pc: CodeAddr(pc), arguments, awaits_mutex }))
}

fn is_wait(number: libc::c_long, [_, operation, ..]: [usize; 6]) -> bool {
    match number {
        libc::SYS_futex => {
            matches!(futex_operation(operation), libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
        }
        libc::SYS_clock_nanosleep | libc::SYS_nanosleep => true,
        libc::SYS_epoll_pwait | libc::SYS_ppoll | libc::SYS_pselect6 => true,
        _ => super::arch::OLDER_WAITS.contains(&number),
    }
}

fn futex_operation(argument: usize) -> i32 {
    argument as i32 & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME)
}

/// glibc's plain mutexes and Rust's wait on the value 2. musl's, and robust ones, set the top bit of theirs.
pub(super) fn is_wait_for_a_mutex([_, operation, value, timeout, ..]: [usize; 6]) -> bool {
    let operation = futex_operation(operation);
    let is_contended = value as i32 == 2 || (i32::MIN..i32::MIN / 2).contains(&(value as i32));
    timeout == 0
        && (operation == libc::FUTEX_LOCK_PI
            || matches!(operation, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET) && is_contended)
}

/// io_uring's threads are listed with the process's, block every signal, and never leave the kernel.
fn is_kernel_worker(id: i32) -> bool {
    const PF_IO_WORKER: u64 = 0x10;
    let mut buffer = [0; 256];
    let text = File::of_thread(id, "stat").and_then(|it| it.read(&mut buffer)).unwrap_or_default();
    let after_name =
        text.rsplit(|&byte| byte == b')').next().and_then(|it| str::from_utf8(it).ok());
    let flags = after_name.and_then(|it| it.split_ascii_whitespace().nth(6)?.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & PF_IO_WORKER != 0)
}

/// Where a sandbox refuses this call, `try_read` probes and then reads, which is too late if a thread exits between.
fn has_safe_reads() -> bool {
    let none = std::ptr::null::<libc::iovec>();
    // SAFETY: it copies nothing.
    unsafe {
        libc::syscall(
            libc::SYS_process_vm_readv,
            thread_id(),
            none,
            0_usize,
            none,
            0_usize,
            0_usize,
        ) == 0
    }
}
