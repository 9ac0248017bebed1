//! Cycles. A cycle frees the retired bodies that nothing can reach. Its caller counts as blocked.

use super::caches::exuvia_cache;
use super::prelude::*;
use codecache::{Admission, Background, CodeCache, Cycle, Slice};
use std::sync::Arc;
use std::time::Duration;

/// What one cycle did.
#[repr(C)]
pub struct exuvia_cycle {
    pub freed: size_t,
    pub stacks_walked: size_t,
}

impl From<Cycle> for exuvia_cycle {
    fn from(Cycle { freed, stacks_walked, .. }: Cycle) -> Self {
        Self { freed, stacks_walked }
    }
}

/// A thread that runs each cycle that is due.
pub struct exuvia_background(#[expect(dead_code, reason = "it is there to be dropped")] Background);

/// Leave to compile. It times the compile.
#[expect(dead_code, reason = "they are there to be dropped, in this order")]
pub struct exuvia_admission(Admission<'static>, CodeCache);

/// An offer of threads to mark on.
pub struct exuvia_helper(
    #[expect(dead_code, reason = "it is there to be dropped")] Arc<dyn Fn() + Send + Sync>,
);

impl Object for exuvia_helper {
    const KIND: Kind = Kind::Helper;
}

impl Object for exuvia_background {
    const KIND: Kind = Kind::Background;
}

impl Object for exuvia_admission {
    const KIND: Kind = Kind::Admission;
}

/// Runs a whole cycle that begins after this call.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_reclaim(
    cache: Handle<exuvia_cache>,
    cycle: Out<exuvia_cycle>,
) -> exuvia_status {
    guard(|| Ok(cache.get()?.cache.reclaim().map(|it| cycle.set(it.into()))?))
}

/// Works on a cycle for about `budget_ns`, going on where any thread left it. `cycle` is set only if it has finished.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_advance(
    cache: Handle<exuvia_cache>,
    budget_ns: u64,
    finished: Out<bool>,
    cycle: Out<exuvia_cycle>,
) -> exuvia_status {
    guard(|| {
        let slice = cache.get()?.cache.advance(Duration::from_nanos(budget_ns))?;
        finished.set(slice != Slice::Unfinished);
        if let Slice::Finished(done) = slice {
            cycle.set(done.into());
        }
        Ok(())
    })
}

/// Starts a thread for the cycles that exuvia_reserve would otherwise run.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_background_new(
    cache: Handle<exuvia_cache>,
    background: Out<Handle<exuvia_background>>,
) -> exuvia_status {
    guard(|| background.make(|| Ok(exuvia_background(cache.get()?.cache.reclaim_in_background()?))))
}

/// Waits for that thread to end.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_background_free(background: Handle<exuvia_background>) -> exuvia_status {
    guard(|| background.free())
}

/// Called with its `data` when a long cycle wants another thread. It wakes one that is idle, which then calls
/// exuvia_help, and does not wait for that. It may be called on several threads at once.
pub type exuvia_wake_fn = Option<extern "C" fn(data: *mut c_void)>;

/// Says, from its `data`, whether a helper has something better to do. It must not wait.
pub type exuvia_stop_fn = Option<extern "C" fn(data: *mut c_void) -> bool>;

/// Offers the cache's cycles a pool of threads. `data` must last until the offer is freed and no cycle is running.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_helper_new(
    cache: Handle<exuvia_cache>,
    wake: exuvia_wake_fn,
    data: *mut c_void,
    helper: Out<Handle<exuvia_helper>>,
) -> exuvia_status {
    let make = || {
        let (wake, data) = (wake.ok_or_else(|| bad_argument("`wake` is null"))?, Data::new(data));
        let wake: Arc<dyn Fn() + Send + Sync> = Arc::new(move || in_host(|| wake(data.get())));
        cache.get()?.cache.registry().add_helper(Arc::downgrade(&wake));
        Ok(exuvia_helper(wake))
    };
    guard(|| helper.make(make))
}

/// Withdraws the offer.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_helper_free(helper: Handle<exuvia_helper>) -> exuvia_status {
    guard(|| helper.free())
}

/// Marks for a cycle that has called for help, until nothing is left or `stop`, which may be null, gives true. With no
/// such cycle it returns at once. Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_help(
    cache: Handle<exuvia_cache>,
    stop: exuvia_stop_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        cache.get().map(|it| {
            _ = it.cache.registry().help(|| stop.is_some_and(|stop| in_host(|| stop(data))))
        })
    })
}

/// Asks whether a compile that you could do without is worth beginning. While a cache is too small for its hot code,
/// this mostly gives EXUVIA_FULL.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_admission_new(
    cache: Handle<exuvia_cache>,
    admission: Out<Handle<exuvia_admission>>,
) -> exuvia_status {
    let make = || {
        // What an admission borrows is shared by the clone, which outlives it.
        let cache: &'static CodeCache = &cache.get()?.cache;
        let refusal =
            || fail(exuvia_status::EXUVIA_FULL, "compiles have had their share of the time");
        Ok(exuvia_admission(cache.admit().ok_or_else(refusal)?, cache.clone()))
    };
    guard(|| admission.make(make))
}

/// Says that the compile is over, published or not.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_admission_free(admission: Handle<exuvia_admission>) -> exuvia_status {
    guard(|| admission.free())
}
