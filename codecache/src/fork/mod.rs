//! Handing a cache on to a forked child (rule 19).
//!
//! The forking thread holds every lock across the fork, so the child finds each part whole. It copies the code
//! beforehand: once there are two processes, the parent could change it before the child had read it.

use super::background::DemandState;
use super::core::Core;
use crate::error::Error;
use crate::store::Store;
use crate::sys;
use crate::sys::Snapshot;
use crate::table::Ledger;
use stackwalk::sync::{MutexGuard, PerProcess, plain};
use stackwalk::{Frozen, blocking};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

type List = Vec<Weak<Core>>;

static INHERITABLE: PerProcess<plain::Mutex<List>> = PerProcess::new();

// It has no destructor, since `atexit` functions fork too.
thread_local!(static FORKING: Cell<Option<ManuallyDrop<Box<Forking>>>> = const { Cell::new(None) });

/// How long a fork first waits while it holds locks, before it lets go in case an observer needs one of them.
const FIRST_PATIENCE: Duration = Duration::from_millis(10);

const NOT_FROZEN: &str = "it forked in an observer or a walk's visitor, or with a `Walk` left open";

pub(crate) fn hand_on_at_forks(core: &Arc<Core>) -> Result<(), Error> {
    /// Relaxed: the list's lock orders it.
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    // A fork may hold the list while it waits for a cycle, which waits for us (rule 7).
    blocking(|| {
        let mut list = INHERITABLE.get().lock();
        if !IS_HOOKED.load(Relaxed) {
            crate::unwinder::hold_across_forks()?;
            sys::around_fork(before, in_parent, in_child)?;
            IS_HOOKED.store(true, Relaxed);
        }
        list.retain(|core| core.strong_count() > 0);
        list.push(Arc::downgrade(core));
        Ok(())
    })
}

/// What the forking thread holds. The fields are dropped in order, so `all` outlives what borrows from it.
struct Forking {
    caches: Vec<FrozenCache>,
    registries: Vec<Frozen<'static>>,
    _list: plain::MutexGuard<'static, List>,
    all: Vec<Arc<Core>>,
}

struct FrozenCache {
    core: &'static Core,
    code: Option<Result<Snapshot, Error>>,
    demand: plain::MutexGuard<'static, DemandState>,
    ledger: MutexGuard<'static, Ledger>,
    _other_locks: Box<dyn Held>,
}

trait Held {}
impl<T> Held for T {}

extern "C" fn before() {
    let mut patience = FIRST_PATIENCE;
    loop {
        match freeze(patience) {
            Some(forking) => return FORKING.set(Some(ManuallyDrop::new(Box::new(forking)))),
            None => blocking(|| thread::sleep(FIRST_PATIENCE)),
        }
        patience *= 2;
    }
}

fn within<T>(patience: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            None if began.elapsed() < patience => thread::sleep(Duration::from_micros(20)),
            outcome => return outcome,
        }
    }
}

/// Gives `None`, having let go of everything, if a cycle or a publisher does not end.
fn freeze(patience: Duration) -> Option<Forking> {
    // The waits that may be long come first, while we count as blocked.
    let (all, list, quiet) = blocking(|| {
        let list = INHERITABLE.get().lock();
        let all = Vec::from_iter(list.iter().filter_map(Weak::upgrade));
        // SAFETY: each lives as long as `all`, which is dropped last.
        let cores = all.iter().map(|core| unsafe { &*Arc::as_ptr(core) });
        // A fork from an observer or a visitor would wait for itself.
        let cores = cores.filter(|Core { freeing, store, .. }| {
            !freeing.has_caller()
                && !store.publishing.has_caller()
                && !store.registry.refuses_walks()
        });
        let quiet = cores.map(|core: &'static Core| {
            let next = within(patience, || core.next_in_line.try_lock())?;
            let mut cycles = within(patience, || core.cycles.try_lock())?;
            cycles.close_walk();
            Some((core, (next, cycles)))
        });
        let quiet = quiet.collect::<Option<Vec<_>>>()?;
        Some((all, list, quiet))
    })?;
    let mut stores = Vec::<&Store>::new();
    for (core, _) in &quiet {
        stores.retain(|store| store.registry != core.store.registry);
        stores.push(&core.store);
    }
    let registries = freeze_all(&mut stores);
    let frozen = quiet
        .into_iter()
        .filter(|(core, _)| stores.iter().any(|it| it.registry == core.store.registry));
    let caches = frozen.map(|(core, cycles)| {
        // While we hold it, each publisher stops as it leaves the set.
        let ledger = core.store.ledger.lock();
        let publishers = within(patience, || core.store.publishing.freeze_if_empty())?;
        let _other_locks = Box::new((cycles, publishers, core.freeing.freeze()));
        Some(FrozenCache { core, code: None, demand: core.demand.freeze(), ledger, _other_locks })
    });
    let mut caches: Vec<_> = caches.collect::<Option<_>>()?;
    for FrozenCache { core, code, ledger, .. } in &mut caches {
        *code = Some(core.store.memory.snapshot(ledger.resident()));
    }
    Some(Forking { caches, registries, _list: list, all })
}

/// Freezes the registry of each store, and drops from `stores` those whose walk does not end.
fn freeze_all(stores: &mut Vec<&'static Store>) -> Vec<Frozen<'static>> {
    loop {
        let busy = match stores
            .iter()
            .enumerate()
            .map(|(at, it)| it.registry.freeze().ok_or(at))
            .collect()
        {
            Ok(frozen) => return frozen,
            Err(busy) => busy,
        };
        // A walk of our own begins once that one has ended.
        let Store { registry, .. } = stores[busy];
        let waited = registry
            .walk_all_stack_frames(&stores[busy].walk_options(), |_, _| ControlFlow::Break(()));
        if let Err(stackwalk::Error::WalkLeftOpen { .. }) = waited {
            stores.swap_remove(busy);
        }
    }
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut forking) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for registry in forking.registries.drain(..) {
        // SAFETY: it was frozen before the fork, and this is the child's only thread.
        unsafe { registry.take_over() };
    }
    let mut list = INHERITABLE.get().lock();
    for core in &forking.all {
        let frozen = forking.caches.iter_mut().find(|it| std::ptr::eq(it.core, &**core));
        // SAFETY: this is the child's only thread.
        match frozen.map_or(Err(NOT_FROZEN), |it| unsafe { it.take_over() }) {
            Ok(()) => list.push(Arc::downgrade(core)),
            Err(reason) => core.store.memory.shut_out(reason),
        }
    }
}

impl FrozenCache {
    /// # Safety
    /// The caller is the only thread of the child that this was frozen for.
    unsafe fn take_over(&mut self) -> Result<(), &'static str> {
        let (store, code) =
            (&self.core.store, self.code.take().expect("`freeze` tried to copy it"));
        *self.demand = DemandState::default();
        // SAFETY: this is the child's only thread, and the snapshot is of this memory.
        let taken = code.and_then(|code| unsafe { store.memory.take_over(code) });
        // Leaked, so that a later check can give it out without allocating.
        taken.map_err(|error| &*error.to_string().leak())?;
        store.memory.dump_only(self.ledger.resident());
        Ledger::make_known(&store.ledger);
        Ok(())
    }
}
