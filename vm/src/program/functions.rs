//! The function table. It can grow, and a function can be given other source, while code runs.
//! No function is ever removed, so frames and compiled code may point at them. They point at their
//! definition too, which only a reload frees.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use codecache::{Entry, EntryCell};
use dashmap::DashMap;
use parking_lot::Mutex;
use stackwalk::CodeAddr;

use super::{CallCounter, Definition, FunctionId, Op};

/// The address of a definition that [`Functions`] owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DefinitionId(*mut Definition);

// SAFETY: it stands for a shared reference to a `Sync` type.
unsafe impl Send for DefinitionId {}
// SAFETY: as for `Send`.
unsafe impl Sync for DefinitionId {}

impl DefinitionId {
    /// # Safety
    ///
    /// No reload frees it while the result is in use. For a source just read from a function, any of
    /// these ensures that: holding the reload lock or the compiler's; being a running carrier, until
    /// its next safepoint; being a frame that shows its revision to walkers.
    #[inline]
    pub(crate) unsafe fn get<'a>(self) -> &'a Definition {
        // SAFETY: `Functions` owns it until `free`, which a reload calls only once nothing uses it.
        unsafe { &*self.0 }
    }
}

pub(crate) struct Function {
    pub(crate) id: FunctionId,
    pub(crate) name: Arc<str>,
    pub(crate) arity: usize,
    pub(crate) entry: Entry,
    cell: EntryCell,
    /// For compiled code that has only the function.
    pub(crate) cell_address: usize,
    pub(crate) counter: CallCounter,
    /// The source that the function was written with.
    written: AtomicPtr<Definition>,
    /// The source that calls run.
    current: AtomicPtr<Definition>,
    /// Whether the latest reload left it out. Relaxed: it guards no data.
    is_deleted: AtomicBool,
}

impl Function {
    /// Where a call goes now: a body or the fallback. It is good until the next safepoint.
    #[inline(always)]
    pub(crate) fn target(&self) -> CodeAddr {
        self.cell.load()
    }

    /// The caller must hold the compiler's lock and retire the function's body under it.
    pub(crate) fn set_source(&self, source: DefinitionId) {
        // Pairs with the Acquire in `current`, whose caller goes on to read the definition.
        self.current.store(source.0, Release);
    }

    #[inline]
    pub(crate) fn current(&self) -> DefinitionId {
        // Pairs with the Release in `set_source`.
        DefinitionId(self.current.load(Acquire))
    }

    pub(crate) fn written(&self) -> DefinitionId {
        // Pairs with the Release in `Functions::rewrite`.
        DefinitionId(self.written.load(Acquire))
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.is_deleted.load(Relaxed)
    }

    pub(crate) fn set_deleted(&self, is_deleted: bool) {
        self.is_deleted.store(is_deleted, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Functions {
    table: boxcar::Vec<Function>,
    definitions: Mutex<HashMap<DefinitionId, Arc<Definition>>>,
    ids: DashMap<Arc<str>, FunctionId>,
}

impl Functions {
    /// Makes the definitions of another program refer to this table's functions, by name. Gives
    /// each with its function's id: for a new name, the one it gets if all are added in order.
    pub(crate) fn link(&self, mut definitions: Vec<Definition>) -> Vec<(FunctionId, Definition)> {
        let mut unused_ids = (self.len() as u32..).map(FunctionId);
        let id = |name| self.ids.get(name).map(|id| *id).or_else(|| unused_ids.next());
        let ids: Vec<_> = definitions.iter().map(|it| &*it.name).filter_map(id).collect();
        for op in definitions.iter_mut().flat_map(|definition| &mut definition.ops) {
            if let Op::Function { function, .. } | Op::Call { function, .. } = op {
                *function = ids[function.0 as usize];
            }
        }
        ids.into_iter().zip(definitions).collect()
    }

    /// Adds a function of a new name. Calls of this must not overlap.
    pub(crate) fn add(&self, entry: Entry, definition: Definition) {
        let (id, name) = (FunctionId(self.len() as u32), definition.name.clone());
        let (arity, source) = (definition.arity, self.own(definition));
        self.ids.insert(name.clone(), id);
        self.table.push(Function {
            id,
            name,
            arity,
            cell: entry.cell(),
            cell_address: entry.cell().address().expose_provenance(),
            entry,
            counter: CallCounter::default(),
            written: source.0.into(),
            current: source.0.into(),
            is_deleted: false.into(),
        });
    }

    /// Changes what `function` counts as written with, though not yet what calls run. Gives the old
    /// source and the new.
    pub(crate) fn rewrite(
        &self,
        function: &Function,
        new: Definition,
    ) -> (DefinitionId, DefinitionId) {
        let new = self.own(new);
        // Pairs with the Acquire in `Function::written`.
        (DefinitionId(function.written.swap(new.0, Release)), new)
    }

    fn own(&self, definition: Definition) -> DefinitionId {
        let definition = Arc::new(definition);
        let source = DefinitionId(Arc::as_ptr(&definition).cast_mut());
        self.definitions.lock().insert(source, definition);
        source
    }

    /// # Safety
    ///
    /// No function has `source`, and nothing uses it.
    pub(crate) unsafe fn free(&self, source: DefinitionId) {
        self.definitions.lock().remove(&source);
    }

    #[cfg(test)]
    pub(crate) fn definitions_kept(&self) -> usize {
        self.definitions.lock().len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Function> {
        self.table.iter().map(|(_, function)| function)
    }

    pub(crate) fn len(&self) -> usize {
        self.table.count()
    }

    #[inline]
    pub(crate) fn get(&self, id: FunctionId) -> &Function {
        &self.table[id.0 as usize]
    }

    #[inline]
    pub(crate) fn try_get(&self, index: usize) -> Option<&Function> {
        self.table.get(index)
    }
}
