//! One try at having read every thread of the process.
//!
//! A thread that sleeps in a system call is read where it lies, and its run time shows that it has not woken meanwhile.
//! Any other is suspended. The round is complete when the system counts as many threads as have been read and are
//! still there (rule 25).
//!
//! A round that reads fibers *holds* the threads that it suspends, and needs the others to sleep throughout (rule 26).
//!
//! Some thread may be suspended at any point here, so nothing allocates, frees or locks (rule 11).

use super::reading::{Reader, Reading, Sightings};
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
}

pub(super) enum Outcome {
    Complete {
        next_fiber: Option<StackAddr>,
    },
    NeedsRoom,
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
    own_stack: OwnStack,
    /// Its run time when it was last read asleep. Until that changes it holds `words`, in later walks too.
    slept_at: Option<u64>,
    words: Vec<CodeAddr>,
    /// Where this round's sightings have the words that are to replace those.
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

impl Thread {
    pub(super) fn read_again(&mut self) {
        self.progress = Progress::Unread(UNANSWERED);
    }

    pub(super) fn has_gone(&self) -> bool {
        matches!(self.progress, Progress::Gone)
    }

    /// What it holds, if it was found asleep. It allocates.
    pub(super) fn words_in_its_sleep(&mut self, sightings: &Sightings) -> &[CodeAddr] {
        if let Some(range) = self.new_words.take() {
            self.words = sightings.all()[range].iter().map(|&(_, word)| word).collect();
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
                (self.reader.process.count_threads()?, self.reader.sightings.len());
            let next_fiber = self.plan.next_fiber.and_then(|first| self.read_fibers(first));
            let (remaining, woken) = self.take_stock();
            plant!(SkipNewThreads => if self.plan.listings > 0 && woken.is_none() { return Ok(Outcome::Complete { next_fiber }) });
            if !self.reader.sightings.is_whole() {
                return Ok(Outcome::NeedsRoom);
            } else if remaining == count && woken.is_none() {
                return Ok(Outcome::Complete { next_fiber });
            }
            self.reader.sightings.truncate(before);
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
    fn list_threads(&mut self) -> Result<bool, Refused> {
        self.plan.listings += 1;
        let (process, threads, mut has_room) = (self.reader.process, &mut *self.threads, true);
        process.for_each_thread(|id| {
            // One that has gone may have left its id to this one, and makes room as the round ends.
            match threads.binary_search_by_key(&id, |it| it.id) {
                Ok(known) => has_room &= !threads[known].has_gone(),
                Err(_) if threads.len() == threads.capacity() => has_room = false,
                Err(place) => {
                    let Some(handle) = process.open_thread(id)? else { return Ok(()) };
                    let (progress, own_stack) = (Progress::Unread(UNANSWERED), OwnStack::default());
                    let (slept_at, words, new_words) = Default::default();
                    threads.insert(
                        place,
                        Thread { id, handle, progress, own_stack, slept_at, words, new_words },
                    );
                }
            }
            Ok(())
        })?;
        Ok(has_room)
    }

    /// Gives an outcome unless all that are known have been read.
    fn read_threads(&mut self) -> Result<Option<Outcome>, Refused> {
        let mut backoff = Backoff::default();
        // Reading sleepers may take long, and nobody has been waited for yet.
        let mut is_first_pass = true;
        loop {
            for index in 0..self.threads.len() {
                self.advance(index)?;
            }
            let late = self.threads.iter().find_map(|it| Some((it.id, it.why_unread()?)));
            let is_asking = self.threads.iter().any(|it| it.suspension().is_some());
            match late {
                _ if !self.reader.sightings.is_whole() => return Ok(Some(Outcome::NeedsRoom)),
                None => return Ok(None),
                Some((thread, why))
                    if !is_first_pass && self.is_overdue() || !is_asking && !self.holds() =>
                {
                    return Ok(Some(Outcome::Late { thread, why }));
                }
                Some(_) if is_asking => Suspension::await_stops(Instant::now() + POLL, || {
                    self.threads
                        .iter()
                        .filter_map(Thread::suspension)
                        .any(|it| it.stopped().is_some())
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
            self.threads[index].progress = self.approach(index)?;
        }
        let (holds, thread) = (self.holds(), &mut self.threads[index]);
        if thread.suspension().is_some_and(|it| it.stopped().is_some())
            && let Progress::Asked(suspension, _) =
                std::mem::replace(&mut thread.progress, Progress::Read)
        {
            match self.reader.read_suspended(&thread.handle, &mut thread.own_stack, &suspension) {
                Reading::Whole if holds => thread.progress = Progress::Held(suspension),
                Reading::Whole => {}
                Reading::Partial => thread.progress = Progress::Unread(STACKLESS),
            }
        }
        Ok(())
    }

    /// Reads a thread in its sleep, or else asks it to stop.
    fn approach(&mut self, index: usize) -> Result<Progress, Refused> {
        let (process, thread) = (self.reader.process, &mut self.threads[index]);
        let Some(run_time) = process.run_time(&thread.handle) else { return Ok(Progress::Gone) };
        plant!(TrustSleeperThatRan => if thread.slept_at.is_some() { thread.slept_at = Some(run_time) });
        if thread.id == self.caller {
            return Ok(Progress::Read);
        } else if thread.slept_at.take() == Some(run_time) {
            thread.slept_at = Some(run_time);
            return Ok(Progress::Asleep);
        }
        let (is_masked, sleeper) = match process.state_of(&thread.handle, self.signal.0) {
            ThreadState::Frameless => return Ok(Progress::Read),
            ThreadState::Unknown => return Ok(Progress::Unread(UNANSWERED)),
            ThreadState::Live { is_masked, sleeper } => (is_masked, sleeper),
        };
        // One that waits for a mutex may have an address in a register that only a signal shows, and waits on.
        // So may any sleeper have a pointer to data.
        let seeks_data = self.reader.pointers.is_some_and(|it| it.may_be_data);
        let may_sleep_on = |it: &Sleeper| {
            is_masked || !it.awaits_mutex && !seeks_data && self.plan.wakings < WAKINGS
        };
        let mut why = MASKED;
        if let Some(sleeper) = sleeper.filter(may_sleep_on) {
            let (before, trespass) = (self.reader.sightings.len(), self.reader.sightings.trespass);
            let reading = self.reader.read_sleeper(
                &thread.handle,
                &mut thread.own_stack,
                &sleeper,
                is_masked,
            );
            #[allow(unused_mut)]
            let mut has_woken = process.run_time(&thread.handle) != Some(run_time);
            plant!(ReadSleeperThatWakes => has_woken = false);
            if reading == Reading::Whole && !has_woken {
                (thread.slept_at, thread.new_words) =
                    (Some(run_time), Some(before..self.reader.sightings.len()));
                return Ok(Progress::Asleep);
            }
            self.reader.sightings.truncate(before);
            self.reader.sightings.trespass = trespass;
            why = if has_woken { MASKED } else { STACKLESS };
        }
        // A signal that is left pending could be taken for the host's own.
        if is_masked { Ok(Progress::Unread(why)) } else { self.ask(index) }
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
