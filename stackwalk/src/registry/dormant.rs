//! Dormant carriers: blocked ones that walks of dirty stacks pass over (rule 29).
//!
//! A blocked carrier's frames cannot change until it wakes. So a walk that has read them counts their addresses here,
//! and takes the carrier off its list. Later walks report each distinct address once, whoever holds it.
//!
//! Nobody announces those walks to a dormant carrier. It wakes through the [`WakeList`], which tells it of the open one. It
//! then counts as having answered, since that walk has its addresses.
//!
//! Waking takes one short lock. Carriers become dormant only where there are more than eight, and one that wakes before any
//! walk has passed over it is left on the list by the next three. A walk of all stacks reads the dormant carriers again,
//! and so does a cycle with `check_anchors` or after an invalidation.

use super::record::CarrierRecord;
use super::report::{Report, StackInfo, StackState};
use super::word::CarrierState;
use super::{FrameEditor, Registry};
use crate::addr::{CodeAddr, ReturnAddr};
use crate::id::{CarrierId, Epoch};
use crate::plant;
use crate::stack::Stack;
use crate::sync::{Arc, Mutex};
use crate::unwind::{Findings, Frame, Search};
use std::collections::{BTreeMap, VecDeque, btree_map};

/// A carrier that no walk got to pass over stays on the list for this many, so that a busy one is seldom made dormant.
const WALKS_UNTIL_DORMANT_AGAIN: u64 = 4;
/// A walk can pause only between reports.
const FRAMES_PER_REPORT: usize = 128;

/// It has a lock of its own, so that waking never waits while a walk reads stacks.
#[derive(Default)]
pub(super) struct WakeList {
    /// What the open walk has told the carriers, or zero.
    announcement: CarrierState,
    /// Those that are dormant no more, and are not yet back on the list.
    woken: Vec<CarrierId>,
}

impl WakeList {
    /// Makes `record` an ordinary blocked carrier, if it is dormant.
    pub(super) fn wake(&mut self, record: &CarrierRecord) {
        plant!(WakeUnawareOfTheWalk => self.announcement = CarrierState::default());
        if record.word.end_dormancy(self.announcement) {
            self.woken.push(record.id);
        }
    }
}

/// All that decides what a walk finds on a blocked carrier, and does to it.
pub(super) struct WalkSettings {
    search: Search,
    /// The editor's version, whether it defers, and whether code is signed.
    edits: Option<(u64, bool, bool)>,
}

impl WalkSettings {
    /// Gives `None` for a search whose findings mean nothing apart from their stack.
    pub(super) fn of(search: &Search, editor: Option<&dyn FrameEditor>) -> Option<Self> {
        let edits = editor.map(|it| (it.version(), it.defers(), it.is_signed()));
        search.finds_only_addresses().then(|| Self { search: search.clone(), edits })
    }

    fn are_as(&self, other: &Self) -> bool {
        plant!(LeaveDormantUndiverted => return self.search.is_like(&other.search));
        self.search.is_like(&other.search) && self.edits == other.edits
    }
}

/// A frame, with what a visitor must know of its stack.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Address {
    divertible: bool,
    diverts_itself: bool,
    is_return: bool,
    value: usize,
}

impl Address {
    fn of(stack: &StackInfo, frame: Frame) -> Option<Self> {
        let (is_return, value) = match frame {
            Frame::Return(addr) => (true, addr.0),
            other => (false, other.code()?.0),
        };
        let StackInfo { divertible, diverts_itself, .. } = *stack;
        Some(Self { divertible, diverts_itself, is_return, value })
    }

    fn frame(self) -> Frame {
        match self.is_return {
            true => Frame::Return(ReturnAddr(self.value)),
            false => Frame::Word(CodeAddr(self.value)),
        }
    }
}

struct Sleeper {
    record: Arc<CarrierRecord>,
    /// The walk that read it.
    since: Epoch,
    addresses: Vec<Address>,
}

/// It lies under the lock of the list of carriers.
#[derive(Default)]
pub(super) struct Dormant {
    /// Absent while no carrier may become dormant. The wake list is then left alone.
    settings: Option<WalkSettings>,
    sleepers: BTreeMap<CarrierId, Sleeper>,
    /// How many of them hold each.
    addresses: BTreeMap<Address, u32>,
    /// It never has frames. The addresses are reported under its id.
    name: Option<Stack>,
    /// The last walk that passed over them.
    last_passed_over: Epoch,
}

type List = VecDeque<Arc<CarrierRecord>>;

impl Dormant {
    pub(super) fn len(&self) -> usize {
        self.sleepers.len()
    }

    pub(super) fn contains(&self, id: CarrierId) -> bool {
        self.sleepers.contains_key(&id)
    }

    pub(super) fn records(&self) -> impl Iterator<Item = &Arc<CarrierRecord>> {
        self.sleepers.values().map(|it| &it.record)
    }

    /// For a walk that opens: puts on `list` the carriers that it has to ask, and reports what the others hold.
    pub(super) fn open(
        &mut self,
        wake_list: &Mutex<WakeList>,
        settings: Option<WalkSettings>,
        announcement: CarrierState,
        list: &mut List,
    ) -> Vec<Report> {
        if !settings.as_ref().zip(self.settings.as_ref()).is_some_and(|(new, old)| new.are_as(old))
        {
            self.relist_all(wake_list, list);
        }
        self.settings = settings;
        self.relist_woken(wake_list, announcement, list);
        self.last_passed_over = announcement.epoch();
        plant!(ForgetDormantFrames => return Vec::new());
        self.reports()
    }

    /// Puts on `list` those that have woken. Those that wake from now on are told of `announcement`.
    pub(super) fn relist_woken(
        &mut self,
        wake_list: &Mutex<WakeList>,
        announcement: CarrierState,
        list: &mut List,
    ) {
        if self.settings.is_some() {
            let WakeList { woken, .. } = std::mem::replace(
                &mut *wake_list.lock(),
                WakeList { announcement, woken: Vec::new() },
            );
            list.extend(woken.into_iter().filter_map(|id| self.remove(id)));
        }
    }

    /// No walk is open.
    pub(super) fn relist_all(&mut self, wake_list: &Mutex<WakeList>, list: &mut List) {
        if self.settings.take().is_some() {
            let mut wake_list = wake_list.lock();
            self.records().for_each(|it| _ = it.word.end_dormancy(CarrierState::default()));
            *wake_list = WakeList::default();
            drop(wake_list);
            self.addresses.clear();
            let sleepers = std::mem::take(&mut self.sleepers);
            list.extend(sleepers.into_values().map(|it| self.release(it)));
        }
    }

    /// Makes dormant a carrier that walk `epoch` has claimed and has just made `reports` of, or says that it has not.
    ///
    /// # Safety
    /// The claim is the caller's.
    pub(super) unsafe fn admit(
        &mut self,
        record: &Arc<CarrierRecord>,
        epoch: Epoch,
        reports: &[Report],
    ) -> bool {
        if self.settings.is_none() || epoch < record.may_be_dormant_from.get() {
            return false;
        }
        // A stack that the walk has met on another carrier is not reported again.
        // SAFETY: the claim keeps the chain as it is.
        let is_whole = || unsafe { record.top().chain() }.count() == reports.len();
        if record.is_of_caller() || !is_whole() || !self.has_name(&record.registry) {
            return false;
        }
        let mut addresses = Vec::from_iter(reports.iter().flat_map(|Report { stack, found }| {
            found.frames.iter().filter_map(|&frame| Address::of(stack, frame))
        }));
        addresses.sort_unstable();
        addresses.dedup();
        addresses.shrink_to_fit();
        addresses.iter().for_each(|&address| *self.addresses.entry(address).or_default() += 1);
        self.sleepers
            .insert(record.id, Sleeper { record: record.clone(), since: epoch, addresses });
        record.word.make_dormant();
        true
    }

    /// Gives its record, if it was dormant.
    pub(super) fn remove(&mut self, id: CarrierId) -> Option<Arc<CarrierRecord>> {
        let sleeper = self.sleepers.remove(&id)?;
        for &address in &sleeper.addresses {
            if let btree_map::Entry::Occupied(mut holders) = self.addresses.entry(address) {
                *holders.get_mut() -= 1;
                if *holders.get() == 0 {
                    holders.remove();
                }
            }
        }
        Some(self.release(sleeper))
    }

    fn release(&self, Sleeper { record, since, .. }: Sleeper) -> Arc<CarrierRecord> {
        if since >= self.last_passed_over {
            record.may_be_dormant_from.set(Epoch(since.0 + WALKS_UNTIL_DORMANT_AGAIN));
        }
        record
    }

    fn has_name(&mut self, registry: &Registry) -> bool {
        self.name = self.name.take().or_else(|| Stack::empty(&registry.shared.stacks).ok());
        self.name.is_some()
    }

    fn reports(&self) -> Vec<Report> {
        let mut reports = Vec::<Report>::new();
        let Some(name) = &self.name else { return reports };
        for address in self.addresses.keys() {
            let stack = StackInfo {
                divertible: address.divertible,
                diverts_itself: address.diverts_itself,
                ..StackInfo::new(name.id(), StackState::Native, None, 0)
            };
            match reports.last_mut() {
                Some(last)
                    if last.stack == stack && last.found.frames.len() < FRAMES_PER_REPORT =>
                {
                    last.found.frames.push(address.frame())
                }
                _ => {
                    let found = Findings { frames: vec![address.frame()], ..Findings::default() };
                    reports.push(Report { stack, found });
                }
            }
        }
        reports
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_reported_in_short_runs_with_what_is_known_of_their_stacks() {
        let mut dormant = Dormant::default();
        assert!(dormant.has_name(&Registry::new()));
        let kinds = [(false, false, FRAMES_PER_REPORT + 1), (false, true, 2), (true, false, 3)];
        for (divertible, diverts_itself, count) in kinds {
            let address =
                |value| (Address { divertible, diverts_itself, is_return: true, value }, 1);
            dormant.addresses.extend((0..count).map(address));
        }
        let run =
            |Report { stack, found }| (stack.divertible, stack.diverts_itself, found.frames.len());
        assert_eq!(
            Vec::from_iter(dormant.reports().into_iter().map(run)),
            [(false, false, FRAMES_PER_REPORT), (false, false, 1), kinds[1], kinds[2]]
        );
    }

    #[test]
    fn sleeper_is_listed_until_it_is_removed() {
        let (mut dormant, id) = (Dormant::default(), CarrierId(1));
        let record = CarrierRecord::new(id, &Registry::new());
        dormant.sleepers.insert(id, Sleeper { record, since: Epoch(1), addresses: Vec::new() });
        assert_eq!((dormant.contains(id), dormant.records().count()), (true, 1));
        dormant.remove(id).unwrap();
        assert_eq!((dormant.contains(id), dormant.records().count()), (false, 0));
    }
}
