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
