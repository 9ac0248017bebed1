//! The registry's record of a carrier.

use super::Registry;
use super::current::current_record;
use super::loaded::Loaded;
use super::word::CarrierWord;
use crate::addr::{StackAddr, StackBounds};
use crate::arch;
use crate::id::{CarrierId, Epoch};
use crate::signal;
use crate::stack::{Anchor, Departure, Slot, Stack, StackTable};
use crate::sync::Ordering::SeqCst;
use crate::sync::{Arc, Cell, ThreadToken};
use crate::sys;
use std::any::Any;
use std::cell::RefCell;
use std::sync::Weak;
use std::sync::atomic::compiler_fence;
use std::{cell, ptr};

/// What a carrier's thread is in the middle of. Its chain can be trusted by a signal handler only
/// while it is `Running`, with its stack pointer on the top stack (rule 10).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Running,
    Mounting,
    /// At the safepoint in an unmount.
    Unmounting,
    /// At a safepoint, or in a blocked region.
    Waiting,
}

/// The cells belong to the carrier's thread. A walker may read them while that thread is blocked and
/// held, or suspended.
#[repr(align(128))]
pub(crate) struct CarrierRecord {
    pub(crate) word: CarrierWord,
    /// The youngest stack of the mounted chain.
    top: Cell<*const Slot>,
    activity: Cell<Activity>,
    /// Whether a walk has [left it](super::FrameEditor::defers) to edit its chain as it wakes.
    pub(super) owes_edit: Cell<bool>,
    pub(crate) id: CarrierId,
    /// `None` if the thread attached among its last destructors, when it can take no signal.
    pub(crate) thread: Option<signal::Thread>,
    pub(crate) registry: Registry,
    /// That of `registry`, one load nearer.
    stacks: *const StackTable,
    this: Weak<Self>,
    pub(crate) token: ThreadToken,
    /// The first walk that may make it dormant. The lock of the list of carriers guards it.
    pub(super) may_be_dormant_from: cell::Cell<Epoch>,
    // Only its thread uses the rest, or a walker that has frozen it, so loom need not see them.
    pub(crate) floor: cell::Cell<Floor>,
    pub(super) loaded: Loaded,
    /// Counts down the calls whose traces are erased.
    pub(crate) calls_until_a_search: cell::Cell<u32>,
    /// How many stacks are mounted.
    pub(crate) depth: cell::Cell<usize>,
    pub(crate) attachment: cell::Cell<Option<Attachment>>,
    /// Oldest first.
    pub(crate) reentries: RefCell<Vec<Reentry>>,
    /// Where the scope lies that has blocked it, if that is one that a jump may skip. Otherwise zero.
    pub(crate) blocked_scope: cell::Cell<StackAddr>,
    /// The foreign fibers of the chain, oldest first.
    pub(crate) fibers: RefCell<Vec<Stack>>,
    /// What the embedder keeps until it is idle.
    pub(crate) kept: RefCell<Vec<Arc<dyn Any>>>,
    pub(crate) own_stack: cell::Cell<Option<Stack>>,
    pub(crate) memberships: cell::Cell<usize>,
    /// How many of those are of `attach_thread`.
    pub(crate) lasting: cell::Cell<usize>,
    pub(crate) next_of_thread: cell::Cell<*const ()>,
}

/// The youngest stack of a chain that cannot be unmounted, since an `attach` was called on it.
#[derive(Clone, Copy)]
pub(crate) struct Floor {
    pub(crate) slot: *const Slot,
    /// Set if it is a foreign fiber.
    pub(crate) fiber: *const (),
}

impl Floor {
    pub(crate) fn on(slot: *const Slot) -> Self {
        Self { slot, fiber: ptr::null() }
    }
}

/// The `attach` that has taken a carrier out of idleness, on its own stack.
#[derive(Clone, Copy)]
pub(crate) struct Attachment {
    /// The thread's current record before it.
    pub(crate) outer: *const CarrierRecord,
    /// How many attachments and reentries the thread had before it.
    pub(crate) depth: usize,
    /// Where its scope lies, or zero for a closure.
    pub(crate) scope: StackAddr,
}

/// An upcall from inside another registry.
#[derive(Clone, Copy)]
pub(crate) struct Reentry {
    /// As for an [`Attachment`].
    pub(crate) depth: usize,
    /// The youngest that the stack had before it.
    pub(crate) anchor: *const Anchor,
    pub(crate) blocked: BlockedAt,
}

/// How a carrier was blocked before an upcall.
#[derive(Clone, Copy)]
pub(crate) struct BlockedAt {
    pub(crate) departure: Departure,
    pub(crate) scope: StackAddr,
}

// SAFETY: the word hands the cells between the thread and a walker, as described above.
unsafe impl Sync for CarrierRecord {}
// SAFETY: `top` points into the table that `registry` keeps alive.
unsafe impl Send for CarrierRecord {}

impl CarrierRecord {
    pub(crate) fn new(id: CarrierId, registry: &Registry) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            word: CarrierWord::default(),
            top: Cell::new(ptr::null()),
            activity: Cell::new(Activity::Waiting),
            owes_edit: Cell::new(false),
            id,
            thread: signal::Thread::current().ok(),
            registry: registry.clone(),
            stacks: Arc::as_ptr(&registry.shared.stacks),
            this: this.clone(),
            token: ThreadToken::current(),
            may_be_dormant_from: Epoch::default().into(),
            floor: Floor::on(ptr::null()).into(),
            calls_until_a_search: 0.into(),
            depth: 0.into(),
            loaded: Loaded::default(),
            attachment: None.into(),
            reentries: RefCell::default(),
            blocked_scope: StackAddr(0).into(),
            fibers: RefCell::default(),
            kept: RefCell::default(),
            lasting: 0.into(),
            own_stack: None.into(),
            memberships: 0.into(),
            next_of_thread: ptr::null::<()>().into(),
        })
    }

    /// Gives a record that is joining its own stack.
    pub(crate) fn start_on(&self, own: Stack) {
        self.top.set(own.slot());
        self.floor.set(Floor::on(own.slot()));
        self.own_stack.set(Some(own));
    }

    pub(crate) fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("a record is used only while it is held")
    }

    #[inline]
    pub(crate) fn stacks(&self) -> &StackTable {
        // SAFETY: `registry` holds it.
        unsafe { &*self.stacks }
    }

    #[inline]
    pub(crate) fn is_of(&self, stacks: &StackTable) -> bool {
        ptr::eq(self.stacks, stacks)
    }

    #[inline]
    pub(crate) fn top(&self) -> &Slot {
        // SAFETY: `top` is set before the record is shared, and slots live as long as the registry, which `self` holds.
        unsafe { &*self.top.get() }
    }

    #[inline]
    pub(crate) fn set_top(&self, slot: *const Slot) {
        self.top.set(slot);
    }

    #[inline]
    pub(crate) fn activity(&self) -> Activity {
        self.activity.get()
    }

    #[inline]
    pub(crate) fn set_activity(&self, activity: Activity) {
        // The partner of both fences is a signal handler on this thread, which must see the change
        // exactly here.
        compiler_fence(SeqCst);
        self.activity.set(activity);
        compiler_fence(SeqCst);
    }

    /// Whether the caller, which is this carrier's thread, is running on the top of its chain.
    #[inline(always)]
    pub(crate) fn is_running_here(&self) -> bool {
        self.is_running_at(arch::stack_pointer())
    }

    /// The same, for the caller's frame at `sp`. The bounds of the top grow only that far, so a stack pointer that
    /// is to be published must be the one that was asked about.
    #[inline]
    pub(crate) fn is_running_at(&self, sp: StackAddr) -> bool {
        self.activity() == Activity::Running
            && (self.top().bounds.get().contains(sp) || self.grow_top(sp))
    }

    #[cold]
    fn grow_top(&self, sp: StackAddr) -> bool {
        let bounds = sys::keeping_errno(|| self.top_bounds_towards(sp));
        self.top().bounds.set(bounds);
        bounds.contains(sp)
    }

    /// The limit of a thread's own stack may have been raised. And nobody has said where a foreign fiber ends, so it
    /// is taken to go on as far as `sp`, if no guard or gap lies between. The caller is this carrier's thread, or has frozen it.
    pub(crate) fn top_bounds_towards(&self, sp: StackAddr) -> StackBounds {
        let mut bounds = self.top().bounds.get();
        if self.top().parent().is_null() {
            return sys::grown_stack(bounds, sp).unwrap_or(bounds);
        }
        while self.foreign_top().is_some()
            && sp < bounds.low
            && let next = StackAddr(bounds.low.0 - sys::PROBE_STEP)
            && sys::is_readable(next)
        {
            bounds.low = next;
        }
        bounds
    }

    #[inline]
    pub(crate) fn foreign_top(&self) -> Option<*const ()> {
        Some(self.floor.get().fiber).filter(|fiber| !fiber.is_null() && self.is_on_floor())
    }

    #[inline]
    pub(crate) fn is_on_floor(&self) -> bool {
        self.top.get() == self.floor.get().slot
    }

    /// Whether no `attach` is under way on it, and nothing is mounted.
    pub(crate) fn is_idle(&self) -> bool {
        self.top().bounds.get() == StackBounds::EMPTY
    }

    /// Makes it so. Its own stack is the top.
    pub(crate) fn clear_own_stack(&self) {
        self.attachment.set(None);
        self.reentries.borrow_mut().clear();
        self.floor.set(Floor::on(self.top()));
        self.top().bounds.set(StackBounds::EMPTY);
        self.top().forget_frames();
    }

    pub(crate) fn is_of_caller(&self) -> bool {
        self.token == ThreadToken::current()
    }

    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        current_record().is_some_and(|current| ptr::eq(current, self))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::stack::pretend::Pretend;

    #[test]
    fn registered_stack_never_grows_though_the_memory_beyond_it_can_be_read() {
        let (registry, memory) = (Registry::new(), Pretend::new(sys::PROBE_STEP));
        let bounds =
            StackBounds { low: memory.at(sys::PROBE_STEP / 2), high: memory.at(sys::PROBE_STEP) };
        // SAFETY: it is only said to run.
        let run = |carrier: crate::Carrier| unsafe {
            let mut stack = registry.register_stack(bounds).unwrap();
            let _mounted = carrier.mount(&mut stack);
            current_record().unwrap().top_bounds_towards(StackAddr(bounds.low.0 - 8))
        };
        assert_eq!(registry.attach(run).unwrap(), bounds);
    }
}
