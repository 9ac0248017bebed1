//! The function being built: its operations, slots, scopes and unresolved jumps.

use std::collections::HashMap;

use super::diagnostic::{Problem, Span};
use super::outline::Header;
use crate::limits;
use crate::program::{Definition, Op, Revision, Slot, Target, Template};

/// A forward jump whose target is not known yet.
#[must_use]
pub(super) struct ForwardJump(usize);

/// The `break`s and `continue`s of one loop.
pub(super) struct LoopExits {
    pub(super) breaks: Vec<ForwardJump>,
    pub(super) continues: Vec<ForwardJump>,
}

/// What to go back to when a scope ends.
#[must_use]
pub(super) struct Scope {
    bindings: usize,
    free: Slot,
}

#[derive(Default)]
pub(super) struct Emitter<'a> {
    ops: Vec<Op>,
    lines: Vec<u32>,
    templates: Vec<Template>,
    variables: HashMap<&'a str, Slot>,
    /// Each binding in scope, with the one that it shadows.
    bindings: Vec<(&'a str, Option<Slot>)>,
    /// Slots are taken and given back like a stack.
    slots_in_use: u16,
    slots_needed: u16,
    /// The loops around this point, innermost last.
    pub(super) loops: Vec<LoopExits>,
}

impl<'a> Emitter<'a> {
    pub(super) fn emit(&mut self, line: u32, op: Op) {
        self.ops.push(op);
        self.lines.push(line);
    }

    pub(super) fn here(&self) -> Target {
        self.ops.len() as Target
    }

    pub(super) fn jump(&mut self, line: u32) -> ForwardJump {
        self.emit(line, Op::Jump { target: 0 });
        ForwardJump(self.ops.len() - 1)
    }

    pub(super) fn branch(&mut self, line: u32, condition: Slot, when: bool) -> ForwardJump {
        self.emit(line, Op::Branch { condition, when, target: 0 });
        ForwardJump(self.ops.len() - 1)
    }

    /// Makes `jumps` lead to the next operation emitted.
    pub(super) fn land(&mut self, jumps: impl IntoIterator<Item = ForwardJump>) {
        let here = self.here();
        for ForwardJump(index) in jumps {
            if let Op::Jump { target } | Op::Branch { target, .. } = &mut self.ops[index] {
                *target = here;
            }
        }
    }

    pub(super) fn template(&mut self, pieces: Vec<String>) -> u32 {
        self.templates.push(Template(pieces.into()));
        self.templates.len() as u32 - 1
    }

    /// The slot that [`Self::take_slot`] would give.
    pub(super) fn free_slot(&self) -> Slot {
        Slot(self.slots_in_use)
    }

    pub(super) fn take_slot(&mut self, at: Span) -> Result<Slot, Problem> {
        let slot = self.free_slot();
        if slot.index() == limits::LOCALS {
            let limit = limits::LOCALS;
            return Err(at.problem(format!("more locals at once than the limit of {limit}")));
        }
        self.slots_in_use += 1;
        self.slots_needed = self.slots_needed.max(self.slots_in_use);
        Ok(slot)
    }

    /// Gives back `first` and every slot taken after it.
    pub(super) fn release_from(&mut self, first: Slot) {
        self.slots_in_use = first.0;
    }

    pub(super) fn variable(&self, name: &str) -> Option<Slot> {
        self.variables.get(name).copied()
    }

    pub(super) fn bind(&mut self, name: &'a str, slot: Slot) {
        let shadowed = self.variables.insert(name, slot);
        self.bindings.push((name, shadowed));
    }

    pub(super) fn open_scope(&self) -> Scope {
        Scope { bindings: self.bindings.len(), free: self.free_slot() }
    }

    pub(super) fn close_scope(&mut self, scope: Scope) {
        for (name, shadowed) in self.bindings.drain(scope.bindings..).rev() {
            match shadowed {
                Some(slot) => self.variables.insert(name, slot),
                None => self.variables.remove(name),
            };
        }
        self.release_from(scope.free);
    }

    pub(super) fn finish(self, header: &Header<'_>) -> Definition {
        Definition {
            name: header.name.text.into(),
            arity: header.parameters.len(),
            slots: self.slots_needed.into(),
            has_loop: self.ops.iter().any(|op| matches!(op, Op::Loop { .. })),
            ops: self.ops.into(),
            lines: self.lines.into(),
            first_line: header.name.line,
            templates: self.templates.into(),
            revision: Revision::default(),
        }
    }
}
