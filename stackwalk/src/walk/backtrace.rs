//! A sampler's walk of the thread that it has interrupted.
//!
//! The precise walker runs where the stack is known to be whole, and aborts if it is not. This one
//! runs between any two instructions, so it trusts nothing: a link that leaves the live part of its
//! stack, or leads back to younger frames, just ends that part of the walk.

use std::ops::{ControlFlow, Range};

use crate::addr::{CodeAddr, ReturnAddr, StackAddr, StackBounds, WORD};
use crate::arch;
use crate::carrier::{Activity, CarrierRecord};
use crate::signal::{Caller, Interrupt};
use crate::stack::{Anchor, Slot};
use crate::unwind::Frame;

impl Interrupt<'_> {
    /// Visits the interrupted thread's frames in `code`, youngest first, through all the stacks that
    /// it has mounted and then its own. It is safe to call from the callback.
    ///
    /// The PC comes first, as a [`Frame::Word`], if it is in `code`. The rest is found as by
    /// [`Walker::Precise`](crate::Walker::Precise). This is for profiles, not for freeing code. It
    /// misses the JIT frames beneath a call that has pushed no anchor yet, and all but the PC during
    /// a mount, at the safepoint of an unmount, or on a thread that is no carrier.
    pub fn walk_frames(&self, code: &Range<CodeAddr>, visit: impl FnMut(Frame) -> ControlFlow<()>) {
        let _ = Backtrace { code, visit }.walk(self);
    }
}

struct Backtrace<'a, V> {
    code: &'a Range<CodeAddr>,
    visit: V,
}

/// The live part of a mounted stack.
struct LiveStack {
    bounds: StackBounds,
    /// The last frame record that was followed. Only older ones may come after it.
    last_record: StackAddr,
}

impl LiveStack {
    fn new(slot: &Slot, sp: StackAddr) -> Self {
        Self { bounds: StackBounds { low: sp, ..slot.bounds.get() }, last_record: StackAddr(0) }
    }

    fn read<const N: usize>(&self, addr: usize) -> Option<[usize; N]> {
        // SAFETY: the words were just found to lie in the live part of a stack of this thread's.
        let word = |index| unsafe { arch::read_word(addr + index * WORD) };
        self.bounds.holds(StackAddr(addr), N).then(|| std::array::from_fn(word))
    }

    /// The caller's frame pointer and the return address, from the frame record at `fp`.
    fn follow(&mut self, fp: usize) -> Option<[usize; 2]> {
        let record = self.read(fp).filter(|_| StackAddr(fp) > self.last_record)?;
        self.last_record = StackAddr(fp);
        Some(record)
    }
}

impl<V: FnMut(Frame) -> ControlFlow<()>> Backtrace<'_, V> {
    fn walk(&mut self, Interrupt { context, carrier, .. }: &Interrupt<'_>) -> ControlFlow<()> {
        let (pc, sp) = (context.pc(), context.sp());
        if self.code.contains(&pc) {
            (self.visit)(Frame::Word(pc))?;
        }
        let carrier = std::ptr::with_exposed_provenance::<CarrierRecord>(*carrier);
        // SAFETY: it is set only while this thread holds the record.
        let Some(carrier) = (unsafe { carrier.as_ref() }) else { return ControlFlow::Continue(()) };
        if matches!(carrier.activity(), Activity::Mounting | Activity::Unmounting) {
            return ControlFlow::Continue(());
        }
        // SAFETY: the chain is this thread's, and whole. Its top may have just been parked, but only
        // this thread, which holds that stack's handle, writes the bounds and the link that we read.
        let chain = unsafe { carrier.top().chain() };
        // Just before and after a switch, the thread is not on the top of its chain (rule 10).
        let mut chain = chain.skip_while(|slot| !slot.bounds.get().contains(sp));
        let Some(running) = chain.next() else { return ControlFlow::Continue(()) };

        let mut stack = LiveStack::new(running, sp);
        if self.code.contains(&pc) && stack.bounds.holds(sp, 1) {
            // SAFETY: the stack pointer was just checked.
            let caller = match unsafe { context.caller() } {
                Caller::Record(fp) => stack.follow(fp),
                Caller::Frameless(return_word) => Some([context.fp().0, return_word]),
            };
            self.frame_pointers(&mut stack, caller)?;
        }
        self.anchors(running, stack)?;
        chain.try_for_each(|slot| self.anchors(slot, LiveStack::new(slot, slot.sp())))
    }

    fn anchors(&mut self, slot: &Slot, mut stack: LiveStack) -> ControlFlow<()> {
        // Anchors that share a Rust frame can lie in any order, so progress is checked by count.
        let room = stack.bounds.high.0.saturating_sub(stack.bounds.low.0) / (Anchor::WORDS * WORD);
        let mut anchor = slot.youngest_anchor.get().addr();
        for _ in 0..room {
            let Some([older, fp, word]) = stack.read(anchor) else { break };
            if fp == Anchor::MARKER {
                (self.visit)(Frame::Marker(word as u64))?;
            } else if fp != Anchor::HOLDER && StackAddr(fp) > stack.last_record {
                // Otherwise JIT code pushed it, and the walk from the PC has been through its run.
                self.frame_pointers(&mut stack, Some([fp, word]))?;
            }
            anchor = older;
        }
        ControlFlow::Continue(())
    }

    /// Visits one run of JIT frames, from a frame pointer and the return address into that frame.
    fn frame_pointers(
        &mut self,
        stack: &mut LiveStack,
        mut frame: Option<[usize; 2]>,
    ) -> ControlFlow<()> {
        while let Some([fp, return_word]) = frame {
            let return_addr = ReturnAddr(arch::strip_signature(return_word));
            if !self.code.contains(&return_addr.call_site()) {
                break;
            }
            (self.visit)(Frame::Return(return_addr))?;
            frame = stack.follow(fp);
        }
        ControlFlow::Continue(())
    }
}
