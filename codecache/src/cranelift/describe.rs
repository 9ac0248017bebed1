//! Describing a frame at a call, and reading that description back from the compiled code.
//!
//! The description travels in the call's debug tags: [`MARK`], the site's number, and three tags for each of the call's
//! results and each recorded value.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    DebugTag, Function, Inst, InstBuilder, InstructionData, Opcode, StackSlot, UserStackMapEntry,
    Value, ValueDef,
};
use cranelift_codegen::{CompiledCode, MachDebugTagPos};
use cranelift_frontend::FunctionBuilder;
use cranelift_module::ModuleResult;

use super::slots::OwnSlot;
use super::{arch, convention, error};
use crate::glue::Register;

/// Tells our tags from a front end's own.
const MARK: u32 = u32::from_be_bytes(*b"exuv");

/// One word of a frame's [description](describe_frame).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recorded {
    /// An integer or a float of up to 64 bits. It costs a store before the call, unless it is an integer constant, a
    /// result of the call, or an argument of a `PreserveAll` call.
    Value(Value),
    /// A heap reference of 32 or 64 bits, which a collector will find and may change. If it comes from a variable that
    /// the code reads again after the call, also give that variable to `declare_var_needs_stack_map`.
    Reference(Value),
    /// The 64 bits that the code has itself stored at this offset in a stack slot. They cost nothing more.
    Stored(StackSlot, u32),
    /// The address of a stack slot, for an array that lives in the frame.
    Address(StackSlot),
    /// What `get_pinned_reg` would give after the call.
    PinnedRegister,
}

/// Where a word of a described frame is, once its call has returned.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Register(Register),
    /// In halves, the low one first, so that a word takes 16 bytes and not 24.
    Constant([u32; 2]),
    /// At this offset from the frame pointer.
    Frame(i32),
    /// The word is the frame pointer plus this.
    Address(i32),
}

#[derive(Clone, Copy)]
pub(super) struct Word {
    pub(super) place: Place,
    pub(super) bytes: u8,
}

/// What [`describe_frame`] said of one call.
pub(super) struct Description {
    /// As Cranelift reports it.
    pub(super) return_offset: usize,
    pub(super) site: u32,
    pub(super) results: Box<[Word]>,
    pub(super) values: Box<[Word]>,
}

/// The kinds of a word's three tags. The first also holds the word's width.
const INTEGER: u32 = 0;
const VECTOR: u32 = 1;
const CONSTANT: u32 = 2;
const STORED: u32 = 3;
const ADDRESS: u32 = 4;

type Tags = [DebugTag; 3];

fn tags(kind: u32, bytes: u32, first: DebugTag, second: u32) -> Tags {
    [DebugTag::User(kind << 8 | bytes), first, DebugTag::User(second)]
}

fn in_register(register: Register, bytes: u32) -> Tags {
    match register {
        Register::Integer(number) => tags(INTEGER, bytes, DebugTag::User(number.into()), 0),
        Register::Vector(number) => tags(VECTOR, bytes, DebugTag::User(number.into()), 0),
    }
}

/// Says that `values` describe the frame during `call`, so that it can be deoptimised there. If the body is invalidated
/// meanwhile, its [handler](super::Definition::on_deoptimisation) gets `site`, those values and the call's results. A
/// frame in a call that was not described goes on in the body.
///
/// It replaces the call's debug tags. Describe a call once, and do not then inline its function.
///
/// # Errors
///
/// If `call` is a tail call, has exception handlers or is no call; if its results do not all come back in registers; or
/// if one of them or of `values` is wider than 64 bits.
pub fn describe_frame(
    builder: &mut FunctionBuilder<'_>,
    call: Inst,
    site: u32,
    values: &[Recorded],
) -> ModuleResult<()> {
    let refuse = |reason: &str| error::backend(format!("cannot describe site {site}: {reason}"));
    let dfg = &builder.func.dfg;
    let is_plain_call = matches!(dfg.insts[call].opcode(), Opcode::Call | Opcode::CallIndirect);
    let signature = dfg.call_signature(call).filter(|_| is_plain_call);
    let signature = signature.ok_or_else(|| refuse("it is not a `call` or a `call_indirect`"))?;
    let registers = convention::result_registers(&dfg.signatures[signature]);
    let registers = registers.ok_or_else(|| refuse("a result may not fit in one register"))?;
    let results = Vec::from_iter(dfg.inst_results(call).iter().copied().zip(registers));

    let mut all = Vec::from([MARK, site, results.len() as u32].map(DebugTag::User));
    all.extend(results.iter().flat_map(|&(it, at)| in_register(at, dfg.value_type(it).bytes())));
    let mut recorder = Recorder { function: builder.func, call, results, used: 0 };
    for &value in values {
        all.extend(recorder.record(value).map_err(refuse)?);
    }
    builder.func.debug_tags.set(call, all);
    for value in values {
        if let &Recorded::Reference(value) = value {
            builder.declare_value_needs_stack_map(builder.func.dfg.resolve_aliases(value));
        }
    }
    Ok(())
}

struct Recorder<'a> {
    function: &'a mut Function,
    call: Inst,
    results: Vec<(Value, Register)>,
    /// The bytes of [`OwnSlot::Recorded`] that this call has taken.
    used: u32,
}

impl Recorder<'_> {
    fn record(&mut self, recorded: Recorded) -> Result<Tags, &'static str> {
        let (value, is_reference) = match recorded {
            Recorded::Value(value) => (value, false),
            Recorded::Reference(value) => (value, true),
            Recorded::Stored(slot, offset) => {
                let size = self.function.sized_stack_slots[slot].size;
                return (offset.checked_add(8).is_some_and(|end| end <= size))
                    .then(|| tags(STORED, 8, DebugTag::StackSlot(slot), offset))
                    .ok_or("a stored word ends past its stack slot");
            }
            Recorded::Address(slot) => return Ok(tags(ADDRESS, 8, DebugTag::StackSlot(slot), 0)),
            Recorded::PinnedRegister => return Ok(in_register(Register::Integer(arch::PINNED), 8)),
        };
        let value = self.function.dfg.resolve_aliases(value);
        let ty = self.function.dfg.value_type(value);
        match (ty.bytes(), is_reference) {
            (0 | 9.., _) => return Err("a value is wider than 64 bits"),
            (..4, true) => return Err("a reference is narrower than 32 bits"),
            (_, true) if self.results.iter().any(|it| it.0 == value) => {
                return Err("a result of the call cannot be a root during that call");
            }
            (bytes, false) if let Some(tags) = self.without_a_store(value, bytes) => {
                return Ok(tags);
            }
            _ => {}
        }

        let offset = self.used;
        self.used += 8;
        let slot = OwnSlot::Recorded.with_room(self.function, self.used);
        let mut cursor = FuncCursor::new(self.function).at_inst(self.call);
        cursor.use_srcloc(self.call);
        cursor.ins().stack_store(I64, value, slot, offset.cast_signed());
        if is_reference {
            let entry = UserStackMapEntry { ty, slot, offset };
            self.function.dfg.append_user_stack_map_entry(self.call, entry);
        }
        Ok(tags(STORED, ty.bytes(), DebugTag::StackSlot(slot), offset))
    }

    fn without_a_store(&self, value: Value, bytes: u32) -> Option<Tags> {
        let dfg = &self.function.dfg;
        if let ValueDef::Result(inst, _) = dfg.value_def(value)
            && let InstructionData::UnaryImm { imm, .. } = dfg.insts[inst]
        {
            let bits = imm.bits().cast_unsigned();
            return Some(tags(CONSTANT, bytes, DebugTag::User(bits as u32), (bits >> 32) as u32));
        }
        let result = self.results.iter().find(|it| it.0 == value).map(|it| it.1);
        let register = result.or_else(|| {
            let mut args = dfg.inst_variable_args(self.call).iter();
            let index = args.position(|&it| dfg.resolve_aliases(it) == value)?;
            convention::preserved_argument(&dfg.signatures[dfg.call_signature(self.call)?], index)
        });
        register.map(|register| in_register(register, bytes))
    }
}

/// Those of the calls that are left in `compiled`.
pub(super) fn descriptions(compiled: &CompiledCode) -> Box<[Description]> {
    let buffer = &compiled.buffer;
    let mut returns = buffer.call_sites().map(|call| call.ret_addr).peekable();
    let calls = buffer.debug_tags().filter(|list| list.pos == MachDebugTagPos::Post);
    let describe = |(offset, tags): (u32, &[DebugTag])| {
        let &[DebugTag::User(MARK), DebugTag::User(site), DebugTag::User(results), ref words @ ..] =
            tags
        else {
            return None;
        };
        // The tags may stand a little past the call, after an instruction that restores the stack pointer.
        let return_offset = std::iter::from_fn(|| returns.next_if(|&it| it <= offset)).last()?;
        let (results, values) = words.as_chunks().0.split_at_checked(results as usize)?;
        let decode =
            |words: &[Tags]| words.iter().map(|it| decode(compiled, it)).collect::<Option<_>>();
        let (results, values) = (decode(results)?, decode(values)?);
        Some(Description { return_offset: return_offset as usize, site, results, values })
    };
    calls.map(|list| (list.offset, list.tags)).filter_map(describe).collect()
}

fn decode(compiled: &CompiledCode, tags: &Tags) -> Option<Word> {
    let &[DebugTag::User(header), ref first, DebugTag::User(second)] = tags else { return None };
    let in_frame = |slot: StackSlot| {
        let layout = compiled.buffer.frame_layout()?;
        let from_sp = layout.stackslots[slot].offset + second;
        Some(from_sp.wrapping_sub(layout.frame_to_fp_offset).cast_signed())
    };
    let place = match (header >> 8, first) {
        (INTEGER, &DebugTag::User(number)) => Place::Register(Register::Integer(number as u8)),
        (VECTOR, &DebugTag::User(number)) => Place::Register(Register::Vector(number as u8)),
        (CONSTANT, &DebugTag::User(low)) => Place::Constant([low, second]),
        (STORED, &DebugTag::StackSlot(slot)) => Place::Frame(in_frame(slot)?),
        (ADDRESS, &DebugTag::StackSlot(slot)) => Place::Address(in_frame(slot)?),
        _ => return None,
    };
    Some(Word { place, bytes: header as u8 })
}
