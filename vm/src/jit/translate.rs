//! Bytecode to Cranelift IR, in one pass.
//!
//! A path checks the stack and polls just before its first call, and polls on each back edge. One that has
//! worked for long since then also polls as it returns, or a deep recursion could do all its work on the way back. So
//! a short leaf pays nothing, and no path runs long or deep without a check.

use std::collections::HashMap;
use std::mem::offset_of;

use codecache::cranelift::poll_with;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    self, AbiParam, Block, Inst, InstBuilder, MemFlagsData, SigRef, Signature, SourceLoc,
    StackSlot, TrapCode, Value,
};
use cranelift_codegen::isa::{CallConv, TargetFrontendConfig};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};

use super::frame::{Frame, known_constant, store_word, words};
use crate::program::{
    Args, BinaryOp, Builtin, Definition, Function, Functions, Op, Slot, Target, UnaryOp,
};
use crate::runtime::Guest;
use crate::runtime::arch::{self, GUEST_CONVENTION, REGISTER_ARGS};
use crate::runtime::helpers::{self, Helper};

/// The most work, in additions or so, after which a path returns without polling.
const UNPOLLED_WORK: usize = 24;

fn work_of(op: Op) -> usize {
    match op {
        Op::Const { .. }
        | Op::Function { .. }
        | Op::Move { .. }
        | Op::Jump { .. }
        | Op::Return { .. } => 0,
        Op::Binary { op: BinaryOp::Div | BinaryOp::Rem, .. } => 12,
        Op::Unary { .. }
        | Op::Binary { .. }
        | Op::Branch { .. }
        | Op::Loop { .. }
        | Op::Assert { .. } => 1,
        // The callee polls for itself, unless it is short.
        Op::Call { .. } | Op::CallValue { .. } => 6,
        Op::Spawn { .. } | Op::Cont { .. } | Op::Builtin { .. } | Op::Print { .. } => {
            UNPOLLED_WORK + 1
        }
    }
}

/// A calling convention, and the numbers of parameters and results.
type Shape = (CallConv, usize, usize);

fn signature((convention, words, results): Shape) -> Signature {
    let mut signature = Signature::new(convention);
    signature.params.resize(words, AbiParam::new(I64));
    signature.returns.resize(results, AbiParam::new(I64));
    signature
}

pub(super) fn guest_signature(arity: usize) -> Signature {
    signature((GUEST_CONVENTION, 1 + if arity > REGISTER_ARGS { 1 } else { arity }, 1))
}

#[derive(Default)]
struct Signatures(HashMap<Shape, SigRef>);

impl Signatures {
    fn call(
        &mut self,
        builder: &mut FunctionBuilder<'_>,
        (convention, results): (CallConv, usize),
        target: Value,
        words: &[Value],
    ) -> Inst {
        let shape = (convention, words.len(), results);
        let signature =
            *self.0.entry(shape).or_insert_with(|| builder.import_signature(signature(shape)));
        builder.ins().call_indirect(signature, target, words)
    }
}

/// Fills `output`, which must be empty. The code points into `functions` and `definition`.
pub(super) fn translate(
    functions: &Functions,
    definition: &Definition,
    output: &mut ir::Function,
    scratch: &mut FunctionBuilderContext,
    target: TargetFrontendConfig,
) -> Frame {
    output.signature = guest_signature(definition.arity);
    let mut translator =
        Translator::new(functions, definition, FunctionBuilder::new(output, scratch));
    translator.parameters();
    for (index, (&op, &line)) in definition.ops.iter().zip(&definition.lines).enumerate() {
        translator.builder.set_srcloc(SourceLoc::new(line));
        translator.arrive_at(index);
        if translator.path != PathState::Unreachable {
            translator.operation(op);
            translator.unpolled += work_of(op);
        }
    }
    translator.builder.seal_all_blocks();
    translator.builder.finalize(target);
    translator.frame
}

/// What is known on every way to a point. Where ways join, the least holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PathState {
    Unchecked,
    /// The stack has been checked and the carrier polled since the function began.
    Checked,
    Unreachable,
}

/// How a call comes back.
#[derive(Clone, Copy)]
enum Return {
    /// With no safepoint on the way, or never.
    AtOnce,
    /// The body may have been invalidated by then. The result is for this slot.
    Later(Option<Slot>),
}

#[derive(Clone, Copy)]
struct Label {
    block: Option<Block>,
    path: PathState,
    unpolled: usize,
    starts_loop: bool,
}

struct Translator<'a> {
    functions: &'a Functions,
    definition: &'a Definition,
    builder: FunctionBuilder<'a>,
    frame: Frame,
    /// The operation that is being translated.
    index: usize,
    /// Arguments that are passed by address.
    outgoing: StackSlot,
    /// One for each operation.
    labels: Vec<Label>,
    path: PathState,
    /// The most work since a poll, on any way to here.
    unpolled: usize,
    signatures: Signatures,
}

impl<'a> Translator<'a> {
    fn new(
        functions: &'a Functions,
        definition: &'a Definition,
        mut builder: FunctionBuilder<'a>,
    ) -> Self {
        let unused =
            Label { block: None, path: PathState::Unreachable, unpolled: 0, starts_loop: false };
        let mut labels = vec![unused; definition.ops.len()];
        for op in &definition.ops {
            if let Op::Loop { target } = *op {
                labels[target as usize].starts_loop = true;
            }
        }
        Self {
            functions,
            definition,
            frame: Frame::new(&mut builder, definition),
            index: 0,
            outgoing: builder.create_sized_stack_slot(words(0)),
            labels,
            path: PathState::Unchecked,
            unpolled: 0,
            signatures: Signatures::default(),
            builder,
        }
    }

    fn parameters(&mut self) {
        let entry = self.builder.create_block();
        self.builder.append_block_params_for_function_params(entry);
        self.continue_in(entry);
        self.builder.set_srcloc(SourceLoc::new(self.definition.first_line));
        let words = self.builder.block_params(entry)[1..].to_vec();
        for index in 0..self.definition.arity {
            let value = match self.definition.arity {
                ..=REGISTER_ARGS => words[index],
                _ => self.load(words[0], 8 * index),
            };
            self.set(Slot(index as u16), value);
        }
    }

    fn operation(&mut self, op: Op) {
        let (dst, value) = match op {
            Op::Const { dst, value } => (dst, self.constant(value)),
            Op::Function { dst, function } => (dst, self.constant(function.handle())),
            Op::Move { dst, src } => (dst, self.get(src)),
            Op::Unary { op, dst, src } => (dst, self.unary(op, src)),
            Op::Binary { op, dst, lhs, rhs } => (dst, self.binary(op, lhs, rhs)),
            Op::Jump { target } => return self.jump(target),
            Op::Branch { condition, when, target } => return self.branch(condition, when, target),
            Op::Loop { target } => {
                let guest = self.guest();
                self.poll(guest);
                self.jump(target);
                let head = self.labels[target as usize].block.expect("it was just jumped to");
                return self.builder.seal_block(head);
            }
            Op::Call { dst, function, args } => {
                self.check_before_call();
                let function = self.functions.get(function);
                let (callee, cell) =
                    (self.address(function), self.constant(function.cell_address as i64));
                (dst, self.call_guest(callee, cell, args, dst))
            }
            Op::CallValue { dst, callee, args } => {
                self.check_before_call();
                let words = [self.get(callee), self.constant(args.count.into())];
                let callee = self.helper::<helpers::Resolve>(&words, Return::AtOnce);
                let cell = self.load(callee, offset_of!(Function, cell_address));
                (dst, self.call_guest(callee, cell, args, dst))
            }
            Op::Spawn { callee, args } => {
                self.deferred::<helpers::Spawn>(callee, args, None);
                return;
            }
            Op::Cont { dst, callee, args } => {
                (dst, self.deferred::<helpers::Cont>(callee, args, Some(dst)))
            }
            Op::Builtin { dst, builtin, args } => (dst, self.builtin(builtin, args, dst)),
            Op::Print { template, args } => {
                let words = [self.template(template), self.by_address(args)];
                self.helper::<helpers::Print>(&words, Return::Later(None));
                return;
            }
            Op::Assert { condition, template } => {
                let holds = self.get(condition);
                return self.fail_unless::<helpers::AssertionFailed>(holds, Some(template));
            }
            Op::Return { src } => {
                if self.unpolled > UNPOLLED_WORK {
                    let guest = self.guest();
                    self.poll(guest);
                }
                let value = self.get(src);
                self.builder.ins().return_(&[value]);
                self.path = PathState::Unreachable;
                return;
            }
        };
        self.set(dst, value);
    }

    // Values.

    fn get(&mut self, slot: Slot) -> Value {
        self.frame.get(&mut self.builder, slot)
    }

    fn set(&mut self, slot: Slot, value: Value) {
        self.frame.set(&mut self.builder, slot, value);
    }

    fn constant(&mut self, value: i64) -> Value {
        self.builder.ins().iconst(I64, value)
    }

    fn address<T>(&mut self, referent: &T) -> Value {
        self.constant(std::ptr::from_ref(referent) as i64)
    }

    fn template(&mut self, index: u32) -> Value {
        self.address(&self.definition.templates[index as usize])
    }

    fn load(&mut self, base: Value, offset: usize) -> Value {
        self.builder.ins().load(I64, MemFlagsData::trusted(), base, offset as i32)
    }

    /// Each call costs a register move, so neighbouring loads share one.
    fn guest(&mut self) -> Value {
        self.builder.ins().get_pinned_reg(I64)
    }

    fn compare(&mut self, condition: IntCC, lhs: Value, rhs: Value) -> Value {
        let holds = self.builder.ins().icmp(condition, lhs, rhs);
        self.builder.ins().uextend(I64, holds)
    }

    fn unary(&mut self, op: UnaryOp, src: Slot) -> Value {
        let (value, zero) = (self.get(src), self.constant(0));
        match op {
            UnaryOp::Negate => self.builder.ins().ineg(value),
            UnaryOp::Not => self.compare(IntCC::Equal, value, zero),
            UnaryOp::Truth => self.compare(IntCC::NotEqual, value, zero),
        }
    }

    fn binary(&mut self, op: BinaryOp, lhs: Slot, rhs: Slot) -> Value {
        let (lhs, rhs) = (self.get(lhs), self.get(rhs));
        let is_safe_divisor = known_constant(&self.builder, rhs).is_some_and(|divisor| divisor > 0);
        if matches!(op, BinaryOp::Div | BinaryOp::Rem) && !is_safe_divisor {
            self.fail_unless::<helpers::DivisionByZero>(rhs, None);
        }
        let ins = self.builder.ins();
        match op {
            BinaryOp::Mul => ins.imul(lhs, rhs),
            BinaryOp::Div if is_safe_divisor => ins.sdiv(lhs, rhs),
            BinaryOp::Div => self.wrapping_div(lhs, rhs),
            BinaryOp::Rem => ins.srem(lhs, rhs),
            BinaryOp::Add => ins.iadd(lhs, rhs),
            BinaryOp::Sub => ins.isub(lhs, rhs),
            BinaryOp::Shl => ins.ishl(lhs, rhs),
            BinaryOp::Shr => ins.sshr(lhs, rhs),
            BinaryOp::And => ins.band(lhs, rhs),
            BinaryOp::Xor => ins.bxor(lhs, rhs),
            BinaryOp::Or => ins.bor(lhs, rhs),
            BinaryOp::Eq => self.compare(IntCC::Equal, lhs, rhs),
            BinaryOp::Ne => self.compare(IntCC::NotEqual, lhs, rhs),
            BinaryOp::Lt => self.compare(IntCC::SignedLessThan, lhs, rhs),
            BinaryOp::Le => self.compare(IntCC::SignedLessThanOrEqual, lhs, rhs),
            BinaryOp::Gt => self.compare(IntCC::SignedGreaterThan, lhs, rhs),
            BinaryOp::Ge => self.compare(IntCC::SignedGreaterThanOrEqual, lhs, rhs),
        }
    }

    /// `sdiv` traps on `MIN / -1`, so a division by -1 becomes the negation divided by 1.
    fn wrapping_div(&mut self, lhs: Value, rhs: Value) -> Value {
        let by_minus_one = self.builder.ins().icmp_imm_s(IntCC::Equal, rhs, -1);
        let (negated, one) = (self.builder.ins().ineg(lhs), self.constant(1));
        let lhs = self.builder.ins().select(by_minus_one, negated, lhs);
        let rhs = self.builder.ins().select(by_minus_one, one, rhs);
        self.builder.ins().sdiv(lhs, rhs)
    }

    // Control flow.

    /// Moves to a block whose predecessors have all been emitted.
    fn continue_in(&mut self, block: Block) {
        self.builder.switch_to_block(block);
        self.builder.seal_block(block);
    }

    /// The block of `target`, for a jump from here.
    fn label(&mut self, target: Target) -> Block {
        self.frame.leave_for(&mut self.builder, target as usize);
        let label = &mut self.labels[target as usize];
        label.path = label.path.min(self.path);
        label.unpolled = label.unpolled.max(self.unpolled);
        *label.block.get_or_insert_with(|| self.builder.create_block())
    }

    fn arrive_at(&mut self, index: usize) {
        self.index = index;
        let Label { block, starts_loop, .. } = self.labels[index];
        if (block.is_some() || starts_loop) && self.path != PathState::Unreachable {
            self.jump(index as Target);
        }
        if let Label { block: Some(block), path, unpolled, .. } = self.labels[index] {
            self.builder.switch_to_block(block);
            (self.path, self.unpolled) = (path, unpolled);
            self.frame.join();
            if !starts_loop {
                self.builder.seal_block(block);
            }
        }
    }

    fn jump(&mut self, target: Target) {
        let block = self.label(target);
        self.builder.ins().jump(block, &[]);
        self.path = PathState::Unreachable;
    }

    fn branch(&mut self, condition: Slot, when: bool, target: Target) {
        let condition = self.get(condition);
        let (taken, next) = (self.label(target), self.builder.create_block());
        let (if_true, if_false) = if when { (taken, next) } else { (next, taken) };
        self.builder.ins().brif(condition, if_true, &[], if_false, &[]);
        self.continue_in(next);
    }

    /// `H` is a helper that never returns.
    fn fail_unless<H: Helper>(&mut self, holds: Value, template: Option<u32>) {
        let (next, failed) = (self.builder.create_block(), self.builder.create_block());
        self.builder.set_cold_block(failed);
        self.builder.ins().brif(holds, next, &[], failed, &[]);
        self.continue_in(failed);
        let template = template.map(|index| self.template(index));
        self.helper::<H>(template.as_slice(), Return::AtOnce);
        self.builder.ins().trap(TrapCode::unwrap_user(1));
        self.continue_in(next);
    }

    /// The slow path keeps every register, so that the fast one need save none on its account.
    fn poll(&mut self, guest: Value) {
        self.unpolled = 0;
        let word = self.load(guest, offset_of!(Guest, poll_word));
        poll_with(&mut self.builder, word, |builder| {
            let shim = arch::preserving_shim::<helpers::Safepoint> as *const () as i64;
            let shim = builder.ins().iconst(I64, shim);
            self.frame.resumable_poll(builder, self.index, |builder, riders| {
                self.signatures.call(builder, (CallConv::PreserveAll, 0), shim, riders)
            });
        });
    }

    // Calls.

    fn check_before_call(&mut self) {
        if self.path == PathState::Unchecked {
            let (guest, sp) = (self.guest(), self.builder.ins().get_stack_pointer(I64));
            let limit = self.load(guest, offset_of!(Guest, stack_limit));
            let has_room = self.builder.ins().icmp(IntCC::UnsignedGreaterThan, sp, limit);
            self.fail_unless::<helpers::StackOverflow>(has_room, None);
            self.poll(guest);
            self.path = PathState::Checked;
        }
    }

    fn call(
        &mut self,
        convention: CallConv,
        target: Value,
        words: &[Value],
        returns: Return,
    ) -> Value {
        let mut emit = |builder: &mut FunctionBuilder<'_>, _: &[Value]| {
            self.signatures.call(builder, (convention, 1), target, words)
        };
        let call = match returns {
            Return::AtOnce => emit(&mut self.builder, &[]),
            Return::Later(result) => {
                self.frame.resumable_call(&mut self.builder, (self.index + 1, result), 0, emit)
            }
        };
        self.after(call)
    }

    /// One variable rides as the third word, which comes back as the second result.
    fn builtin(&mut self, builtin: Builtin, args: Args, dst: Slot) -> Value {
        let mut words: Vec<_> = args.slots().map(|slot| self.get(slot)).collect();
        assert!(words.len() <= 2, "a built-in leaves the third word free");
        let shim = self.constant(helpers::builtin_shim(builtin) as i64);
        let emit = |builder: &mut FunctionBuilder<'_>, rider: &[Value]| {
            if let [rider] = *rider {
                words.resize(3, rider);
            }
            self.signatures.call(builder, (CallConv::SystemV, 2), shim, &words)
        };
        let call =
            self.frame.resumable_call(&mut self.builder, (self.index + 1, Some(dst)), 1, emit);
        self.after(call)
    }

    /// Gives the call's value.
    fn after(&mut self, call: Inst) -> Value {
        let result = self.builder.inst_results(call)[0];
        // Cranelift makes a constant afresh once in each block. Within one, it would keep it across
        // the call, in the frame.
        let next = self.builder.create_block();
        self.builder.ins().jump(next, &[]);
        self.continue_in(next);
        result
    }

    fn helper<H: Helper>(&mut self, words: &[Value], returns: Return) -> Value {
        let shim = self.constant(helpers::shim::<H>() as i64);
        self.call(CallConv::SystemV, shim, words, returns)
    }

    fn by_address(&mut self, args: Args) -> Value {
        for (word, slot) in args.slots().enumerate() {
            let value = self.get(slot);
            store_word(&mut self.builder, self.outgoing, word, value);
        }
        self.builder.ins().stack_addr(I64, self.outgoing, 0)
    }

    fn call_guest(&mut self, callee: Value, cell: Value, args: Args, dst: Slot) -> Value {
        let mut words = vec![callee];
        if usize::from(args.count) > REGISTER_ARGS {
            words.push(self.by_address(args));
        } else {
            words.extend(args.slots().map(|slot| self.get(slot)));
        }
        // No safepoint lies between this load and the call, so the body cannot be freed between.
        // It needs no acquire: bodies are published one at a time, each after a barrier on every
        // core, and a reload only retires, in a stop that new code meets before its first call.
        let target = self.load(cell, 0);
        self.call(GUEST_CONVENTION, target, &words, Return::Later(Some(dst)))
    }

    fn deferred<H: Helper>(&mut self, callee: Slot, args: Args, dst: Option<Slot>) -> Value {
        let words = [self.get(callee), self.by_address(args), self.constant(args.count.into())];
        self.helper::<H>(&words, Return::Later(dst))
    }
}
