//! A table that grows without moving, so that it can be read with no lock, and that gives back the rows it has no use for.

use crate::sys::{self, Zeroed};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

const FIRST_LEN: usize = 64;
const CHUNKS: usize = 27;

/// Rows go back to the system in aligned groups of this many, but for the first group, which lies on the heap.
pub(crate) const GROUP: usize = 1024;

/// # Safety
/// All zeros is a value of this type.
pub(crate) unsafe trait Row {}

/// Its rows start as zeros, and it drops none of them. Each chunk is as long as all those before it.
pub(crate) struct Growing<T> {
    rows: [AtomicPtr<T>; CHUNKS],
    /// Each is set by the thread that has set its rows, so nobody waits for one, even in a forked child.
    memory: [OnceLock<Zeroed<T>>; CHUNKS],
}

impl<T> Default for Growing<T> {
    fn default() -> Self {
        Self { rows: [const { AtomicPtr::new(ptr::null_mut()) }; _], memory: Default::default() }
    }
}

/// The chunk of `index`, and its place there.
#[inline]
fn split(index: usize) -> (usize, usize) {
    let chunk = (usize::BITS - (index / FIRST_LEN).leading_zeros()) as usize;
    (chunk, index & (len_of(chunk) - 1))
}

#[inline]
fn len_of(chunk: usize) -> usize {
    FIRST_LEN << chunk.saturating_sub(1)
}

impl<T: Row> Growing<T> {
    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        let (chunk, place) = split(index);
        // Pairs with the AcqRel in `make`.
        let rows = NonNull::new(self.rows.get(chunk)?.load(Acquire))?;
        // SAFETY: the chunk has that many rows, and lives as long as the table.
        Some(unsafe { rows.add(place).as_ref() })
    }

    #[inline]
    pub(crate) fn get_or_make(&self, index: usize) -> &T {
        self.get(index).unwrap_or_else(|| self.make(index))
    }

    #[cold]
    fn make(&self, index: usize) -> &T {
        let (chunk, _) = split(index);
        let mut memory =
            if index < GROUP { Zeroed::on_the_heap } else { Zeroed::mapped }(len_of(chunk));
        // Pairs with the Acquire in `get`.
        let rows = memory.as_mut_ptr();
        if self.rows[chunk].compare_exchange(ptr::null_mut(), rows, AcqRel, Acquire).is_ok() {
            self.memory[chunk].get_or_init(|| memory);
        }
        self.get(index).expect("its chunk has been made")
    }

    /// Where the rows of a group lie, if they can go back to the system.
    pub(crate) fn pages_of(&self, group: usize) -> Option<Range<*const T>> {
        let (chunk, place) = split(group * GROUP);
        // Pairs with the AcqRel in `make`.
        let rows = self.rows[chunk].load(Acquire).cast_const();
        (group > 0 && !rows.is_null())
            .then(|| rows.wrapping_add(place)..rows.wrapping_add(place + GROUP))
    }

    /// Each row of the group then reads as it did, or as zeros.
    ///
    /// # Safety
    /// Nobody has a use for them.
    pub(crate) unsafe fn discard(&self, group: usize) {
        if let Some(rows) = self.pages_of(group) {
            // SAFETY: they are mapped, and the caller has given them up.
            unsafe { sys::discard(rows) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    // SAFETY: zero is a number.
    unsafe impl Row for AtomicUsize {}

    #[test]
    fn each_row_has_a_place_of_its_own_and_outlasts_the_groups_beside_it() {
        let (table, len) = (Growing::<AtomicUsize>::default(), 9 * GROUP);
        assert!(table.get(0).is_none() && table.get(u32::MAX as usize).is_none());
        (0..len).for_each(|index| assert_eq!(table.get_or_make(index).swap(index, Relaxed), 0));
        // SAFETY: nothing counts on those rows.
        [0, 1, 3, 6, 100].into_iter().for_each(|group| unsafe { table.discard(group) });
        for index in 0..len {
            let row = table.get(index).unwrap().load(Relaxed);
            assert!(row == index || row == 0 && [1, 3, 6].contains(&(index / GROUP)), "{index}");
        }
    }
}
