//! Calls that ask nothing of their thread: an `attach` that is put off until a walk needs it (rule 27).
//!
//! A call only stores the address that it enters in a record, and clears that as it ends. The record belongs to the
//! call and not to the thread, so the call may wait, park its fiber or end on another thread.
//!
//! ```text
//!                  its thread                 a walk
//!   closed  ------------------------>  open  -------->  asked
//!           <------------------------        <--------
//!            any thread, as it ends
//! ```
//!
//! A walk deals with an open call as with a carrier. The call answers by ending, and if it is late its thread is
//! interrupted. But where a carrier that cannot be reached fails the walk, a call is reported with that one address,
//! and with the first walk that found it open.

mod own;
mod table;
mod watch;

pub use own::Call;
pub(crate) use table::CallTable;
pub(crate) use watch::{OpenCall, Watch};
