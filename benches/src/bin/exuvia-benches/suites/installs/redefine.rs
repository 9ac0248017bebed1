//! The twin of `peers/cranelift_jit`.

use anyhow::{Result, ensure};
use codecache::cranelift::{CacheBuilder, CacheModule};
use codecache::{CodeCache, Config};
use cranelift_codegen::ir::{AbiParam, InstBuilder, types};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{Module, default_libcall_names};

/// The cache has its default settings, so it reclaims unasked.
pub(super) fn run(times: u32) -> Result<()> {
    let cache = CodeCache::new(Config::default())?;
    let mut module = CacheModule::new(CacheBuilder::new(&cache, default_libcall_names())?);
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    let mut signature = module.make_signature();
    signature.returns.push(AbiParam::new(types::I64));
    let id = module.declare_anonymous_function(&signature)?;

    let mut sum = 0;
    cache.attach(|_| -> Result<()> {
        for version in 0..i64::from(times) {
            context.func.signature = signature.clone();
            let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
            let block = builder.create_block();
            builder.switch_to_block(block);
            let value = builder.ins().iconst(types::I64, version);
            builder.ins().return_(&[value]);
            builder.seal_all_blocks();
            builder.finalize(module.target_config());
            module.define_function(id, &mut context)?;
            module.clear_context(&mut context);
            module.finalize_definitions()?;

            let code = module.get_finalized_function(id);
            // SAFETY: this is the signature that it was compiled with, and we are a carrier.
            sum += unsafe { std::mem::transmute::<*const u8, extern "C" fn() -> i64>(code) }();
        }
        Ok(())
    })??;
    ensure!(cache.stats().retired + 1 >= times.into(), "each definition retires the one before");
    println!("{sum}");
    Ok(())
}
