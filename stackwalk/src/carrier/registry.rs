//! The registry, and how a thread joins and leaves it.

use super::blocking::in_younger_frame;
use super::list::Roster;
use super::pause::{Pause, PauseKind};
use super::proof::{Carrier, CarrierId};
use super::record::{CarrierRecord, current_record, set_current_record};
use crate::addr::{StackAddr, StackBounds};
use crate::error::Error;
use crate::stack::{ClaimGuard, Slot, Stack, StackTable};
use crate::sync::{Arc, AtomicBool, ThreadSet};
use crate::unwind::corrupt;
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
    pub(crate) stacks: StackTable,
    pub(crate) roster: Roster,
    /// Whether the one [`DirtyStacks`](crate::DirtyStacks) has been given out.
    pub(crate) dirty_stacks_taken: AtomicBool,
    visitors: ThreadSet,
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
                stacks: StackTable::new(),
                roster: Roster::new(),
                dirty_stacks_taken: AtomicBool::new(false),
                visitors: ThreadSet::default(),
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
        let _attachment = Attachment::new(self, crate::arch::stack_pointer())?;
        Ok(in_younger_frame(|| work(Carrier::assume_attached())))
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

    /// The threads that an open walk is waiting for, while they run an embedder's code.
    #[doc(hidden)]
    pub fn visitors(&self) -> &ThreadSet {
        &self.shared.visitors
    }

    /// Reports a pause of `carrier` that ends now.
    pub(crate) fn report_pause(&self, carrier: CarrierId, kind: PauseKind, began: Instant) {
        if let Some(observer) = &self.shared.pause_observer {
            let pause = Pause::since(began, carrier, kind);
            // Unwinding from here would leave a mount half done. The panic hook has spoken already.
            let _ = catch_unwind(AssertUnwindSafe(|| observer(pause)));
        }
    }

    /// Claims a stack whose handle the caller holds. If that keeps a carrier waiting, it is a pause.
    pub(crate) fn claim_own<'a>(&self, slot: &'a Slot) -> ClaimGuard<'a> {
        let mut began = None;
        let claim = slot.claim_own(|| _ = began.get_or_insert_with(Instant::now));
        if let Some(began) = began
            && let Some(record) = current_record()
            && record.registry == *self
        {
            record.report_pause(record.load_word(), PauseKind::Claim, began);
        }
        claim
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
        // SAFETY: the stack is this thread's, and `attach` drops the handle before it returns.
        let native = unsafe { registry.register_stack(native_bounds(sp)?) }?;
        let slot = native.slot();
        let mut claim = slot.claim_own(|| ());
        slot.set_parent(std::ptr::null());
        claim.word = claim.word.mounted();
        drop(claim);

        let record = registry.shared.roster.join(|id| CarrierRecord::new(id, registry, slot));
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
        self.record.registry.shared.roster.leave(&self.record);
        set_current_record(std::ptr::null());
        slot.forget_frames();
        slot.publish(slot.own_word().finished());
    }
}

/// The part of this thread's stack that is younger than `sp`. No JIT frame can lie in the rest.
#[cfg(not(loom))]
fn native_bounds(sp: StackAddr) -> Result<StackBounds, Error> {
    let mut attributes = std::mem::MaybeUninit::uninit();
    // SAFETY: the thread is our own, and the call initialises `attributes`.
    let status = unsafe { libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) };
    if status != 0 {
        let cause = std::io::Error::from_raw_os_error(status);
        return Err(Error::Os { call: "pthread_getattr_np", cause });
    }
    let (mut low, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: `attributes` was initialised above, and is not used after it is destroyed.
    unsafe {
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    let whole = StackBounds { low: StackAddr(low.addr()), high: StackAddr(low.addr() + size) };
    whole.contains(sp).then_some(StackBounds { high: sp, ..whole }).ok_or(Error::NotOnNativeStack)
}

/// Loom's threads run on stacks of its own, so models walk precisely.
#[cfg(loom)]
fn native_bounds(_sp: StackAddr) -> Result<StackBounds, Error> {
    Ok(StackBounds { low: StackAddr(0), high: StackAddr(usize::MAX) })
}
