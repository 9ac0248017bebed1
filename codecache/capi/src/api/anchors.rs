//! Anchors: records on a stack that tell walkers what it holds. The thread is running in a cache.

use super::entries::exuvia_entry;
use super::prelude::*;
use super::regions::exuvia_region;
use crate::failure::open_guard;
use stackwalk::internal::Running;
use stackwalk::{Anchor, Anchors, ReturnAddr, StackAddr};
use std::cell::Cell;
use std::mem::MaybeUninit;

/// A local variable that needs no initialiser, and is not copied or moved. Pop it before its function returns.
#[repr(C)]
pub struct exuvia_anchor {
    pub opaque: [u64; 5],
}

#[repr(C)]
struct Pushed {
    anchor: Anchor,
    anchors: Anchors,
    /// While it is pushed, the complement of its address.
    seal: usize,
}

const _: () = assert!(size_of::<Pushed>() == size_of::<exuvia_anchor>());

/// # Safety
/// `place` is null or as the header says, and `anchor` describes the stack truly.
#[inline]
unsafe fn push(place: *mut exuvia_anchor, anchor: Anchor) -> Result {
    required(!place.is_null(), "the anchor")?;
    let pushed = place.cast::<Pushed>();
    // SAFETY: it has room for all three.
    unsafe {
        let anchors = Running::here()?.push(&raw mut (*pushed).anchor, anchor)?;
        (&raw mut (*pushed).anchors).write(anchors);
        (&raw mut (*pushed).seal).write(!pushed.addr());
    }
    Ok(())
}

/// As exuvia_entry_load, but until the anchor is popped the address may be kept anywhere, across safepoints, and called
/// on this stack. The anchor is pushed even if the address is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_hold(
    entry: Handle<exuvia_entry>,
    anchor: *mut exuvia_anchor,
    address: Out<usize>,
) -> exuvia_status {
    hot_guard(|| {
        let target = entry.get()?.entry.checked_target()?.1.unwrap_or(CodeAddr(0));
        // SAFETY: the header asks for such a place.
        unsafe { push(anchor, Anchor::holder(target)) }.map(|()| address.set(target.0))
    })
}

/// Work of yours, with the address that is held for it.
pub type exuvia_held_fn = Option<extern "C-unwind" fn(data: *mut c_void, address: usize)>;

/// Calls `work(data, address)` between exuvia_hold and exuvia_anchor_pop, for a language that cannot put an anchor on its
/// stack.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_holding(
    entry: Handle<exuvia_entry>,
    work: exuvia_held_fn,
    data: *mut c_void,
) -> exuvia_status {
    open_guard(|| {
        let (work, mut anchor) = (given(work, "the function")?, MaybeUninit::<Anchor>::uninit());
        let target = entry.get()?.entry.checked_target()?.1.unwrap_or(CodeAddr(0));
        // SAFETY: the anchor stays in this frame.
        let anchors =
            unsafe { Running::here()?.push(anchor.as_mut_ptr(), Anchor::holder(target)) }?;
        in_host(|| work(data, target.0));
        // SAFETY: it was pushed above.
        Ok(unsafe { Running::here()?.pop(anchors, anchor.assume_init_ref()) }?)
    })
}

/// Holds an address that is good now, such as one from a pin or from your heap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_anchor_hold(
    anchor: *mut exuvia_anchor,
    address: usize,
) -> exuvia_status {
    // SAFETY: the header asks for such a place.
    hot_guard(|| unsafe { push(anchor, Anchor::holder(CodeAddr(address))) })
}

/// How many bytes an exit takes.
pub const EXUVIA_EXIT_LENGTH: size_t = 32;

const _: () = assert!(codecache::Region::EXIT_LEN == EXUVIA_EXIT_LENGTH);

/// For the precise walker: writes an exit at `offset`, a multiple of 8. To call it is to call `host` with an anchor
/// pushed, which is popped as `host` returns or throws. `stack_arguments` is the bytes that the arguments take on the
/// stack, not counting the 32 that Windows always reserves. After a longjmp out of `host`, pop an older anchor.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_write_exit(
    region: Handle<exuvia_region>,
    offset: size_t,
    host: usize,
    stack_arguments: size_t,
) -> exuvia_status {
    guard(|| {
        required(host != 0, "the host's function")?;
        Ok(region.get_mut()?.region.write_exit(offset, CodeAddr(host), stack_arguments)?)
    })
}

/// For a shim of your own, in place of an exit: compiled code with this frame pointer has called out, and will return through the stack
/// word at `return_slot`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_anchor_exit_through(
    anchor: *mut exuvia_anchor,
    frame_pointer: usize,
    return_slot: *mut usize,
) -> exuvia_status {
    hot_guard(|| {
        required(!return_slot.is_null(), "the return slot")?;
        Running::here()?.check_local(return_slot, 1)?;
        let slot = StackAddr(return_slot.expose_provenance());
        // SAFETY: the header asks for such a place, and for the truth.
        unsafe { push(anchor, Anchor::exit_through(StackAddr(frame_pointer), slot)) }
    })
}

/// The same, with only a copy of the return address. Invalidation cannot reach such a frame.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_anchor_exit(
    anchor: *mut exuvia_anchor,
    frame_pointer: usize,
    return_address: usize,
) -> exuvia_status {
    // SAFETY: the header asks for such a place, and for the truth.
    hot_guard(|| unsafe {
        push(anchor, Anchor::exit(StackAddr(frame_pointer), ReturnAddr(return_address)))
    })
}

/// For a precise scan: `count` heap references that lie on this stack. A scan may change them at any safepoint, and
/// they are not touched while blocked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_anchor_roots(
    anchor: *mut exuvia_anchor,
    references: *mut usize,
    count: size_t,
) -> exuvia_status {
    // SAFETY: the header asks for such a place, and for that many references.
    hot_guard(|| unsafe {
        let references = list(references.cast::<Cell<usize>>(), count, "the list of references")?;
        if count > 0 {
            Running::here()?.check_local(references.as_ptr(), count)?;
        }
        push(anchor, Anchor::roots(references))
    })
}

/// Pops the anchor, with any younger ones that a longjmp or an exception has left behind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_anchor_pop(anchor: *mut exuvia_anchor) -> exuvia_status {
    hot_guard(|| {
        required(!anchor.is_null(), "the anchor")?;
        let pushed = anchor.cast::<Pushed>();
        // SAFETY: it has room for all three, and the seal shows that they have been written.
        unsafe {
            if (&raw const (*pushed).seal).read_volatile() != !pushed.addr() {
                return Err("the anchor is not pushed, or has been moved".into());
            }
            Running::here()?.pop((*pushed).anchors, &(*pushed).anchor)?;
            (*pushed).seal = 0;
        }
        Ok(())
    })
}
