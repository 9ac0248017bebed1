//! What a thread does as a carrier: attaching, blocking and switching stacks.

mod attach;
mod blocking;
mod carrier;
mod foreign;
mod membership;
mod mount;
mod running;
mod scope;
mod switch;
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

use crate::addr::{CodeAddr, StackAddr};
use crate::call::Call;
use crate::error::Error;
use crate::registry::Registry;

/// Opens a call that asks nothing, of what `load` gives, on the stack that has `sp`.
#[inline(always)]
pub fn begin_call(
    registry: &Registry,
    sp: StackAddr,
    load: impl Fn() -> Option<CodeAddr>,
) -> Result<Option<(Call, CodeAddr)>, Error> {
    Call::begin(&registry.shared.calls, sp, load)
}

#[cold]
fn refuse<T>(misuse: Misuse) -> T {
    panic!("{misuse}")
}
pub use traces::{Erasable, Traces};
