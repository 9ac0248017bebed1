//! The registry's record of a carrier, and how a thread finds its own.

use super::registry::Registry;
use super::word::CarrierWord;
use crate::arch;
use crate::id::CarrierId;
use crate::signal;
use crate::stack::{Slot, StackTable};
use crate::sync::Ordering::{Acquire, SeqCst};
use crate::sync::{Arc, AtomicU64, CARRIER, Cell};
use std::sync::Weak;
use std::sync::atomic::compiler_fence;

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
}

// SAFETY: the word hands the cells between the thread and a walker, as described above.
unsafe impl Sync for CarrierRecord {}
// SAFETY: `top` points into the table that `registry` keeps alive.
unsafe impl Send for CarrierRecord {}

impl CarrierRecord {
    pub(crate) fn new(id: CarrierId, registry: &Registry, native: &Slot) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            word: AtomicU64::new(0),
            top: Cell::new(native),
            activity: Cell::new(Activity::Waiting),
            id,
            thread_name: std::thread::current().name().unwrap_or("unnamed").to_owned(),
            thread: signal::Thread::current().ok(),
            registry: registry.clone(),
            stacks: Arc::as_ptr(&registry.shared.stacks),
            this: this.clone(),
        })
    }

    pub(crate) fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("a record is used only while it is held")
    }

    #[inline]
    pub(crate) fn is_of(&self, stacks: &StackTable) -> bool {
        std::ptr::eq(self.stacks, stacks)
    }

    #[inline]
    pub(crate) fn load_word(&self) -> CarrierWord {
        // Pairs with the Releases in `CarrierList::open` and `CarrierList::close`; and, when a walker is the
        // one loading, with the AcqRel in `answer`.
        CarrierWord(self.word.load(Acquire))
    }

    #[inline]
    pub(crate) fn top(&self) -> &Slot {
        // SAFETY: `top` is never null, and slots live as long as the registry, which `self` holds.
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
        self.activity() == Activity::Running
            && self.top().bounds.get().contains(arch::stack_pointer())
    }
}

/// This thread's record. It must not be kept across a switch, nor past the end of `attach`.
#[inline(always)]
pub(crate) fn current_record<'a>() -> Option<&'a CarrierRecord> {
    #[inline]
    extern "C" fn read() -> *const () {
        CARRIER.with(Cell::get)
    }

    // Inlined, `read` would reuse the thread-local's address after a migration. Unlike
    // `inline(never)`, this gives the caller's crate its own copy, which in an executable is one load.
    let record = arch::call_opaquely(read).cast::<CarrierRecord>();
    // SAFETY: the pointer is set only while `attach` holds the record.
    unsafe { record.as_ref() }
}

pub(crate) fn set_current_record(record: *const CarrierRecord) {
    signal::set_carrier(record.expose_provenance());
    CARRIER.with(|current| current.set(record.cast()));
}
