//! Where the slots of a compiled frame are.
//!
//! The first are Cranelift's variables. Any that outlive a call are spilled by us and not by the register allocator,
//! which would have had to anyway. So at each call we know where every one is, and the frame can be resumed.
//! A few instead *ride* through a poll or a built-in in its argument registers, so that every frame of a recursion
//! need not have room for them.

use codecache::cranelift::{Recorded, describe_frame};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    Inst, InstBuilder, InstructionData, StackSlot, StackSlotData, StackSlotKind, Value,
};
use cranelift_frontend::{FunctionBuilder, Variable};

use super::compiler::LONG_FUNCTION_OPS;
use super::liveness::{Slots, live_before};
use crate::program::{Definition, DefinitionId, FunctionId, Slot};
use crate::runtime::arch;
use crate::runtime::resumption::{Point, Resumptions};

/// SSA construction and register allocation cost about variables times blocks. To keep that linear,
/// later slots live in the frame, and in a long function all of them do.
const VARIABLES: usize = 48;

#[derive(Clone, Copy)]
struct Place {
    variable: Variable,
    /// Whether `variable` has the value. If not, the spill has.
    is_loaded: bool,
    spill: Option<u8>,
}

pub(super) struct Frame {
    places: Vec<Place>,
    spills: StackSlot,
    other_slots: StackSlot,
    /// Empty if there are no variables.
    live: Vec<Slots>,
    /// One for each call that can be resumed, whose site is its index.
    points: Vec<Point>,
}

pub(super) fn words(count: usize) -> StackSlotData {
    StackSlotData::new(StackSlotKind::ExplicitSlot, 8 * count as u32, 3)
}

/// Stores `value` as a word of `slot`, which grows to hold it.
pub(super) fn store_word(
    builder: &mut FunctionBuilder<'_>,
    slot: StackSlot,
    word: usize,
    value: Value,
) {
    let size = &mut builder.func.sized_stack_slots[slot].size;
    *size = (*size).max(8 * (word as u32 + 1));
    builder.ins().stack_store(I64, value, slot, 8 * word as i32);
}

pub(super) fn known_constant(builder: &FunctionBuilder<'_>, value: Value) -> Option<i64> {
    let dfg = &builder.func.dfg;
    match dfg.insts[dfg.value_def(value).inst()?] {
        InstructionData::UnaryImm { imm, .. } => Some(imm.bits()),
        _ => None,
    }
}

impl Frame {
    pub(super) fn new(builder: &mut FunctionBuilder<'_>, definition: &Definition) -> Self {
        let is_long = definition.ops.len() > LONG_FUNCTION_OPS;
        let variables = if is_long { 0 } else { definition.slots.min(VARIABLES) };
        let place = |_| Place { variable: builder.declare_var(I64), is_loaded: true, spill: None };
        Self {
            places: (0..variables).map(place).collect(),
            spills: builder.create_sized_stack_slot(words(0)),
            other_slots: builder.create_sized_stack_slot(words(definition.slots - variables)),
            live: if is_long { Vec::new() } else { live_before(&definition.ops) },
            points: Vec::new(),
        }
    }

    pub(super) fn get(&mut self, builder: &mut FunctionBuilder<'_>, slot: Slot) -> Value {
        let variables = self.places.len();
        let Some(place) = self.places.get_mut(slot.index()) else {
            return builder.ins().stack_load(
                I64,
                I64,
                self.other_slots,
                8 * (slot.index() - variables) as i32,
            );
        };
        if let Place { is_loaded: false, spill: Some(spill), variable } = *place {
            let value = builder.ins().stack_load(I64, I64, self.spills, 8 * i32::from(spill));
            // Merged into its user, the load would need its address in a register, which is then spilled itself.
            builder.ins().sequence_point();
            builder.def_var(variable, value);
            place.is_loaded = true;
        }
        builder.use_var(place.variable)
    }

    pub(super) fn set(&mut self, builder: &mut FunctionBuilder<'_>, slot: Slot, value: Value) {
        let variables = self.places.len();
        let Some(place) = self.places.get_mut(slot.index()) else {
            return store_word(builder, self.other_slots, slot.index() - variables, value);
        };
        builder.def_var(place.variable, value);
        (place.is_loaded, place.spill) = (true, None);
    }

    /// The variables that may be read from operation `next` on, other than `result`.
    fn live_at(&self, next: usize, result: Option<Slot>) -> Vec<Slot> {
        let live = self.live.get(next).map_or(Slots::default(), |live| live.without(result));
        (0..self.places.len() as u16).map(Slot).filter(|&slot| live.contains(slot)).collect()
    }

    /// Comes before a jump to `target`. Where ways join, every value is in its variable and none in a spill.
    pub(super) fn leave_for(&mut self, builder: &mut FunctionBuilder<'_>, target: usize) {
        self.live_at(target, None).into_iter().for_each(|slot| _ = self.get(builder, slot));
    }

    pub(super) fn join(&mut self) {
        self.places.iter_mut().for_each(|place| (place.is_loaded, place.spill) = (true, None));
    }

    /// Spills what operation `next` needs, and has `call` emit a call after which a frame can go on from there.
    ///
    /// `call` is also given up to `seats` values to ride as arguments. Either it keeps every register, or it gives its one
    /// rider back as its second result.
    pub(super) fn resumable_call(
        &mut self,
        builder: &mut FunctionBuilder<'_>,
        (next, result): (usize, Option<Slot>),
        seats: usize,
        call: impl FnOnce(&mut FunctionBuilder<'_>, &[Value]) -> Inst,
    ) -> Inst {
        let live = self.live_at(next, result);
        let spills = live.iter().filter_map(|slot| self.places[slot.index()].spill);
        let mut taken = spills.fold(0_u64, |taken, spill| taken | 1 << spill);
        let mut riders = Vec::new();
        let mut record = |(index, slot): (usize, &Slot)| {
            let place = &mut self.places[slot.index()];
            if place.spill.is_none() {
                let value = builder.use_var(place.variable);
                if known_constant(builder, value).is_some() {
                    return Recorded::Value(value);
                } else if riders.len() < seats {
                    riders.push((index, value));
                    return Recorded::Value(value);
                }
                let spill = *place.spill.insert(taken.trailing_ones() as u8);
                taken |= 1 << spill;
                store_word(builder, self.spills, spill.into(), value);
            }
            place.is_loaded = false;
            let spill = place.spill.expect("it has just been given one");
            Recorded::Stored(self.spills, 8 * u32::from(spill))
        };
        let mut values = Vec::from_iter(live.iter().enumerate().map(&mut record));
        let call = call(builder, &Vec::from_iter(riders.iter().map(|rider| rider.1)));
        if let (&[(index, _)], &[_, returned]) = (&riders[..], builder.inst_results(call)) {
            values[index] = Recorded::Value(returned);
            self.set(builder, live[index], returned);
        }

        values.extend([Recorded::Address(self.other_slots), Recorded::PinnedRegister]);
        let site = self.points.len() as u32;
        describe_frame(builder, call, site, &values).expect("guest code has only words");
        self.points.push(Point { next, result, variables: live.into() });
        call
    }

    /// The same for a call that keeps every register, on a path that joins this one again at once.
    pub(super) fn resumable_poll(
        &mut self,
        builder: &mut FunctionBuilder<'_>,
        next: usize,
        call: impl FnOnce(&mut FunctionBuilder<'_>, &[Value]) -> Inst,
    ) {
        let places = self.places.clone();
        self.resumable_call(builder, (next, None), arch::ARGUMENT_REGISTERS, call);
        self.places = places;
    }

    pub(super) fn into_resumptions(
        self,
        function: FunctionId,
        source: DefinitionId,
    ) -> Resumptions {
        Resumptions { function, source, variables: self.places.len(), points: self.points }
    }
}
