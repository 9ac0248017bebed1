//! N times: compile a new version of a function, and call it. `JITModule` can neither redefine nor
//! free one function, so each version is a new function that stays.
//! Usage: cranelift-jit-peer N

use std::error::Error;

use cranelift_codegen::ir::{AbiParam, InstBuilder, types};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{Module, default_libcall_names};

fn main() -> Result<(), Box<dyn Error>> {
    let times: i64 = std::env::args().nth(1).ok_or("usage: cranelift-jit-peer N")?.parse()?;
    let mut module = JITModule::new(JITBuilder::new(default_libcall_names())?);
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    let mut signature = module.make_signature();
    signature.returns.push(AbiParam::new(types::I64));

    let mut sum = 0;
    for version in 0..times {
        let id = module.declare_anonymous_function(&signature)?;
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
        // SAFETY: this is the signature that it was compiled with.
        sum += unsafe { std::mem::transmute::<*const u8, extern "C" fn() -> i64>(code) }();
    }
    println!("{sum}");
    Ok(())
}
