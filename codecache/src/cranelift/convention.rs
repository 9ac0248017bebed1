//! Where Cranelift's calling conventions put arguments and results.

use cranelift_codegen::ir::{AbiParam, ArgumentPurpose, Signature};
use cranelift_codegen::isa::CallConv;

use super::arch::{self, HOST_CONVENTION};
use crate::glue::Register;

/// Whether an exit can call a function of this convention.
pub(super) fn is_that_of_the_host(convention: CallConv) -> bool {
    convention == HOST_CONVENTION
        || (convention, HOST_CONVENTION) == (CallConv::Fast, CallConv::SystemV)
}

fn is_integer(param: &AbiParam) -> bool {
    param.value_type.is_int()
}

/// The register of each result, unless one is wider than a word or may lie in memory.
pub(super) fn result_registers(signature: &Signature) -> Option<Vec<Register>> {
    let has_only_one = matches!(signature.call_conv, CallConv::WindowsFastcall | CallConv::Winch);
    let (mut integers, mut vectors) =
        (arch::integer_results(signature.call_conv).iter(), 0..arch::VECTOR_RESULTS);
    let register = |result: &AbiParam| match result.value_type.bits() {
        ..=64 if is_integer(result) => integers.next().copied().map(Register::Integer),
        ..=64 => vectors.next().map(Register::Vector),
        _ => None,
    };
    let is_in_memory = signature.uses_special_param(ArgumentPurpose::StructReturn)
        || has_only_one && signature.returns.len() > 1;
    signature.returns.iter().map(register).collect::<Option<_>>().filter(|_| !is_in_memory)
}

/// The register that still holds an argument once the call has returned, if there is one.
pub(super) fn preserved_argument(signature: &Signature, index: usize) -> Option<Register> {
    let is_word = |param: &AbiParam| {
        is_integer(param)
            && param.value_type.bits() <= 64
            && param.purpose == ArgumentPurpose::Normal
    };
    let is_preserved =
        signature.call_conv == CallConv::PreserveAll && signature.params.iter().all(is_word);
    arch::INTEGER_ARGUMENTS.get(index).filter(|_| is_preserved).copied().map(Register::Integer)
}

/// No less than the bytes that the arguments take on the stack, and more only by what alignment or a pointer to the
/// results may need.
pub(super) fn stack_argument_bytes(signature: &Signature) -> usize {
    const WORD: usize = size_of::<usize>();
    const VECTOR_ARGUMENTS: usize = 8;
    let hidden =
        (signature.returns.len() > 1).then(|| AbiParam::new(cranelift_codegen::ir::types::I64));
    let params = hidden.iter().chain(&signature.params);
    let words = |param: &AbiParam| (param.value_type.bytes() as usize).div_ceil(WORD);
    if signature.call_conv == CallConv::WindowsFastcall {
        return params.map(words).sum::<usize>().saturating_sub(4) * WORD;
    }

    let (mut integers, mut vectors) =
        (arch::integer_arguments(signature.call_conv), VECTOR_ARGUMENTS);
    let on_stack = |param: &AbiParam| {
        // A pair of registers or of words may have to begin at an even one.
        let padded = 2 * words(param) - 1;
        let (left, needed) = match param.purpose {
            ArgumentPurpose::StructArgument(size) => return (size as usize).next_multiple_of(WORD),
            _ if is_integer(param) => (&mut integers, padded),
            _ => (&mut vectors, 1),
        };
        let fits = *left >= needed;
        *left = left.saturating_sub(needed);
        if fits { 0 } else { padded * WORD }
    };
    params.map(on_stack).sum()
}
