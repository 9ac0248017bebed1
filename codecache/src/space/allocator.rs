//! Best-fit allocation of the cache's address range. It touches no code memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Every extent starts and ends on a multiple of this.
pub(crate) const GRANULE: usize = 32;

/// A run of bytes, as offsets into the cache's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

impl Extent {
    pub(crate) fn range(self) -> Range<usize> {
        self.offset..self.offset + self.size
    }
}

/// The free extents, none of them adjacent to another.
pub(crate) struct Allocator {
    size_at: BTreeMap<u32, u32>,
    /// Ordered by size and then by offset, so ties go to the lowest address and high pages empty.
    by_size: BTreeSet<(u32, u32)>,
}

impl Allocator {
    pub(crate) fn new(whole: Extent) -> Self {
        let mut allocator = Self { size_at: BTreeMap::new(), by_size: BTreeSet::new() };
        allocator.insert(whole.range());
        allocator
    }

    /// `size` is a multiple of the granule, and `align` a power of two.
    pub(crate) fn allocate(&mut self, size: usize, align: usize) -> Option<Extent> {
        let fits = |hole: &Range<usize>| hole.start.next_multiple_of(align) + size <= hole.end;
        let holes_from = |size: usize| {
            let holes = self.by_size.range((u32::try_from(size).unwrap_or(u32::MAX), 0)..);
            holes.map(|&(size, offset)| offset as usize..(offset + size) as usize)
        };
        // The best fit, else one that fits however it is aligned; a search only as a last resort.
        let hole = (holes_from(size).next().filter(fits))
            .or_else(|| holes_from(size + align).next())
            .or_else(|| holes_from(size).find(fits))?;
        let extent = Extent { offset: hole.start.next_multiple_of(align), size };
        self.remove(hole.clone());
        self.insert(hole.start..extent.offset);
        self.insert(extent.range().end..hole.end);
        Some(extent)
    }

    pub(crate) fn free(&mut self, extent: Extent) {
        let mut hole = extent.range();
        let mut nearby = self.size_at.range(..=hole.end as u32).rev();
        let mut previous = || nearby.next().map(|(&at, &size)| at as usize..(at + size) as usize);
        let (after, before) = match previous() {
            Some(next) if next.start == hole.end => (Some(next), previous()),
            before => (None, before),
        };
        debug_assert!(before.as_ref().is_none_or(|b| b.end <= hole.start), "{extent:?} is free");
        if let Some(before) = before.filter(|before| before.end == hole.start) {
            hole.start = before.start;
            self.remove(before);
        }
        if let Some(after) = after {
            hole.end = after.end;
            self.remove(after);
        }
        self.insert(hole);
    }

    /// `extent` with the holes on either side of it.
    pub(crate) fn with_neighbours(&self, extent: Extent) -> Range<usize> {
        let Range { start, end } = extent.range();
        let before = self.size_at.range(..start as u32).next_back();
        let before = before.filter(|&(at, size)| (at + size) as usize == start);
        let after = self.size_at.get(&(end as u32));
        before.map_or(start, |(&at, _)| at as usize)..end + after.map_or(0, |&size| size as usize)
    }

    pub(crate) fn largest_hole(&self) -> usize {
        self.by_size.last().map_or(0, |&(size, _)| size as usize)
    }

    fn insert(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.size_at.insert(hole.start as u32, hole.len() as u32);
            self.by_size.insert((hole.len() as u32, hole.start as u32));
        }
    }

    fn remove(&mut self, hole: Range<usize>) {
        self.size_at.remove(&(hole.start as u32));
        self.by_size.remove(&(hole.len() as u32, hole.start as u32));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRANULES: usize = 256;

    /// The maximal free runs of a map with one flag for each granule.
    fn holes(taken: &[bool]) -> Vec<(u32, u32)> {
        let mut offset = 0;
        let runs = taken.chunk_by(|a, b| a == b).filter_map(|run| {
            let (start, size) = (offset, (run.len() * GRANULE) as u32);
            offset += size;
            (!run[0]).then_some((start, size))
        });
        runs.collect()
    }

    #[test]
    fn allocator_agrees_with_a_map_of_granules() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut allocator = Allocator::new(Extent { offset: 0, size: GRANULES * GRANULE });
            let mut taken = [false; GRANULES];
            let mut live: Vec<Extent> = Vec::new();
            let granules = |extent: Extent| extent.offset / GRANULE..extent.range().end / GRANULE;
            for _ in 0..500 {
                if random.u8(..5) < 2 && !live.is_empty() {
                    let extent = live.swap_remove(random.usize(..live.len()));
                    allocator.free(extent);
                    taken[granules(extent)].fill(false);
                } else {
                    let (count, step) = (random.usize(1..20), 1 << random.u8(..4));
                    let possible = (0..=GRANULES - count)
                        .step_by(step)
                        .any(|start| !taken[start..start + count].contains(&true));
                    let got = allocator.allocate(count * GRANULE, step * GRANULE);
                    assert_eq!(got.is_some(), possible, "seed {seed}");
                    if let Some(extent) = got {
                        assert_eq!(extent.offset % (step * GRANULE), 0, "seed {seed}");
                        assert!(!taken[granules(extent)].contains(&true), "seed {seed}");
                        taken[granules(extent)].fill(true);
                        live.push(extent);
                    }
                }
                assert_eq!(Vec::from_iter(allocator.size_at.clone()), holes(&taken), "seed {seed}");
                assert_eq!(allocator.by_size.len(), allocator.size_at.len(), "seed {seed}");
            }
        }
    }
}
