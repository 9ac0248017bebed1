//! Handing every cache on to a forked child (rule 19). `stackwalk` runs these steps around its own.
//!
//! The forking thread holds each cache's short locks across the fork, so any child finds those parts whole, and no other
//! code need ask whether it is in one. It copies the code beforehand: once there are two processes, the parent could
//! change it before the child had read it.
//!
//! The child can also publish and free if the cache was *quiet*: no cycle, walk or observer was under way. Otherwise
//! its code memory refuses to be written, and `reserve` and cycles give that error.
//!
//! Forks take turns under one lock, which comes before all others. A fork then takes each cache's locks in their usual
//! order, and each registry's last. It takes the lists of registries and caches only to freeze them, and never holds those
//! while it waits.

use crate::error::Error;
use crate::ledger;
use crate::reclaim::{Core, DemandState};
use crate::sys::{self, Snapshot};
use stackwalk::internal::fork::{self, Locks, Part, try_until};
use stackwalk::sync::{IS_MODEL, PerProcess, plain};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

/// Never held across a wait: what the fork waits for may make a cache.
static CACHES: PerProcess<plain::Mutex<Vec<Weak<Core>>>> = PerProcess::new();

const NOT_QUIET: &str = "it forked in an observer or a walk's visitor, or while a cycle, a walk or an observer did not end";

/// Makes a cache that each later fork hands on.
pub(crate) fn hand_on_at_forks(
    make: impl FnOnce() -> Result<Core, Error>,
) -> Result<Arc<Core>, Error> {
    if IS_MODEL {
        return make().map(Arc::new);
    }
    // First, since making one takes the unwinder's lock.
    fork::set_part(pause);
    let core = Arc::new(make()?);
    fork::push_weak(&mut CACHES.get().lock(), &core);
    Ok(core)
}

/// What the forking thread holds. The fields are dropped in order, so `all` outlives what borrows from it.
#[derive(Default)]
struct Caches {
    unwinder: Option<Box<dyn Locks>>,
    caches: Vec<Cache>,
    list: Option<plain::MutexGuard<'static, Vec<Weak<Core>>>>,
    all: BTreeMap<*const Core, Arc<Core>>,
}

struct Cache {
    frozen: Option<Frozen>,
    /// What keeps its cycles from running.
    cycles: Option<Box<dyn Locks>>,
    is_worth_waiting_for: bool,
    core: &'static Core,
}

struct Frozen {
    /// Absent unless the cache is inheritable.
    code: Option<Result<Snapshot<'static>, Error>>,
    demand: plain::MutexGuard<'static, DemandState>,
    /// What keeps any thread from telling the observers of an install, if none was.
    observers: Option<Box<dyn Locks>>,
    _short_locks: Box<dyn Locks>,
}

fn pause(until: Instant) -> Box<dyn Part> {
    let (mut caches, list) = (Caches::default(), CACHES.get().lock().clone());
    caches.pause_new(&list, until);
    Box::new(caches)
}

impl Caches {
    fn pause_new(&mut self, list: &[Weak<Core>], until: Instant) {
        for core in list.iter().filter_map(Weak::upgrade) {
            let address = Arc::as_ptr(&core);
            if self.all.insert(address, core).is_none() {
                // SAFETY: it lives as long as `all`, which is dropped last.
                self.caches.push(Cache::pause(unsafe { &*address }, until));
            }
        }
    }
}

impl Part for Caches {
    fn freeze(&mut self) -> bool {
        let list = CACHES.get().lock();
        self.pause_new(&list, Instant::now());
        self.list = Some(list);
        self.caches.iter_mut().for_each(Cache::freeze);
        self.unwinder = Some(Box::new(sys::freeze_unwinder()));
        self.caches.iter().all(|cache| cache.is_quiet() || !cache.is_worth_waiting_for)
    }

    fn thaw(&mut self) {
        self.unwinder = None;
        self.caches.iter_mut().for_each(|cache| cache.frozen = None);
        self.list = None;
    }

    unsafe fn take_over(&mut self) {
        // SAFETY: this is the child's only thread.
        self.caches.iter_mut().for_each(|cache| unsafe { cache.take_over() });
        CACHES.get().lock().extend(self.all.values().map(Arc::downgrade));
    }
}

impl Cache {
    fn pause(core: &'static Core, until: Instant) -> Self {
        let store = &core.store;
        // A fork from an observer or a visitor would wait for itself.
        let is_inside = store.called_back.has_caller() || store.telling.has_caller();
        let is_worth_waiting_for = !is_inside
            && fork::is_worth_waiting_for(&store.registry)
            && store.memory.ensure_not_forked().is_ok();
        let stop_cycles = || {
            let next = try_until(until, || core.next_in_line.try_lock())?;
            let mut cycles = try_until(until, || core.cycles.try_lock())?;
            cycles.close_walk();
            Some(Box::new((next, cycles)) as _)
        };
        Self {
            frozen: None,
            cycles: is_worth_waiting_for.then(stop_cycles).flatten(),
            is_worth_waiting_for,
            core,
        }
    }

    fn freeze(&mut self) {
        let store = &self.core.store;
        let (features, unwinder) = (store.features.freeze(), store.unwinder.freeze());
        let (space, ledger) = (store.space.lock(), store.ledger.lock());
        let has_code = store.config.inheritable && store.has_code.load(Relaxed);
        self.frozen = Some(Frozen {
            code: has_code.then(|| store.memory.snapshot(space.pages.resident().collect())),
            demand: self.core.demand.freeze(),
            observers: store.telling.freeze_if_empty().map(|it| Box::new(it) as _),
            _short_locks: Box::new((
                features,
                unwinder,
                space,
                ledger,
                store.counters.lock(),
                store.called_back.freeze(),
            )),
        });
    }

    fn is_quiet(&self) -> bool {
        self.cycles.is_some() && self.frozen.as_ref().is_some_and(|it| it.observers.is_some())
    }

    /// # Safety
    /// The caller is the only thread of the child that this was frozen for.
    unsafe fn take_over(&mut self) {
        let store = &self.core.store;
        let is_quiet = self.is_quiet() && !fork::is_left_behind(&store.registry);
        let Frozen { code, demand, .. } = self.frozen.as_mut().expect("it was frozen for the fork");
        **demand = DemandState::default();
        ledger::no_body::watch(&store.ledger);
        let refusal = (!is_quiet).then_some(NOT_QUIET);
        // SAFETY: this is the child's only thread, and the snapshot is of this memory.
        let has_code =
            code.take().is_some_and(|code| unsafe { store.memory.take_over(code, refusal) });
        store.has_code.store(has_code, Relaxed);
    }
}

mod tests {
    #![cfg(all(test, not(loom), unix, target_arch = "x86_64"))]

    use super::*;
    use crate::{Body, CodeCache, Config, Observer};
    use std::sync::Mutex;

    /// Whether a fork from here would go ahead at once, and whether it would wait for the one cache.
    fn readiness() -> (bool, bool) {
        let mut caches = Caches::default();
        (caches.freeze(), caches.caches[0].is_worth_waiting_for)
    }

    #[test]
    fn fork_waits_for_a_cycle_but_not_for_its_own_observer_or_walk() {
        #[derive(Default)]
        struct Forker(Mutex<Vec<(bool, bool)>>);
        impl Observer for Forker {
            fn installed(&self, _: &Body<'_>) {
                self.0.lock().unwrap().push(readiness());
            }
        }
        testkit::in_own_process(|| {
            let forker = Arc::new(Forker::default());
            let config = Config { observers: vec![forker.clone()], ..Config::default() };
            let cache = CodeCache::new(config).unwrap();
            assert_eq!(readiness(), (true, true));
            let cycle = cache.core.cycles.lock();
            assert_eq!(readiness(), (false, true));
            drop(cycle);

            let options = stackwalk::WalkOptions::new(cache.code_range(), crate::Walker::Precise);
            let in_walk = cache.registry().stop_the_world(&options, |_| readiness());
            assert_eq!(in_walk.unwrap(), (true, false));
            // SAFETY: nothing calls it.
            unsafe { cache.allocate(8).unwrap().finish::<usize>() }.unwrap();
            assert_eq!(*forker.0.lock().unwrap(), [(true, false)]);
        });
    }
}
