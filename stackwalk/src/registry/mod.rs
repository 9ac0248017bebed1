//! The registry: the carriers and stacks of one runtime.

mod carriers;
mod current;
mod dormant;
mod editor;
mod handshake;
mod loaded;
mod make_way;
mod pause;
mod record;
mod report;
mod shared_work;
mod stopwatch;
mod word;

pub(crate) use carriers::{Asking, FrozenList};
pub(crate) use current::{
    current_record, memberships, own_stack, set_current_record, set_first_membership,
};
pub(crate) use editor::{FrameEditor, Frozen};
pub use pause::{Pause, PauseKind};
pub(crate) use record::{Activity, Attachment, BlockedAt, CarrierRecord, Floor, Reentry};
pub(crate) use report::Report;
pub use report::{StackInfo, StackState, UnattachedStack};
pub(crate) use stopwatch::Stopwatch;
pub use word::POLL_MASK;
pub(crate) use word::{CarrierState, Demands};

use self::carriers::CarrierList;
pub(crate) use self::current::expect_forks;
use self::shared_work::SharedWork;
use crate::addr::StackBounds;
use crate::call::CallTable;
use crate::error::Error;
use crate::id::CarrierId;
use crate::stack::{Backlog, Stack, StackTable};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, ThreadSet, forks, plain};
use crate::sys::undisturbed;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;
use std::time::{Duration, Instant};

pub(crate) const DEFAULT_DEADLINE: Duration = Duration::from_secs(5);

type PauseObserver = dyn Fn(Pause) + Send + Sync;

/// The carriers and stacks of one runtime. Clones share them.
#[derive(Clone)]
pub struct Registry {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) stacks: Arc<StackTable>,
    pub(crate) carriers: CarrierList,
    pub(crate) calls: CallTable,
    /// Whoever must find it has made it, or has learnt of a walk that was announced afterwards.
    pub(crate) editor: std::sync::OnceLock<Box<dyn FrameEditor>>,
    pub(crate) refusing: ThreadSet,
    /// One for each `DirtyStacks`.
    pub(crate) backlogs: WeakList<Backlog>,
    pause_observers: WeakList<PauseObserver>,
    pub(crate) shared_work: SharedWork,
    /// In nanoseconds. Relaxed: it guards no data.
    deadline: std::sync::atomic::AtomicU64,
    pub(crate) helpers: WeakList<dyn Fn() + Send + Sync>,
    /// Whether a thread has ever attached on a foreign fiber. Relaxed: it is set before any code runs there, and a
    /// walk that has read that fiber's frames has since made a system call.
    pub(crate) has_had_foreign_fiber: std::sync::atomic::AtomicBool,
    /// The process that it belongs to. It changes only in a child, while that has one thread.
    pub(crate) forks: std::sync::atomic::AtomicU32,
}

impl Shared {
    pub(crate) fn freeze_lists(&self) -> impl Sized {
        (
            self.editor.get().map(|it| it.freeze()),
            self.refusing.freeze(),
            self.backlogs.0.lock(),
            self.pause_observers.0.lock(),
            self.shared_work.freeze(),
            self.helpers.0.lock(),
        )
    }
}

/// What others have added, for as long as they keep it. It orders nothing, so loom does not see it.
pub(crate) struct WeakList<T: ?Sized>(plain::Mutex<Vec<Weak<T>>>);

impl<T: ?Sized> WeakList<T> {
    fn new() -> Self {
        Self(plain::Mutex::default())
    }

    pub(crate) fn push(&self, item: Weak<T>) {
        let mut items = self.0.lock();
        items.retain(|it| it.strong_count() > 0);
        items.push(item);
    }

    pub(crate) fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl Registry {
    pub(crate) fn unlisted() -> Self {
        expect_forks();
        let stacks = Arc::new(StackTable::new(waited_for_claim));
        Self {
            shared: Arc::new(Shared {
                calls: CallTable::new(&stacks),
                stacks,
                carriers: CarrierList::new(),
                editor: Default::default(),
                refusing: ThreadSet::default(),
                backlogs: WeakList::new(),
                pause_observers: WeakList::new(),
                shared_work: SharedWork::new(),
                deadline: (DEFAULT_DEADLINE.as_nanos() as u64).into(),
                helpers: WeakList::new(),
                has_had_foreign_fiber: false.into(),
                forks: forks().into(),
            }),
        }
    }

    /// How long a carrier may take to answer a walk or a scan that sets no deadline of its own. It is five seconds at
    /// first. A code cache that makes the registry sets it to the deadline of its cycles.
    pub fn deadline(&self) -> Duration {
        Duration::from_nanos(self.shared.deadline.load(Relaxed))
    }

    /// Changes the [`deadline`](Self::deadline) of later walks.
    pub fn set_deadline(&self, deadline: Duration) {
        self.shared.deadline.store(deadline.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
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

    /// Has `observer` hear of the pauses of walks that [ask for it](crate::WalkOptions::report_pauses), for as long as
    /// it has a strong reference.
    ///
    /// It usually runs on the paused carrier, in the middle of a mount or a safepoint. It should be brief, and must not
    /// wait for a walk. A panic in it is ignored.
    pub fn add_pause_observer(&self, observer: Weak<dyn Fn(Pause) + Send + Sync>) {
        self.shared.pause_observers.push(observer);
    }

    #[inline]
    pub(crate) fn editor(&self) -> Option<&dyn FrameEditor> {
        self.shared.editor.get().map(|it| &**it)
    }

    /// Whether it was made in another process, and not taken over.
    pub(crate) fn is_left_behind(&self) -> bool {
        self.shared.forks.load(Relaxed) != forks()
    }

    /// Whether this thread keeps the world stopped, and so would wait for itself to run as a carrier.
    pub(crate) fn is_stopped_by_caller(&self) -> bool {
        refuses_walks(self) && self.shared.carriers.is_stopped()
    }

    /// Reports a pause of `carrier` that ends now.
    pub(crate) fn report_pause(&self, carrier: CarrierId, kind: PauseKind, began: Instant) {
        let pause = Pause::since(began, carrier, kind);
        for observer in self.shared.pause_observers.all() {
            // Unwinding from here would leave a mount half done. The panic hook has spoken already.
            let _ = undisturbed(|| catch_unwind(AssertUnwindSafe(|| observer(pause))));
        }
    }
}

/// Runs `work`, during which a walk that this thread starts gives [`Error::NestedWalk`]. It is for calling others'
/// code while holding a walk, which they would wait for.
pub fn refusing_walks<R>(registry: &Registry, work: impl FnOnce() -> R) -> R {
    registry.shared.refusing.with_caller(work)
}

/// Whether this thread is in a walk's visitor, or otherwise [refusing](refusing_walks).
pub fn refuses_walks(registry: &Registry) -> bool {
    registry.shared.refusing.has_caller()
}

/// A wait for one's own stack is a pause, if the caller is a carrier.
fn waited_for_claim(stacks: &StackTable, began: Instant) {
    if let Some(record) = current_record().filter(|record| record.is_of(stacks)) {
        record.report_pause(record.word.load(), PauseKind::Claim, began);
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::CodeAddr;

    #[test]
    fn weak_list_drops_the_dead_as_it_grows() {
        let list = WeakList::new();
        (0..3).for_each(|number| list.push(Arc::downgrade(&Arc::new(number))));
        assert_eq!(list.0.lock().len(), 1);
    }

    #[test]
    fn wait_for_a_claim_is_a_pause_of_the_carrier() {
        let (registry, (sender, pauses)) = (Registry::new(), std::sync::mpsc::channel());
        let observer = Arc::new(move |pause: Pause| sender.send(pause.kind).unwrap());
        registry.add_pause_observer(Arc::downgrade(&observer) as _);
        let mut options = crate::WalkOptions::new(CodeAddr(1)..CodeAddr(2), crate::Walker::Precise);
        options.report_pauses = true;
        let wait = |_| {
            let _walk = crate::walk::DirtyStacks::new(&registry).begin(&options, None).unwrap();
            waited_for_claim(&registry.shared.stacks, Instant::now());
        };
        registry.attach(wait).unwrap();
        assert!(pauses.try_iter().any(|kind| kind == PauseKind::Claim));
    }
}
