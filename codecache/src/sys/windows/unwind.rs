//! The system's unwinder, which panics, C++ exceptions and backtraces all use. One callback answers it for a whole cache,
//! from each body's function table.

use super::{check, thread_id};
use crate::error::Error;
use crate::symbol::{FunctionRow, Symbol};
use stackwalk::sync::plain::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use windows_sys::Win32::System::Diagnostics::Debug::{
    IMAGE_RUNTIME_FUNCTION_ENTRY, RtlDeleteFunctionTable, RtlInstallFunctionTableCallback,
};

/// A `RUNTIME_FUNCTION`: where a function begins and ends, and where its `UNWIND_INFO` lies. Each counts from the start
/// of the cache.
type RuntimeFunction = [u32; 3];

/// By where each body starts, from the start of the cache.
type Bodies = BTreeMap<u32, Box<[RuntimeFunction]>>;

/// Answers the unwinder until it is dropped.
pub(crate) struct UnwindTables(Arc<Rows>);

struct Rows {
    base: usize,
    bodies: Mutex<Bodies>,
    /// The thread that is changing them, or zero. A heap that records its callers walks that thread's stack, and would
    /// wait for it. Relaxed: each thread looks only for itself.
    writer: AtomicU32,
}

impl UnwindTables {
    pub(crate) const READ_EH_FRAME: bool = false;

    pub(crate) fn withdraw_stale(_code: Range<usize>) {}

    pub(crate) fn new(code: Range<usize>) -> Result<Self, Error> {
        unsafe extern "system" fn callback(
            pc: u64,
            rows: *const c_void,
        ) -> *mut IMAGE_RUNTIME_FUNCTION_ENTRY {
            // SAFETY: it is the context given below.
            unsafe { &*rows.cast::<Rows>() }.find(pc as usize).cast_mut().cast()
        }
        let rows = Rows { base: code.start, bodies: Mutex::default(), writer: AtomicU32::new(0) };
        let tables = Self(Arc::new(rows));
        let (start, len, rows) =
            (code.start as u64, code.len() as u32, Arc::as_ptr(&tables.0).cast());
        // SAFETY: the context lives until the table has been deleted. A body's rows stay until it is freed, and whoever
        // published it vouched for them.
        let done = unsafe {
            RtlInstallFunctionTableCallback(
                tables.id(),
                start,
                len,
                Some(callback),
                rows,
                ptr::null(),
            )
        };
        check("RtlInstallFunctionTableCallback", done).map(|()| tables)
    }

    pub(crate) fn describe(
        &mut self,
        body: Range<usize>,
        symbol: &Arc<Symbol>,
    ) -> Result<(), &'static str> {
        let (table, len) = (&symbol.function_table, body.len());
        // The trap that follows a body may count as part of it.
        let is_inside = |row: &FunctionRow| {
            row.start < row.end
                && row.end as usize <= len + 1
                && row.unwind_info as usize + FunctionRow::INFO_HEADER_LEN <= len
        };
        if !table.iter().all(is_inside) {
            return Err("a row of its function table is empty, or leads outside it");
        } else if !table.is_sorted_by(|earlier, later| earlier.end <= later.start) {
            return Err("the rows of its function table overlap, or are out of order");
        } else if !table.iter().all(|row| row.unwind_info.is_multiple_of(4)) {
            return Err("an UNWIND_INFO is not at a multiple of 4 bytes");
        }
        let start = (body.start - self.0.base) as u32;
        let rows =
            table.iter().map(|row| [row.start, row.end, row.unwind_info].map(|at| start + at));
        let rows = rows.collect();
        self.0.change(|bodies| _ = bodies.insert(start, rows));
        Ok(())
    }

    pub(crate) fn forget(&mut self, body: Range<usize>) {
        self.0.change(|bodies| _ = bodies.remove(&((body.start - self.0.base) as u32)));
    }

    /// The two low bits tell the system that it is no array.
    fn id(&self) -> u64 {
        Arc::as_ptr(&self.0).addr() as u64 | 3
    }
}

impl Drop for UnwindTables {
    fn drop(&mut self) {
        // SAFETY: the id is only compared.
        unsafe { RtlDeleteFunctionTable(ptr::without_provenance(self.id() as usize)) };
    }
}

impl Rows {
    fn change(&self, change: impl FnOnce(&mut Bodies)) {
        let mut bodies = self.bodies.lock();
        self.writer.store(thread_id(), Relaxed);
        change(&mut bodies);
        self.writer.store(0, Relaxed);
    }

    fn find(&self, pc: usize) -> *const RuntimeFunction {
        if self.writer.load(Relaxed) == thread_id() {
            return ptr::null();
        }
        let (at, bodies) = (pc.wrapping_sub(self.base) as u32, self.bodies.lock());
        let rows = bodies.range(..=at).next_back().map_or(&[][..], |(_, rows)| rows);
        let row = rows.get(rows.partition_point(|&[_, end, _]| end <= at));
        row.filter(|&&[start, ..]| start <= at).map_or(ptr::null(), ptr::from_ref)
    }
}
