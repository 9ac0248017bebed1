//! A program as data: its bytecode, its functions, and the words that name them in frames.

mod bytecode;
mod frames;
mod functions;
mod heat;

pub(crate) use bytecode::{
    Args, BinaryOp, Builtin, Definition, FunctionId, Op, Revision, Slot, Target, Template, UnaryOp,
    with_builtins,
};
pub(crate) use frames::{Marker, Tag, decode_frame};
pub(crate) use functions::{Function, Functions, SourceId};
pub(crate) use heat::{Heat, Temperature};
