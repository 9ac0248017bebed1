//! Where a declared caller arrives if its entry has neither a body nor a fallback.

use crate::code::EntryState;
use parking_lot::Mutex;
use stackwalk::CodeAddr;
use std::io::Write;
use std::sync::{Arc, Weak};

const MOST_NAMED: usize = 8;

/// The entries that may lead here, in every cache: a jump says nothing of where it came from.
static ENTRIES: Mutex<Vec<Weak<EntryState>>> = Mutex::new(Vec::new());

#[inline]
pub(crate) fn address() -> CodeAddr {
    CodeAddr((stop as *const ()).expose_provenance())
}

pub(crate) fn expect_calls_of(entry: &Arc<EntryState>) {
    let mut entries = ENTRIES.lock();
    if entries.len() == entries.capacity() {
        entries.retain(|entry| entry.strong_count() > 0);
        let room = entries.len();
        entries.reserve(room);
    }
    entries.push(Arc::downgrade(entry));
}

/// It reads no argument and never returns, so it can stand for any function.
#[inline(never)]
extern "C" fn stop() -> ! {
    let entries = Vec::from_iter(ENTRIES.lock().iter().filter_map(Weak::upgrade));
    let empty = entries.iter().filter(|entry| entry.word() == address());
    let names = Vec::from_iter(empty.take(MOST_NAMED).map(|entry| entry.to_string()));
    let _ = writeln!(
        std::io::stderr(),
        "codecache: compiled code called a function that has no body and no fallback: {}",
        names.join(", or ")
    );
    std::process::abort()
}
