//! What only Windows has: sections, Win32 fibers and function tables.

use crate::support::*;
use codecache::stackwalk::{self, StackState};
use codecache::{Backing, CodeCache, Config, Entry, Error, FunctionRow, Holder, Landing, Symbol};
use std::panic::{self, AssertUnwindSafe};
use testkit::landing::{LandingHost, landing, with_arguments};
use testkit::windows::{PAGE_EXECUTE_READ, PAGE_READWRITE, Win32Fiber, protection};

#[test]
fn pages_are_committed_as_they_are_reserved_and_never_both_writable_and_executable() {
    let cache = cache();
    let start = cache.code_range().start.0;
    assert_eq!((protection(start), cache.stats().backing), (None, Backing::Section));
    let mut region = host_region(&cache, 10_000).unwrap();
    let written = region.bytes_mut().unwrap().as_ptr().addr();
    for offset in [0, 9_999] {
        assert_eq!(protection(region.address().0 + offset), Some(PAGE_EXECUTE_READ));
        assert_eq!(protection(written + offset), Some(PAGE_READWRITE));
    }
    assert_eq!(protection(start + (16 << 10)), None);
}

#[test]
fn empty_pages_are_given_back_and_can_be_used_again() {
    let cache = cache();
    for _ in 0..2 {
        let entries = Vec::from_iter((0..200).map(|_| cache.entry()));
        entries
            .iter()
            .for_each(|entry| _ = publish(&cache, entry, host_region(&cache, 4090).unwrap()));
        cache.attach(|_| entries.iter().for_each(|entry| inside(entry, || ()))).unwrap();
        assert!(cache.stats().resident_bytes >= 800_000);
        drop(entries);
        assert_eq!((freed(&cache), cache.stats().resident_bytes), (200, 0));
    }
}

#[test]
fn setting_that_has_no_counterpart_is_refused_with_the_reason() {
    let refusal = |adjust: fn(&mut Config)| {
        let mut config = Config::default();
        adjust(&mut config);
        CodeCache::new(config).unwrap_err().to_string()
    };
    assert!(refusal(|config| config.debuggable = true).contains("breakpoint"));
}

#[test]
fn registered_fiber_keeps_its_body_and_goes_on_on_another_thread() {
    for cache in each_cache() {
        let entry = defined(&cache);
        let called = entry.clone();
        let fiber =
            Win32Fiber::new(move |this| inside(&called, || carrier().suspending(|| this.leave())));
        // SAFETY: it is dropped before the fiber.
        let mut stack = unsafe { cache.registry().register_stack(fiber.bounds()) }.unwrap();
        let mut run = |ends| {
            let mount = |carrier: codecache::Carrier| {
                // SAFETY: the switch is to that stack, which parks inside `suspending` and then ends.
                let mounted = unsafe { carrier.mount(&mut stack) };
                fiber.enter();
                if ends { mounted.finish() } else { mounted.unmount() }
            };
            cache.attach(mount).unwrap();
        };
        run(false);
        entry.retire();
        assert_eq!(freed(&cache), 0);
        elsewhere(|| run(true));
        assert_eq!(freed(&cache), 1);
    }
}

/// The information block then describes the fiber, which must not be taken for the thread's own stack.
#[test]
fn thread_whose_first_attach_is_on_a_fiber_can_pass_that_fiber_on() {
    let cache = cache();
    let entry = defined(&cache);
    let (attached, called) = (cache.clone(), entry.clone());
    let fiber = Win32Fiber::new(move |this| {
        attached.attach(|_| inside(&called, || stackwalk::blocking(|| this.leave()))).unwrap();
    });
    elsewhere(|| fiber.enter());
    entry.retire();
    let holders = &cache.retained().unwrap()[0].holders;
    assert!(
        matches!(holders[..], [Holder::Stack { stack, .. }] if stack.state == StackState::Parked)
    );
    elsewhere(|| fiber.enter());
    assert_eq!(freed(&cache), 1);
}

const INFO: u32 = 32;

/// A `LandingHost` with a function table, or else with these rows.
fn described(cache: &CodeCache, rows: &[FunctionRow]) -> Result<Entry<LandingHost>, Error> {
    // After 8 bytes of prologue: `rbp` is the frame register; allocate 32 bytes, set it, push it.
    const UNWIND_INFO: [u8; 12] = [1, 8, 3, 0x05, 8, 0x32, 4, 0x03, 1, 0x50, 0, 0];
    let (entry, mut region) = (cache.entry(), host_region(cache, 44)?);
    region.write(INFO as usize, &UNWIND_INFO)?;
    let (mut symbol, mut landing) = (Symbol::new("f"), Landing::new(landing()));
    symbol.function_table = rows.to_vec();
    landing.site(1, 0).site(code::UP_TO_THE_CALL.len(), 0);
    region.describe(symbol);
    region.land_at(landing)?;
    // SAFETY: it is a `LandingHost`, and any table that is accepted is true of it.
    unsafe { cache.publish(&entry, region) }.map(|_| entry)
}

#[test]
fn panic_passes_through_a_frame_whether_or_not_it_has_been_evacuated() {
    let cache = cache();
    for evacuates in [false, true] {
        let entry = described(&cache, &[FunctionRow::new(0..INFO, INFO)]).unwrap();
        let work = || {
            if evacuates {
                assert_eq!((entry.invalidate().unwrap(), freed(&cache)), (1, 1));
            }
            panic::resume_unwind(Box::new(7))
        };
        // SAFETY: the body is a `LandingHost`.
        let call = |carrier| unsafe {
            with_arguments(work, |_| unreachable!(), |it| entry.call(carrier, it))
        };
        let outcome = cache
            .attach(|carrier| panic::catch_unwind(AssertUnwindSafe(|| call(carrier))))
            .unwrap();
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&7));
        drop(entry);
        cache.reclaim().unwrap();
    }
}

#[test]
fn function_table_that_cannot_be_right_is_refused() {
    let (cache, row) = (cache(), FunctionRow::new);
    for (rows, reason) in [
        (vec![row(0..46, INFO)], "outside"),
        (vec![row(0..8, 44)], "outside"),
        (vec![row(8..16, INFO), row(0..8, INFO)], "order"),
        (vec![row(0..8, INFO + 2)], "multiple"),
    ] {
        let error = described(&cache, &rows).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    assert_eq!(cache.stats().used_bytes, 0);
}
