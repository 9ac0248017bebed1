//! Where a cache lies: near the host's code if there is room, and with addresses for data just below it.
//!
//! ```text
//!   | data | code | pads |  ...  | the host |
//!          <--- a direct call's reach --->
//! ```
//!
//! Every address here is only a hint to the system, so nothing that another thread maps meanwhile is replaced.

use super::{CodeMemory, Reservation, host_code, mapping_limit};
use crate::config::Config;
use crate::error::Error;
use stackwalk::sync::IS_MODEL;
use std::hash::{BuildHasher, RandomState};

/// How far a direct call goes.
const CALL_REACH: usize = if cfg!(target_arch = "aarch64") { 128 << 20 } else { 2 << 30 };
/// How far code can address data relative to itself.
const DATA_REACH: usize = 2 << 30;
/// Every system can map at a multiple of this.
const ALIGNMENT: usize = 64 << 10;
/// How many places are tried on each side. The last few are left out, for the size of the host itself.
const STEPS: usize = 32;
const STEPS_FOR_THE_HOST: usize = 4;

/// Maps `len` bytes of code memory, and reserves addresses for its data if any are to be had.
pub(crate) fn place(
    len: usize,
    config: &Config,
) -> Result<(CodeMemory, Option<Reservation>), Error> {
    if IS_MODEL {
        return Ok((CodeMemory::new(len, 0, config)?, None));
    }
    // Under a limit, addresses are not free.
    let affordable = mapping_limit().map_or(usize::MAX, |limit| limit / 64);
    let for_data = config.capacity.clamp(1 << 20, DATA_REACH / 4).min(affordable);
    let [for_data, for_code] = [for_data, len].map(|it| it.next_multiple_of(ALIGNMENT));
    let is_vacant = |&code: &usize| {
        code > for_data && Reservation::exactly_at(code - for_data, for_data + for_code).is_some()
    };
    let anywhere = || {
        let room = Reservation::new(0, ALIGNMENT + for_data + for_code)?;
        Some(room.start().next_multiple_of(ALIGNMENT) + for_data)
    };
    let hint = near(host_code(), for_code, CALL_REACH).find(is_vacant).or_else(anywhere);
    let data = hint.and_then(|code| Reservation::exactly_at(code - for_data, for_data));
    let memory = CodeMemory::new(len, hint.unwrap_or(0), config)?;
    let code = memory.range().start.0;
    // Another thread may have taken either place.
    let elsewhere = || {
        let reach = DATA_REACH - config.capacity.next_multiple_of(ALIGNMENT);
        near(code, for_data, reach).find_map(|start| Reservation::exactly_at(start, for_data))
    };
    Ok((memory, data.filter(|_| hint == Some(code)).or_else(elsewhere)))
}

/// Starts for `len` bytes that lie within `reach` of `target`, best first.
fn near(target: usize, len: usize, reach: usize) -> impl Iterator<Item = usize> {
    let step = reach / STEPS;
    // So that the host's address does not give the cache's away.
    let offset = RandomState::new().hash_one(()) as usize % step;
    let gaps = (0..STEPS).map(move |it| offset + it * step);
    let gaps = gaps.filter(move |gap| gap + len <= reach - STEPS_FOR_THE_HOST * step);
    let below = gaps.clone().filter_map(move |gap| target.checked_sub(gap + len));
    // Only for a program that is linked at a low address, and as far from its heap as can be. Above any other, the main
    // thread's stack may need the room.
    let above = gaps.rev().map(move |gap| target + gap).filter(move |_| target < reach);
    below.chain(above).map(|start| start / ALIGNMENT * ALIGNMENT).filter(|&start| start != 0)
}

impl Reservation {
    fn exactly_at(start: usize, len: usize) -> Option<Self> {
        Self::new(start, len).filter(|it| it.start() == start)
    }

    pub(crate) fn at(&self, offset: usize) -> std::ptr::NonNull<u8> {
        let address =
            std::num::NonZero::new(self.start() + offset).expect("nothing is mapped at zero");
        std::ptr::NonNull::with_exposed_provenance(address)
    }
}
