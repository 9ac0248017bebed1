//! Describes bodies to gdb and lldb.
//!
//! A debugger stops the process for each object that it is told of, and then does work for every
//! object that it knows. So only so many bodies get an object each, and the rest share them.

mod elf;
mod list;

use std::collections::{BTreeMap, HashMap};
use std::mem;

use self::elf::Function;
use self::list::Registration;
use super::lock::ForkSafeLock;
use crate::observer::{Body, Observer};

/// While fewer bodies than this are described, a new one is described at once.
const AT_ONCE: usize = 500;
/// How many bodies share an object after that. Each free writes the object of its body again.
const BATCH: usize = 256;

/// Shows bodies to gdb and lldb: name, source lines and unwind information.
///
/// While fewer than 500 bodies are described, each new one is described before it can be called.
/// Beyond that they are described 256 at a time, so a debugger may not yet know the newest 255: see
/// [`flush`](Self::flush) and [`unbatched`](Self::unbatched).
///
/// For breakpoints to work, also set [`Config::debuggable`](crate::Config::debuggable).
///
/// Breakpoints have these limits:
///
/// - When a body that shares an object is reclaimed, the object is written again. In between, another thread can pass
///   a breakpoint in one of the other bodies.
/// - A line breakpoint may list further locations, just past the end of later functions. They never run. They stop gdb
///   from moving the breakpoint into such a function while the right one has no body.
/// - If a cycle interrupts a thread as it leaves a breakpoint, gdb reports that breakpoint again.
///
/// Another JIT in the program may define the interface's two symbols too. Ours are weak, so both then share one list, but
/// no lock: a debugger can miss a body if both register at the same instant. A definition in Rust does not link with ours
/// under `lto = "fat"`. If you strip a library that contains Exuvia, keep those symbols, with `strip -K
/// __jit_debug_descriptor -K __jit_debug_register_code`.
#[derive(Debug)]
pub struct GdbJit {
    at_once: usize,
    bodies: ForkSafeLock<Bodies>,
}

/// Each goes by its address, which is its own also among the bodies of several caches.
#[derive(Debug, Default)]
struct Bodies {
    waiting: BTreeMap<u64, Function>,
    /// The key in `objects` of each body that is described.
    described: HashMap<u64, u64>,
    objects: HashMap<u64, Object>,
    objects_made: u64,
}

#[derive(Debug)]
struct Object {
    functions: Vec<Function>,
    registration: Registration,
}

impl GdbJit {
    /// An observer for [`Config::observers`](crate::Config::observers). It is
    /// [`unbatched`](Self::unbatched) if the environment has `EXUVIA_GDB_UNBATCHED=1`.
    pub fn new() -> Self {
        if std::env::var_os("EXUVIA_GDB_UNBATCHED").is_some_and(|value| value == "1") {
            return Self::unbatched();
        }
        Self { at_once: AT_ONCE, ..Self::unbatched() }
    }

    /// One that describes every body before it can be called. With a debugger attached, that takes
    /// time in proportion to the square of their number: minutes for 5,000.
    pub fn unbatched() -> Self {
        let leak = |bodies: &mut Bodies| mem::forget(mem::take(bodies));
        Self { at_once: usize::MAX, bodies: ForkSafeLock::new(Bodies::default(), leak) }
    }

    /// Whether this system's debuggers can be told of code. On Windows they cannot, and this observer does nothing.
    pub fn is_supported() -> bool {
        crate::sys::debugger_interface().is_some()
    }

    /// Describes every body that is waiting for its batch.
    pub fn flush(&self) {
        self.bodies.with(Bodies::flush);
    }
}

impl Default for GdbJit {
    fn default() -> Self {
        Self::new()
    }
}

impl Observer for GdbJit {
    fn installed(&self, body: &Body<'_>) {
        let Some(symbol) = body.symbol.clone().filter(|_| Self::is_supported()) else { return };
        let (start, len) = (body.location.start.0 as u64, body.location.len as u64);
        self.bodies.with(|bodies| {
            bodies.waiting.insert(start, Function { symbol, start, len });
            if bodies.described.len() < self.at_once || bodies.waiting.len() >= BATCH {
                bodies.flush();
            }
        });
    }

    fn freeing(&self, dead: &[Body<'_>]) {
        let starts = dead.iter().map(|body| body.location.start.0 as u64);
        self.bodies.with(|bodies| bodies.withdraw(starts));
    }
}

impl Bodies {
    fn flush(&mut self) {
        let waiting = mem::take(&mut self.waiting);
        self.describe(waiting.into_values().collect());
    }

    fn describe(&mut self, functions: Vec<Function>) {
        if !functions.is_empty() {
            self.objects_made += 1;
            self.described.extend(functions.iter().map(|it| (it.start, self.objects_made)));
            let registration = Registration::new(elf::describe(&functions));
            self.objects.insert(self.objects_made, Object { functions, registration });
        }
    }

    fn withdraw(&mut self, dead: impl Iterator<Item = u64>) {
        let mut stale = Vec::new();
        for start in dead {
            self.waiting.remove(&start);
            stale.extend(self.described.remove(&start).and_then(|key| self.objects.remove(&key)));
        }
        if stale.is_empty() {
            return;
        }
        for Object { mut functions, registration } in stale {
            functions.retain(|function| self.described.contains_key(&function.start));
            // First, since a debugger cannot have two objects at one address.
            drop(registration);
            self.describe(functions);
        }
        // gdb takes its breakpoints out of a withdrawn object only when the next object arrives,
        // by writing back the bytes it saved. Make that happen before other code lies there.
        drop(Registration::new(elf::empty()));
    }
}
