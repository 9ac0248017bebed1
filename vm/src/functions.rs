//! The function table. It can grow, and a function can be given other source, while code runs.
//! Nothing is ever removed, so frames and compiled code may point at functions and definitions.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use codecache::{CodeCache, Entry};
use dashmap::DashMap;
use stackwalk::CodeAddr;

use crate::arch;
use crate::bytecode::{Definition, FunctionId, Op};
use crate::jit::Heat;
use crate::runtime::Kind;

/// A definition's place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SourceId(usize);

pub(crate) struct Function {
    pub(crate) id: FunctionId,
    pub(crate) name: Arc<str>,
    pub(crate) arity: usize,
    pub(crate) entry: Entry,
    /// The address of the entry's cell, where compiled code that has only the function can find it.
    pub(crate) cell: usize,
    pub(crate) heat: Heat,
    /// The source that the function was written with.
    pub(crate) written: SourceId,
    /// The source that calls run.
    current: AtomicUsize,
}

impl Function {
    /// Where a call goes now: a body or the fallback. It is good until the next safepoint.
    #[inline(always)]
    pub(crate) fn target(&self) -> usize {
        // SAFETY: the cell lives as long as the entry.
        let cell = unsafe { &*(self.cell as *const AtomicUsize) };
        // Pairs with the cache's Release store of a body that it has made ready.
        cell.load(Acquire)
    }

    /// The body that a call would enter now, which is good until the next safepoint.
    #[inline]
    pub(crate) fn body(&self) -> Option<usize> {
        Some(self.target()).filter(|&target| target != fallback().0)
    }

    /// The caller must hold the compiler's lock and retire the function's body under it.
    pub(crate) fn set_source(&self, source: SourceId) {
        // Pairs with the Acquire in `current_source`, which goes on to read the definition.
        self.current.store(source.0, Release);
    }
}

fn fallback() -> CodeAddr {
    CodeAddr(arch::fallback as *const () as usize)
}

#[derive(Default)]
pub(crate) struct Functions {
    table: boxcar::Vec<Function>,
    definitions: boxcar::Vec<Definition>,
    ids: DashMap<Arc<str>, FunctionId>,
}

impl Functions {
    /// Links a program's definitions to the table by name, and adds the functions that are new to
    /// it. One that is there already keeps its source until [`Function::set_source`]. Gives each
    /// definition's function and place. Calls of this must not overlap.
    pub(crate) fn load(
        &self,
        cache: &CodeCache,
        definitions: Vec<Definition>,
    ) -> Vec<(FunctionId, SourceId)> {
        let mut unused_ids = (self.len() as u32..).map(FunctionId);
        let ids: Vec<_> = (definitions.iter())
            .filter_map(|definition| self.named(&definition.name).or_else(|| unused_ids.next()))
            .collect();

        let link = |(mut definition, &id): (Definition, &FunctionId)| {
            for op in &mut definition.ops {
                if let Op::Function { function, .. } | Op::Call { function, .. } = op {
                    *function = ids[function.0 as usize];
                }
            }
            let (name, arity) = (definition.name.clone(), definition.arity);
            let written = SourceId(self.definitions.push(definition));
            if self.ids.insert(name.clone(), id).is_none() {
                let entry = cache.entry();
                // SAFETY: the fallback serves a call of any guest function.
                unsafe { entry.set_fallback(fallback()) };
                entry.set_evictable(true);
                let (cell, current) = (entry.cell().address() as usize, written.0.into());
                let heat = Heat::default();
                self.table.push(Function { id, name, arity, entry, cell, heat, written, current });
            }
            (id, written)
        };
        definitions.into_iter().zip(&ids).map(link).collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.table.count()
    }

    pub(crate) fn named(&self, name: &str) -> Option<FunctionId> {
        self.ids.get(name).map(|id| *id)
    }

    #[inline]
    pub(crate) fn get(&self, id: FunctionId) -> &Function {
        &self.table[id.0 as usize]
    }

    #[inline]
    pub(crate) fn by_handle(&self, handle: i64) -> Option<&Function> {
        let function = self.table.get(Kind::Function.index(handle)?)?;
        (function.id.handle() == handle).then_some(function)
    }

    #[inline]
    pub(crate) fn current_source(&self, function: &Function) -> &Definition {
        // Pairs with the Release in `set_source`.
        &self.definitions[function.current.load(Acquire)]
    }
}
