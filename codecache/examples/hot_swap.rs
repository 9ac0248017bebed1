//! Redefines a Cranelift function while continuations are parked inside it.

use std::error::Error;

use codecache::cranelift::{CacheBuilder, CacheModule};
use codecache::{Carrier, CodeCache, Config};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use cranelift_codegen::Context;
use cranelift_codegen::ir::{AbiParam, InstBuilder, Signature, types::I64};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};

type Function = extern "C" fn(*const Suspender<i64, i64>) -> i64;

/// Parks the continuation, and gives the number that it is resumed with.
extern "C" fn receive(suspender: *const Suspender<i64, i64>) -> i64 {
    // SAFETY: the code passes on the pointer that its continuation gave it.
    unsafe { &*suspender }.suspend(0)
}

/// Builds `fn(suspender) -> i64 { receive(suspender) * factor }`, for any `Module`.
fn translate(
    module: &mut impl Module,
    signature: &Signature,
    receive: FuncId,
    factor: i64,
) -> Context {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = signature.clone();
    let receive = module.declare_func_in_func(receive, &mut context.func);
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let block = builder.create_block();
    builder.append_block_params_for_function_params(block);
    builder.switch_to_block(block);
    let suspender = builder.block_params(block)[0];
    let call = builder.ins().call(receive, &[suspender]);
    let received = builder.inst_results(call)[0];
    let product = builder.ins().imul_imm_s(received, factor);
    builder.ins().return_(&[product]);
    builder.seal_all_blocks();
    builder.finalize(module.target_config());
    context
}

fn main() -> Result<(), Box<dyn Error>> {
    let cache = CodeCache::new(Config::default())?;
    // SAFETY: no continuation here borrows a thread-local.
    let stacks = unsafe { StackPool::new(cache.registry(), StackConfig::default()) }?;
    let mut builder = CacheBuilder::new(&cache, default_libcall_names())?;
    builder.symbol("receive", receive as *const u8);
    let mut module = CacheModule::new(builder);

    let mut signature = module.make_signature();
    signature.params.push(AbiParam::new(I64));
    signature.returns.push(AbiParam::new(I64));
    let receive = module.declare_function("receive", Linkage::Import, &signature)?;
    let id = module.declare_function("scale", Linkage::Export, &signature)?;
    let scale = cache.entry::<Function>();
    // SAFETY: every definition of `scale` has the entry's type, and no compiled code calls it.
    unsafe { module.set_entry(id, scale.clone()) }?;

    let mut parked = Vec::new();
    for factor in 1..=3 {
        // Defining it again is all that a hot swap takes.
        let mut context = translate(&mut module, &signature, receive, factor);
        module.define_function(id, &mut context)?;
        module.finalize_definitions()?;

        let scale = scale.clone();
        let mut call = Continuation::new(&stacks, move |suspender, _| {
            let carrier = Carrier::current().expect("continuations run on a carrier");
            scale.call(carrier, (suspender,)).expect("the function is defined")
        })?;
        assert_eq!(cache.attach(|carrier| call.resume(carrier, 0))?, Resumed::Suspended(0));
        parked.push(call);
    }
    assert_eq!(cache.reclaim()?.freed, 0, "a continuation is parked in each version");

    for (mut call, expected) in parked.into_iter().zip([14, 28, 42]) {
        let result = cache.attach(|carrier| call.resume(carrier, 14))?;
        println!("{result:?}");
        assert_eq!(result, Resumed::Returned(expected));
    }
    assert_eq!(cache.reclaim()?.freed, 2, "only the current version is left");
    Ok(())
}
