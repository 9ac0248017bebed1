//! Runs bytecode. Each guest frame is a native frame, so that interpreted and compiled frames mix
//! freely on one stack, and owns nothing, so that a stack can be abandoned at any point.

use stackwalk::Anchor;

use super::{Fault, Guest, Outcome, builtins};
use crate::limits;
use crate::program::{Args, Builtin, Definition, Function, FunctionId, Marker, Op, with_builtins};

/// Interprets the current source of `function`, which must take this many arguments.
#[inline]
pub(crate) fn run(guest: &Guest, function: &Function, args: &[i64]) -> i64 {
    // SAFETY: no safepoint comes before the frame has anchored its marker.
    let definition = unsafe { function.current().get() };
    run_from(guest, function.id, definition, move |slots| {
        slots[..args.len()].copy_from_slice(args);
        0
    })
}

/// Interprets `definition` from the operation that `fill` gives, with the slots as it leaves them.
#[inline]
pub(super) fn run_from<Fill: FnOnce(&mut [i64]) -> usize>(
    guest: &Guest,
    function: FunctionId,
    definition: &Definition,
    fill: Fill,
) -> i64 {
    // Rust has no frames of variable size, so there is a function for each size class.
    let in_frame = match definition.slots {
        ..=8 => in_frame::<8, Fill>,
        9..=16 => in_frame::<16, Fill>,
        17..=32 => in_frame::<32, Fill>,
        33..=80 => in_frame::<80, Fill>,
        81..=256 => in_frame::<256, Fill>,
        257..=1024 => in_frame::<1024, Fill>,
        1025..=4096 => in_frame::<4096, Fill>,
        _ => in_frame::<{ limits::LOCALS }, Fill>,
    };
    in_frame(guest, Marker::new(function, definition.revision), definition, fill)
}

#[inline(never)]
fn in_frame<const SLOTS: usize, Fill: FnOnce(&mut [i64]) -> usize>(
    guest: &Guest,
    marker: Marker,
    definition: &Definition,
    fill: Fill,
) -> i64 {
    let mut slots = [0; SLOTS];
    let next = fill(&mut slots);
    let anchor = Anchor::marker(marker.at(definition.first_line));
    Activation { guest, definition, marker, anchor: &anchor, slots: &mut slots, next }.run()
}

struct Activation<'a> {
    guest: &'a Guest,
    definition: &'a Definition,
    marker: Marker,
    /// Shows walkers this frame and its line.
    anchor: &'a Anchor,
    slots: &'a mut [i64],
    next: usize,
}

/// Why [`Activation::advance`] stopped.
enum Transfer<'a> {
    Call { dst: usize, function: &'a Function, args: Args },
    Return(i64),
}

impl<'a> Activation<'a> {
    /// Guest calls are made from here, so that the larger frame of `advance` is not part of the
    /// cost of each level of recursion.
    #[inline(never)]
    fn run(&mut self) -> i64 {
        let (guest, anchor) = (self.guest, self.anchor);
        let steps = || loop {
            match self.advance() {
                Ok(Transfer::Call { dst, function, args }) => {
                    // SAFETY: the front end or `Guest::callee` has checked the count.
                    self.slots[dst] = unsafe { guest.call(function, self.values(args)) };
                }
                Ok(Transfer::Return(value)) => return value,
                // SAFETY: guest frames own nothing.
                Err(fault) => unsafe { guest.raise(fault) },
            }
        };
        // SAFETY: a marker claims nothing about the stack.
        unsafe { guest.anchored(anchor, steps) }
    }

    fn values(&self, args: Args) -> &[i64] {
        &self.slots[args.first.index()..][..args.count.into()]
    }

    #[inline(never)]
    fn advance(&mut self) -> Result<Transfer<'a>, Fault> {
        let Self { guest, definition, .. } = *self;
        loop {
            let op = definition.ops[self.next];
            self.anchor.set_marker(self.marker.at(definition.lines[self.next]));
            self.next += 1;
            let slots = &*self.slots;
            let (dst, value) = match op {
                Op::Const { dst, value } => (dst, value),
                Op::Function { dst, function } => (dst, function.handle()),
                Op::Move { dst, src } => (dst, slots[src.index()]),
                Op::Unary { op, dst, src } => (dst, op.apply(slots[src.index()])),
                Op::Binary { op, dst, lhs, rhs } => {
                    match op.apply(slots[lhs.index()], slots[rhs.index()]) {
                        Some(value) => (dst, value),
                        None => return Err(Fault::DivisionByZero),
                    }
                }
                Op::Jump { target } => {
                    self.next = target as usize;
                    continue;
                }
                Op::Branch { condition, when, target } => {
                    if (slots[condition.index()] != 0) == when {
                        self.next = target as usize;
                    }
                    continue;
                }
                Op::Loop { target } => {
                    guest.poll()?;
                    self.next = target as usize;
                    continue;
                }
                Op::Call { dst, function, args } => {
                    guest.check_before_call()?;
                    let function = guest.machine().code.functions.get(function);
                    return Ok(Transfer::Call { dst: dst.index(), function, args });
                }
                Op::CallValue { dst, callee, args } => {
                    guest.check_before_call()?;
                    let function = guest.callee(slots[callee.index()], args.count.into())?;
                    return Ok(Transfer::Call { dst: dst.index(), function, args });
                }
                Op::Spawn { callee, args } => {
                    builtins::spawn(guest, slots[callee.index()], self.values(args))?;
                    continue;
                }
                Op::Cont { dst, callee, args } => {
                    (dst, builtins::cont(guest, slots[callee.index()], self.values(args))?)
                }
                Op::Builtin { dst, builtin, args } => {
                    (dst, guest.switching(|| call_builtin(guest, builtin, self.values(args)))?)
                }
                Op::Print { template, args } => {
                    let template = &definition.templates[template as usize];
                    builtins::print(guest, template, self.values(args))?;
                    continue;
                }
                Op::Assert { condition, template } => match slots[condition.index()] {
                    0 => {
                        return Err(Fault::other(
                            definition.templates[template as usize].fill(&[]),
                        ));
                    }
                    _ => continue,
                },
                Op::Return { src } => {
                    guest.poll()?;
                    return Ok(Transfer::Return(slots[src.index()]));
                }
            };
            self.slots[dst.index()] = value;
        }
    }
}

macro_rules! dispatch_builtins {
    ($($variant:ident $name:ident($($parameter:ident),*),)*) => {
        #[inline(never)]
        fn call_builtin(guest: &Guest, builtin: Builtin, args: &[i64]) -> Outcome {
            match (builtin, args) {
                $((Builtin::$variant, &[$($parameter),*]) => builtins::$name(guest, $($parameter),*),)*
                _ => unreachable!("the front end counts a built-in's arguments"),
            }
        }
    };
}
with_builtins!(dispatch_builtins);
