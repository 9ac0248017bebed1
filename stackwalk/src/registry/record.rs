//! The registry's record of a carrier, and how a thread finds its own.

use super::Registry;
use super::current::current_record;
use super::word::CarrierWord;
use crate::addr::{StackAddr, StackBounds};
use crate::arch;
use crate::id::CarrierId;
use crate::signal;
use crate::stack::{Slot, Stack, StackTable};
use crate::sync::Ordering::{Acquire, SeqCst};
use crate::sync::{Arc, AtomicU64, Cell, thread};
use crate::sys;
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
    pub(crate) word: AtomicU64,
    /// The youngest stack of the mounted chain.
    top: Cell<*const Slot>,
    activity: Cell<Activity>,
    pub(crate) id: CarrierId,
    pub(crate) thread_name: String,
    /// `None` if the thread attached among its last destructors, when it can take no signal.
    pub(crate) thread: Option<signal::Thread>,
    pub(crate) registry: Registry,
    /// That of `registry`, one load nearer.
    stacks: *const StackTable,
    this: Weak<Self>,
    pub(crate) thread_id: thread::ThreadId,
    // Only its thread uses the rest, or a walker that has frozen it, so loom need not see them.
    pub(crate) scope: cell::Cell<Scope>,
    pub(crate) own_stack: cell::Cell<Option<Stack>>,
    pub(crate) memberships: cell::Cell<usize>,
    pub(crate) next_of_thread: cell::Cell<*const ()>,
}

/// What the innermost `attach` has made of the chain.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    /// The youngest stack that cannot be unmounted, since that `attach` was called on it.
    pub(crate) floor: *const Slot,
    /// Set if the floor is a foreign fiber.
    pub(crate) fiber: *const (),
}

impl Scope {
    pub(crate) fn on(floor: *const Slot) -> Self {
        Self { floor, fiber: ptr::null() }
    }
}

// SAFETY: the word hands the cells between the thread and a walker, as described above.
unsafe impl Sync for CarrierRecord {}
// SAFETY: `top` points into the table that `registry` keeps alive.
unsafe impl Send for CarrierRecord {}

impl CarrierRecord {
    pub(crate) fn new(id: CarrierId, registry: &Registry) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            word: AtomicU64::new(0),
            top: Cell::new(ptr::null()),
            activity: Cell::new(Activity::Waiting),
            id,
            thread_name: std::thread::current().name().unwrap_or("unnamed").to_owned(),
            thread: signal::Thread::current().ok(),
            registry: registry.clone(),
            stacks: Arc::as_ptr(&registry.shared.stacks),
            this: this.clone(),
            thread_id: thread::current().id(),
            scope: Scope::on(ptr::null()).into(),
            own_stack: None.into(),
            memberships: 0.into(),
            next_of_thread: ptr::null::<()>().into(),
        })
    }

    /// Gives a record that is joining its own stack.
    pub(crate) fn start_on(&self, own: Stack) {
        self.top.set(own.slot());
        self.scope.set(Scope::on(own.slot()));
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
    pub(crate) fn load_word(&self) -> CarrierWord {
        // Pairs with the Releases in `CarrierList::open` and `CarrierList::close`; and, when a walker is the
        // one loading, with the AcqRel in `answer`.
        CarrierWord(self.word.load(Acquire))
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
    #[inline]
    pub(crate) fn is_running_here(&self) -> bool {
        let sp = arch::stack_pointer();
        self.activity() == Activity::Running
            && (self.top().bounds.get().contains(sp) || self.grow_top(sp))
    }

    #[cold]
    fn grow_top(&self, sp: StackAddr) -> bool {
        let bounds = self.top_bounds_towards(sp);
        self.top().bounds.set(bounds);
        bounds.contains(sp)
    }

    /// Nobody has said where a foreign fiber ends. It is taken to go on as far as `sp`, if no guard or
    /// gap lies between. The caller is this carrier's thread, or has frozen it.
    pub(crate) fn top_bounds_towards(&self, sp: StackAddr) -> StackBounds {
        let mut bounds = self.top().bounds.get();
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
        Some(self.scope.get().fiber).filter(|fiber| !fiber.is_null() && self.is_on_floor())
    }

    #[inline]
    pub(crate) fn is_on_floor(&self) -> bool {
        self.top.get() == self.scope.get().floor
    }

    /// Whether no `attach` is under way on it, and nothing is mounted.
    pub(crate) fn is_idle(&self) -> bool {
        self.top().bounds.get() == StackBounds::EMPTY
    }

    pub(crate) fn is_current(&self) -> bool {
        current_record().is_some_and(|current| ptr::eq(current, self))
    }
}
