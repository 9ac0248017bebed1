//! Bracketed writes to published code.

use crate::support::*;
use codecache::{CodeCache, Entry, Error};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

/// The aligned word at `WORD` decides what the function returns.
#[cfg(target_arch = "x86_64")]
fn returning(value: u16) -> Vec<u8> {
    [&[0x0f, 0x1f, 0x00, 0xb8][..], &u32::from(value).to_le_bytes(), &[0xc3]].concat()
}

/// It loads a literal, since a move may not be replaced while it runs.
#[cfg(target_arch = "aarch64")]
fn returning(value: u16) -> Vec<u8> {
    [0x1800_0040, 0xd65f_03c0, value.into()].map(u32::to_le_bytes).concat()
}

const WORD: usize = if cfg!(target_arch = "x86_64") { 4 } else { 8 };

struct Function {
    entry: Entry<Constant>,
    runs_at: *const u8,
    written_at: *const u8,
}

fn function(cache: &CodeCache) -> Function {
    let (entry, code) = (cache.entry(), returning(0));
    let mut region = cache.reserve(code.len(), 16).unwrap();
    let (runs_at, bytes) = (region.address().0 as *const u8, region.bytes_mut().unwrap());
    bytes.copy_from_slice(&code);
    let written_at = bytes.as_ptr();
    // SAFETY: it is a move and a return.
    unsafe { cache.publish(&entry, region) }.unwrap();
    Function { entry, runs_at, written_at }
}

/// Gives the value from before.
fn set(cache: &CodeCache, function: *const u8, value: u32) -> u32 {
    let rewrite = cache.rewrite(function.wrapping_add(WORD), 4).unwrap();
    // SAFETY: it is one aligned store, and any value will do.
    let old = unsafe { AtomicU32::from_ptr(rewrite.as_mut_ptr().cast()) }.swap(value, SeqCst);
    rewrite.finish().unwrap();
    old
}

/// A cache with each backing that can be had here.
fn each_backing() -> Vec<CodeCache> {
    #[allow(unused_mut)]
    let mut caches = vec![cache()];
    #[cfg(unix)]
    caches.push(cache_with(|config| config.debuggable = true));
    // An emulator may have no seccomp, and there the first has a memfd.
    #[cfg(unix)]
    if caches[0].stats().coherence != codecache::Coherence::Remapping {
        caches.push(testkit::seccomp::denying(&[libc::SYS_mremap], cache));
        let backings = Vec::from_iter(caches.iter().map(|it| it.stats().backing));
        assert_eq!(backings[1..], [codecache::Backing::Private, codecache::Backing::Memfd]);
    }
    caches
}

#[test]
fn constant_changes_through_either_address_with_every_backing() {
    for cache in each_backing() {
        let Function { entry, runs_at, written_at } = function(&cache);
        assert_eq!(cache.rewrite(runs_at, 1).unwrap().as_mut_ptr().cast_const(), written_at);
        for (value, address) in (1..50).zip([runs_at, written_at].into_iter().cycle()) {
            assert_eq!(set(&cache, address, value), value - 1);
            assert_eq!(constant(&cache, &entry), Some(value));
        }
    }
}

#[test]
fn rewrite_shows_code_that_was_copied_in_and_ends_when_it_is_dropped() {
    for cache in each_backing() {
        let (entry, code) = (cache.entry::<Constant>(), returning(5));
        let mut region = cache.reserve(code.len(), 16).unwrap();
        region.write(0, &code).unwrap();
        let address = region.address().0 as *const u8;
        // SAFETY: it is a move and a return.
        unsafe { cache.publish(&entry, region) }.unwrap();
        let rewrite = cache.rewrite(address, code.len()).unwrap();
        // SAFETY: nothing runs the function meanwhile.
        unsafe { *rewrite.as_mut_ptr().add(WORD) += 1 };
        drop(rewrite);
        assert_eq!(constant(&cache, &entry), Some(6));
    }
}

#[test]
fn running_thread_sees_each_aligned_store_whole() {
    for cache in each_backing() {
        let (Function { entry, runs_at, .. }, is_over) = (function(&cache), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    assert!(matches!(constant(&cache, &entry), Some(0 | u32::MAX)));
                }
            });
            (0..200).for_each(|round| _ = set(&cache, runs_at, [u32::MAX, 0][round % 2]));
            is_over.store(true, SeqCst);
        });
    }
}

#[test]
fn rewrite_keeps_its_body_and_takes_only_bytes_of_a_published_one() {
    let cache = cache();
    let Function { entry, runs_at, .. } = function(&cache);
    let (len, reserved) = (returning(0).len(), region(&cache));
    let outside =
        [(runs_at, len + 1), (runs_at.wrapping_add(1), usize::MAX), (&raw const len as _, 1)];
    for (address, len) in outside.into_iter().chain([(reserved.address().0 as _, 1)]) {
        assert!(matches!(cache.rewrite(address, len), Err(Error::InvalidRange { .. })));
    }
    let rewrite = cache.rewrite(runs_at, len).unwrap();
    entry.retire();
    assert_eq!(freed(&cache), 0);
    rewrite.finish().unwrap();
    assert_eq!(freed(&cache), 1);
    assert!(matches!(cache.rewrite(runs_at, 1), Err(Error::InvalidRange { .. })));
}

#[test]
#[cfg(unix)]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn child_inherits_each_rewrite_and_keeps_its_own_to_itself() {
    use testkit::fork::{fork, join};
    testkit::in_own_process(|| {
        for cache in each_backing() {
            let Function { entry, runs_at, written_at } = function(&cache);
            for value in [1, 2] {
                set(&cache, runs_at, value);
                join(fork(), || {
                    assert_eq!(set(&cache, written_at, 9), value);
                    assert_eq!(constant(&cache, &entry), Some(9));
                });
                assert_eq!(constant(&cache, &entry), Some(value));
            }
        }
    });
}
