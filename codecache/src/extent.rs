//! Best-fit allocation of a range of offsets. It touches no memory there.

use foldhash::fast::FixedState;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

/// Every extent starts and ends on a multiple of this.
pub(crate) const GRANULE: usize = 32;

/// The table of holes shrinks as they join, but keeps room for this many ends.
const KEPT_ENDS: usize = 4096;

/// A run of bytes, as offsets into the cache's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

impl Extent {
    /// That of a body in foreign memory, which takes none of the cache's. Its offset wraps around to any address.
    pub(crate) fn outside(offset: usize) -> Self {
        Self { offset, size: 0 }
    }

    pub(crate) fn is_outside(self) -> bool {
        self.size == 0
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.offset..self.offset + self.size
    }
}

/// The free extents, none of them adjacent to another.
#[derive(Default)]
pub(crate) struct Allocator {
    /// From each end of a hole to its other end. No two holes share one.
    ends: HashMap<u32, u32, FixedState>,
    by_size: BySize,
    /// Only to catch a double free.
    #[cfg(debug_assertions)]
    starts: BTreeSet<u32>,
}

/// A size above an offset, so that ties go to the lowest address and high pages empty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hole(u64);

impl Hole {
    fn of(range: &Range<usize>) -> Self {
        Self((range.len().min(u32::MAX as usize) as u64) << 32 | range.start as u64)
    }

    fn range(self) -> Range<usize> {
        let start = self.0 as u32 as usize;
        start..start + (self.0 >> 32) as usize
    }
}

/// Holes in order. Each small size has a tree of its own, so that the best fit is seldom searched for.
struct BySize {
    /// By granules. The last has all larger holes too.
    classes: Box<[BTreeSet<Hole>; CLASSES]>,
    /// A bit for each class that has a hole.
    occupied: u64,
}

const CLASSES: usize = u64::BITS as usize;

fn class_of(size: usize) -> usize {
    (size / GRANULE).min(CLASSES - 1)
}

impl Default for BySize {
    fn default() -> Self {
        Self { classes: Box::new([const { BTreeSet::new() }; _]), occupied: 0 }
    }
}

impl BySize {
    fn insert(&mut self, hole: &Range<usize>) {
        let class = class_of(hole.len());
        self.classes[class].insert(Hole::of(hole));
        self.occupied |= 1 << class;
    }

    fn remove(&mut self, hole: &Range<usize>) {
        let class = class_of(hole.len());
        self.classes[class].remove(&Hole::of(hole));
        self.occupied &= !(u64::from(self.classes[class].is_empty()) << class);
    }

    /// Those of at least `size` bytes.
    fn at_least(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let classes = self.classes[class_of(size)..].iter();
        classes.flat_map(move |it| it.range(Hole::of(&(0..size))..)).map(|hole| hole.range())
    }

    /// The first of those.
    fn best_fit(&self, size: usize) -> Option<Range<usize>> {
        let class = (self.occupied & u64::MAX << class_of(size)).trailing_zeros() as usize;
        let first = self.classes.get(class)?.first()?.range();
        if first.len() >= size { Some(first) } else { self.at_least(size).next() }
    }

    fn largest(&self) -> Option<Range<usize>> {
        Some(self.classes[self.occupied.checked_ilog2()? as usize].last()?.range())
    }
}

impl Allocator {
    pub(crate) fn new(whole: Extent) -> Self {
        let mut allocator = Self::default();
        allocator.insert(whole.range());
        allocator
    }

    /// `size` is a multiple of the granule, and `align` a power of two.
    pub(crate) fn allocate(&mut self, size: usize, align: usize) -> Option<Extent> {
        let fits = |hole: &Range<usize>| hole.start.next_multiple_of(align) + size <= hole.end;
        // The best fit, else one that fits however it is aligned; a search only as a last resort.
        let hole = (self.by_size.best_fit(size).filter(fits))
            .or_else(|| self.by_size.best_fit(size + align))
            .or_else(|| self.by_size.at_least(size).find(fits))?;
        let extent = Extent { offset: hole.start.next_multiple_of(align), size };
        self.unlist(hole.clone());
        for (rest, end) in
            [(hole.start..extent.offset, hole.start), (extent.range().end..hole.end, hole.end)]
        {
            if rest.is_empty() { _ = self.ends.remove(&(end as u32)) } else { self.insert(rest) }
        }
        Some(extent)
    }

    pub(crate) fn free(&mut self, extent: Extent) {
        if extent.size == 0 {
            return;
        }
        let Range { start, end } = extent.range();
        #[cfg(debug_assertions)]
        if let Some(hole) = self.starts.range(..end as u32).next_back() {
            assert!(self.ends[hole] as usize <= start, "{extent:?} overlaps a hole");
        }
        let mut beyond = |end: usize| self.ends.remove(&(end as u32)).map_or(end, |it| it as usize);
        let whole = beyond(start)..beyond(end);
        self.unlist(whole.start..start);
        self.unlist(end..whole.end);
        self.insert(whole);
        if self.ends.capacity() > 2 * KEPT_ENDS + 8 * self.ends.len() {
            self.ends.shrink_to(KEPT_ENDS + 2 * self.ends.len());
        }
    }

    /// `extent`, which is in use, with the holes on either side of it.
    pub(crate) fn with_neighbours(&self, extent: Extent) -> Range<usize> {
        let beyond = |end: usize| self.ends.get(&(end as u32)).map_or(end, |&other| other as usize);
        beyond(extent.offset)..beyond(extent.range().end)
    }

    pub(crate) fn largest_hole(&self) -> usize {
        self.by_size.largest().map_or(0, |hole| hole.len())
    }

    fn insert(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.ends.insert(hole.start as u32, hole.end as u32);
            self.ends.insert(hole.end as u32, hole.start as u32);
            self.by_size.insert(&hole);
            #[cfg(debug_assertions)]
            self.starts.insert(hole.start as u32);
        }
    }

    /// The caller removes its ends, or gives them to another hole.
    fn unlist(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.by_size.remove(&hole);
            #[cfg(debug_assertions)]
            self.starts.remove(&(hole.start as u32));
        }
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
    #[cfg(debug_assertions)]
    #[should_panic = "overlaps a hole"]
    fn second_free_of_an_extent_inside_a_hole_is_caught() {
        let mut allocator = Allocator::new(Extent { offset: 0, size: GRANULES * GRANULE });
        let extents = [(); 3].map(|()| allocator.allocate(GRANULE, GRANULE).unwrap());
        extents.into_iter().chain([extents[1]]).for_each(|extent| allocator.free(extent));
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
                    let (count, step) =
                        (random.usize(1..[20, 90][seed as usize % 2]), 1 << random.u8(..4));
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
                let (mut found, expected) = (Vec::new(), holes(&taken));
                for Range { start, end } in allocator.by_size.at_least(0) {
                    let (start, end) = (start as u32, end as u32);
                    assert_eq!((allocator.ends[&start], allocator.ends[&end]), (end, start));
                    found.push((start, end - start));
                }
                found.sort_unstable();
                assert_eq!(found, expected, "seed {seed}");
                let largest = found.iter().map(|&(_, size)| size as usize).max();
                assert_eq!(allocator.largest_hole(), largest.unwrap_or(0), "seed {seed}");
                assert_eq!(allocator.ends.len(), 2 * found.len(), "seed {seed}");
            }
        }
    }
}
