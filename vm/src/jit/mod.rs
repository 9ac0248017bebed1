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

use crate::bytecode::FunctionId;
use crate::frames::Tag;
use crate::functions::Function;
use crate::machine::Machine;
use crate::{Error, Jit};

pub(crate) struct Compiler {
    module: CacheModule,
    context: Context,
    scratch: FunctionBuilderContext,
    /// Each function that has been compiled: its name in the module, and its bodies so far.
    declared: HashMap<FunctionId, (FuncId, u32)>,
}

impl Compiler {
    pub(crate) fn new(cache: &CodeCache, debug_info: bool) -> Result<Self, Error> {
        let flags = [
            // The optimizer moves instructions between lines, and removes lines altogether.
            ("opt_level", if debug_info { "none" } else { "speed" }),
            ("enable_pinned_reg", "true"),
            ("preserve_frame_pointers", "true"),
            ("unwind_info", if debug_info { "true" } else { "false" }),
            // Other threads write the poll word and the entries, so each load of them must stay.
            ("enable_alias_analysis", "false"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
        ];
        let builder = CacheBuilder::with_flags(cache, &flags, default_libcall_names());
        let module = CacheModule::new(builder.map_err(Error::system)?);
        let (context, scratch) = (module.make_context(), FunctionBuilderContext::new());
        Ok(Self { module, context, scratch, declared: HashMap::new() })
    }

    /// Gives `function` a new body in place of any that it has, and says whether there was room.
    fn install(&mut self, machine: &Machine, function: &Function) -> bool {
        if machine.options.jit == Jit::Off {
            return false;
        }
        let began = Instant::now();
        let result = self.define(machine, function);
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
    fn define(&mut self, machine: &Machine, function: &Function) -> ModuleResult<()> {
        let Self { module, context, scratch, declared } = self;
        let (id, versions) = match declared.get(&function.id) {
            Some(&known) => known,
            None => {
                let signature = translate::guest_signature(function.arity);
                let id = module.declare_anonymous_function(&signature)?;
                // SAFETY: every caller of the entry passes the words of that signature.
                unsafe { module.set_entry(id, function.entry.clone()) };
                declared.insert(function.id, (id, 0));
                (id, 0)
            }
        };

        // SAFETY: we hold the compiler's lock. The body's frames show the revision in its tag.
        let source = unsafe { function.current().get() };
        let target = module.target_config();
        module.clear_context(context);
        translate::translate(&machine.functions, source, &mut context.func, scratch, target);
        module.define_function(id, context)?;

        let tag = Tag {
            function: function.id,
            revision: source.revision,
            version: versions.wrapping_add(1),
        };
        let body = module.definition(id).expect("it was just defined");
        body.name(&*function.name).source(&*machine.file, source.first_line).tag(tag.encode());
        module.finalize_definitions()?;
        declared.insert(function.id, (id, tag.version));
        Ok(())
    }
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
        if function.entry.revive().is_none() {
            let is_due = match function.heat.count_call() {
                Temperature::Refused => false,
                _ if self.options.jit == Jit::Eager || self.options.debug_info => true,
                // A loop might never come back for a second call.
                // SAFETY: the caller is a running carrier.
                _ if unsafe { function.current().get() }.has_loop => true,
                // Interpreting gets further than queueing behind another's compile.
                Temperature::Hot => !self.compiler.is_locked(),
                Temperature::Cold => false,
            };
            if is_due {
                self.compile(function);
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
