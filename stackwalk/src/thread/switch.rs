//! Switches that are reported by two calls, with no frame that spans them (rule 17).
//!
//! Between the calls the carrier counts as mounting, so it reaches no safepoint and takes no interrupt.

use super::refuse;
use super::scope::Spilled;
use crate::arch;
use crate::registry::Registry;
use crate::registry::{Activity, current_record, set_current_record};
use crate::stack::Stack;
use crate::sync::IS_MODEL;
use std::ptr;

/// Why a call was refused, having changed nothing.
pub type Misuse = &'static str;

pub(super) const MOUNTED: Misuse = "the stack is mounted already";
const PARKED_UNSEEN: Misuse =
    "a fiber has parked outside `suspending`, so nobody knows where its frames end";

/// What becomes of the stack that a switch leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outgoing {
    /// It will be switched to again. The carrier's own stack always does this.
    Parks,
    /// Its last frame has gone. Its handle can serve a new coroutine.
    Ends,
}

impl Registry {
    /// Says that this thread is about to leave the stack that it is on. [`after_switch`](Self::after_switch)
    /// then says where it has arrived. It is a safepoint.
    ///
    /// The pair suits a switch straight from one fiber to another, and a scheduler that offers only hooks.
    /// A registered stack comes off the carrier's chain here, and once the switch is over any carrier may
    /// go on with it. The thread is inside [`attach`](Self::attach), or [idle](Self::attach_thread).
    ///
    /// A scheduler whose hooks both run on its own stack makes both calls in each hook. A fiber that parks
    /// must then switch inside [`Carrier::suspending`](crate::Carrier::suspending).
    ///
    /// # Safety
    /// - Until `after_switch` and the switch are both over, the thread runs no JIT code and pushes or pops
    ///   no anchor.
    /// - The frames that return between this call and the switch, such as a hook's, take at most 1 KiB.
    /// - A stack that was left so is not [relocated](Stack::relocate).
    ///
    /// # Panics
    /// If the thread is not attached, is inside [`blocking`](crate::blocking), or is in a switch already; if the carrier's own stack is
    /// said to end; or if a fiber has left without saying where its frames end.
    #[inline(always)]
    pub unsafe fn before_switch(&self, outgoing: Outgoing) {
        // SAFETY: the contracts are the same.
        arch::with_registers_on_stack(|sp| unsafe {
            try_before_switch(self, Spilled(sp), outgoing)
        })
        .unwrap_or_else(refuse);
    }

    /// Ends the switch that [`before_switch`](Self::before_switch) began. The thread has arrived on `incoming`,
    /// or is about to. With `None` it is back on the older stack: its own, unless that has
    /// [mounted](crate::Carrier::mount) another. It is a safepoint. On `incoming` even a thread that was
    /// idle is a running carrier, and walks wait for it.
    ///
    /// # Safety
    /// That is where the thread goes. `incoming` is not used again until a switch has left it.
    ///
    /// # Panics
    /// If no switch has begun on this thread, or `incoming` is of another registry.
    #[inline]
    pub unsafe fn after_switch(&self, incoming: Option<&mut Stack>) {
        // SAFETY: the contracts are the same.
        unsafe { try_after_switch(self, incoming.as_deref()) }.unwrap_or_else(refuse);
    }
}

/// [`Registry::before_switch`], with an error in place of the panic.
///
/// # Safety
/// As for that.
#[inline(never)]
pub unsafe fn try_before_switch(
    registry: &Registry,
    Spilled(sp): Spilled,
    outgoing: Outgoing,
) -> Result<(), Misuse> {
    let record = registry.record_of_thread().ok_or("`before_switch` needs an attached thread")?;
    if current_record().is_none() && record.is_idle() {
        set_current_record(record);
        record.wake(Activity::Mounting);
        return Ok(());
    } else if !record.is_current() || record.activity() != Activity::Running {
        return Err(
            "`before_switch` was called twice, or while blocked or attached to another registry",
        );
    }
    let (top, is_here) = (record.top(), record.is_running_at(sp));
    if record.is_on_floor() && !(is_here && outgoing == Outgoing::Parks) {
        return Err(
            "the stack that `attach` was called on cannot end, and must be left from on top of it",
        );
    } else if !is_here && outgoing == Outgoing::Parks && !top.take_suspension() {
        return Err(PARKED_UNSEEN);
    }
    record.set_activity(Activity::Unmounting);
    if is_here && outgoing == Outgoing::Parks {
        // SAFETY: the top of the chain is this thread's, and `sp` is that of our caller.
        unsafe { top.suspend_from_hook(sp) };
    }
    if !record.is_on_floor() {
        record.release_top(outgoing);
    }
    record.set_activity(Activity::Mounting);
    Ok(())
}

/// [`Registry::after_switch`], with an error in place of the panic.
///
/// # Safety
/// As for that. No other thread is mounting `incoming`.
#[inline(never)]
pub unsafe fn try_after_switch(
    registry: &Registry,
    incoming: Option<&Stack>,
) -> Result<(), Misuse> {
    let record = current_record()
        .filter(|record| record.registry == *registry && record.activity() == Activity::Mounting)
        .ok_or("`after_switch` must follow `before_switch`, on the same thread")?;
    if let Some(stack) = incoming {
        if !record.is_of(&stack.table) {
            return Err("the stack is of another registry");
        } else if !IS_MODEL && stack.is_mounted() {
            return Err(MOUNTED);
        }
        record.take_on(record.top(), stack.slot());
        stack.slot().take_suspension();
    } else if record.is_idle() {
        record.block();
        set_current_record(ptr::null());
        return Ok(());
    }
    record.set_activity(Activity::Running);
    Ok(())
}
