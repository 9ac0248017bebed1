//! Erasing what a call of JIT code has left on the stack.
//!
//! A call that has returned leaves its return addresses below the stack pointer. A later frame with an unwritten buffer
//! covers them, and if it then parks, a conservative walk takes them for frames. No walker can tell them from those of
//! a call that is still under way, which may have been made by any means. But as the call returns they are sure to be
//! dead, so erasing them then is sound whatever else the stack does.
//!
//! ```text
//!   older   | the caller  |
//!           |-------------|  <- the stack pointer, once the call has returned
//!           |             |  } `first` words, which are passed over
//!           | address     |
//!           |             |  } at most `gap` words, or the trail has ended
//!   younger | address     |
//! ```
//!
//! A few calls search the dead stack, and learn those two distances. The rest only follow the trail.

use super::blocking::in_younger_frame;
use super::running::Running;
use crate::addr::{CodeAddr, StackAddr, WORD};
use crate::{arch, sys};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// How many of a function's first calls search.
const FIRST_SEARCHES: u8 = 16;
/// One in this many of a carrier's later calls does, for paths that those did not take. A search costs as much as
/// some hundreds of short calls. It is prime, so that a loop over several functions does not always pick the same one.
const SEARCH_PERIOD: u32 = 32_749;
/// How many words a search reads past the last address that it has found.
const SEARCH_GAP: usize = 512;
/// The longest gap that other calls cross.
const LONGEST_GAP: usize = 128;

/// The addresses to erase, in a form that no walk takes for one of them.
#[derive(Clone, Copy)]
pub struct Erasable {
    negated_start: usize,
    len: usize,
}

impl Erasable {
    /// Gives `None` under Valgrind, for which the dead stack is out of bounds.
    pub fn new(code: Range<CodeAddr>) -> Option<Self> {
        let (negated_start, len) = (code.start.0.wrapping_neg(), code.end.0 - code.start.0);
        (!sys::is_under_valgrind()).then_some(Self { negated_start, len })
    }
}

/// Where the calls of one function leave addresses. Relaxed: it is only a hint, and a race loses what one call has learnt.
#[derive(Default)]
pub struct Traces(AtomicU32);

/// All zeros asks for nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Plan {
    searches: u8,
    gap: u8,
    /// Zero if no address has been found.
    first: u16,
}

impl Plan {
    #[inline(always)]
    fn from_bits(bits: u32) -> Self {
        Self { searches: bits as u8, gap: (bits >> 8) as u8, first: (bits >> 16) as u16 }
    }

    fn bits(self) -> u32 {
        u32::from(self.searches) | u32::from(self.gap) << 8 | u32::from(self.first) << 16
    }

    /// A plan that also covers a trail which begins at `first` and has no gap longer than `gap`.
    fn covering(self, first: usize, gap: usize) -> Self {
        let known = if self.first == 0 { first } else { self.first.into() };
        // A call may leave either trail, and the later one must be in reach from where the earlier begins.
        let span = known.saturating_sub(first) + usize::from(self.gap);
        let gap = gap.max(span).max(first.saturating_sub(known));
        Self { first: known.min(first) as u16, gap: gap.min(LONGEST_GAP) as u8, ..self }
    }
}

impl Traces {
    /// The function has new code.
    pub fn forget(&self) {
        self.0.store(Plan { searches: FIRST_SEARCHES, ..Plan::default() }.bits(), Relaxed);
    }

    /// Runs `call`, which loads the function's address and calls it, and then erases the `code` addresses that it has
    /// left. It reaches no safepoint of its own.
    #[inline(always)]
    pub fn erased_after<R>(
        &self,
        running: Running<'_>,
        code: &Option<Erasable>,
        call: impl FnOnce() -> R,
    ) -> R {
        let (plan, calls_left) = (self.0.load(Relaxed), running.0.calls_until_a_search.get());
        running.0.calls_until_a_search.set(calls_left.wrapping_sub(1));
        if plan == 0 && calls_left != 0 {
            return call();
        }
        std::hint::cold_path();
        self.call_and_erase(running, code, call)
    }

    /// Every copy of an address lies in a younger frame than this one, and the registers are put back as it returns.
    #[inline(never)]
    fn call_and_erase<R>(
        &self,
        running: Running<'_>,
        code: &Option<Erasable>,
        call: impl FnOnce() -> R,
    ) -> R {
        let (plan, sp) = (Plan::from_bits(self.0.load(Relaxed)), arch::stack_pointer());
        let mut searches = plan.searches > 0 || running.0.calls_until_a_search.get() == u32::MAX;
        searches = searches && self.begin_search(running, code.is_some(), sp);
        // The stack may be on another carrier afterwards, but its bounds stay.
        let room = words_below(running, sp);
        if let (Some(code), true) = (*code, searches) {
            // Or this function would be blamed for what others have left.
            // SAFETY: the words lie on this stack.
            unsafe { erase_trail(code, 1..room, SEARCH_GAP) };
        }
        let result = in_younger_frame(call);
        let (first, gap) =
            if searches { (1, SEARCH_GAP) } else { (plan.first.into(), plan.gap.into()) };
        if let (Some(code), 1..) = (*code, first)
            // SAFETY: as above.
            && let Some((first, gap)) = unsafe { erase_trail(code, first..room, gap) }
            && searches
        {
            self.0
                .store(Plan::from_bits(self.0.load(Relaxed)).covering(first, gap).bits(), Relaxed);
        }
        result
    }

    /// Says whether there is to be one.
    #[cold]
    fn begin_search(&self, Running(record): Running<'_>, erases: bool, sp: StackAddr) -> bool {
        record.calls_until_a_search.set(SEARCH_PERIOD - 1);
        let plan = Plan::from_bits(self.0.load(Relaxed));
        if plan.searches > 0 {
            let searches = if erases { plan.searches - 1 } else { 0 };
            self.0.store(Plan { searches, ..plan }.bits(), Relaxed);
        }
        // An alternate stack may be a local variable, with live frames just below it.
        if !erases || sys::SignalStack::of_caller(sp).is_some() {
            return false;
        }
        // Asking grows the bounds of a foreign fiber.
        record.is_running_at(StackAddr(sp.0.saturating_sub(SEARCH_GAP * WORD)));
        true
    }
}

/// The last page is left out, since bounds are often given with their guard. A foreign fiber's have been probed.
#[inline]
fn words_below(Running(record): Running<'_>, sp: StackAddr) -> usize {
    let (bounds, guard) = (
        record.top().bounds.get(),
        if record.foreign_top().is_some() { 0 } else { sys::PROBE_STEP },
    );
    if bounds.contains(sp) { (sp.0 - bounds.low.0).saturating_sub(guard) / WORD } else { 0 }
}

/// Zeroes the addresses among the words that are `depths` below the stack pointer, until more than `gap` in a row have had none.
/// Gives the depth of the first, and the longest gap up to [`LONGEST_GAP`] that the trail begins with.
///
/// # Safety
/// Those words are on the running stack. The caller makes calls, so it has no red zone.
#[inline(always)]
unsafe fn erase_trail(code: Erasable, depths: Range<usize>, gap: usize) -> Option<(usize, usize)> {
    let sp = arch::stack_pointer();
    let (mut depth, mut last, mut first, mut longest, mut is_close) =
        (depths.start, depths.start, 0, 0, true);
    while depth < depths.end && depth <= last + gap {
        // SAFETY: nothing lives there.
        if unsafe { arch::zero_if_within(sp.0 - depth * WORD, code.negated_start, code.len) } {
            if first == 0 {
                first = depth;
            } else if is_close {
                is_close = depth - last <= LONGEST_GAP;
                longest = if is_close && depth - last > longest { depth - last } else { longest };
            }
            last = depth;
        }
        depth += 1;
    }
    if first == 0 { None } else { Some((first, longest)) }
}

mod tests {
    #![cfg(all(test, not(loom), target_os = "linux", target_arch = "x86_64"))]

    use super::*;
    use crate::Registry;

    /// An address that nothing else in the process holds.
    const CODE: usize = 0x5eed_0000_0000;

    fn code() -> Option<Erasable> {
        Erasable::new(CodeAddr(CODE)..CodeAddr(CODE + 1))
    }

    fn running(work: impl FnOnce(Running<'_>)) {
        Registry::new().attach(|_| work(Running::here().unwrap())).unwrap();
    }

    #[test]
    fn plan_keeps_each_of_its_fields_in_its_bits() {
        let plan = Plan { searches: 0x12, gap: 0x34, first: 0x5678 };
        assert!(Plan::from_bits(plan.bits()) == plan);
    }

    #[test]
    fn plan_that_covers_two_trails_reaches_the_later_from_the_earlier() {
        let covering = |first, gap| {
            let plan = Plan { searches: 0, gap: 5, first: 50 }.covering(first, gap);
            (plan.first, plan.gap)
        };
        assert_eq!(
            [covering(40, 1), covering(70, 1), covering(50, 9)],
            [(40, 15), (50, 20), (50, 9)]
        );
    }

    #[test]
    fn first_calls_of_new_code_search_and_then_one_in_each_period() {
        let (first, period) = (u32::from(FIRST_SEARCHES), SEARCH_PERIOD);
        for has_trail in [false, true] {
            running(|running| {
                let traces = Traces::default();
                traces.forget();
                if has_trail {
                    traces
                        .0
                        .update(Relaxed, Relaxed, |it| Plan::from_bits(it).covering(100, 1).bits());
                }
                let searches = |_: &u32| {
                    traces.erased_after(running, &code(), || ());
                    running.0.calls_until_a_search.get() == period - 1
                };
                let expected = Vec::from_iter((0..first).chain([first - 1 + period]));
                assert_eq!(Vec::from_iter((0..period + 2 * first).filter(searches)), expected);
            });
        }
    }

    #[test]
    fn nothing_is_searched_where_nothing_may_be_erased_nor_in_the_last_page() {
        running(|running| {
            let (traces, sp) = (Traces::default(), arch::stack_pointer());
            traces.forget();
            assert!(!traces.begin_search(running, false, sp));
            assert_eq!(traces.0.load(Relaxed), 0);
            let lowest = sp.0 - words_below(running, sp) * WORD;
            assert_eq!(lowest, running.0.top().bounds.get().low.0 + sys::PROBE_STEP);
        });
    }

    /// Puts an address at each of the depths that are `planted`, and gives the trail and the addresses that are left. All
    /// depths count from far below the frames that this function's own calls make.
    #[inline(never)]
    fn erase(planted: &[usize], end: usize, gap: usize) -> (Option<(usize, usize)>, Vec<usize>) {
        const FAR: usize = 4096;
        let sp = arch::stack_pointer().0;
        let place = |depth| sp - (FAR + depth) * WORD;
        // SAFETY: those words are on this thread's stack, and dead.
        unsafe {
            (0..1000).for_each(|it| {
                arch::write_word(place(it), CODE * usize::from(planted.contains(&it)))
            });
            let trail = erase_trail(code().unwrap(), FAR..FAR + end, gap);
            let left = planted.iter().copied().filter(|&it| arch::read_word(place(it)) != 0);
            (trail.map(|(first, gap)| (first - FAR, gap)), left.collect())
        }
    }

    #[test]
    fn trail_is_erased_as_far_as_its_first_long_gap_and_is_measured() {
        assert_eq!(erase(&[], 900, 40), (None, vec![]));
        assert_eq!(erase(&[5, 15, 45, 50], 900, 40), (Some((5, 30)), vec![]));
        assert_eq!(erase(&[5, 15, 56], 900, 40), (Some((5, 10)), vec![56]));
        assert_eq!(erase(&[5, 20], 20, 40), (Some((5, 0)), vec![20]));
        assert_eq!(erase(&[5, 5 + LONGEST_GAP], 900, 300), (Some((5, LONGEST_GAP)), vec![]));
        assert_eq!(erase(&[5, 15, 300, 400], 900, 300), (Some((5, 10)), vec![]));
    }

    #[test]
    fn foreign_fiber_grows_by_whole_pages_as_far_as_a_search_may_read() {
        let grow = |running: Running<'_>| {
            let low = running.0.top().bounds.get().low;
            assert!(low.0.is_multiple_of(sys::PROBE_STEP));
            assert_eq!(running.0.top_bounds_towards(low).low, low);
            assert!(Traces::default().begin_search(
                running,
                true,
                StackAddr(low.0 + (SEARCH_GAP - 1) * WORD)
            ));
            assert!(running.0.top().bounds.get().low < low);
        };
        corosensei::Coroutine::<(), (), ()>::new(move |_, ()| running(grow)).resume(());
    }
}
