//! Calling conventions and argument types, and code that is written in place.

use crate::support::*;
use codecache::{CodeCache, Entry, call};
use dynasmrt::{SimpleAssembler, dynasm};

fn with_code<F>(cache: &CodeCache, code: &[u8]) -> Entry<F> {
    let (entry, mut region) = (cache.entry(), cache.reserve(code.len(), 16).unwrap());
    region.write(0, code).unwrap();
    // SAFETY: each test gives a whole function of its type.
    unsafe { cache.publish(&entry, region) }.unwrap();
    entry
}

/// `fn(total: &mut u64, more: &u64) -> &u64 { *total += *more; total }`
fn add_in_place() -> Vec<u8> {
    let mut code = SimpleAssembler::new();
    #[cfg(windows)]
    dynasm!(code; .arch x64; mov rax, [rdx]; add [rcx], rax; mov rax, rcx; ret);
    #[cfg(all(target_arch = "x86_64", not(windows)))]
    dynasm!(code; .arch x64; mov rax, [rsi]; add [rdi], rax; mov rax, rdi; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64; ldr x1, [x1]; ldr x2, [x0]; add x2, x2, x1; str x2, [x0]; ret);
    code.finalize()
}

type AddInPlace = for<'a> extern "C" fn(&'a mut u64, &u64) -> &'a u64;

#[test]
fn references_go_in_and_come_out() {
    for cache in each_cache() {
        let add = with_code::<AddInPlace>(&cache, &add_in_place());
        let (mut total, by_reference) = (40, &add);
        let twice = |carrier| {
            let total = &mut total;
            call!(add, carrier, total, &1)?;
            call!(by_reference, carrier, total, &1).copied()
        };
        assert_eq!(cache.attach(twice).unwrap(), Some(42));
    }
}

#[test]
fn unsafe_function_takes_pointers() {
    let cache = cache();
    let add = with_code::<unsafe extern "C" fn(*mut u64, *const u64)>(&cache, &add_in_place());
    let mut total = 40;
    // SAFETY: both point to live numbers.
    cache.attach(|carrier| unsafe { call!(add, carrier, &mut total, &2) }).unwrap().unwrap();
    assert_eq!(total, 42);
}

#[test]
fn argument_that_frees_the_body_does_not_free_it_under_the_call() {
    for cache in each_cache() {
        let add = with_code::<AddInPlace>(&cache, &add_in_place());
        let meddle = || (add.retire(), freed(&cache) as u64 + 2).1;
        let mut total = 40;
        cache.attach(|carrier| _ = call!(add, carrier, &mut total, &meddle())).unwrap();
        assert_eq!((total, freed(&cache)), (42, 1));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn each_convention_finds_its_arguments() {
    let cache = cache();
    let (mut sysv, mut win) = (SimpleAssembler::new(), SimpleAssembler::new());
    dynasm!(sysv; .arch x64; mov rax, rdi; sub rax, rsi; ret);
    dynasm!(win; .arch x64; mov rax, rcx; sub rax, rdx; ret);
    let sysv = with_code::<extern "sysv64" fn(u64, u64) -> u64>(&cache, &sysv.finalize());
    let win = with_code::<extern "win64" fn(u64, u64) -> u64>(&cache, &win.finalize());
    let both = |carrier| [sysv.call(carrier, (50, 8)), win.call(carrier, (50, 8))];
    assert_eq!(cache.attach(both).unwrap(), [Some(42); 2]);
}

#[test]
fn pinned_body_can_be_called_on_any_thread_after_it_is_retired() {
    for cache in each_cache() {
        let (entry, other) = (defined(&cache), defined(&cache));
        let pin = entry.pin().unwrap();
        define(&cache, &entry);
        assert_eq!(freed(&cache), 0);
        let held = |carrier| entry.hold_pinned(carrier, &pin, |held| held.address());
        assert_eq!(elsewhere(|| cache.attach(held).unwrap()), Some(pin.address()));
        let wrong = || _ = cache.attach(|carrier| other.hold_pinned(carrier, &pin, |_| ()));
        assert_eq!(panic_message(wrong), "the pin is of another entry");
    }
}

fn written_in_place(cache: &CodeCache) {
    let (code, entry) = (add_in_place(), cache.entry::<AddInPlace>());
    let mut region = cache.reserve(10_000, 16).unwrap();
    region.write(0, &code[..4]).unwrap();
    let cursor = region.bytes_mut().unwrap().as_mut_ptr();
    region.write(4, &code[4..8]).unwrap();
    // SAFETY: the bytes stay where they are until the region is published.
    unsafe { cursor.add(8).copy_from(code[8..].as_ptr(), code.len() - 8) };
    region.truncate(code.len());
    assert_eq!((&*region.bytes_mut().unwrap(), cache.stats().used_bytes), (&code[..], 32));
    let start = region.address();
    // SAFETY: the code is a whole function of that type.
    unsafe { cache.publish(&entry, region) }.unwrap();

    assert_eq!(cache.lookup(start).unwrap().len, code.len());
    assert_eq!(cache.reserve(100, 16).unwrap().address().0, start.0 + 32, "the rest is free");
    let mut total = 40;
    cache.attach(|carrier| _ = call!(entry, carrier, &mut total, &2)).unwrap();
    assert_eq!(total, 42);
    drop(entry);
    assert_eq!((freed(cache), cache.stats().used_bytes), (1, 0));
}

#[test]
fn region_can_be_written_through_a_pointer_and_cut_to_length() {
    written_in_place(&cache());
}

#[cfg(unix)]
#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "needs a real kernel, and CI emulates this target"
)]
fn debuggable_region_can_be_written_through_a_pointer_too() {
    written_in_place(&cache_with(|config| config.debuggable = true));
}
