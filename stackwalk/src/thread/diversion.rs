//! The handle of a diversion.

use crate::addr::{CodeAddr, ReturnAddr};
use crate::divert::{OPEN, Returns};
use crate::id::Epoch;
use crate::registry::Activity;
use crate::registry::Registry;
use crate::sync::Ordering::Relaxed;
use std::fmt;
use std::ops::Range;

/// Return addresses that are being [replaced](Registry::divert). Dropping it stops that.
#[must_use = "dropping it ends the diversion"]
pub struct Diversion {
    registry: Registry,
    returns: Returns,
    seal: Epoch,
}

impl Registry {
    /// Makes each call that would return to the first address of a pair return to the second. A code cache's
    /// `invalidate` is built on it.
    ///
    /// It holds at once for the stacks on the caller's chain. It holds for any other by the time that a later
    /// walk reports that stack, or, if it is clean, by its next mount. Only a frame that the precise walker finds
    /// is changed, and not one behind [`Anchor::exit`](crate::Anchor::exit) or a signed return address.
    ///
    /// # Safety
    /// - All code in `code` does what [`Walker::Precise`](crate::Walker::Precise) asks, on stacks that are
    ///   writable wherever their bytes are.
    /// - Both addresses of a pair lie in `code`, and the second is sound to return to in place of the first.
    ///   No first address is that of another diversion that has not been sealed, and no second one is ever
    ///   a first.
    #[doc(hidden)]
    pub unsafe fn divert(
        &self,
        code: Range<CodeAddr>,
        pairs: Vec<(ReturnAddr, ReturnAddr)>,
    ) -> Diversion {
        let returns = Returns { code, pairs };
        self.shared.diversions.change(&returns, None, Some(OPEN));
        self.divert_own_stacks();
        Diversion { registry: self.clone(), returns, seal: OPEN }
    }

    /// Makes the diversions that other threads have made hold at once on the caller's chain.
    #[doc(hidden)]
    pub fn divert_own_stacks(&self) {
        let is_whole = |activity| matches!(activity, Activity::Running | Activity::Waiting);
        if let Some(record) = self.record_of_thread().filter(|it| is_whole(it.activity())) {
            // Asking grows the bounds of a foreign fiber as far as the caller.
            record.is_running_here();
            let diversions = &self.shared.diversions;
            // SAFETY: the chain is this thread's. A walker that has it too makes the same stores.
            unsafe { record.top().chain().for_each(|slot| diversions.apply_to_mounted(slot)) };
        }
    }

    /// Looks at the machine code of a body, before it first runs. Once any signs its return address, a call that JIT
    /// code makes is diverted only if it has an anchor.
    #[doc(hidden)]
    pub fn note_code(&self, code: &[u8]) {
        if crate::arch::signing::is_possible() && crate::arch::signing::is_used_in(code) {
            self.shared.diversions.is_signed.store(true, Relaxed);
        }
    }

    /// From now on a panic inside [`blocking`](crate::blocking) is caught there, and resumed once the carrier
    /// has woken. Otherwise an unwinder reads the frames beneath while they may be diverted.
    ///
    /// Call it before code that may be diverted, and unwound, first runs. No foreign exception may then
    /// leave a blocked region.
    #[doc(hidden)]
    pub fn wake_before_unwinding(&self) {
        // Relaxed: publishing that code orders it.
        self.shared.wakes_before_unwinding.store(true, Relaxed);
    }
}

impl Diversion {
    /// Lets the first addresses be used for other code. Clean stacks that hold them are still diverted, when
    /// they are next mounted or walked, for as long as `self` lives.
    ///
    /// # Safety
    /// A walk that was opened after [`divert`](Registry::divert) has finished. No stack that it reported has
    /// any of those addresses, and none has gained one since.
    pub unsafe fn seal(&mut self) {
        let shared = &self.registry.shared;
        let seal = self.seal.min(shared.carriers.epoch());
        shared.diversions.change(&self.returns, Some(self.seal), Some(seal));
        self.seal = seal;
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        if !self.registry.is_left_behind() {
            self.registry.shared.diversions.change(&self.returns, Some(self.seal), None);
        }
    }
}

impl fmt::Debug for Diversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Diversion").field("pairs", &self.returns.pairs).finish_non_exhaustive()
    }
}
