//! The library's own rounds, with no VM: random sequences against the reference, and then the same operations from many
//! threads at once.

use std::time::Duration;

use codecache::{Reclaimer, Walker};

use crate::stress::{self, Mode};
use crate::{Failure, sequences};

const SEQUENCES: u32 = 200;
const STRESS_TIME: Duration = Duration::from_secs(2);

/// Counting up, the walkers take turns, and each pass over them has the next reclaimer. Its number gives the rest.
pub(crate) fn mode(number: usize) -> Mode {
    const WALKERS: [Walker; 4] =
        [Walker::Precise, Walker::Conservative, Walker::Precise, Walker::Bracketed];
    let reclaimer =
        [Reclaimer::Concurrent, Reclaimer::StopTheWorld, Reclaimer::Concurrent][number / 4 % 3];
    Mode::new(reclaimer, WALKERS[number % 4], number as u64)
}

pub(crate) fn run(number: usize) -> Result<(), Failure> {
    let mode = mode(number);
    // `cargo test` has had seed 0.
    sequences::search(mode.reclaimer, mode.walker, mode.seed + 1, SEQUENCES)?;
    stress::run(mode, STRESS_TIME).map(drop)
}
