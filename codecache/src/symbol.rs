//! What debuggers, profilers and backtraces are told about a body.

/// A description of a body for people, tools and the unwinder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Symbol {
    /// The function's name.
    pub name: String,
    /// The path of its source file, if it has one.
    pub file: Option<String>,
    /// Its line table, in order of offset.
    pub lines: Vec<LineRow>,
    /// A complete `.eh_frame` section for it, or nothing. Linux unwinds by it. Its addresses may be absolute or
    /// pc-relative, in any size, and publishing makes them absolute.
    pub eh_frame: Vec<u8>,
    /// The address that a pc-relative `eh_frame` was linked for. One that is part of the body needs none.
    pub eh_frame_address: Option<usize>,
    /// Its functions, in order of offset. Windows unwinds by them.
    pub function_table: Vec<FunctionRow>,
}

/// A Windows `RUNTIME_FUNCTION`, in bytes from the start of the body.
///
/// The `UNWIND_INFO` lies in the body too. Any address in that, such as a handler's, counts from the start of the
/// [cache's range](crate::CodeCache::code_range).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FunctionRow {
    /// Where the function begins.
    pub start: u32,
    /// Where it ends. Each call in it returns to an earlier byte.
    pub end: u32,
    /// Where its `UNWIND_INFO` lies: a multiple of 4.
    pub unwind_info: u32,
}

impl FunctionRow {
    /// The fixed part of an `UNWIND_INFO`: version and flags, the prologue's length, the count of slots, the frame register.
    pub(crate) const INFO_HEADER_LEN: usize = 4;

    /// The row for the function at `code`.
    pub fn new(code: std::ops::Range<u32>, unwind_info: u32) -> Self {
        Self { start: code.start, end: code.end, unwind_info }
    }
}

/// From `offset` up to the next row, the code comes from `line`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LineRow {
    /// Bytes from the start of the body.
    pub offset: u32,
    /// The source line, from 1.
    pub line: u32,
}

impl LineRow {
    /// The row for `line` that begins at `offset`.
    pub fn new(offset: u32, line: u32) -> Self {
        Self { offset, line }
    }
}

impl Symbol {
    /// A symbol with only a name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The source line of the code `offset` bytes into the body.
    pub fn line_at(&self, offset: usize) -> Option<u32> {
        let rows_before = self.lines.partition_point(|row| row.offset as usize <= offset);
        self.lines[..rows_before].last().map(|row| row.line)
    }
}
