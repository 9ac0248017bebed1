//! Bodies. A body is one compiled version of one function. Addresses of code are integers: cast one to call it.

use super::prelude::*;
use codecache::{BodyId, FunctionRow, LineRow, Location, Symbol};
use std::ffi::CString;
use std::ptr;

/// Names one body, and no other ever. It keeps nothing alive, and a stale one is harmless.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct exuvia_body {
    /// From 1, in the order of reserving. Zero stands for no body.
    pub serial: u64,
    pub opaque: u64,
}

/// Where a body is.
#[repr(C)]
pub struct exuvia_location {
    pub body: exuvia_body,
    pub start: usize,
    pub length: size_t,
    /// What exuvia_region_tag was given, or zero.
    pub tag: u64,
}

/// The addresses from `start` up to, and without, `end`.
#[repr(C)]
pub struct exuvia_range {
    pub start: usize,
    pub end: usize,
}

/// From `offset` up to the next row, the code comes from `line`.
#[repr(C)]
pub struct exuvia_line {
    pub offset: u32,
    pub line: u32,
}

/// A Windows RUNTIME_FUNCTION, in bytes from the start of the body. The UNWIND_INFO lies in the body too, and any
/// address in that counts from the start of the cache's code.
#[repr(C)]
pub struct exuvia_function {
    pub start: u32,
    pub end: u32,
    pub unwind_info: u32,
}

/// What debuggers, profilers and unwinders are told of a body. All but the name may be zero.
#[repr(C)]
pub struct exuvia_symbol {
    pub name: *const c_char,
    pub file: *const c_char,
    /// In order of offset.
    pub lines: *const exuvia_line,
    pub line_count: size_t,
    /// A whole .eh_frame section, by which Linux unwinds. If its addresses are pc-relative, it is part of the body, or
    /// else this points at where it was linked to lie.
    pub eh_frame: *const u8,
    pub eh_frame_length: size_t,
    /// In order of offset. Windows unwinds by them.
    pub functions: *const exuvia_function,
    pub function_count: size_t,
}

impl exuvia_body {
    pub(super) fn id(self) -> Result<BodyId> {
        given(BodyId::from_words([self.serial, self.opaque]), "the body")
    }

    pub(super) fn of(id: impl Into<Option<BodyId>>) -> Self {
        let [serial, opaque] = id.into().map_or([0; 2], BodyId::to_words);
        Self { serial, opaque }
    }
}

impl From<Location> for exuvia_location {
    fn from(Location { body, start, len, tag, .. }: Location) -> Self {
        Self { body: exuvia_body::of(body), start: start.0, length: len, tag }
    }
}

impl exuvia_symbol {
    /// # Safety
    /// Its pointers lead to what its fields say.
    pub(super) unsafe fn copy(&self) -> Result<Symbol> {
        // SAFETY: each pointer goes with its own count.
        let (name, file, lines, eh_frame, functions) = unsafe {
            (
                text(self.name, "the symbol's name")?,
                text(self.file, "the symbol's file")?,
                list(self.lines, self.line_count, "the list of lines")?,
                list(self.eh_frame, self.eh_frame_length, "the .eh_frame")?,
                list(self.functions, self.function_count, "the list of functions")?,
            )
        };
        if !lines.is_sorted_by_key(|row| row.offset) {
            return Err(bad_argument("the symbol's lines are not in order of offset"));
        }
        let mut symbol = Symbol::new(given(name, "the symbol's name")?);
        symbol.lines = lines.iter().map(|row| LineRow::new(row.offset, row.line)).collect();
        (symbol.file, symbol.eh_frame) = (file.map(str::to_owned), eh_frame.to_vec());
        symbol.eh_frame_address = Some(self.eh_frame.addr());
        let row = |row: &exuvia_function| FunctionRow::new(row.start..row.end, row.unwind_info);
        symbol.function_table = functions.iter().map(row).collect();
        Ok(symbol)
    }

    pub(super) fn lend(symbol: Option<&Symbol>, work: impl FnOnce(*const Self)) {
        let Some(symbol) = symbol else { return work(ptr::null()) };
        let in_c = |text: &str| CString::new(text).expect("it came from C");
        let (name, file) = (in_c(&symbol.name), symbol.file.as_deref().map(in_c));
        let lines =
            symbol.lines.iter().map(|row| exuvia_line { offset: row.offset, line: row.line });
        let lines = Vec::from_iter(lines);
        let row = |&FunctionRow { start, end, unwind_info, .. }| exuvia_function {
            start,
            end,
            unwind_info,
        };
        let functions = Vec::from_iter(symbol.function_table.iter().map(row));
        work(&Self {
            name: name.as_ptr(),
            file: file.as_ref().map_or(ptr::null(), |file| file.as_ptr()),
            lines: lines.as_ptr(),
            line_count: lines.len(),
            eh_frame: symbol.eh_frame.as_ptr(),
            eh_frame_length: symbol.eh_frame.len(),
            functions: functions.as_ptr(),
            function_count: functions.len(),
        });
    }
}
