//! A function table for pads: that of the body, with each row moved to the pads of the calls that it covers.

use crate::arch::PAD_LEN;
use crate::symbol::FunctionRow;

/// `byte` reads the body, which lies at `start`. The `UNWIND_INFO` of each row is appended to `pads`.
pub(super) fn function_table_of_pads(
    table: &[FunctionRow],
    byte: impl Fn(usize) -> Option<u8>,
    calls: &[usize],
    start: usize,
    pads: &mut Vec<u8>,
) -> Vec<FunctionRow> {
    let row = |row: &FunctionRow| {
        let pad =
            |at: u32| (calls.partition_point(|&call| call < start + at as usize) * PAD_LEN) as u32;
        let code = Some(pad(row.start)..pad(row.end)).filter(|it| !it.is_empty())?;
        let info = after_the_prologue((row.unwind_info as usize..).map_while(&byte))?;
        let row = FunctionRow::new(code, pads.len() as u32);
        pads.extend(info);
        Some(row)
    };
    table.iter().filter_map(row).collect()
}

/// A copy of an `UNWIND_INFO`, with no handler and a prologue of no length. Gives `None` unless it is of version 1 and
/// not chained: unwinding then stops at those pads.
fn after_the_prologue(mut info: impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    const VERSION: u8 = 0x07;
    const CHAINED: u8 = 0x20;
    let [kind, _, slots, frame] = [info.next()?, info.next()?, info.next()?, info.next()?];
    let mut copy = (kind & (VERSION | CHAINED) == 1).then(|| vec![1, 0, slots, frame])?;
    while copy.len() < FunctionRow::INFO_HEADER_LEN + 2 * usize::from(slots) {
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
