//! From a front end's function to a [`Definition`], on any thread.

use std::fmt;

use cranelift_codegen::Context;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{self, ExternalName, GlobalValueData};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_module::{FuncId, ModuleResult};

use super::declarations::{DIRECT, FUNCTIONS};
use super::definition::Definition;
use super::{copies, direct, poll};

/// Compiles functions for one [`CacheModule`](super::CacheModule) without borrowing it, so that any number of threads can
/// do so at once. [`CacheModule::compiler`](super::CacheModule::compiler) gives one.
#[derive(Clone)]
pub struct Compiler {
    pub(super) isa: OwnedTargetIsa,
    pub(super) is_precise: bool,
    /// Whether the front end has asked for unwind information. A landing needs Cranelift to make it in any case.
    pub(super) describes_unwinding: bool,
}

impl Compiler {
    /// The target, for `FunctionBuilder::finalize` and for signatures.
    pub fn isa(&self) -> &dyn TargetIsa {
        &*self.isa
    }

    /// Compiles the function in `context` as a body of `id`, with its stack maps, descriptions and unwind information.
    /// Give the result to [`define_compiled`](super::CacheModule::define_compiled), and until then free nothing that it
    /// names: the id could go to another item.
    pub fn compile(&self, id: FuncId, context: &mut Context) -> ModuleResult<Definition> {
        self.compile_with(id, context, &mut ControlPlane::default(), |_| false)
    }

    /// `is_near` says whether a relative address is sure to reach a function.
    pub(super) fn compile_with(
        &self,
        id: FuncId,
        context: &mut Context,
        control_plane: &mut ControlPlane,
        is_near: impl Fn(FuncId) -> bool,
    ) -> ModuleResult<Definition> {
        widen_references(&mut context.func, is_near);
        if self.is_precise {
            copies::map_copies(&mut context.func);
        }
        poll::fetch_poll_words(&mut context.func);
        direct::add_spacers(&mut context.func);
        context.compile(self.isa(), control_plane)?;
        Definition::from_compiled(self, id, context)
    }
}

/// Withdraws the front end's promise that a target is near, wherever we cannot keep it: data
/// is on the heap, the host is anywhere, and a large cache outruns a relative call.
fn widen_references(function: &mut ir::Function, is_near: impl Fn(FuncId) -> bool) {
    for value in function.global_values.values_mut() {
        if let GlobalValueData::Symbol { colocated, .. } = value {
            *colocated = false;
        }
    }
    let names = function.params.user_named_funcs();
    let stays_near = |callee: &ExternalName| {
        let ExternalName::User(name) = *callee else { return false };
        match names[name].namespace {
            FUNCTIONS => is_near(FuncId::from_u32(names[name].index)),
            namespace => namespace == DIRECT,
        }
    };
    // A patchable call has only the near form. It reaches the host through a veneer.
    for callee in function.stencil.dfg.ext_funcs.values_mut().filter(|callee| !callee.patchable) {
        callee.colocated &= stays_near(&callee.name);
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler").field("target", self.isa.triple()).finish_non_exhaustive()
    }
}
