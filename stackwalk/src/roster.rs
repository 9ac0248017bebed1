//! The carriers of a registry, and the opening and closing of the one walk that may be under way.

use crate::CarrierId;
use crate::carrier::CarrierRecord;
use crate::carrier_word::{
    BARRIER, BLOCKED, CARRIERS_OWN, CLAIMED, CarrierWord, Epoch, REQUESTED, STOP,
};
use crate::frames::Search;
use crate::sync::Ordering::{AcqRel, Relaxed, Release};
use crate::sync::{Arc, Condvar, Mutex, MutexGuard, wait_until};
use crate::visit::Report;

pub(crate) struct Roster {
    members: Mutex<Members>,
    /// Notified when a walk closes.
    closed: Condvar,
    /// A lock of its own, taken after `members`, so that answering never waits for `open`.
    inbox: Mutex<Option<Inbox>>,
}

#[derive(Default)]
struct Members {
    carriers: Vec<Arc<CarrierRecord>>,
    joined: u64,
    epoch: Epoch,
    /// What the open walk has told the carriers, or zero.
    announcement: CarrierWord,
}

/// Where carriers learn what the open walk looks for, and leave what they find.
struct Inbox {
    epoch: Epoch,
    search: Search,
    reports: Vec<Report>,
}

impl Roster {
    pub(crate) fn new() -> Self {
        Self {
            members: Mutex::new(Members::default()),
            closed: Condvar::new(),
            inbox: Mutex::new(None),
        }
    }

    /// Adds a carrier, blocked. It has no frames yet, so it owes an open walk no handshake (rule 8).
    pub(crate) fn join(&self, make: impl FnOnce(CarrierId) -> CarrierRecord) -> Arc<CarrierRecord> {
        let mut members = self.members.lock();
        let record = Arc::new(make(CarrierId(members.joined)));
        members.joined += 1;
        // Nobody else knows the record until the lock is released.
        record.word.store(members.announcement.with(BLOCKED).0, Relaxed);
        members.carriers.push(record.clone());
        record
    }

    /// Removes a blocked carrier.
    pub(crate) fn leave(&self, record: &Arc<CarrierRecord>) {
        self.when_released().carriers.retain(|other| !Arc::ptr_eq(other, record));
    }

    /// Waits until no walker holds any blocked carrier.
    pub(crate) fn await_release(&self) {
        drop(self.when_released());
    }

    fn when_released(&self) -> MutexGuard<'_, Members> {
        // A carrier is `CLAIMED` only while `open` has the lock, so taking it is that whole wait.
        wait_until(&self.closed, self.members.lock(), |members| !members.announcement.any(STOP))
    }

    pub(crate) fn carriers(&self) -> Vec<Arc<CarrierRecord>> {
        self.members.lock().carriers.clone()
    }

    /// Waits for any other walk to close, then announces a new one. Blocked carriers are walked at
    /// once on their behalf. Gives those that owe an answer.
    pub(crate) fn open(&self, search: &Search, flags: u64) -> (Epoch, Vec<Arc<CarrierRecord>>) {
        let mut members =
            wait_until(&self.closed, self.members.lock(), |m| !m.announcement.any(BARRIER));
        let epoch = members.epoch.next();
        let announcement = CarrierWord::announcing(epoch, flags);
        (members.epoch, members.announcement) = (epoch, announcement);
        *self.inbox.lock() = Some(Inbox { epoch, search: search.clone(), reports: Vec::new() });

        let mut owing = Vec::new();
        let mut reports = Vec::new();
        for carrier in &members.carriers {
            // Release, paired with the Acquire in `load_word`: a carrier that learns of this walk
            // sees every retirement before it. Acquire, paired with the AcqRel in `answer`: we see
            // the frames that a blocked one has published.
            let (Ok(before) | Err(before)) = carrier.word.fetch_update(AcqRel, Relaxed, |word| {
                let demand = if word & BLOCKED != 0 { CLAIMED } else { REQUESTED };
                Some(announcement.with(word & CARRIERS_OWN | demand).0)
            });
            if CarrierWord(before).any(BLOCKED) {
                // SAFETY: `CLAIMED` keeps it blocked, with its frames as it published them.
                unsafe { carrier.report_chain(epoch, search, &mut reports) };
                // Pairs with the Acquire in `unblock`: our reads end before it runs on.
                carrier.word.fetch_and(!CLAIMED, Release);
            } else {
                owing.push(carrier.clone());
            }
        }
        self.deliver(epoch, reports);
        (epoch, owing)
    }

    /// Ends the open walk, finished or not.
    pub(crate) fn close(&self) {
        let mut members = self.members.lock();
        members.announcement = CarrierWord::default();
        for carrier in &members.carriers {
            // Pairs with the Acquire in `load_word` and `unblock`: all our claims have ended before
            // a carrier mounts without one.
            carrier.word.fetch_and(CARRIERS_OWN, Release);
        }
        *self.inbox.lock() = None;
        drop(members);
        self.closed.notify_all();
    }

    /// What walk `epoch` looks for, unless it has closed.
    pub(crate) fn search(&self, epoch: Epoch) -> Option<Search> {
        let inbox = self.inbox.lock();
        inbox.as_ref().filter(|inbox| inbox.epoch == epoch).map(|inbox| inbox.search.clone())
    }

    /// Leaves reports for walk `epoch`, unless it has closed.
    pub(crate) fn deliver(&self, epoch: Epoch, mut reports: Vec<Report>) {
        if let Some(inbox) = self.inbox.lock().as_mut().filter(|inbox| inbox.epoch == epoch) {
            inbox.reports.append(&mut reports);
        }
    }

    pub(crate) fn take_reports(&self) -> Vec<Report> {
        self.inbox
            .lock()
            .as_mut()
            .map(|inbox| std::mem::take(&mut inbox.reports))
            .unwrap_or_default()
    }
}
