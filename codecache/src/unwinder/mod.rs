//! Tells the unwinder that panics and exceptions use how to pass through each body.

#[cfg_attr(not(windows), path = "dwarf/mod.rs")]
#[cfg_attr(windows, path = "function_tables.rs")]
mod native;

use crate::body::Location;
use crate::eh_frame::{self, Section};
use crate::error::Error;
use crate::space::GRANULE;
use crate::symbol::Symbol;
use crate::sys::CodeMemory;
use native::Tables;
use stackwalk::CodeAddr;
use stackwalk::sync::plain::Mutex;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) use native::{PadRules, hold_across_forks};

/// What the system's unwinder knows of one cache. It is told nothing until a body has unwind information.
pub(crate) struct Unwinder {
    code: Range<usize>,
    tables: Mutex<Option<Tables>>,
    /// Whether there are tables. Relaxed: publishing a body orders this before its free.
    is_in_use: AtomicBool,
}

impl Unwinder {
    /// For a cache that has just mapped `code`. Drop it before that is unmapped.
    pub(crate) fn new(code: Range<CodeAddr>) -> Self {
        let code = code.start.0..code.end.0;
        Tables::withdraw_stale(code.clone());
        Self { code, tables: Mutex::new(None), is_in_use: AtomicBool::new(false) }
    }

    /// For a body that nothing runs yet. After an error, the caller [forgets](Self::forget) it.
    pub(crate) fn describe(&self, location: Location, symbol: &Arc<Symbol>) -> Result<(), Error> {
        if !Tables::can_use(symbol) {
            return Ok(());
        }
        let mut tables = self.tables.lock();
        let tables = match &mut *tables {
            Some(tables) => tables,
            none => none.insert(Tables::new(self.code.clone())?),
        };
        self.is_in_use.store(true, Relaxed);
        let body = location.body;
        tables.describe(location, symbol).map_err(|reason| Error::Unwinding { body, reason })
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
            bodies.for_each(|location| tables.forget(location));
        }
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
    let absolute = Section::read(&symbol.eh_frame)
        .and_then(|section| section.absolute(&extent_of(location), places.chain(given)));
    if let Some(section) = absolute.map_err(|reason| Error::Unwinding { body, reason })? {
        Arc::make_mut(symbol).eh_frame = section;
    }
    Ok(())
}

/// The granules that hold the body's code.
fn extent_of(Location { start, len, .. }: Location) -> Range<usize> {
    start.0..(start.0 + len).next_multiple_of(GRANULE)
}
