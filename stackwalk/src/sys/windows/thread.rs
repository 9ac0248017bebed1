//! Threads: their ids and keys, and waits on a word.

use super::{Refused, check};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use windows_sys::Win32::Foundation::{CloseHandle, LocalFree};
use windows_sys::Win32::System::Threading::{
    GetCurrentThreadId, GetThreadDescription, INFINITE, OpenThread,
    THREAD_QUERY_LIMITED_INFORMATION, TLS_OUT_OF_INDEXES, TlsAlloc, TlsFree, TlsGetValue,
    TlsSetValue, WaitOnAddress, WakeByAddressAll,
};

pub(crate) fn thread_id() -> i32 {
    // SAFETY: it has no preconditions.
    unsafe { GetCurrentThreadId() }.cast_signed()
}

/// A pointer for each thread, with no destructor.
pub(crate) struct ThreadKey(AtomicU32);

impl ThreadKey {
    pub(crate) const fn new() -> Self {
        Self(AtomicU32::new(TLS_OUT_OF_INDEXES))
    }

    fn index(&self) -> Option<u32> {
        // Pairs with the Release in `set`.
        Some(self.0.load(Acquire)).filter(|&index| index != TLS_OUT_OF_INDEXES)
    }

    pub(crate) fn set(&self, value: *const ()) -> Result<(), Refused> {
        let Some(index) = self.index() else {
            // SAFETY: it has no preconditions.
            let index = unsafe { TlsAlloc() };
            check("TlsAlloc", index != TLS_OUT_OF_INDEXES)?;
            // Pairs with the Acquire in `index`.
            if self.0.compare_exchange(TLS_OUT_OF_INDEXES, index, Release, Relaxed).is_err() {
                // SAFETY: another thread's index has won, so nobody has used this one.
                unsafe { TlsFree(index) };
            }
            return self.set(value);
        };
        // SAFETY: an index that has won is never freed.
        check("TlsSetValue", unsafe { TlsSetValue(index, value.cast()) } != 0)
    }

    pub(crate) fn get(&self) -> *const () {
        // SAFETY: an index that has won is never freed.
        self.index().map_or(ptr::null(), |index| unsafe { TlsGetValue(index) }.cast())
    }

    /// Another thread's value.
    ///
    /// # Safety
    /// `block` is the information block of a thread that is suspended.
    pub(super) unsafe fn get_of(&self, block: usize) -> usize {
        // Where `winternl.h` has `TlsSlots` and `TlsExpansionSlots`.
        const SLOTS: usize = 0x1480;
        const FURTHER_SLOTS: usize = 0x1780;
        // SAFETY: each address is in the block, or in the table that it points to.
        let read = |addr| unsafe { crate::arch::read_word(addr) };
        match self.index().map(|index| index as usize) {
            Some(index @ ..64) => read(block + SLOTS + 8 * index),
            Some(index) if read(block + FURTHER_SLOTS) != 0 => {
                read(read(block + FURTHER_SLOTS) + 8 * (index - 64))
            }
            _ => 0,
        }
    }
}

/// Neither this nor `futex_wake` may be called while a thread is frozen: it may hold their table's lock.
pub(crate) fn futex_wait(word: &AtomicU32, value: u32, timeout: Option<Duration>) {
    let in_millis =
        |time: Duration| time.as_micros().div_ceil(1000).min(u128::from(INFINITE - 1)) as u32;
    let (expected, timeout) = ((&raw const value).cast(), timeout.map_or(INFINITE, in_millis));
    // SAFETY: both words are valid for the whole call.
    unsafe { WaitOnAddress(word.as_ptr().cast(), expected, size_of::<u32>(), timeout) };
}

pub(crate) fn futex_wake(word: &AtomicU32) {
    // SAFETY: the address is only a key.
    unsafe { WakeByAddressAll(word.as_ptr().cast()) };
}

/// Whether the process is ending, and has ended its other threads wherever they were.
pub fn have_other_threads_been_killed() -> bool {
    #[link(name = "ntdll", kind = "raw-dylib")]
    unsafe extern "system" {
        safe fn RtlDllShutdownInProgress() -> u8;
    }
    RtlDllShutdownInProgress() != 0
}

/// The description that debuggers show.
pub(crate) fn thread_name(id: i32) -> String {
    let mut text = ptr::null_mut();
    // SAFETY: the handle is closed once, and the text is the system's, ends with a zero, and is freed once.
    let name = unsafe {
        let thread = OpenThread(THREAD_QUERY_LIMITED_INFORMATION, 0, id.cast_unsigned());
        let is_read = !thread.is_null() && GetThreadDescription(thread, &mut text) >= 0;
        CloseHandle(thread);
        is_read.then(|| {
            let len = (0..).take_while(|&index| *text.add(index) != 0).count();
            let name = String::from_utf16_lossy(std::slice::from_raw_parts(text, len));
            LocalFree(text.cast());
            name
        })
    };
    name.filter(|name| !name.is_empty()).unwrap_or("unnamed".into())
}
