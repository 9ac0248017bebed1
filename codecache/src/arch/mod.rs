//! What differs between architectures.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod imp;

pub(crate) use imp::*;

/// The size of a [`veneer`]: a jump that reaches any address. Its second half is that address.
pub(crate) const VENEER_LEN: usize = 16;

/// The size of a [`pad`]. A diverted call returns to its [`PAD_ENTRY`], which is not its first byte.
pub(crate) const PAD_LEN: usize = 16;

/// The size of a [`jump_with`].
pub(crate) const JUMP_WITH_LEN: usize = 32;

/// Two words, in the order in which they lie.
fn halves(first: [u8; 8], second: [u8; 8]) -> [u8; 16] {
    std::array::from_fn(|at| if at < 8 { first[at] } else { second[at - 8] })
}
