//! A VM's code: when functions get bodies, and how they lose them.
//!
//! One lock serialises compiles and changes of source, so a body is always of its function's
//! current source. A carrier counts as blocked while it waits for that lock and while it holds it.

use std::sync::Arc;

use codecache::CodeCache;
use parking_lot::Mutex;
use stackwalk::CodeAddr;

use super::arch;
use crate::program::{Definition, Function, Functions, Hotness};

/// When functions are compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jit {
    /// When they are hot, or at the first call if they have a loop.
    #[default]
    Auto,
    /// At the first call.
    Eager,
    /// Never.
    Off,
}

/// All that the runtime asks of the JIT.
pub(crate) trait Compiler: Send {
    /// Gives `function` a new body in place of any that it has, and says whether it could.
    fn install(&mut self, code: &Code, function: &Function) -> bool;
}

/// What calls, compiles and reloads use.
pub(crate) struct Code {
    pub(crate) functions: Functions,
    pub(crate) cache: CodeCache,
    compiler: Mutex<Box<dyn Compiler>>,
    pub(crate) mode: Jit,
    /// The name of the source file.
    pub(crate) file: Arc<str>,
}

fn fallback() -> CodeAddr {
    CodeAddr(arch::fallback as *const () as usize)
}

/// The body that a call would enter now, which is good until the next safepoint.
#[inline]
pub(super) fn current_body(function: &Function) -> Option<CodeAddr> {
    Some(function.target()).filter(|&target| target != fallback())
}

impl Code {
    pub(crate) fn new(cache: CodeCache, file: Arc<str>, jit: Box<dyn Compiler>, mode: Jit) -> Self {
        Self { functions: Functions::default(), cache, compiler: Mutex::new(jit), mode, file }
    }

    /// Adds a function of a new name, with the next id and no body. Calls must not overlap.
    pub(crate) fn add(&self, definition: Definition) {
        let entry = self.cache.entry();
        // SAFETY: the fallback serves a call of any guest function.
        unsafe { entry.set_fallback(fallback()) };
        entry.set_evictable(true);
        self.functions.add(entry, definition);
    }

    pub(crate) fn with_compiler<R>(&self, work: impl FnOnce(&mut dyn Compiler) -> R) -> R {
        stackwalk::blocking(|| work(&mut **self.compiler.lock()))
    }

    /// For a call that found no body: compiles one if it is time to. The address is good until the
    /// next safepoint.
    #[inline(never)]
    pub(crate) fn body_for_call(&self, function: &Function) -> Option<CodeAddr> {
        if self.mode == Jit::Off {
            return None;
        }
        if let Some(body) = function.entry.revive() {
            return Some(body);
        }
        let is_due = match function.counter.count_call() {
            Hotness::Refused => false,
            _ if self.mode == Jit::Eager => true,
            // A loop might never come back for a second call.
            // SAFETY: only guest calls come here, and a running carrier holds up any reload.
            _ if unsafe { function.current().get() }.has_loop => true,
            // Interpreting gets further than queueing behind another's compile.
            Hotness::Hot => !self.compiler.is_locked(),
            // But each interpreted call may be a task that parks with a larger frame.
            Hotness::Overdue => true,
            Hotness::Cold => false,
        };
        // Another task may retire the body before we have its address, so that is not the end.
        while is_due && self.compile_if_admitted(function) {
            if let Some(body) = function.entry.revive() {
                return Some(body);
            }
        }
        current_body(function)
    }

    /// As `compile`, unless compiles have had their share of the time in a tight cache.
    fn compile_if_admitted(&self, function: &Function) -> bool {
        if self.mode == Jit::Eager && !function.counter.has_been_tried() {
            return self.compile(function);
        }
        self.with_compiler(|compiler| {
            function.entry.has_body()
                || match self.cache.admit() {
                    Some(_admission) => compiler.install(self, function),
                    None => {
                        function.counter.postpone();
                        false
                    }
                }
        })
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
