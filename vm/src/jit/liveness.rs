//! Which of a function's first slots may yet be read, before each operation.

use crate::program::{Args, Op, Slot};

/// A set of slots. It leaves out all but the first 64.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Slots(u64);

impl Slots {
    fn of(slots: impl IntoIterator<Item = Slot>) -> Self {
        Self(slots.into_iter().fold(0, |bits, slot| bits | 1_u64.unbounded_shl(slot.0.into())))
    }

    pub(super) fn contains(self, slot: Slot) -> bool {
        self.0 & Self::of([slot]).0 != 0
    }

    pub(super) fn without(self, slot: Option<Slot>) -> Self {
        Self(self.0 & !Self::of(slot).0)
    }
}

/// One set for each operation, and an empty one for the end. It takes a pass for each level of loops.
pub(super) fn live_before(ops: &[Op]) -> Vec<Slots> {
    let mut live = vec![Slots::default(); ops.len() + 1];
    loop {
        let mut is_settled = true;
        for (index, &op) in ops.iter().enumerate().rev() {
            let after = match op {
                Op::Jump { target } | Op::Loop { target } => live[target as usize],
                Op::Branch { target, .. } => Slots(live[target as usize].0 | live[index + 1].0),
                Op::Return { .. } => Slots::default(),
                _ => live[index + 1],
            };
            let (written, read) = accesses(op);
            let before = Slots(after.without(written).0 | read.0);
            is_settled &= std::mem::replace(&mut live[index], before) == before;
        }
        if is_settled {
            return live;
        }
    }
}

/// The slot that `op` writes, and those that it reads.
fn accesses(op: Op) -> (Option<Slot>, Slots) {
    let call = |callee: Option<Slot>, args: Args| Slots::of(args.slots().chain(callee));
    match op {
        Op::Const { dst, .. } | Op::Function { dst, .. } => (Some(dst), Slots::default()),
        Op::Move { dst, src } | Op::Unary { dst, src, .. } => (Some(dst), Slots::of([src])),
        Op::Binary { dst, lhs, rhs, .. } => (Some(dst), Slots::of([lhs, rhs])),
        Op::Jump { .. } | Op::Loop { .. } => (None, Slots::default()),
        Op::Branch { condition: src, .. }
        | Op::Assert { condition: src, .. }
        | Op::Return { src } => (None, Slots::of([src])),
        Op::Call { dst, args, .. } | Op::Builtin { dst, args, .. } => (Some(dst), call(None, args)),
        Op::CallValue { dst, callee, args } | Op::Cont { dst, callee, args } => {
            (Some(dst), call(Some(callee), args))
        }
        Op::Spawn { callee, args } => (None, call(Some(callee), args)),
        Op::Print { args, .. } => (None, call(None, args)),
    }
}
