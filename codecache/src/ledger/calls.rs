//! The calls that bodies make: directly to a body, which the call keeps, or to wherever an entry leads.

use super::{EntryState, Ledger};
use crate::body::BodySlot;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// A body, and an offset in it.
pub(crate) type Place = (BodySlot, u32);

/// The offset of a call that can be patched. All the others from one body to one callee count as one.
type Site = Option<u32>;

#[derive(Clone)]
pub(crate) enum Callee {
    Body(BodySlot),
    Entry(Arc<EntryState>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Body(BodySlot),
    Entry(usize),
}

impl Callee {
    fn key(&self) -> Key {
        match self {
            Self::Body(slot) => Key::Body(*slot),
            Self::Entry(entry) => Key::Entry(entry.key()),
        }
    }
}

#[derive(Default)]
pub(super) struct Calls {
    by_caller: BTreeMap<(BodySlot, Site, Key), Callee>,
    by_callee: BTreeSet<(Key, Site, BodySlot)>,
    /// The sites whose entry's cell has changed, in the order of those changes.
    stale_sites: Vec<Place>,
}

const EVERY_SITE: RangeInclusive<Site> = None..=Some(u32::MAX);

fn made_by(caller: BodySlot, sites: RangeInclusive<Site>) -> RangeInclusive<(BodySlot, Site, Key)> {
    (caller, *sites.start(), Key::Body(BodySlot(0)))
        ..=(caller, *sites.end(), Key::Entry(usize::MAX))
}

fn made_to(callee: Key, first: Site) -> RangeInclusive<(Key, Site, BodySlot)> {
    (callee, first, BodySlot(0))..=(callee, Some(u32::MAX), BodySlot(u32::MAX))
}

impl Calls {
    /// The cell of `entry` may have changed.
    #[inline]
    pub(super) fn follow(&mut self, entry: &EntryState) {
        stackwalk::plant!(SkipRelinking => return);
        if !self.by_callee.is_empty() {
            let calls = self.by_callee.range(made_to(Key::Entry(entry.key()), Some(0)));
            self.stale_sites.extend(calls.filter_map(|&(_, site, caller)| Some((caller, site?))));
        }
    }

    pub(super) fn through(&self, entry: &EntryState) -> impl Iterator<Item = (BodySlot, Site)> {
        let calls = self.by_callee.range(made_to(Key::Entry(entry.key()), None));
        calls.map(|&(_, site, caller)| (caller, site))
    }
}

impl Ledger {
    /// One for each direct call that leads to the body.
    pub(crate) fn callers(&self, slot: BodySlot) -> impl Iterator<Item = BodySlot> {
        self.calls.by_callee.range(made_to(Key::Body(slot), None)).map(|&(.., caller)| caller)
    }

    /// One for each direct call that the body makes.
    pub(crate) fn callees(&self, slot: BodySlot) -> impl Iterator<Item = BodySlot> {
        self.calls.by_caller.range(made_by(slot, EVERY_SITE)).filter_map(
            |(_, callee)| match *callee {
                Callee::Body(slot) => Some(slot),
                Callee::Entry(_) => None,
            },
        )
    }

    pub(super) fn called_entries(&self) -> impl Iterator<Item = &Arc<EntryState>> {
        self.calls.by_caller.values().filter_map(|callee| match callee {
            Callee::Entry(entry) => Some(entry),
            Callee::Body(_) => None,
        })
    }

    pub(crate) fn has_stale_sites(&self) -> bool {
        !self.calls.stale_sites.is_empty()
    }

    /// The caller relinks them before a walk of a later cycle is announced (rule 21).
    pub(crate) fn take_stale_sites(&mut self) -> Vec<Place> {
        std::mem::take(&mut self.calls.stale_sites)
    }

    /// A site also keeps what it led to before, until it has [settled](Self::settle_site).
    pub(crate) fn add_call(&mut self, caller: BodySlot, site: Site, callee: &Callee) {
        if self.calls.by_callee.insert((callee.key(), site, caller)) {
            self.calls.by_caller.insert((caller, site, callee.key()), callee.clone());
            match callee {
                Callee::Body(slot) => {
                    self.extras_mut(*slot).calls += 1;
                    self.sweep.save(*slot);
                }
                Callee::Entry(entry) => {
                    self.expose_cell(entry);
                    self.expect_machine_calls(entry);
                }
            }
        }
    }

    /// On every core, the site now leads to `callee`, or else out of the cache.
    pub(crate) fn settle_site(&mut self, (caller, offset): Place, callee: Option<&Callee>) {
        // An entry that has been dropped goes on leading to its last body.
        let last = match callee {
            Some(Callee::Entry(entry)) => entry.current().filter(|&last| {
                self.calls.by_callee.contains(&(Key::Body(last), Some(offset), caller))
                    && !self.body(last).life.is_current()
            }),
            _ => None,
        };
        let kept = [callee.map(Callee::key), last.map(Key::Body)];
        self.cut(made_by(caller, Some(offset)..=Some(offset)), kept, |ledger, old| {
            stackwalk::plant!(ForgetOldTarget => return ledger.suspect(old));
            // A carrier that this cycle has walked already may be on its way through the old call (rule 5).
            ledger.mark_exposed(old);
        });
    }

    /// Drops the calls of a body that nothing will run, and gives `let_go` each body that loses one.
    #[inline]
    pub(super) fn cut_calls(&mut self, caller: BodySlot, let_go: impl Fn(&mut Self, BodySlot)) {
        if !self.calls.by_caller.is_empty() {
            self.cut(made_by(caller, EVERY_SITE), [None; 2], let_go);
        }
    }

    fn cut(
        &mut self,
        calls: RangeInclusive<(BodySlot, Site, Key)>,
        kept: [Option<Key>; 2],
        let_go: impl Fn(&mut Self, BodySlot),
    ) {
        let gone =
            self.calls.by_caller.extract_if(calls, |&(.., key), _| !kept.contains(&Some(key)));
        for ((caller, site, key), _) in Vec::from_iter(gone) {
            self.calls.by_callee.remove(&(key, site, caller));
            if let Key::Body(callee) = key {
                self.extras_mut(callee).calls -= 1;
                let_go(self, callee);
            }
        }
    }
}
