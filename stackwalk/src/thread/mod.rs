//! What a thread does as a carrier: attaching, blocking and switching stacks.

mod attach;
mod blocking;
mod carrier;
mod foreign;
mod jump;
mod membership;
mod mount;
mod running;
mod scope;
mod switch;
mod this_thread;
mod traces;

pub use blocking::blocking;
pub(crate) use blocking::blocking_undisturbed;
pub(crate) use blocking::in_younger_frame;
pub use carrier::{Carrier, CarrierHandle, note_loaded};
pub use membership::try_detach_thread;
pub use mount::Mounted;
pub use running::Running;
pub use scope::{Scope, Spilled};
pub use switch::{Misuse, Outgoing, try_after_switch, try_before_switch};
pub use this_thread::{ThisThread, ThreadLayout, call_table_number};
pub use traces::{Erasable, Traces};

#[cold]
fn refuse<T>(misuse: Misuse) -> T {
    panic!("{misuse}")
}
