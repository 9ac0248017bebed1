//! What this process holds, and whether that grows.

use std::{fmt, fs};

/// The allocator's free lists and fragments move resident memory by about this much.
const RESIDENT_SLACK_KIB: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Census {
    pub(crate) resident_kib: usize,
    pub(crate) mappings: usize,
    pub(crate) descriptors: usize,
}

impl Census {
    pub(crate) fn take() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        Self {
            resident_kib: resident.trim_end_matches("kB").trim().parse().unwrap(),
            mappings: fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }

    /// The median of each count, which passes over what was held only for a moment.
    pub(crate) fn typical(samples: &[Self]) -> Self {
        let median = |count: fn(&Self) -> usize| {
            let mut counts: Vec<_> = samples.iter().map(count).collect();
            *counts.select_nth_unstable(samples.len() / 2).1
        };
        Self {
            resident_kib: median(|sample| sample.resident_kib),
            mappings: median(|sample| sample.mappings),
            descriptors: median(|sample| sample.descriptors),
        }
    }

    pub(crate) fn has_outgrown(self, earlier: Self) -> bool {
        self.resident_kib > earlier.resident_kib + RESIDENT_SLACK_KIB
            || self.mappings > earlier.mappings
            || self.descriptors > earlier.descriptors
    }
}

impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { resident_kib, mappings, descriptors } = self;
        write!(f, "{resident_kib} KiB resident, {mappings} mappings, {descriptors} descriptors")
    }
}
