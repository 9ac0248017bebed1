//! When new code needs every core to be serialised (rule 14).
//!
//! On x86-64 a store removes its bytes from every core's instruction cache, so what is left to guard against is a core
//! that was running those bytes. None runs memory that is fresh, or that was freed before it last serialised. So the first
//! publish after a free serialises for all the memory that has been freed, and the others need not.

use crate::arch;
use crate::error::Error;
use crate::sys::Fetched;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

#[derive(Default)]
pub(super) struct Reuse {
    /// How many times code has been freed.
    frees: AtomicU64,
    /// How many of those came before every core was last serialised.
    covered: AtomicU64,
}

impl Reuse {
    /// Comes after the traps have been written, and before the space's lock hands that memory on.
    pub(super) fn note_free(&self) {
        // Pairs with the Acquire in `publish`: the cores that it serialises then see the traps.
        self.frees.fetch_add(1, Release);
    }

    /// Tells `make_visible` what the cores may have of memory that the caller has reserved.
    #[inline]
    pub(super) fn publish(
        &self,
        make_visible: impl FnOnce(Fetched) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // Pairs with the Release in `note_free`.
        let frees = self.frees.load(Acquire);
        // Pairs with the Release below: if that call fell back on a substitute, which reaches only its own pages, ours knows.
        if arch::FETCH_SEES_STORES && self.covered.load(Acquire) >= frees {
            return make_visible(Fetched::Nothing);
        }
        make_visible(Fetched::OldBytes).map(|()| _ = self.covered.fetch_max(frees, Release))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_serialised(reuse: &Reuse, meanwhile: impl FnOnce() -> Result<(), Error>) -> bool {
        let mut asked = None;
        let _ = reuse.publish(|fetched| {
            asked = Some(fetched);
            meanwhile()
        });
        asked.unwrap() == Fetched::OldBytes
    }

    #[test]
    fn each_free_is_followed_by_a_serialisation_that_began_after_it_and_succeeded() {
        let reuse = Reuse::default();
        assert_eq!(is_serialised(&reuse, || Ok(())), !arch::FETCH_SEES_STORES);
        reuse.note_free();
        assert!(is_serialised(&reuse, || Err(Error::Forked)));
        assert!(is_serialised(&reuse, || {
            assert!(is_serialised(&reuse, || Ok(())), "another thread's has not ended");
            reuse.note_free();
            Ok(())
        }));
        assert!(is_serialised(&reuse, || Ok(())));
        assert_eq!(is_serialised(&reuse, || Ok(())), !arch::FETCH_SEES_STORES);
    }
}
