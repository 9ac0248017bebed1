//! Where a declared caller arrives if its entry has neither a body nor a fallback.

use super::ledger::Ledger;
use stackwalk::CodeAddr;
use stackwalk::sync::Mutex;
use std::io::Write;
use std::sync::{Arc, Weak};
use std::time::Duration;

const MOST_NAMED: usize = 8;

/// Those of every cache, since a jump says nothing of where it came from.
static LEDGERS: parking_lot::Mutex<Vec<Weak<Mutex<Ledger>>>> = parking_lot::Mutex::new(Vec::new());

/// In a forked child the lock's holder may be gone. Only the entry's name is then lost.
const PATIENCE: Duration = Duration::from_secs(1);

#[inline]
pub(super) fn address() -> CodeAddr {
    CodeAddr((stop as *const ()).expose_provenance())
}

pub(super) fn watch(ledger: &Arc<Mutex<Ledger>>) {
    if let Some(mut ledgers) = LEDGERS.try_lock_for(PATIENCE) {
        ledgers.retain(|ledger| ledger.strong_count() > 0);
        ledgers.push(Arc::downgrade(ledger));
    }
}

/// It reads no argument and never returns, so it can stand for any function.
#[inline(never)]
extern "C" fn stop() -> ! {
    let mut names = std::collections::BTreeSet::new();
    for ledger in
        LEDGERS.try_lock_for(PATIENCE).iter().flat_map(|all| &**all).filter_map(Weak::upgrade)
    {
        let ledger = ledger.lock();
        let empty = ledger.entries().filter(|entry| entry.word() == address());
        names.extend(empty.map(|entry| entry.to_string()));
    }
    let _ = writeln!(
        std::io::stderr(),
        "codecache: compiled code called a function that has no body and no fallback: {}",
        Vec::from_iter(names.into_iter().take(MOST_NAMED)).join(", or ")
    );
    std::process::abort()
}
