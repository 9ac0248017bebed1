//! Conservative capture: answering a handshake for a carrier that reaches no safepoint.
//!
//! The walker suspends the thread, copies its registers and the live part of each stack on its
//! chain, clears its request and resumes it. The thread may be frozen inside the allocator, so the
//! copy goes into memory reserved beforehand and is scanned afterwards (rule 11).
//!
//! To the rest of the walk this is a handshake like any other. It does not come at a safepoint, so
//! the thread may have loaded an entry and not yet called it; that address is in the copy.

use crate::addr::WORD;
use crate::error::Error;
use crate::id::Epoch;
use crate::registry::{Activity, CarrierRecord, PauseKind, REQUESTED, Report, StackInfo};
use crate::signal::{Context, Signal};
use crate::stack::Slot;
use crate::sync::Arc;
use crate::sync::Ordering::Relaxed;
use crate::unwind::Search;
use crate::{arch, signal};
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
    words: Vec<usize>,
    /// Each stack's part of `words`. The youngest's includes the registers.
    stacks: Vec<(StackInfo, Range<usize>)>,
}

#[must_use]
enum Outcome {
    Copied,
    /// It has answered by itself meanwhile.
    Answered,
    /// It is in a switch or a safepoint (rule 10).
    Declined,
    TooSmall {
        words: usize,
        stacks: usize,
    },
}

impl Capture {
    /// Enough for most carriers to be suspended only once.
    const FIRST_WORDS: usize = 4096;
    const FIRST_STACKS: usize = 8;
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
        // So that one that always declines cannot stand in front of the others.
        unanswered.rotate_left(1);
        let (carriers, threads): (Vec<_>, Vec<_>) = unanswered
            .iter()
            .filter_map(|carrier| Some((carrier, carrier.thread.as_ref()?)))
            .filter(|(_, thread)| !thread.is_caller())
            .unzip();
        self.reserve(Self::FIRST_WORDS, Self::FIRST_STACKS);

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
        carrier.report_pause(carrier.load_word(), PauseKind::Interrupt, since);

        match outcome {
            Outcome::Copied => carrier.registry.shared.carriers.deliver(epoch, self.scan(search)),
            Outcome::Answered => {}
            Outcome::Declined => {
                // Asked again at once, it would stop at the same instruction.
                std::thread::sleep(Self::TIME_TO_MOVE_ON);
                return Ok(false);
            }
            // With room to spare, since its stacks may grow before it stops again.
            Outcome::TooSmall { words, stacks } => self.reserve(2 * words, 2 * stacks),
        }
        Ok(true)
    }

    fn reserve(&mut self, words: usize, stacks: usize) {
        self.words.clear();
        self.words.reserve(words);
        self.stacks.clear();
        self.stacks.reserve(stacks);
    }

    /// Copies the carrier's chain and clears its request, or does neither. It does not allocate.
    ///
    /// # Safety
    /// The carrier's thread is suspended, and `context` holds its registers.
    unsafe fn copy(&mut self, carrier: &CarrierRecord, context: Context, epoch: Epoch) -> Outcome {
        let sp = context.sp();
        if !carrier.load_word().any(REQUESTED) {
            return Outcome::Answered;
        }
        // Between a mount and its switch, and between the switch back and the unmount, the chain is
        // whole but the thread is not on its top.
        if carrier.activity() != Activity::Running {
            return Outcome::Declined;
        }
        let beneath = context.lowest_live();
        let top_bounds = carrier.top_bounds_towards(beneath);
        if !top_bounds.contains(sp) {
            return Outcome::Declined;
        }
        let live_words = |slot: &Slot| {
            let bounds = slot.bounds.get();
            let (youngest, registers) = match std::ptr::eq(slot, carrier.top()) {
                true => (beneath.max(top_bounds.low).0, &[][..]),
                // SAFETY: the chain is ours while its thread is suspended.
                false => (slot.sp().0, unsafe { slot.registers() }),
            };
            let stack = youngest.next_multiple_of(WORD)..bounds.high.0 & !(WORD - 1);
            let registers = registers.as_ptr_range();
            let registers = registers.start.expose_provenance()..registers.end.addr();
            registers.step_by(WORD).chain(stack.step_by(WORD))
        };

        // SAFETY: the thread is suspended outside any mount, and an unmount shortens the chain in one store.
        let chain = unsafe { carrier.top().chain() };
        let stacks = chain.clone().count();
        let words = context.registers().count()
            + chain.map(|slot| live_words(slot).size_hint().0).sum::<usize>();
        if words > self.words.capacity() || stacks > self.stacks.capacity() {
            return Outcome::TooSmall { words, stacks };
        }

        self.words.extend(context.registers());
        let mut start = 0;
        // SAFETY: as above.
        for (slot, stack) in unsafe { carrier.unseen_stacks(epoch) } {
            // SAFETY: these are the aligned words of a mounted stack's registers and live part.
            self.words.extend(live_words(slot).map(|addr| unsafe { arch::read_word(addr) }));
            self.stacks.push((StackInfo { interrupted: true, ..stack }, start..self.words.len()));
            start = self.words.len();
        }
        // Relaxed: suspending has shown us the carrier's dirty bits, and resuming shows it this and
        // every retirement before the walk.
        carrier.word.fetch_and(!REQUESTED, Relaxed);
        Outcome::Copied
    }

    fn scan(&self, search: &Search) -> Vec<Report> {
        let report = |(stack, part): &(StackInfo, Range<usize>)| Report {
            stack: *stack,
            found: search.examine_copy(stack.id, &self.words[part.clone()]),
        };
        self.stacks.iter().map(report).collect()
    }
}
