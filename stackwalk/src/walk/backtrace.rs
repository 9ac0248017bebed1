//! Backtraces: a thread's own, and a sampler's of the thread that it has interrupted.
//!
//! The precise walker runs where the stack is known to be whole, and aborts if it is not. A sampler
//! runs between any two instructions, so a bad link just ends that part of the walk.

use std::ops::{ControlFlow, Range};
use std::ptr;

use crate::addr::{CodeAddr, StackAddr, StackBounds};
use crate::registry::{Activity, CarrierRecord, current_record};
use crate::signal::Interrupt;
use crate::stack::Anchors;
use crate::sys::Caller;
use crate::unwind::{Cursor, Found, Frame, JitFrame, Search, StackView, Walker};

impl Interrupt<'_> {
    /// Visits the interrupted thread's frames in `code`, youngest first, through all the stacks that
    /// it has mounted and then its own. It is safe to call from the callback.
    ///
    /// The PC comes first, as a [`Frame::Word`], if it is in `code`. The rest is found as by
    /// [`Walker::Precise`](crate::Walker::Precise). This is for profiles, not for freeing code. It
    /// misses the JIT frames that have made a call which has pushed no anchor yet, and all but the PC during
    /// a mount, at the safepoint of an unmount, or on a thread that is no carrier.
    pub fn walk_frames(
        &self,
        code: &Range<CodeAddr>,
        mut visit: impl FnMut(Frame) -> ControlFlow<()>,
    ) {
        let _ = self.try_frames(code, &mut visit);
    }

    fn try_frames(
        &self,
        code: &Range<CodeAddr>,
        visit: &mut impl FnMut(Frame) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let (pc, sp) = (self.context.pc(), self.context.sp().max(self.context.lowest_live()));
        if code.contains(&pc) {
            visit(Frame::Word(pc))?;
        }
        // SAFETY: it is set only while this thread holds the record.
        let carrier =
            unsafe { ptr::with_exposed_provenance::<CarrierRecord>(self.carrier).as_ref() };
        let is_whole =
            |it: &&CarrierRecord| matches!(it.activity(), Activity::Running | Activity::Waiting);
        // SAFETY: the chain is this thread's, and whole. Its top may have just been parked, but only
        // this thread, which holds that stack's handle, writes the bounds and the link that we read.
        let chain = carrier.filter(is_whole).into_iter().flat_map(|it| unsafe { it.top().chain() });

        // Just before and after a switch, the thread is not on the top of its chain (rule 10).
        let is_on_top =
            carrier.filter(is_whole).is_some_and(|it| it.top_bounds_towards(sp).contains(sp));
        let chain = chain.skip_while(|slot| !is_on_top && !slot.bounds.get().contains(sp));
        for (index, slot) in chain.enumerate() {
            let live =
                StackBounds { low: if index == 0 { sp } else { slot.sp() }, ..slot.bounds.get() };
            // SAFETY: the bounds are the live part of a stack that this thread has mounted.
            let mut cursor = Cursor::new(unsafe { StackView::new(live, 0) }, code, slot.anchor());
            if index == 0 && code.contains(&pc) && live.holds(sp, 1) {
                // SAFETY: the stack pointer was just checked.
                let caller = match unsafe { self.context.caller() } {
                    Caller::Record(record) => cursor.caller(StackAddr(record)).ok(),
                    Caller::Frameless(word) => Some(JitFrame::youngest(self.context.fp(), word)),
                };
                cursor = cursor.starting_at(caller);
            }
            let mut last = StackAddr(0);
            cursor.flatten().try_for_each(|found| match found {
                // If JIT code pushed an anchor, the walk from the PC has been through its run.
                Found::Jit(frame) if frame.fp > last => {
                    last = frame.fp;
                    visit(Frame::Return(frame.pc))
                }
                Found::Marker(word) => visit(Frame::Marker(word)),
                Found::Jit(_) | Found::Held { .. } | Found::Roots { .. } => {
                    ControlFlow::Continue(())
                }
            })?;
        }
        ControlFlow::Continue(())
    }
}

impl Anchors {
    /// This stack's frames as the precise walker finds them, youngest first: a backtrace.
    ///
    /// # Safety
    /// The stack is on the caller's chain: it runs on it, or on a younger one.
    pub unsafe fn frames(self, code: Range<CodeAddr>) -> Vec<Frame> {
        // Asking grows the bounds of a foreign fiber as far as the caller.
        let _ = current_record().map(CarrierRecord::is_running_here);
        let mut frames = Vec::new();
        // SAFETY: the chain is this thread's own.
        let (slot, stack) = unsafe { (self.slot(), StackView::of(self.slot())) };
        let outcome = Search::new(code, Walker::Precise).follow(stack, slot.anchor(), &mut frames);
        outcome.unwrap_or_else(|link| link.abort(slot));
        frames
    }
}
