//! `attach`: making the calling thread run as a carrier, wherever it is called from (rule 16).
//!
//! | the thread is | so `attach` |
//! | --- | --- |
//! | running in this registry | does nothing |
//! | blocked in it, on this stack | wakes it, and blocks it again afterwards: an *upcall* |
//! | idle or no member, on its own stack | gives the carrier's own stack the part beneath the call |
//! | otherwise not running in it | registers that part of the *foreign fiber* that it is on, and mounts it |
//! | running in another registry | first blocks it there |

use super::blocking::{blocking, in_younger_frame};
use super::carrier::Carrier;
use super::membership::Membership;
use super::switch::Outgoing;
use crate::addr::{StackAddr, StackBounds};
use crate::error::{Error, corrupt};
use crate::registry::Registry;
use crate::registry::{Activity, CarrierRecord, Scope, current_record, set_current_record};
use crate::registry::{BLOCKED, STOP};
use crate::stack::Stack;
use crate::sync::{Arc, IS_MODEL};
use crate::{arch, plant, sys};
use std::cell::{Cell, RefCell};
use std::ptr;

impl Registry {
    /// Runs `work` with this thread as a carrier: one that may run JIT code and mount stacks.
    ///
    /// A walk waits for each carrier's next [safepoint](Carrier::safepoint), so `work` should wrap
    /// long waits in [`Carrier::blocking`].
    ///
    /// It may be called from anywhere, to any depth:
    ///
    /// - Inside another `attach` to this registry, it only runs `work`.
    /// - Inside a [blocked region](blocking), as native code's callback is, the carrier runs again until
    ///   `work` returns. The frames beneath stay live.
    /// - Inside an `attach` to another registry, the thread counts as blocked there meanwhile, and a
    ///   coroutine of that registry that it is on cannot suspend.
    /// - On a fiber that was never registered, it registers the part that `work` uses. That fiber may
    ///   switch away, and go on on any thread, inside a blocked region and nowhere else. An `attach`
    ///   inside that region registers a stack of its own, with another [id](Carrier::stack_id): the
    ///   [anchors](Carrier::anchors) of the outer one do not serve there.
    ///
    /// # Errors
    /// If the thread is running in this registry but has switched stacks without saying so; if it has
    /// stopped the world; or from a pause observer.
    pub fn attach<R>(&self, work: impl FnOnce(Carrier) -> R) -> Result<R, Error> {
        match current_record() {
            Some(record) if record.registry != *self => blocking(|| {
                let _floor = RaisedFloor::if_on_this_stack();
                self.enter(work)
            }),
            _ => self.enter(work),
        }
    }

    fn enter<R>(&self, work: impl FnOnce(Carrier) -> R) -> Result<R, Error> {
        // A foreign fiber's state is pointed to, so it has a place here before it is made.
        let mut fiber = None;
        let _entered = Entered::new(self, arch::stack_pointer(), Span::Closure(&mut fiber))?;
        Ok(in_younger_frame(|| work(Carrier::assume_attached())))
    }
}

/// How many bytes of frames may return while a stack is blocked: a kibibyte of a C caller's, and ours.
pub(super) const RETURNING_FRAMES: usize = 1536;

/// Which frames an `attach` is for.
pub(super) enum Span<'a> {
    /// Those beneath the call. A foreign fiber's state is put here.
    Closure(&'a mut Option<ForeignFiber>),
    /// The caller's too. Nobody knows where that ends, so it takes in the whole stack.
    Caller,
}

/// What an `attach` must undo.
#[expect(dead_code, reason = "the fields are there to be dropped")]
pub(super) enum Entered {
    Nested,
    Upcall(Upcall),
    OwnStack(Stay),
    /// It is undone as it is dropped.
    ForeignFiber,
}

impl Entered {
    #[inline(never)]
    pub(super) fn new(registry: &Registry, sp: StackAddr, span: Span<'_>) -> Result<Self, Error> {
        let record = registry.record_of_thread();
        if let Some(record) = record {
            if record.is_current() && record.is_running_here() {
                return Ok(Self::Nested);
            }
            record.check_can_wake()?;
            if record.top().bounds.get().contains(sp)
                && sp.0 < record.top().sp().0 + RETURNING_FRAMES
            {
                return Ok(Self::Upcall(Upcall::new(record)));
            }
        }
        // No JIT frame can lie in the older part. A model's anchors lie anywhere.
        let younger = |low| if IS_MODEL { StackBounds::ALL } else { StackBounds { low, high: sp } };
        let (membership, own) = (Membership::of(registry, None)?, own_stack()?);
        if membership.0.is_idle() && own.contains(sp) {
            let bounds = if matches!(span, Span::Caller) { own } else { younger(own.low) };
            return Ok(Self::OwnStack(Stay::on_own_stack(membership, bounds)));
        }
        let Span::Closure(fiber) = span else {
            return Err(Error::Misuse(
                "this fiber has not been mounted: use `exuvia_mount`, or `exuvia_attach` with its callback",
            ));
        };
        // SAFETY: the memory is that of our callers' callees, and `enter` drops the handle.
        let stack =
            unsafe { registry.register_stack(younger(StackAddr(sp.0 & !(sys::PROBE_STEP - 1)))) }?;
        fiber
            .insert(ForeignFiber { stack, stay: RefCell::new(None), parked_from: Cell::new(None) })
            .mount(membership);
        Ok(Self::ForeignFiber)
    }
}

#[inline(never)]
fn own_stack() -> Result<StackBounds, Error> {
    thread_local!(static KNOWN: Cell<Option<StackBounds>> = const { Cell::new(None) });
    // A model's threads share this one.
    let bounds = KNOWN.get().filter(|_| !IS_MODEL).map_or_else(sys::thread_stack, Ok)?;
    KNOWN.set(Some(bounds));
    Ok(bounds)
}

impl CarrierRecord {
    /// Whether this thread, which is not running on the top of this chain, may begin to.
    pub(super) fn check_can_wake(&self) -> Result<(), Error> {
        let word = self.load_word();
        match self.activity() {
            Activity::Running => Err(Error::NotOnNativeStack),
            _ if !word.any(BLOCKED) => Err(Error::AlreadyAttached),
            _ if word.any(STOP) && self.registry.refuses_walks() => Err(Error::WorldStopped),
            _ => Ok(()),
        }
    }

    /// Makes it the thread's current record, and gives the one that was.
    fn make_current(&self) -> *const Self {
        let outer = current_record().map_or(ptr::null(), ptr::from_ref);
        set_current_record(self);
        outer
    }
}

/// A blocked carrier that runs again on the same stack. That stack may move to another carrier
/// meanwhile, unless `outer` is set: it is then the floor.
pub(super) struct Upcall {
    blocked_at: StackAddr,
    outer: Option<*const CarrierRecord>,
}

impl Upcall {
    fn new(record: &CarrierRecord) -> Self {
        let outer = (!record.is_current()).then(|| record.make_current());
        record.wake(Activity::Running);
        plant!(UpcallStaysBlocked => _ = record.word.fetch_or(BLOCKED, crate::sync::Ordering::Release));
        Self { blocked_at: record.top().sp(), outer }
    }
}

impl Drop for Upcall {
    fn drop(&mut self) {
        match current_record().filter(|record| record.is_running_here()) {
            Some(record) => record.enter_blocked_region(self.blocked_at),
            None => corrupt(format_args!("an upcall ended on a thread that was not running it")),
        }
        self.outer.inspect(|&outer| set_current_record(outer));
    }
}

/// Keeps a registry's coroutine from suspending while another registry has frames on it.
pub(super) struct RaisedFloor(Arc<CarrierRecord>, Scope);

impl RaisedFloor {
    pub(super) fn if_on_this_stack() -> Option<Self> {
        let record =
            current_record().filter(|it| it.top().bounds.get().contains(arch::stack_pointer()))?;
        Some(Self(record.share(), record.scope.replace(Scope::on(record.top()))))
    }
}

impl Drop for RaisedFloor {
    fn drop(&mut self) {
        self.0.scope.set(self.1);
    }
}

/// A stretch in which a thread runs on a stack that `attach` has put on its chain. Afterwards the carrier
/// is blocked or idle, as it was.
pub(super) struct Stay {
    membership: Membership,
    outer: *const CarrierRecord,
    outer_scope: Scope,
    /// What becomes of a foreign fiber's frames.
    outgoing: Outgoing,
}

impl Stay {
    /// Leaves the carrier awake, and mounting.
    fn new(membership: Membership) -> Self {
        let record = &membership.0;
        let (outer, outer_scope) = (record.make_current(), record.scope.get());
        record.wake(Activity::Mounting);
        plant!(StayIdle => _ = record.word.fetch_or(BLOCKED, crate::sync::Ordering::Release));
        Self { membership, outer, outer_scope, outgoing: Outgoing::Ends }
    }

    fn on_own_stack(membership: Membership, bounds: StackBounds) -> Self {
        let stay = Self::new(membership);
        let record = &stay.membership.0;
        record.top().bounds.set(bounds);
        record.top().forget_frames();
        record.set_activity(Activity::Running);
        stay
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        let record = &self.membership.0;
        // First, since nothing else of the record may be read from another thread.
        if !record.is_current() || !record.is_running_here() {
            corrupt(format_args!("a fiber switched away inside `attach`, but outside `blocking`"));
        } else if !record.is_on_floor() {
            corrupt(format_args!("{} left with a stack mounted", record.id));
        }
        record.set_activity(Activity::Unmounting);
        if record.scope.replace(self.outer_scope).fiber.is_null() {
            record.top().bounds.set(StackBounds::EMPTY);
            record.top().forget_frames();
        } else {
            record.release_top(self.outgoing);
        }
        record.block();
        set_current_record(self.outer);
    }
}

/// The part of an unregistered fiber that lies beneath an `attach`. It is parked in each blocked region,
/// so that the fiber is then tied to no thread.
pub(super) struct ForeignFiber {
    /// Dropped before the stack.
    stay: RefCell<Option<Stay>>,
    stack: Stack,
    parked_from: Cell<Option<Arc<CarrierRecord>>>,
}

impl ForeignFiber {
    fn mount(&self, membership: Membership) {
        let stay = Stay::new(membership);
        let (record, slot) = (&stay.membership.0, self.stack.slot());
        record.take_on(record.top(), slot);
        // SAFETY: it is mounted here. It was off the chain if it made a diversion while blocked.
        unsafe { record.registry.shared.diversions.apply_to_mounted(slot) };
        record.scope.set(Scope { fiber: ptr::from_ref(self).cast(), ..Scope::on(slot) });
        record.set_activity(Activity::Running);
        self.stay.replace(Some(stay));
    }

    /// The caller runs on this fiber, whose registers lie at or above `sp`.
    #[cold]
    pub(super) fn park(&self, sp: StackAddr) {
        let mut stay = self.stay.take().expect("a fiber that runs is mounted");
        self.stack.slot().leave_at(sp);
        self.parked_from.set(Some(stay.membership.0.clone()));
        stay.outgoing = Outgoing::Parks;
        plant!(ForgetParkedFiber => stay.outgoing = Outgoing::Ends);
    }

    /// Its youngest anchor, if it is parked.
    pub(super) fn anchor_if_it_can_wake(&self) -> Result<Option<StackAddr>, Error> {
        let Some(earlier) = self.parked_from.take() else { return Ok(None) };
        let registry = earlier.registry.clone();
        self.parked_from.set(Some(earlier));
        if registry.refuses_walks() && registry.shared.carriers.is_stopped() {
            return Err(Error::WorldStopped);
        }
        Ok(Some(self.stack.slot().anchor()))
    }

    /// Mounts it on the calling thread. Nothing can be returned or unwound to: the caller may be JIT code.
    #[cold]
    pub(super) fn unpark(&self) {
        let earlier = self.parked_from.take().expect("a fiber is unparked once");
        let joined = Membership::of(&earlier.registry.clone(), Some(earlier));
        match joined.and_then(|membership| membership.0.check_can_wake().map(|()| membership)) {
            Ok(membership) => self.mount(membership),
            Err(error) => corrupt(format_args!("a fiber cannot leave `blocking`: {error}")),
        }
    }
}
