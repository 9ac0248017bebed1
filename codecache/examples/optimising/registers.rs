//! The example's check on the library, which a runtime would not need: that a caller finds every callee-saved register
//! as it left it, although its callee has overwritten them all and then been deoptimised.

use cranelift_codegen::Context;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F64, I64};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Value};
use cranelift_codegen::isa::unwind::UnwindInst;
use cranelift_frontend::FunctionBuilder;

/// More than any machine has registers.
const WORDS: usize = 64;

/// What a function gives in place of its result if its ballast has changed.
const CORRUPTED: i64 = -1;

/// Where the ballast of each function begins in [`MARKS`].
pub(crate) const OF_CALLER: usize = 0;
pub(crate) const OF_CALLEE: usize = WORDS;

static MARKS: [u64; 2 * WORDS] = {
    let (mut marks, mut index) = ([0; _], 0);
    while index < marks.len() {
        marks[index] = index as u64 + 1;
        index += 1;
    }
    marks
};

/// Integers and floats that stay live across a function's calls, and so fill its callee-saved registers.
pub(crate) struct Ballast(Vec<(Value, u64)>);

impl Ballast {
    pub(crate) fn load(builder: &mut FunctionBuilder<'_>, first: usize) -> Self {
        let load = |(mark, ty): (&'static u64, _)| {
            let address = builder.ins().iconst(I64, std::ptr::from_ref(mark) as i64);
            (builder.ins().load(ty, MemFlagsData::trusted(), address, 0), *mark)
        };
        Self(MARKS[first..][..WORDS].iter().zip([I64, F64].into_iter().cycle()).map(load).collect())
    }

    /// Gives `result`, unless a value has changed.
    pub(crate) fn check(self, builder: &mut FunctionBuilder<'_>, result: Value) -> Value {
        let corrupted = builder.ins().iconst(I64, CORRUPTED);
        self.0.into_iter().fold(result, |result, (value, mark)| {
            let bits = builder.ins().bitcast(I64, MemFlagsData::new(), value);
            let is_intact = builder.ins().icmp_imm_u(IntCC::Equal, bits, mark.cast_signed());
            builder.ins().select(is_intact, result, corrupted)
        })
    }
}

/// The check covers them all only if the compiled function uses them all.
pub(crate) fn assert_all_are_saved(context: &Context) {
    let callee_saved = match (cfg!(target_arch = "aarch64"), cfg!(windows)) {
        // Cranelift keeps no float in a register across a call there.
        (true, _) => 10,
        (false, true) => 7 + 10,
        (false, false) => 5,
    };
    let steps = &context.compiled_code().expect("it has been compiled").buffer.unwind_info;
    let saved = steps.iter().filter(|(_, step)| matches!(step, UnwindInst::SaveReg { .. }));
    assert_eq!(saved.count(), callee_saved);
}
