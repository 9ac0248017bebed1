//! The walker's side: `walk_all_stack_frames`.
//!
//! A walk has three stages, and can pause anywhere in them:
//!
//! 1. Every carrier answers a handshake with the frames of its chain.
//! 2. Only then, one pass over the slots claims and walks the parked stacks. A mounted one has been
//!    reported already, by a handshake or by the mount barrier.
//! 3. The carriers' reports go to the visitor.
//!
//! Whoever deals with a stack stamps its slot with the walk's epoch, so none is visited twice, and
//! no pass is needed to clear the stamps.

use super::capture::Capture;
use super::pass::Pass;
use super::visit::{Visitor, WalkOptions};
use crate::carrier::{
    ALL_STACKS, CarrierRecord, REQUESTED, Registry, Report, StackInfo, StackState, TIMED, blocking,
};
use crate::error::Error;
use crate::id::Epoch;
use crate::stack::{Backlog, Claim};
use crate::sync::{Arc, Backoff, scaled};
use crate::unwind::{Frame, Search};
use crate::{plant, signal, sys};
use std::fmt;
use std::ops::ControlFlow;
use std::time::Instant;

/// How much work, in stacks plus frames, is done between two looks at the clock.
const WORK_PER_CLOCK_READ: usize = scaled(128, 1);

impl Registry {
    /// Visits every stack, exactly once, without stopping the world.
    ///
    /// That is each carrier's own stack, also beneath a mounted continuation; every mounted, nested
    /// and parked continuation; and those in the middle of a mount or an unmount. Each is seen as it
    /// was at some moment of the call. A stack that gains its first frame or loses its last during
    /// the call is visited at most once.
    ///
    /// One walk is open at a time: this waits for any other, and gives a visitor that starts one
    /// [`Error::NestedWalk`].
    #[doc(alias = "walkAllStackFrames")]
    pub fn walk_all_stack_frames(
        &self,
        options: &WalkOptions,
        mut visitor: impl FnMut(&StackInfo, &[Frame]) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        blocking(|| Walk::of_all(self, options, 0)?.advance(None, &mut visitor).map(drop))
    }
}

/// How far a call took a [`Walk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Progress {
    /// Every stack in its scope has been visited.
    Finished,
    /// The time ran out, or the visitor stopped it. The next call goes on from here.
    Paused,
}

/// An open walk. It can move between threads, and other walks wait until it is dropped. If it is left
/// alone for the deadline of one that waits, that one fails with [`Error::WalkLeftOpen`].
pub struct Walk {
    pub(crate) registry: Registry,
    pub(crate) search: Search,
    pub(crate) epoch: Epoch,
    options: WalkOptions,
    /// Set in a walk of dirty stacks.
    backlog: Option<Arc<Backlog>>,
    opened: Instant,
    stage: Stage,
    frames: Vec<Frame>,
    capture: Capture,
}

enum Stage {
    Handshakes { unanswered: Vec<Arc<CarrierRecord>> },
    Slots(Pass),
    Reports(std::vec::IntoIter<Report>),
}

impl Walk {
    /// The caller is blocked.
    pub(super) fn of_all(
        registry: &Registry,
        options: &WalkOptions,
        flags: u64,
    ) -> Result<Self, Error> {
        let walk = Self::open(registry, options, flags | ALL_STACKS, None, None)?;
        Ok(walk.expect("it had no time limit"))
    }

    /// The caller is blocked.
    pub(super) fn open(
        registry: &Registry,
        options: &WalkOptions,
        flags: u64,
        backlog: Option<Arc<Backlog>>,
        until: Option<Instant>,
    ) -> Result<Option<Self>, Error> {
        if registry.refuses_walks() {
            return Err(Error::NestedWalk);
        }
        let search = options.search();
        let timed = if options.report_pauses { TIMED } else { 0 };
        let opened =
            registry.shared.carriers.open(&search, flags | timed, options.deadline, until)?;
        Ok(opened.map(|(epoch, unanswered)| Self {
            registry: registry.clone(),
            search,
            epoch,
            options: options.clone(),
            backlog,
            opened: Instant::now(),
            stage: Stage::Handshakes { unanswered },
            frames: Vec::new(),
            capture: Default::default(),
        }))
    }

    /// Waits until every carrier has answered, or until `until`. An attempt to interrupt a carrier can
    /// overrun that by two milliseconds.
    ///
    /// [`walk_all_stack_frames`](Self::walk_all_stack_frames) begins with this; call it first only
    /// to time the stages apart.
    pub fn await_handshakes(&mut self, until: Option<Instant>) -> Result<Progress, Error> {
        self.take_turn(|walk| walk.handshake(until))
    }

    /// Lets a walk that would wait for this one call `finish` instead, on its own thread and counted as
    /// blocked. `finish` should go on with this walk, until the time that it is given if any, and drop it
    /// once it ends. It gives false if it has not, to be called again shortly.
    pub fn when_awaited(
        &mut self,
        finish: impl Fn(Option<Instant>) -> bool + Send + Sync + 'static,
    ) {
        self.registry.shared.carriers.set_finisher(Arc::new(finish));
    }

    /// Runs `work` counted as blocked, and with the walk not counted as left alone.
    #[inline]
    fn take_turn<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        struct Turn<'a>(&'a mut Walk);
        impl Drop for Turn<'_> {
            fn drop(&mut self) {
                self.0.registry.shared.carriers.set_paused(true);
            }
        }
        self.registry.shared.carriers.set_paused(false);
        let turn = Turn(self);
        blocking(|| work(turn.0))
    }

    /// The caller is blocked.
    pub(crate) fn handshake(&mut self, until: Option<Instant>) -> Result<Progress, Error> {
        let Stage::Handshakes { unanswered } = &mut self.stage else {
            return Ok(Progress::Finished);
        };
        let (opened, deadline) = (self.opened, self.options.deadline);
        // A caller that will wait gets the whole deadline, however long ago a slice opened the walk.
        let waiting_since = if until.is_none() { Instant::now() } else { opened };
        let mut backoff = Backoff::default();
        loop {
            // Read before the words, so that a walker that was itself held up blames nobody.
            let now = Instant::now();
            unanswered.retain(|carrier| carrier.load_word().any(REQUESTED));
            if unanswered.is_empty() {
                self.stage = Stage::Slots(Pass::new(&self.registry, self.backlog.as_ref()));
                return Ok(Progress::Finished);
            }
            if let Some(interrupts) = self.options.interrupts
                && now - opened >= interrupts.patience
                && self.capture.interrupt_one(
                    unanswered,
                    interrupts.signal,
                    self.epoch,
                    &self.search,
                )?
            {
                match until {
                    Some(until) if now >= until => return Ok(Progress::Paused),
                    _ => continue,
                }
            }
            if now - waiting_since >= deadline {
                let (carrier, thread) = (unanswered[0].id, unanswered[0].thread_name.clone());
                let signal = self.options.interrupts.map(|it| it.signal.number());
                let id = unanswered[0].thread.as_ref().map(signal::Thread::id);
                let blocked_signal =
                    signal.filter(|&it| id.is_some_and(|id| sys::is_blocking(id, it)));
                return Err(Error::Unreachable { carrier, thread, deadline, blocked_signal });
            }
            if until.is_some_and(|until| now >= until) {
                return Ok(Progress::Paused);
            }
            backoff.snooze();
        }
    }

    /// Visits the stacks of this walk that have not been visited yet, as
    /// [`Registry::walk_all_stack_frames`] describes, until `until` if given. Once the carriers have
    /// answered, each call makes some progress however early `until` is.
    #[doc(alias = "walkAllStackFrames")]
    pub fn walk_all_stack_frames(
        &mut self,
        until: Option<Instant>,
        visitor: &mut impl Visitor,
    ) -> Result<Progress, Error> {
        self.take_turn(|walk| walk.advance(until, visitor))
    }

    /// The caller is blocked.
    pub(crate) fn advance(
        &mut self,
        until: Option<Instant>,
        visitor: &mut impl Visitor,
    ) -> Result<Progress, Error> {
        if self.handshake(until)? == Progress::Paused {
            return Ok(Progress::Paused);
        }
        Ok(self.registry.clone().refusing_walks(|| self.visit(until, visitor)))
    }

    fn visit(&mut self, until: Option<Instant>, visitor: &mut impl Visitor) -> Progress {
        let mut work = 0;
        while let Some(flow) = self.step(visitor) {
            work += 1 + self.frames.len();
            let look = work >= WORK_PER_CLOCK_READ;
            if flow.is_break() || look && until.is_some_and(|until| Instant::now() >= until) {
                return Progress::Paused;
            }
            work = if look { 0 } else { work };
        }
        Progress::Finished
    }

    /// Deals with one slot or report, unless none is left.
    fn step(&mut self, visitor: &mut impl Visitor) -> Option<ControlFlow<()>> {
        self.frames.clear();
        if let Stage::Slots(pass) = &mut self.stage {
            if let Some(index) = pass.next(&self.registry.shared.stacks, &self.search) {
                return Some(self.visit_slot(index, visitor));
            }
            // Each stack that the pass left to a barrier had been reported by the time it was left.
            self.stage = Stage::Reports(self.registry.shared.carriers.take_reports().into_iter());
        }
        let Stage::Reports(reports) = &mut self.stage else { return None };
        let Report { stack, frames } = reports.next()?;
        self.frames = frames;
        Some(visitor.stack(&stack, &self.frames))
    }

    fn visit_slot(&mut self, index: usize, visitor: &mut impl Visitor) -> ControlFlow<()> {
        plant!(SkipUnmounted => return ControlFlow::Continue(()));
        plant!(ReadDirtySetEarly => if !crate::planted::was_dirty(index) { return ControlFlow::Continue(()) });
        let Stage::Slots(pass) = &self.stage else {
            unreachable!("slots are visited in their stage")
        };
        let (stacks, only_dirty) = (&self.registry.shared.stacks, self.backlog.is_some());
        let slot = stacks.slot(index);
        // If it is not walked below, it has the flag.
        pass.forget(index);
        let mut divertible = false;
        let (id, walked) = match slot.claim(|| ()) {
            Claim::Mounted(id) => (id, false),
            Claim::Won(mut claim) => {
                let empty = !claim.word.has_frames();
                let walked = !empty && slot.seen() < self.epoch;
                if walked {
                    // SAFETY: the stack is parked, and we hold its claim.
                    unsafe {
                        self.registry.shared.diversions.apply_to_parked(slot);
                        divertible = self.search.collect(slot, &mut self.frames);
                    }
                    slot.first_sight(self.epoch);
                }
                if only_dirty && (walked || empty) && claim.word.is_dirty() {
                    claim.mark_clean(stacks);
                    pass.tell_others(index);
                }
                (claim.word.id(), walked)
            }
        };
        if walked {
            plant!(ClearDirtyOutsideClaim => stacks.mark_clean(slot.own_word()));
            let stack = StackInfo { divertible, ..StackInfo::new(id, StackState::Parked, None, 0) };
            return visitor.stack(&stack, &self.frames);
        }
        if only_dirty {
            visitor.superseded(id);
        }
        ControlFlow::Continue(())
    }
}

impl Drop for Walk {
    fn drop(&mut self) {
        self.registry.shared.carriers.close();
    }
}

impl fmt::Debug for Walk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walk").field("options", &self.options).finish_non_exhaustive()
    }
}
