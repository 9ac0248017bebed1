//! Diversions: return addresses that are replaced wherever they lie on a stack (rule 20).
//!
//! Whoever walks a stack first makes the replacements on it. A clean stack is not walked, so it has
//! them made when it is next mounted. By then the old address may be that of other code, and be diverted
//! again. So each diversion has a *seal*, the last walk to have opened before its addresses could be reused,
//! and a clean stack takes the first one that was sealed after the walk that last saw it.
//!
//! ```text
//!   walk         3       4       5       6       7
//!   an address   |-- use A ------|-- use B ------|-- use C --
//!   diverted              A, sealed at 5   B, sealed at 7
//!   a stack      last seen at 3 or 4: A's; at 5 or 6: B's; at 7, or dirty: only one that is open
//! ```

mod table;

use crate::addr::{CodeAddr, ReturnAddr};
use crate::arch::signing;
use crate::id::Epoch;
use crate::registry::{Activity, Registry};
use crate::sync::Ordering::Relaxed;
use std::any::Any;
use std::ops::Range;
use table::{Diversions, OPEN, Returns};

/// Return addresses that are being replaced. Dropping it stops that.
#[must_use = "dropping it ends the diversion"]
pub struct Diversion {
    registry: Registry,
    returns: Returns,
    seal: Epoch,
}

impl Diversion {
    /// Makes each call that would return to the first address of a pair return to the second.
    ///
    /// It holds for a stack by the time that a later walk reports it, or that it next runs if it is clean or
    /// [diverts itself](crate::StackInfo::diverts_itself). Only a frame that the precise walker finds is changed, and not
    /// one behind [`Anchor::exit`](crate::Anchor::exit) or a return address that may be signed.
    ///
    /// # Safety
    /// - All code in `code` does what [`Walker::Precise`](crate::Walker::Precise) asks, on stacks that are
    ///   writable wherever their bytes are. It has been [noted](note_code), and runs with no shadow stack.
    /// - Both addresses of a pair lie in `code`, and the second is sound to return to in place of the first.
    ///   No first address is that of another diversion that has not been sealed, and no second one is ever
    ///   a first.
    pub unsafe fn new(
        registry: &Registry,
        code: Range<CodeAddr>,
        pairs: Vec<(ReturnAddr, ReturnAddr)>,
    ) -> Self {
        let returns = Returns { code, pairs };
        diversions(registry).change(&returns, None, Some(OPEN));
        Self { registry: registry.clone(), returns, seal: OPEN }
    }

    /// Lets the first addresses be used for other code. Clean stacks that hold them are still diverted, when
    /// they are next mounted or walked, for as long as `self` lives.
    ///
    /// # Safety
    /// A walk that was opened after [`new`](Self::new) has finished. No stack that it reported has any of those
    /// addresses, none that diverts itself had one when it was last reported, and none has gained one since.
    pub unsafe fn seal(&mut self) {
        let seal = self.seal.min(self.registry.shared.carriers.epoch());
        diversions(&self.registry).change(&self.returns, Some(self.seal), Some(seal));
        self.seal = seal;
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        if !self.registry.is_left_behind() {
            diversions(&self.registry).change(&self.returns, Some(self.seal), None);
        }
    }
}

/// Makes every diversion hold at once on the caller's chain. It reads all their frames, so call it once for a batch.
pub fn divert_own_stacks(registry: &Registry) {
    let is_whole = |activity| matches!(activity, Activity::Running | Activity::Waiting);
    if let Some(record) = registry.record_of_thread().filter(|it| is_whole(it.activity())) {
        // Asking grows the bounds of a foreign fiber as far as the caller.
        record.is_running_here();
        // SAFETY: it is this thread's, and whole.
        unsafe { record.edit_chain() };
    }
}

/// Looks at machine code before it first runs. Once any signs its return address, a call is diverted only if it has
/// an anchor.
pub fn note_code(registry: &Registry, code: &[u8]) {
    if signing::is_possible() && signing::is_used_in(code) {
        diversions(registry).is_signed.store(true, Relaxed);
    }
}

/// From now on a blocked thread [diverts itself](crate::StackInfo::diverts_itself). Call it before there is both code
/// that may be diverted and unwind information: an unwinder that has read an old address would look that up.
pub fn expect_unwinders(registry: &Registry) {
    diversions(registry).has_unwinders.store(true, Relaxed);
}

fn diversions(registry: &Registry) -> &Diversions {
    let editor: &dyn Any = &**registry.shared.editor.get_or_init(|| Box::<Diversions>::default());
    editor.downcast_ref().expect("there is no other editor")
}
