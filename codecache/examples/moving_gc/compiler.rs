//! The one guest function, compiled with Cranelift:
//!
//! ```text
//! fn gather(task) {
//!     let list = CONSTANT;
//!     while let Some(n) = receive(task) { list = cons(n, list); }
//!     sum(list) + sum(CONSTANT)
//! }
//! ```

use codecache::cranelift::{CacheBuilder, CacheModule};
use codecache::{CodeCache, Entry};
use cranelift_codegen::ir::{AbiParam, InstBuilder, MemFlagsData, Value, types::I64};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{DataId, FuncId, Linkage, Module, default_libcall_names};
use std::error::Error;

pub(crate) struct Compiler {
    module: CacheModule,
    gather: FuncId,
    /// `exit(helper, a, b)` calls `helper(a, b, its caller's frame pointer, its return address)`.
    exit: FuncId,
    constant: DataId,
}

impl Compiler {
    pub(crate) fn new(
        cache: &CodeCache,
        entry: &Entry<crate::Gather>,
    ) -> Result<Self, Box<dyn Error>> {
        let flags = [("preserve_frame_pointers", "true")];
        let mut module =
            CacheModule::new(CacheBuilder::with_flags(cache, &flags, default_libcall_names())?);
        let gather = module.declare_function("gather", Linkage::Local, &signature(&module, 1))?;
        let exit = module.declare_function("exit", Linkage::Local, &signature(&module, 3))?;
        let constant = module.declare_anonymous_data(false, false)?;
        // SAFETY: every definition of `gather` has the entry's type.
        unsafe { module.set_entry(gather, entry.clone()) };

        define(&mut module, exit, |module, builder, words| {
            let fp = builder.ins().get_frame_pointer(I64);
            let caller_fp = builder.ins().load(I64, MemFlagsData::trusted(), fp, 0);
            let return_addr = builder.ins().get_return_address(I64);
            let helper = builder.import_signature(signature(module, 4));
            let call = builder.ins().call_indirect(
                helper,
                words[0],
                &[words[1], words[2], caller_fp, return_addr],
            );
            builder.inst_results(call)[0]
        })?;
        Ok(Self { module, gather, exit, constant })
    }

    /// Replaces `gather` with a version in which `CONSTANT` is the list that `constant` gives.
    pub(crate) fn redefine(
        &mut self,
        constant: impl FnOnce() -> u64 + Send + 'static,
    ) -> Result<(), Box<dyn Error>> {
        let (exit, name) = (self.exit, self.constant);
        define(&mut self.module, self.gather, |module, builder, words| {
            let exit = module.declare_func_in_func(exit, builder.func);
            let call = |builder: &mut FunctionBuilder<'_>, helper: *const (), a, b| {
                let helper = builder.ins().iconst(I64, helper as i64);
                let call = builder.ins().call(exit, &[helper, a, b]);
                builder.inst_results(call)[0]
            };
            let word = module.declare_data_in_func(name, builder.func);
            let load_constant = |builder: &mut FunctionBuilder<'_>| {
                let address = builder.ins().symbol_value(I64, word);
                builder.ins().load(I64, MemFlagsData::trusted(), address, 0)
            };
            // This is all that the front end does for the collector.
            let list = builder.declare_var(I64);
            builder.declare_var_needs_stack_map(list);

            let [waiting, adding, done] = [(); 3].map(|()| builder.create_block());
            let first = load_constant(builder);
            builder.def_var(list, first);
            builder.ins().jump(waiting, &[]);

            builder.switch_to_block(waiting);
            let number = call(builder, crate::receive as _, words[0], words[0]);
            builder.ins().brif(number, adding, &[], done, &[]);

            builder.switch_to_block(adding);
            let tail = builder.use_var(list);
            let longer = call(builder, crate::cons as _, number, tail);
            builder.def_var(list, longer);
            builder.ins().jump(waiting, &[]);

            builder.switch_to_block(done);
            let sums =
                [builder.use_var(list), load_constant(builder)].map(|list| sum(builder, list));
            builder.ins().iadd(sums[0], sums[1])
        })?;
        self.module.definition(self.gather).expect("it was just defined").heap_word(name, constant);
        Ok(self.module.finalize_definitions()?)
    }
}

/// Emits a loop over `list`. It makes no call, and so needs no map.
fn sum(builder: &mut FunctionBuilder<'_>, list: Value) -> Value {
    let [test, step, done] = [(); 3].map(|()| builder.create_block());
    let [rest, total] = [(); 2].map(|()| builder.append_block_param(test, I64));
    let zero = builder.ins().iconst(I64, 0);
    builder.ins().jump(test, &[list.into(), zero.into()]);

    builder.switch_to_block(test);
    builder.ins().brif(rest, step, &[], done, &[]);

    builder.switch_to_block(step);
    let [head, tail] =
        [0, 8].map(|offset| builder.ins().load(I64, MemFlagsData::trusted(), rest, offset));
    let more = builder.ins().iadd(total, head);
    builder.ins().jump(test, &[tail.into(), more.into()]);

    builder.switch_to_block(done);
    total
}

fn signature(module: &CacheModule, words: usize) -> cranelift_codegen::ir::Signature {
    let mut signature = module.make_signature();
    (signature.params, signature.returns) =
        (vec![AbiParam::new(I64); words], vec![AbiParam::new(I64)]);
    signature
}

/// `body` is given the arguments, and gives the result.
fn define(
    module: &mut CacheModule,
    id: FuncId,
    body: impl FnOnce(&mut CacheModule, &mut FunctionBuilder<'_>, &[Value]) -> Value,
) -> Result<(), Box<dyn Error>> {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = module.declarations().get_function_decl(id).signature.clone();
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let words = builder.block_params(entry).to_vec();
    let result = body(module, &mut builder, &words);
    builder.ins().return_(&[result]);
    builder.seal_all_blocks();
    builder.finalize(module.target_config());
    Ok(module.define_function(id, &mut context)?)
}
