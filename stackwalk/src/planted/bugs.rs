//! The bugs that can be planted. `tests/loom/src/planted.rs` says what catches each.
//!
//! Each is a `plant!` line at the place where the mistake would be made.

use crate::registry::CarrierRecord;
use crate::stack::StackTable;
use crate::sync::plain::Mutex;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The environment variable that names the bug to plant. Unset, none is.
pub const VARIABLE: &str = "EXUVIA_PLANT";

macro_rules! bugs {
    ($($(#[$doc:meta])* $bug:ident = $name:literal,)*) => {
        /// A known way to free live code.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Bug {
            $($(#[$doc])* $bug,)*
        }

        impl Bug {
            const ALL: &[Self] = &[$(Self::$bug),*];

            /// The value of [`VARIABLE`] that plants it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$bug => $name,)*
                }
            }
        }
    };
}

bugs! {
    /// Parked stacks are never walked. OpenJ9's first.
    SkipUnmounted = "skip-unmounted",
    /// The stacks of a carrier that is in the middle of a mount are taken to be empty. OpenJ9's second.
    MissMountInProgress = "miss-mount-in-progress",
    /// A carrier's own stack is left out while a continuation is mounted on it.
    SkipCarriersOwnStack = "skip-carriers-own-stack",
    /// Only the stacks that were dirty before the handshakes are walked.
    ReadDirtySetEarly = "read-dirty-set-early",
    /// A stack that has a summary stays clean when it runs again.
    TrustStaleSummary = "trust-stale-summary",
    /// A stack's dirty bit is cleared after the walker's claim has ended.
    ClearDirtyOutsideClaim = "clear-dirty-outside-claim",
    /// A carrier that has answered mounts a stack without reporting it.
    DropMountBarrier = "drop-mount-barrier",
    /// Bodies retired during the handshakes are candidates too.
    TakeCandidatesLate = "take-candidates-late",
    /// A pin that is released during a cycle does not count for that cycle.
    ForgetReleasedPin = "forget-released-pin",
    /// A pin or a call that is added between the slices of a sweep does not save the group that it leads into.
    OverlookLateHolder = "overlook-late-holder",
    /// A stack's state word is stored with `Relaxed` in place of `Release`.
    WeakenStateWord = "weaken-state-word",
    /// An upcall runs JIT code while its carrier still counts as blocked.
    UpcallStaysBlocked = "upcall-stays-blocked",
    /// A foreign fiber that blocks is taken to have no frames.
    ForgetParkedFiber = "forget-parked-fiber",
    /// A stack that a paired switch leaves is taken to have ended.
    EndOutgoingStack = "end-outgoing-stack",
    /// An idle thread begins to run without saying so.
    StayIdle = "stay-idle",
    /// A walk that cleans a stack does not tell the registry's other users.
    KeepDirtToOneself = "keep-dirt-to-oneself",
    /// The mount barrier passes a clean stack that is in the walk's backlog.
    BarrierIgnoresBacklog = "barrier-ignores-backlog",
    /// A clean stack is mounted with the return addresses that it had.
    MountWithoutDiverting = "mount-without-diverting",
    /// A blocked thread's frames are diverted, and their code freed, while it may be unwinding them.
    DivertUnderAnUnwinder = "divert-under-an-unwinder",
    /// A thread that a walk has left to divert itself does not.
    WakeWithoutDiverting = "wake-without-diverting",
    /// A stack takes the diversion of a body that lay at its address before.
    DivertByAnOldSeal = "divert-by-an-old-seal",
    /// A body that is invalidated during a cycle is a candidate in that cycle.
    EvacuateAtOnce = "evacuate-at-once",
    /// The body that a patched site led to is not kept through the cycle that is under way.
    ForgetOldTarget = "forget-old-target",
    /// A direct call is not relinked when its entry changes.
    SkipRelinking = "skip-relinking",
    /// A scan that changes roots lets the carriers run.
    ScanWithoutStopping = "scan-without-stopping",
    /// A code address that is stored in the heap during a cycle does not count for it.
    ForgetStoredAddress = "forget-stored-address",
    /// A cycle asks for the heap's code addresses after its walk.
    AskTheHeapLate = "ask-the-heap-late",
    /// A carrier that has made way for a walk runs on while it still counts as blocked.
    MakeWayForGood = "make-way-for-good",
    /// A walk passes over the dormant carriers, and does not report what they hold.
    ForgetDormantFrames = "forget-dormant-frames",
    /// A dormant carrier wakes with no word of the open walk, and so mounts without its barrier.
    WakeUnawareOfTheWalk = "wake-unaware-of-the-walk",
    /// Carriers stay dormant though their return addresses are to be replaced.
    LeaveDormantUndiverted = "leave-dormant-undiverted",
    /// A thread is read before the one that has started it, if its id is lower.
    ReadThreadsInOrderOfIds = "read-threads-in-order-of-ids",
    /// A thread that could not be read at once is read after those that it has started.
    ReadLateThreadsOutOfOrder = "read-late-threads-out-of-order",
    /// The stacks that a helper took, and gave back, are never walked.
    ForgetWhatHelpersLeave = "forget-what-helpers-leave",
    /// A thread that ends while it is blocked gives up its stacks under a walker.
    ExitWithoutWaking = "exit-without-waking",
    /// A call enters the address that it loaded before walks could see its record.
    CallWithoutAFence = "call-without-a-fence",
    /// A thread's exit ends the calls that its fibers have begun.
    AbandonCallOfAFiber = "abandon-call-of-a-fiber",
    /// A call that asks nothing keeps only the body that it entered.
    ForgetUnseenCall = "forget-unseen-call",
    /// Such a call does not keep a body that becomes a suspect only during the sweep.
    SweepPastUnseenCall = "sweep-past-unseen-call",
    /// A forked child gives up the forking thread's stacks along with the other threads'.
    GiveUpOwnChain = "give-up-own-chain",
    /// The threads that start while the unattached ones are read are not looked for.
    SkipNewThreads = "skip-new-threads",
    /// A thread that was read asleep in one cycle is taken to hold the same in the next, though it has run.
    TrustSleeperThatRan = "trust-sleeper-that-ran",
    /// A sleeping thread counts as read, though it woke meanwhile.
    ReadSleeperThatWakes = "read-sleeper-that-wakes",
    /// The fibers that have been added are never read.
    SkipAddedFibers = "skip-added-fibers",
    /// A range that is handed over does not look among the pointers of the parked stacks.
    OverlookParkedPointers = "overlook-parked-pointers",
    /// Stacks that were walked before the first foreign range are not walked again.
    KeepSummariesWithoutPointers = "keep-summaries-without-pointers",
    /// The barrier lets such a stack be mounted unseen, since it is clean.
    BarrierTrustsOldSummaries = "barrier-trusts-old-summaries",
    /// Fibers count as read, though a sleeping thread woke meanwhile.
    ReadFibersUnderWakingThreads = "read-fibers-under-waking-threads",
}

impl Bug {
    /// Whether [`VARIABLE`] names this bug. The process exits if it names none that exists.
    pub fn is_planted(self) -> bool {
        static PLANTED: LazyLock<Option<Bug>> = LazyLock::new(|| {
            let name = std::env::var_os(VARIABLE)?;
            Bug::ALL.iter().copied().find(|bug| name == bug.name()).or_else(|| {
                let names = Vec::from_iter(Bug::ALL.iter().map(|bug| bug.name())).join(", ");
                eprintln!("{VARIABLE} is {name:?}, which is none of: {names}");
                std::process::exit(2)
            })
        });
        *PLANTED == Some(self)
    }
}

/// Holds the window of [`Bug::MissMountInProgress`] open: a carrier that is resuming a stack stays in
/// the mount until it has answered a few walks. Alone this is harmless. With the bug, the last stack
/// to hold a retired body is sure to be missed.
/// Left to chance, most runs would survive. Lingering is slow, so the test of this bug runs a small tree.
pub(crate) fn linger(carrier: &CarrierRecord) {
    /// Enough to include a whole cycle and a check of its frees.
    const WALKS: usize = 4;
    const PATIENCE: Duration = Duration::from_secs(5);
    const NAP: Duration = Duration::from_micros(100);
    /// Set if the program turns out to run no cycles. Relaxed: it guards no data.
    static GAVE_UP: AtomicBool = AtomicBool::new(false);

    // A model tries every timing anyway.
    if cfg!(loom) || GAVE_UP.load(Relaxed) || carrier.top().youngest_anchor.get().is_null() {
        return;
    }
    for _ in 0..WALKS {
        let began = Instant::now();
        while !carrier.word.load().owes_answer() {
            if began.elapsed() > PATIENCE {
                return GAVE_UP.store(true, Relaxed);
            }
            std::thread::sleep(NAP);
        }
        carrier.serve_walk();
    }
}

/// The snapshot that [`Bug::ReadDirtySetEarly`] needs. A correct walk takes none.
static DIRTY_EARLY: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub(crate) fn read_dirty_set(stacks: &StackTable) {
    let end = stacks.len();
    let next = |from| stacks.next_dirty(from, end);
    let dirty = std::iter::successors(next(0), |index| next(index + 1)).collect();
    *DIRTY_EARLY.lock() = dirty;
}

pub(crate) fn was_dirty(index: usize) -> bool {
    DIRTY_EARLY.lock().binary_search(&index).is_ok()
}
