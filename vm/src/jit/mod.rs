//! Bytecode to machine code, with Cranelift. The runtime decides when.

mod compiler;
mod frame;
mod liveness;
mod translate;

pub(crate) use compiler::Cranelift;
