//! The landing of a compiled function: what its handler sees of a frame, and how its results reach the caller.

use std::{fmt, ptr};

use cranelift_codegen::ir::{AbiParam, ArgumentExtension, Function, Signature};
use cranelift_codegen::isa::CallConv;
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_codegen::{CompiledCode, RegClass};

use super::convention::{result_registers, stack_argument_bytes};
use super::describe::{self, Description, Place, Word};
use crate::body::BodyId;
use crate::glue::{LandedFrame, Landing, Register};

/// A frame of an invalidated body, as its [handler](super::Definition::on_deoptimisation) sees it.
///
/// Each word is given as its bits, extended with zeros.
pub struct Deoptimised<'a> {
    frame: &'a LandedFrame<'a>,
    description: &'a Description,
}

impl Deoptimised<'_> {
    /// The number that [`describe_frame`](super::describe_frame) gave the call.
    pub fn site(&self) -> u32 {
        self.description.site
    }

    /// The invalidated body. It may have been freed.
    pub fn body(&self) -> BodyId {
        self.frame.landed.body
    }

    /// One of the values that were recorded there. A reference is read from the frame, where a collector keeps it current.
    ///
    /// # Panics
    ///
    /// If the site has no such value.
    #[inline]
    pub fn value(&self, index: usize) -> u64 {
        self.read(self.description.values[index])
    }

    /// All those values, in order.
    #[inline]
    pub fn values(&self) -> impl ExactSizeIterator<Item = u64> {
        self.description.values.iter().map(|&word| self.read(word))
    }

    /// One of the call's results. No collector knows of it, so make a reference a [root](crate::with_roots) before the
    /// next safepoint.
    ///
    /// # Panics
    ///
    /// If the call has no such result.
    #[inline]
    pub fn result(&self, index: usize) -> u64 {
        self.read(self.description.results[index])
    }

    #[inline]
    fn read(&self, Word { place, bytes }: Word) -> u64 {
        let at = |offset: i32| self.frame.frame_pointer.0.wrapping_add_signed(offset as isize);
        let bits = match place {
            Place::Register(Register::Integer(it)) => self.frame.integers[usize::from(it)],
            Place::Register(Register::Vector(it)) => self.frame.vectors[usize::from(it)] as u64,
            Place::Constant([low, high]) => u64::from(high) << 32 | u64::from(low),
            Place::Address(offset) => at(offset) as u64,
            // SAFETY: the frame is intact, and has a whole word there. It is read afresh, since a collector may
            // have changed it at any safepoint.
            Place::Frame(offset) => u64::from_ne_bytes(unsafe {
                ptr::with_exposed_provenance::<[u8; 8]>(at(offset)).read_volatile()
            }),
        };
        bits & u64::MAX >> (64 - 8 * bytes)
    }
}

impl fmt::Debug for Deoptimised<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Deoptimised").field("body", &self.body()).field("site", &self.site()))
            .field("values", &Vec::from_iter(self.values()))
            .finish()
    }
}

/// What a landing must know of a compiled function's frames.
#[derive(Default)]
pub(super) struct FrameLayout {
    /// As for [`Landing::saves`].
    pub(super) saved: Vec<(Register, i32)>,
    descriptions: Box<[Description]>,
    /// As it returns.
    pops_arguments: bool,
}

impl FrameLayout {
    pub(super) fn of(function: &Function, compiled: &CompiledCode) -> Self {
        let (mut saved, mut area) = (Vec::new(), 0);
        for (_, step) in &compiled.buffer.unwind_info {
            match *step {
                UnwindInst::DefineNewFrame { offset_downward_to_clobbers, .. } => {
                    area = offset_downward_to_clobbers;
                }
                UnwindInst::SaveReg { clobber_offset, reg } => {
                    let register = match reg.class() {
                        RegClass::Int => Register::Integer(reg.hw_enc()),
                        RegClass::Float | RegClass::Vector => Register::Vector(reg.hw_enc()),
                    };
                    saved.push((register, clobber_offset.wrapping_sub(area).cast_signed()));
                }
                _ => {}
            }
        }
        // It also pops the room that it has made for the arguments of its own tail calls.
        let is_popped =
            |it: &Signature| it.call_conv == CallConv::Tail && stack_argument_bytes(it) > 0;
        let pops_arguments = function.signature.call_conv == CallConv::Tail
            && function.dfg.signatures.values().chain([&function.signature]).any(is_popped);
        Self { saved, descriptions: describe::descriptions(compiled), pops_arguments }
    }

    /// The landing that calls `handler` for a function with this `signature`, with its sites as Cranelift reports them.
    pub(super) fn landing<const N: usize>(
        &mut self,
        signature: &Signature,
        handler: impl Fn(&Deoptimised<'_>) -> [u64; N] + Send + Sync + 'static,
    ) -> Result<Landing, String> {
        let registers =
            result_registers(signature).ok_or("a result may not fit in one register")?;
        let results = Vec::from_iter(signature.returns.iter().copied().zip(registers));
        let results = <[_; N]>::try_from(results)
            .map_err(|it| format!("it has {} results, and its handler gives {N}", it.len()))?;
        if self.pops_arguments {
            return Err("it has the `Tail` convention, and arguments may lie on the stack".into());
        }

        let descriptions = std::mem::take(&mut self.descriptions);
        let offsets = Vec::from_iter(descriptions.iter().map(|it| it.return_offset));
        let mut landing = Landing::calling(move |frame| {
            let description = &descriptions[frame.landed.data as usize];
            let words = handler(&Deoptimised { frame, description });
            for (&(result, register), word) in results.iter().zip(words) {
                match register {
                    Register::Integer(it) => frame.integers[usize::from(it)] = extend(result, word),
                    Register::Vector(it) => frame.vectors[usize::from(it)] = word.into(),
                }
            }
        });
        for (offset, index) in offsets.into_iter().zip(0..) {
            landing.site(offset, index);
        }
        Ok(landing)
    }
}

fn extend(result: AbiParam, word: u64) -> u64 {
    let unused = 64 - result.value_type.bits();
    match result.extension {
        ArgumentExtension::Sext => ((word << unused).cast_signed() >> unused).cast_unsigned(),
        ArgumentExtension::Uext | ArgumentExtension::None => word << unused >> unused,
    }
}
