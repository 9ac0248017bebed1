//! Keeping an anchor pushed while a closure runs.

use stackwalk::internal::Running;
use stackwalk::{Anchor, Anchors, Carrier};
use std::cell::Cell;

/// Makes `references` roots of a [precise scan](crate::roots::ScanOptions::precise) while `work` runs. A collector may
/// change them at any safepoint, so read them afresh after each, and leave them alone while blocked.
///
/// ```
/// # let cache = codecache::CodeCache::new(Default::default())?;
/// # let list = 0x1000;
/// cache.attach(|carrier| {
///     codecache::with_roots(carrier, [list], |[list]| {
///         carrier.safepoint(); // a collector may move the list here
///         list.get()
///     })
/// })?;
/// # Ok::<(), codecache::Error>(())
/// ```
///
/// # Panics
/// If the caller is blocked, or on a stack that its carrier does not know.
#[inline]
pub fn with_roots<const N: usize, R>(
    _carrier: Carrier,
    references: [usize; N],
    work: impl FnOnce(&[Cell<usize>; N]) -> R,
) -> R {
    let references = references.map(Cell::new);
    // SAFETY: they lie in this frame, and `work` runs on this stack.
    unsafe { anchored(Anchor::roots(&references), || work(&references)) }
}

/// Runs `work` with `anchor` pushed, and pops it however `work` ends.
///
/// # Safety
/// `anchor` describes the caller's stack truly for that long.
#[inline]
pub(super) unsafe fn anchored<R>(anchor: Anchor, work: impl FnOnce() -> R) -> R {
    struct Pushed<'a>(Anchors, &'a Anchor);
    impl Drop for Pushed<'_> {
        fn drop(&mut self) {
            // SAFETY: it was pushed on this stack, and `work` has left any block that it entered.
            unsafe { self.0.pop(self.1) };
        }
    }

    let carrier =
        Running::here().map(|_| Carrier::current().expect("a running thread is attached"));
    let anchors = carrier.unwrap_or_else(|misuse| panic!("{misuse}")).anchors();
    // SAFETY: we run on that stack, and `Pushed` borrows the anchor.
    unsafe { anchors.push(&anchor) };
    let _pushed = Pushed(anchors, &anchor);
    work()
}
