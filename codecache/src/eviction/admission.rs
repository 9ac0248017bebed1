//! Keeps a cache that is too small from costing more than it saves.
//!
//! When the hot code does not fit, each compile evicts what will be wanted next, and a program can spend all its
//! time compiling. So once room has run short, compiles get only a share of the time, whatever the order of calls.

use crate::store::Store;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

/// How many times its own length a compile is followed by none.
const REST: u32 = 5;

/// Relaxed throughout: a stale value only admits or delays one compile.
pub(crate) struct Pressure {
    /// From when room runs short until the cache is half empty.
    is_short: AtomicBool,
    origin: Instant,
    /// In nanoseconds from `origin`.
    closed_until: AtomicU64,
}

/// Leave to compile, from [`CodeCache::admit`](crate::CodeCache::admit). Drop it once the result has been
/// published, or refused.
#[must_use = "it measures the compile, so keep it until that is over"]
pub struct Admission<'a> {
    pressure: &'a Pressure,
    store: &'a Store,
    began: Duration,
}

impl Pressure {
    pub(super) fn new() -> Self {
        Self { is_short: false.into(), origin: Instant::now(), closed_until: 0.into() }
    }

    pub(super) fn note_shortage(&self) {
        self.is_short.store(true, Relaxed);
    }

    pub(crate) fn admit<'a>(&'a self, store: &'a Store) -> Option<Admission<'a>> {
        let began = self.origin.elapsed();
        let is_open = began >= Duration::from_nanos(self.closed_until.load(Relaxed));
        is_open.then(|| Admission { pressure: self, store, began })
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let Self { pressure, store, began } = *self;
        if !pressure.is_short.load(Relaxed) || store.memory.ensure_not_forked().is_err() {
            return;
        }
        let now = pressure.origin.elapsed();
        let [now, rest] = [now, (now - began) * REST].map(|time| time.as_nanos() as u64);
        pressure.closed_until.update(Relaxed, Relaxed, |until| until.max(now) + rest);
        if store.stats().used_bytes < store.config.capacity / 2 {
            pressure.is_short.store(false, Relaxed);
        }
    }
}

impl fmt::Debug for Admission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").finish_non_exhaustive()
    }
}
