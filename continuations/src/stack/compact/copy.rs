//! Where the live bytes of a compact stack wait while another task has its home.

use std::alloc::{self, Layout};
use std::io::ErrorKind;
use std::ptr::NonNull;

use crate::error::{Error, Result};
use crate::stack::slab::{Magazine, Slab};

/// Cell sizes rise in fine steps up to here, which covers a task parked a few calls deep.
const FINE_LIMIT: usize = 1024;
const FINE_STEP: usize = ALIGNMENT;
const COARSE_STEP: usize = 128;
/// Longer copies come from the global allocator, as do all of a model's.
const SLAB_LIMIT: usize = if crate::sys::IS_MODEL { 0 } else { 4096 };
/// Nothing runs on a copy, and a walker reads it a word at a time.
const ALIGNMENT: usize = size_of::<usize>();

/// One carrier's supply of buffers.
pub(super) struct Buffers<'a> {
    slab: &'a Slab,
    by_size: Vec<Magazine>,
}

impl<'a> Buffers<'a> {
    pub(super) fn new(slab: &'a Slab) -> Self {
        let fine = (FINE_STEP..=FINE_LIMIT).step_by(FINE_STEP);
        let coarse = (FINE_LIMIT + COARSE_STEP..).step_by(COARSE_STEP);
        let sizes = fine.chain(coarse).take_while(|size| (..=SLAB_LIMIT).contains(size));
        Self { slab, by_size: sizes.map(Magazine::new).collect() }
    }

    #[inline]
    pub(super) fn allocate(&mut self, len: usize) -> Result<NonNull<u8>> {
        if let Some(magazine) = self.by_size.get_mut(size_class(len)) {
            return magazine.take(self.slab);
        }
        self.slab.budget().spend(len)?;
        // SAFETY: a suspended stack is never empty.
        let Some(start) = NonNull::new(unsafe { alloc::alloc(layout(len)) }) else {
            self.slab.budget().refund(len);
            return Err(Error::OutOfMemory {
                call: "malloc",
                cause: ErrorKind::OutOfMemory.into(),
                limits: crate::sys::name_mapping_limits(),
            });
        };
        Ok(start)
    }

    /// # Safety
    /// The buffer was allocated with this slab and `len`, and no walker can still read it.
    #[inline]
    pub(super) unsafe fn free(&mut self, start: NonNull<u8>, len: usize) {
        if let Some(magazine) = self.by_size.get_mut(size_class(len)) {
            // SAFETY: the same length chose a magazine of the same size in `allocate`.
            unsafe { magazine.give(self.slab, start) };
        } else {
            // SAFETY: the same length chose the global allocator in `allocate`.
            unsafe { alloc::dealloc(start.as_ptr(), layout(len)) };
            self.slab.budget().refund(len);
        }
    }

    pub(super) fn flush(&mut self) {
        self.by_size.iter_mut().for_each(|magazine| magazine.flush(self.slab));
    }
}

/// The index of the magazine for copies of `len` bytes, if it is in range.
#[inline]
fn size_class(len: usize) -> usize {
    match len.checked_sub(FINE_LIMIT + 1) {
        None => (len - 1) / FINE_STEP,
        Some(beyond) => FINE_LIMIT / FINE_STEP + beyond / COARSE_STEP,
    }
}

fn layout(len: usize) -> Layout {
    Layout::from_size_align(len, ALIGNMENT).expect("a copy is no larger than its stack")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stack::slab::Budget;

    #[test]
    fn neighbouring_buffers_of_every_length_are_disjoint_and_aligned() {
        let slab = Slab::new(Budget::new(usize::MAX));
        let mut buffers = Buffers::new(&slab);
        for len in (8..SLAB_LIMIT + 256).step_by(8) {
            let pair = [(); 2].map(|()| buffers.allocate(len).unwrap());
            let [first, second] = pair.map(|buffer| buffer.addr().get());
            assert!(first.abs_diff(second) >= len, "buffers of {len} bytes overlap");
            assert!(first.is_multiple_of(ALIGNMENT));
            for buffer in pair {
                // SAFETY: just allocated, and never shown to a walker.
                unsafe { buffers.free(buffer, len) };
            }
        }
    }

    #[test]
    fn copy_takes_the_smallest_cell_that_it_fits() {
        let coarse = (FINE_LIMIT + COARSE_STEP..=SLAB_LIMIT).step_by(COARSE_STEP);
        let sizes = Vec::from_iter((FINE_STEP..=FINE_LIMIT).step_by(FINE_STEP).chain(coarse));
        for len in 1..=SLAB_LIMIT {
            assert_eq!(size_class(len), sizes.partition_point(|&size| size < len), "{len}");
        }
    }

    #[test]
    fn flushing_gives_every_spare_cell_back() {
        let slab = Slab::new(Budget::new(usize::MAX));
        let mut buffers = Buffers::new(&slab);
        let _in_use = buffers.allocate(64).unwrap();
        buffers.flush();
        assert_eq!(slab.cells_lent(), 1);
    }
}
