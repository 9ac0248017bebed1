//! What the system's unwinder knows of bodies.

use crate::support::*;
use codecache::{CodeAddr, CodeCache, Entry, Symbol};

/// A `.eh_frame` section that covers 8 bytes at `start` and has no rule for them.
fn eh_frame(start: CodeAddr) -> Vec<u8> {
    // Length, id, version 1, no augmentation, alignments 1 and -8, the return column, padding.
    let common = [12, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16, 0, 0, 0];
    // Length, and the distance back to the entry above.
    let header = [20, 0, 0, 0, 20, 0, 0, 0];
    [&common[..], &header, &start.0.to_le_bytes(), &8_usize.to_le_bytes(), &[0; 4]].concat()
}

fn define_described(cache: &CodeCache) -> (Entry<Host>, CodeAddr) {
    let (entry, mut region, mut symbol) = (cache.entry(), region(cache), Symbol::new("host"));
    let start = region.address();
    symbol.eh_frame = eh_frame(start);
    region.describe(symbol);
    publish(cache, &entry, region);
    (entry, start)
}

fn unwinder_knows(pc: CodeAddr) -> bool {
    unsafe extern "C" {
        fn _Unwind_Find_FDE(pc: usize, bases: *mut [usize; 3]) -> *const u8;
    }
    // SAFETY: `pc` is only compared, and `bases` has room for the three addresses that are written.
    !unsafe { _Unwind_Find_FDE(pc.0, &mut [0; 3]) }.is_null()
}

#[test]
fn unwinder_knows_a_body_until_it_is_freed_or_its_cache_goes() {
    let caches = [(); 2].map(|()| cache());
    let [(first, first_start), (second, second_start)] = caches.each_ref().map(define_described);
    let known = || [first_start, second_start].map(unwinder_knows);
    assert_eq!(known(), [true, true]);

    first.retire();
    assert_eq!(freed(&caches[0]), 1);
    assert_eq!(known(), [false, true]);

    drop((second, caches));
    assert_eq!(known(), [false, false]);
}
