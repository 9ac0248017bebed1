//! `attach`: making the calling thread run as a carrier, wherever it is called from (rule 16).
//!
//! | the thread is | so `attach` |
//! | --- | --- |
//! | running in this registry | does nothing |
//! | blocked in it, on this stack | wakes it, and blocks it again afterwards: an *upcall* |
//! | idle or no member, on its own stack | gives the carrier's own stack the part that is younger than the call |
//! | otherwise not running in it | registers that part of the [foreign fiber](super::foreign) that it is on |
//! | running in another registry | first blocks it there |

use super::blocking::{blocking, in_younger_frame};
use super::carrier::Carrier;
use super::foreign::ForeignFiber;
use super::jump::entry_depth;
use super::membership::Membership;
use crate::addr::{StackAddr, StackBounds};
use crate::error::{Error, corrupt};
use crate::registry::refuses_walks;
use crate::registry::{Activity, Attachment, BlockedAt, CarrierRecord, Floor, Reentry, Registry};
use crate::registry::{current_record, memberships, own_stack, set_current_record};
use crate::stack::RETURNING_FRAMES;
use crate::sync::IS_MODEL;
use crate::sys::keeping_errno;
use crate::{arch, plant};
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
    ///   `work` returns. The older frames stay live.
    /// - Inside an `attach` to another registry, the thread counts as blocked there meanwhile, and a
    ///   coroutine of that registry that it is on cannot suspend.
    /// - On a fiber that was never registered, it registers the part that `work` uses. That fiber may
    ///   switch away, and go on on any thread, inside a blocked region and nowhere else. An `attach`
    ///   inside that region registers a stack of its own, with another [id](Carrier::stack_id): the
    ///   [anchors](Carrier::anchors) of the outer one do not serve there.
    ///
    /// Such a fiber needs a guard page. Its stack's end is found by probing for that page, with one system call for each 4
    /// KiB. Without a guard, a neighbouring fiber may be taken for more of this one.
    ///
    /// # Errors
    /// If the thread is running in this registry but has switched stacks without saying so; if it has
    /// stopped the world; or from a pause observer.
    pub fn attach<R>(&self, work: impl FnOnce(Carrier) -> R) -> Result<R, Error> {
        match current_record() {
            Some(record) if record.registry != *self => blocking(|| {
                let _floor = NoSuspend::if_on_this_stack();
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

/// Which frames an `attach` is for.
pub(super) enum Span<'a> {
    /// Those that are younger than the call. A foreign fiber's state is put here.
    Closure(&'a mut Option<ForeignFiber>),
    /// The caller's too, which has its scope there. Nobody knows where its frame ends, so it takes in the whole stack.
    Caller(StackAddr),
}

/// What an `attach` must undo as it is dropped.
pub(super) enum Entered {
    /// It is nested, or its `ForeignFiber` undoes it.
    Nothing,
    /// A blocked carrier runs again on the same stack. That stack may move to another carrier meanwhile, unless
    /// `outer` is set: it is then the floor.
    Upcall { blocked: BlockedAt, outer: Option<*const CarrierRecord> },
    /// The record has the rest, where a jump cannot lose it.
    OwnStack(*const CarrierRecord),
}

impl Entered {
    #[inline(never)]
    pub(super) fn new(registry: &Registry, sp: StackAddr, span: Span<'_>) -> Result<Self, Error> {
        if let Some(record) = registry.record_of_thread() {
            if record.is_current() && record.runs_or_has_jumped_to(sp) {
                // One that is opened again has been jumped out of.
                let is_again = |it: Attachment| matches!(span, Span::Caller(at) if at == it.scope);
                let is_again = record.attachment.get().is_some_and(is_again);
                if is_again && record.depth.get() == 0 {
                    // Their frames went with the jump.
                    record.top().forget_frames();
                    // SAFETY: the caller runs on it.
                    unsafe { record.top().keep_upcalls(0) };
                }
                return Ok(if is_again { Self::OwnStack(record) } else { Self::Nothing });
            }
            record.check_can_wake()?;
            if record.top().bounds.get().contains(sp)
                && sp.0 < record.top().sp().0 + RETURNING_FRAMES
            {
                let outer = (!record.is_current()).then(|| record.make_current());
                let blocked = BlockedAt::wake(record);
                if outer.is_some() {
                    let (depth, anchor) = (entry_depth(), record.top().youngest_anchor.get());
                    let reentry = Reentry { depth, anchor, blocked };
                    keeping_errno(|| record.reentries.borrow_mut().push(reentry));
                }
                plant!(UpcallStaysBlocked => record.word.block_unawares());
                return Ok(Self::Upcall { blocked, outer });
            }
        }
        let (membership, own) = (Membership::of(registry, None)?, own_stack(sp)?);
        match span {
            _ if membership.is_idle() && own.contains(sp) => {
                Ok(Self::on_own_stack(membership, own, sp, &span))
            }
            Span::Closure(fiber) => {
                ForeignFiber::enter(fiber, membership, sp).map(|()| Self::Nothing)
            }
            Span::Caller(_) => Err(Error::Misuse(
                "this fiber has not been mounted, so only a callback can run attached on it",
            )),
        }
    }

    fn on_own_stack(record: Membership, own: StackBounds, sp: StackAddr, span: &Span<'_>) -> Self {
        let (bounds, scope) = match *span {
            Span::Caller(scope) => (own, scope),
            Span::Closure(_) => (younger_part(own.low, sp), StackAddr(0)),
        };
        let (depth, outer) = (entry_depth(), record.start_running());
        record.attachment.set(Some(Attachment { outer, depth, scope }));
        record.top().bounds.set(bounds);
        record.top().forget_frames();
        record.set_activity(Activity::Running);
        Self::OwnStack(&raw const **std::mem::ManuallyDrop::new(record))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        match self {
            Self::Nothing => {}
            Self::Upcall { blocked, outer } => {
                let record = current_record().filter(|it| it.rejoin().is_ok());
                let Some(record) = record else {
                    corrupt(format_args!("an upcall ended on a thread that was not running it"))
                };
                blocked.block_again(record);
                if let Some(outer) = *outer {
                    record.reentries.borrow_mut().pop();
                    set_current_record(outer);
                }
            }
            &mut Self::OwnStack(record) => {
                // Nothing of a record may be read from another thread.
                let record = memberships().find(|&it| ptr::eq(it, record));
                match record.and_then(|it| Some((it, it.attachment.get()?))) {
                    Some((it, own))
                        if it.rejoin_scope(own.depth + 1, ptr::null()).is_ok()
                            && it.is_on_floor() =>
                    {
                        drop(it.detach(own));
                    }
                    _ => corrupt(format_args!("{SWITCHED_AWAY}, or left a stack mounted")),
                }
            }
        }
    }
}

pub(super) const SWITCHED_AWAY: &str =
    "a fiber switched away inside `attach`, but outside `blocking`";

/// No JIT frame can lie in the older part. A model's anchors lie anywhere.
pub(super) fn younger_part(low: StackAddr, sp: StackAddr) -> StackBounds {
    if IS_MODEL { StackBounds::ALL } else { StackBounds { low, high: sp } }
}

impl CarrierRecord {
    /// Whether this thread, which is not running on the top of this chain, may begin to.
    #[inline]
    pub(super) fn check_can_wake(&self) -> Result<(), Error> {
        let word = self.word.load();
        match self.activity() {
            Activity::Running => Err(Error::NotOnNativeStack),
            _ if !word.is_blocked() => Err(Error::AlreadyAttached),
            _ if word.is_stopped() && refuses_walks(&self.registry) => Err(Error::WorldStopped),
            _ => Ok(()),
        }
    }

    /// Makes it the thread's current record, and gives the one that was.
    fn make_current(&self) -> *const Self {
        let outer = current_record().map_or(ptr::null(), ptr::from_ref);
        set_current_record(self);
        outer
    }

    /// The same, and leaves it awake and mounting.
    pub(super) fn start_running(&self) -> *const Self {
        let outer = self.make_current();
        self.wake(Activity::Mounting);
        plant!(StayIdle => self.word.block_unawares());
        outer
    }

    /// Ends the `attach` that took it out of idleness. It is awake, with nothing mounted. Dropping the result may run the
    /// embedder's destructors.
    pub(super) fn detach(&self, attachment: Attachment) -> Membership {
        self.set_activity(Activity::Unmounting);
        self.clear_own_stack();
        self.block();
        set_current_record(attachment.outer);
        // SAFETY: `on_own_stack` has forgotten one, and the attachment has gone.
        unsafe { Membership::forgotten(self) }
    }
}

/// Keeps a registry's coroutine from suspending while another registry has frames on it.
pub(super) struct NoSuspend(*const CarrierRecord, Floor);

impl NoSuspend {
    pub(super) fn if_on_this_stack() -> Option<Self> {
        let record =
            current_record().filter(|it| it.top().bounds.get().contains(arch::stack_pointer()))?;
        Some(Self(record, record.floor.replace(Floor::on(record.top()))))
    }
}

impl Drop for NoSuspend {
    fn drop(&mut self) {
        memberships().find(|&it| ptr::eq(it, self.0)).inspect(|it| it.floor.set(self.1));
    }
}
