//! The diversions of one registry, and making them on a stack.

use crate::addr::{CodeAddr, ReturnAddr};
use crate::id::Epoch;
use crate::registry::{FrameEditor, Frozen};
use crate::stack::Slot;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, RwLock};
use crate::unwind::{Cursor, Found, StackView};
use crate::{arch, plant};
use std::collections::BTreeMap;
use std::ops::{DerefMut, Range, RangeInclusive};
use std::sync::PoisonError;
use std::sync::atomic::{self, AtomicBool};

/// The seal of a diversion that has none yet.
pub(super) const OPEN: Epoch = Epoch(u64::MAX);
/// When a stack that may have run counts as last seen.
const NOW: Epoch = Epoch(u64::MAX - 1);

#[derive(Default)]
pub(super) struct Diversions {
    /// The latest seal, or zero. It is written under the lock. Relaxed: whoever must see a diversion has
    /// made it, or has learnt of a walk that was announced after it.
    latest: AtomicU64,
    table: RwLock<Table>,
    /// Relaxed, as `latest` is; and a claim orders what a walk adds for a parked stack.
    version: atomic::AtomicU64,
    /// Relaxed, both: publishing the code that they are about orders them.
    pub(super) is_signed: AtomicBool,
    pub(super) has_unwinders: AtomicBool,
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
pub(super) struct Returns {
    pub(super) code: Range<CodeAddr>,
    pub(super) pairs: Vec<(ReturnAddr, ReturnAddr)>,
}

impl Diversions {
    /// Takes `returns` from under one seal and puts it under another. `None` is outside the table.
    pub(super) fn change(&self, returns: &Returns, from: Option<Epoch>, to: Option<Epoch>) {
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
        self.version.fetch_add(u64::from(to == Some(OPEN)), Relaxed);
        self.latest.store(table.seals.last_key_value().map_or(0, |(seal, _)| seal.0), Relaxed);
    }

    fn freeze_table(&self) -> impl DerefMut<Target = Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes those that a parked stack has missed, up to the seal `last`.
    ///
    /// # Safety
    /// The caller owns `slot`.
    #[inline]
    unsafe fn catch_up(&self, slot: &Slot, last: Epoch) {
        let is_dirty = slot.own_word().is_dirty();
        // A clean stack keeps the verdict of the walk that last saw it, on which its code may have been freed.
        if arch::signing::is_possible() && is_dirty && self.is_signed() {
            slot.note_signing();
        }
        #[allow(unused_mut)]
        let mut seen = if is_dirty { NOW } else { slot.seen() };
        plant!(DivertByAnOldSeal => seen = Epoch::default());
        if Epoch(self.latest.load(Relaxed)).min(last) > seen {
            // SAFETY: the slot is ours.
            unsafe { self.rewrite(slot, Epoch(seen.0 + 1)..=last, slot.may_sign()) };
        }
    }

    /// # Safety
    /// The caller owns `slot`.
    #[inline(never)]
    unsafe fn rewrite(&self, slot: &Slot, seals: RangeInclusive<Epoch>, may_sign: bool) {
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the slot is ours.
        let mut stack = unsafe { StackView::of(slot) };
        stack.may_sign = may_sign;
        let replacement = |old| {
            table.returns.range((old, *seals.start())..=(old, *seals.end())).next().map(|it| *it.1)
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
                    // SAFETY: the cursor has read it there, and `Diversion::new` has been promised the rest.
                    unsafe { stack.write(place, new.0) };
                }
            }
        }
    }

    fn is_any_open(&self) -> bool {
        self.latest.load(Relaxed) == OPEN.0
    }
}

impl FrameEditor for Diversions {
    unsafe fn edit_mounted(&self, slot: &Slot) {
        if self.is_any_open() {
            // SAFETY: the slot is ours.
            unsafe { self.rewrite(slot, OPEN..=OPEN, self.is_signed()) };
        }
    }

    unsafe fn edit_incoming(&self, slot: &Slot) {
        // SAFETY: the slot is ours.
        unsafe { self.catch_up(slot, OPEN) };
    }

    unsafe fn edit_parked(&self, slot: &Slot) -> bool {
        let defers = slot.is_blocked() && self.defers();
        if defers && self.is_any_open() {
            self.version.fetch_add(1, Relaxed);
        }
        // A sealed one cannot wait: once the stack is stamped, nothing would say that it is owed.
        // SAFETY: the slot is ours.
        unsafe { self.catch_up(slot, if defers { NOW } else { OPEN }) };
        defers
    }

    fn defers(&self) -> bool {
        plant!(DivertUnderAnUnwinder => return false);
        self.has_unwinders.load(Relaxed)
    }

    fn is_signed(&self) -> bool {
        self.is_signed.load(Relaxed)
    }

    fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    fn freeze(&self) -> Box<dyn Frozen + '_> {
        Box::new(self.freeze_table())
    }
}

fn uncount<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    if let Some(count @ 2..) = counts.remove(&key) {
        counts.insert(key, count - 1);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::divert::{Diversion, diversions, note_code};
    use crate::registry::current_record;
    use crate::stack::pretend::Pretend;
    use crate::{Anchor, Registry, StackInfo, WalkOptions, Walker};
    use std::ops::ControlFlow;

    const CODE: Range<CodeAddr> = CodeAddr(1000)..CodeAddr(2000);
    const OLD: usize = 1500;

    fn to(new: usize) -> Vec<(ReturnAddr, ReturnAddr)> {
        vec![(ReturnAddr(OLD), ReturnAddr(new))]
    }

    #[test]
    fn diversion_is_open_until_the_last_is_dropped_and_leaves_nothing() {
        let registry = Registry::new();
        let editor = diversions(&registry);
        // SAFETY: no stack has those addresses.
        let mut open =
            Vec::from_iter((0..3).map(|_| unsafe { Diversion::new(&registry, CODE, to(1600)) }));
        assert_eq!((editor.version(), editor.defers()), (3, false));
        while open.pop().is_some() {
            assert_eq!(editor.is_any_open(), !open.is_empty());
        }
        let table = editor.freeze_table();
        assert!(table.returns.is_empty() && table.seals.is_empty() && table.ranges.is_empty());
    }

    #[test]
    fn clean_stack_follows_the_first_diversion_that_was_sealed_after_it_was_seen() {
        let editor = Diversions::default();
        for (seal, new) in [(5, 1605), (6, 1606)] {
            editor.change(&Returns { code: CODE, pairs: to(new) }, None, Some(Epoch(seal)));
        }
        let returns_to = |seen| {
            let stack = Pretend::new(8);
            stack.write(3, &[OLD, 0, 0]);
            stack.push_anchor(0, stack.at(4).0 | Anchor::BY_SLOT, stack.at(3).0);
            stack.slot.first_sight(Epoch(seen));
            // SAFETY: the slot is ours.
            unsafe { editor.edit_incoming(&stack.slot) };
            stack.words[3].get()
        };
        assert_eq!([4, 5, 6].map(returns_to), [1605, 1606, OLD]);
    }

    #[test]
    fn only_a_blocked_stack_is_left_to_divert_itself_and_then_the_version_changes() {
        let (editor, stack) = (Diversions::default(), Pretend::new(8));
        editor.change(&Returns { code: CODE, pairs: to(1600) }, None, Some(OPEN));
        editor.has_unwinders.store(true, Relaxed);
        // SAFETY: the slot is ours.
        let edit = || (unsafe { editor.edit_parked(&stack.slot) }, editor.version());
        assert_eq!(edit(), (false, 1));
        stack.slot.note_blocked();
        stack.slot.publish(stack.slot.own_word().dirtied());
        stack.write(3, &[OLD, 0, 0]);
        stack.push_anchor(0, stack.at(4).0 | Anchor::BY_SLOT, stack.at(3).0);
        assert_eq!((edit(), stack.words[3].get()), ((true, 2), OLD));
    }

    #[test]
    fn running_stack_is_not_divertible_once_any_code_signs_its_return_address() {
        let (registry, options) = (Registry::new(), WalkOptions::new(CODE, Walker::Precise));
        let divertible = || {
            let mut all = Vec::new();
            let visit = |stack: &StackInfo, _: &_| {
                all.push((stack.divertible, stack.diverts_itself));
                ControlFlow::Continue(())
            };
            // Blocked, so that another thread reads it.
            let walk = || {
                std::thread::scope(|scope| {
                    scope.spawn(|| registry.walk_all_stack_frames(&options, visit)).join()
                })
            };
            registry.attach(|carrier| carrier.blocking(walk)).unwrap().unwrap().unwrap();
            all
        };
        note_code(&registry, &[0; 16]);
        assert!(!diversions(&registry).is_signed());
        assert_eq!(divertible(), [(true, false)]);
        diversions(&registry).is_signed.store(true, Relaxed);
        assert_eq!(divertible(), [(false, false)]);
    }

    /// The walk may have passed it before there was a diversion, or may have yet to come to it.
    #[test]
    fn stack_is_diverted_as_it_is_mounted_during_a_walk() {
        for has_been_visited in [false, true] {
            let (registry, memory) = (Registry::new(), Pretend::new(8));
            memory.write(3, &[OLD, 0, 0]);
            memory.push_anchor(0, memory.at(4).0 | Anchor::BY_SLOT, memory.at(3).0);
            // SAFETY: the stack is only said to run, and has the one frame that was written above.
            let run = |carrier: crate::Carrier| unsafe {
                let mut stack = registry.register_stack(memory.slot.bounds.get()).unwrap();
                stack.slot().youngest_anchor.set(memory.slot.youngest_anchor.get());
                carrier.mount(&mut stack).unmount_at(memory.at(0));
                let options = WalkOptions::new(CODE, Walker::Precise);
                let mut walk = crate::walk::DirtyStacks::new(&registry)
                    .begin(&options, None)
                    .unwrap()
                    .unwrap();
                if has_been_visited {
                    let _paused = walk.walk_all_stack_frames(None, &mut |_: &StackInfo, _: &_| {
                        ControlFlow::Break(())
                    });
                }
                assert_eq!(stack.slot().own_word().is_dirty(), !has_been_visited);
                assert!(current_record().unwrap().word.load().is_walk_open());
                let _diversion = Diversion::new(&registry, CODE, to(1600));
                let _mounted = carrier.mount(&mut stack);
                assert_eq!(memory.words[3].get(), 1600);
            };
            registry.attach(run).unwrap();
        }
    }

    #[test]
    fn stack_that_has_run_since_code_began_to_sign_keeps_the_return_addresses_between_its_frames() {
        const PACIASP: u32 = 0xd503_233f;
        let returns_to = |code: u32, is_dirty: bool| {
            let (registry, stack) = (Registry::new(), Pretend::new(8));
            note_code(&registry, &code.to_le_bytes());
            // SAFETY: no stack that runs has those addresses.
            let _diversion = unsafe { Diversion::new(&registry, CODE, to(1600)) };
            stack.write(4, &[stack.at(6).0, OLD, 0, 0]);
            stack.push_anchor(0, stack.at(4).0, CODE.start.0 + 4);
            if is_dirty {
                stack.slot.publish(stack.slot.own_word().dirtied());
            }
            // SAFETY: the slot is ours.
            unsafe { diversions(&registry).edit_incoming(&stack.slot) };
            // SAFETY: as above.
            assert_eq!(unsafe { StackView::of(&stack.slot) }.may_sign, stack.slot.may_sign());
            stack.words[5].get()
        };
        assert_eq!([returns_to(0, true), returns_to(PACIASP, false)], [1600; 2]);
        assert_eq!(
            returns_to(PACIASP, true),
            if arch::signing::is_possible() { OLD } else { 1600 }
        );
    }
}
