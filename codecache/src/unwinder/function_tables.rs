//! On Windows, one callback answers for the whole cache, from each body's function table.

use crate::arch::PAD_LEN;
use crate::body::Location;
use crate::error::Error;
use crate::symbol::{FunctionRow, Symbol};
use crate::sys::{FunctionTable, RuntimeFunction, thread_id};
use stackwalk::sync::plain::Mutex;
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// By where each body starts, from the start of the cache.
type Bodies = BTreeMap<u32, Box<[RuntimeFunction]>>;

#[derive(Default)]
struct Rows {
    bodies: Mutex<Bodies>,
    /// The thread that is changing them, or zero. A heap that records its callers walks that thread's stack, and would
    /// wait for it. Relaxed: each thread looks only for itself.
    writer: AtomicU32,
}

impl Rows {
    fn change(&self, change: impl FnOnce(&mut Bodies)) {
        let mut bodies = self.bodies.lock();
        self.writer.store(thread_id(), Relaxed);
        change(&mut bodies);
        self.writer.store(0, Relaxed);
    }
}

/// The fixed part of an `UNWIND_INFO`: version and flags, the prologue's length, the count of slots, the frame register.
const HEADER_LEN: usize = 4;

pub(super) struct Tables {
    base: usize,
    rows: Arc<Rows>,
    _callback: FunctionTable,
}

pub(crate) fn hold_across_forks() -> Result<(), Error> {
    Ok(())
}

impl Tables {
    pub(super) fn can_use(symbol: &Symbol) -> bool {
        !symbol.function_table.is_empty()
    }

    pub(super) fn withdraw_stale(_code: Range<usize>) {}

    pub(super) fn new(code: Range<usize>) -> Result<Self, Error> {
        let (base, rows) = (code.start, Arc::<Rows>::default());
        let shared = rows.clone();
        let find = move |pc: usize| {
            if shared.writer.load(Relaxed) == thread_id() {
                return ptr::null();
            }
            let (at, bodies) = (pc.wrapping_sub(base) as u32, shared.bodies.lock());
            let rows = bodies.range(..=at).next_back().map_or(&[][..], |(_, rows)| rows);
            let row = rows.get(rows.partition_point(|&[_, end, _]| end <= at));
            row.filter(|&&[start, ..]| start <= at).map_or(ptr::null(), ptr::from_ref)
        };
        // SAFETY: a body's rows stay until it is freed, and whoever published it vouched for them.
        let _callback = unsafe { FunctionTable::install(code, Box::new(find)) }?;
        Ok(Self { base, rows, _callback })
    }

    pub(super) fn describe(
        &mut self,
        location: Location,
        symbol: &Arc<Symbol>,
    ) -> Result<(), &'static str> {
        let (table, len) = (&symbol.function_table, location.len);
        // The trap that follows a body may count as part of it.
        let is_inside = |row: &FunctionRow| {
            row.start < row.end
                && row.end as usize <= len + 1
                && row.unwind_info as usize + HEADER_LEN <= len
        };
        if !table.iter().all(is_inside) {
            return Err("a row of its function table is empty, or leads outside it");
        } else if !table.is_sorted_by(|earlier, later| earlier.end <= later.start) {
            return Err("the rows of its function table overlap, or are out of order");
        } else if !table.iter().all(|row| row.unwind_info.is_multiple_of(4)) {
            return Err("an UNWIND_INFO is not at a multiple of 4 bytes");
        }
        let start = self.offset(location);
        let rows =
            table.iter().map(|row| [row.start, row.end, row.unwind_info].map(|at| start + at));
        let rows = rows.collect();
        self.rows.change(|bodies| _ = bodies.insert(start, rows));
        Ok(())
    }

    pub(super) fn forget(&mut self, location: Location) {
        self.rows.change(|bodies| _ = bodies.remove(&self.offset(location)));
    }

    fn offset(&self, body: Location) -> u32 {
        (body.start.0 - self.base) as u32
    }
}

/// A function table for the pads of one body. `dwarf` documents each function.
pub(crate) struct PadRules(Vec<FunctionRow>);

impl PadRules {
    /// # Safety
    /// `body` is published with `symbol`, and is not freed during the call.
    pub(crate) unsafe fn new(
        symbol: &Symbol,
        body: Location,
        calls: &[usize],
        pads: &mut Vec<u8>,
    ) -> Self {
        let byte = |at: usize| {
            let place = ptr::with_exposed_provenance::<u8>(body.start.0 + at);
            // SAFETY: it is within the body, and no part of an `UNWIND_INFO` is patched.
            (at < body.len).then(|| unsafe { *place })
        };
        let row = |row: &FunctionRow| {
            let pad = |at: u32| {
                calls.partition_point(|&call| call < body.start.0 + at as usize) * PAD_LEN
            };
            let code =
                Some(pad(row.start) as u32..pad(row.end) as u32).filter(|it| !it.is_empty())?;
            let info = after_the_prologue((row.unwind_info as usize..).map_while(byte))?;
            let row = FunctionRow::new(code, pads.len() as u32);
            pads.extend(info);
            Some(row)
        };
        Self(symbol.function_table.iter().filter_map(row).collect())
    }

    pub(crate) fn describe(self, _start: usize, symbol: &mut Symbol) {
        symbol.function_table = self.0;
    }
}

/// A copy of an `UNWIND_INFO`, with no handler and a prologue of no length. Gives `None` unless it is of version 1 and
/// not chained: unwinding then stops at those pads.
fn after_the_prologue(mut info: impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    const VERSION: u8 = 0x07;
    const CHAINED: u8 = 0x20;
    let [kind, _, slots, frame] = [info.next()?, info.next()?, info.next()?, info.next()?];
    let mut copy = (kind & (VERSION | CHAINED) == 1).then(|| vec![1, 0, slots, frame])?;
    while copy.len() < HEADER_LEN + 2 * usize::from(slots) {
        let (_offset, operation) = (info.next()?, info.next()?);
        let operand_len = match (operation & 0xf, operation >> 4) {
            (0 | 2 | 3 | 10, _) => 0,
            (1, 0) | (4 | 8, _) => 2,
            (1 | 5 | 9, _) => 4,
            _ => return None,
        };
        copy.extend([0, operation]);
        copy.extend(info.by_ref().take(operand_len));
    }
    copy.resize(copy.len().next_multiple_of(4), 0);
    Some(copy)
}
