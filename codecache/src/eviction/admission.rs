//! Keeps a cache that is too small from costing more than it saves.
//!
//! When the hot code does not fit, each compile evicts what will be wanted next, and a program can spend all its
//! time compiling. So once room has run short, compiles get only a share of the time, whatever the order of calls.

use super::Eviction;
use crate::code::CodeCache;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// How many times its own length a compile is followed by none.
const REST: u32 = 5;

/// Leave to compile, from [`CodeCache::admit`]. Drop it once the result has been published, or refused.
#[derive(Debug)]
#[must_use = "it measures the compile, so keep it until that is over"]
pub struct Admission<'a> {
    cache: &'a CodeCache,
    began: Instant,
}

/// A bounded cache.
impl CodeCache {
    /// Says whether a compile is worth beginning now. Ask before each that you could do without, and keep the
    /// result until its code is published or refused.
    ///
    /// While there is room the answer is always yes. From when [`reserve`](Self::reserve) has had to evict or refuse,
    /// until the cache is half empty, such compiles get a sixth of the time. So hot code that does not fit runs little
    /// slower than with no compiler, where it would otherwise be compiled and evicted without end.
    pub fn admit(&self) -> Option<Admission<'_>> {
        let is_open = self.core.store.features.get::<Eviction>().compiles.is_open();
        is_open.then(|| Admission { cache: self, began: Instant::now() })
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let store = &self.cache.core.store;
        let Eviction { is_short, compiles, .. } = store.features.get();
        if is_short.load(Relaxed) {
            compiles.close_for(self.began.elapsed() * REST);
            is_short.store(store.space.used_bytes() >= store.config.capacity / 2, Relaxed);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Config;
    use std::time::Duration;

    #[test]
    fn compiles_rest_five_times_their_length_while_over_half_of_the_cache_is_in_use() {
        for (used, stays_short) in [(20 << 10, false), (40 << 10, true)] {
            let cache = CodeCache::new(Config { capacity: 64 << 10, ..Config::default() }).unwrap();
            let (_region, Eviction { is_short, .. }) =
                (cache.reserve(used, 16).unwrap(), cache.core.store.features.get());
            is_short.store(true, Relaxed);
            let (admission, length) = (cache.admit().unwrap(), Duration::from_millis(2));
            std::thread::sleep(length);
            let ended = Instant::now();
            drop(admission);
            assert_eq!(is_short.load(Relaxed), stays_short);
            while cache.admit().map(std::mem::forget).is_none() {
                std::thread::sleep(length);
            }
            assert!(ended.elapsed() >= REST * length);
        }
    }
}
