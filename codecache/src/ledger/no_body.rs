//! Where a declared caller arrives if its entry has neither a body nor a fallback.

use super::Ledger;
use stackwalk::CodeAddr;
use stackwalk::internal::fork::push_weak;
use stackwalk::sync::{Mutex, PerProcess, plain};
use std::io::Write;
use std::sync::{Arc, Weak};

const MOST_NAMED: usize = 8;

/// Those of every cache, since a jump says nothing of where it came from.
static LEDGERS: PerProcess<plain::Mutex<Vec<Weak<Mutex<Ledger>>>>> = PerProcess::new();

#[inline]
pub(crate) fn address() -> CodeAddr {
    CodeAddr((stop as *const ()).expose_provenance())
}

/// Once in each process, so that a call which finds no body can name its entry.
pub(crate) fn watch(ledger: &Arc<Mutex<Ledger>>) {
    let mut ledgers = LEDGERS.get().lock();
    push_weak(&mut ledgers, ledger);
}

/// It reads no argument and never returns, so it can stand for any function.
#[inline(never)]
extern "C" fn stop() -> ! {
    let mut names = std::collections::BTreeSet::new();
    for ledger in LEDGERS.get().lock().iter().filter_map(Weak::upgrade) {
        let ledger = ledger.lock();
        let entries = ledger.bodies().flat_map(|body| &body.entry).chain(ledger.called_entries());
        let empty = entries.filter(|entry| entry.word() == address());
        names.extend(empty.map(|entry| entry.to_string()));
    }
    let _ = writeln!(
        std::io::stderr(),
        "codecache: compiled code called a function that has no body and no fallback: {}",
        Vec::from_iter(names.into_iter().take(MOST_NAMED)).join(", or ")
    );
    std::process::abort()
}
