//! Diversions: return addresses that are replaced wherever they lie on a stack (rule 20).
//!
//! Whoever walks a stack first makes the replacements on it. A clean stack is not walked, so it has
//! them made when it is next mounted. By then the old address may be that of other code, and be diverted
//! again. So each diversion has a *seal*, the last walk to have opened before its addresses could be reused,
//! and a clean stack takes the first one that was sealed after the walk that last saw it.
//!
//! ```text
//!   walk         3       4       5       6       7
//!   an address   |-- body A -----|-- body B -----|-- body C --
//!   diverted              A, sealed at 5   B, sealed at 7
//!   a stack      last seen at 3 or 4: A's; at 5 or 6: B's; at 7, or dirty: only one that is open
//! ```

use crate::addr::{CodeAddr, ReturnAddr};
use crate::id::Epoch;
use crate::stack::Slot;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, RwLock};
use crate::unwind::{Cursor, Found, StackView};
use crate::{arch, plant};
use std::collections::BTreeMap;
use std::ops::{DerefMut, Range};
use std::sync::PoisonError;
use std::sync::atomic::AtomicBool;

/// The seal of a diversion that has none yet.
pub(crate) const OPEN: Epoch = Epoch(u64::MAX);
/// When a stack that may have run counts as last seen.
const NOW: Epoch = Epoch(u64::MAX - 1);

/// All those of one registry.
#[derive(Default)]
pub(crate) struct Diversions {
    /// The latest seal, or zero. It is written under the lock. Relaxed: whoever must see a diversion has
    /// made it, or has learnt of a walk that was announced after it.
    latest: AtomicU64,
    table: RwLock<Table>,
    /// Whether any JIT code signs its return address. Relaxed: publishing that code orders it.
    pub(crate) is_signed: AtomicBool,
}

#[derive(Default)]
struct Table {
    /// By the old address and the seal.
    returns: BTreeMap<(ReturnAddr, Epoch), ReturnAddr>,
    /// How many diversions have each seal, and each code range.
    seals: BTreeMap<Epoch, usize>,
    ranges: BTreeMap<(CodeAddr, CodeAddr), usize>,
}

/// One set of replacements.
pub(crate) struct Returns {
    pub(crate) code: Range<CodeAddr>,
    pub(crate) pairs: Vec<(ReturnAddr, ReturnAddr)>,
}

impl Diversions {
    /// Takes `returns` from under one seal and puts it under another. `None` is outside the table.
    pub(crate) fn change(&self, returns: &Returns, from: Option<Epoch>, to: Option<Epoch>) {
        let (mut table, range) = (self.freeze_table(), (returns.code.start, returns.code.end));
        if let Some(seal) = from {
            returns.pairs.iter().for_each(|&(old, _)| _ = table.returns.remove(&(old, seal)));
            uncount(&mut table.seals, seal);
            uncount(&mut table.ranges, range);
        }
        if let Some(seal) = to {
            table.returns.extend(returns.pairs.iter().map(|&(old, new)| ((old, seal), new)));
            *table.seals.entry(seal).or_default() += 1;
            *table.ranges.entry(range).or_default() += 1;
        }
        self.latest.store(table.seals.last_key_value().map_or(0, |(seal, _)| seal.0), Relaxed);
    }

    fn freeze_table(&self) -> impl DerefMut<Target = Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps other threads from changing or applying any.
    pub(crate) fn freeze(&self) -> impl Sized {
        self.freeze_table()
    }

    /// Brings up to date a stack that is on a carrier.
    ///
    /// # Safety
    /// The caller owns `slot`, whose anchors describe the stack as it is.
    #[inline]
    pub(crate) unsafe fn apply_to_mounted(&self, slot: &Slot) {
        if self.latest.load(Relaxed) > NOW.0 {
            // SAFETY: the slot is ours.
            unsafe { self.rewrite(slot, NOW, self.is_signed.load(Relaxed)) };
        }
    }

    /// Brings up to date a parked stack. It comes before the stack is stamped as seen, or made dirty.
    ///
    /// # Safety
    /// As for `apply_to_mounted`.
    #[inline]
    pub(crate) unsafe fn apply_to_parked(&self, slot: &Slot) {
        // A clean stack keeps the verdict of the walk that last saw it, on which its code may have been freed.
        if arch::signing::is_possible()
            && slot.own_word().is_dirty()
            && self.is_signed.load(Relaxed)
        {
            slot.note_signing();
        }
        let latest = Epoch(self.latest.load(Relaxed));
        if latest == Epoch::default() {
            return;
        }
        #[allow(unused_mut)]
        let mut seen = if slot.own_word().is_dirty() { NOW } else { slot.seen() };
        plant!(DivertByAnOldSeal => seen = Epoch::default());
        if latest > seen {
            // SAFETY: the slot is ours.
            unsafe { self.rewrite(slot, seen, slot.may_sign()) };
        }
    }

    /// # Safety
    /// As for `apply_to_mounted`.
    #[inline(never)]
    unsafe fn rewrite(&self, slot: &Slot, seen: Epoch, may_sign: bool) {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the slot is ours.
        let mut stack = unsafe { StackView::of(slot) };
        stack.may_sign = may_sign;
        let replacement = |old| {
            table.returns.range((old, Epoch(seen.0 + 1))..=(old, OPEN)).next().map(|it| *it.1)
        };
        // Recursion repeats one address.
        let mut last = (ReturnAddr(0), None);
        for &(start, end) in table.ranges.keys() {
            // What to make of a bad link is up to the walk that follows.
            for found in Cursor::new(stack, &(start..end), slot.anchor()).map_while(Result::ok) {
                let Found::Jit(frame) = found else { continue };
                if last.0 != frame.pc {
                    last = (frame.pc, replacement(frame.pc));
                }
                if let (Some(place), Some(new)) = (frame.return_slot(), last.1) {
                    // SAFETY: the cursor has read it there, and `Registry::divert` has been promised the rest.
                    unsafe { stack.write(place, new.0) };
                }
            }
        }
    }
}

fn uncount<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    if let Some(count @ 2..) = counts.remove(&key) {
        counts.insert(key, count - 1);
    }
}
