//! The crossings between compiled code and the host, so that no runtime has to write them in assembly.
//!
//! An *exit* takes a call from compiled code to the host, and anchors it. A *landing* takes a frame whose body has been
//! invalidated to the host, which finishes its work.

mod anchored;
mod arch;
mod exit;
mod handler;
mod landing;

pub use anchored::with_roots;
#[cfg(feature = "cranelift")]
pub(crate) use arch::safepoint_exit;
pub use handler::{LandedFrame, Register};
pub use landing::{Landed, Landing};
