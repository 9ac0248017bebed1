//! The JIT: when functions get bodies, and how they lose them.
//!
//! One lock serialises compiles and changes of source, so a body is always of its function's
//! current source. A carrier counts as blocked while it waits for that lock and while it holds it.

mod heat;
pub(crate) mod helpers;
mod translate;

use std::collections::HashMap;
use std::time::Instant;

use codecache::CodeCache;
use codecache::cranelift::{CacheBuilder, CacheModule, is_full};
use cranelift_codegen::Context;
use cranelift_frontend::FunctionBuilderContext;
use cranelift_module::{FuncId, Module, ModuleResult, default_libcall_names};
pub(crate) use heat::Heat;
use heat::Temperature;

use crate::bytecode::{Definition, FunctionId};
use crate::frames::Tag;
use crate::functions::Function;
use crate::machine::Machine;
use crate::{Error, Jit, arch, limits};

/// Optimising costs more than in proportion to a function's length, so one with more operations
/// than this is compiled plainly.
const LONG_FUNCTION_OPS: usize = 2000;

pub(crate) struct Compiler {
    optimising: Backend,
    plain: Backend,
    context: Context,
    scratch: FunctionBuilderContext,
    /// How many bodies each function has had.
    versions: HashMap<FunctionId, u32>,
}

/// A module at one level of optimisation. Both publish under the functions' own entries.
struct Backend {
    module: CacheModule,
    declared: HashMap<FunctionId, FuncId>,
}

impl Backend {
    fn new(cache: &CodeCache, optimise: bool, unwind_info: bool) -> Result<Self, Error> {
        let flag = |on| if on { "true" } else { "false" };
        let flags = [
            ("opt_level", if optimise { "speed" } else { "none" }),
            ("enable_pinned_reg", "true"),
            ("preserve_frame_pointers", "true"),
            ("unwind_info", flag(unwind_info)),
            // Other threads write the poll word and the entries, so each load of them must stay.
            ("enable_alias_analysis", "false"),
            ("enable_verifier", flag(cfg!(debug_assertions))),
        ];
        let builder = CacheBuilder::with_flags(cache, &flags, default_libcall_names());
        let module = CacheModule::new(builder.map_err(Error::system)?);
        Ok(Self { module, declared: HashMap::new() })
    }

    #[expect(clippy::result_large_err, reason = "the error type is Cranelift's")]
    fn declare(&mut self, function: &Function) -> ModuleResult<FuncId> {
        if let Some(&id) = self.declared.get(&function.id) {
            return Ok(id);
        }
        let signature = translate::guest_signature(function.arity);
        let id = self.module.declare_anonymous_function(&signature)?;
        // SAFETY: every caller of the entry passes the words of that signature.
        unsafe { self.module.set_entry(id, function.entry.clone()) };
        self.declared.insert(function.id, id);
        Ok(id)
    }
}

impl Compiler {
    pub(crate) fn new(cache: &CodeCache, debug_info: bool) -> Result<Self, Error> {
        Ok(Self {
            // The optimizer moves instructions between lines, and removes lines altogether.
            optimising: Backend::new(cache, !debug_info, debug_info)?,
            plain: Backend::new(cache, false, debug_info)?,
            context: Context::new(),
            scratch: FunctionBuilderContext::new(),
            versions: HashMap::new(),
        })
    }

    /// Gives `function` a new body in place of any that it has, and says whether it could.
    fn install(&mut self, machine: &Machine, function: &Function) -> bool {
        // SAFETY: we hold the compiler's lock. The body's frames show the revision in its tag.
        let source = unsafe { function.current().get() };
        if machine.options.jit == Jit::Off || source.ops.len() > limits::COMPILED_OPERATIONS {
            function.heat.note_compile(false);
            return false;
        }
        let began = Instant::now();
        let result = self.define(machine, function, source);
        machine.options.trace.iter().for_each(|trace| trace.compiled(&*function.name, began));
        function.heat.note_compile(result.is_ok());
        match result {
            Ok(()) => return true,
            Err(error) if is_full(&error) => {}
            Err(error) => {
                let name = &function.name;
                machine.end(Err(Error::system(format!("cannot compile `{name}`: {error}"))));
            }
        }
        false
    }

    #[expect(clippy::result_large_err, reason = "the error type is Cranelift's")]
    fn define(
        &mut self,
        machine: &Machine,
        function: &Function,
        source: &Definition,
    ) -> ModuleResult<()> {
        let Self { optimising, plain, context, scratch, versions } = self;
        let backend = if source.ops.len() > LONG_FUNCTION_OPS { plain } else { optimising };
        let id = backend.declare(function)?;
        let module = &mut backend.module;

        let target = module.target_config();
        module.clear_context(context);
        translate::translate(&machine.functions, source, &mut context.func, scratch, target);
        module.define_function(id, context)?;

        let version = versions.entry(function.id).or_default();
        let tag = Tag {
            function: function.id,
            revision: source.revision,
            version: version.wrapping_add(1),
        };
        let body = module.definition(id).expect("it was just defined");
        arch::polish(body.code_mut(), count_returns(context));
        body.name(&*function.name).source(&*machine.file, source.first_line).tag(tag.encode());
        module.finalize_definitions()?;
        *version = tag.version;
        Ok(())
    }
}

/// How many returns are left in the function that `context` has compiled.
fn count_returns(context: &Context) -> usize {
    let Context { func, domtree, .. } = context;
    let ends = domtree.cfg_postorder().iter().filter_map(|&block| func.layout.last_inst(block));
    ends.filter(|&end| func.dfg.insts[end].opcode().is_return()).count()
}

impl Machine {
    pub(crate) fn with_compiler<R>(&self, work: impl FnOnce(&mut Compiler) -> R) -> R {
        stackwalk::blocking(|| work(&mut self.compiler.lock()))
    }

    /// For a call that found no body: compiles one if it is time to. The address is good until the
    /// next safepoint.
    #[inline(never)]
    pub(crate) fn body_for_call(&self, function: &Function) -> Option<usize> {
        if self.options.jit == Jit::Off {
            return None;
        }
        if let Some(body) = function.entry.revive() {
            return Some(body.0);
        }
        let is_due = match function.heat.count_call() {
            Temperature::Refused => false,
            _ if self.options.jit == Jit::Eager || self.options.debug_info => true,
            // A loop might never come back for a second call.
            // SAFETY: the caller is a running carrier.
            _ if unsafe { function.current().get() }.has_loop => true,
            // Interpreting gets further than queueing behind another's compile.
            Temperature::Hot => !self.compiler.is_locked(),
            // But each interpreted call may be a task that parks with a larger frame.
            Temperature::Overdue => true,
            Temperature::Cold => false,
        };
        // Another task may retire the body before we have its address, so that is not the end.
        while is_due && self.compile(function) {
            if let Some(body) = function.entry.revive() {
                return Some(body.0);
            }
        }
        function.body()
    }

    /// Gives `function` a body unless it has one, and says whether it then has.
    pub(crate) fn compile(&self, function: &Function) -> bool {
        function.entry.has_body()
            || self.with_compiler(|compiler| {
                function.entry.has_body() || compiler.install(self, function)
            })
    }

    /// Retires the body of `function` and compiles it again, as `source` is written if given.
    pub(crate) fn recompile(&self, function: &Function, source: Option<&Function>) -> bool {
        self.with_compiler(|compiler| {
            if let Some(source) = source {
                function.set_source(source.written());
            }
            function.entry.retire();
            compiler.install(self, function)
        })
    }

    /// Replaces the body of `function`, leaving no moment in which calls would be interpreted.
    pub(crate) fn refresh(&self, function: &Function) {
        self.with_compiler(|compiler| {
            if !compiler.install(self, function) {
                // There was no room for both bodies at once.
                function.entry.retire();
            }
        });
    }
}
