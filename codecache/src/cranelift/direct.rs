//! Direct calls: each is a [call site](crate::Region::call_site) that follows its callee's entry.
//!
//! On x86-64 a site can be patched only if its displacement lies within eight aligned bytes, and Cranelift cannot be
//! asked for that. So a *spacer* follows each call: a patchable call that changes no register, and becomes a no-op. Only
//! the register allocator's moves come between the two, and those run at any address. A call that is badly placed moves,
//! with them, to the other side of its spacer.

use std::collections::BTreeSet;

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    ExtFuncData, ExternalName, FuncRef, Function, Inst, InstBuilder, InstructionData, Signature,
    UserExternalName, Value,
};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::FunctionBuilder;
use cranelift_module::{ModuleReloc, ModuleRelocTarget};

use super::arch::{CALL_RELOCATION_OFFSET, SPACER};
use super::declarations::{DIRECT, FUNCTIONS, SPACERS};
use crate::arch::Branch;

/// Emits a call that goes straight to the current body of `callee`, with no stub on the way. The cache patches it
/// whenever `callee` is redefined, retired or evicted, which makes each of those dearer. An import is called as usual.
/// It costs 16 bytes of code, and a system call for each redefinition.
pub fn call_directly(builder: &mut FunctionBuilder<'_>, callee: FuncRef, args: &[Value]) -> Inst {
    let callee = match user_name(builder.func, callee) {
        Some(&UserExternalName { namespace: FUNCTIONS, index }) => {
            let name =
                builder.func.declare_imported_user_function(UserExternalName::new(DIRECT, index));
            let (name, signature) =
                (ExternalName::User(name), builder.func.dfg.ext_funcs[callee].signature);
            builder.import_function(ExtFuncData {
                name,
                signature,
                colocated: true,
                patchable: false,
            })
        }
        _ => callee,
    };
    builder.ins().call(callee, args)
}

fn user_name(function: &Function, callee: FuncRef) -> Option<&UserExternalName> {
    let ExternalName::User(name) = function.dfg.ext_funcs[callee].name else { return None };
    Some(&function.params.user_named_funcs()[name])
}

pub(super) fn add_spacers(function: &mut Function) {
    let uses = |it| function.params.user_named_funcs().values().any(|name| name.namespace == it);
    if SPACER.is_empty() || !uses(DIRECT) || uses(SPACERS) {
        return;
    }
    let name = function.declare_imported_user_function(UserExternalName::new(SPACERS, 0));
    let (name, signature) = (
        ExternalName::User(name),
        function.import_signature(Signature::new(CallConv::PreserveAll)),
    );
    let spacer =
        function.import_function(ExtFuncData { name, signature, colocated: true, patchable: true });

    let is_direct = |&inst: &Inst| match function.dfg.insts[inst] {
        InstructionData::Call { func_ref, .. } => {
            user_name(function, func_ref).is_some_and(|name| name.namespace == DIRECT)
        }
        _ => false,
    };
    let insts = function.layout.blocks().flat_map(|block| function.layout.block_insts(block));
    for call in Vec::from_iter(insts.filter(is_direct)) {
        let mut cursor = FuncCursor::new(function).after_inst(call);
        cursor.use_srcloc(call);
        cursor.ins().call(spacer, &[]);
    }
}

/// The calls that are not where Cranelift reports them, by the offsets at which it says that they end.
#[derive(Default)]
pub(super) struct MovedCalls {
    /// Those that have changed places with their spacers.
    moved: BTreeSet<usize>,
    /// Those that are calls no more.
    spacers: BTreeSet<usize>,
}

impl MovedCalls {
    /// Turns the spacers of `code` into no-ops, and moves the calls that need it. `relocs` are in order.
    pub(super) fn align(code: &mut [u8], relocs: &mut Vec<ModuleReloc>) -> Self {
        let is_spacer = |reloc: &ModuleReloc| {
            matches!(reloc.name, ModuleRelocTarget::User { namespace: SPACERS, .. })
        };
        let Self { mut moved, mut spacers } = Self::default();
        for index in 1..relocs.len() {
            if is_spacer(&relocs[index]) {
                let [call, spacer] = [index - 1, index].map(|it| call_offset(&relocs[it]));
                let both = &mut code[call..spacer + SPACER.len()];
                both[spacer - call..].copy_from_slice(SPACER);
                spacers.insert(spacer + SPACER.len());
                if Branch::decode(both, call).is_err() {
                    both.rotate_right(SPACER.len());
                    relocs[index - 1].offset += SPACER.len() as u32;
                    moved.insert(call + Branch::LEN);
                }
            }
        }
        relocs.retain(|reloc| !is_spacer(reloc));
        Self { moved, spacers }
    }

    /// Where a call now ends, unless it was a spacer.
    pub(super) fn return_offset(&self, reported: usize) -> Option<usize> {
        let shift = if self.moved.contains(&reported) { SPACER.len() } else { 0 };
        (!self.spacers.contains(&reported)).then_some(reported + shift)
    }
}

/// Where the call that has `reloc` begins.
pub(super) fn call_offset(reloc: &ModuleReloc) -> usize {
    reloc.offset as usize - CALL_RELOCATION_OFFSET
}
