//! Handing every cache on to a forked child (rule 19).
//!
//! The forking thread holds each cache's short locks across the fork, so any child finds those parts whole, and no other
//! code need ask whether it is in one. It copies the code beforehand: once there are two processes, the parent could
//! change it before the child had read it.
//!
//! The child can also publish and free if the cache was *quiet*: no cycle, walk or observer was under way. A fork waits
//! for that, but not for ever, since it may be what they wait for. In any other child the code memory refuses to be
//! written, and `reserve` and cycles give its error.

use crate::error::Error;
use crate::ledger::{self, Ledger};
use crate::reclaim::{Core, DemandState};
use crate::space::Occupancy;
use crate::store::Locks;
use crate::sys::{self, Snapshot};
use stackwalk::internal::{sleep, undisturbed};
use stackwalk::sync::{IS_MODEL, MutexGuard, PerProcess, plain};
use stackwalk::{Frozen, Registry, blocking};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

type List = Vec<Weak<Core>>;

static CACHES: PerProcess<plain::Mutex<List>> = PerProcess::new();

// It has no destructor, since `atexit` functions fork too.
thread_local!(static FORKING: Cell<Option<ManuallyDrop<Box<Forking>>>> = const { Cell::new(None) });

/// How long a fork first waits while it holds locks, before it lets go in case an observer needs one of them. That
/// doubles up to the last, so the whole wait is about twice as long as that.
const FIRST_PATIENCE: Duration = Duration::from_millis(10);
const LAST_PATIENCE: Duration = Duration::from_millis(1280);
const NAP: Duration = Duration::from_micros(50);

const NOT_QUIET: &str = "it forked in an observer or a walk's visitor, or while a cycle, a walk or an observer did not end";

pub(crate) fn hand_on_at_forks(core: &Arc<Core>) -> Result<(), Error> {
    /// Relaxed: the list's lock orders it.
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    if IS_MODEL {
        return Ok(());
    }
    // A fork may hold the list while it waits for a cycle, which waits for us (rule 7).
    blocking(|| {
        let mut list = CACHES.get().lock();
        if !IS_HOOKED.load(Relaxed) {
            sys::hold_across_forks()?;
            sys::around_fork(before, in_parent, in_child)?;
            IS_HOOKED.store(true, Relaxed);
        }
        ledger::push_weak(&mut list, core);
        Ok(())
    })
}

/// What the forking thread holds. The fields are dropped in order, so `all` outlives what borrows from it.
struct Forking {
    caches: Vec<FrozenCache>,
    registries: Vec<Frozen<'static>>,
    _list: plain::MutexGuard<'static, List>,
    _all: Vec<Arc<Core>>,
}

/// A cache, whether it is worth waiting for, and the long locks that have been won so far.
type Stopping = (&'static Core, bool, Option<Box<dyn Locks>>);

struct FrozenCache {
    core: &'static Core,
    weak: Weak<Core>,
    /// Absent unless the cache is inheritable.
    code: Option<Result<Snapshot, Error>>,
    demand: plain::MutexGuard<'static, DemandState>,
    occupancy: MutexGuard<'static, Occupancy>,
    _ledger: MutexGuard<'static, Ledger>,
    _short_locks: Box<dyn Locks>,
    /// What keeps it quiet, if it is.
    long_locks: Option<Box<dyn Locks>>,
}

extern "C" fn before() {
    let mut patience = FIRST_PATIENCE;
    let forking = undisturbed(|| {
        loop {
            match freeze(patience) {
                Some(forking) => return forking,
                None => blocking(|| sleep(FIRST_PATIENCE)),
            }
            patience *= 2;
        }
    });
    FORKING.set(Some(ManuallyDrop::new(Box::new(forking))));
}

fn by<T>(until: Instant, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    loop {
        match attempt() {
            None if Instant::now() < until => sleep(NAP),
            outcome => return outcome,
        }
    }
}

/// A fork from an observer or a visitor would wait for itself.
fn is_worth_waiting_for(Core { store, .. }: &Core) -> bool {
    let is_inside = store.called_back.has_caller()
        || store.telling.has_caller()
        || store.registry.refuses_walks();
    store.config.inheritable && store.memory.ensure_not_forked().is_ok() && !is_inside
}

/// Gives `None`, having let go of everything, if it is worth trying again.
fn freeze(patience: Duration) -> Option<Forking> {
    // The waits that may be long come first, while we count as blocked.
    let (list, all, mut cores) = blocking(|| {
        let (list, until) = (CACHES.get().lock(), Instant::now() + patience);
        let all = Vec::from_iter(list.iter().filter_map(Weak::upgrade));
        let cores = Vec::from_iter(all.iter().map(|core| {
            // SAFETY: it lives as long as `all`, which is dropped last.
            let core: &'static Core = unsafe { &*Arc::as_ptr(core) };
            let is_wanted = is_worth_waiting_for(core);
            (core, is_wanted, is_wanted.then(|| stop_cycles(core, until)).flatten())
        }));
        (list, all, cores)
    });
    let until = Instant::now() + patience;
    let (registries, frozen) = freeze_registries(&cores, until);
    for (core, _, locks) in &mut cores {
        let cycles = locks.take().filter(|_| frozen.contains(&&core.store.registry));
        *locks = cycles.and_then(|it| {
            Some(Box::new((it, by(until, || core.store.telling.freeze_if_empty())?)) as _)
        });
    }
    if patience < LAST_PATIENCE
        && cores.iter().any(|(_, is_wanted, locks)| *is_wanted && locks.is_none())
    {
        drop((registries, cores, list));
        return None;
    }
    let caches = cores
        .into_iter()
        .zip(&all)
        .map(|((core, _, locks), own)| FrozenCache::new(core, own, locks));
    Some(Forking { caches: caches.collect(), registries, _list: list, _all: all })
}

fn stop_cycles(core: &'static Core, until: Instant) -> Option<Box<dyn Locks>> {
    let next = by(until, || core.next_in_line.try_lock())?;
    let mut cycles = by(until, || core.cycles.try_lock())?;
    cycles.close_walk();
    Some(Box::new((next, cycles)))
}

/// Freezes each registry of a cache whose cycles have stopped, unless a walk of it stays open.
fn freeze_registries(
    cores: &[Stopping],
    until: Instant,
) -> (Vec<Frozen<'static>>, Vec<&'static Registry>) {
    let mut wanted = Vec::new();
    for (core, ..) in cores.iter().filter(|(.., cycles)| cycles.is_some()) {
        wanted.extend(Some(&core.store.registry).filter(|it| !wanted.contains(it)));
    }
    loop {
        let frozen: (Vec<_>, Vec<_>) =
            wanted.iter().filter_map(|&it| Some((it.freeze()?, it))).unzip();
        if frozen.1.len() == wanted.len() || Instant::now() >= until {
            return frozen;
        }
        drop(frozen);
        // That walk may be waiting for us.
        blocking(|| sleep(NAP));
    }
}

impl FrozenCache {
    fn new(core: &'static Core, own: &Arc<Core>, long_locks: Option<Box<dyn Locks>>) -> Self {
        let store = &core.store;
        let (features, unwinder) = (store.features.freeze(), store.unwinder.freeze());
        let (occupancy, ledger) = (store.space.lock(), store.ledger.lock());
        let _short_locks =
            Box::new((features, unwinder, store.counters.lock(), store.called_back.freeze()));
        let has_code = store.config.inheritable && store.has_code.load(Relaxed);
        let code = has_code.then(|| store.memory.snapshot(occupancy.pages.resident()));
        let (weak, demand) = (Arc::downgrade(own), core.demand.freeze());
        Self { core, weak, code, demand, occupancy, _ledger: ledger, _short_locks, long_locks }
    }

    /// # Safety
    /// The caller is the only thread of the child that this was frozen for.
    unsafe fn take_over(&mut self) {
        let store = &self.core.store;
        *self.demand = DemandState::default();
        ledger::watch(&store.ledger);
        // SAFETY: this is the child's only thread, and the snapshot is of this memory.
        let taken =
            self.code.take().map(|code| code.and_then(|it| unsafe { store.memory.take_over(it) }));
        store.has_code.store(matches!(taken, Some(Ok(()))), Relaxed);
        match taken {
            None => {}
            // Leaked, so that a later check can give it out without allocating.
            Some(Err(error)) => store.memory.shut_out(error.to_string().leak()),
            Some(Ok(())) if self.long_locks.is_none() => store.memory.refuse_writes(NOT_QUIET),
            Some(Ok(())) => store.memory.dump_only(self.occupancy.pages.resident()),
        }
    }
}

extern "C" fn in_parent() {
    undisturbed(|| drop(FORKING.take().map(ManuallyDrop::into_inner)));
}

extern "C" fn in_child() {
    let Some(mut forking) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    undisturbed(|| {
        // SAFETY: each was frozen before the fork, and this is the child's only thread.
        unsafe {
            forking.registries.drain(..).for_each(|registry| registry.take_over());
            forking.caches.iter_mut().for_each(|cache| cache.take_over());
        }
        CACHES.get().lock().extend(forking.caches.iter().map(|cache| cache.weak.clone()));
        drop(forking);
    });
}
