//! Foreign fibers: stacks that were never registered, on which a thread has attached.
//!
//! The part that is younger than the `attach` is a stack like any other. It is parked in each blocked region, so that
//! the fiber is then tied to no thread.

use super::attach::{SWITCHED_AWAY, younger_part};
use super::membership::Membership;
use super::switch::Outgoing;
use crate::addr::StackAddr;
use crate::error::{Error, corrupt};
use crate::registry::{Activity, CarrierRecord, Floor, current_record, set_current_record};
use crate::stack::Stack;
use crate::sync::Arc;
use crate::{plant, sys};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

/// It lies in the frame of the `attach`.
#[derive(Default)]
pub(super) struct ForeignFiber {
    /// Absent only while it changes.
    state: Cell<Option<State>>,
    /// The version of the registry's editor when it was last mounted.
    edited_at: Cell<u64>,
    pub(super) kept: RefCell<Vec<Arc<dyn Any>>>,
}

enum State {
    /// The record has the stack, since the thread may end without returning to that frame.
    Mounted {
        record: Membership,
        outer: *const CarrierRecord,
        outer_floor: Floor,
        /// The scope that the thread is blocked in, which a jump may skip once the fiber has left.
        outer_scope: StackAddr,
    },
    Parked {
        stack: Stack,
        earlier: Arc<CarrierRecord>,
    },
}

impl ForeignFiber {
    pub(super) fn enter(
        place: &mut Option<Self>,
        record: Membership,
        sp: StackAddr,
    ) -> Result<(), Error> {
        let bounds = younger_part(StackAddr(sp.0 & !(sys::PROBE_STEP - 1)), sp);
        // SAFETY: the memory is that of our callers' callees, and the `attach` drops the handle.
        let stack = unsafe { record.registry.register_stack(bounds) }?;
        let has_had_one = &record.registry.shared.has_had_foreign_fiber;
        // Only once, since every thread shares the line.
        if !has_had_one.load(Relaxed) {
            has_had_one.store(true, Relaxed);
        }
        place.insert(Self::default()).mount(record, stack);
        Ok(())
    }

    /// The one that is the top of `record`'s chain, if that is the caller's.
    #[inline]
    pub(super) fn on_top_of<'a>(record: &CarrierRecord) -> Option<&'a Self> {
        // SAFETY: it lies in the frame of an `attach` that the caller is inside of.
        record.foreign_top().map(|fiber| unsafe { &*fiber.cast() })
    }

    fn mount(&self, record: Membership, stack: Stack) {
        let outer_scope = record.blocked_scope.get();
        let (outer, slot) = (record.start_running(), stack.slot());
        record.take_on(record.top(), slot);
        // It was off the chain if it made a diversion while blocked, or if a walk has left one to it.
        if let Some(editor) = record.registry.editor()
            && self.edited_at.replace(editor.version()) != self.edited_at.get()
        {
            // SAFETY: it is mounted here.
            sys::keeping_errno(|| unsafe { editor.edit_mounted(slot) });
        }
        let outer_floor = record.floor.replace(Floor { slot, fiber: ptr::from_ref(self).cast() });
        sys::keeping_errno(|| record.fibers.borrow_mut().push(stack));
        record.set_activity(Activity::Running);
        self.state.set(Some(State::Mounted { record, outer, outer_floor, outer_scope }));
    }

    /// Afterwards the carrier is blocked or idle, as it was before.
    fn unmount(&self, outgoing: Outgoing) {
        let Some(State::Mounted { record, outer, outer_floor, outer_scope }) = self.state.take()
        else {
            return;
        };
        // First, since nothing else of the record may be read from another thread.
        if !current_record().is_some_and(|it| ptr::eq(it, &*record) && it.is_running_here()) {
            corrupt(format_args!("{SWITCHED_AWAY}"));
        } else if !record.is_on_floor() {
            corrupt(format_args!("{} left with a stack mounted", record.id));
        }
        record.set_activity(Activity::Unmounting);
        record.floor.set(outer_floor);
        record.release_top(outgoing);
        record.blocked_scope.set(outer_scope);
        record.block();
        set_current_record(outer);
        let stack = record.fibers.borrow_mut().pop().expect("it was mounted last");
        self.state.set(Some(State::Parked { stack, earlier: record.share() }));
    }

    /// The caller runs on this fiber as `record`, and has said where it is left.
    #[cold]
    pub(super) fn park(&self, record: &CarrierRecord) {
        record.top().note_blocked();
        plant!(ForgetParkedFiber => return self.unmount(Outgoing::Ends));
        self.unmount(Outgoing::Parks);
    }

    /// Mounts it on the calling thread, unless it is mounted.
    #[cold]
    pub(super) fn unpark(&self) -> Result<(), Error> {
        match self.state.take() {
            Some(State::Parked { stack, earlier }) => {
                let joined = Membership::of(&earlier.registry, Some(earlier.clone()));
                match joined.and_then(|record| record.check_can_wake().map(|()| record)) {
                    Ok(record) => self.mount(record, stack),
                    Err(error) => {
                        self.state.set(Some(State::Parked { stack, earlier }));
                        return Err(error);
                    }
                }
            }
            mounted => self.state.set(mounted),
        }
        Ok(())
    }
}

impl Drop for ForeignFiber {
    fn drop(&mut self) {
        self.unmount(Outgoing::Ends);
    }
}

#[cfg(all(test, not(loom), target_arch = "x86_64"))]
mod tests {
    use super::*;
    use std::mem::ManuallyDrop;

    #[test]
    fn fiber_that_is_taken_off_the_chain_from_another_stack_aborts() {
        testkit::aborts(SWITCHED_AWAY, || {
            let mut fiber =
                ManuallyDrop::new(corosensei::Coroutine::<(), (), ()>::new(|yielder, ()| {
                    crate::Registry::new().attach(|_| yielder.suspend(())).unwrap();
                }));
            fiber.resume(());
            ForeignFiber::on_top_of(current_record().unwrap()).unwrap().unmount(Outgoing::Ends);
        });
    }
}
