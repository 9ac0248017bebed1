//! Which code pages are in use, and when the empty ones go back to the system.
//!
//! A cycle that has come due inside `reserve` keeps empty pages for up to twice the threshold, and at most 2 MiB, since the
//! next installs would fault them in again. A page that has gone back reads as zeros rather than traps.

use crate::extent::Extent;
use std::ops::Range;

/// Giving a page back and touching it again cost some twenty microseconds, so this much stays
/// resident while empty, or an eighth of the pages in use if that is more.
const KEPT_EMPTY_BYTES: usize = 64 << 10;

pub(crate) struct Pages {
    page_size: usize,
    /// For each page ever used: how many extents touch it, or `None` if it is not resident.
    extents: Vec<Option<u16>>,
    resident: usize,
    empty: usize,
}

impl Pages {
    pub(crate) fn new(page_size: usize) -> Self {
        Self { page_size, extents: Vec::new(), resident: 0, empty: 0 }
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        self.resident * self.page_size
    }

    /// Each run of resident pages, in order.
    pub(crate) fn resident(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.extents.chunk_by(|a, b| a.is_some() == b.is_some()).filter_map(move |run| {
            let bytes = end..end + run.len() * self.page_size;
            end = bytes.end;
            run[0].map(|_| bytes)
        })
    }

    fn touched_by(&self, extent: Extent) -> Range<usize> {
        extent.offset / self.page_size..extent.range().end.div_ceil(self.page_size)
    }

    pub(crate) fn occupy(&mut self, extent: Extent) {
        let pages = self.touched_by(extent);
        if self.extents.len() < pages.end {
            self.extents.resize(pages.end, None);
        }
        for extents in &mut self.extents[pages] {
            self.resident += usize::from(extents.is_none());
            self.empty -= usize::from(*extents == Some(0));
            *extents.get_or_insert(0) += 1;
        }
    }

    pub(crate) fn vacate(&mut self, extent: Extent) {
        let pages = self.touched_by(extent);
        for extents in self.extents[pages].iter_mut().flatten() {
            *extents -= 1;
            self.empty += usize::from(*extents == 0);
        }
    }

    /// If too many pages are empty, offers each run of them to `release`, which says whether the
    /// system took it. With `wanted_soon` bytes or fewer, there are not too many. Gives those that it took.
    pub(crate) fn trim(
        &mut self,
        wanted_soon: usize,
        mut release: impl FnMut(Extent) -> bool,
    ) -> Vec<Extent> {
        let (mut offset, mut released) = (0, Vec::new());
        let kept = KEPT_EMPTY_BYTES.max(wanted_soon) / self.page_size;
        if self.empty <= kept.max((self.resident - self.empty) / 8) {
            return released;
        }
        for run in self.extents.chunk_by_mut(|a, b| a == b) {
            let size = run.len() * self.page_size;
            if run[0] == Some(0) && release(Extent { offset, size }) {
                released.push(Extent { offset, size });
                run.fill(None);
                self.resident -= run.len();
                self.empty -= run.len();
            }
            offset += size;
        }
        self.extents
            .truncate(self.extents.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        released
    }

    /// `run`, with as many as `reach` pages on either side that are not resident.
    pub(crate) fn absent_around(&self, run: Extent, reach: usize) -> Range<usize> {
        let Range { start, end } = self.touched_by(run);
        let is_absent = |&page: &usize| self.extents.get(page).is_none_or(Option::is_none);
        let below = (0..start).rev().take(reach).take_while(is_absent).count();
        let above = (end..).take(reach).take_while(is_absent).count();
        (start - below) * self.page_size..(end + above) * self.page_size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4096;

    fn extent(pages: Range<usize>) -> Extent {
        Extent { offset: pages.start * PAGE, size: pages.len() * PAGE }
    }

    /// The pages that `trim` offers to a system which takes them, or refuses.
    fn offered(pages: &mut Pages, taken: bool) -> Vec<usize> {
        let mut offered = Vec::new();
        pages.trim(0, |run| {
            offered.extend(run.range().step_by(PAGE).map(|offset| offset / PAGE));
            taken
        });
        offered
    }

    #[test]
    fn empty_pages_go_back_once_they_pass_both_the_floor_and_an_eighth() {
        let floor = KEPT_EMPTY_BYTES / PAGE;
        for (used, kept) in [(1, floor), (16 * floor, 2 * floor)] {
            let mut pages = Pages::new(PAGE);
            pages.occupy(extent(0..used + kept));
            pages.vacate(extent(used..used + kept));
            assert_eq!(offered(&mut pages, true), [0_usize; 0]);
            let one_more = extent(used + kept..used + kept + 1);
            pages.occupy(one_more);
            pages.vacate(one_more);
            for taken in [false, true] {
                assert_eq!(offered(&mut pages, taken), Vec::from_iter(used..=used + kept));
            }
            assert_eq!((pages.resident_bytes(), pages.empty), (used * PAGE, 0));
        }
    }

    #[test]
    fn page_that_any_extent_touches_never_goes_back() {
        let mut pages = Pages::new(PAGE);
        pages.occupy(extent(0..40));
        pages.occupy(Extent { offset: 5 * PAGE - 32, size: 64 });
        pages.vacate(extent(0..40));
        pages.occupy(extent(9..10));
        let empty = (0..40).filter(|page| ![4, 5, 9].contains(page));
        assert_eq!(offered(&mut pages, true), Vec::from_iter(empty));
        assert_eq!((pages.resident_bytes(), pages.empty), (3 * PAGE, 0));
        assert_eq!(pages.absent_around(extent(7..8), 8), extent(6..9).range());
        assert_eq!(pages.absent_around(extent(20..21), 8), extent(12..29).range());
    }
}
