//! Our errors, in the one type that `Module` allows.

use std::io;

use cranelift_module::ModuleError;

use crate::error::Error;

/// Whether `error` says that the cache had no room, even after reclaiming and evicting.
///
/// The module is then as it was before the failed definitions were made. Make them again once
/// something has been freed.
pub fn is_full(error: &ModuleError) -> bool {
    let ModuleError::Allocation { err } = error else { return false };
    matches!(
        err.get_ref().and_then(|cause| cause.downcast_ref()),
        Some(Error::Full { .. } | Error::NoRoomForPads(_))
    )
}

pub(super) fn from_cache(error: Error) -> ModuleError {
    ModuleError::Allocation { err: io::Error::other(error) }
}

pub(super) fn backend(message: impl Into<String>) -> ModuleError {
    ModuleError::Backend(anyhow::Error::msg(message.into()))
}

/// Why a relocation cannot be applied.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum BadRelocation {
    #[error("is of a kind that is not supported")]
    Unsupported,
    #[error("lies outside the definition")]
    OutOfBounds,
    #[error("cannot reach its target; use an absolute relocation")]
    OutOfRange,
}
