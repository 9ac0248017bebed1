//! The JIT: when functions get bodies, and how they lose them.
//!
//! One lock serialises compiles and changes of source, so a body is always of its function's
//! current source. A carrier counts as blocked while it waits for that lock and while it holds it.

use stackwalk::CodeAddr;

use super::Machine;
use crate::host::Jit;
use crate::jit::Compiler;
use crate::program::{Function, Temperature};

impl Machine {
    pub(crate) fn with_compiler<R>(&self, work: impl FnOnce(&mut Compiler) -> R) -> R {
        stackwalk::blocking(|| work(&mut self.compiler.lock()))
    }

    /// For a call that found no body: compiles one if it is time to. The address is good until the
    /// next safepoint.
    #[inline(never)]
    pub(crate) fn body_for_call(&self, function: &Function) -> Option<CodeAddr> {
        if self.options.jit == Jit::Off {
            return None;
        }
        if let Some(body) = function.entry.revive() {
            return Some(body);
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
                return Some(body);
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
