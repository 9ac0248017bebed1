//! One try at having read every thread of the process.
//!
//! A thread that sleeps in a system call is read where it lies, and its run time shows that it has not woken meanwhile.
//! Any other is suspended. The round is complete when the system counts as many threads as have been read and are
//! still there (rule 25).
//!
//! A round that reads fibers *holds* the threads that it suspends, and needs the others to sleep throughout (rule 26).
//!
//! Some thread may be suspended at any point here, so nothing allocates, frees or locks (rule 11).

use super::reading::{FoundWords, Reader, Reading};
use crate::addr::{CodeAddr, StackAddr};
use crate::plant;
use crate::signal::{ATTEMPT, Signal};
use crate::sync::{Backoff, IS_MODEL, scaled};
use crate::sys::{OwnStack, Refused, Sleeper, Suspension, ThreadHandle, ThreadState, Turn};
use std::ops::Range;
use std::time::{Duration, Instant};

/// How often a round that waits for a thread to stop also looks at those that it could not ask.
const POLL: Duration = Duration::from_micros(500);
/// The least time that a round gives to fibers, once the threads are held.
const BATCH: Duration = Duration::from_millis(1);
/// How often the threads are listed before those that start others are held.
const LISTINGS: u32 = scaled(3, 2) as u32;
/// After this many batches have been spoilt, threads that have woken are suspended, though they sleep again.
const WAKINGS: u32 = 4;

/// How many threads a slice reads between two looks at the clock.
const THREADS_PER_STEP: usize = 4;

const MASKED: &str =
    "it has blocked the signal that would suspend it, and does not sleep where it can be read";
const UNANSWERED: &str = "it does not stop when it is asked to";
const STACKLESS: &str = "it is on a fiber, and its own stack cannot be found";
const RESTLESS: &str = "it wakes whenever the fibers are read, and cannot be suspended";
const TURN_TAKEN: &str = "another thread keeps threads suspended";
const UNCOUNTED: &str = "it cannot account for every thread that the system counts";

/// What a survey asks of its next round.
pub(super) struct Plan {
    /// Where the fibers begin that have yet to be read. With `None`, none is read and no thread is held.
    pub(super) next_fiber: Option<StackAddr>,
    pub(super) patience: Duration,
    /// How many batches a thread has spoilt by waking.
    pub(super) wakings: u32,
    /// How often the threads have had to be listed.
    pub(super) listings: u32,
    /// When the caller's slice ends.
    pub(super) until: Option<Instant>,
}

pub(super) enum Outcome {
    Complete {
        next_fiber: Option<StackAddr>,
    },
    NeedsRoom,
    OutOfTime,
    /// Threads start or end faster than they are read.
    Unsettled,
    Late {
        thread: i32,
        why: &'static str,
    },
}

pub(super) struct Thread {
    pub(super) id: i32,
    handle: ThreadHandle,
    progress: Progress,
    tries: Tries,
    own_stack: OwnStack,
    /// Its run time when it was last read asleep. Until that changes it holds `words`, in later walks too.
    slept_at: Option<u64>,
    words: Vec<CodeAddr>,
    /// Where this round's findings have the words that are to replace those.
    new_words: Option<Range<usize>>,
}

enum Progress {
    /// With the reason to give if it stays so.
    Unread(&'static str),
    Asked(Suspension, Instant),
    Held(#[expect(dead_code, reason = "dropping it resumes the thread")] Suspension),
    Asleep,
    Read,
    Gone,
}

/// What has come of a walk's earlier tries at a thread, after each of which it went on to younger ones.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tries {
    None,
    /// It was asked to stop, and had this run time then.
    Asked(Option<u64>),
    Failed,
}

impl Thread {
    pub(super) fn start_afresh(&mut self) {
        self.read_again();
        self.tries = Tries::None;
    }

    fn read_again(&mut self) {
        self.progress = Progress::Unread(UNANSWERED);
    }

    pub(super) fn has_gone(&self) -> bool {
        matches!(self.progress, Progress::Gone)
    }

    /// What it holds, if it was found asleep. It allocates.
    pub(super) fn words_in_its_sleep(&mut self, found_words: &FoundWords) -> &[CodeAddr] {
        if let Some(range) = self.new_words.take() {
            self.words = found_words.all()[range].iter().map(|&(_, word)| word).collect();
        }
        if matches!(self.progress, Progress::Asleep) { &self.words } else { &[] }
    }

    fn why_unread(&self) -> Option<&'static str> {
        match self.progress {
            Progress::Unread(why) => Some(why),
            Progress::Asked(..) => Some(UNANSWERED),
            _ => None,
        }
    }

    fn suspension(&self) -> Option<&Suspension> {
        if let Progress::Asked(suspension, _) = &self.progress { Some(suspension) } else { None }
    }
}

pub(super) struct Round<'a> {
    reader: Reader<'a>,
    threads: &'a mut Vec<Thread>,
    plan: &'a mut Plan,
    signal: Signal,
    /// Taken when the first thread is to be suspended.
    turn: Option<Turn>,
    began: Instant,
    caller: i32,
}

impl<'a> Round<'a> {
    /// The caller's frames end at `sp`.
    pub(super) fn run(
        mut reader: Reader<'a>,
        threads: &'a mut Vec<Thread>,
        plan: &'a mut Plan,
        signal: Signal,
        sp: StackAddr,
    ) -> Result<Outcome, Refused> {
        /// For those that start during the round.
        const SPARE: usize = 64;
        threads.reserve(reader.process.count_threads()?.saturating_sub(threads.len()) + SPARE);
        if plan.next_fiber.is_some() {
            threads.iter_mut().for_each(Thread::read_again);
        }
        let caller = reader.read_caller(sp)?;
        Self { reader, threads, plan, signal, turn: None, began: Instant::now(), caller }.finish()
    }

    fn holds(&self) -> bool {
        self.plan.next_fiber.is_some()
    }

    fn deadline(&self) -> Instant {
        self.began + self.plan.patience
    }

    fn is_overdue(&self) -> bool {
        !IS_MODEL && Instant::now() >= self.deadline()
    }

    fn finish(&mut self) -> Result<Outcome, Refused> {
        loop {
            if let Some(outcome) = self.read_threads()? {
                return Ok(outcome);
            }
            let (count, before) =
                (self.reader.process.count_threads()?, self.reader.found_words.len());
            let next_fiber = self.plan.next_fiber.and_then(|first| self.read_fibers(first));
            let (remaining, woken) = self.take_stock();
            plant!(SkipNewThreads => if self.plan.listings > 0 && woken.is_none() { return Ok(Outcome::Complete { next_fiber }) });
            if !self.reader.found_words.is_whole() {
                return Ok(Outcome::NeedsRoom);
            } else if remaining == count && woken.is_none() {
                return Ok(Outcome::Complete { next_fiber });
            }
            self.reader.found_words.truncate(before);
            self.plan.wakings += u32::from(woken.is_some());
            if !self.holds() && self.plan.listings >= LISTINGS {
                return Ok(Outcome::Unsettled);
            } else if self.holds() && self.is_overdue() {
                let (thread, why) = woken.map_or((self.caller, UNCOUNTED), |it| (it, RESTLESS));
                return Ok(Outcome::Late { thread, why });
            } else if remaining != count && !self.list_threads()? {
                return Ok(Outcome::Late { thread: self.caller, why: UNCOUNTED });
            }
        }
    }

    /// Adds those that are new, and says whether there was room. The list may lack some, if others exit meanwhile.
    ///
    /// Each system lists threads in the order in which they were started, so each is read before those that it has
    /// started (rule 25). Their ids may be in any order.
    fn list_threads(&mut self) -> Result<bool, Refused> {
        self.plan.listings += 1;
        let (process, threads, mut has_room) = (self.reader.process, &mut *self.threads, true);
        let (mut next, mut highest) = (0, threads.iter().map(|it| it.id).max());
        process.for_each_thread(|id| {
            let is_it = |&index: &usize| threads[index].id == id;
            let may_be_known = highest.is_some_and(|highest| id <= highest);
            match may_be_known.then(|| (next..threads.len()).chain(0..next).find(is_it)).flatten() {
                Some(known) => {
                    // One that has gone may have left its id to this one, and makes room as the round ends.
                    has_room &= !threads[known].has_gone();
                    next = known + 1;
                }
                None if threads.len() == threads.capacity() => has_room = false,
                None => {
                    let Some(handle) = process.open_thread(id)? else { return Ok(()) };
                    let (progress, own_stack) = (Progress::Unread(UNANSWERED), OwnStack::default());
                    let (slept_at, words, new_words) = Default::default();
                    threads.push(Thread {
                        id,
                        handle,
                        progress,
                        tries: Tries::None,
                        own_stack,
                        slept_at,
                        words,
                        new_words,
                    });
                    highest = highest.max(Some(id));
                }
            }
            Ok(())
        })?;
        plant!(ReadThreadsInOrderOfIds => threads.sort_unstable_by_key(|it| it.id));
        Ok(has_room)
    }

    /// Gives an outcome unless all that are known have been read.
    fn read_threads(&mut self) -> Result<Option<Outcome>, Refused> {
        // A round that holds threads cannot be left for later.
        let (until, len) = (self.plan.until.filter(|_| !self.holds()), self.threads.len());
        let Some(first) = self.threads.iter().position(|it| it.why_unread().is_some()) else {
            return Ok(None);
        };
        let at_once = until.map_or(len, |_| THREADS_PER_STEP);
        for from in (first..len).step_by(at_once) {
            if from > first && until.is_some_and(|until| Instant::now() >= until) {
                return Ok(Some(Outcome::OutOfTime));
            } else if let Some(outcome) = self.read_some(from..len.min(from + at_once))? {
                return Ok(Some(outcome));
            }
        }
        Ok(None)
    }

    fn read_some(&mut self, indices: Range<usize>) -> Result<Option<Outcome>, Refused> {
        let mut backoff = Backoff::default();
        // Reading sleepers may take long, and nobody has been waited for yet.
        let mut is_first_pass = true;
        loop {
            for index in indices.clone() {
                self.advance(index)?;
            }
            let threads = &self.threads[indices.clone()];
            let late = threads.iter().find_map(|it| Some((it.id, it.why_unread()?)));
            let is_asking = threads.iter().any(|it| it.suspension().is_some());
            match late {
                _ if !self.reader.found_words.is_whole() => return Ok(Some(Outcome::NeedsRoom)),
                None => return Ok(None),
                Some((thread, why))
                    if !is_first_pass && self.is_overdue() || !is_asking && !self.holds() =>
                {
                    return Ok(Some(Outcome::Late { thread, why }));
                }
                Some(_) if is_asking => Suspension::await_stops(Instant::now() + POLL, || {
                    threads.iter().filter_map(Thread::suspension).any(|it| it.stopped().is_some())
                }),
                Some(_) => backoff.snooze(),
            }
            is_first_pass = false;
        }
    }

    /// Does all that can be done for one thread without waiting.
    fn advance(&mut self, index: usize) -> Result<(), Refused> {
        let thread = &mut self.threads[index];
        // It may have exited, or blocked the signal and gone to sleep.
        if matches!(&thread.progress, Progress::Asked(it, at) if it.stopped().is_none() && at.elapsed() > ATTEMPT)
        {
            thread.read_again();
        }
        if matches!(thread.progress, Progress::Unread(_)) {
            self.threads[index].progress =
                self.read_unless_running(index).map_or_else(|| self.ask(index), Ok)?;
            self.keep_order(index);
        }
        let (holds, thread) = (self.holds(), &mut self.threads[index]);
        if thread.suspension().is_some_and(|it| it.stopped().is_some())
            && let Progress::Asked(suspension, _) =
                std::mem::replace(&mut thread.progress, Progress::Read)
        {
            match self.reader.read_suspended(&thread.handle, &mut thread.own_stack, &suspension) {
                Reading::Whole if holds => thread.progress = Progress::Held(suspension),
                Reading::Whole => {}
                Reading::Partial => {
                    (thread.progress, thread.tries) = (Progress::Unread(STACKLESS), Tries::Failed)
                }
            }
        }
        Ok(())
    }

    /// Follows each try at a thread. If that has run since the first, it may have handed an address to a younger one that
    /// was read meanwhile, so those are read again (rule 25). A round that holds threads sees them all at one moment.
    fn keep_order(&mut self, index: usize) {
        plant!(ReadLateThreadsOutOfOrder => return);
        if self.holds() {
            return;
        }
        let process = self.reader.process;
        let (thread, younger) = self.threads[index..].split_first_mut().expect("it is listed");
        let now = match thread.progress {
            Progress::Unread(_) => Tries::Failed,
            Progress::Asked(..) => Tries::Asked(process.run_time(&thread.handle)),
            _ => Tries::None,
        };
        let before = std::mem::replace(&mut thread.tries, now);
        if before != Tries::None && before != now && now != Tries::Failed {
            younger.iter_mut().filter(|it| !it.has_gone()).for_each(Thread::start_afresh);
        }
    }

    /// Reads a thread in its sleep. Gives `None` if it has to be asked to stop.
    fn read_unless_running(&mut self, index: usize) -> Option<Progress> {
        let (process, thread) = (self.reader.process, &mut self.threads[index]);
        let Some(run_time) = process.run_time(&thread.handle) else { return Some(Progress::Gone) };
        plant!(TrustSleeperThatRan => if thread.slept_at.is_some() { thread.slept_at = Some(run_time) });
        if thread.id == self.caller {
            return Some(Progress::Read);
        } else if thread.slept_at.take() == Some(run_time) {
            thread.slept_at = Some(run_time);
            return Some(Progress::Asleep);
        }
        // One that waits for a mutex may have an address in a register that only a signal shows, and waits on.
        // So may any sleeper have a pointer to data.
        let seeks_data = self.reader.pointers.is_some_and(|it| it.may_be_data);
        let spares_sleepers = !seeks_data && self.plan.wakings < WAKINGS;
        if spares_sleepers
            && let Some(sleeper) = process.waiter(&thread.handle).filter(|it| !it.awaits_mutex)
            && self.read_in_its_sleep(index, &sleeper, false, run_time).is_ok()
        {
            return Some(Progress::Asleep);
        }
        let (is_masked, sleeper) =
            match process.state_of(&self.threads[index].handle, self.signal.0) {
                ThreadState::Frameless => return Some(Progress::Read),
                ThreadState::Unknown => return Some(Progress::Unread(UNANSWERED)),
                ThreadState::Live { is_masked, sleeper } => (is_masked, sleeper),
            };
        let sleeper = sleeper.filter(|it| is_masked || spares_sleepers && !it.awaits_mutex);
        match sleeper
            .map_or(Err(MASKED), |it| self.read_in_its_sleep(index, &it, is_masked, run_time))
        {
            Ok(()) => Some(Progress::Asleep),
            // The next round has more room for its words.
            Err(why) if !self.reader.found_words.is_whole() => Some(Progress::Unread(why)),
            // A signal that is left pending could be taken for the host's own.
            Err(why) => is_masked.then_some(Progress::Unread(why)),
        }
    }

    /// `run_time` is from before it was seen to sleep (rule 24). An error says why a masked thread stays unread.
    fn read_in_its_sleep(
        &mut self,
        index: usize,
        sleeper: &Sleeper,
        is_masked: bool,
        run_time: u64,
    ) -> Result<(), &'static str> {
        let (reader, thread) = (&mut self.reader, &mut self.threads[index]);
        let (before, unknown_frames) =
            (reader.found_words.len(), reader.found_words.unknown_frames.len());
        let reading =
            reader.read_sleeper(&thread.handle, &mut thread.own_stack, sleeper, is_masked);
        #[allow(unused_mut)]
        let mut has_woken = reader.process.run_time(&thread.handle) != Some(run_time);
        plant!(ReadSleeperThatWakes => has_woken = false);
        if reading == Reading::Whole && !has_woken {
            (thread.slept_at, thread.new_words) =
                (Some(run_time), Some(before..reader.found_words.len()));
            return Ok(());
        }
        reader.found_words.truncate(before);
        reader.found_words.unknown_frames.truncate(unknown_frames);
        Err(if has_woken { MASKED } else { STACKLESS })
    }

    fn ask(&mut self, index: usize) -> Result<Progress, Refused> {
        if self.turn.is_none() {
            self.signal.0.install()?;
            self.turn = Turn::take(self.deadline());
        }
        let Some(turn) = &self.turn else { return Ok(Progress::Unread(TURN_TAKEN)) };
        let asked = Suspension::ask(turn, &self.threads[index].handle, self.signal.0)?;
        Ok(asked.map_or(Progress::Unread(UNANSWERED), |it| Progress::Asked(it, Instant::now())))
    }

    /// Reads a batch, and gives where the rest begin.
    fn read_fibers(&mut self, first: StackAddr) -> Option<StackAddr> {
        // No less than it took to get here, unless threads keep waking.
        let time = BATCH.max(self.began.elapsed())
            / 2_u32.pow(self.plan.wakings.saturating_sub(WAKINGS).min(10));
        let (until, mut fibers) = (Instant::now() + time, self.reader.fibers.from(first));
        for fiber in fibers.by_ref() {
            self.reader.read_fiber(fiber);
            if IS_MODEL || Instant::now() >= until {
                break;
            }
        }
        fibers.next().map(|it| it.low)
    }

    /// Gives how many of the threads are still there, and one that should have slept through this round and has not.
    fn take_stock(&mut self) -> (usize, Option<i32>) {
        let (holds, mut remaining, mut woken) = (self.holds(), 0, None);
        for thread in self.threads.iter_mut().filter(|it| !it.has_gone()) {
            let run_time = self.reader.process.run_time(&thread.handle);
            remaining += usize::from(run_time.is_some());
            plant!(ReadFibersUnderWakingThreads => if run_time.is_some() { continue });
            if run_time.is_none() {
                thread.progress = Progress::Gone;
            } else if holds
                && matches!(thread.progress, Progress::Asleep)
                && run_time != thread.slept_at
            {
                (thread.progress, woken) = (Progress::Unread(RESTLESS), Some(thread.id));
            }
        }
        (remaining, woken)
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        for thread in self.threads.iter_mut() {
            match thread.progress {
                Progress::Asked(..) => thread.read_again(),
                Progress::Held(_) => thread.progress = Progress::Read,
                _ => {}
            }
        }
    }
}

mod tests {
    #![cfg(all(test, not(loom), target_os = "linux", target_arch = "x86_64"))]

    use super::*;
    use crate::stack::pretend::Pretend;
    use crate::sys::Process;
    use crate::unattached::Fibers;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

    /// Runs `test` on a round that has read nothing and has room for no thread. Gives the threads that it leaves.
    fn with_round(holds: bool, test: impl FnOnce(&mut Round<'_>)) -> Vec<Thread> {
        let mut threads = Vec::new();
        let (process, code) = (&Process::open().ok().unwrap(), &(CodeAddr(1)..CodeAddr(2)));
        let (fibers, found_words) = (&Default::default(), &mut FoundWords::default());
        let (next_fiber, patience) = (holds.then_some(StackAddr(0)), Duration::from_hours(1));
        test(&mut Round {
            reader: Reader { process, code, pointers: None, fibers, carriers: &[], found_words },
            threads: &mut threads,
            plan: &mut Plan { next_fiber, patience, wakings: 0, listings: 0, until: None },
            signal: Signal::deferred(),
            turn: None,
            began: Instant::now(),
            caller: process.caller().ok().unwrap().0,
        });
        threads
    }

    /// Lists the calling thread once more.
    fn add(round: &mut Round<'_>, progress: Progress, tries: Tries) {
        let (id, (own_stack, slept_at, words, new_words)) = (round.caller, Default::default());
        let handle = round.reader.process.open_thread(id).ok().flatten().unwrap();
        round.threads.push(Thread {
            id,
            handle,
            progress,
            tries,
            own_stack,
            slept_at,
            words,
            new_words,
        });
    }

    #[test]
    fn younger_threads_are_read_again_once_a_late_one_has_been_read() {
        let reads_again = |holds, tries, progress| {
            let mut is_unread = false;
            with_round(holds, |round| {
                add(round, progress, tries);
                add(round, Progress::Read, Tries::None);
                add(round, Progress::Gone, Tries::None);
                round.keep_order(0);
                assert!(round.threads[2].has_gone());
                is_unread = round.threads[1].why_unread().is_some();
            });
            is_unread
        };
        for tries in [Tries::Failed, Tries::Asked(Some(1))] {
            assert!(reads_again(false, tries, Progress::Asleep));
            assert!(!reads_again(false, tries, Progress::Unread(MASKED)));
            assert!(!reads_again(true, tries, Progress::Asleep));
        }
        assert!(!reads_again(false, Tries::None, Progress::Asleep));
    }

    #[test]
    fn listing_needs_room_for_each_new_thread_and_for_one_that_has_the_id_of_a_dead_one() {
        let list = |round: &mut Round<'_>| {
            let has_room = |round: &mut Round<'_>| round.list_threads().ok().unwrap();
            assert!(!has_room(round) && round.threads.capacity() == 0);
            round.threads.reserve(10_000);
            add(round, Progress::Gone, Tries::None);
            assert!(!has_room(round));
            round.threads[0].progress = Progress::Read;
            assert!(has_room(round));
            assert_eq!(round.plan.listings, 3);
        };
        // A listing may pass over a thread while those of other tests exit.
        testkit::in_own_process(|| _ = with_round(false, list));
    }

    #[test]
    fn round_is_overdue_once_its_patience_has_passed() {
        with_round(true, |round| {
            assert!(!round.is_overdue());
            round.plan.patience = Duration::ZERO;
            assert!(round.is_overdue());
        });
    }

    #[test]
    fn slice_reads_a_few_threads_and_then_ends_unless_it_holds_them() {
        for (holds, patience, is_whole) in [(false, 0, false), (false, 1, true), (true, 0, true)] {
            with_round(holds, |round| {
                (0..3 * THREADS_PER_STEP)
                    .for_each(|_| add(round, Progress::Unread(UNANSWERED), Tries::None));
                round.plan.until = Some(Instant::now() + Duration::from_hours(patience));
                assert_eq!(round.read_threads().ok().unwrap().is_none(), is_whole);
                let read = round.threads.iter().filter(|it| it.why_unread().is_none()).count();
                assert_eq!(read, if is_whole { 3 * THREADS_PER_STEP } else { THREADS_PER_STEP });
            });
        }
    }

    /// Runs `test` on a round that lists first a thread which spins, and so cannot be read unless it is suspended.
    fn beside_a_spinner(
        holds: bool,
        is_masked: bool,
        test: impl FnOnce(&mut Round<'_>),
    ) -> Vec<Thread> {
        let (id, is_done) = (Arc::new(AtomicI32::new(0)), Arc::new(AtomicBool::new(false)));
        let shared = (id.clone(), is_done.clone());
        std::thread::spawn(move || {
            // SAFETY: the set is valid for the calls.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(
                    if is_masked { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK },
                    &all,
                    std::ptr::null_mut(),
                );
            }
            with_round(false, |round| shared.0.store(round.caller, SeqCst));
            while !shared.1.load(SeqCst) {}
        });
        while id.load(SeqCst) == 0 {
            std::thread::yield_now();
        }
        let threads = with_round(holds, |round| {
            let caller = std::mem::replace(&mut round.caller, id.load(SeqCst));
            add(round, Progress::Unread(UNANSWERED), Tries::None);
            round.caller = caller;
            add(round, Progress::Read, Tries::None);
            round.reader.found_words.reserve();
            test(round);
        });
        is_done.store(true, SeqCst);
        threads
    }

    #[test]
    fn suspended_thread_is_held_only_by_a_round_that_reads_fibers() {
        testkit::in_own_process(|| {
            for holds in [false, true] {
                let mut is_held = None;
                beside_a_spinner(holds, false, |round| {
                    while round.threads[0].why_unread().is_some() && round.advance(0).is_ok() {}
                    is_held = Some(matches!(round.threads[0].progress, Progress::Held(_)));
                });
                assert_eq!(is_held, Some(holds));
            }
        });
    }

    #[test]
    fn first_request_to_stop_is_remembered_and_is_withdrawn_as_the_round_ends() {
        testkit::in_own_process(|| {
            let threads = beside_a_spinner(false, false, |round| {
                round.threads[0].progress = round.ask(0).ok().unwrap();
                round.keep_order(0);
            });
            assert!(matches!(
                threads[0],
                Thread { progress: Progress::Unread(_), tries: Tries::Asked(_), .. }
            ));
            assert!(matches!(threads[1].progress, Progress::Read));
        });
    }

    #[test]
    fn thread_that_cannot_be_asked_is_waited_for_only_by_a_round_that_holds_others() {
        for (holds, patience) in
            [(false, Duration::from_hours(1)), (true, Duration::from_millis(50))]
        {
            beside_a_spinner(holds, true, |round| {
                (round.began, round.plan.patience) = (Instant::now(), patience);
                assert!(matches!(
                    round.read_some(0..1),
                    Ok(Some(Outcome::Late { why: MASKED, .. }))
                ));
                assert_eq!(round.is_overdue(), holds);
            });
        }
    }

    #[test]
    fn threads_are_unsettled_only_once_they_have_been_listed_a_few_times() {
        for listings in [0, LISTINGS] {
            with_round(false, |round| {
                round.plan.listings = listings;
                assert_eq!(matches!(round.finish(), Ok(Outcome::Unsettled)), listings == LISTINGS);
            });
        }
    }

    #[test]
    fn sleeper_that_wakes_while_fibers_are_read_spoils_the_batch() {
        with_round(true, |round| {
            add(round, Progress::Asleep, Tries::None);
            round.plan.patience = Duration::ZERO;
            assert!(matches!(round.finish(), Ok(Outcome::Late { why: RESTLESS, .. })));
            assert_eq!(round.plan.wakings, 1);
        });
    }

    #[test]
    fn round_ends_as_soon_as_its_words_do_not_fit() {
        with_round(false, |round| {
            round.reader.read_fiber(Pretend::new(4).slot.bounds.get());
            assert!(matches!(round.read_some(0..0), Ok(Some(Outcome::NeedsRoom))));
        });
    }

    #[test]
    fn batch_of_fibers_takes_as_long_as_holding_the_threads_did_or_less_if_they_keep_waking() {
        let memory = Pretend::new(20_000);
        let fibers =
            Fibers((0..memory.words.len()).map(|it| (memory.at(it), memory.at(it + 1))).collect());
        let fibers = &*Box::leak(Box::new(fibers));
        with_round(true, |round| {
            round.reader.fibers = fibers;
            (round.began, round.plan.wakings) = (Instant::now(), WAKINGS + 10);
            assert!(round.read_fibers(memory.at(0)).is_some());
            (round.began, round.plan.wakings) = (Instant::now() - Duration::from_hours(1), 0);
            assert_eq!(round.read_fibers(memory.at(19_900)), None);
        });
    }
}
