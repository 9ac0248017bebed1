//! The steps of a running carrier. Each refuses a wrong state, where [`Carrier`]'s panics.

use super::carrier::Carrier;
use super::foreign::ForeignFiber;
use super::mount::{FLOOR_CANNOT_SUSPEND, Mounted};
use super::switch::Misuse;
use crate::addr::{CodeAddr, StackAddr, StackBounds, WORD};
use crate::arch;
use crate::registry::{Activity, CarrierRecord, Registry, current_record};
use crate::stack::{Anchor, Anchors, Stack};
use crate::sync::{Arc, IS_MODEL};

/// Proof that this thread runs on the top of its chain. It is not kept across a switch or a blocked region.
#[derive(Clone, Copy)]
pub struct Running<'a>(pub(super) &'a CarrierRecord);

impl<'a> Running<'a> {
    /// In whichever registry the thread attached to last.
    #[inline(always)]
    pub fn here() -> Result<Self, Misuse> {
        Self::at(arch::stack_pointer())
    }

    /// As [`Carrier::is_running_in`].
    #[inline(always)]
    pub fn in_registry(registry: &Registry) -> Result<Self, Misuse> {
        let running = Self::here()?;
        (running.0.registry == *registry).then_some(running).ok_or(ELSEWHERE)
    }

    #[inline(always)]
    fn at(sp: StackAddr) -> Result<Self, Misuse> {
        match current_record() {
            Some(record) if record.runs_or_has_jumped_to(sp) => Ok(Self(record)),
            record => Err(why_not_running(record)),
        }
    }

    /// The same proof, in its public form.
    #[inline(always)]
    pub fn carrier(self) -> Carrier {
        Carrier::assume_attached()
    }

    /// As [`note_loaded`](super::note_loaded).
    #[inline(always)]
    pub fn note_loaded(self, code: CodeAddr) -> CodeAddr {
        self.0.note_loaded(code);
        code
    }

    /// # Safety
    /// As for [`Carrier::mount`]. No other thread is mounting `stack`.
    #[inline(always)]
    pub unsafe fn mount(self, stack: &'a Stack) -> Result<Mounted<'a>, Misuse> {
        if !self.0.is_of(&stack.table) {
            return Err("a stack is mounted only by a running carrier of its own registry");
        } else if !IS_MODEL && stack.is_mounted() {
            return Err(super::switch::MOUNTED);
        }
        // SAFETY: the caller keeps the contract, and the rest was just checked.
        Ok(unsafe { Mounted::new(self.0, stack.slot()) })
    }

    /// As [`Carrier::suspending`]. With `is_coroutine`, a thread's own stack is refused.
    #[inline(always)]
    pub fn suspending<R>(is_coroutine: bool, switch: impl FnOnce() -> R) -> Result<R, Misuse> {
        arch::with_registers_on_stack(|sp| {
            let Running(record) = Self::at(sp)?;
            if record.is_on_floor() && !record.top().parent().is_null() {
                return Err(FLOOR_CANNOT_SUSPEND);
            } else if is_coroutine && record.is_on_floor() {
                return Err("a thread's own stack cannot suspend");
            }
            record.top().suspend_at(sp);
            Ok(switch())
        })
    }

    /// The memory of the stack, if it and every older one of the chain but the carrier's own can suspend: they are
    /// mounted coroutines, and none is inside an `attach` to another registry.
    #[inline]
    pub fn coroutine_bounds(self) -> Option<StackBounds> {
        // SAFETY: the floor is on this thread's chain.
        let floor = unsafe { &*self.0.floor.get().slot };
        (!self.0.is_on_floor() && floor.parent().is_null()).then(|| self.0.top().bounds.get())
    }

    /// Keeps a clone of `value` until the outermost `attach` of this stack is over, however it ends.
    pub fn keep<T: 'static>(self, value: &Arc<T>) {
        let fiber = ForeignFiber::on_top_of(self.0);
        let mut kept = fiber.map_or(&self.0.kept, |it| &it.kept).borrow_mut();
        if !kept.iter().any(|it| std::ptr::addr_eq(Arc::as_ptr(it), Arc::as_ptr(value))) {
            crate::sys::keeping_errno(|| kept.push(value.clone()));
        }
    }

    /// Whether a live frame of the caller's stack has `count` values at `start`.
    #[inline]
    pub fn check_local<T>(self, start: *const T, count: usize) -> Result<(), Misuse> {
        let words = count * size_of::<T>() / WORD;
        let is_local = self.0.top().place_of_local(StackAddr(start.addr()), words).is_some();
        is_local.then_some(()).ok_or("a scope, an anchor and what that points at must each be a local variable of the stack that is running")
    }

    /// Stores `anchor` at `place`, and pushes it on the caller's stack.
    ///
    /// # Safety
    /// As for [`Anchors::push`]. `place` can be written.
    #[inline]
    pub unsafe fn push(self, place: *mut Anchor, anchor: Anchor) -> Result<Anchors, Misuse> {
        self.check_local(place, 1)?;
        if self.0.top().anchor().0 == place.addr() {
            return Err("the anchor is in use already");
        }
        let anchors = Anchors::of(self.0.top());
        // SAFETY: it lies on the stack that we run on, and the caller vouches for the rest.
        unsafe {
            place.write(anchor);
            anchors.push(&*place);
        }
        Ok(anchors)
    }

    /// # Safety
    /// If `anchors` are those of the caller's stack, `anchor` has been pushed there.
    #[inline]
    pub unsafe fn pop(self, anchors: Anchors, anchor: &Anchor) -> Result<(), Misuse> {
        if !anchors.are_of(self.0.top()) {
            return Err("the anchor has not been pushed on this stack");
        }
        // SAFETY: we run on that stack, where the anchor before it lies too.
        unsafe {
            if anchor.follows_a_spent_one() {
                return Err("the anchor went with an older one that has been popped");
            }
            anchors.pop(anchor);
        }
        anchor.spend();
        Ok(())
    }
}

const ELSEWHERE: Misuse = "this thread is running in another cache or registry";

#[cold]
fn why_not_running(record: Option<&CarrierRecord>) -> Misuse {
    match record.map(CarrierRecord::activity) {
        None => "this thread is not attached",
        Some(Activity::Running) => {
            "this thread is on an unregistered stack, or one that has not been mounted"
        }
        Some(Activity::Waiting) => "this thread is blocked",
        Some(Activity::Mounting | Activity::Unmounting) => {
            "this thread is in the middle of a switch"
        }
    }
}
