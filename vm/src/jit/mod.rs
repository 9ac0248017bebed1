//! Bytecode to machine code, with Cranelift. The runtime decides when.

mod compiler;
mod translate;

pub(crate) use compiler::Cranelift;
