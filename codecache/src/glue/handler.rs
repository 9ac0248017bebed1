//! The landing that the library supplies: it saves every register, calls the runtime's handler, and puts back the
//! registers that the body's prologue had saved.

use super::anchored::anchored;
use super::arch::{self, Registers};
use super::exit::FrameRecord;
use super::landing::{Landed, find_landed};
use crate::store::Store;
use stackwalk::{Anchor, CodeAddr, ReturnAddr, StackAddr};
use std::ptr;

/// A machine register, by the number with which instructions encode it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Register {
    /// On x86-64, `rax`, `rcx`, `rdx`, `rbx`, `rsp`, `rbp`, `rsi` and `rdi` are 0 to 7. On aarch64, 31 is `sp`.
    Integer(u8),
    /// `xmm0` or `v0` is 0. Only the low 128 bits are kept.
    Vector(u8),
}

/// A frame that has reached the handler of a [`Landing::calling`](crate::Landing::calling).
#[derive(Debug)]
#[non_exhaustive]
pub struct LandedFrame<'a> {
    /// The body and the call that it was in.
    pub landed: Landed,
    /// Its frame pointer. The frame is intact until the handler returns.
    pub frame_pointer: StackAddr,
    /// Each [`Register::Integer`] as the callee left it. The frame's caller gets these, so put the result here.
    pub integers: &'a mut [u64],
    /// The same for each [`Register::Vector`].
    pub vectors: &'a mut [u128],
}

pub(super) type Handler = Box<dyn Fn(&mut LandedFrame<'_>) + Send + Sync>;

/// Who finishes a frame.
pub(super) enum Finisher {
    Handler(Handler),
    /// The runtime's own machine code.
    Code(CodeAddr),
}

/// What the library's landing does with each frame of one body.
pub(super) struct Plan {
    pub(super) finisher: Finisher,
    /// Each register that the prologue saves, and how far from the frame pointer.
    pub(super) saved: Vec<(Register, i32)>,
    pub(super) replaces_frame: bool,
}

impl Plan {
    pub(super) fn check(&self) -> Result<(), &'static str> {
        self.saved.iter().try_for_each(|&(register, offset)| match register {
            Register::Integer(it) | Register::Vector(it) if usize::from(it) >= arch::REGISTERS => {
                Err("this machine has no such register")
            }
            Register::Integer(it) if arch::FRAME_REGISTERS.contains(&it.into()) => {
                Err("the frame record and the stack pointer are always restored")
            }
            _ if offset >= 0 => Err("a register is saved at a lower address than the frame record"),
            _ => Ok(()),
        })
    }
}

/// Gives the address at which the landing goes on, once it has loaded `registers` again.
///
/// # Safety
/// A pad of `store` has just called the landing, which will return to `pad` and has saved `registers`.
pub(super) unsafe extern "C-unwind" fn land(
    registers: &mut Registers,
    store: *const (),
    pad: ReturnAddr,
) -> CodeAddr {
    // SAFETY: the cache outlives its code. The frame keeps its pads, by an anchor at any safepoint.
    let found = unsafe { find_landed(&*store.cast::<Store>(), pad) };
    let (landed, sites) = found.expect("only a pad calls the landing");
    let plan = sites.plan.as_ref().and_then(|it| it.downcast_ref::<Plan>());
    let plan = plan.expect("only a body with a plan lands here");
    let fp = StackAddr(registers.integers[arch::FRAME_REGISTERS[0]] as usize);
    let record = ptr::with_exposed_provenance::<FrameRecord>(fp.0);

    let next = match &plan.finisher {
        &Finisher::Code(address) => address,
        Finisher::Handler(handler) => {
            let Registers { integers, vectors } = registers;
            let finish =
                || handler(&mut LandedFrame { landed, frame_pointer: fp, integers, vectors });
            // SAFETY: the frame stays until the landing leaves it. Either anchor keeps the pads, and with them the plan
            // and the rules by which a panic passes the frame.
            unsafe {
                if plan.replaces_frame {
                    let with_pads = || anchored(Anchor::holder(pad.call_site()), finish);
                    anchored(FrameRecord::anchor_of_caller(record), with_pads);
                } else {
                    anchored(Anchor::exit(fp, pad), finish);
                }
            }
            CodeAddr(arch::leave_frame as *const () as usize)
        }
    };
    for &(register, offset) in &plan.saved {
        let place = record.wrapping_byte_offset(offset as isize);
        // SAFETY: publishing promised that the frame has it there.
        unsafe {
            match register {
                Register::Integer(it) => {
                    registers.integers[usize::from(it)] = place.cast::<u64>().read_unaligned();
                }
                Register::Vector(it) => {
                    registers.vectors[usize::from(it)] = place.cast::<u128>().read_unaligned();
                }
            }
        }
    }
    next
}
