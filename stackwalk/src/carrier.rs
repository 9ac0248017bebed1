//! Carriers: the registry's record of a thread, and what that thread can do with it.

use crate::carrier_word::{CarrierWord, REQUESTED, STOP, YIELD};
use crate::slot::Slot;
use crate::sync::Ordering::{Acquire, Relaxed, SeqCst};
use crate::sync::{Arc, AtomicU64, Cell};
use crate::{Anchors, Registry, StackBounds, StackId, arch};
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::compiler_fence;

/// JIT code should reach a safepoint when the byte at [`Carrier::poll_word`] has any of these bits.
pub const POLL_MASK: u8 = (REQUESTED | STOP | YIELD) as u8;

/// Numbers the carriers of a registry in the order they attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CarrierId(pub u64);

impl fmt::Display for CarrierId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "carrier {}", self.0)
    }
}

/// What a carrier's thread is in the middle of. Its chain can be trusted by a signal handler only
/// while it is `Running` (rule 10).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Running,
    Mounting,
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
    #[cfg(not(loom))]
    pub(crate) thread: Option<crate::signal::Thread>,
    pub(crate) registry: Registry,
}

// SAFETY: the word hands the cells between the thread and a walker, as described above.
unsafe impl Sync for CarrierRecord {}
// SAFETY: `top` points into the table that `registry` keeps alive.
unsafe impl Send for CarrierRecord {}

impl CarrierRecord {
    pub(crate) fn new(id: CarrierId, registry: &Registry, native: &Slot) -> Self {
        Self {
            word: AtomicU64::new(0),
            top: Cell::new(native),
            activity: Cell::new(Activity::Waiting),
            id,
            thread_name: std::thread::current().name().unwrap_or("unnamed").to_owned(),
            #[cfg(not(loom))]
            thread: crate::signal::Thread::current().ok(),
            registry: registry.clone(),
        }
    }

    #[inline]
    pub(crate) fn load_word(&self) -> CarrierWord {
        // Pairs with the Releases in `Roster::open` and `Roster::close`; and, when a walker is the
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

#[cfg(not(loom))]
thread_local!(static CURRENT: Cell<*const CarrierRecord> = const { Cell::new(std::ptr::null()) });
#[cfg(loom)]
loom::thread_local!(static CURRENT: Cell<*const CarrierRecord> = Cell::new(std::ptr::null()));

/// This thread's record. It must not be kept across a switch, nor past the end of `attach`.
///
/// Never inlined: the compiler would reuse the thread-local's address after a migration.
#[inline(never)]
pub(crate) fn current_record<'a>() -> Option<&'a CarrierRecord> {
    // SAFETY: the pointer is set only while `attach` holds the record.
    unsafe { CURRENT.with(Cell::get).as_ref() }
}

pub(crate) fn set_current_record(record: *const CarrierRecord) {
    CURRENT.with(|current| current.set(record));
}

/// Calls `f` so that its locals lie below the caller's stack pointer.
#[inline(never)]
pub(crate) fn in_younger_frame<R>(f: impl FnOnce() -> R) -> R {
    f()
}

/// Runs `wait` with this thread counted as blocked, if it is a carrier: walks then go on without it.
///
/// `wait` cannot call JIT code or switch stacks; trying to panics. Leaving may have to wait for a
/// stopped world, so do not return a guard of a lock that a walk's visitor takes.
// Never inlined, so that a conservative walk of this stack starts here (rule 13) and finds the
// caller's registers in this frame.
#[inline(never)]
pub fn blocking<R>(wait: impl FnOnce() -> R) -> R {
    struct Leave<'a>(&'a CarrierRecord);
    impl Drop for Leave<'_> {
        fn drop(&mut self) {
            self.0.leave_blocked_region();
        }
    }

    let registers = arch::callee_saved_registers();
    std::hint::black_box(&registers);
    let leave = current_record().filter(|record| record.is_running_here()).map(|record| {
        record.enter_blocked_region(arch::stack_pointer());
        Leave(record)
    });
    let result = in_younger_frame(wait);
    drop(leave);
    std::hint::black_box(&registers);
    result
}

/// Proof that this thread is attached to a [`Registry`].
///
/// It holds nothing: each method looks up the current thread, so one that a coroutine keeps across a
/// migration means the new carrier. A method panics if the thread is no longer attached.
///
/// It cannot be sent to another thread:
///
/// ```compile_fail
/// stackwalk::Registry::new().attach(|carrier| {
///     std::thread::spawn(move || carrier.safepoint());
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Carrier(PhantomData<*const ()>);

impl Carrier {
    pub(crate) fn assume_attached() -> Self {
        Self(PhantomData)
    }

    /// The proof, if this thread is attached.
    #[inline]
    pub fn current() -> Option<Self> {
        current_record().map(|_| Self::assume_attached())
    }

    #[inline]
    pub(crate) fn record<'a>(self) -> &'a CarrierRecord {
        current_record().expect("this thread is no longer attached to a registry")
    }

    #[inline]
    fn running_record<'a>(self) -> &'a CarrierRecord {
        let record = self.record();
        assert!(record.is_running_here(), "this carrier is blocked, or on an unregistered stack");
        record
    }

    /// This carrier's number.
    pub fn id(self) -> CarrierId {
        self.record().id
    }

    /// Whether a walk of `registry` would find a frame that the caller pushed now: this thread is
    /// attached to it, is not blocked, and runs on one of its stacks.
    #[inline]
    pub fn is_running_in(self, registry: &Registry) -> bool {
        current_record().is_some_and(|r| r.registry == *registry && r.is_running_here())
    }

    /// Answers a walk, if one is waiting for this carrier. Otherwise it is one load.
    #[inline]
    pub fn safepoint(self) {
        let record = self.record();
        if record.load_word().any(REQUESTED | STOP) {
            record.reach_safepoint();
        }
    }

    /// As [`blocking`](crate::blocking). The bound keeps this proof, and so JIT code, out of `wait`:
    ///
    /// ```compile_fail
    /// stackwalk::Registry::new().attach(|carrier| carrier.blocking(|| carrier.safepoint()));
    /// ```
    #[inline]
    pub fn blocking<R>(self, wait: impl FnOnce() -> R + Send) -> R {
        blocking(wait)
    }

    /// Wraps the switch with which a coroutine suspends itself, so that walkers know where its live
    /// part ends.
    ///
    /// # Panics
    /// If the caller is blocked, or not on the stack that this carrier mounted last.
    #[inline(always)]
    pub fn suspending<R>(self, switch: impl FnOnce() -> R) -> R {
        self.running_record().top().sp.set(arch::stack_pointer());
        switch()
    }

    /// The stack that this carrier mounted last, or else its own.
    pub fn stack_id(self) -> StackId {
        self.record().top().own_word().id()
    }

    /// The memory of that stack. For a carrier's own, it is the part younger than `attach`.
    pub fn stack_bounds(self) -> StackBounds {
        self.record().top().bounds.get()
    }

    /// The anchors of that stack.
    #[inline]
    pub fn anchors(self) -> Anchors {
        Anchors::of(self.record().top())
    }

    /// The byte that JIT code tests against [`POLL_MASK`]. It is this thread's, so fetch it again
    /// after anything that may have moved the caller to another carrier.
    #[inline]
    pub fn poll_word(self) -> *const u8 {
        std::ptr::from_ref(&self.record().word).cast()
    }

    /// Whether [`CarrierHandle::request_yield`] was called since this last returned true.
    #[inline]
    pub fn take_yield_request(self) -> bool {
        let word = &self.record().word;
        // Relaxed: the request carries no data.
        word.load(Relaxed) & YIELD != 0 && word.fetch_and(!YIELD, Relaxed) & YIELD != 0
    }

    /// A handle for other threads.
    pub fn handle(self) -> CarrierHandle {
        let record = std::ptr::from_ref(self.record());
        // SAFETY: the current record came from `Arc::as_ptr`, and `attach` still holds that `Arc`.
        unsafe {
            Arc::increment_strong_count(record);
            CarrierHandle(Arc::from_raw(record))
        }
    }
}

/// Another thread's view of a carrier. It is harmless once that carrier has left.
#[derive(Clone)]
pub struct CarrierHandle(Arc<CarrierRecord>);

impl CarrierHandle {
    /// The carrier's number.
    pub fn id(&self) -> CarrierId {
        self.0.id
    }

    /// Makes the carrier's polls fire until it calls [`Carrier::take_yield_request`]. A scheduler
    /// preempts with this.
    pub fn request_yield(&self) {
        // Relaxed: the request carries no data.
        self.0.word.fetch_or(YIELD, Relaxed);
    }
}

impl fmt::Debug for CarrierHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CarrierHandle").field(&self.id()).finish()
    }
}

impl CarrierRecord {
    /// Publishes this thread's frames, with the caller's registers, and answers.
    #[cold]
    #[inline(never)]
    fn reach_safepoint(&self) {
        let registers = arch::callee_saved_registers();
        std::hint::black_box(&registers);
        if self.is_running_here() {
            self.set_activity(Activity::Waiting);
            self.top().sp.set(arch::stack_pointer());
            self.serve_walk();
            self.set_activity(Activity::Running);
        }
        std::hint::black_box(&registers);
    }
}
