//! What `host.rs` loads.

use stackwalk::signal::{Sampler, Signal};
use stackwalk::{CodeAddr, Registry};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

/// Runs `work` on a carrier whose backtrace is sampled, and counts the samples.
#[unsafe(no_mangle)]
pub extern "C" fn sampled(samples: &'static AtomicUsize, work: extern "C" fn()) {
    let sampler = Sampler::new(Signal::for_sampling().unwrap(), Duration::from_millis(1)).unwrap();
    // SAFETY: the callback uses only `walk_frames` and an atomic.
    let _registration = unsafe {
        sampler.register(|at| {
            at.walk_frames(&(CodeAddr(1)..CodeAddr(2)), |_| ControlFlow::Continue(()));
            samples.fetch_add(1, SeqCst);
        })
    };
    Registry::new().attach(|_| work()).unwrap();
}

/// Uses all that outlives a call: a handler, a fork hook and thread-locals with destructors.
#[unsafe(no_mangle)]
pub extern "C" fn serve() {
    static SAMPLES: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn work() {}
    sampled(&SAMPLES, work);
    let cache = codecache::CodeCache::new(Default::default()).unwrap();
    let _background = cache.reclaim_in_background().unwrap();
    cache.attach(|_| cache.reclaim()).unwrap().unwrap();
}
