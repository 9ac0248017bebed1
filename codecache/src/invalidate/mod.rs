//! Invalidation: sending a body's frames to its landing, so that its code can go (rule 20).
//!
//! Each declared call gets a *pad*, and its return address is diverted there. A pad
//! only calls the landing. The pads of a body are a body themselves, with its tag, lines and unwind rules, so
//! walks, backtraces, profiles and panics need know nothing of them. Their addresses are set aside as the body is
//! published, so that invalidating it needs no room.

mod pads;
mod runnable;
mod table;

pub(crate) use table::Invalidation;

use crate::body::{BodyId, BodySlot};
use crate::code::{CodeCache, Entry};
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::ledger::{Callee, Life};
use crate::reclaim::Core;
use crate::store::Store;
use stackwalk::Walker;
use table::Landable;

/// Invalidation.
impl CodeCache {
    /// Retires `body`, and sends each of its frames to its [`Landing`](crate::Landing) in place of returning into it.
    /// The next cycle then frees its code, however many stacks are parked inside. Gives false for a stale id, or one
    /// that has been invalidated already. It needs no room in the cache.
    ///
    /// When this returns it holds for the caller's own stack and those that it was resumed from. Any other stack may go
    /// on in the body until [`await_invalidations`](Self::await_invalidations) has returned, so call that once you have
    /// invalidated all that you mean to.
    ///
    /// It waits for a cycle that another thread is running, and is a safepoint.
    ///
    /// # Errors
    /// [`Error::NotPrecise`], and the body is then as it was. If a system call fails, the body has only been retired,
    /// and the call may be made again.
    pub fn invalidate(&self, body: BodyId) -> Result<bool, Error> {
        invalidate(&self.core, &[body]).map(|count| count > 0)
    }

    /// [Invalidates](Self::invalidate) all of `bodies` for the price of one, and says how many had not been. No new call
    /// reaches any of them before the first frame is diverted. After an error all have been retired, and some may have
    /// been invalidated.
    pub fn invalidate_all(&self, bodies: &[BodyId]) -> Result<usize, Error> {
        invalidate(&self.core, bodies)
    }

    /// Waits until every earlier [invalidation](Self::invalidate) holds on every stack: parked, copied, nested,
    /// blocked or running. It costs what a cycle does, but frees nothing and interrupts no carrier.
    ///
    /// It gives the invalidated bodies that can run all the same, which [`retained`](Self::retained) explains. The
    /// reason is one of these:
    ///
    /// - A frame is in a call that the landing does not list, or whose anchor has [only a copy](stackwalk::Anchor::exit) of
    ///   the return address.
    /// - A pin, a hold or a direct caller has the body's address. Point such a call at the entry, once that has a fallback
    ///   or a new body.
    /// - On aarch64, the return address may be signed.
    ///
    /// A blocked thread may be taking a backtrace, as a panic hook does. So once a cache has both a landing and unwind
    /// information, the frames of a blocked thread or an unregistered fiber are diverted only as it leaves `blocking`. They
    /// land like any others, but they keep their body's code until then.
    ///
    /// # Errors
    /// As for [`reclaim`](Self::reclaim).
    pub fn await_invalidations(&self) -> Result<Vec<BodyId>, Error> {
        let store = &self.core.store;
        self.core.with_no_cycle_open(|run, state| {
            run.mark_precisely(state)?;
            let mut table = store.features.get::<Invalidation>().0.lock();
            table.may_run = runnable::still_runnable(&store.ledger.lock(), &table.may_run);
            Ok(table.may_run.iter().copied().collect())
        })
    }
}

impl<F> Entry<F> {
    /// [Invalidates](CodeCache::invalidate) every body published here, current or retired, and says how many had not
    /// been. After an error all have been retired, and some may have been invalidated.
    pub fn invalidate(&self) -> Result<usize, Error> {
        let versions = self.store().ledger.lock().versions_of(self.state());
        invalidate(self.core(), &versions)
    }
}

/// Says how many of `bodies` it has invalidated. It tries them all, and gives the first error.
pub(crate) fn invalidate(core: &Core, bodies: &[BodyId]) -> Result<usize, Error> {
    let store = &core.store;
    if store.config.walker != Walker::Precise {
        return Err(Error::NotPrecise("invalidation"));
    }
    let retire = || core.retiring(|ledger| bodies.iter().for_each(|&body| _ = ledger.retire(body)));
    let outcomes = core.with_no_sweep(|panic| {
        // Not sooner, or a cycle could free them before they were counted.
        retire();
        Vec::from_iter(bodies.iter().map(|&it| divert(store, it, panic)))
    });
    // No new call reaches them, whatever else has failed.
    let outcomes = outcomes.inspect_err(|_| retire())?;
    // Even if another thread was first, which has diverted only its own.
    stackwalk::internal::divert_own_stacks(&store.registry);
    outcomes.into_iter().map(|it| it.map(usize::from)).sum()
}

/// Says whether it has invalidated `body`. The caller keeps cycles, and other threads' calls of this, from running.
fn divert(store: &Store, body: BodyId, panic: &mut DeferredPanic) -> Result<bool, Error> {
    let table = &store.features.get::<Invalidation>().0;
    if store.ledger.lock().find(body).is_none_or(|it| it.life != Life::Retired || it.is_permanent())
    {
        return Ok(false);
    }
    // An observer that hears of the pads may ask again meanwhile, and is refused.
    let Ok(landable) = table.lock().begin(body) else { return Ok(false) };
    let pads = landable.as_ref().map(|it| pads::make(store, it, panic)).transpose();
    let pads = pads.inspect_err(|_| table.lock().give_up(body))?;
    store.change(|ledger| {
        let pads = pads.as_ref().zip(landable).map(|((pads, _), Landable { sites, .. })| {
            // The pads outlive the body, and with it its calls.
            let is_landing = |&it: &BodySlot| {
                sites.finisher.0.wrapping_sub(ledger.start(it).0) < ledger.body(it).extent().size
            };
            let landing = ledger.callees(body.slot).find(is_landing);
            landing.inspect(|&landing| ledger.add_call(pads.slot, None, &Callee::Body(landing)));
            (pads.slot, Box::new(sites) as _)
        });
        ledger.invalidate(body.slot, pads);
    });
    table.lock().finish(body, pads);
    Ok(true)
}
