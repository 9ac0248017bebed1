//! A [`cranelift_module::Module`] whose functions can be redefined and freed one at a time.
//!
//! [`CacheBuilder`] and [`CacheModule`] take the places of `cranelift-jit`'s `JITBuilder` and
//! `JITModule`. Defining a function a second time redefines it, and
//! [`free_function`](CacheModule::free_function) gives it up. Either way the old code stays until
//! no stack and no surviving function can reach it.
//!
//! ```
//! use codecache::cranelift::{CacheBuilder, CacheModule};
//! use codecache::{CodeCache, Config};
//! use cranelift_codegen::ir::{AbiParam, InstBuilder, types};
//! use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
//! use cranelift_module::{Linkage, Module, default_libcall_names};
//!
//! let cache = CodeCache::new(Config::default())?;
//! let mut module = CacheModule::new(CacheBuilder::new(&cache, default_libcall_names())?);
//! let mut signature = module.make_signature();
//! signature.returns.push(AbiParam::new(types::I64));
//! let id = module.declare_function("answer", Linkage::Export, &signature)?;
//!
//! for answer in [41, 42] {
//!     let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
//!     context.func.signature = signature.clone();
//!     let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
//!     let block = builder.create_block();
//!     builder.switch_to_block(block);
//!     let value = builder.ins().iconst(types::I64, answer);
//!     builder.ins().return_(&[value]);
//!     builder.seal_all_blocks();
//!     builder.finalize(module.target_config());
//!     module.define_function(id, &mut context)?;
//!     module.finalize_definitions()?;
//! }
//!
//! // SAFETY: this is the signature it was compiled with, and it is called on a carrier.
//! let answer: extern "C" fn() -> i64 = unsafe { std::mem::transmute(module.get_finalized_function(id)) };
//! assert_eq!(cache.attach(|_| answer())?, 42);
//! assert_eq!(cache.reclaim()?.freed, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # For an optimising runtime
//!
//! | to | use |
//! | --- | --- |
//! | call a host function, with an anchor if the walker needs one | any import |
//! | reach a safepoint in a loop | [`poll()`] |
//! | call a function with no stub, and still follow its redefinitions | [`call_directly`] |
//! | say what a frame holds during a call | [`describe_frame`] |
//! | finish that frame in Rust once its body has been invalidated | [`Definition::on_deoptimisation`] |
//! | compile on other threads | [`CacheModule::compiler`] |
//!
//! `docs/cranelift.md` is the manual.
//!
//! # What keeps what
//!
//! ```text
//! caller ──► stub of f ──► current body of f ──► keeper of a data object ──► stub of g ──► …
//! ```
//!
//! A *stub* jumps through its function's entry, so its address outlasts every redefinition. A
//! *keeper* is a body that never runs: it owns the memory of a data object, and so lets the
//! reclaimer follow the addresses stored there. Each arrow is a [call](crate::Region::calls) that
//! the cache knows of, the one from a stub [through a cell](crate::Region::calls_through). So freeing
//! an item only retires bodies, and items that refer to each other go together once nothing else
//! reaches them.

#![allow(clippy::result_large_err, reason = "`Module` dictates the error type")]

mod arch;
mod builder;
mod compiler;
mod convention;
mod copies;
mod data;
mod declarations;
mod definition;
mod deoptimise;
mod describe;
mod direct;
mod error;
mod link;
mod module;
mod poll;
mod slots;

pub use builder::CacheBuilder;
pub use compiler::Compiler;
pub use definition::Definition;
pub use deoptimise::Deoptimised;
pub use describe::{Recorded, describe_frame};
pub use direct::call_directly;
pub use error::is_full;
pub use module::CacheModule;
pub use poll::{poll, poll_with, poll_word};
