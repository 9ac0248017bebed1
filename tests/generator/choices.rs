//! Bytes as decisions.

/// Once the bytes run out every choice is the first, which the generator makes the simplest. So a
/// shorter input is a smaller program.
pub(super) struct Choices<'a>(std::slice::Iter<'a, u8>);

impl<'a> Choices<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes.iter())
    }

    /// One of `0..count`, which may be at most 256.
    pub(super) fn below(&mut self, count: usize) -> usize {
        self.0.next().map_or(0, |&byte| usize::from(byte) % count)
    }

    pub(super) fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub(super) fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    /// Mostly values at which machine arithmetic, or the encoding of an immediate, changes.
    pub(super) fn integer(&mut self) -> i64 {
        match self.below(4) {
            0 => self.below(10) as i64,
            1 => self.pick(&[0, 1, -1, -2, 63, 64, 65, i64::MIN, i64::MIN + 1, i64::MAX]),
            2 => {
                let power = 1_i64 << self.below(64);
                power.wrapping_add(self.pick(&[0, -1, 1])).wrapping_mul(self.pick(&[1, -1]))
            }
            _ => i64::from_le_bytes([(); 8].map(|()| self.below(256) as u8)),
        }
    }
}
