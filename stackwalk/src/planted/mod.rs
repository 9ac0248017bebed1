//! Hooks for testing the tests: known bugs to plant, and the steps of a switch to halt at.
//!
//! Without the feature `planted-bugs` both macros expand to nothing. None of this is public API.

#[cfg(feature = "planted-bugs")]
mod bugs;
#[cfg(feature = "planted-bugs")]
mod steps;

#[cfg(feature = "planted-bugs")]
pub use {bugs::*, steps::*};

/// Makes `$mistake` if `$bug` is the one planted in this process.
#[cfg(feature = "planted-bugs")]
#[doc(hidden)]
#[macro_export]
macro_rules! plant {
    ($bug:ident => $mistake:expr) => {
        if $crate::planted::Bug::$bug.is_planted() {
            $mistake;
        }
    };
}

#[cfg(not(feature = "planted-bugs"))]
#[doc(hidden)]
#[macro_export]
macro_rules! plant {
    ($bug:ident => $mistake:expr) => {};
}

/// Tells a test that watches this thread how far a mount or an unmount has got.
macro_rules! step {
    ($step:ident) => {
        #[cfg(feature = "planted-bugs")]
        $crate::planted::Step::$step.reached();
    };
}

pub(crate) use step;
