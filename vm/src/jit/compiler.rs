//! Compiles one function with Cranelift, and publishes it under its entry.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use codecache::CodeCache;
use codecache::cranelift::{CacheBuilder, CacheModule, is_full};
use codecache::tools::Trace;
use cranelift_codegen::Context;
use cranelift_frontend::FunctionBuilderContext;
use cranelift_module::{FuncId, Module, ModuleResult, default_libcall_names};

use super::translate;
use crate::limits;
use crate::program::{Definition, Function, FunctionId, Tag};
use crate::report::Error;
use crate::runtime::{Code, Compiler, Ending, Jit, arch};

/// Optimising costs more than in proportion to a function's length, so one with more operations
/// than this is compiled plainly.
pub(super) const LONG_FUNCTION_OPS: usize = 2000;

pub(crate) struct Cranelift {
    optimising: Backend,
    plain: Backend,
    context: Context,
    scratch: FunctionBuilderContext,
    /// How many bodies each function has had.
    versions: HashMap<FunctionId, u32>,
    trace: Option<Arc<Trace>>,
    ending: Arc<Ending>,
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
            // Callers check the stack's limit, and the reserve beyond it holds the largest frame.
            // Probes would only make a parked stack's untouched pages resident.
            ("enable_probestack", "false"),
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
        unsafe { self.module.set_entry(id, function.entry.clone()) }?;
        self.declared.insert(function.id, id);
        Ok(id)
    }
}

impl Compiler for Cranelift {
    fn install(&mut self, code: &Code, function: &Function) -> bool {
        // SAFETY: we hold the compiler's lock. The body's frames show the revision in its tag.
        let source = unsafe { function.current().get() };
        if code.mode == Jit::Off || source.ops.len() > limits::COMPILED_OPERATIONS {
            function.counter.note_compile(false);
            return false;
        }
        let began = Instant::now();
        let result = self.emit(code, function, source);
        self.trace.iter().for_each(|trace| trace.compiled(&*function.name, began));
        function.counter.note_compile(result.is_ok());
        match result {
            Ok(()) => return true,
            Err(error) if is_full(&error) => {}
            Err(error) => {
                let name = &function.name;
                self.ending
                    .declare(Err(Error::system(format!("cannot compile `{name}`: {error}"))));
            }
        }
        false
    }
}

impl Cranelift {
    pub(crate) fn new(
        cache: &CodeCache,
        debug_info: bool,
        trace: Option<Arc<Trace>>,
        ending: Arc<Ending>,
    ) -> Result<Self, Error> {
        Ok(Self {
            // The optimizer moves instructions between lines, and removes lines altogether.
            optimising: Backend::new(cache, !debug_info, debug_info)?,
            plain: Backend::new(cache, false, debug_info)?,
            context: Context::new(),
            scratch: FunctionBuilderContext::new(),
            versions: HashMap::new(),
            trace,
            ending,
        })
    }

    #[expect(clippy::result_large_err, reason = "the error type is Cranelift's")]
    fn emit(&mut self, code: &Code, function: &Function, source: &Definition) -> ModuleResult<()> {
        let Self { optimising, plain, context, scratch, versions, .. } = self;
        let backend = if source.ops.len() > LONG_FUNCTION_OPS { plain } else { optimising };
        let id = backend.declare(function)?;
        let module = &mut backend.module;

        let target = module.target_config();
        module.clear_context(context);
        let frame =
            translate::translate(&code.functions, source, &mut context.func, scratch, target);
        module.define_function(id, context)?;

        let version = versions.entry(function.id).or_default();
        let next = version.wrapping_add(1);
        let tag = Tag { function: function.id, revision: source.revision, version: next };
        let body = module.definition(id).expect("it was just defined");
        arch::patch_epilogues(body.code_mut(), count_returns(context));
        let resumptions = frame.into_resumptions(function.id, function.current());
        // SAFETY: they are this body's.
        body.on_deoptimisation(
            move |frame| [unsafe { resumptions.resume(frame) }.cast_unsigned()],
        )?
        .replaces_frame();
        body.name(&*function.name).source(&*code.file, source.first_line).tag(tag.encode());
        module.finalize_definitions()?;
        *version = next;
        Ok(())
    }
}

/// How many returns are left in the function that `context` has compiled.
fn count_returns(context: &Context) -> usize {
    let Context { func, domtree, .. } = context;
    let ends = domtree.cfg_postorder().iter().filter_map(|&block| func.layout.last_inst(block));
    ends.filter(|&end| func.dfg.insts[end].opcode().is_return()).count()
}
