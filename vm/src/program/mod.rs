//! A program as data: its bytecode, its functions, and the words that name them in frames.

mod bytecode;
mod counter;
mod frames;
mod functions;

pub(crate) use bytecode::{
    Args, BinaryOp, Builtin, Definition, FunctionId, Op, Revision, Slot, Target, Template, UnaryOp,
    with_builtins,
};
pub(crate) use counter::{CallCounter, Hotness};
pub(crate) use frames::{Marker, Tag, decode_frame, is_word};
pub(crate) use functions::{DefinitionId, Function, Functions};
