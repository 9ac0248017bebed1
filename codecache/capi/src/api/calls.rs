//! Calls that ask nothing. Any thread or fiber may call an entry between exuvia_call_begin and exuvia_call_end, with no
//! scope or safepoint. Inside, it may spin, wait, park its fiber and go on on another thread. No cycle reads its stack.
//! So the call keeps its body, and whatever is retired meanwhile that a cell, a site or a pin could have led it to. A call
//! that lasts, and goes on through cells, keeps less between exuvia_enter and exuvia_leave, with exuvia_entry_load.

use super::entries::exuvia_entry;
use super::prelude::*;
use stackwalk::StackAddr;
use stackwalk::internal::{Call, ThisThread};
use std::ptr;

/// An open call. It may be copied, and is ended once, on any thread, before the cache has gone.
#[repr(C)]
pub struct exuvia_call {
    /// What to call: the current body, or the fallback. It is zero if there is neither, and after a failure.
    pub address: usize,
    /// Tells those two apart. An entry with nothing to call gives EXUVIA_OK.
    pub status: exuvia_status,
    pub opaque: *mut usize,
}

/// What exuvia_call_begin does. `frame` is an address on the stack that makes the call, so that a thread which exits
/// inside it leaves no code behind. It may be null.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_call_begin_at(
    entry: Handle<exuvia_entry>,
    frame: *mut c_void,
) -> exuvia_call {
    let (mut address, mut opaque) = (0, ptr::null_mut());
    let status = hot_guard(|| {
        let (entry, frame) = (&entry.get()?.entry, StackAddr(frame.addr()));
        if let Some((open, code)) = entry.begin_call(ThisThread::get(), frame)? {
            (address, opaque) = (code.0, Call::into_word(open));
        }
        Ok(())
    });
    exuvia_call { address, status, opaque }
}

/// What exuvia_call_end does, for a language that cannot use an inline function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_call_finish(call: exuvia_call) {
    // It tells ThreadSanitizer that what the call did comes before the free.
    drop(tsan::InLibrary::running());
    // SAFETY: the header asks that it is open, and ended once.
    drop(unsafe { Call::from_word(call.opaque) });
}
