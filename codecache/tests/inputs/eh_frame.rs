//! Any bytes, given as a body's `.eh_frame`. If the cache takes them, the system's unwinder must find each function, and
//! no other code; and the section that the cache has made must say what gimli reads in the one that it was given.

use crate::bench::Bench;
use codecache::{CodeAddr, Entry, Error, Landing, Region, Symbol};
use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindContext, UnwindSection};
use std::collections::BTreeMap;

/// A word that ends in these bytes stands for the body's address plus its first two.
pub(crate) const IN_BODY: [u8; 6] = [0xad; _];

/// How far past the body's start the section was linked to lie.
pub(crate) const LINKED_AT: usize = 0x400;

/// The first byte of `input` gives the body's length. Gives whether the rest was taken, and whether it was refused.
pub(crate) fn check(input: &[u8]) -> [u32; 2] {
    let Some((&len, section)) = input.split_first() else { return [0, 0] };
    let len = 2 * usize::from(len) + 1;
    let (bench, mut region) = Bench::new(len, describe_neighbour);
    let (start, mut symbol) = (region.address().0, Symbol::new("subject"));
    (symbol.eh_frame, symbol.eh_frame_address) = (placed(section, start), Some(start + LINKED_AT));
    let given = symbol.eh_frame.clone();
    region.describe(symbol);
    let mut landing = Landing::new(CodeAddr(1 << 40));
    (1..=len).step_by(61).for_each(|offset| _ = landing.site(offset, 0));
    region.land_at(landing).unwrap();

    let entry: Entry = bench.cache.entry();
    // SAFETY: it is never called, so nothing unwinds by it.
    let outcome = unsafe { bench.cache.publish(&entry, region) };
    match outcome {
        Ok(body) => {
            let made = &bench.cache.symbol(body).unwrap().eh_frame;
            let (said, kept) = (rules(&given, start, len), rules(made, start, len));
            for (&pc, rule) in &said {
                assert!(function_at(pc).is_some(), "the unwinder lacks offset {}", pc - start);
                assert!(
                    rule.is_none() || kept.get(&pc) == Some(rule),
                    "offset {}: {rule:?} became {:?}",
                    pc - start,
                    kept.get(&pc)
                );
            }
            for function in (start..start + len).step_by(8).filter_map(function_at) {
                assert!((start..start + len).contains(&function));
            }
            // Its pads get rules that are made from these.
            assert_eq!(entry.invalidate().unwrap(), 1);
            bench.cache.reclaim().unwrap();
        }
        Err(ref error) => assert!(matches!(error, Error::Unwinding { .. }), "{error}"),
    }
    assert!(
        (start..start + len).step_by(8).all(|pc| function_at(pc).is_none()),
        "it is still described"
    );
    for &(_, CodeAddr(neighbour)) in &bench.neighbours {
        assert_eq!([neighbour, neighbour + 59].map(function_at), [Some(neighbour); 2]);
    }
    bench.finish();
    [outcome.is_ok(), outcome.is_err()].map(u32::from)
}

fn placed(section: &[u8], start: usize) -> Vec<u8> {
    let mut section = section.to_vec();
    for at in 0..section.len() {
        if let Some(word) = section[at..].first_chunk_mut::<8>().filter(|it| it[2..] == IN_BODY) {
            *word = (start + usize::from(u16::from_le_bytes([word[0], word[1]]))).to_le_bytes();
        }
    }
    section
}

fn describe_neighbour(region: &mut Region) {
    let common = [12, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0x0c, 7, 8];
    let (head, code) =
        ([20, 0, 0, 0, 20, 0, 0, 0], [region.address().0, 60].map(usize::to_le_bytes));
    let mut symbol = Symbol::new("neighbour");
    symbol.eh_frame = [&common[..], &head, code.as_flattened(), &[0; 4]].concat();
    region.describe(symbol);
}

/// Where the function begins that the system's unwinder has for `pc`.
fn function_at(pc: usize) -> Option<usize> {
    unsafe extern "C" {
        fn _Unwind_Find_FDE(pc: usize, bases: *mut [usize; 3]) -> *const u8;
    }
    let mut bases = [0; 3];
    // SAFETY: `pc` is only compared, and `bases` has room for the three addresses that are written.
    let description = unsafe { _Unwind_Find_FDE(pc, &mut bases) };
    (!description.is_null()).then_some(bases[2])
}

/// For some addresses of each function that begins in the body, its rules as text, if gimli can work them out.
fn rules(section: &[u8], start: usize, len: usize) -> BTreeMap<usize, Option<String>> {
    let (section, mut context) = (EhFrame::new(section, LittleEndian), UnwindContext::new());
    let bases = BaseAddresses::default().set_eh_frame((start + LINKED_AT) as u64);
    let (mut entries, mut rules) = (section.entries(&bases), BTreeMap::new());
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let Ok(function) = partial.parse(EhFrame::cie_from_offset) else { continue };
        let first = function.initial_address() as usize;
        if !(start..start + len).contains(&first) {
            continue;
        }
        for pc in (first..start + len).take(function.len() as usize).step_by(4) {
            let row = function.unwind_info_for_address(&section, &bases, &mut context, pc as u64);
            let rule = row
                .ok()
                .map(|row| format!("{:?} {:?}", row.cfa(), Vec::from_iter(row.registers())));
            // gimli names an expression by its place in the section.
            rules.insert(pc, rule.filter(|it| !it.contains("Expression")));
        }
    }
    rules
}
