//! Cycles. A cycle frees the retired bodies that nothing can reach. Its caller counts as blocked.

use super::caches::exuvia_cache;
use super::prelude::*;
use codecache::{Admission, Background, CodeCache, Cycle, Slice};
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
