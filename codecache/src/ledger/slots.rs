//! The ledger's records, by slot. A new body takes the lowest vacant slot, so that whole groups of them empty, and their
//! memory can go back to the system.

use super::BodyRecord;
use crate::body::BodySlot;
use crate::space::{GROUP, Growing, Row};
use crate::sys;
use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::ops::Range;

/// So many groups stay resident while empty, or an eighth of those in use if that is more.
const KEPT_EMPTY: usize = 4;

struct Place(UnsafeCell<MaybeUninit<BodyRecord>>);

// SAFETY: it holds anything.
unsafe impl Row for Place {}

#[derive(Default)]
pub(super) struct Slots {
    places: Growing<Place>,
    groups: Vec<Group>,
    /// The groups that have a vacant slot, but for those that are being discarded.
    with_room: BTreeSet<u32>,
    /// Those among them that have no record, and could go back to the system.
    empty: BTreeSet<u32>,
    resident_groups: usize,
    /// One more than the highest slot that has been used.
    reached: usize,
}

#[derive(Default)]
struct Group {
    /// A bit for each place that holds a record.
    occupied: [u64; GROUP / 64],
    len: usize,
    is_resident: bool,
}

/// A group in which no body gets a slot until it is [restored](Slots::restore).
pub(crate) struct EmptyGroup {
    pub(crate) number: usize,
    places: Option<Range<*const Place>>,
}

impl EmptyGroup {
    /// It makes a system call, and so needs no lock.
    ///
    /// # Safety
    /// Its ledger is alive.
    pub(crate) unsafe fn discard(&self) {
        // SAFETY: they are mapped, and none of them is read before it is written again.
        self.places.iter().for_each(|places| unsafe { sys::discard(places.clone()) });
    }
}

impl Slots {
    #[inline]
    fn record(&self, slot: BodySlot) -> Option<*mut BodyRecord> {
        let index = slot.0 as usize;
        let word = self.groups.get(index / GROUP)?.occupied[index % GROUP / 64];
        self.places.get(index).filter(|_| word >> (index % 64) & 1 == 1).map(|it| it.0.get().cast())
    }

    #[inline]
    pub(super) fn get(&self, slot: BodySlot) -> Option<&BodyRecord> {
        // SAFETY: an occupied place holds a record, which is borrowed with `self`.
        self.record(slot).map(|record| unsafe { &*record })
    }

    #[inline]
    pub(super) fn get_mut(&mut self, slot: BodySlot) -> Option<&mut BodyRecord> {
        // SAFETY: as in `get`.
        self.record(slot).map(|record| unsafe { &mut *record })
    }

    fn occupied(&self) -> impl Iterator<Item = *mut BodyRecord> {
        let groups = self.groups.iter().enumerate().filter(|(_, group)| group.len > 0);
        let slots = groups.flat_map(|(number, _)| number * GROUP..(number + 1) * GROUP);
        slots.take_while(|&it| it < self.reached).filter_map(|it| self.record(BodySlot(it as u32)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &BodyRecord> {
        // SAFETY: as in `get`.
        self.occupied().map(|record| unsafe { &*record })
    }

    pub(super) fn insert(&mut self, make: impl FnOnce(BodySlot) -> BodyRecord) -> &BodyRecord {
        let number = self.with_room.first().copied().unwrap_or_else(|| {
            self.with_room.insert(self.groups.len() as u32);
            self.groups.push(Group::default());
            self.groups.len() as u32 - 1
        });
        let group = &mut self.groups[number as usize];
        let word = group.occupied.iter().position(|&it| it != u64::MAX).expect("it has room");
        let bit = group.occupied[word].trailing_ones() as usize;
        let index = number as usize * GROUP + word * 64 + bit;
        // SAFETY: the place is vacant, and is borrowed with `self`.
        let place = unsafe { &mut *self.places.get_or_make(index).0.get() };
        let record = place.write(make(BodySlot(index as u32)));
        group.occupied[word] |= 1 << bit;
        group.len += 1;
        if group.len == 1 {
            self.empty.remove(&number);
            self.resident_groups += usize::from(!std::mem::replace(&mut group.is_resident, true));
        } else if group.len == GROUP {
            self.with_room.remove(&number);
        }
        self.reached = self.reached.max(index + 1);
        record
    }

    pub(super) fn remove(&mut self, slot: BodySlot) -> BodyRecord {
        let (record, index) = (self.record(slot).expect("it is occupied"), slot.0 as usize);
        let (number, group) = (slot.0 / GROUP as u32, &mut self.groups[index / GROUP]);
        group.occupied[index % GROUP / 64] &= !(1 << (index % 64));
        group.len -= 1;
        if group.len == GROUP - 1 {
            self.with_room.insert(number);
        } else if group.len == 0 && number > 0 {
            self.empty.insert(number);
        }
        // SAFETY: the place held a record, and now counts as vacant.
        unsafe { record.read() }
    }

    /// How many slots take memory.
    pub(super) fn resident(&self) -> usize {
        self.reached.min(self.resident_groups * GROUP)
    }

    /// The highest of the empty groups, if too many are resident.
    pub(super) fn withdraw_empty(&mut self) -> Vec<EmptyGroup> {
        let kept = KEPT_EMPTY.max((self.resident_groups - self.empty.len()) / 8);
        let excess = kept..self.empty.len();
        let withdraw = |_| {
            let number = self.empty.pop_last()?;
            self.with_room.remove(&number);
            self.groups[number as usize].is_resident = false;
            self.resident_groups -= 1;
            let number = number as usize;
            Some(EmptyGroup { number, places: self.places.pages_of(number) })
        };
        excess.filter_map(withdraw).collect()
    }

    pub(super) fn restore(&mut self, groups: Vec<EmptyGroup>) {
        self.with_room.extend(groups.into_iter().map(|it| it.number as u32));
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: each holds a record, which nothing reads again.
        let records = Vec::from_iter(self.occupied().map(|record| unsafe { record.read() }));
        // As a list, so that the rest are dropped even if one's attachment panics.
        drop(records);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::body::{BodyId, CacheId};
    use crate::space::Extent;
    use std::collections::BTreeMap;

    #[test]
    fn new_body_takes_the_lowest_slot_that_is_neither_occupied_nor_being_discarded() {
        let (mut slots, cache) = (Slots::default(), CacheId::fresh());
        let (mut random, mut serial) = (fastrand::Rng::with_seed(1), std::num::NonZeroU64::MIN);
        let (mut model, mut vacant) = (BTreeMap::new(), BTreeSet::from_iter(0..64 * GROUP));
        let mut discarded = 0;
        for _ in 0..6 {
            let withdrawn = slots.withdraw_empty();
            let barred = withdrawn.iter().flat_map(|it| it.number * GROUP..(it.number + 1) * GROUP);
            let barred = Vec::from_iter(barred.inspect(|slot| assert!(vacant.remove(slot))));
            for _ in 0..random.usize(6 * GROUP..9 * GROUP) {
                serial = serial.saturating_add(1);
                let reserved =
                    |slot| BodyRecord::reserved(BodyId { serial, slot, cache }, Extent::outside(0));
                let id = slots.insert(reserved).id;
                assert_eq!(Some(id.slot.0 as usize), vacant.pop_first());
                model.insert(id.slot, id);
            }
            // SAFETY: the slots are alive.
            withdrawn.iter().for_each(|group| unsafe { group.discard() });
            discarded += withdrawn.len();
            slots.restore(withdrawn);
            vacant.extend(barred);
            assert!(slots.iter().map(|it| it.id).eq(model.values().copied()));
            for (slot, id) in model.extract_if(.., |_, _| random.usize(..4 * GROUP) > 0) {
                assert_eq!(slots.remove(slot).id, id);
                assert!(slots.get(slot).is_none() && vacant.insert(slot.0 as usize));
            }
        }
        assert!(discarded > 0);
    }

    #[test]
    fn empty_groups_stay_resident_up_to_an_eighth_of_those_in_use() {
        let (mut slots, cache, serial) =
            (Slots::default(), CacheId::fresh(), std::num::NonZeroU64::MIN);
        for _ in 0..60 * GROUP {
            slots.insert(|slot| {
                BodyRecord::reserved(BodyId { serial, slot, cache }, Extent::outside(0))
            });
        }
        let mut resident_after = |groups: Range<usize>| {
            (groups.start * GROUP..groups.end * GROUP)
                .for_each(|it| drop(slots.remove(BodySlot(it as u32))));
            slots.withdraw_empty();
            slots.resident() / GROUP
        };
        assert_eq!(resident_after(48..60), 48 + 6);
        // The first never counts as empty.
        assert_eq!(resident_after(0..48), 1 + KEPT_EMPTY);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn discarded_group_reads_as_zeros() {
        let (mut slots, cache, serial) =
            (Slots::default(), CacheId::fresh(), std::num::NonZeroU64::MIN);
        let reserved =
            |slot| BodyRecord::reserved(BodyId { serial, slot, cache }, Extent::outside(0));
        let all = Vec::from_iter((0..16 * GROUP).map(|_| slots.insert(reserved).id.slot));
        all.into_iter().for_each(|slot| drop(slots.remove(slot)));
        let group = slots.withdraw_empty().swap_remove(0);
        // SAFETY: the slots are alive, and the pages stay mapped.
        unsafe {
            group.discard();
            let first = group.places.unwrap().start.cast::<[u8; size_of::<Place>()]>();
            assert_eq!(first.read_volatile(), [0; _]);
        }
    }
}
