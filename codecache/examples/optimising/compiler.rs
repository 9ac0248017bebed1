//! The optimising compiler. It has three functions to compile, and folds the global `RATE` into one of them:
//!
//! ```text
//! fn run(task) { gather(task) }
//!
//! fn gather(task) {
//!     let list = CONSTANT;
//!     while let Some(n) = receive(task) { list = cons(n * RATE, list); }
//!     sum(list)
//! }
//!
//! fn sum(list) { let total = 0; for n in list { total += n; } total }
//! ```

use std::error::Error;

use codecache::cranelift::{
    CacheBuilder, CacheModule, Recorded, call_directly, describe_frame, poll,
};
use codecache::{CodeCache, Entry};
use cranelift_codegen::Context;
use cranelift_codegen::ir::{AbiParam, InstBuilder, MemFlagsData, Value, types::I64};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{DataId, FuncId, Linkage, Module, default_libcall_names};

use crate::interpreter::{self, AFTER_CONS, AFTER_RECEIVE, AFTER_SUM};
use crate::registers::{self, Ballast};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

pub(crate) struct Compiler {
    module: CacheModule,
    gather: FuncId,
    sum: FuncId,
    receive: FuncId,
    cons: FuncId,
    constant: DataId,
}

impl Compiler {
    /// Compiles the two functions that assume nothing.
    pub(crate) fn new(cache: &CodeCache, entry: &Entry<crate::Run>) -> Result<Self> {
        let mut builder = CacheBuilder::new(cache, default_libcall_names())?;
        builder.symbol("receive", crate::receive as _).symbol("cons", crate::cons as _);
        let mut module = CacheModule::new(builder);
        let mut declare = |name, linkage, words| {
            let mut signature = module.make_signature();
            signature.params = vec![AbiParam::new(I64); words];
            signature.returns = vec![AbiParam::new(I64)];
            module.declare_function(name, linkage, &signature).map_err(Box::<dyn Error>::from)
        };
        let [run, gather, sum] = ["run", "gather", "sum"].map(|it| declare(it, Linkage::Local, 1));
        let (run, gather, sum) = (run?, gather?, sum?);
        let (receive, cons) =
            (declare("receive", Linkage::Import, 1)?, declare("cons", Linkage::Import, 2)?);
        let constant = module.declare_anonymous_data(false, false)?;
        // SAFETY: `run` has the entry's type, and the interpreter gives what `gather` would have.
        unsafe { module.set_entry(run, entry.clone()) }?;

        let mut context = build(&mut module, run, |module, builder, task| {
            let gather = module.declare_func_in_func(gather, builder.func);
            let ballast = Ballast::load(builder, registers::OF_CALLER);
            let call = call_directly(builder, gather, &[task]);
            Ok(ballast.check(builder, builder.inst_results(call)[0]))
        })?;
        module.define_function(run, &mut context)?;
        registers::assert_all_are_saved(&context);

        let mut context = build(&mut module, sum, |_, builder, list| Ok(emit_sum(builder, list)))?;
        module.define_function(sum, &mut context)?;
        Ok(Self { module, gather, sum, receive, cons, constant })
    }

    /// The entry of `gather`, all of whose versions have assumed a rate.
    pub(crate) fn speculative(&self) -> &Entry {
        self.module.entry(self.gather)
    }

    /// Replaces `gather` with a version for this `rate`, in which `CONSTANT` is the list that `constant` gives.
    pub(crate) fn optimise(
        &mut self,
        rate: i64,
        constant: impl FnOnce() -> u64 + Send + 'static,
    ) -> Result {
        let (callees, name) = ([self.receive, self.cons, self.sum], self.constant);
        let mut context = build(&mut self.module, self.gather, |module, builder, task| {
            let [receive, cons, sum] =
                callees.map(|id| module.declare_func_in_func(id, builder.func));
            let ballast = Ballast::load(builder, registers::OF_CALLEE);
            let list = builder.declare_var(I64);
            builder.declare_var_needs_stack_map(list);
            let word = module.declare_data_in_func(name, builder.func);
            let word = builder.ins().symbol_value(I64, word);
            let first = builder.ins().load(I64, MemFlagsData::trusted(), word, 0);
            builder.def_var(list, first);
            let [waiting, adding, done] = [(); 3].map(|()| builder.create_block());
            builder.ins().jump(waiting, &[]);

            builder.switch_to_block(waiting);
            let state = [Recorded::Value(task), Recorded::Reference(builder.use_var(list))];
            let call = builder.ins().call(receive, &[task]);
            describe_frame(builder, call, AFTER_RECEIVE, &state)?;
            let number = builder.inst_results(call)[0];
            builder.ins().brif(number, adding, &[], done, &[]);

            builder.switch_to_block(adding);
            let (head, tail) = (builder.ins().imul_imm_s(number, rate), builder.use_var(list));
            let call = builder.ins().call(cons, &[head, tail]);
            describe_frame(builder, call, AFTER_CONS, &[Recorded::Value(task)])?;
            builder.def_var(list, builder.inst_results(call)[0]);
            builder.ins().jump(waiting, &[]);

            builder.switch_to_block(done);
            let list = builder.use_var(list);
            let call = call_directly(builder, sum, &[list]);
            describe_frame(builder, call, AFTER_SUM, &[])?;
            Ok(ballast.check(builder, builder.inst_results(call)[0]))
        })?;

        // A real runtime would go on with other work meanwhile.
        let (compiler, id) = (self.module.compiler(), self.gather);
        let compile = move || {
            let compiled = compiler.compile(id, &mut context).map_err(|error| error.to_string());
            compiled.inspect(|_| registers::assert_all_are_saved(&context))
        };
        let compiled = codecache::stackwalk::blocking(|| std::thread::spawn(compile).join());
        let definition = self.module.define_compiled(compiled.expect("it does not panic")?)?;
        definition.heap_word(name, constant).on_deoptimisation(interpreter::finish_gather)?;
        Ok(self.module.finalize_definitions()?)
    }
}

/// A list may be long, so the loop polls.
fn emit_sum(builder: &mut FunctionBuilder<'_>, list: Value) -> Value {
    let [test, step, done] = [(); 3].map(|()| builder.create_block());
    let [rest, total] = [(); 2].map(|()| builder.append_block_param(test, I64));
    builder.declare_value_needs_stack_map(rest);
    let zero = builder.ins().iconst(I64, 0);
    builder.ins().jump(test, &[list.into(), zero.into()]);

    builder.switch_to_block(test);
    builder.ins().brif(rest, step, &[], done, &[]);

    builder.switch_to_block(step);
    poll(builder);
    let [head, tail] =
        [0, 8].map(|offset| builder.ins().load(I64, MemFlagsData::trusted(), rest, offset));
    let more = builder.ins().iadd(total, head);
    builder.ins().jump(test, &[tail.into(), more.into()]);

    builder.switch_to_block(done);
    total
}

/// `body` is given the argument, and gives the result.
fn build(
    module: &mut CacheModule,
    id: FuncId,
    body: impl FnOnce(&mut CacheModule, &mut FunctionBuilder<'_>, Value) -> Result<Value>,
) -> Result<Context> {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = module.declarations().get_function_decl(id).signature.clone();
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let argument = builder.block_params(entry)[0];
    let result = body(module, &mut builder, argument)?;
    builder.ins().return_(&[result]);
    builder.seal_all_blocks();
    builder.finalize(module.target_config());
    Ok(context)
}
