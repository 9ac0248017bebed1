//! Threads: their ids and keys, and waits that a signal handler may use.

use super::{Refused, forks, keeping_errno, procfs, timespec};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;
use std::{io, ptr};

pub(super) fn check_pthread(call: &'static str, status: libc::c_int) -> Result<(), Refused> {
    match status {
        0 => Ok(()),
        _ => Err(Refused { call, cause: io::Error::from_raw_os_error(status) }),
    }
}

pub(crate) fn thread_id() -> i32 {
    // SAFETY: `gettid` takes no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

/// What it takes to reach a thread. It may outlive the thread.
#[derive(Debug)]
pub(crate) struct ThreadHandle {
    id: i32,
    forks: u32,
    /// Its `pthread_t`, which a fork does not change.
    pthread: usize,
}

impl ThreadHandle {
    pub(crate) fn of_caller() -> Result<Self, Refused> {
        super::settle_in();
        Ok(Self { id: thread_id(), forks: forks(), pthread: pthread_self() })
    }

    pub(crate) fn with_id(id: i32) -> Self {
        Self { id, forks: forks(), pthread: 0 }
    }

    /// A forked child has only the thread that forked, under a new id. The others get one that no thread has.
    pub(crate) fn id(&self) -> i32 {
        match self.forks == forks() {
            true => self.id,
            false if self.pthread == super::process::forking_thread() => std::process::id() as i32,
            false => i32::MAX,
        }
    }

    /// The main thread is listed, and can be sent signals, until the process ends.
    pub(crate) fn has_exited(&self) -> bool {
        procfs::Status::of(self.id()).is_ok_and(|status| status.has_exited())
    }
}

pub(super) fn pthread_self() -> usize {
    // SAFETY: it has no preconditions, and only reads a register.
    unsafe { libc::pthread_self() as usize }
}

/// A pointer for each thread, which its signal handler can read. A thread-local will not do: in a
/// library loaded by `dlopen`, reading one can allocate, and not only the first time (rule 11).
pub(crate) struct ThreadKey(AtomicU64);

impl ThreadKey {
    const NONE: u64 = u64::MAX;

    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(Self::NONE))
    }

    fn key(&self) -> Option<libc::pthread_key_t> {
        // Pairs with the Release in `set`.
        self.0.load(Acquire).try_into().ok()
    }

    pub(crate) fn set(&self, value: *const ()) -> Result<(), Refused> {
        let Some(key) = self.key() else {
            let mut key = 0;
            // SAFETY: `key` is valid for the call.
            check_pthread("pthread_key_create", unsafe {
                libc::pthread_key_create(&mut key, None)
            })?;
            // Pairs with the Acquire in `key`.
            if self.0.compare_exchange(Self::NONE, key.into(), Release, Relaxed).is_err() {
                // SAFETY: another thread's key has won, so nobody has used this one.
                unsafe { libc::pthread_key_delete(key) };
            }
            return self.set(value);
        };
        // SAFETY: a key that has won is never deleted.
        check_pthread("pthread_setspecific", unsafe {
            libc::pthread_setspecific(key, value.cast())
        })
    }

    /// Null until this thread has set it.
    pub(crate) fn get(&self) -> *const () {
        // SAFETY: a key that has won is never deleted.
        self.key().map_or(ptr::null(), |key| unsafe { libc::pthread_getspecific(key) }.cast())
    }
}

/// Sleeps while `word` holds `value`. It may return early, so callers check again.
pub(crate) fn futex_wait(word: &AtomicU32, value: u32, timeout: Option<Duration>) {
    let timeout = timeout.map(timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word and the timeout are valid for the whole call.
    keeping_errno(|| unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout)
    });
}

pub(crate) fn futex_wake(word: *const AtomicU32) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the address is only a key.
    unsafe { libc::syscall(libc::SYS_futex, word, operation, i32::MAX) };
}

/// Whether the process is ending, and has ended its other threads wherever they were.
pub fn have_other_threads_been_killed() -> bool {
    false
}
