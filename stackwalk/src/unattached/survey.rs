//! One walk's work on the unattached stacks.
//!
//! First each thread is read by itself, and goes on at once. If there are fibers, further rounds then read them a batch
//! at a time, while no thread runs.

use super::reading::{FoundWords, Reader, UnknownFrame};
use super::round::{Outcome, Plan, Round, Thread};
use super::{CALLERS_END, Unattached};
use crate::addr::{CodeAddr, StackAddr};
use crate::error::Error;
use crate::id::StackId;
use crate::registry::{Registry, Report, StackInfo, StackState, UnattachedStack};
use crate::signal::Signal;
use crate::stack::Stack;
use crate::sync::{Arc, Backoff, IS_MODEL};
use crate::sys::{self, Process};
use crate::unwind::{Findings, Frame, Pointers};
use crate::{arch, plant};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a round waits for threads to stop: about a time slice. It doubles whenever that was too little.
const FIRST_PATIENCE: Duration = Duration::from_millis(10);
const MOST_PATIENCE: Duration = Duration::from_millis(320);
/// How many rounds must have found a thread late. One alone may have spanned a stop of the whole process.
const FEWEST_ROUNDS: u32 = 4;

/// What one walk leaves for the next.
#[derive(Default)]
pub(super) struct Memory {
    /// In the order in which they were started.
    threads: Vec<Thread>,
    found_words: FoundWords,
    /// It never has frames. Every unattached stack is reported under its id.
    name: Option<Stack>,
    /// What the threads were read for: the code, and any pointers, with whether those may be to data.
    sought: Option<(Range<CodeAddr>, Option<bool>)>,
    /// The first thread that was seen running that code on a stack which nobody has added, and where.
    unknown_stack: Option<(String, i32, StackAddr)>,
}

pub(crate) struct Survey {
    of: Arc<Unattached>,
    code: Range<CodeAddr>,
    pointers: Option<Pointers>,
    signal: Signal,
    deadline: Duration,
    has_begun: bool,
    plan: Plan,
    /// Since when no round has got any further, and how many there have been.
    stalled: Option<(Instant, u32)>,
    found: BTreeMap<UnattachedStack, BTreeSet<CodeAddr>>,
}

impl Survey {
    pub(crate) fn new(
        of: Arc<Unattached>,
        code: Range<CodeAddr>,
        pointers: Option<Pointers>,
        signal: Signal,
        deadline: Duration,
    ) -> Self {
        let plan = Plan {
            next_fiber: None,
            patience: FIRST_PATIENCE,
            wakings: 0,
            listings: 0,
            until: None,
        };
        let found = BTreeMap::new();
        Self { of, code, pointers, signal, deadline, has_begun: false, plan, stalled: None, found }
    }

    /// Gives `None` if more rounds are needed at `until`. A round that holds no thread is itself cut short at `working`.
    pub(crate) fn advance(
        &mut self,
        registry: &Registry,
        until: Option<Instant>,
        working: Option<Instant>,
    ) -> Result<Option<Vec<Report>>, Error> {
        arch::with_registers_on_stack(|here| {
            let (of, sp) = (self.of.clone(), CALLERS_END.get().unwrap_or(here));
            let (mut memory, mut backoff) = (of.memory.lock(), Backoff::default());
            let process = Process::open()?;
            self.plan.until = working;
            // A caller that will wait gets the whole deadline, however long ago a slice found a thread late.
            self.stalled = self.stalled.filter(|_| until.is_some());
            if !std::mem::replace(&mut self.has_begun, true) {
                let sought = (self.code.clone(), self.pointers.as_ref().map(|it| it.may_be_data));
                if memory.sought.replace(sought.clone()) != Some(sought) {
                    memory.threads.clear();
                }
                memory.threads.iter_mut().for_each(Thread::start_afresh);
            }
            loop {
                let (began, has_held_threads) = (Instant::now(), self.plan.next_fiber.is_some());
                if self.round(registry, &process, &mut memory, sp)? {
                    return Ok(Some(self.reports(memory.name(registry)?)));
                } else if until.is_some_and(|until| Instant::now() >= until) {
                    return Ok(None);
                } else if has_held_threads && !IS_MODEL {
                    // The program gets half of the time.
                    sys::sleep(began.elapsed().min(MOST_PATIENCE));
                } else if self.stalled.is_some() {
                    backoff.snooze();
                }
            }
        })
    }

    /// Says whether it was the last.
    fn round(
        &mut self,
        registry: &Registry,
        process: &Process,
        memory: &mut Memory,
        sp: StackAddr,
    ) -> Result<bool, Error> {
        memory.check_no_unknown_stack()?;
        let Memory { threads, found_words, .. } = memory;
        let (carriers, joined) = registry.shared.carriers.snapshot();
        let fibers = self.of.fibers.lock();
        found_words.reserve();
        let reader = Reader {
            process,
            code: &self.code,
            pointers: self.pointers.as_ref(),
            fibers: &fibers,
            carriers: &carriers,
            found_words,
        };
        let outcome = Round::run(reader, threads, &mut self.plan, self.signal, sp);
        let first_fiber = fibers.from(StackAddr(0)).next();
        drop(fibers);

        // A thread that has attached since the snapshot may have been on a stack that it has mounted.
        let is_certain = || registry.shared.carriers.snapshot().1 == joined;
        let may_run_anywhere = |frame: &UnknownFrame| {
            self.of.may_run_anywhere.get().is_some_and(|it| it(frame.code, frame.is_running))
        };
        // An `attach` on such a stack leaves stale return addresses there.
        let has_stale_words = registry.shared.has_had_foreign_fiber.load(Relaxed);
        let mut frames = found_words.unknown_frames.clone();
        frames.retain(|it| (it.is_running || !has_stale_words) && !may_run_anywhere(it));
        // Only the first of each thread, since the search below is long.
        frames.dedup_by_key(|it| it.thread);
        // Any thread may go to a registered stack for a moment, to make a fiber there.
        let is_evidence =
            |it: &UnknownFrame| it.is_running || !registry.shared.stacks.seems_to_have(it.sp);
        if let Some(frame) = frames.into_iter().find(is_evidence).filter(|_| is_certain()) {
            memory.unknown_stack = Some((sys::thread_name(frame.thread), frame.thread, frame.sp));
        }
        self.collect(memory);
        memory.check_no_unknown_stack()?;
        match outcome? {
            Outcome::Complete { next_fiber } => {
                plant!(SkipAddedFibers => return Ok(true));
                let is_first = self.plan.next_fiber.is_none();
                self.plan.next_fiber =
                    if is_first { first_fiber.map(|it| it.low) } else { next_fiber };
                self.stalled = None;
                return Ok(self.plan.next_fiber.is_none());
            }
            Outcome::NeedsRoom | Outcome::OutOfTime => {}
            // Once the threads that start others are held, the list stands still.
            Outcome::Unsettled => self.plan.next_fiber = Some(StackAddr(0)),
            Outcome::Late { thread, why } => self.note_late(thread, why)?,
        }
        Ok(false)
    }

    /// Takes over what a round has seen, now that every thread runs again.
    fn collect(&mut self, Memory { threads, found_words, .. }: &mut Memory) {
        for &(stack, word) in found_words.all() {
            self.found.entry(stack).or_default().insert(word);
        }
        threads.retain(|thread| !thread.has_gone());
        for thread in threads {
            let stack = UnattachedStack::Thread(thread.id);
            for &word in thread.words_in_its_sleep(found_words) {
                self.found.entry(stack).or_default().insert(word);
            }
        }
    }

    fn note_late(&mut self, thread_id: i32, why: &'static str) -> Result<(), Error> {
        self.plan.patience = MOST_PATIENCE.min(2 * self.plan.patience);
        let (since, rounds) = self.stalled.get_or_insert((Instant::now(), 0));
        *rounds += 1;
        if !IS_MODEL && *rounds >= FEWEST_ROUNDS && since.elapsed() >= self.deadline {
            let (thread, deadline) = (sys::thread_name(thread_id), self.deadline);
            return Err(Error::ThreadNotExamined { thread, thread_id, deadline, why });
        }
        Ok(())
    }

    fn reports(&mut self, id: StackId) -> Vec<Report> {
        let report = |(stack, words): (_, BTreeSet<_>)| Report {
            stack: StackInfo {
                unattached: Some(stack),
                ..StackInfo::new(id, StackState::Unattached, None, 0)
            },
            found: Findings {
                frames: words.into_iter().map(Frame::Word).collect(),
                ..Findings::default()
            },
        };
        std::mem::take(&mut self.found).into_iter().map(report).collect()
    }
}

impl Memory {
    fn name(&mut self, registry: &Registry) -> Result<StackId, Error> {
        let name = self.name.take().map_or_else(|| Stack::empty(&registry.shared.stacks), Ok)?;
        Ok(self.name.insert(name).id())
    }

    /// Where there is one such stack there may be others, which are parked and so cannot be seen.
    fn check_no_unknown_stack(&self) -> Result<(), Error> {
        let error = |(thread, thread_id, sp)| Err(Error::UnknownStack { thread, thread_id, sp });
        self.unknown_stack.clone().map_or(Ok(()), error)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn late_thread_is_an_error_only_after_both_the_deadline_and_a_few_rounds() {
        let first_error = |deadline| {
            let code = CodeAddr(1)..CodeAddr(2);
            let mut survey = Survey::new(Arc::default(), code, None, Signal::deferred(), deadline);
            (1..100).find(|_| survey.note_late(0, "it is late").is_err())
        };
        assert_eq!([Duration::ZERO, Duration::MAX].map(first_error), [Some(FEWEST_ROUNDS), None]);
    }
}
