//! The words of one thread or fiber that point into the code, or that may be [`Pointers`].
//!
//! | the thread's stack pointer is on | what is read, beside its registers |
//! | --- | --- |
//! | its own stack | that, from the stack pointer on |
//! | an added fiber, or a stack that it has mounted | all of its own stack, since nobody knows where that was left |
//! | its alternate signal stack | the handler's frames, and all of its own stack |
//! | a stack that it has mounted, and it is blocked | that too, and the frames that are younger than its block |
//! | anything else | all of its own stack, and what may be the frames at the stack pointer |
//!
//! A frame of the code on such an unknown stack ends all freeing. Nobody knows where that stack ends,
//! and the memory beyond it may hold other stacks' return addresses, so only the words that are surely its own are evidence.

use super::Fibers;
use crate::addr::{CodeAddr, StackAddr, StackBounds, WORD};
use crate::arch;
use crate::registry::{Activity, CarrierRecord, UnattachedStack};
use crate::sync::Arc;
use crate::sys::{self, Context, OwnStack, Process, Refused, Sleeper, Suspension, ThreadHandle};
use crate::unwind::Pointers;
use std::ops::Range;

/// How many a round notes. One is enough, unless its code may run anywhere.
const MOST_UNKNOWN_FRAMES: usize = 1024;
/// So many zeros in a row are taken for the unused end of the next stack.
const WORDS_OF_A_GAP: usize = 256;

/// What a round has found. Only `reserve` allocates.
#[derive(Default)]
pub(super) struct FoundWords {
    words: Vec<(UnattachedStack, CodeAddr)>,
    has_overflowed: bool,
    pub(super) unknown_frames: Vec<UnknownFrame>,
}

/// A frame of the code that was on an unknown stack.
#[derive(Clone, Copy)]
pub(super) struct UnknownFrame {
    pub(super) thread: i32,
    pub(super) sp: StackAddr,
    pub(super) code: CodeAddr,
    /// Whether the thread was running it. Otherwise it is a return address, which may be another stack's.
    pub(super) is_running: bool,
}

impl FoundWords {
    /// Empties it. If it was not whole, it makes more room.
    pub(super) fn reserve(&mut self) {
        self.unknown_frames.clear();
        self.unknown_frames.reserve(MOST_UNKNOWN_FRAMES);
        let wanted = self.words.capacity() * if self.has_overflowed { 4 } else { 1 };
        self.words.clear();
        self.words.reserve(wanted.max(1024));
        self.has_overflowed = false;
    }

    pub(super) fn is_whole(&self) -> bool {
        !self.has_overflowed
    }

    pub(super) fn all(&self) -> &[(UnattachedStack, CodeAddr)] {
        &self.words
    }

    pub(super) fn len(&self) -> usize {
        self.words.len()
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.words.truncate(len);
    }

    fn push(&mut self, stack: UnattachedStack, word: CodeAddr) {
        if self.words.len() < self.words.capacity() {
            self.words.push((stack, word));
        } else {
            self.has_overflowed = true;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(super) enum Reading {
    Whole,
    Partial,
}

/// The stack that a thread is running on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Own,
    /// One that is read as a fiber or by the carriers' protocol, or that has been read already.
    Known,
    /// One that a running carrier has not mounted, and so only visits. Boost.Context does that to make a fiber.
    Visited,
    /// That of a sleeping carrier, whose record cannot be read. It may be mounted, or a signal handler's.
    Uncertain,
    Unknown,
}

pub(super) struct Reader<'a> {
    pub(super) process: &'a Process,
    pub(super) code: &'a Range<CodeAddr>,
    pub(super) pointers: Option<&'a Pointers>,
    pub(super) fibers: &'a Fibers,
    pub(super) carriers: &'a [Arc<CarrierRecord>],
    pub(super) found_words: &'a mut FoundWords,
}

impl Reader<'_> {
    /// Reads the calling thread, whose frames end at `sp` and hold its registers. Gives its id. No thread is suspended.
    pub(super) fn read_caller(&mut self, sp: StackAddr) -> Result<i32, Refused> {
        let (id, own) = self.process.caller()?;
        let handler = sys::SignalStack::of_caller(sp).map(|it| it.frames);
        let is_known = self.read_handler(id, handler) || self.fibers.contain(sp);
        let is_known = is_known || self.has_hidden_handler(own, sp);
        // SAFETY: the thread is this one.
        let place = Self::place(own, sp, is_known, || unsafe { self.place_of_carrier(id, sp) });
        self.read_stacks(id, own, place, sp, None);
        // SAFETY: as above.
        unsafe { self.read_since_blocking(id, sp) };
        Ok(id)
    }

    pub(super) fn read_suspended(
        &mut self,
        thread: &ThreadHandle,
        known: &mut OwnStack,
        suspension: &Suspension,
    ) -> Reading {
        let context = suspension.stopped().expect("it has stopped").context;
        let (id, sp) = (thread.id(), suspension.sp());
        let handler = context.signal_stack().map(|it| it.frames);
        let is_known = self.read_handler(id, handler) || self.fibers.contain(sp);
        let find = |sp| self.process.own_stack(thread, Some(suspension), known, sp);
        let Some((own, is_known)) = self.own_stack(sp, is_known, find) else {
            return Reading::Partial;
        };
        for word in context.registers() {
            let mut word = [word];
            sys::mark_defined(&mut word);
            self.note(UnattachedStack::Thread(id), &word);
        }
        // SAFETY: the thread is suspended.
        let place = Self::place(own, sp, is_known, || unsafe { self.place_of_carrier(id, sp) });
        self.read_stacks(id, own, place, sp, Some(context.pc()));
        // SAFETY: as above.
        unsafe { self.read_since_blocking(id, sp) };
        self.completeness()
    }

    /// The thread may wake meanwhile, and even exit. What was read then means nothing.
    pub(super) fn read_sleeper(
        &mut self,
        thread: &ThreadHandle,
        known: &mut OwnStack,
        &Sleeper { sp, pc, ref arguments, .. }: &Sleeper,
        is_masked: bool,
    ) -> Reading {
        let (id, is_known) = (thread.id(), self.fibers.contain(sp));
        let own =
            self.own_stack(sp, is_known, |sp| self.process.own_stack(thread, None, known, sp));
        let Some((own, is_known)) = own else { return Reading::Partial };
        let place = Self::place(own, sp, is_known, || self.carrier(id).map(|_| Place::Uncertain));
        // It may be an alternate stack, which only a signal shows.
        if place == Place::Unknown && !is_masked {
            return Reading::Partial;
        }
        self.note(UnattachedStack::Thread(id), arguments);
        self.note(UnattachedStack::Thread(id), &[pc.0]);
        self.read_stacks(id, own, place, sp, Some(pc));
        self.completeness()
    }

    /// No thread runs.
    pub(super) fn read_fiber(&mut self, memory: StackBounds) {
        self.read_all(UnattachedStack::Fiber(memory.low), memory);
    }

    fn completeness(&self) -> Reading {
        if self.found_words.is_whole() { Reading::Whole } else { Reading::Partial }
    }

    /// Gives as much of a thread's own stack as may be live, and whether `sp` is known to be on another. `find` may leave
    /// out what lies below the address that it is given.
    fn own_stack(
        &self,
        sp: StackAddr,
        is_known: bool,
        mut find: impl FnMut(Option<StackAddr>) -> Option<StackBounds>,
    ) -> Option<(StackBounds, bool)> {
        let own = find((!is_known).then_some(sp))?;
        if is_known || !self.has_hidden_handler(own, sp) {
            return Some((own, is_known));
        }
        Some((StackBounds { low: find(None)?.low.min(own.low), ..own }, true))
    }

    /// An alternate stack may be a local variable, and the frames that its handler has interrupted then lie below `sp`. The
    /// system does not name that stack if the thread sleeps, or has disarmed it.
    fn has_hidden_handler(&self, own: StackBounds, sp: StackAddr) -> bool {
        own.contains(sp) && self.process.is_in_handler(sp, own.high)
    }

    /// An alternate stack or a fiber may lie within the thread's own stack, so those come first.
    fn place(
        own: StackBounds,
        sp: StackAddr,
        is_known: bool,
        as_carrier: impl FnOnce() -> Option<Place>,
    ) -> Place {
        if is_known {
            Place::Known
        } else if own.contains(sp) {
            Place::Own
        } else {
            as_carrier().unwrap_or(Place::Unknown)
        }
    }

    fn carrier(&self, id: i32) -> Option<&CarrierRecord> {
        let is_it = |it: &&Arc<CarrierRecord>| it.thread.as_ref().is_some_and(|it| it.id() == id);
        self.carriers.iter().find(is_it).map(|it| &**it)
    }

    /// As `carrier`, unless it has left since the list was taken. Its slots may then be another thread's.
    ///
    /// # Safety
    /// The thread is the caller, or is suspended.
    unsafe fn member(&self, id: i32) -> Option<&CarrierRecord> {
        self.carrier(id).filter(|it| it.memberships.get() > 0)
    }

    /// A blocked carrier reports the stack that it has mounted as that was when it blocked. It may have called a plain
    /// function since.
    ///
    /// # Safety
    /// The thread is the caller, or is suspended.
    unsafe fn read_since_blocking(&mut self, id: i32, sp: StackAddr) {
        // SAFETY: the contracts are the same.
        let blocked = unsafe { self.member(id) }.filter(|it| it.activity() == Activity::Waiting);
        let Some(top) = blocked.map(|it| it.top()).filter(|it| !it.parent().is_null()) else {
            return;
        };
        let bounds = top.bounds.get();
        let low = if bounds.contains(sp) { sp } else { bounds.low };
        if low < top.sp() {
            self.read_all(UnattachedStack::Thread(id), StackBounds { low, high: top.sp() });
        }
    }

    /// What the thread's record says of `sp`, if it is a carrier.
    ///
    /// # Safety
    /// The thread is the caller, or is suspended.
    unsafe fn place_of_carrier(&self, id: i32, sp: StackAddr) -> Option<Place> {
        // SAFETY: the contracts are the same.
        let carrier = unsafe { self.member(id) }?;
        let reports_it = matches!(carrier.activity(), Activity::Mounting | Activity::Unmounting)
            || carrier.foreign_top().is_some()
            // SAFETY: the chain is whole outside a mount, and its thread does not change it meanwhile.
            || unsafe { carrier.top().chain() }.any(|slot| slot.bounds.get().contains(sp));
        match reports_it {
            true => Some(Place::Known),
            false => (carrier.activity() == Activity::Running).then_some(Place::Visited),
        }
    }

    /// Says whether there is one.
    fn read_handler(&mut self, id: i32, frames: Option<Range<StackAddr>>) -> bool {
        let frames = frames.map(|it| StackBounds { low: it.start, high: it.end });
        frames.map(|it| self.read_live(UnattachedStack::Thread(id), it)).is_some()
    }

    /// The caller has no `pc`, and no red zone.
    fn read_stacks(
        &mut self,
        id: i32,
        own: StackBounds,
        place: Place,
        sp: StackAddr,
        pc: Option<CodeAddr>,
    ) {
        let stack = UnattachedStack::Thread(id);
        if place == Place::Own {
            let lowest = StackAddr(sp.0 - pc.map_or(0, |_| Context::RED_ZONE));
            // The red zone by itself, since that may reach into the guard.
            self.read_live(stack, StackBounds { low: lowest, high: sp });
            let frames = StackBounds { low: sp, ..own };
            // A frame may hold a guard page, as that of a fiber's stack. There are older frames beyond it.
            if !self.read_live(stack, frames) {
                self.read_all(stack, frames);
            }
            return;
        }
        self.read_all(stack, own);
        if place != Place::Known {
            let nearest = self.read_unknown_stack(id, sp);
            match place {
                Place::Unknown => self.note_unknown_frames(id, sp, pc, nearest),
                Place::Visited => self.note_unknown_frames(id, sp, pc, 0..0),
                _ => {}
            }
        }
    }

    /// Gives which of the words found lay before the first gap.
    fn read_unknown_stack(&mut self, id: i32, sp: StackAddr) -> Range<usize> {
        let (process, end) = (self.process, self.process.end_of_unknown_stack(id, sp));
        let high = self.fibers.from(sp).next().map_or(end, |next| next.low.min(end));
        let (frames, first, mut gap) =
            (StackBounds { low: sp, high }, self.found_words.len(), None);
        process.read(frames, |words| {
            for words in words.chunks(WORDS_OF_A_GAP) {
                if words == [0; WORDS_OF_A_GAP] {
                    gap.get_or_insert(self.found_words.len());
                }
                self.note_with_locals(UnattachedStack::Thread(id), words, frames);
            }
        });
        first..gap.unwrap_or(self.found_words.len())
    }

    /// Notes `pc` if it is in the code, and the return addresses among those of the words found.
    fn note_unknown_frames(
        &mut self,
        id: i32,
        sp: StackAddr,
        pc: Option<CodeAddr>,
        among: Range<usize>,
    ) {
        let mut unknown_frames = std::mem::take(&mut self.found_words.unknown_frames);
        let words = self.found_words.all()[among].iter().map(|it| it.1);
        // A function's address is no sign of a frame.
        let returns = words.filter(|&it| self.is_wanted(it) && self.follows_a_call(it));
        let frames = pc.filter(|&pc| self.is_wanted(pc)).into_iter().chain(returns);
        for code in frames.take(MOST_UNKNOWN_FRAMES - unknown_frames.len()) {
            unknown_frames.push(UnknownFrame {
                thread: id,
                sp,
                code,
                is_running: Some(code) == pc,
            });
        }
        self.found_words.unknown_frames = unknown_frames;
    }

    fn is_wanted(&self, word: CodeAddr) -> bool {
        self.code.contains(&word) || self.pointers.is_some_and(|it| (it.is_wanted)(word))
    }

    fn follows_a_call(&self, addr: CodeAddr) -> bool {
        let start = (addr.0 - WORD) & !(WORD - 1);
        let (mut bytes, mut len) = ([0; 2 * WORD], 0);
        let around =
            StackBounds { low: StackAddr(start), high: StackAddr(addr.0.next_multiple_of(WORD)) };
        self.process.read(around, |words| {
            for word in words {
                bytes[len..][..WORD].copy_from_slice(&word.to_ne_bytes());
                len += WORD;
            }
        });
        bytes[..addr.0 - start].last_chunk().is_some_and(arch::ends_with_call)
    }

    /// Reads frames from the youngest on, as far as the memory goes. Says whether that was to their end.
    fn read_live(&mut self, stack: UnattachedStack, frames: StackBounds) -> bool {
        let process = self.process;
        process.read(frames, |words| self.note_with_locals(stack, words, frames))
    }

    fn read_all(&mut self, stack: UnattachedStack, memory: StackBounds) {
        let process = self.process;
        process.read_used_pages(memory, |words| self.note_with_locals(stack, words, memory));
    }

    /// AddressSanitizer may have moved some locals off the stack.
    fn note_with_locals(&mut self, stack: UnattachedStack, words: &[usize], frames: StackBounds) {
        self.note(stack, words);
        if sys::has_fake_stacks() {
            let process = self.process;
            for fake in
                words.iter().filter_map(|&it| sys::fake_frame(it)).filter(|it| it.is_of(frames))
            {
                let locals = StackBounds { low: fake.locals.start, high: fake.locals.end };
                process.read(locals, |words| self.note(stack, words));
            }
        }
    }

    fn note(&mut self, stack: UnattachedStack, words: &[usize]) {
        let Range { start, end } = Pointers::widen(self.pointers, self.code);
        let (start, len) = (start.0, end.0.saturating_sub(start.0));
        // The words of a thread that sleeps serve later walks too, which may want others.
        let keeps_all = matches!(stack, UnattachedStack::Thread(_));
        // A deep recursion has the same few return addresses again and again.
        let mut last = None;
        for &word in words {
            let word = arch::strip_signature(word);
            if word.wrapping_sub(start) < len
                && last.replace(word) != Some(word)
                && (keeps_all || self.is_wanted(CodeAddr(word)))
            {
                self.found_words.push(stack, CodeAddr(word));
            }
        }
    }
}

mod tests {
    #![cfg(all(test, not(loom), target_os = "linux", target_arch = "x86_64"))]

    use super::*;
    use crate::stack::pretend::Pretend;

    const CODE: Range<CodeAddr> = CodeAddr(0x5eed_0000)..CodeAddr(0x5eed_0100);
    const FIBER: UnattachedStack = UnattachedStack::Fiber(StackAddr(0));

    fn found_by(code: &Range<CodeAddr>, read: impl FnOnce(&mut Reader<'_>)) -> FoundWords {
        let (process, fibers, mut found) =
            (&Process::open().ok().unwrap(), &Fibers::default(), FoundWords::default());
        found.reserve();
        read(&mut Reader {
            process,
            code,
            pointers: None,
            fibers,
            carriers: &[],
            found_words: &mut found,
        });
        found
    }

    fn offsets(found: &FoundWords) -> Vec<usize> {
        found.all().iter().map(|(_, word)| word.0 - CODE.start.0).collect()
    }

    #[test]
    fn only_reserving_allocates() {
        let mut found = FoundWords::default();
        found.reserve();
        let room = found.words.capacity();
        (0..=room).for_each(|word| found.push(FIBER, CodeAddr(word)));
        assert_eq!((found.is_whole(), found.len()), (false, room));
        found.truncate(3);
        assert_eq!(found.len(), 3);
    }

    #[test]
    fn each_run_of_one_address_in_the_code_is_noted_once() {
        let [start, end] = [CODE.start.0, CODE.end.0];
        for stack in [FIBER, UnattachedStack::Thread(1)] {
            let found =
                found_by(&CODE, |it| it.note(stack, &[start - 1, start, start, end - 1, end]));
            assert_eq!(offsets(&found), [0, 0xff]);
        }
    }

    #[test]
    fn thread_that_was_stopped_is_read_from_the_end_of_its_red_zone() {
        let (stack, red_zone) = (Pretend::new(64), Context::RED_ZONE / WORD);
        stack.write(31 - red_zone, &[CODE.start.0 + 1, CODE.start.0 + 2]);
        stack.write(32, &[CODE.start.0 + 3]);
        let read = |pc| {
            offsets(&found_by(&CODE, |it| {
                it.read_stacks(1, stack.slot.bounds.get(), Place::Own, stack.at(32), pc)
            }))
        };
        assert_eq!((read(Some(CodeAddr(0))), read(None)), (vec![2, 3], vec![3]));
    }

    #[test]
    fn only_an_address_of_the_code_that_follows_a_call_is_taken_for_a_frame() {
        let memory = Pretend::new(8);
        let call = usize::from_le_bytes([0x90, 0x90, 0x90, 0xe8, 0, 0, 0, 0]);
        memory.write(0, &[0, call, 0, 0, 0, call]);
        let at = |index| CodeAddr(memory.at(index).0);
        let found = found_by(&(at(0)..at(5)), |reader| {
            [2, 4, 6].into_iter().for_each(|index| reader.found_words.push(FIBER, at(index)));
            reader.note_unknown_frames(1, StackAddr(0), Some(at(7)), 0..3);
        });
        assert_eq!(
            Vec::from_iter(found.unknown_frames.iter().map(|it| (it.code, it.is_running))),
            [(at(2), false)]
        );
    }

    #[test]
    fn call_may_straddle_two_words() {
        let memory = Pretend::new(4);
        memory.write(1, &[usize::from_le_bytes([0, 0, 0, 0, 0, 0, 0xe8, 0]), 0]);
        found_by(&CODE, |reader| {
            let follows_a_call = |offset| reader.follows_a_call(CodeAddr(memory.at(2).0 + offset));
            assert_eq!([2, 3].map(follows_a_call), [false, true]);
        });
    }

    #[test]
    fn frames_on_unknown_stacks_take_no_more_room_than_was_reserved() {
        let note =
            |it: &mut Reader<'_>| it.note_unknown_frames(1, StackAddr(0), Some(CODE.start), 0..0);
        let found =
            found_by(&CODE, |reader| (0..2 * MOST_UNKNOWN_FRAMES).for_each(|_| note(reader)));
        assert_eq!(found.unknown_frames.len(), MOST_UNKNOWN_FRAMES);
    }

    #[test]
    fn carrier_answers_for_any_stack_in_the_middle_of_a_switch() {
        let places = |_| {
            let carriers =
                &*Box::leak(Box::new([crate::registry::current_record().unwrap().share()]));
            found_by(&CODE, |reader| {
                reader.carriers = carriers;
                for (activity, place) in
                    [(Activity::Mounting, Place::Known), (Activity::Running, Place::Visited)]
                {
                    carriers[0].set_activity(activity);
                    // SAFETY: the thread is this one.
                    let found = unsafe {
                        reader
                            .place_of_carrier(reader.process.caller().ok().unwrap().0, StackAddr(8))
                    };
                    assert!(found == Some(place));
                }
            });
        };
        crate::Registry::new().attach(places).unwrap();
    }

    #[test]
    fn blocked_carrier_is_read_from_where_it_is_now_to_where_it_blocked() {
        let (registry, memory) = (crate::Registry::new(), Pretend::new(64));
        [10, 20, 40].into_iter().for_each(|index| memory.write(index, &[CODE.start.0 + index]));
        // SAFETY: the stack is only said to run, and the thread is this one.
        let run = |carrier: crate::Carrier| unsafe {
            let mut stack = registry.register_stack(memory.slot.bounds.get()).unwrap();
            let carriers =
                &*Box::leak(Box::new([crate::registry::current_record().unwrap().share()]));
            let (_mounted, record) = (carrier.mount(&mut stack), &carriers[0]);
            let read = |sp| {
                offsets(&found_by(&CODE, |reader| {
                    reader.carriers = carriers;
                    reader.read_since_blocking(reader.process.caller().ok().unwrap().0, sp);
                }))
            };
            record.top().leave_at(memory.at(32));
            let running = read(memory.at(16));
            record.set_activity(Activity::Waiting);
            let (near, elsewhere) = (read(memory.at(16)), read(StackAddr(8)));
            let memberships = record.memberships.replace(0);
            let after_leaving = read(memory.at(16));
            record.memberships.set(memberships);
            record.set_activity(Activity::Running);
            [running, near, elsewhere, after_leaving]
        };
        assert_eq!(registry.attach(run).unwrap(), [vec![], vec![20], vec![10, 20], vec![]]);
    }

    #[test]
    fn code_that_runs_on_a_stack_which_a_carrier_only_visits_is_noted() {
        let (own, sp) = (Pretend::new(8), arch::stack_pointer());
        let found = found_by(&CODE, |it| {
            it.read_stacks(1, own.slot.bounds.get(), Place::Visited, sp, Some(CODE.start))
        });
        assert_eq!(Vec::from_iter(found.unknown_frames.iter().map(|it| it.is_running)), [true]);
    }
}
