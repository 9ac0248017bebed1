//! The registry, and how a thread joins and leaves it.

use super::blocking::in_younger_frame;
use super::list::CarrierList;
use super::pause::{Pause, PauseKind};
use super::proof::Carrier;
use super::record::{CarrierRecord, current_record, set_current_record};
use crate::addr::{StackAddr, StackBounds};
use crate::error::{Error, corrupt};
use crate::id::CarrierId;
use crate::stack::{Stack, StackTable};
use crate::sync::{Arc, AtomicBool, IS_MODEL, ThreadSet};
use crate::{arch, sys};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;
use std::time::Instant;

type PauseObserver = Box<dyn Fn(Pause) + Send + Sync>;
type LastResort = dyn Fn() -> bool + Send + Sync;

/// The carriers and stacks of one runtime. Clones share them.
#[derive(Clone)]
pub struct Registry {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) stacks: Arc<StackTable>,
    pub(crate) carriers: CarrierList,
    /// Whether the one [`DirtyStacks`](crate::DirtyStacks) has been given out.
    pub(crate) dirty_stacks_taken: AtomicBool,
    refusing: ThreadSet,
    pause_observer: Option<PauseObserver>,
    /// It decides nothing in the protocol, so loom does not see it.
    last_resorts: parking_lot::Mutex<Vec<Weak<LastResort>>>,
}

impl Registry {
    /// An empty registry. It starts no thread and installs no signal handler.
    pub fn new() -> Self {
        Self::with(None)
    }

    /// An empty registry that reports the pauses of walks that
    /// [ask for it](crate::WalkOptions::report_pauses).
    ///
    /// `observer` usually runs on the paused carrier, in the middle of a mount or a safepoint. It
    /// should be brief, and must not wait for a walk. A panic in it is ignored.
    pub fn with_pause_observer(observer: impl Fn(Pause) + Send + Sync + 'static) -> Self {
        Self::with(Some(Box::new(observer)))
    }

    fn with(pause_observer: Option<PauseObserver>) -> Self {
        Self {
            shared: Arc::new(Shared {
                stacks: Arc::new(StackTable::new(waited_for_claim)),
                carriers: CarrierList::new(),
                dirty_stacks_taken: AtomicBool::new(false),
                refusing: ThreadSet::default(),
                pause_observer,
                last_resorts: Default::default(),
            }),
        }
    }

    /// Runs `work` with this thread as a carrier: one that may run JIT code and mount stacks.
    ///
    /// A walk waits for each carrier's next [safepoint](Carrier::safepoint), so `work` should wrap
    /// long waits in [`Carrier::blocking`].
    pub fn attach<R>(&self, work: impl FnOnce(Carrier) -> R) -> Result<R, Error> {
        let _attachment = Attachment::new(self, arch::stack_pointer())?;
        Ok(in_younger_frame(|| work(Carrier::assume_attached())))
    }

    /// Registers the stack of a coroutine, before its first mount (rule 1).
    ///
    /// # Safety
    /// Whenever the stack has frames, the memory from its stack pointer to `bounds.high` is readable:
    /// drop the result, or discard its frames, before unmapping it.
    pub unsafe fn register_stack(&self, bounds: StackBounds) -> Result<Stack, Error> {
        // SAFETY: the two contracts are the same.
        unsafe { Stack::new(&self.shared.stacks, bounds) }
    }

    /// Adds a way to give up frames that are probably dead, which says whether it gave up any. It
    /// stays for as long as it has a strong reference.
    pub fn add_last_resort(&self, give_up: Weak<dyn Fn() -> bool + Send + Sync>) {
        let mut last_resorts = self.shared.last_resorts.lock();
        if last_resorts.len() == last_resorts.capacity() {
            last_resorts.retain(|it| it.strong_count() > 0);
        }
        last_resorts.push(give_up);
    }

    /// Runs each [last resort](Self::add_last_resort), and says whether any gave up frames. A code
    /// cache calls this before it reports that it is full.
    pub fn run_last_resorts(&self) -> bool {
        let all = Vec::from_iter(self.shared.last_resorts.lock().iter().filter_map(Weak::upgrade));
        all.iter().filter(|give_up| give_up()).count() > 0
    }

    /// Runs `work`, during which a walk that this thread starts gives [`Error::NestedWalk`]. It is for
    /// calling others' code while holding a [`Walk`](crate::Walk), which they would wait for.
    pub fn refusing_walks<R>(&self, work: impl FnOnce() -> R) -> R {
        self.shared.refusing.with_caller(work)
    }

    /// Whether this thread is in a walk's visitor, or otherwise [refusing](Self::refusing_walks).
    pub fn refuses_walks(&self) -> bool {
        self.shared.refusing.has_caller()
    }

    /// Reports a pause of `carrier` that ends now.
    pub(crate) fn report_pause(&self, carrier: CarrierId, kind: PauseKind, began: Instant) {
        if let Some(observer) = &self.shared.pause_observer {
            let pause = Pause::since(began, carrier, kind);
            // Unwinding from here would leave a mount half done. The panic hook has spoken already.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(pause)));
        }
    }
}

/// A wait for one's own stack is a pause, if the caller is a carrier.
fn waited_for_claim(stacks: &StackTable, began: Instant) {
    if let Some(record) = current_record().filter(|record| record.is_of(stacks)) {
        record.report_pause(record.load_word(), PauseKind::Claim, began);
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

/// Two handles are equal if they are clones of one registry.
impl PartialEq for Registry {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Registry {}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}

/// This thread's membership of a registry.
struct Attachment {
    record: Arc<CarrierRecord>,
    native: Stack,
}

impl Attachment {
    fn new(registry: &Registry, sp: StackAddr) -> Result<Self, Error> {
        if current_record().is_some() {
            return Err(Error::AlreadyAttached);
        }
        let whole = sys::thread_stack()?;
        if !whole.contains(sp) {
            return Err(Error::NotOnNativeStack);
        }
        // No JIT frame can lie in the older part. A model's anchors lie anywhere.
        let bounds = if IS_MODEL { whole } else { StackBounds { high: sp, ..whole } };
        // SAFETY: the stack is this thread's, and `attach` drops the handle before it returns.
        let native = unsafe { registry.register_stack(bounds) }?;
        let slot = native.slot();
        let mut claim = native.table.claim_own(slot);
        slot.set_parent(std::ptr::null());
        claim.word = claim.word.mounted();
        drop(claim);

        let record = registry.shared.carriers.join(|id| CarrierRecord::new(id, registry, slot));
        set_current_record(Arc::as_ptr(&record));
        record.leave_blocked_region();
        Ok(Self { record, native })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let slot = self.native.slot();
        if !std::ptr::eq(self.record.top(), slot) {
            corrupt(format_args!("{} left with a stack mounted", self.record.id));
        }
        // Answers first, if a walk is waiting (rule 8).
        self.record.enter_blocked_region(slot.bounds.get().high);
        self.record.registry.shared.carriers.leave(&self.record);
        set_current_record(std::ptr::null());
        slot.forget_frames();
        slot.publish(slot.own_word().finished());
    }
}
