//! The walker's side: `walk_all_stack_frames`.
//!
//! A walk has three stages, and can pause anywhere in them:
//!
//! 1. Every carrier answers a handshake with the frames of its chain. Any unattached stacks are read next.
//! 2. Only then, one pass over the slots claims and walks the parked stacks. A mounted one has been
//!    reported already, by a handshake or by the mount barrier.
//! 3. The carriers' reports go to the visitor.
//!
//! Whoever deals with a stack stamps its slot with the walk's epoch, so none is visited twice, and
//! no pass is needed to clear the stamps.

use super::capture::Capture;
use super::part::{Part, Visit};
use super::pass::{Opening, Pass, Scope};
use super::visit::{Visitor, WalkOptions};
use crate::call::Watch;
use crate::error::Error;
use crate::registry::{Asking, CarrierRecord, Demands, Registry, StackInfo, Stopwatch};
use crate::registry::{refuses_walks, refusing_walks};
use crate::sync::{Arc, Backoff, scaled, thread};
use crate::thread::blocking_undisturbed;
use crate::unattached::Survey;
use crate::unwind::{Frame, Search};
use crate::{signal, sys};
use std::fmt;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

/// How much work, in stacks plus frames, is done between two chances to pause.
const WORK_PER_BREAK: usize = scaled(128, 1);

/// About the shortest nap that a kernel gives.
const LONGEST_SPIN: Duration = Duration::from_micros(50);

/// No step of the wait for the carriers takes longer, unless the walker itself is held up.
const LONGEST_STEP: Duration = Duration::from_millis(20);
/// How many slices must have found a carrier late, however far apart they were.
const FEWEST_SLICES: u32 = 4;

impl Registry {
    /// Visits every stack, exactly once, without stopping the world.
    ///
    /// That is each carrier's own stack, also while it has a continuation mounted; every mounted, nested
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
        blocking_undisturbed(|| {
            Walk::of_all(self, options, false)?.advance(None, &mut visitor).map(drop)
        })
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
    pub(crate) opening: Arc<Opening>,
    options: WalkOptions,
    opened: Instant,
    /// How long it has been open, for a caller that takes it in slices.
    age: Stopwatch,
    stage: Stage,
    capture: Capture,
    /// Why the system lets nobody be interrupted. The carriers may still answer by themselves.
    refusal: Option<Error>,
    /// Absent until the handshake has begun.
    calls: Option<Watch>,
    survey: Option<Box<Survey>>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "there is one for each walk, and a box would cost it time"
)]
enum Stage {
    Handshakes { asking: Asking, scope: Scope },
    Visits(Part),
}

impl Walk {
    /// The caller is blocked.
    pub(super) fn of_all(
        registry: &Registry,
        options: &WalkOptions,
        stop: bool,
    ) -> Result<Self, Error> {
        let demands = Demands { all_stacks: true, stop, ..Demands::default() };
        let walk = Self::open(registry, options, options.search(), demands, Scope::ALL, None)?;
        Ok(walk.expect("it had no time limit"))
    }

    /// The caller is blocked.
    pub(crate) fn open(
        registry: &Registry,
        options: &WalkOptions,
        search: Search,
        mut demands: Demands,
        scope: Scope,
        until: Option<Instant>,
    ) -> Result<Option<Self>, Error> {
        if refuses_walks(registry) {
            return Err(Error::NestedWalk);
        }
        let mut options = options.clone();
        if options.deadline == WalkOptions::INHERITED_DEADLINE {
            options.deadline = registry.deadline();
        }
        demands.report_pauses = options.report_pauses;
        demands.make_way = options.make_way_after.is_some() && !demands.stop && until.is_none();
        let opened = registry.shared.carriers.open(
            &search,
            registry.editor(),
            demands,
            options.deadline,
            until,
        )?;
        let signal = options.interrupts.map_or(signal::Signal::deferred(), |it| it.signal);
        let survey = |of| {
            Box::new(Survey::new(
                of,
                options.code.clone(),
                options.pointers.clone(),
                signal,
                options.deadline,
            ))
        };
        let survey = options.unattached.clone().map(survey);
        Ok(opened.map(|(epoch, asking)| Self {
            survey,
            opening: Arc::new(Opening { registry: registry.clone(), search, epoch }),
            options,
            opened: Instant::now(),
            age: Stopwatch::start(),
            stage: Stage::Handshakes { asking, scope },
            capture: Default::default(),
            calls: None,
            refusal: None,
        }))
    }

    /// Its pass, once every carrier has answered.
    pub(crate) fn pass(&self) -> Option<Arc<Pass>> {
        let Stage::Visits(part) = &self.stage else { return None };
        Some(part.pass.clone())
    }

    /// Announces the walk to the carriers that have yet to hear of it, and reads the blocked ones, until `until`.
    fn ask_carriers(&mut self, until: Option<Instant>) -> Progress {
        let Stage::Handshakes { asking, .. } = &mut self.stage else { return Progress::Finished };
        if !asking.has_asked_all {
            self.opening.registry.shared.carriers.ask_more(&self.opening.search, until, asking);
            // The last to be asked has as long to answer as the first.
            (self.opened, self.age) = (Instant::now(), Stopwatch::start());
        }
        if asking.has_asked_all { Progress::Finished } else { Progress::Paused }
    }

    /// Waits until every carrier has answered, or until `until`. An attempt to interrupt a carrier can
    /// overrun that by two milliseconds.
    ///
    /// [`walk_all_stack_frames`](Self::walk_all_stack_frames) begins with this; call it first only
    /// to time the stages apart.
    pub fn await_handshakes(&mut self, until: Option<Instant>) -> Result<Progress, Error> {
        self.await_handshakes_within(until, until)
    }

    /// The same, with one limit for waiting, and another for reading the threads that need no wait.
    pub fn await_handshakes_within(
        &mut self,
        waiting: Option<Instant>,
        working: Option<Instant>,
    ) -> Result<Progress, Error> {
        self.take_turn(|walk| walk.handshake_within(waiting, working))
    }

    /// Lets a walk that would wait for this one call `finish` instead, on its own thread and counted as
    /// blocked. `finish` should go on with this walk, until the time that it is given if any, and drop it
    /// once it ends. It gives false if it has not, to be called again shortly.
    pub fn when_awaited(
        &mut self,
        finish: impl Fn(Option<Instant>) -> bool + Send + Sync + 'static,
    ) {
        self.opening.registry.shared.carriers.set_finisher(Arc::new(finish));
    }

    /// Runs `work` counted as blocked, and with the walk not counted as left alone.
    #[inline]
    pub(super) fn take_turn<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        struct Turn<'a>(&'a mut Walk);
        impl Drop for Turn<'_> {
            fn drop(&mut self) {
                self.0.opening.registry.shared.carriers.set_paused(true);
            }
        }
        self.opening.registry.shared.carriers.set_paused(false);
        let turn = Turn(self);
        blocking_undisturbed(|| work(turn.0))
    }

    /// The caller is blocked.
    pub(crate) fn handshake(&mut self, until: Option<Instant>) -> Result<Progress, Error> {
        self.handshake_within(until, until)
    }

    fn handshake_within(
        &mut self,
        until: Option<Instant>,
        working: Option<Instant>,
    ) -> Result<Progress, Error> {
        if self.ask_carriers(working) == Progress::Paused {
            return Ok(Progress::Paused);
        }
        let Stage::Handshakes { asking: Asking { unanswered, .. }, scope } = &mut self.stage else {
            return Ok(Progress::Finished);
        };
        // A call has no roots, and holds only code.
        if self.calls.is_none() && !self.options.code.is_empty() {
            self.calls =
                Some(Watch::begin(&self.opening.registry.shared.calls, self.opening.epoch)?);
        }
        let (opened, deadline) = (self.opened, self.options.deadline);
        // A caller that will wait gets the whole deadline, however long ago a slice opened the walk.
        let mut own_wait = Stopwatch::start();
        let mut make_way_after = self.options.make_way_after.filter(|_| until.is_none());
        let (mut backoff, mut is_given_way) = (Backoff::default(), false);
        loop {
            // Read before the words, so that a walker that was itself held up blames nobody.
            let now = Instant::now();
            let waited = match until {
                None => own_wait.read(LONGEST_STEP),
                Some(_) => self.age.read(deadline / FEWEST_SLICES),
            };
            unanswered.retain(|carrier| carrier.word.load().owes_answer());
            if unanswered.is_empty() {
                if let Some(calls) = &mut self.calls
                    && self.opening.report_calls(calls, &self.options, opened, until)
                        == Progress::Paused
                {
                    return Ok(Progress::Paused);
                }
                if let Some(survey) = &mut self.survey {
                    let Some(reports) = survey.advance(&self.opening.registry, until, working)?
                    else {
                        return Ok(Progress::Paused);
                    };
                    self.opening.registry.shared.carriers.deliver(self.opening.epoch, reports);
                }
                let pass = Pass::new(self.opening.clone(), std::mem::take(scope));
                self.stage = Stage::Visits(Part::new(Arc::new(pass)));
                return Ok(Progress::Finished);
            }
            if make_way_after.take_if(|grace| waited >= *grace).is_some() {
                is_given_way = self.opening.registry.shared.carriers.make_way.ask(unanswered);
            }
            if let Some(interrupts) = self.options.interrupts
                && now - opened >= interrupts.patience
                && self.refusal.is_none()
                && (self.capture)
                    .interrupt_one(
                        unanswered,
                        interrupts.signal,
                        self.opening.epoch,
                        &self.opening.search,
                    )
                    .unwrap_or_else(|error| self.refusal.replace(error).is_some())
            {
                match until {
                    Some(until) if now >= until => return Ok(Progress::Paused),
                    _ => continue,
                }
            }
            if waited >= deadline {
                return Err(self
                    .refusal
                    .take()
                    .unwrap_or_else(|| unanswered[0].unreachable(&self.options)));
            }
            if until.is_some_and(|until| now >= until) {
                return Ok(Progress::Paused);
            }
            // One that this thread has displaced hands the core straight back. After a nap it could be in use.
            if std::mem::take(&mut is_given_way) {
                thread::yield_now();
            }
            // A nap would let that one answer unasked, and keep the core.
            match make_way_after {
                Some(grace) if grace <= LONGEST_SPIN => std::hint::spin_loop(),
                _ => backoff.snooze(),
            }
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
        let is_time_up = || until.is_some_and(|until| Instant::now() >= until);
        Ok(self.with_part(|part, _| part.visit(visitor, is_time_up)))
    }

    /// Runs `work`, which calls a visitor, with this thread refusing walks. Every carrier has answered.
    pub(super) fn with_part<R>(&mut self, work: impl FnOnce(&mut Part, &Registry) -> R) -> R {
        let Stage::Visits(part) = &mut self.stage else { unreachable!("the handshakes are over") };
        let registry = &self.opening.registry;
        refusing_walks(registry, || work(part, registry))
    }
}

impl CarrierRecord {
    fn unreachable(&self, options: &WalkOptions) -> Error {
        let thread_id = self.thread.as_ref().map_or(0, signal::Thread::id);
        let signal = options.interrupts.map(|it| it.signal.0);
        Error::Unreachable {
            carrier: self.id,
            thread: sys::thread_name(thread_id),
            thread_id,
            deadline: options.deadline,
            blocked_signal: signal.filter(|it| it.is_blocked_by(thread_id)).map(|it| it.number()),
        }
    }
}

impl Part {
    /// Asks `should_pause` at each break.
    pub(super) fn visit(
        &mut self,
        visitor: &mut impl Visitor,
        mut should_pause: impl FnMut() -> bool,
    ) -> Progress {
        let mut work = 0;
        while let Some(visit) = self.step() {
            let flow = self.tell(&visit, visitor);
            work += 1 + self.found.frames.len();
            let is_break = work >= WORK_PER_BREAK;
            if flow.is_break() || is_break && should_pause() {
                return Progress::Paused;
            }
            work = if is_break { 0 } else { work };
        }
        Progress::Finished
    }

    #[inline]
    pub(crate) fn tell(
        &self,
        visit: &Visit,
        visitor: &mut (impl Visitor + ?Sized),
    ) -> ControlFlow<()> {
        match visit {
            Visit::Stack(stack) => return visitor.stack(stack, &self.found.frames),
            Visit::Superseded(current) => visitor.superseded(*current),
            Visit::Nothing => {}
        }
        ControlFlow::Continue(())
    }
}

impl fmt::Debug for Walk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walk").field("options", &self.options).finish_non_exhaustive()
    }
}
