//! Tells the unwinder that panics and exceptions use how to pass through each body.

mod eh_frame_pads;
mod function_table_pads;

use crate::body::Location;
use crate::eh_frame::{self, Section};
use crate::error::Error;
use crate::extent::GRANULE;
use crate::symbol::{FunctionRow, Symbol};
use crate::sys::{CodeMemory, UnwindTables};
use eh_frame_pads::eh_frame_of_pads;
use function_table_pads::function_table_of_pads;
use stackwalk::CodeAddr;
use stackwalk::sync::plain::Mutex;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What the system's unwinder knows of one cache. It is told nothing until a body has unwind information.
pub(crate) struct Unwinder {
    code: Range<usize>,
    tables: Mutex<Option<UnwindTables>>,
    /// Whether there are tables. Relaxed: publishing a body orders this before its free.
    is_in_use: AtomicBool,
}

impl Unwinder {
    /// For a cache that has just mapped `code`. Drop it before that is unmapped.
    pub(crate) fn new(code: Range<CodeAddr>) -> Self {
        let code = code.start.0..code.end.0;
        UnwindTables::withdraw_stale(code.clone());
        Self { code, tables: Mutex::new(None), is_in_use: AtomicBool::new(false) }
    }

    /// For a body that nothing runs yet. After an error, the caller [forgets](Self::forget) it.
    pub(crate) fn describe(&self, location: Location, symbol: &Arc<Symbol>) -> Result<(), Error> {
        if !has_unwind_info(symbol) {
            return Ok(());
        }
        let mut tables = self.tables.lock();
        let tables = match &mut *tables {
            Some(tables) => tables,
            none => none.insert(UnwindTables::new(self.code.clone())?),
        };
        self.is_in_use.store(true, Relaxed);
        let body = location.body;
        tables
            .describe(code_of(location), symbol)
            .map_err(|reason| Error::Unwinding { body, reason })
    }

    /// Keeps other threads out, across a fork.
    pub(crate) fn freeze(&self) -> impl Sized {
        self.tables.lock()
    }

    /// For bodies that nothing runs.
    pub(crate) fn forget(&self, bodies: impl Iterator<Item = Location>) {
        if self.is_in_use.load(Relaxed)
            && let Some(tables) = &mut *self.tables.lock()
        {
            bodies.for_each(|location| tables.forget(code_of(location)));
        }
    }
}

/// Whether it has the kind that this system's unwinder reads.
pub(crate) fn has_unwind_info(symbol: &Symbol) -> bool {
    match UnwindTables::READ_EH_FRAME {
        true => !symbol.eh_frame.is_empty(),
        false => !symbol.function_table.is_empty(),
    }
}

/// Checks the `.eh_frame` of a body that has been written, and makes its addresses absolute.
///
/// # Safety
/// Nobody writes the body during the call.
pub(crate) unsafe fn resolve_eh_frame(
    symbol: &mut Arc<Symbol>,
    location: Location,
    memory: &CodeMemory,
) -> Result<(), Error> {
    let Location { body, start, len, .. } = location;
    // SAFETY: executable memory is readable, and the caller keeps this part as it is.
    let code =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start.0), len) };
    let (entries, given) = (eh_frame::without_end(&symbol.eh_frame), symbol.eh_frame_address);
    let copies = (0..len).filter(|&at| entries.first() == code.get(at));
    let copies = copies.filter(|&at| code[at..].starts_with(entries)).map(|at| start.0 + at);
    let places = given.and_then(|it| memory.executable_alias(it)).into_iter().chain(copies);
    let granules = start.0..(start.0 + len).next_multiple_of(GRANULE);
    let absolute = Section::read(&symbol.eh_frame)
        .and_then(|section| section.absolute(&granules, places.chain(given)));
    if let Some(section) = absolute.map_err(|reason| Error::Unwinding { body, reason })? {
        Arc::make_mut(symbol).eh_frame = section;
    }
    Ok(())
}

/// How to unwind through the pads of one body. They lead to no landing pad of its own, since those are code that must
/// not run.
pub(crate) struct PadRules<'a> {
    eh_frame: &'a [u8],
    body: Range<usize>,
    calls: &'a [usize],
    function_table: Vec<FunctionRow>,
}

impl<'a> PadRules<'a> {
    /// `calls` has the last byte of each call, in order. Whatever must lie beside the pads is appended to their code.
    ///
    /// # Safety
    /// `body` is published with `symbol`, and is not freed during the call.
    pub(crate) unsafe fn new(
        symbol: &'a Symbol,
        body: Location,
        calls: &'a [usize],
        pads: &mut Vec<u8>,
    ) -> Self {
        let start = std::ptr::with_exposed_provenance::<u8>(body.start.0);
        // SAFETY: it is within the body, and no part of an `UNWIND_INFO` is patched.
        let byte = |at: usize| (at < body.len).then(|| unsafe { *start.add(at) });
        let function_table =
            function_table_of_pads(&symbol.function_table, byte, calls, start.addr(), pads);
        Self { eh_frame: &symbol.eh_frame, body: code_of(body), calls, function_table }
    }

    /// Gives them to the symbol of pads that begin at `start`.
    pub(crate) fn describe(self, start: usize, symbol: &mut Symbol) {
        symbol.eh_frame = eh_frame_of_pads(self.eh_frame, self.body, self.calls, start);
        symbol.function_table = self.function_table;
    }
}

fn code_of(Location { start, len, .. }: Location) -> Range<usize> {
    start.0..start.0 + len
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::{CodeCache, Config, Symbol};

    #[test]
    fn cache_whose_bodies_have_no_unwind_information_makes_no_tables() {
        let cache = CodeCache::new(Config::default()).unwrap();
        let (entry, mut region) = (cache.entry::<unsafe fn()>(), cache.reserve(4, 4).unwrap());
        region.describe(Symbol::new("only a name"));
        // SAFETY: it is never called.
        unsafe { cache.publish(&entry, region) }.unwrap();
        entry.retire();
        assert_eq!(cache.reclaim().unwrap().freed, 1);
        let store = &cache.core.store;
        assert!(store.unwinder.tables.lock().is_none() && store.config.observers.is_empty());
    }
}
