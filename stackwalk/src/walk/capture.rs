//! Conservative capture: answering a handshake for a carrier that reaches no safepoint.
//!
//! The walker suspends the thread, copies its registers and the live part of each stack on its
//! chain, clears its request and resumes it. The thread may be frozen inside the allocator, so the
//! copy goes into memory reserved beforehand and is scanned afterwards (rule 11).
//!
//! To the rest of the walk this is a handshake like any other. It does not come at a safepoint, so
//! the thread may have loaded an entry and not yet called it; that address is in the copy.

use crate::addr::{StackAddr, StackBounds};
use crate::error::Error;
use crate::id::Epoch;
use crate::registry::{Activity, CarrierRecord, PauseKind, Report, StackInfo};
use crate::signal::{Context, Signal};
use crate::sync::Arc;
use crate::unwind::{Search, StackCopy};
use crate::{signal, sys};
use std::ops::Range;
use std::time::{Duration, Instant};

/// Lets a walk reach, by signal, the carriers that do not answer it. Their stacks are then walked
/// conservatively, whichever [`Walker`](crate::Walker) was asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Interrupts {
    /// The signal that suspends a carrier.
    pub signal: Signal,
    /// How long a carrier has to reach a safepoint by itself. Ten milliseconds by default.
    pub patience: Duration,
}

impl Interrupts {
    /// The [`patience`](Self::patience) that `new` gives.
    pub const DEFAULT_PATIENCE: Duration = Duration::from_millis(10);

    /// Interrupts by `signal`, such as [`Signal::for_interrupts`].
    pub fn new(signal: Signal) -> Self {
        Self { signal, patience: Self::DEFAULT_PATIENCE }
    }
}

/// The copy of one suspended carrier. A walk reuses its memory for the next.
#[derive(Default)]
pub(crate) struct Capture {
    copy: StackCopy,
    /// The part of the copy that each stack of the chain has. The youngest's includes the registers.
    parts: Vec<Range<usize>>,
    /// The stacks that the walk had yet to see.
    unseen: Vec<StackInfo>,
}

#[must_use]
enum Outcome {
    Copied,
    /// It has answered by itself meanwhile.
    Answered,
    /// It is in a switch or a safepoint (rule 10).
    Declined,
    TooSmall {
        stacks: usize,
    },
}

impl Capture {
    /// Enough for most carriers to be suspended only once.
    const FIRST_STACKS: usize = 8;
    /// One of these is probably on a core. Asking them all each time would take a signal for each pair of carriers.
    const ASKED_AT_ONCE: usize = 16;
    const TIME_TO_MOVE_ON: Duration = Duration::from_micros(20);

    /// Tries to answer walk `epoch` for one of the carriers in `unanswered`: whichever stops first. It
    /// takes at most [`signal::ATTEMPT`] plus the copy. Gives whether it got any further.
    pub(crate) fn interrupt_one(
        &mut self,
        unanswered: &mut [Arc<CarrierRecord>],
        signal: Signal,
        epoch: Epoch,
        search: &Search,
    ) -> Result<bool, Error> {
        // So that those which always decline cannot stand in front of the others.
        unanswered.rotate_left(if unanswered.len() > Self::ASKED_AT_ONCE {
            Self::ASKED_AT_ONCE
        } else {
            1
        });
        let (carriers, threads): (Vec<_>, Vec<_>) = unanswered
            .iter()
            .filter_map(|carrier| Some((carrier, carrier.thread.as_ref()?)))
            .filter(|(_, thread)| !thread.is_caller())
            .take(Self::ASKED_AT_ONCE)
            .unzip();
        self.reserve(Self::FIRST_STACKS);

        let (index, suspended) =
            match signal::suspend_any(&threads, signal, Instant::now() + signal::ATTEMPT) {
                Ok(stopped) => stopped,
                Err(signal::Error::Os { call, cause }) => {
                    return Err(Error::Os { call, cause });
                }
                Err(_) => return Ok(false),
            };
        let (carrier, since) = (carriers[index], suspended.since());
        // SAFETY: the carrier's thread is suspended, with this context.
        let outcome = unsafe { self.copy(carrier, suspended.context(), epoch) };
        drop(suspended);
        carrier.report_pause(carrier.word.load(), PauseKind::Interrupt, since);

        match outcome {
            Outcome::Copied => carrier.registry.shared.carriers.deliver(epoch, self.scan(search)),
            Outcome::Answered => {}
            Outcome::Declined => {
                // Asked again at once, it would stop at the same instruction.
                sys::sleep(Self::TIME_TO_MOVE_ON);
                return Ok(false);
            }
            // With room to spare, since its stacks may grow before it stops again.
            Outcome::TooSmall { stacks } => self.reserve(2 * stacks),
        }
        Ok(true)
    }

    fn reserve(&mut self, stacks: usize) {
        self.copy.reserve();
        self.parts.clear();
        self.parts.reserve(stacks);
        self.unseen.clear();
        self.unseen.reserve(stacks);
    }

    /// Copies the carrier's chain and clears its request, or does neither. It does not allocate.
    ///
    /// # Safety
    /// The carrier's thread is suspended, and `context` holds its registers.
    unsafe fn copy(&mut self, carrier: &CarrierRecord, context: Context, epoch: Epoch) -> Outcome {
        if !carrier.word.load().owes_answer() {
            return Outcome::Answered;
        }
        // Between a mount and its switch, and between the switch back and the unmount, the chain is
        // whole but the thread is not on its top.
        if carrier.activity() != Activity::Running {
            return Outcome::Declined;
        }
        // SAFETY: the contracts are the same.
        let live = unsafe { Self::live_parts(carrier, context) };
        let Some(live) = live else { return Outcome::Declined };

        // SAFETY: the thread is suspended outside any mount, and an unmount shortens the chain in one store.
        let chain = unsafe { carrier.top().chain() };
        let stacks = chain.clone().count();
        if stacks > self.parts.capacity().min(self.unseen.capacity()) {
            return Outcome::TooSmall { stacks };
        }
        // SAFETY: each is the live part of a stack that the suspended thread has.
        let words = |part: StackBounds| unsafe { sys::words_in(part.low.0..part.high.0) };
        // SAFETY: it is suspended, and was running.
        let held = context.registers().chain(unsafe { carrier.loaded() }.iter().copied());
        self.parts.push(self.copy.append(held.chain(live.into_iter().flat_map(words)), &live));
        for slot in chain.skip(1) {
            // SAFETY: the chain is ours while its thread is suspended.
            let (registers, live) =
                (unsafe { slot.registers() }, StackBounds { low: slot.sp(), ..slot.bounds.get() });
            self.parts
                .push(self.copy.append(registers.iter().copied().chain(words(live)), &[live]));
        }
        if !self.copy.is_whole() {
            return Outcome::TooSmall { stacks };
        }
        // SAFETY: as above.
        let unseen = unsafe { carrier.unseen_stacks(epoch) };
        self.unseen.extend(unseen.map(|(_, stack)| StackInfo { interrupted: true, ..stack }));
        carrier.word.answer_for_suspended();
        Outcome::Copied
    }

    /// Those of the top of the chain, and of the alternate stack if a handler runs there. Gives `None` if the thread
    /// has switched to any other stack.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn live_parts(carrier: &CarrierRecord, context: Context) -> Option<[StackBounds; 2]> {
        let from = |youngest: StackAddr, bounds: StackBounds| StackBounds {
            low: youngest.max(bounds.low),
            ..bounds
        };
        let with_handler = |alternate: sys::SignalStack| {
            let sp = alternate.interrupted_at().next()?;
            let top = carrier.top_bounds_towards(StackAddr(sp.0.saturating_sub(Context::RED_ZONE)));
            let handler = StackBounds { low: alternate.frames.start, high: alternate.frames.end };
            Some([from(alternate.interrupted_in(top)?, top), handler])
        };
        // First, since an alternate stack may be a local variable of the top.
        if let Some(alternate) = context.signal_stack() {
            return with_handler(alternate);
        }
        let top = carrier.top_bounds_towards(context.lowest_live());
        let frames = top.contains(context.sp()).then(|| from(context.sp(), top))?;
        // SAFETY: they are those of the suspended thread.
        match unsafe { sys::SignalStack::disarmed_in(frames) } {
            Some(alternate) => with_handler(alternate),
            None => Some([from(context.lowest_live(), top), StackBounds::EMPTY]),
        }
    }

    fn scan(&self, search: &Search) -> Vec<Report> {
        let report = |&stack: &StackInfo| {
            let part = self.parts[self.parts.len() - 1 - stack.depth].clone();
            Report { stack, found: search.examine_copy(stack.id, &self.copy.words()[part]) }
        };
        self.unseen.iter().map(report).collect()
    }
}

mod tests {
    #![cfg(all(test, not(loom), target_os = "linux", target_arch = "x86_64"))]

    use super::*;
    use crate::walk::{DirtyStacks, WalkOptions};
    use crate::{CarrierId, CodeAddr, Registry, Walker};

    #[test]
    fn each_attempt_begins_with_carriers_that_the_last_did_not() {
        let (registry, search) =
            (Registry::new(), Search::new(CodeAddr(1)..CodeAddr(2), Walker::Precise));
        let first_of = |count| {
            // They are the caller's, so none is signalled.
            let mut late = Vec::from_iter(
                (0..count).map(|id| CarrierRecord::new(CarrierId(id as _), &registry)),
            );
            assert!(
                !Capture::default()
                    .interrupt_one(&mut late, Signal::deferred(), Epoch(1), &search)
                    .unwrap()
            );
            late[0].id.0 as usize
        };
        let most = Capture::ASKED_AT_ONCE;
        testkit::in_own_process(|| assert_eq!([most, most + 2].map(first_of), [1, most]));
    }

    #[test]
    fn chain_that_does_not_fit_is_not_copied_into_new_memory() {
        let (registry, options) =
            (Registry::new(), WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise));
        let capture = |record: &CarrierRecord| {
            let _walk = DirtyStacks::new(&registry).begin(&options, None).unwrap();
            let (mut capture, threads) = (Capture::default(), [record.thread.as_ref().unwrap()]);
            let suspend = || {
                signal::suspend_any(&threads, Signal::deferred(), Instant::now() + signal::ATTEMPT)
                    .ok()
            };
            let (_, suspended) = std::iter::repeat_with(suspend).flatten().next().unwrap();
            // SAFETY: its thread is suspended.
            let outcome = unsafe { capture.copy(record, suspended.context(), Epoch(1)) };
            (matches!(outcome, Outcome::TooSmall { stacks: 1 }), capture.parts.capacity())
        };
        let run = |_| {
            let record = crate::registry::current_record().unwrap();
            std::thread::scope(|scope| scope.spawn(|| capture(record)).join().unwrap())
        };
        testkit::in_own_process(|| assert_eq!(registry.attach(run).unwrap(), (true, 0)));
    }
}
