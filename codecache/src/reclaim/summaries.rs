//! What each parked stack held when it was last walked.
//!
//! A million stacks hold only a few distinct sets of bodies, so each set is stored once and a stack
//! costs eight bytes. Only the reclaimer touches any of this.

use crate::ledger::{Ledger, Use};
use foldhash::fast::FixedState;
use hashbrown::HashTable;
use stackwalk::StackId;
use stackwalk::sync::{Mutex, scaled};
use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::ops::Range;

const STACKS_PER_PAGE: usize = scaled(512, 4);
const CHANGES_AT_ONCE: usize = 128;

/// One more than an index into `Summaries::sets`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct SetId(NonZeroU32);

impl SetId {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Each of its bodies counts it in its record.
struct Set {
    bodies: Box<[Use]>,
    stacks: u32,
}

/// Kept beside each set's id, so that a search or a resize need not follow pointers.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Digest(u32);

impl Digest {
    fn of(bodies: &[Use]) -> Self {
        Self(FixedState::default().hash_one(bodies) as u32)
    }

    /// The table uses both ends.
    fn hash(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

#[derive(Clone, Copy)]
struct Summary {
    set: SetId,
    /// Which of the stacks that have had the slot it describes (rule 12).
    generation: u32,
}

/// The summaries of a run of stack slots. It is dropped when it empties.
struct Page {
    summaries: [Option<Summary>; STACKS_PER_PAGE],
    len: usize,
}

/// Changes that one thread gathers, so that it takes the lock on the summaries seldom.
#[derive(Default)]
pub(crate) struct Changes {
    /// What each stack holds, as a run of `bodies`; or `None` if it only supersedes an earlier one.
    stacks: Vec<(StackId, Option<Range<usize>>)>,
    bodies: Vec<Use>,
    last_run: Range<usize>,
}

impl Changes {
    pub(crate) fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.stacks.len() >= CHANGES_AT_ONCE
    }

    /// `bodies` are sorted and distinct. With none, the stack has no summary.
    #[inline]
    pub(crate) fn set(&mut self, stack: StackId, bodies: &[Use]) {
        if self.bodies[self.last_run.clone()] != *bodies {
            self.last_run = self.bodies.len()..self.bodies.len() + bodies.len();
            self.bodies.extend_from_slice(bodies);
        }
        self.stacks.push((stack, Some(self.last_run.clone())));
    }

    pub(crate) fn remove_superseded(&mut self, current: StackId) {
        self.stacks.push((current, None));
    }
}

#[derive(Default)]
pub(crate) struct Summaries {
    pages: Vec<Option<Box<Page>>>,
    len: usize,
    sets: Vec<Set>,
    vacant: Vec<SetId>,
    ids: HashTable<(Digest, SetId)>,
    /// Neighbouring stacks tend to be alike, and this spares them the hash.
    last_used: Option<SetId>,
}

impl Summaries {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Leaves `changes` empty.
    pub(crate) fn apply(&mut self, changes: &mut Changes, ledger: &Mutex<Ledger>) {
        for (stack, run) in changes.stacks.drain(..) {
            match run {
                Some(run) => self.set(stack, &changes.bodies[run], ledger),
                None => self.remove_superseded(stack, ledger),
            }
        }
        changes.bodies.clear();
        changes.last_run = 0..0;
    }

    /// Replaces the summary in the slot of `stack` with `bodies`, which are sorted and distinct.
    fn set(&mut self, stack: StackId, bodies: &[Use], ledger: &Mutex<Ledger>) {
        if bodies.is_empty() {
            return self.remove_if(stack, |_| true, ledger);
        }
        let summary = Summary { set: self.acquire(bodies, ledger), generation: stack.generation() };
        let page = stack.slot() / STACKS_PER_PAGE;
        if self.pages.len() <= page {
            self.pages.resize_with(page + 1, || None);
        }
        let page =
            self.pages[page].get_or_insert_with(|| Box::new(Page { summaries: [None; _], len: 0 }));
        match page.summaries[stack.slot() % STACKS_PER_PAGE].replace(summary) {
            Some(old) => self.release(old.set, ledger),
            None => {
                page.len += 1;
                self.len += 1;
            }
        }
    }

    /// Drops the summary in the slot of `current` if it describes an earlier stack.
    fn remove_superseded(&mut self, current: StackId, ledger: &Mutex<Ledger>) {
        self.remove_if(current, |old| old.generation != current.generation(), ledger);
    }

    fn remove_if(
        &mut self,
        stack: StackId,
        stale: impl FnOnce(&mut Summary) -> bool,
        ledger: &Mutex<Ledger>,
    ) {
        let Some(place) = self.pages.get_mut(stack.slot() / STACKS_PER_PAGE) else { return };
        let Some(page) = place else { return };
        let Some(old) = page.summaries[stack.slot() % STACKS_PER_PAGE].take_if(stale) else {
            return;
        };
        page.len -= 1;
        if page.len == 0 {
            *place = None;
        }
        self.len -= 1;
        self.release(old.set, ledger);
        if self.len == 0 {
            *self = Self::default();
        }
    }

    fn acquire(&mut self, bodies: &[Use], ledger: &Mutex<Ledger>) -> SetId {
        let id = (self.last_used.filter(|id| *self.sets[id.index()].bodies == *bodies))
            .unwrap_or_else(|| self.find_or_create(bodies, ledger));
        self.sets[id.index()].stacks += 1;
        self.last_used = Some(id);
        id
    }

    fn find_or_create(&mut self, bodies: &[Use], ledger: &Mutex<Ledger>) -> SetId {
        let digest = Digest::of(bodies);
        let is_it = |&(other, id): &(Digest, SetId)| {
            other == digest && *self.sets[id.index()].bodies == *bodies
        };
        if let Some(&(_, id)) = self.ids.find(digest.hash(), is_it) {
            return id;
        }
        ledger.lock().add_summary(bodies);
        let id = self.vacant.pop().unwrap_or_else(|| {
            let id = SetId(NonZeroU32::MIN.saturating_add(self.sets.len() as u32));
            self.sets.push(Set { bodies: Box::default(), stacks: 0 });
            id
        });
        self.sets[id.index()].bodies = bodies.into();
        self.ids.insert_unique(digest.hash(), (digest, id), |(digest, _)| digest.hash());
        id
    }

    fn release(&mut self, id: SetId, ledger: &Mutex<Ledger>) {
        let set = &mut self.sets[id.index()];
        set.stacks -= 1;
        if set.stacks > 0 {
            return;
        }
        // Left empty, it can never match `last_used` again.
        let bodies = std::mem::take(&mut set.bodies);
        let listed = self.ids.find_entry(Digest::of(&bodies).hash(), |&(_, other)| other == id);
        listed.ok().expect("a set in use is listed").remove();
        self.vacant.push(id);
        ledger.lock().drop_summary(&bodies);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::body::CacheId;
    use crate::ledger::UseKind;
    use crate::space::{Extent, GRANULE};
    use stackwalk::CodeAddr;
    use std::collections::{BTreeMap, BTreeSet};

    #[test]
    fn summaries_agree_with_a_plain_map_and_keep_no_unused_page_or_set() {
        let ledger = Mutex::new(Ledger::new(CacheId::fresh(), CodeAddr(0)));
        let reserve = || ledger.lock().add(Extent { offset: 0, size: GRANULE }).slot;
        let bodies = [UseKind::Runs, UseKind::Lands, UseKind::Runs]
            .map(|kind| Use { body: reserve(), kind });
        let (mut summaries, mut model) = (Summaries::default(), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let slot = random.usize(..3) * STACKS_PER_PAGE + random.usize(..2);
            let stack = StackId::from_bits(random.u64(..2) << 32 | slot as u64);
            if random.bool() {
                let held = Vec::from_iter(bodies.into_iter().filter(|_| random.bool()));
                summaries.set(stack, &held, &ledger);
                model.insert(slot, (stack, held));
                model.retain(|_, (_, held)| !held.is_empty());
            } else {
                summaries.remove_superseded(stack, &ledger);
                model.retain(|&other, (old, _)| other != slot || *old == stack);
            }

            assert_eq!(summaries.len(), model.len());
            for (slot, (_, held)) in &model {
                let page = summaries.pages[slot / STACKS_PER_PAGE].as_ref().unwrap();
                let set = page.summaries[slot % STACKS_PER_PAGE].unwrap().set;
                assert_eq!(*summaries.sets[set.index()].bodies, **held);
            }
            let pages = BTreeSet::from_iter(model.keys().map(|slot| slot / STACKS_PER_PAGE));
            let sets = BTreeSet::from_iter(model.values().map(|(_, held)| held));
            assert_eq!(summaries.pages.iter().flatten().count(), pages.len());
            assert_eq!(summaries.sets.len() - summaries.vacant.len(), sets.len());
        }
    }

    #[test]
    fn sets_whose_digests_collide_are_kept_apart() {
        let ledger = Mutex::new(Ledger::new(CacheId::fresh(), CodeAddr(0)));
        let reserve =
            |_| Use { body: ledger.lock().add(Extent::outside(0)).slot, kind: UseKind::Runs };
        let bodies = Vec::from_iter((0..2000).map(reserve));
        let mut pairs = (0..bodies.len()).flat_map(|high| (0..high).map(move |low| [low, high]));
        let mut seen = std::collections::HashMap::new();
        let collide = |pair: [usize; 2]| {
            let pair = pair.map(|index| bodies[index]);
            Some([seen.insert(Digest::of(&pair).0, pair)?, pair])
        };
        let (twins, mut summaries) = (pairs.find_map(collide).unwrap(), Summaries::default());
        let [first, second] = twins.map(|it| summaries.find_or_create(&it, &ledger));
        assert!(first != second);
    }

    #[test]
    fn digest_reaches_both_ends_of_its_hash() {
        assert_eq!(Digest(0x1234_5678).hash(), 0x1234_5678_1234_5678);
    }

    #[test]
    fn changes_are_full_only_with_a_whole_batch() {
        let mut changes = Changes::default();
        for count in 0..=CHANGES_AT_ONCE {
            assert_eq!(
                (changes.is_empty(), changes.is_full()),
                (count == 0, count == CHANGES_AT_ONCE)
            );
            changes.set(StackId::from_bits(count as u64), &[]);
        }
    }
}
