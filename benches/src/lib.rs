//! The subjects that the benchmark command's probes and the microbenchmarks both measure.

use anyhow::Result;
use codecache::cranelift::{CacheBuilder, CacheModule};
use codecache::{Carrier, CodeCache, Entry};
use continuations::{Continuation, StackConfig, StackPool, Suspender};
use corosensei::Coroutine;
use cranelift_codegen::ir::{AbiParam, InstBuilder, MemFlagsData, types};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use stackwalk::{Anchor, Registry, ReturnAddr, StackAddr};

/// Machine code that returns at once, as does any prefix of four bytes or more.
pub struct ReturningCode(Vec<u8>);

impl std::ops::Deref for ReturningCode {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// So many bytes of return instructions, and at least one instruction.
pub fn returning_code(len: usize) -> ReturningCode {
    let ret: u32 = if cfg!(target_arch = "aarch64") { 0xd65f_03c0 } else { 0xc3c3_c3c3 };
    ReturningCode(ret.to_le_bytes().into_iter().cycle().take(len.max(4)).collect())
}

/// Makes `code` the body of `entry`, and so retires the one before.
pub fn install(
    cache: &CodeCache,
    entry: &Entry<extern "C" fn()>,
    code: &ReturningCode,
) -> Result<()> {
    let mut region = cache.reserve(code.len(), 16)?;
    region.write(0, code)?;
    // SAFETY: the code returns at once.
    unsafe { cache.publish(entry, region) }?;
    Ok(())
}

/// A continuation that answers each number with the next.
pub fn tracked_counter(registry: &Registry) -> Result<Continuation<u64, u64>> {
    // SAFETY: no continuation here borrows a thread-local.
    let pool = unsafe { StackPool::new(registry, StackConfig::default()) }?;
    Ok(Continuation::new(&pool, |suspender, mut count| {
        loop {
            count = suspender.suspend(count + 1);
        }
    })?)
}

/// [`tracked_counter`] on a stack that no registry knows of.
pub fn bare_counter() -> Coroutine<u64, u64, u64> {
    Coroutine::new(|yielder, mut count| {
        loop {
            count = yielder.suspend(count + 1);
        }
    })
}

/// What a [`Descent`] calls from its youngest frame: with its context, and the youngest one's frame pointer and
/// return address.
pub type Bottom<T> = extern "C" fn(&T, StackAddr, ReturnAddr) -> !;

/// A compiled function that calls itself, and keeps a reference in a mapped slot of each frame.
pub struct Descent<T> {
    /// `descend(frames, context, reference)`. It lives as long as the module.
    pub function: unsafe extern "C" fn(u64, &T, usize) -> usize,
    _module: CacheModule,
}

impl<T> Descent<T> {
    /// Compiles it.
    pub fn new(cache: &CodeCache, bottom: Bottom<T>) -> Result<Self> {
        let flags = [("preserve_frame_pointers", "true")];
        let mut builder = CacheBuilder::with_flags(cache, &flags, default_libcall_names())?;
        builder.unanchored_symbol("park", bottom as *const u8);
        let mut module = CacheModule::new(builder);
        let id = define_descend(&mut module)?;
        let code = module.get_finalized_function(id);
        // SAFETY: this is the signature that it was compiled with.
        let function = unsafe {
            std::mem::transmute::<*const u8, unsafe extern "C" fn(u64, &T, usize) -> usize>(code)
        };
        Ok(Self { function, _module: module })
    }
}

/// Continuations parked inside compiled code, which both walkers can find.
pub struct ParkedStacks {
    // First, so that the frames go before their code.
    continuations: Vec<Continuation<(), ()>>,
    _descent: Descent<Suspender<(), ()>>,
}

impl ParkedStacks {
    /// Parks `count` continuations, in each of which the precise walker finds `frames` frames.
    pub fn new(cache: &CodeCache, carrier: Carrier, count: usize, frames: u32) -> Result<Self> {
        let descent = Descent::new(cache, park)?;
        let descend = descent.function;
        // SAFETY: nothing outside these stacks points into them.
        let config = unsafe { StackConfig::default().size(64 << 10).discard_on_drop() };
        // SAFETY: no continuation here borrows a thread-local.
        let pool = unsafe { StackPool::new(cache.registry(), config) }?;
        let body = move |suspender: &Suspender<(), ()>, ()| {
            // SAFETY: a continuation runs on a carrier, and the module outlives it.
            _ = unsafe { descend(frames.into(), suspender, 0) }
        };
        let continuations: Result<_, _> =
            (0..count).map(|_| Continuation::new(&pool, body)).collect();
        let mut parked = Self { continuations: continuations?, _descent: descent };
        parked.run_each(carrier);
        Ok(parked)
    }

    /// Resumes each until it parks again, which leaves it dirty.
    pub fn run_each(&mut self, carrier: Carrier) {
        for continuation in &mut self.continuations {
            continuation.resume(carrier, ());
        }
    }
}

/// The last of its calls serves as the exit stub: it passes its caller's frame to `park`.
fn define_descend(module: &mut CacheModule) -> Result<FuncId> {
    let signature = |words| {
        let mut signature = module.make_signature();
        signature.params = vec![AbiParam::new(types::I64); words];
        signature
    };
    let (mut descend_signature, park_signature) = (signature(3), signature(3));
    descend_signature.returns.push(AbiParam::new(types::I64));
    let id = module.declare_anonymous_function(&descend_signature)?;
    let park = module.declare_function("park", Linkage::Import, &park_signature)?;

    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = descend_signature;
    let [descend, park] = [id, park].map(|id| module.declare_func_in_func(id, &mut context.func));
    let mut builder = FunctionBuilder::new(&mut context.func, &mut scratch);
    let [entry, deeper, bottom] = [(); 3].map(|()| builder.create_block());

    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let [depth, suspender, reference] = [0, 1, 2].map(|index| builder.block_params(entry)[index]);
    builder.declare_value_needs_stack_map(reference);
    builder.ins().brif(depth, deeper, &[], bottom, &[]);

    builder.switch_to_block(deeper);
    let one = builder.ins().iconst(types::I64, 1);
    let depth = builder.ins().isub(depth, one);
    builder.ins().call(descend, &[depth, suspender, reference]);
    builder.ins().return_(&[reference]);

    builder.switch_to_block(bottom);
    let fp = builder.ins().get_frame_pointer(types::I64);
    let caller_fp = builder.ins().load(types::I64, MemFlagsData::trusted(), fp, 0);
    let return_addr = builder.ins().get_return_address(types::I64);
    builder.ins().call(park, &[suspender, caller_fp, return_addr]);
    builder.ins().return_(&[reference]);

    builder.seal_all_blocks();
    builder.finalize(module.target_config());
    module.define_function(id, &mut context)?;
    module.finalize_definitions()?;
    Ok(id)
}

extern "C" fn park(suspender: &Suspender<(), ()>, fp: StackAddr, return_addr: ReturnAddr) -> ! {
    let anchor = Anchor::exit(fp, return_addr);
    // SAFETY: we run on the suspender's stack, and this frame lasts until that is discarded.
    unsafe { suspender.anchors().push(&anchor) };
    loop {
        suspender.suspend(());
    }
}
