//! An `.eh_frame` for pads: that of the body, with each row moved to the pads of the calls that it covers.

use crate::arch::PAD_LEN;
use crate::eh_frame::{self, ADVANCE_LOC4, Description, Reader};
use std::ops::Range;

pub(super) fn eh_frame_of_pads(
    eh_frame: &[u8],
    body: Range<usize>,
    calls: &[usize],
    pads: usize,
) -> Vec<u8> {
    let mut section = Vec::new();
    for description in eh_frame::descriptions(eh_frame, &body) {
        let [first, end] = [description.code.start, description.code.end]
            .map(|at| calls.partition_point(|&call| call < at));
        if first < end
            && let Ok(instructions) = moved(&description, &calls[first..end])
        {
            let mut augmentation = description.augmentation.to_vec();
            augmentation.iter_mut().skip(1).for_each(|byte| *byte = 0);
            let code = pads + first * PAD_LEN..pads + end * PAD_LEN;
            let rest = [&augmentation[..], &instructions];
            eh_frame::push_description(&mut section, description.common, code, rest);
        }
    }
    if !section.is_empty() {
        section.extend([0; 4]);
    }
    section
}

/// After an error, unwinding stops at these pads.
fn moved(description: &Description<'_>, calls: &[usize]) -> Result<Vec<u8>, &'static str> {
    // After the id and the version.
    let mut common = Reader { rest: &description.common[5..], offset: 0 };
    let (_augmentation, unit) = (common.string()?, common.leb128()?);
    let (mut from, mut moved) = (Reader { rest: &description.instructions, offset: 0 }, Vec::new());
    let (mut address, mut pad) = (description.code.start, 0);
    while let (start, Ok(opcode)) = (from, from.byte()) {
        if let Some(units) = from.operands(opcode)? {
            address = address.saturating_add(units.saturating_mul(unit));
            continue;
        }
        let next = calls.partition_point(|&call| call < address);
        if next > pad {
            let units = ((next - pad) * PAD_LEN).checked_div(unit).ok_or("no unit")?;
            moved.extend([ADVANCE_LOC4].into_iter().chain((units as u32).to_ne_bytes()));
            pad = next;
        }
        moved.extend(start.up_to(from));
    }
    Ok(moved)
}
