//! A table that grows without moving, so that it can be read with no lock.

use std::sync::OnceLock;

const FIRST_LEN: usize = 64;

/// Each chunk is twice as long as the one before.
#[derive(Default)]
pub(super) struct Growing<T>([OnceLock<Box<[T]>>; 27]);

/// The chunk of `index`, and its place there.
fn split(index: usize) -> (usize, usize) {
    let chunk = (index / FIRST_LEN + 1).ilog2();
    (chunk as usize, index + FIRST_LEN - (FIRST_LEN << chunk))
}

impl<T: Default> Growing<T> {
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        let (chunk, place) = split(index);
        Some(&self.0.get(chunk)?.get()?[place])
    }

    /// The caller holds a lock that forks take, so none finds this half done.
    pub(super) fn get_or_make(&self, index: usize) -> &T {
        let (chunk, place) = split(index);
        &self.0[chunk].get_or_init(|| (0..FIRST_LEN << chunk).map(|_| T::default()).collect())
            [place]
    }
}
