//! Steps that refuse a wrong state, where the public ones panic or rely on ownership.

use super::Spilled;
use crate::addr::StackAddr;
use crate::arch;
use crate::error::corrupt;
use crate::registry::Registry;
use crate::registry::{Activity, CarrierRecord, current_record};
use crate::stack::{Anchor, Anchors, Stack};
use crate::thread::mount::{FLOOR_CANNOT_SUSPEND, Mounted};
use crate::thread::switch::{Misuse, Outgoing};

const MOUNTED: Misuse = "the stack is mounted already";
pub(super) const IN_USE: Misuse = "the scope or anchor is in use already";

/// How a mounted stack has come back.
#[derive(Clone, Copy, Debug)]
pub enum Back {
    /// Through [`suspending`].
    Suspended,
    /// As for [`Mounted::unmount_at`].
    SuspendedAt(StackAddr),
    /// Its last frame has gone.
    Ended,
}

#[inline(always)]
fn running<'a>() -> Result<&'a CarrierRecord, Misuse> {
    current_record().filter(|record| record.is_running_here()).ok_or_else(why_not_running)
}

#[cold]
fn why_not_running() -> Misuse {
    match current_record().map(CarrierRecord::activity) {
        None => "this thread is not attached",
        Some(Activity::Running) => "this thread is on a stack that has not been mounted",
        Some(Activity::Waiting) => "this thread is blocked",
        Some(Activity::Mounting | Activity::Unmounting) => {
            "this thread is in the middle of a switch"
        }
    }
}

/// As [`Carrier::is_running_in`](crate::Carrier::is_running_in).
#[inline(always)]
pub fn check_running_in(registry: &Registry) -> Result<(), Misuse> {
    let is_ours = running()?.registry == *registry;
    is_ours.then_some(()).ok_or("this thread is running in another cache")
}

/// It may have changed by the time that this returns, unless the caller has sole use of the handle.
#[inline]
pub fn is_mounted(stack: &Stack) -> bool {
    stack.slot().own_word().is_mounted()
}

/// Mounts `stack` for the length of `switch`.
///
/// # Safety
/// As for [`Carrier::mount`](crate::Carrier::mount). No other thread is mounting `stack`.
#[inline(always)]
pub unsafe fn mount(stack: &Stack, switch: impl FnOnce() -> Back) -> Result<(), Misuse> {
    let record = running()?;
    if !record.is_of(&stack.table) {
        return Err("the stack is of a cache that this thread is not running in");
    } else if is_mounted(stack) {
        return Err(MOUNTED);
    }
    // SAFETY: the caller keeps the contract, and the rest was just checked.
    let mounted = unsafe { Mounted::new(record, stack.slot()) };
    match switch() {
        Back::Suspended if record.top().take_suspension() => mounted.unmount(),
        Back::Suspended => corrupt(format_args!(
            "a fiber has parked outside `exuvia_suspend`, so nobody knows where its frames end"
        )),
        // SAFETY: the switch has said so.
        Back::SuspendedAt(sp) => unsafe { mounted.unmount_at(sp) },
        Back::Ended => mounted.finish(),
    }
    Ok(())
}

/// As [`Carrier::suspending`](crate::Carrier::suspending).
#[inline(always)]
pub fn suspending(switch: impl FnOnce()) -> Result<(), Misuse> {
    arch::with_registers_on_stack(|sp| {
        let record = running()?;
        if record.is_on_floor() {
            let is_own = record.top().parent().is_null();
            return Err(if is_own {
                "a thread's own stack cannot suspend"
            } else {
                FLOOR_CANNOT_SUSPEND
            });
        }
        record.top().suspend_at(sp);
        switch();
        Ok(())
    })
}

/// # Safety
/// As for [`Registry::before_switch`].
pub unsafe fn before_switch(
    registry: &Registry,
    Spilled(sp): Spilled,
    outgoing: Outgoing,
) -> Result<(), Misuse> {
    registry.leave_top(sp, outgoing)
}

/// # Safety
/// As for [`Registry::after_switch`]. No other thread is mounting `incoming`.
pub unsafe fn after_switch(registry: &Registry, incoming: Option<&Stack>) -> Result<(), Misuse> {
    if incoming.is_some_and(is_mounted) { Err(MOUNTED) } else { registry.arrive(incoming) }
}

/// As [`Registry::detach_thread`].
pub fn detach_thread(registry: &Registry) -> Result<(), Misuse> {
    let is_needed = |it: &CarrierRecord| it.memberships.get() == 1 && it.is_current();
    if registry.record_of_thread().is_some_and(is_needed) {
        return Err("this thread is running, on a fiber or in a switch");
    }
    registry.detach_thread().then_some(()).ok_or("this thread has not been attached to stay")
}

impl CarrierRecord {
    #[inline]
    fn check_local(&self, start: StackAddr, words: usize) -> Result<(), Misuse> {
        let is_local =
            start >= arch::stack_pointer() && self.top().bounds.get().holds(start, words);
        is_local.then_some(()).ok_or("a scope, an anchor and what that points at must each be a local variable of the stack that is running")
    }

    /// Whether a live frame of the caller's stack has `value`, and it is not the youngest anchor there.
    #[inline]
    pub(super) fn check_place<T>(&self, value: *const T) -> Result<(), Misuse> {
        self.check_local(StackAddr(value.addr()), size_of::<T>() / size_of::<usize>())?;
        if self.top().anchor().0 == value.addr() { Err(IN_USE) } else { Ok(()) }
    }
}

/// Whether a live frame of the caller's stack has so many words at `start`.
#[inline]
pub fn check_local(start: *const usize, words: usize) -> Result<(), Misuse> {
    running()?.check_local(StackAddr(start.addr()), words)
}

/// Stores `anchor` at `place`, and pushes it on the caller's stack.
///
/// # Safety
/// As for [`Anchors::push`]. `place` can be written.
#[inline]
pub unsafe fn push_anchor(place: *mut Anchor, anchor: Anchor) -> Result<Anchors, Misuse> {
    let record = running()?;
    record.check_place(place)?;
    let anchors = Anchors::of(record.top());
    // SAFETY: it lies on the stack that we run on, and the caller vouches for the rest.
    unsafe {
        place.write(anchor);
        anchors.push(&*place);
    }
    Ok(anchors)
}

/// # Safety
/// If `anchors` are those of the caller's stack, `anchor` has been pushed there.
#[inline]
pub unsafe fn pop_anchor(anchors: Anchors, anchor: &Anchor) -> Result<(), Misuse> {
    if !anchors.are_of(running()?.top()) {
        return Err("the anchor has not been pushed on this stack");
    }
    // SAFETY: we run on that stack, where the anchor before it lies too.
    unsafe {
        if anchor.follows_a_spent_one() {
            return Err("the anchor went with an older one that has been popped");
        }
        anchors.pop(anchor);
    }
    anchor.spend();
    Ok(())
}
