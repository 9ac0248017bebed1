//! Handing every registry on to a forked child (rule 19).
//!
//! A fork waits until no walk is open, and holds each registry's locks until there are two processes. It does not wait
//! for ever, since it may be what a walk waits for. That registry is then *left behind*: in the child only the forking
//! thread's own blocking, waking and leaving go on working there.

use crate::plant;
use crate::registry::{FrozenList, Registry, Shared, current_record, expect_forks};
use crate::sync::Ordering::Relaxed;
use crate::sync::{IS_MODEL, PerProcess, forks, plain};
use crate::sys::{self, sleep, undisturbed};
use crate::thread::blocking;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// How long a fork first waits while it holds locks, before it lets go in case an observer needs one of them. That
/// doubles up to the last, so the whole wait is about twice as long as that.
const FIRST_PATIENCE: Duration = Duration::from_millis(10);
const LAST_PATIENCE: Duration = Duration::from_millis(1280);
const NAP: Duration = Duration::from_micros(50);

/// Guards, which are only kept and dropped.
pub trait Locks {}
impl<T> Locks for T {}

/// What a layer above the registries holds during a fork. Dropping it lets that layer go on.
pub trait Part {
    /// Takes the locks that come before a registry's, and are never held for long. Says whether to wait no longer.
    fn freeze(&mut self) -> bool;

    /// Lets go of those.
    fn thaw(&mut self);

    /// The registries have been taken over already.
    ///
    /// # Safety
    /// The process has forked since this was frozen, and the caller is the child's only thread.
    unsafe fn take_over(&mut self);
}

/// Stops a layer's long work, waiting until the time given at most. The caller counts as blocked, unless that time has come.
type Pause = fn(Instant) -> Box<dyn Part>;

#[derive(Default)]
struct Heirs {
    registries: Vec<Weak<Shared>>,
    pause: Option<Pause>,
}

/// Held for the whole of a fork, waits included, so that forks take turns.
static TURN: PerProcess<plain::Mutex<()>> = PerProcess::new();
/// Never held across a wait: what the fork waits for may make a registry.
static HEIRS: PerProcess<plain::Mutex<Heirs>> = PerProcess::new();

// It has no destructor, since `atexit` functions fork too.
thread_local!(static FORKING: Cell<Option<ManuallyDrop<Box<Forking>>>> = const { Cell::new(None) });

fn with_heirs(change: impl FnOnce(&mut Heirs)) {
    static HOOKS: sys::InChild = sys::InChild::around(before, in_parent, in_child);
    // A child runs the hooks in this order.
    expect_forks();
    let heirs = HEIRS.get();
    HOOKS.register();
    change(&mut heirs.lock());
}

impl Registry {
    /// An empty registry. It starts no thread and installs no signal handler. A forked child goes on with it, and keeps
    /// the forking thread's stacks and the parked ones.
    pub fn new() -> Self {
        let registry = Self::unlisted();
        if !IS_MODEL {
            with_heirs(|heirs| push_weak(&mut heirs.registries, &registry.shared));
        }
        registry
    }
}

/// Has each fork begin with `pause`. There is room for one such layer.
pub fn set_part(pause: Pause) {
    with_heirs(|heirs| heirs.pause = Some(pause));
}

/// Drops the dead only as the list would grow, so that making many stays linear.
pub fn push_weak<T>(list: &mut Vec<Weak<T>>, new: &Arc<T>) {
    if list.len() == list.capacity() {
        list.retain(|it| it.strong_count() > 0);
        list.reserve(list.len());
    }
    list.push(Arc::downgrade(new));
}

/// Naps between attempts, and gives up at `until`.
pub fn try_until<T>(until: Instant, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    loop {
        match attempt() {
            None if Instant::now() < until => sleep(NAP),
            outcome => return outcome,
        }
    }
}

/// Whether the registry was made in another process, and has not been taken over.
pub fn is_left_behind(registry: &Registry) -> bool {
    registry.is_left_behind()
}

/// A fork from a walk's visitor would wait for itself.
pub fn is_worth_waiting_for(registry: &Registry) -> bool {
    !registry.is_left_behind() && !registry.shared.refusing.has_caller()
}

/// What the forking thread holds. The fields are dropped in order, so `_all` outlives what borrows from it.
struct Forking {
    frozen: Vec<Frozen<'static>>,
    heirs: plain::MutexGuard<'static, Heirs>,
    part: Option<Box<dyn Part>>,
    _turn: plain::MutexGuard<'static, ()>,
    no_stops: Option<NoStops>,
    _all: Vec<Registry>,
}

/// Keeps the forking thread's own world from being stopped. That thread would wait to wake while it held the turn and the
/// layer's locks, which the stopped world's visitor may want.
struct NoStops(Registry);

impl NoStops {
    fn new(registry: Registry, let_go: impl FnOnce()) -> Self {
        registry.shared.carriers.put_off_stops(let_go);
        Self(registry)
    }
}

impl Drop for NoStops {
    fn drop(&mut self) {
        self.0.shared.carriers.allow_stops();
    }
}

extern "C" fn before() {
    // Two threads may both have added the hooks.
    let forking = FORKING.take().unwrap_or_else(|| {
        let mut patiences = std::iter::successors(Some(FIRST_PATIENCE), |&it| Some(2 * it));
        let forking = undisturbed(|| patiences.find_map(freeze));
        ManuallyDrop::new(Box::new(forking.expect("the last attempt succeeds")))
    });
    FORKING.set(Some(forking));
}

/// Gives `None`, having let go of everything, if it is worth trying again.
fn freeze(patience: Duration) -> Option<Forking> {
    let running =
        current_record().filter(|it| it.is_running_here() && !it.registry.is_left_behind());
    let own = running.map(|it| it.registry.clone());
    let take_turn = || {
        let (turn, until) = (TURN.get().lock(), Instant::now() + patience);
        let pause = HEIRS.get().lock().pause;
        (pause.map(|pause| pause(until)), turn, until)
    };
    // The waits that may be long come first, while we count as blocked.
    let ((mut part, turn, until), no_stops) = blocking(|| {
        if patience > FIRST_PATIENCE {
            sleep(FIRST_PATIENCE);
        }
        // The turn first, since a cycle that it waits for may have to stop the world.
        let mut taken = Some(take_turn());
        let no_stops = own.map(|registry| NoStops::new(registry, || taken = None));
        (taken.unwrap_or_else(take_turn), no_stops)
    });
    loop {
        let heirs = HEIRS.get().lock();
        // The layer may have come since.
        part = part.or_else(|| heirs.pause.map(|pause| pause(Instant::now())));
        let all =
            heirs.registries.iter().filter_map(Weak::upgrade).map(|shared| Registry { shared });
        let all = Vec::from_iter(all.filter(is_worth_waiting_for));
        let is_part_ready = part.as_mut().is_none_or(|part| part.freeze());
        // SAFETY: each lives as long as `all`, which is dropped last.
        let frozen = all.iter().filter_map(|it| Frozen::new(unsafe { &*std::ptr::from_ref(it) }));
        let frozen = Vec::from_iter(frozen);
        let (is_ready, is_late) =
            (is_part_ready && frozen.len() == all.len(), Instant::now() >= until);
        if is_ready || is_late {
            let forking = Forking { frozen, heirs, part, _turn: turn, no_stops, _all: all };
            return (is_ready || patience >= LAST_PATIENCE).then_some(forking);
        }
        drop((frozen, heirs));
        part.iter_mut().for_each(|part| part.thaw());
        // A walk may be waiting for us.
        blocking(|| sleep(NAP));
    }
}

extern "C" fn in_parent() {
    undisturbed(|| drop(FORKING.take().map(ManuallyDrop::into_inner)));
}

extern "C" fn in_child() {
    let Some(mut forking) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // Taking a registry over allows stops again, and one that is left behind may be locked.
    std::mem::forget(forking.no_stops.take());
    undisturbed(|| {
        // SAFETY: each was frozen before the fork, and this is the child's only thread.
        unsafe {
            forking.frozen.drain(..).for_each(|registry| registry.take_over());
            forking.part.iter_mut().for_each(|part| part.take_over());
        }
        *HEIRS.get().lock() = std::mem::take(&mut forking.heirs);
        drop(forking);
    });
}

/// A registry between two changes, with no walk open. Drop it in the parent.
#[must_use = "dropping it lets the registry go on"]
pub struct Frozen<'a> {
    registry: &'a Registry,
    carriers: FrozenList<'a>,
    _other_locks: Box<dyn Locks + 'a>,
}

impl<'a> Frozen<'a> {
    /// Gives `None` if a walk is open. Until the result is dropped, the caller must not block, attach, walk or register a
    /// stack.
    pub fn new(registry: &'a Registry) -> Option<Self> {
        let shared = &*registry.shared;
        let carriers = shared.carriers.freeze()?;
        let other_locks =
            Box::new((shared.calls.freeze(), shared.stacks.freeze(), shared.freeze_lists()));
        Some(Self { registry, carriers, _other_locks: other_locks })
    }

    /// Makes the registry the child's. It keeps the caller's stacks and the parked ones. Other threads'
    /// carriers have gone, and the stacks that they had mounted have no frames.
    ///
    /// # Safety
    /// The process has forked since the registry was frozen, and the caller is the child's only thread.
    pub unsafe fn take_over(mut self) {
        let own = self.registry.record_of_thread();
        self.carriers.keep_only(own);
        self.registry.shared.carriers.make_way.forget_sleepers();
        // SAFETY: the chain is this thread's.
        let mut chain = Vec::from_iter(
            own.into_iter().flat_map(|it| unsafe { it.top().chain() }.map(std::ptr::from_ref)),
        );
        chain.sort_unstable();
        plant!(GiveUpOwnChain => chain.clear());
        let stacks = &self.registry.shared.stacks;
        for slot in (0..stacks.len()).map(|index| stacks.slot(index)) {
            let word = slot.own_word();
            if word.is_claimed() {
                // A claimant changes nothing but by single stores, each of which leaves the stack whole. Made
                // dirty, it would count as having been diverted (rule 20).
                slot.publish(word.unclaimed());
            } else if word.is_mounted() && chain.binary_search(&std::ptr::from_ref(slot)).is_err() {
                slot.forget_frames();
                slot.publish(stacks.mark_dirty(word).finished());
            }
        }
        let shared = &self.registry.shared;
        shared.forks.store(forks(), Relaxed);
        drop(self);
        shared.calls.lose_other_threads();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::registry::refusing_walks;
    #[cfg(all(unix, target_arch = "x86_64"))]
    use crate::{CodeAddr, WalkOptions, Walker, walk::DirtyStacks};

    #[test]
    fn weak_list_drops_its_dead_only_as_it_would_grow() {
        let (living, mut list) = (Arc::new(0), Vec::new());
        push_weak(&mut list, &living);
        for number in 1..100 {
            let (len, has_room) = (list.len(), list.len() < list.capacity());
            push_weak(&mut list, &Arc::new(number));
            assert_eq!(list.len(), if has_room { len + 1 } else { 2 });
        }
        assert_eq!(Vec::from_iter(list.iter().filter_map(Weak::upgrade)), [living]);
    }

    #[test]
    fn attempts_end_when_the_time_is_up() {
        assert_eq!(try_until(Instant::now(), || None::<()>), None);
    }

    #[test]
    fn fork_waits_neither_for_its_own_walk_nor_for_a_registry_of_another_process() {
        let registry = Registry::new();
        assert!(is_worth_waiting_for(&registry) && !is_left_behind(&registry));
        assert!(!refusing_walks(&registry, || is_worth_waiting_for(&registry)));
        registry.shared.forks.fetch_add(1, Relaxed);
        assert!(!is_worth_waiting_for(&registry) && is_left_behind(&registry));
    }

    #[cfg(all(unix, target_arch = "x86_64"))]
    #[test]
    fn first_attempt_succeeds_unless_a_walk_is_open() {
        testkit::in_own_process(|| {
            let registry = Registry::new();
            let is_ready = || freeze(FIRST_PATIENCE).is_some();
            assert!(is_ready());
            let options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise);
            let _walk = DirtyStacks::new(&registry).begin(&options, None).unwrap();
            assert!(!std::thread::spawn(is_ready).join().unwrap());
        });
    }

    #[cfg(all(unix, target_arch = "x86_64"))]
    #[test]
    fn child_is_held_by_no_walk_that_was_open_as_it_was_forked() {
        let fork = |registry: &Registry| {
            let options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise);
            let _walk = DirtyStacks::new(registry).begin(&options, None).unwrap();
            let is_walk_open = || current_record().unwrap().word.load().is_walk_open();
            assert!(is_walk_open());
            let child = refusing_walks(registry, testkit::fork::fork);
            testkit::fork::join(child, || assert!(!is_walk_open() && is_left_behind(registry)));
        };
        testkit::in_own_process(|| {
            let registry = Registry::new();
            registry.attach(|_| fork(&registry)).unwrap();
        });
    }
}
