//! Keeping a frame's own copies of its references current.
//!
//! Cranelift spills each reference that lives across a call to a slot of its own, and maps only that. A front end that
//! also stores it in another slot, for a landing to read, would find it stale there after a moving collection. So wherever
//! a word is known to equal a mapped one, it is mapped too.

use std::collections::{BTreeMap, BTreeSet};

use cranelift_codegen::ir::{
    Block, Function, Inst, InstructionData, Opcode, StackSlot, UserStackMapEntry, Value,
};

/// Some bytes of a stack slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Word {
    slot: StackSlot,
    start: i32,
    end: i32,
}

impl Word {
    fn overlaps(self, other: Self) -> bool {
        self.slot == other.slot && self.start < other.end && other.start < self.end
    }

    fn of(entry: &UserStackMapEntry) -> Self {
        let start = entry.offset.cast_signed();
        Self { slot: entry.slot, start, end: start + entry.ty.bytes().cast_signed() }
    }
}

/// For each word that holds a copy on every way to some point, its original.
type Copies = BTreeMap<Word, Word>;

pub(super) fn map_copies(function: &mut Function) {
    let is_mapped = |inst| function.dfg.user_stack_map_entries(inst).is_some();
    let Some(entry) = function.layout.entry_block().filter(|_| insts(function).any(is_mapped))
    else {
        return;
    };
    let search = Search { function, escaped: escaped_slots(function) };
    let (mut on_entry, mut pending) = (BTreeMap::from([(entry, Copies::new())]), vec![entry]);
    while let Some(block) = pending.pop() {
        let copies = search.follow(block, on_entry[&block].clone(), |_, _| {});
        for next in function.block_successors(block) {
            let before = on_entry.get(&next).map(Copies::len);
            let known = on_entry.entry(next).or_insert_with(|| copies.clone());
            known.retain(|copy, original| copies.get(copy) == Some(original));
            pending.extend((before != Some(known.len())).then_some(next));
        }
    }

    let mut found = Vec::new();
    for (block, copies) in on_entry {
        search.follow(block, copies, |call, entry| found.push((call, entry)));
    }
    for (call, entry) in found {
        function.dfg.append_user_stack_map_entry(call, entry);
    }
}

fn insts(function: &Function) -> impl Iterator<Item = Inst> {
    function.layout.blocks().flat_map(|block| function.layout.block_insts(block))
}

/// The slot that `address` points into, and how far.
fn place(function: &Function, address: Value) -> Option<(StackSlot, i32)> {
    match function.dfg.insts[function.dfg.value_def(address).inst()?] {
        InstructionData::StackAddr { stack_slot, offset, .. } => Some((stack_slot, offset.into())),
        _ => None,
    }
}

/// Those whose address is used for more than a plain load or store. They may change where we cannot see it.
fn escaped_slots(function: &Function) -> BTreeSet<StackSlot> {
    let other_uses = insts(function).flat_map(|inst| {
        let count = match function.dfg.insts[inst].opcode() {
            Opcode::Load => 0,
            // The value comes before the address.
            Opcode::Store => 1,
            _ => usize::MAX,
        };
        function.dfg.inst_values(inst).take(count)
    });
    other_uses.filter_map(|value| Some(place(function, value)?.0)).collect()
}

struct Search<'a> {
    function: &'a Function,
    escaped: BTreeSet<StackSlot>,
}

impl Search<'_> {
    /// The word in which an access of `value` lies.
    fn word(&self, value: Value, address: Value, offset: impl Into<i32>) -> Option<Word> {
        let (slot, start) = place(self.function, address)?;
        let start = start + offset.into();
        let end = start + self.function.dfg.value_type(value).bytes().cast_signed();
        (!self.escaped.contains(&slot)).then_some(Word { slot, start, end })
    }

    /// Gives the copies at the block's end. `found` hears of each that a call's map lacks.
    fn follow(
        &self,
        block: Block,
        mut copies: Copies,
        mut found: impl FnMut(Inst, UserStackMapEntry),
    ) -> Copies {
        let (dfg, mut loaded) = (&self.function.dfg, BTreeMap::new());
        for inst in self.function.layout.block_insts(block) {
            match dfg.insts[inst] {
                InstructionData::Load { opcode: Opcode::Load, arg, offset, .. } => {
                    let value = dfg.first_result(inst);
                    loaded.extend(self.word(value, arg, offset).map(|word| (value, word)));
                }
                InstructionData::Store { args: [value, address], offset, .. } => {
                    let Some(word) = self.word(value, address, offset) else { continue };
                    loaded.retain(|_, original| !word.overlaps(*original));
                    copies.retain(|copy, original| {
                        !word.overlaps(*copy) && !word.overlaps(*original)
                    });
                    let is_aligned = word.start % (word.end - word.start).min(8) == 0;
                    let original = loaded.get(&dfg.resolve_aliases(value)).filter(|_| is_aligned);
                    copies.extend(original.map(|&original| (word, original)));
                }
                data if data.opcode().is_safepoint() => {
                    let map = dfg.user_stack_map_entries(inst).unwrap_or_default();
                    loaded.clear();
                    copies.retain(|copy, original| {
                        let entry = map.iter().find(|it| Word::of(it) == *original);
                        let (slot, offset) = (copy.slot, copy.start.cast_unsigned());
                        entry
                            .map(|it| found(inst, UserStackMapEntry { ty: it.ty, slot, offset }))
                            .is_some()
                    });
                }
                _ => {}
            }
        }
        copies
    }
}
