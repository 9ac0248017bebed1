//! What the tests of several crates share.

mod example;
#[cfg(unix)]
pub mod fork;
mod green;
mod heap;
pub mod host;
pub mod landing;
mod process;
pub mod registers;
#[cfg(unix)]
pub mod seccomp;
#[cfg(windows)]
pub mod windows;

use stackwalk::{Anchor, Carrier, Walker};

pub use example::Example;
pub use green::Green;
pub use heap::CountingAllocator;
pub use process::{aborts, faults, in_own_process, in_own_process_with};

/// Both of them.
pub const WALKERS: [Walker; 2] = [Walker::Conservative, Walker::Precise];

/// Runs a closure when dropped.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `work` inside a marker frame.
pub fn marked<R>(marker: u64, work: impl FnOnce() -> R) -> R {
    anchored(Anchor::marker(marker), work)
}

/// Runs `work` with `anchor` pushed.
pub fn anchored<R>(anchor: Anchor, work: impl FnOnce() -> R) -> R {
    let anchors = Carrier::current().unwrap().anchors();
    // SAFETY: the anchor is on the running stack, and stays put until it is popped.
    unsafe { anchors.push(&anchor) };
    let result = work();
    // SAFETY: pushed above.
    unsafe { anchors.pop(&anchor) };
    result
}

/// The size of a page of memory.
#[cfg(unix)]
pub fn page_size() -> usize {
    // SAFETY: it only reads a constant of the process.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A registry whose pauses go to `observer`, which is never dropped.
pub fn observed(
    observer: impl Fn(stackwalk::Pause) + Send + Sync + 'static,
) -> stackwalk::Registry {
    let (registry, observer) = (stackwalk::Registry::new(), std::sync::Arc::new(observer));
    registry.add_pause_observer(std::sync::Arc::downgrade(&observer) as _);
    std::mem::forget(observer);
    registry
}
