//! How a frame of an invalidated body goes on in the interpreter.
//!
//! The compiled frame stays where it is, and the interpreted one runs above it. Walkers see only the second.

use std::sync::Arc;

use stackwalk::{Anchor, ReturnAddr, StackAddr};

use super::arch::ARGUMENT_REGISTERS;
use super::{Guest, interpreter};
use crate::program::{DefinitionId, FunctionId, Slot};

/// What all the frames of one body have in common. Offsets are from the frame pointer.
pub(crate) struct FrameShape {
    pub(crate) function: FunctionId,
    pub(crate) source: DefinitionId,
    /// Where variables are put for the length of a call.
    pub(crate) spills: isize,
    /// How many slots are variables, and where the others always are.
    pub(crate) variables: usize,
    pub(crate) other_slots: isize,
    /// Each register that the prologue saves: which of the landing's it is, and where.
    pub(crate) saved_registers: Box<[(usize, isize)]>,
}

/// Where the value of a variable is during a call.
#[derive(Clone, Copy)]
pub(crate) enum Whereabouts {
    Spill(u8),
    /// Which of the argument registers it comes back in.
    Register(u8),
    Constant(i64),
}

/// What the interpreter does once a call has returned.
pub(crate) struct Point {
    /// The operation to go on with.
    pub(crate) next: usize,
    pub(crate) result: Option<Slot>,
    /// Those that may yet be read.
    pub(crate) variables: Box<[(Slot, Whereabouts)]>,
}

/// What the word of a site points at.
pub(crate) struct Resumption {
    pub(crate) shape: Arc<FrameShape>,
    pub(crate) point: Point,
}

/// Where the landing leads. Gives the value of the whole call.
///
/// # Safety
///
/// The landing has just been called from `pad`, in the frame at `fp`, with `result` from its callee. `registers`
/// has room for those that the frame saves, and `arguments` is what the argument registers held.
pub(super) unsafe extern "C" fn resume(
    result: i64,
    guest: &Guest,
    fp: StackAddr,
    pad: ReturnAddr,
    registers: *mut i64,
    arguments: &[i64; ARGUMENT_REGISTERS],
) -> i64 {
    // SAFETY: no safepoint comes before the last use of either, and the landing has `pad` on the stack.
    let Resumption { shape, point } = unsafe {
        let landed = guest.machine().code.cache.landed(pad).expect("only a pad calls the landing");
        &*(landed.data as *const Resumption)
    };
    // SAFETY: the frame is intact, and each use is of words that its shape or its record has.
    let word = |offset, index| unsafe {
        (fp.0.wrapping_add_signed(offset) as *const i64).add(index).read_volatile()
    };
    for &(register, offset) in &shape.saved_registers {
        // SAFETY: the landing has room for it.
        unsafe { registers.add(register).write(word(offset, 0)) };
    }
    // SAFETY: the pads show its revision until the interpreted frame does.
    let definition = unsafe { shape.source.get() };
    let fill = |slots: &mut [i64]| {
        for (index, slot) in slots[shape.variables..definition.slots].iter_mut().enumerate() {
            *slot = word(shape.other_slots, index);
        }
        for &(slot, whereabouts) in &point.variables {
            slots[slot.index()] = match whereabouts {
                Whereabouts::Spill(index) => word(shape.spills, index.into()),
                Whereabouts::Register(index) => arguments[usize::from(index)],
                Whereabouts::Constant(value) => value,
            };
        }
        point.result.inspect(|slot| slots[slot.index()] = result);
        point.next
    };
    let caller =
        Anchor::exit_through(StackAddr(word(0, 0) as usize), StackAddr(fp.0 + size_of::<usize>()));
    // SAFETY: the landing returns through that frame record.
    unsafe {
        guest.anchored(&caller, || interpreter::run_from(guest, shape.function, definition, fill))
    }
}
