//! Calls that ask nothing. Any thread or fiber may call an entry between exuvia_call_begin and exuvia_call_end, with no
//! scope or safepoint. Inside, it may spin, wait, park its fiber and go on on another thread.

use super::entries::exuvia_entry;
use super::prelude::*;
use stackwalk::StackAddr;
use stackwalk::internal::Call;
use std::ptr;

/// An open call. It may be copied, and is ended once, on any thread, before the cache has gone.
#[repr(C)]
pub struct exuvia_call {
    /// What to call: the current body, or the fallback. If it is zero there is nothing to call, or the call has failed.
    pub address: usize,
    pub opaque: *mut usize,
}

/// What exuvia_call_begin does. The frames of the call are younger than `frame`, which may be null if you cannot tell.
/// After a failure the address is zero, and exuvia_last_error says why.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_call_begin_at(
    entry: Handle<exuvia_entry>,
    frame: *mut c_void,
) -> exuvia_call {
    let mut call = exuvia_call { address: 0, opaque: ptr::null_mut() };
    let _left_for_last_error = hot_guard(|| {
        if let Some((open, code)) = entry.get()?.entry.begin_call(StackAddr(frame.addr()))? {
            call = exuvia_call { address: code.0, opaque: Call::into_word(open) };
        }
        Ok(())
    });
    call
}

/// What exuvia_call_end does, for a language that cannot use an inline function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_call_finish(call: exuvia_call) {
    // It tells ThreadSanitizer that what the call did comes before the free.
    drop(tsan::InLibrary::running());
    // SAFETY: the header asks that it is open, and ended once.
    drop(unsafe { Call::from_word(call.opaque) });
}
