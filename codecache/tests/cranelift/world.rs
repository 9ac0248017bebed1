//! A cache, a module and a tiny front end. Every function takes and returns one `i64`.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use codecache::cranelift::{CacheBuilder, CacheModule};
use codecache::stackwalk::{Carrier, Stack, StackAddr, StackBounds};
use codecache::{Body, BodyId, CodeCache, Config, Observer, Walker};
use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, Yielder};
use cranelift_codegen::Context;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    AbiParam, FuncRef, Inst, InstBuilder, MemFlagsData, Signature, Type, Value,
};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{
    DataDescription, DataId, FuncId, FuncOrDataId, Linkage, Module, default_libcall_names,
};
use parking_lot::Mutex;

pub(crate) type Function = extern "C-unwind" fn(i64) -> i64;

/// The names of the bodies that the cache holds. A keeper has none, and shows as `data`.
#[derive(Default)]
struct Census(Mutex<BTreeMap<BodyId, String>>);

impl Observer for Census {
    fn installed(&self, body: &Body) {
        let name = body.symbol.as_ref().map_or("data", |symbol| &symbol.name);
        self.0.lock().insert(body.location.body, name.to_owned());
    }

    fn freeing(&self, bodies: &[Body]) {
        for body in bodies {
            self.0.lock().remove(&body.location.body).expect("only an installed body is freed");
        }
    }
}

pub(crate) struct World {
    pub(crate) cache: CodeCache,
    census: Arc<Census>,
}

impl World {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn precise() -> Self {
        Self::with(|config| config.walker = Walker::Precise)
    }

    pub(crate) fn with(configure: impl FnOnce(&mut Config)) -> Self {
        let (mut config, census) = (Config::default(), Arc::<Census>::default());
        config.observers.push(census.clone());
        configure(&mut config);
        Self { cache: CodeCache::new(config).unwrap(), census }
    }

    /// It knows the host function `park`, which takes the argument of a [`Parked`] call.
    pub(crate) fn builder(&self) -> CacheBuilder {
        let mut builder = CacheBuilder::new(&self.cache, default_libcall_names()).unwrap();
        builder.symbol("park", park as *const u8);
        builder
    }

    pub(crate) fn module(&self) -> CacheModule {
        CacheModule::new(self.builder())
    }

    pub(crate) fn call(&self, address: *const u8, argument: i64) -> i64 {
        self.cache.attach(|_| as_function(address)(argument)).unwrap()
    }

    /// Runs one cycle and names what is left, in order.
    pub(crate) fn survivors(&self) -> Vec<String> {
        self.cache.reclaim().unwrap();
        let mut names: Vec<_> = self.census.0.lock().values().cloned().collect();
        names.sort();
        names
    }

    /// Calls `name` on a coroutine, and leaves it inside `park`.
    pub(crate) fn park_in(&self, module: &CacheModule, name: &str) -> Parked {
        self.park_with(module, name, ())
    }

    /// The same, with `local` held in a frame older than the call.
    pub(crate) fn park_with(
        &self,
        module: &CacheModule,
        name: &str,
        local: impl Sized + 'static,
    ) -> Parked {
        let Some(FuncOrDataId::Func(id)) = module.get_name(name) else { panic!("no `{name}`") };
        // Not by its stub, whose address might or might not linger on the stack and keep it.
        let function = as_function(ptr::with_exposed_provenance(module.entry(id).cell().load().0));
        let memory = DefaultStack::new(256 << 10).unwrap();
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: `Parked` drops the registration before the memory.
        let stack = unsafe { self.cache.registry().register_stack(StackBounds { low, high }) };
        let coroutine = Coroutine::with_stack(memory, move |yielder: &Yielder<(), ()>, ()| {
            let _local = local;
            function(ptr::from_ref(yielder).expose_provenance() as i64)
        });
        let mut parked = Parked { stack: stack.unwrap(), coroutine, cache: self.cache.clone() };
        assert_eq!(parked.resume(), None, "the function did not call `park`");
        parked
    }
}

pub(crate) fn as_function(address: *const u8) -> Function {
    // SAFETY: every function in these tests has this signature.
    unsafe { std::mem::transmute(address) }
}

pub(crate) extern "C-unwind" fn park(yielder: *const Yielder<(), ()>) -> i64 {
    // SAFETY: compiled code passes on the argument that `park_with` gave it.
    Carrier::current().unwrap().suspending(|| unsafe { &*yielder }.suspend(()));
    0
}

pub(crate) struct Parked {
    stack: Stack,
    coroutine: Coroutine<(), (), i64>,
    cache: CodeCache,
}

impl Parked {
    /// The function's result, or none if it parked again.
    pub(crate) fn resume(&mut self) -> Option<i64> {
        self.mounted(|coroutine| coroutine.resume(()).as_return())
    }

    pub(crate) fn unwind(mut self) {
        self.mounted(Coroutine::force_unwind);
    }

    fn mounted<R>(&mut self, switch: impl FnOnce(&mut Coroutine<(), (), i64>) -> R) -> R {
        let on_carrier = |carrier: Carrier| {
            // SAFETY: the coroutine runs only here, and suspends only through `park`.
            let mounted = unsafe { carrier.mount(&mut self.stack) };
            let result = switch(&mut self.coroutine);
            if self.coroutine.done() {
                mounted.finish()
            } else {
                mounted.unmount()
            }
            result
        };
        self.cache.attach(on_carrier).unwrap()
    }
}

impl Drop for Parked {
    /// After a failed assertion, unwinding through compiled frames would abort and hide it.
    fn drop(&mut self) {
        // SAFETY: nothing on the stack needs its destructor for soundness.
        unsafe { self.coroutine.force_reset() }
    }
}

pub(crate) fn signature(module: &impl Module) -> Signature {
    let mut signature = module.make_signature();
    signature.params.push(AbiParam::new(I64));
    signature.returns.push(AbiParam::new(I64));
    signature
}

/// The same, with these parameters and results.
pub(crate) fn signature_of(module: &impl Module, params: &[Type], returns: &[Type]) -> Signature {
    let mut signature = module.make_signature();
    signature.params.extend(params.iter().copied().map(AbiParam::new));
    signature.returns.extend(returns.iter().copied().map(AbiParam::new));
    signature
}

pub(crate) fn declare(module: &mut impl Module, name: &str) -> FuncId {
    module.declare_function(name, Linkage::Local, &signature(module)).unwrap()
}

pub(crate) fn import(module: &mut impl Module, name: &str) -> FuncId {
    module.declare_function(name, Linkage::Import, &signature(module)).unwrap()
}

/// Defines `id` to return what `body` makes of the argument.
pub(crate) fn define(
    module: &mut dyn Module,
    id: FuncId,
    body: impl FnOnce(&mut Code, Value) -> Value,
) -> Context {
    define_with_results(module, id, |code, argument| {
        let result = body(code, argument);
        vec![result; code.builder.func.signature.returns.len()]
    })
}

pub(crate) fn define_with_results(
    module: &mut dyn Module,
    id: FuncId,
    body: impl FnOnce(&mut Code, Value) -> Vec<Value>,
) -> Context {
    let mut context = build(module, id, body);
    module.define_function(id, &mut context).unwrap();
    context
}

/// Gives the function, and does not compile it.
pub(crate) fn build(
    module: &mut dyn Module,
    id: FuncId,
    body: impl FnOnce(&mut Code, Value) -> Vec<Value>,
) -> Context {
    let (mut context, mut scratch) = (module.make_context(), FunctionBuilderContext::new());
    context.func.signature = module.declarations().get_function_decl(id).signature.clone();
    let mut code = Code { builder: FunctionBuilder::new(&mut context.func, &mut scratch), module };
    let block = code.builder.create_block();
    code.builder.append_block_params_for_function_params(block);
    code.builder.switch_to_block(block);
    let argument = code.builder.block_params(block)[0];
    let results = body(&mut code, argument);
    code.builder.ins().return_(&results);
    code.builder.seal_all_blocks();
    code.builder.finalize(code.module.target_config());
    context
}

pub(crate) fn define_constant(module: &mut dyn Module, id: FuncId, value: i64) {
    define(module, id, |code, _| code.constant(value));
}

/// Declares and defines a writable object that holds `value`.
pub(crate) fn define_word(module: &mut impl Module, name: &str, value: i64) -> DataId {
    let id = module.declare_data(name, Linkage::Local, true, false).unwrap();
    let mut description = DataDescription::new();
    description.define(value.to_ne_bytes().into());
    module.define_data(id, &description).unwrap();
    id
}

/// Declares and defines an object that holds the address of `function`.
pub(crate) fn define_table(module: &mut impl Module, name: &str, function: FuncId) -> DataId {
    let id = module.declare_data(name, Linkage::Local, false, false).unwrap();
    let mut description = DataDescription::new();
    description.define_zeroinit(8);
    let function = module.declare_func_in_data(function, &mut description);
    description.write_function_addr(0, function);
    module.define_data(id, &description).unwrap();
    id
}

pub(crate) struct Code<'a> {
    pub(crate) builder: FunctionBuilder<'a>,
    pub(crate) module: &'a mut dyn Module,
}

impl Code<'_> {
    pub(crate) fn constant(&mut self, value: i64) -> Value {
        self.builder.ins().iconst(I64, value)
    }

    pub(crate) fn add(&mut self, left: Value, right: Value) -> Value {
        self.builder.ins().iadd(left, right)
    }

    pub(crate) fn load(&mut self, address: Value) -> Value {
        self.builder.ins().load(I64, MemFlagsData::trusted(), address, 0)
    }

    pub(crate) fn function(&mut self, id: FuncId) -> FuncRef {
        self.module.declare_func_in_func(id, self.builder.func)
    }

    pub(crate) fn call(&mut self, id: FuncId, argument: Value) -> Value {
        let callee = self.function(id);
        let call = self.builder.ins().call(callee, &[argument]);
        self.builder.inst_results(call)[0]
    }

    /// Gives the call itself, and not its result.
    pub(crate) fn call_with(&mut self, id: FuncId, arguments: &[Value]) -> Inst {
        let callee = self.function(id);
        self.builder.ins().call(callee, arguments)
    }

    pub(crate) fn result(&self, call: Inst) -> Value {
        self.builder.inst_results(call)[0]
    }

    pub(crate) fn call_address(&mut self, address: Value, argument: Value) -> Value {
        let signature = self.builder.import_signature(signature(&self.module));
        let call = self.builder.ins().call_indirect(signature, address, &[argument]);
        self.builder.inst_results(call)[0]
    }

    pub(crate) fn function_address(&mut self, id: FuncId) -> Value {
        let function = self.function(id);
        self.builder.ins().func_addr(I64, function)
    }

    pub(crate) fn data_address(&mut self, id: DataId) -> Value {
        let symbol = self.module.declare_data_in_func(id, self.builder.func);
        self.builder.ins().symbol_value(I64, symbol)
    }

    /// Returns `result` at once if `value` is zero.
    pub(crate) fn return_if_zero(&mut self, value: Value, result: i64) {
        let (zero, other) = (self.builder.create_block(), self.builder.create_block());
        self.builder.ins().brif(value, other, &[], zero, &[]);
        self.builder.switch_to_block(zero);
        let result = self.constant(result);
        self.builder.ins().return_(&[result]);
        self.builder.switch_to_block(other);
    }
}

/// Defines `even` and `odd`, each of which calls the other.
pub(crate) fn define_even_and_odd(module: &mut impl Module) -> [FuncId; 2] {
    let (even, odd) = (declare(module, "even"), declare(module, "odd"));
    for (id, other, at_zero) in [(even, odd, 1), (odd, even, 0)] {
        define(module, id, |code, n| {
            code.return_if_zero(n, at_zero);
            let less = code.builder.ins().iadd_imm_s(n, -1);
            code.call(other, less)
        });
    }
    [even, odd]
}
