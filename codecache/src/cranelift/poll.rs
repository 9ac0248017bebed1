//! Polls: the places where compiled code looks whether a walk is waiting for its carrier.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::entity::EntitySet;
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, Function, Inst, InstBuilder, InstructionData, MemFlagsData, Signature,
    StackSlot, Value,
};
use cranelift_frontend::FunctionBuilder;
use stackwalk::{Carrier, POLL_MASK};

use super::arch::HOST_CONVENTION;
use super::slots::OwnSlot;
use crate::glue::safepoint_exit;

/// Emits a safepoint: a test of one byte, and a cold call of [`Carrier::safepoint`]. Put one on each loop's back edge.
///
/// It gives that call. [Describe](super::describe_frame) it, and a frame can be deoptimised there.
pub fn poll(builder: &mut FunctionBuilder<'_>) -> Inst {
    let word = poll_word(builder);
    poll_with(builder, word, |builder| {
        let signature = builder.import_signature(Signature::new(HOST_CONVENTION));
        let safepoint = builder.ins().iconst(I64, safepoint_exit as *const () as i64);
        builder.ins().call_indirect(signature, safepoint, &[])
    })
}

/// As [`poll`], with a slow path of yours, such as a call that also yields to a scheduler. That must reach a safepoint.
///
/// `word` is the [`poll_word`], or what [`Carrier::poll_word`] gave if your runtime keeps that up to date itself.
pub fn poll_with<R>(
    builder: &mut FunctionBuilder<'_>,
    word: Value,
    slow_path: impl FnOnce(&mut FunctionBuilder<'_>) -> R,
) -> R {
    let bits = builder.ins().load(I8, MemFlagsData::trusted(), word, 0);
    let requests = builder.ins().band_imm_u(bits, i64::from(POLL_MASK));
    let (requested, next) = (builder.create_block(), builder.create_block());
    builder.set_cold_block(requested);
    builder.ins().brif(requests, requested, &[], next, &[]);

    builder.switch_to_block(requested);
    builder.seal_block(requested);
    let result = slow_path(builder);
    builder.ins().jump(next, &[]);

    builder.switch_to_block(next);
    builder.seal_block(next);
    result
}

/// Gives the address of the byte that a poll tests, which is good until the next call.
///
/// Any call may move the stack to another carrier. So the function fetches the address as it begins, and again after each
/// call that a poll follows, with a short call of its own.
pub fn poll_word(builder: &mut FunctionBuilder<'_>) -> Value {
    let slot = OwnSlot::PollWord.with_room(builder.func, size_of::<usize>() as u32);
    builder.ins().stack_load(I64, I64, slot, 0)
}

extern "C" fn current_poll_word() -> *const u8 {
    static NEVER_SET: u8 = 0;
    Carrier::current().map_or(&raw const NEVER_SET, Carrier::poll_word)
}

/// Inserts the fetches that [`poll_word`] promises.
pub(super) fn fetch_poll_words(function: &mut Function) {
    let Some(slot) = OwnSlot::PollWord.find(function) else { return };
    // So that a function which is compiled twice gets them once.
    function.sized_stack_slots[slot].key = None;

    let mut signature = Signature::new(HOST_CONVENTION);
    signature.returns.push(AbiParam::new(I64));
    let signature = function.import_signature(signature);
    for next in places_to_fetch(function, slot) {
        let mut cursor = FuncCursor::new(function).at_inst(next);
        cursor.use_srcloc(next);
        let fetch = cursor.ins().iconst(I64, current_poll_word as *const () as i64);
        let call = cursor.ins().call_indirect(signature, fetch, &[]);
        let word = cursor.func.dfg.first_result(call);
        cursor.ins().stack_store(I64, word, slot, 0);
    }
}

/// The instructions that come first or follow a call, and from which a read of `slot` can be reached with no other call.
fn places_to_fetch(function: &Function, slot: StackSlot) -> Vec<Inst> {
    let Function { stencil, .. } = function;
    let (layout, insts) = (&stencil.layout, &stencil.dfg.insts);
    let is_call = |inst: Inst| insts[inst].opcode().is_call();
    let is_read = |inst: Inst| matches!(insts[inst], InstructionData::StackAddr { stack_slot, .. } if stack_slot == slot);
    let reaches_read = |from: Inst, reading: &EntitySet<Block>| {
        let mut rest = std::iter::successors(Some(from), |&inst| layout.next_inst(inst));
        rest.find(|&inst| is_call(inst) || is_read(inst)).map(is_read).unwrap_or_else(|| {
            let block = layout.inst_block(from).expect("it is in the layout");
            function.block_successors(block).any(|next| reading.contains(next))
        })
    };

    let blocks =
        Vec::from_iter(layout.blocks().filter_map(|it| Some((it, layout.first_inst(it)?))));
    let mut reading = EntitySet::new();
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for &(block, first) in blocks.iter().rev() {
            if !reading.contains(block) && reaches_read(first, &reading) {
                has_grown = reading.insert(block);
            }
        }
    }

    let mut places = Vec::from_iter(blocks.first().map(|&(_, first)| first));
    for &(block, _) in &blocks {
        for call in layout.block_insts(block).filter(|&inst| is_call(inst)) {
            match layout.next_inst(call) {
                Some(next) => places.push(next),
                None => places.extend(
                    function.block_successors(block).filter_map(|it| layout.first_inst(it)),
                ),
            }
        }
    }
    places.retain(|&place| reaches_read(place, &reading));
    places
}
