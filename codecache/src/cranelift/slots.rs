//! The stack slots that we add to a front end's function. Each is known by its key, so that no state need be kept beside
//! the function.

use cranelift_codegen::ir::{Function, StackSlot, StackSlotData, StackSlotKey, StackSlotKind};

#[derive(Clone, Copy)]
pub(super) enum OwnSlot {
    PollWord,
    /// The values of a described call. All calls share it.
    Recorded,
}

impl OwnSlot {
    fn key(self) -> StackSlotKey {
        StackSlotKey::new(u64::from_be_bytes(*b"exuvia\0\0") + self as u64)
    }

    pub(super) fn find(self, function: &Function) -> Option<StackSlot> {
        let mut slots = function.sized_stack_slots.iter();
        slots.find_map(|(slot, data)| (data.key == Some(self.key())).then_some(slot))
    }

    /// Makes the slot, or grows it, to hold `size` bytes.
    pub(super) fn with_room(self, function: &mut Function, size: u32) -> StackSlot {
        let new = || StackSlotData::new_with_key(StackSlotKind::ExplicitSlot, 0, 3, self.key());
        let slot = self.find(function).unwrap_or_else(|| function.create_sized_stack_slot(new()));
        let data = &mut function.sized_stack_slots[slot];
        data.size = data.size.max(size);
        slot
    }
}
