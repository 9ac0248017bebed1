//! The carriers of a registry, and the opening and closing of the one walk that may be under way.

use super::FrameEditor;
use super::dormant::{Dormant, WakeList, WalkSettings};
use super::make_way::MakeWay;
use super::record::CarrierRecord;
use super::report::Report;
use super::stopwatch::Stopwatch;
use super::word::{Announced, CarrierState, Demands};
use crate::addr::StackBounds;
use crate::error::Error;
use crate::id::{CarrierId, Epoch, StackId};
use crate::plant;
use crate::sync::{Arc, Backoff, Condvar, Mutex, MutexGuard, plain, scaled, wait_for};
use crate::sys::keeping_errno;
use crate::unwind::Search;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub(crate) struct CarrierList {
    members: Mutex<Members>,
    /// Notified when a walk closes, and when the last carrier that it stopped has woken.
    closed: Condvar,
    /// A lock of its own, taken after `members`, so that answering never waits for `open`.
    inbox: Mutex<Option<Inbox>>,
    /// Taken after `members`, and with no other.
    wake_list: Mutex<WakeList>,
    /// It guards no data, so loom does not see it.
    paused_since: plain::Mutex<Option<Instant>>,
    pub(crate) make_way: MakeWay,
}

/// Works on the open walk on its owner's behalf, until it ends or until then, and says which.
pub(crate) type Finisher = Arc<dyn Fn(Option<Instant>) -> bool + Send + Sync>;

/// How far the open walk has got with announcing itself.
#[derive(Default)]
pub(crate) struct Asking {
    /// Those that were running when they were asked.
    pub(crate) unanswered: Vec<Arc<CarrierRecord>>,
    pub(crate) has_asked_all: bool,
}

/// So many carriers cost a walk little. It asks them whatever the time, and makes none dormant unless there are more.
const FEW: usize = scaled(8, 2);

/// A short deadline is meant for carriers. It must not blame a walker that is only descheduled.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// How often a walk that waits for its turn looks at the open one. It watches that lie for two of these before it
/// gives up, since the whole process may have been stopped.
const GLANCE: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Members {
    /// All but those in the next two fields.
    carriers: VecDeque<Arc<CarrierRecord>>,
    /// Those to whom the open walk has yet to announce itself.
    unasked: VecDeque<Arc<CarrierRecord>>,
    dormant: Dormant,
    joined: u64,
    epoch: Epoch,
    /// What the open walk has told the carriers, or zero.
    announcement: CarrierState,
    /// How many carriers wait for a stopped world to go on, or have yet to notice that it has. No walk stops the world
    /// meanwhile, so one that [puts off stops](CarrierList::put_off_stops) counts too.
    stopped: usize,
    finisher: Option<Finisher>,
    /// How many `DirtyStacks` there have ever been.
    dirty_sets: usize,
}

/// Where carriers learn what the open walk looks for, and leave what they find.
struct Inbox {
    epoch: Epoch,
    search: Search,
    reports: Vec<Report>,
}

pub(crate) struct FrozenList<'a> {
    members: MutexGuard<'a, Members>,
    _inbox: MutexGuard<'a, Option<Inbox>>,
    _wake_list: MutexGuard<'a, WakeList>,
    _paused: plain::MutexGuard<'a, Option<Instant>>,
}

impl FrozenList<'_> {
    /// The other records are leaked: their threads have gone, and left them in any state.
    pub(crate) fn keep_only(&mut self, own: Option<&CarrierRecord>) {
        std::mem::forget(std::mem::replace(
            &mut self.members.carriers,
            VecDeque::from_iter(own.map(CarrierRecord::share)),
        ));
        self.members.stopped = 0;
    }
}

impl CarrierList {
    pub(crate) fn new() -> Self {
        Self {
            members: Mutex::new(Members::default()),
            closed: Condvar::new(),
            inbox: Mutex::new(None),
            wake_list: Mutex::new(WakeList::default()),
            paused_since: plain::Mutex::new(None),
            make_way: MakeWay::default(),
        }
    }

    /// Adds a carrier, blocked. It has no frames yet, so it owes an open walk no handshake (rule 8).
    pub(crate) fn join(
        &self,
        make: impl FnOnce(CarrierId) -> Arc<CarrierRecord>,
    ) -> Arc<CarrierRecord> {
        let mut members = self.members.lock();
        let record = make(CarrierId(members.joined));
        members.joined += 1;
        record.word.join(members.announcement);
        members.carriers.push_back(record.clone());
        record
    }

    /// Removes an idle carrier. That need not wait for a stopped world, which finds nothing on it.
    pub(crate) fn leave(&self, record: &Arc<CarrierRecord>) {
        let Members { carriers, unasked, dormant, announcement, .. } = &mut *self.members.lock();
        // Or the wake list would still have its id when it has joined again.
        dormant.relist_woken(&self.wake_list, *announcement, carriers);
        if dormant.remove(record.id).is_none() {
            // Threads tend to leave in the reverse order of joining.
            let place = |list: &VecDeque<_>| list.iter().rposition(|it| Arc::ptr_eq(it, record));
            [carriers, unasked].into_iter().find_map(|list| list.remove(place(list)?));
        }
    }

    /// Waits until no walker holds any blocked carrier, and unblocks `record` before one can again.
    pub(crate) fn unblock_when_released(&self, record: &CarrierRecord) {
        let _members = self.when_released();
        // The walk that held it may have left it so.
        if record.word.load().is_dormant() {
            self.end_dormancy(record);
        }
        record.word.unblock();
    }

    pub(crate) fn end_dormancy(&self, record: &CarrierRecord) {
        keeping_errno(|| self.wake_list.lock().wake(record));
    }

    fn when_released(&self) -> MutexGuard<'_, Members> {
        // A carrier is `CLAIMED` only while `ask` has the lock, so taking it is that whole wait.
        let mut members = self.members.lock();
        if members.announcement.is_stopped() {
            members.stopped += 1;
            while members.announcement.is_stopped() {
                members = wait_for(&self.closed, members, Duration::MAX);
            }
            self.uncount_stopped(&mut members);
        }
        members
    }

    fn uncount_stopped(&self, members: &mut Members) {
        members.stopped -= 1;
        if members.stopped == 0 {
            self.closed.notify_all();
        }
    }

    /// Keeps the world from being stopped until [`allow_stops`](Self::allow_stops). If it is stopped now, this first calls
    /// `let_go` and waits. The caller is blocked.
    pub(crate) fn put_off_stops(&self, let_go: impl FnOnce()) {
        let mut members = self.members.lock();
        if members.announcement.is_stopped() {
            drop(members);
            let_go();
            members = self.when_released();
        }
        members.stopped += 1;
    }

    pub(crate) fn allow_stops(&self) {
        self.uncount_stopped(&mut self.members.lock());
    }

    /// The stacks on the chains of the carriers that have stopped, and whether each can have frames. One that can
    /// stays as it is until the world goes on.
    pub(crate) fn stopped_stacks(&self) -> Vec<(StackId, bool)> {
        let members = self.members.lock();
        let stopped = members.carriers.iter().filter(|it| it.word.load().is_blocked());
        // SAFETY: `STOP` keeps a blocked carrier blocked, and the lock keeps it from leaving.
        let slots = stopped.flat_map(|it| unsafe { it.top().chain() });
        slots.map(|it| (it.own_word().id(), it.bounds.get() != StackBounds::EMPTY)).collect()
    }

    /// Gives `None` if a walk is open.
    pub(crate) fn freeze(&self) -> Option<FrozenList<'_>> {
        let mut members = Some(self.members.lock()).filter(|it| !it.announcement.is_walk_open())?;
        let Members { carriers, dormant, .. } = &mut *members;
        dormant.relist_all(&self.wake_list, carriers);
        let (_inbox, _wake_list) = (self.inbox.lock(), self.wake_list.lock());
        Some(FrozenList { members, _inbox, _wake_list, _paused: self.paused_since.lock() })
    }

    /// The carriers, and how many have ever joined.
    pub(crate) fn snapshot(&self) -> (Vec<Arc<CarrierRecord>>, u64) {
        let members = self.members.lock();
        let all = members.carriers.iter().chain(&members.unasked).chain(members.dormant.records());
        (all.cloned().collect(), members.joined)
    }

    /// The last walk to have opened.
    pub(crate) fn epoch(&self) -> Epoch {
        self.members.lock().epoch
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.members.lock().announcement.is_stopped()
    }

    pub(crate) fn add_dirty_set(&self) {
        self.members.lock().dirty_sets += 1;
    }

    /// Waits until no walk is open, or gives `None` at `until`. One that is between two calls is finished
    /// if it has said how, and is an error once it has lain for all of `patience`.
    fn await_turn(
        &self,
        stops: bool,
        patience: Duration,
        until: Option<Instant>,
    ) -> Result<Option<MutexGuard<'_, Members>>, Error> {
        let (mut members, mut backoff) = (self.members.lock(), Backoff::default());
        let mut waited = None;
        // A sleeping carrier is slower to the lock than the thread that woke it, so stops that came
        // back to back would never let it run.
        while members.announcement.is_walk_open() || stops && members.stopped > 0 {
            let left =
                || until.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            if let Some(finish) = members.finisher.clone() {
                drop(members);
                match (finish(until), left().is_zero()) {
                    (true, _) => {}
                    (false, true) => return Ok(None),
                    (false, false) => backoff.snooze(),
                }
                drop(finish);
                members = self.members.lock();
            } else if self.paused_since.lock().is_some_and(|since| since.elapsed() >= patience)
                && waited.get_or_insert_with(Stopwatch::start).read(GLANCE) >= GLANCE * 2
            {
                return Err(Error::WalkLeftOpen { waited: patience });
            } else if left().is_zero() {
                return Ok(None);
            } else {
                members = wait_for(&self.closed, members, GLANCE.min(left()));
            }
        }
        Ok(Some(members))
    }

    /// Notes whether the open walk is between two calls of its owner's.
    pub(crate) fn set_paused(&self, paused: bool) {
        *self.paused_since.lock() = paused.then(Instant::now);
    }

    pub(crate) fn set_finisher(&self, finisher: Finisher) {
        let _older = self.members.lock().finisher.replace(finisher);
        self.closed.notify_all();
    }

    /// Waits for any other walk to close, then opens a new one, and [asks](Self::ask_more) carriers until `until`.
    /// All are asked to make way only if they far outnumber the cores.
    pub(crate) fn open(
        &self,
        search: &Search,
        editor: Option<&dyn FrameEditor>,
        mut demands: Demands,
        deadline: Duration,
        until: Option<Instant>,
    ) -> Result<Option<(Epoch, Asking)>, Error> {
        let turn = self.await_turn(demands.stop, deadline.max(LEAST_PATIENCE), until)?;
        let Some(mut members) = turn else { return Ok(None) };
        // A stack that is clean may be in this walk's backlog, which the mount barrier cannot see.
        demands.all_stacks |= members.dirty_sets > 1;
        plant!(BarrierIgnoresBacklog => demands.all_stacks &= members.dirty_sets <= 1);
        demands.make_way =
            demands.make_way && self.make_way.asks_all(members.carriers.make_contiguous());
        let epoch = Epoch(members.epoch.0 + 1);
        let announcement = CarrierState::announcing(epoch, demands);
        (members.epoch, members.announcement) = (epoch, announcement);
        *self.inbox.lock() = Some(Inbox { epoch, search: search.clone(), reports: Vec::new() });

        let Members { carriers, unasked, dormant, .. } = &mut *members;
        let is_worthwhile = demands.passes_over_dormant && carriers.len() + dormant.len() > FEW;
        let settings = is_worthwhile.then(|| WalkSettings::of(search, editor)).flatten();
        let reports = dormant.open(&self.wake_list, settings, announcement, carriers);
        std::mem::swap(carriers, unasked);
        let mut asking = Asking::default();
        self.ask(&mut members, search, until, &mut asking, reports);
        Ok(Some((epoch, asking)))
    }

    /// Announces the open walk to more carriers, until `until`. Blocked ones are walked at once on their behalf.
    pub(crate) fn ask_more(&self, search: &Search, until: Option<Instant>, asking: &mut Asking) {
        self.ask(&mut self.members.lock(), search, until, asking, Vec::new());
    }

    fn ask(
        &self,
        &mut Members {
            ref mut carriers,
            ref mut unasked,
            ref mut dormant,
            epoch,
            announcement,
            ..
        }: &mut Members,
        search: &Search,
        until: Option<Instant>,
        asking: &mut Asking,
        mut reports: Vec<Report>,
    ) {
        let has_time = |&asked: &usize| asked < FEW || until.is_none_or(|it| Instant::now() < it);
        for carrier in (0..unasked.len()).take_while(has_time).filter_map(|_| unasked.pop_front()) {
            match carrier.word.announce(announcement) {
                Announced::OwesAnswer => asking.unanswered.push(carrier.clone()),
                Announced::Claimed => {
                    let first = reports.len();
                    // SAFETY: the claim keeps it blocked, with its frames as it published them.
                    unsafe {
                        carrier.report_chain(epoch, search, &mut reports);
                        if dormant.admit(&carrier, epoch, &reports[first..]) {
                            continue;
                        }
                    }
                    carrier.word.release_claim();
                }
            }
            carriers.push_back(carrier);
        }
        asking.has_asked_all = unasked.is_empty();
        self.deliver(epoch, reports);
    }

    /// Lets the carriers that the open walk has stopped go on, behind its barrier.
    pub(crate) fn resume(&self) {
        let mut members = self.members.lock();
        members.announcement = members.announcement.resumed();
        members.carriers.iter().for_each(|carrier| carrier.word.resume());
        drop(members);
        self.closed.notify_all();
    }

    /// Ends the open walk, finished or not.
    pub(crate) fn close(&self) {
        let mut members = self.members.lock();
        members.announcement = CarrierState::default();
        let _finisher = members.finisher.take();
        self.set_paused(false);
        self.make_way.note_closing();
        let Members { carriers, unasked, dormant, .. } = &mut *members;
        dormant.relist_woken(&self.wake_list, CarrierState::default(), carriers);
        carriers.iter().for_each(|carrier| carrier.word.close());
        carriers.append(unasked);
        // Only its report ends the summary that a mounted stack had, so a lost one must be made again.
        let unvisited = self.inbox.lock().take().map_or(Vec::new(), |inbox| inbox.reports);
        if unvisited.iter().filter_map(|it| it.stack.carrier).any(|id| dormant.contains(id)) {
            dormant.relist_all(&self.wake_list, carriers);
        }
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

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::roots::{Collector, Revisit, ScanOptions};
    use crate::sync::Ordering::SeqCst;
    use crate::sync::{AtomicBool, AtomicU64, Backoff};
    use crate::walk::DirtyStacks;
    use crate::{CodeAddr, Registry, WalkOptions, Walker};

    fn wait_for(ready: impl Fn() -> bool) {
        let mut backoff = Backoff::default();
        while !ready() {
            backoff.snooze();
        }
    }

    #[test]
    fn stopped_carrier_runs_before_the_world_stops_again() {
        let registry = Registry::new();
        let mut options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise);
        options.deadline *= 20;
        let (steps, done) = (AtomicU64::new(0), AtomicBool::new(false));
        let steps_once_asleep = || {
            wait_for(|| registry.shared.carriers.members.lock().stopped == 1);
            steps.load(SeqCst)
        };
        let seen: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                registry.attach(|carrier| {
                    while !done.load(SeqCst) {
                        steps.fetch_add(1, SeqCst);
                        carrier.safepoint();
                    }
                })
            });
            wait_for(|| steps.load(SeqCst) > 0);
            let stop = |_| registry.stop_the_world(&options, |_| steps_once_asleep());
            let seen = (0..50).map(stop).collect();
            done.store(true, SeqCst);
            seen
        });
        let seen: Vec<_> = seen.into_iter().map(Result::unwrap).collect();
        assert!(seen.is_sorted_by(|earlier, later| earlier < later), "{seen:?}");
    }

    fn any_options() -> WalkOptions {
        WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise)
    }

    fn is_left_alone(registry: &Registry) -> bool {
        registry.shared.carriers.paused_since.lock().is_some()
    }

    /// Another tracker's walk may fill the backlog just before this one opens.
    #[test]
    fn barrier_reports_every_stack_once_there_are_two_trackers() {
        let registry = Registry::new();
        let wants_all_stacks = |tracker: &mut DirtyStacks| {
            let _walk = tracker.begin(&any_options(), None).unwrap();
            registry.shared.carriers.members.lock().announcement.wants_all_stacks()
        };
        let mut first = DirtyStacks::new(&registry);
        assert!(!wants_all_stacks(&mut first));
        let _second = DirtyStacks::new(&registry);
        assert!(wants_all_stacks(&mut first));
    }

    #[test]
    fn walk_counts_as_left_alone_between_its_calls() {
        let registry = Registry::new();
        let mut walk = DirtyStacks::new(&registry).begin(&any_options(), None).unwrap().unwrap();
        assert!(is_left_alone(&registry));
        let _progress = walk.await_handshakes(None).unwrap();
        assert!(is_left_alone(&registry));
    }

    #[test]
    fn scan_counts_as_left_alone_only_while_nobody_visits_it_and_the_carriers_run() {
        for stop in [false, true] {
            let (registry, mut options, mut in_visits) =
                (Registry::new(), ScanOptions::conservative(), Vec::new());
            options.stop = stop;
            let scan = || {
                let scan = Collector::new(&registry).scan(&options).unwrap();
                scan.visit(|_, _| {
                    in_visits.push(is_left_alone(&registry));
                    Revisit::IfItRuns
                });
                is_left_alone(&registry)
            };
            assert_eq!(registry.attach(|carrier| carrier.blocking(scan)).unwrap(), !stop);
            assert_eq!(in_visits, [false]);
        }
    }

    #[test]
    fn walk_that_has_just_paused_is_waited_for_and_is_no_error() {
        let registry = Registry::new();
        let _walk = DirtyStacks::new(&registry).begin(&any_options(), None).unwrap();
        let until = Some(std::time::Instant::now() + 3 * super::GLANCE);
        let turn = registry.shared.carriers.await_turn(false, std::time::Duration::MAX, until);
        assert!(matches!(turn, Ok(None)));
    }

    /// The whole process may have been stopped, and the walk's owner with it.
    #[test]
    fn walk_that_was_left_long_ago_is_an_error_only_after_two_glances() {
        let registry = Registry::new();
        let _walk = DirtyStacks::new(&registry).begin(&any_options(), None).unwrap();
        let began = std::time::Instant::now();
        assert!(
            registry.shared.carriers.await_turn(false, std::time::Duration::ZERO, None).is_err()
        );
        assert!(began.elapsed() >= 2 * super::GLANCE);
    }
}
