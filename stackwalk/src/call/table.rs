//! The records of a registry's calls.

use crate::addr::{CodeAddr, StackAddr, StackBounds};
use crate::error::Error;
use crate::id::StackId;
use crate::stack::{Stack, StackTable};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Arc, AtomicBool, AtomicUsize, IS_MODEL, Mutex, ThreadToken};
use crate::{plant, sys};
use std::sync::atomic::AtomicU64;

const CLOSED: usize = 0;
/// The call's frames have gone with its thread. Walks pass over it, but it may yet be ended, so its record stays.
const ABANDONED: usize = 1;
/// No address has this bit. A walk sets it, so that it can tell the call from the next that has the same address.
const ASKED: usize = 1 << (usize::BITS - 1);

/// One thread opens it, again and again. C's inline functions use the first four fields themselves.
#[repr(C, align(64))]
pub(super) struct CallRecord {
    word: AtomicUsize,
    /// Somewhere on the call's stack, or zero. Relaxed: it is read only by its thread, or once that has gone.
    sp: std::sync::atomic::AtomicUsize,
    /// The number of its table.
    pub(super) table: u64,
    /// Whether opening it takes a fence, since the system cannot have a walker make that for it.
    pub(super) needs_fence: bool,
    /// Set once no thread will open it again.
    is_orphan: AtomicBool,
    /// The first walk that has asked the call. Relaxed: only the open walk uses it.
    pub(super) first_asked: AtomicU64,
    pub(super) owner: Owner,
}

/// The thread that opens some records.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    pub(super) token: ThreadToken,
    pub(super) stack: StackBounds,
}

/// What a walk has found in a record.
pub(super) enum Asked {
    Closed,
    JustNow(CodeAddr),
    Before(CodeAddr),
}

impl CallRecord {
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        // Pairs with the Release in `close`: the last call, which may have ended on another thread, is over.
        self.word.load(Acquire) == CLOSED
    }

    #[inline]
    pub(super) fn open(&self, code: CodeAddr, sp: StackAddr) {
        self.sp.store(sp.0, Relaxed);
        // Pairs with the Acquires of a walker, which takes this for the end of the call before.
        self.word.store(code.0, Release);
    }

    #[inline]
    pub(super) fn close(&self) {
        // Pairs with the Acquires of a walker: the call has left the code before that is freed.
        if IS_MODEL {
            // Loom does not order a plain store after a walker's exchange, and would let later loads see that for ever.
            self.word.swap(CLOSED, Release);
        } else {
            self.word.store(CLOSED, Release);
        }
    }

    pub(super) fn ask(&self) -> Asked {
        // Both Acquires pair with the Releases in `open` and `close`.
        match self.word.load(Acquire) {
            CLOSED | ABANDONED => Asked::Closed,
            word if word & ASKED != 0 => Asked::Before(CodeAddr(word & !ASKED)),
            // If it has changed, the call has ended, and any other began after the walk did.
            word => (self.word.compare_exchange(word, word | ASKED, Acquire, Acquire))
                .map_or(Asked::Closed, |word| Asked::JustNow(CodeAddr(word))),
        }
    }

    /// Whether the call that was asked has yet to end.
    pub(super) fn is_still_open(&self) -> bool {
        // Pairs with the Releases in `open` and `close`.
        self.word.load(Acquire) & ASKED != 0
    }

    /// Its thread has gone, and its own stack with it. A fiber may still go on elsewhere.
    pub(super) fn lose_thread(&self) {
        plant!(AbandonCallOfAFiber => return self.close());
        let sp = self.sp.load(Relaxed);
        if sp != 0 && self.owner.stack.contains(StackAddr(sp)) {
            let abandon = |word| (word != CLOSED).then_some(ABANDONED);
            // Pairs with the Acquires of a walker, as the store in `close` does.
            let _has_ended = self.word.fetch_update(Release, Relaxed, abandon);
        }
        // Pairs with the Acquire in `forget_ended_threads`, which must see the last call that the thread opened.
        self.is_orphan.store(true, Release);
    }
}

/// Each record has a stack with no frames, under whose name walks report its calls.
pub(crate) struct CallTable {
    /// No other table of the process has had it.
    pub(crate) number: u64,
    stacks: Arc<StackTable>,
    records: Mutex<Vec<(Arc<CallRecord>, Stack)>>,
}

impl CallTable {
    pub(crate) fn new(stacks: &Arc<StackTable>) -> Self {
        /// Relaxed: it guards no data.
        static TABLES: AtomicU64 = AtomicU64::new(0);
        let (number, stacks) = (TABLES.fetch_add(1, Relaxed), stacks.clone());
        Self { number, stacks, records: Mutex::default() }
    }

    pub(super) fn add(&self, owner: Owner) -> Result<Arc<CallRecord>, Error> {
        let stack = Stack::empty(&self.stacks)?;
        let record = Arc::new(CallRecord {
            word: AtomicUsize::new(CLOSED),
            sp: 0.into(),
            table: self.number,
            needs_fence: !sys::can_fence_others(),
            is_orphan: AtomicBool::new(false),
            first_asked: 0.into(),
            owner,
        });
        let mut records = self.records.lock();
        if records.len() == records.capacity() {
            forget_ended_threads(&mut records);
            let len = records.len();
            records.reserve(len);
        }
        records.push((record.clone(), stack));
        Ok(record)
    }

    /// Asks each open call. Any that it passes over has ended, or sees every retirement before the walk.
    pub(super) fn ask_all(
        &self,
        mut each: impl FnMut(&Arc<CallRecord>, StackId, Asked),
    ) -> Result<(), Error> {
        // A record that is added later is ordered after those retirements by the lock.
        let mut records = self.records.lock();
        forget_ended_threads(&mut records);
        if records.iter().any(|(it, _)| it.owner.token != ThreadToken::current()) {
            // Its partner is the fence in `Call::begin`: either we see the record open, or the call sees the retirement.
            sys::fence_others()?;
        }
        records.iter().for_each(|(record, stack)| each(record, stack.id(), record.ask()));
        Ok(())
    }

    /// Keeps other threads from adding a record, across a fork.
    pub(crate) fn freeze(&self) -> impl Sized {
        self.records.lock()
    }

    /// For a forked child.
    pub(crate) fn lose_other_threads(&self) {
        let (records, own) = (self.records.lock(), ThreadToken::current());
        records.iter().filter(|(it, _)| it.owner.token != own).for_each(|(it, _)| it.lose_thread());
    }
}

impl Drop for CallTable {
    fn drop(&mut self) {
        let records = std::mem::take(&mut *self.records.lock());
        let is_open = |it: &CallRecord| !matches!(it.word.load(Acquire), CLOSED | ABANDONED);
        records.into_iter().map(|(it, _)| it).filter(|it| is_open(it)).for_each(std::mem::forget);
    }
}

fn forget_ended_threads(records: &mut Vec<(Arc<CallRecord>, Stack)>) {
    // Pairs with the Release in `lose_thread`.
    records.retain(|(record, _)| !(record.is_orphan.load(Acquire) && record.is_closed()));
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::call::Watch;

    const CODE: CodeAddr = CodeAddr(0x1000);
    const ON_OWN_STACK: StackAddr = StackAddr(150);
    const ON_A_FIBER: StackAddr = StackAddr(500);

    fn table() -> CallTable {
        CallTable::new(&Arc::new(StackTable::new(|_, _| ())))
    }

    fn other_thread() -> ThreadToken {
        std::thread::spawn(ThreadToken::current).join().unwrap()
    }

    fn open(table: &CallTable, token: ThreadToken, sp: StackAddr) -> Arc<CallRecord> {
        let stack = StackBounds { low: StackAddr(100), high: StackAddr(200) };
        let record = table.add(Owner { token, stack }).unwrap();
        record.open(CODE, sp);
        record
    }

    #[test]
    fn call_that_was_asked_is_over_once_it_ends_though_the_next_has_its_address() {
        let table = table();
        let record = open(&table, ThreadToken::current(), ON_OWN_STACK);
        assert_eq!(record.needs_fence, !sys::can_fence_others());
        assert!(matches!(record.ask(), Asked::JustNow(CODE)) && record.is_still_open());
        record.close();
        assert!(!record.is_still_open());
        record.open(CODE, ON_OWN_STACK);
        assert!(!record.is_still_open());
    }

    #[test]
    fn walk_waits_only_for_new_calls_of_other_threads() {
        for (token, is_worth_waiting) in [(ThreadToken::current(), false), (other_thread(), true)] {
            let table = table();
            let _record = open(&table, token, ON_A_FIBER);
            let waits = || Watch::begin(&table, Default::default()).unwrap().is_worth_waiting();
            assert_eq!([waits(), waits()], [is_worth_waiting, false]);
        }
    }

    #[test]
    fn forked_child_keeps_its_own_calls_and_those_of_fibers_and_forgets_ended_ones() {
        let (table, other, mut is_open) = (table(), other_thread(), Vec::new());
        open(&table, ThreadToken::current(), ON_OWN_STACK);
        open(&table, other, ON_OWN_STACK);
        open(&table, other, ON_A_FIBER);
        open(&table, other, ON_A_FIBER).close();
        table.lose_other_threads();
        table.ask_all(|_, _, asked| is_open.push(!matches!(asked, Asked::Closed))).unwrap();
        assert_eq!(is_open, [true, false, true]);
    }

    #[test]
    fn record_outlives_its_table_only_if_its_call_has_yet_to_end() {
        let table = table();
        let records = [(); 2].map(|()| open(&table, ThreadToken::current(), ON_A_FIBER));
        records[1].close();
        let records = records.map(|it| Arc::downgrade(&it));
        drop(table);
        assert_eq!(records.map(|it| it.strong_count()), [1, 0]);
    }

    #[test]
    fn records_of_ended_threads_go_as_the_table_would_grow() {
        let (table, other) = (table(), other_thread());
        let room = || {
            let records = table.records.lock();
            (records.len(), records.len() < records.capacity())
        };
        for _ in 0..20 {
            let ((len, has_room), record) = (room(), open(&table, other, ON_A_FIBER));
            assert_eq!(room().0, if has_room { len + 1 } else { 1 });
            record.close();
            record.lose_thread();
        }
    }
}
