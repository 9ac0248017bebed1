//! When new code needs every core to be serialised (rule 14).
//!
//! To *serialise* a core is to make it drop every instruction that it has fetched. A `membarrier` does that to all the
//! process's cores, as `FlushProcessWriteBuffers` does on Windows.
//!
//! On x86-64 a store removes its line from every instruction cache, by physical address, so the second view changes
//! nothing. Intel (volume 3, "Handling Self- and Cross-Modifying Code") and AMD (volume 2, section 7.6.1) ask for
//! serialisation when one processor stores into code that another is executing. No core executes fresh memory. Freed memory
//! is filled with traps, and the first publish after a free serialises every core, for all the memory that has been freed.
//! So no core can still have an instruction of an old body, and the other publishes need not serialise.
//!
//! One step of this rests on the processors' behaviour, and not on their manuals. A branch predictor may lead a core to
//! fetch unused memory just before a body is written there, and AMD's manual gives that as the reason to serialise whenever
//! code is announced through a variable. The cache counts on the store to discard such a fetch. If a processor did not, it
//! would run the traps or zeros that lay there, and never the old body. That step was tried once, outside the test suite,
//! on an AMD EPYC of family 26. One core kept jumping to code that another replaced through a second view with no barrier,
//! and none of about 830,000 versions was stale. No Intel processor was tried.
//!
//! On aarch64 a core may keep what it has fetched until it next synchronises itself, so each batch gets cache maintenance
//! and is then serialised. Nor is anything left out with a substitute for `membarrier`, which reaches only the pages of the
//! batch in hand. Windows always calls `FlushInstructionCache`, by which an emulator hears of new code.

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
