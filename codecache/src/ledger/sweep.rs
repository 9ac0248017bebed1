//! The sweep's question: which suspects does nothing reach?
//!
//! Counts alone would keep a group of bodies that only call each other. So, from the suspects, we
//! gather every body that has no root of its own, and subtract the calls made within that group.
//! One with a caller left over is reached from outside, and saves all that it calls. The work is
//! bounded by the group, not by the cache.

use super::record::{BodyRecord, CycleNumber};
use crate::body::BodySlot;
use std::collections::BTreeMap;

/// The bodies with no root in `cycle`, among `pending` and what they call, that no other body reaches.
pub(super) fn unreached<'a>(
    mut pending: Vec<BodySlot>,
    cycle: CycleNumber,
    body: impl Fn(BodySlot) -> &'a BodyRecord,
) -> impl Iterator<Item = BodySlot> {
    let mut outside_callers: BTreeMap<BodySlot, usize> =
        pending.iter().map(|&slot| (slot, body(slot).callers.len())).collect();
    while let Some(caller) = pending.pop() {
        for &callee in body(caller).callees.keys() {
            if body(callee).is_unrooted(cycle) {
                *outside_callers.entry(callee).or_insert_with(|| {
                    pending.push(callee);
                    body(callee).callers.len()
                }) -= 1;
            }
        }
    }

    pending.extend(outside_callers.iter().filter(|&(_, &left)| left > 0).map(|(slot, _)| slot));
    while let Some(saved) = pending.pop() {
        if outside_callers.remove(&saved).is_some() {
            pending.extend(body(saved).callees.keys());
        }
    }
    outside_callers.into_keys()
}
