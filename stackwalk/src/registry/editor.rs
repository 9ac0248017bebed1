//! The hook by which return addresses are replaced before a stack is read or runs (rule 20).

use crate::stack::Slot;
use std::any::Any;

/// A registry has none until it needs one.
pub(crate) trait FrameEditor: Any + Send + Sync {
    /// Brings up to date a stack that is on a carrier.
    ///
    /// # Safety
    /// The caller owns `slot`, and no other thread is unwinding it.
    unsafe fn edit_mounted(&self, slot: &Slot);

    /// Brings up to date a parked stack, before it is made dirty and runs.
    ///
    /// # Safety
    /// The caller owns `slot`.
    unsafe fn edit_incoming(&self, slot: &Slot);

    /// The same, before a walk stamps it as seen. Says whether it has left the stack [to its thread](Self::defers).
    ///
    /// # Safety
    /// The caller owns `slot`.
    unsafe fn edit_parked(&self, slot: &Slot) -> bool;

    /// Whether only a blocked thread itself may edit its stacks, as it wakes. It may be taking a backtrace.
    fn defers(&self) -> bool;

    /// Whether a stack that is on a carrier may have signed return addresses, which cannot be replaced.
    fn is_signed(&self) -> bool;

    /// Changes whenever a blocked thread may come to owe an edit.
    fn version(&self) -> u64;

    /// Keeps other threads from editing, across a fork.
    fn freeze(&self) -> Box<dyn Frozen + '_>;
}

/// Guards, which are only kept and dropped.
pub(crate) trait Frozen {}
impl<T> Frozen for T {}
