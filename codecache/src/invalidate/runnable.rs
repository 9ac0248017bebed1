//! Which invalidated bodies can run all the same.

use crate::body::BodyId;
use crate::ledger::{Ledger, Life};
use std::collections::BTreeSet;

/// Those among `may_run`, once a cycle has marked. Nothing leads anew to an invalidated body, so one that is not among
/// them can never run again, and is never looked at again.
pub(super) fn still_runnable(ledger: &Ledger, may_run: &BTreeSet<BodyId>) -> BTreeSet<BodyId> {
    let is_reached = |id: &BodyId| {
        ledger.body(id.slot).may_run_again(ledger.cycle())
            || ledger.callers(id.slot).any(|caller| ledger.body(caller).life != Life::Invalidated)
    };
    let (mut runnable, mut pending) =
        (BTreeSet::new(), Vec::from_iter(may_run.iter().copied().filter(is_reached)));
    while let Some(id) = pending.pop() {
        if may_run.contains(&id) && runnable.insert(id) {
            pending.extend(ledger.callees(id.slot).map(|callee| ledger.body(callee).id));
        }
    }
    runnable
}
