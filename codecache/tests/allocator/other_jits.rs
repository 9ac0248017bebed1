//! JITs with allocators of their own, whose memory is handed over while a thread and a fiber are inside it.

use crate::support::*;
use cranelift_codegen::ir::{AbiParam, InstBuilder, MemFlagsData, types::I64};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_jit::{
    BranchProtection, JITBuilder, JITMemoryKind, JITMemoryProvider, JITModule, SystemMemoryProvider,
};
use cranelift_module::{DataDescription, Module, ModuleResult, default_libcall_names};
use dynasmrt::{AssemblyOffset, DynasmApi};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

/// A function that [calls back](call_back), with all that it needs.
struct Compiled {
    function: usize,
    memory: Vec<Range<usize>>,
    free: Box<dyn FnOnce() + Send>,
}

fn by_dynasm() -> Compiled {
    #[cfg(target_arch = "x86_64")]
    let mut assembler = dynasmrt::x64::Assembler::new().unwrap();
    #[cfg(target_arch = "aarch64")]
    let mut assembler = dynasmrt::aarch64::Assembler::new().unwrap();
    calling_back().into_iter().for_each(|byte| assembler.push(byte));
    let buffer = assembler.finalize().unwrap();
    let function = buffer.ptr(AssemblyOffset(0)).expose_provenance();
    let memory = function..function + buffer.len();
    Compiled { function, memory: vec![memory], free: Box::new(move || drop(buffer)) }
}

/// cranelift-jit's own allocator, with a note of what it gives out.
struct Noting(SystemMemoryProvider, Arc<Mutex<Vec<Range<usize>>>>);

impl JITMemoryProvider for Noting {
    fn allocate(
        &mut self,
        size: usize,
        align: u64,
        kind: JITMemoryKind,
    ) -> std::io::Result<*mut u8> {
        let start = self.0.allocate(size, align, kind)?;
        self.1
            .lock()
            .unwrap()
            .extend(Some(start.addr()..start.addr() + size).filter(|it| !it.is_empty()));
        Ok(start)
    }

    unsafe fn free_memory(&mut self) {
        // SAFETY: the contracts are the same.
        unsafe { self.0.free_memory() }
    }

    fn finalize(&mut self, protection: BranchProtection) -> ModuleResult<()> {
        self.0.finalize(protection)
    }
}

/// After the callback, the function writes to a data object, to which nothing on its stack has led until then.
fn by_cranelift_jit() -> Compiled {
    let (mut builder, memory) = (JITBuilder::new(default_libcall_names()).unwrap(), Arc::default());
    builder.memory_provider(Box::new(Noting(SystemMemoryProvider::new(), Arc::clone(&memory))));
    let (mut module, mut zeros) = (JITModule::new(builder), DataDescription::new());
    let data = module.declare_anonymous_data(true, false).unwrap();
    zeros.define_zeroinit(8);
    module.define_data(data, &zeros).unwrap();

    let (mut context, mut callback, mut scratch) =
        (module.make_context(), module.make_signature(), FunctionBuilderContext::new());
    context.func.signature.params = vec![AbiParam::new(I64); 2];
    callback.params.push(AbiParam::new(I64));
    let id = module.declare_anonymous_function(&context.func.signature).unwrap();
    let data = module.declare_data_in_func(data, &mut context.func);
    let mut code = FunctionBuilder::new(&mut context.func, &mut scratch);
    let (block, callback) = (code.create_block(), code.import_signature(callback));
    code.append_block_params_for_function_params(block);
    code.switch_to_block(block);
    let [argument, callee] = [0, 1].map(|it| code.block_params(block)[it]);
    code.ins().call_indirect(callback, callee, &[argument]);
    let address = code.ins().symbol_value(I64, data);
    code.ins().store(MemFlagsData::new(), argument, address, 0);
    code.ins().return_(&[]);
    code.seal_all_blocks();
    code.finalize(module.target_config());
    module.define_function(id, &mut context).unwrap();
    module.finalize_definitions().unwrap();

    let (function, memory) =
        (module.get_finalized_function(id).expose_provenance(), memory.lock().unwrap().clone());
    assert_eq!(memory.len(), 2);
    // SAFETY: whether anything still runs the module is what the tests are about.
    Compiled { function, memory, free: Box::new(move || unsafe { module.free_memory() }) }
}

/// Has `free` dispose of the code while it is in use, and gives whether it had gone by then and once it was not.
fn replace_in_use(compile: fn() -> Compiled, free: fn(&CodeCache, Compiled)) -> [bool; 2] {
    let (cache, is_freed) = (cache(), Arc::new(AtomicBool::new(false)));
    let (waiter, mut fiber) = elsewhere(|| {
        let (Compiled { function, memory, free: inner }, is_freed) = (compile(), is_freed.clone());
        let waiter = Waiter::new(move |wait| call_back(function, &mut || wait()));
        let mut fiber = Fiber::new(Some(&cache), move |park| call_back(function, &mut || park()));
        assert!(!fiber.resume());
        let noted = move || _ = (inner(), is_freed.store(true, SeqCst));
        free(&cache, Compiled { function, memory, free: Box::new(noted) });
        // Before anything else can be mapped there.
        if cache.stats().installed == 0 {
            fiber.resume();
        }
        (waiter, fiber)
    });
    let has_gone = || on_clean_stack(|| cache.reclaim()).map(|_| is_freed.load(SeqCst)).unwrap();
    let under_both = has_gone();
    drop(waiter);
    let under_the_fiber = has_gone();
    elsewhere(move || assert!(fiber.resume()));
    [under_both || under_the_fiber, has_gone()]
}

fn at_once(_: &CodeCache, code: Compiled) {
    (code.free)();
}

#[test]
fn dynasm_buffer_is_unmapped_once_nothing_is_inside() {
    fn later(cache: &CodeCache, Compiled { memory, free, .. }: Compiled) {
        cache.free_later(memory[0].start as *const u8, memory[0].len(), free).unwrap();
    }
    in_own_process(|| assert_eq!(replace_in_use(by_dynasm, later), [false, true]));
}

#[test]
fn dynasm_buffer_that_is_dropped_at_once_crashes() {
    testkit::faults(&[], || _ = replace_in_use(by_dynasm, at_once));
}

#[test]
fn cranelift_jit_module_is_freed_once_nothing_is_inside() {
    fn later(cache: &CodeCache, Compiled { memory, free, .. }: Compiled) {
        let ranges =
            Vec::from_iter(memory.iter().map(|it| it.start as *const u8..it.end as *const u8));
        // SAFETY: there is no symbol.
        assert!(cache.retire(unsafe { cache.adopt(&ranges, None, free) }.unwrap()));
    }
    in_own_process(|| assert_eq!(replace_in_use(by_cranelift_jit, later), [false, true]));
}

#[test]
fn cranelift_jit_module_that_is_freed_at_once_crashes() {
    testkit::faults(&[], || _ = replace_in_use(by_cranelift_jit, at_once));
}
