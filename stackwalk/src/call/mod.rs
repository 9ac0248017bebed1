//! Calls that ask nothing of their thread (rule 27).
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
//! A walk reports an open call with that one address, and with the first walk that found it open. It never reads the
//! call's frames, since nothing shows where they are. A thread whose youngest frames have been copied to the heap, as
//! greenlet does, can match bit for bit one that has returned from them.

mod own;
mod table;
mod watch;

pub use own::Call;
pub(crate) use table::CallTable;
pub(crate) use watch::{OpenCall, Watch};
