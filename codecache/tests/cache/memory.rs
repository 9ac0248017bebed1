//! The memory that code lives in.

use crate::support::*;
use codecache::{CodeAddr, CodeCache, Error};

fn read(start: CodeAddr, len: usize) -> Vec<u8> {
    // SAFETY: callers pass part of a live cache's range, which is readable.
    unsafe { std::slice::from_raw_parts(start.0 as *const u8, len) }.to_vec()
}

/// The lines of `/proc/self/smaps` for the mapping that holds the cache's code.
#[cfg(unix)]
fn mapping(cache: &CodeCache) -> Vec<String> {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let spans_code = |line: &str| {
        let (low, high) = line.split(' ').next()?.split_once('-')?;
        let span = usize::from_str_radix(low, 16).ok()?..usize::from_str_radix(high, 16).ok()?;
        Some(span.contains(&cache.code_range().start.0))
    };
    smaps.lines().skip_while(|line| spans_code(line) != Some(true)).map(String::from).collect()
}

/// As the kernel counts them.
#[cfg(unix)]
fn resident_bytes(cache: &CodeCache) -> usize {
    let page = testkit::page_size();
    let (start, len) = (cache.code_range().start.0, cache.capacity());
    let mut pages = vec![0; len.div_ceil(page)];
    // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
    assert_eq!(unsafe { libc::mincore(start as *mut _, len, pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|&&state| state & 1 == 1).count() * page
}

/// Emulators do not write through `/proc/thread-self/mem` as the kernel does, and map code as they please.
#[cfg(unix)]
#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "needs a real kernel, and CI emulates this target"
)]
fn code_runs_from_memory_that_is_not_writable() {
    for (debuggable, permissions) in [(false, " r-xs "), (true, " r-xp ")] {
        let cache = cache_with(|config| config.debuggable = debuggable);
        let entry = defined(&cache);
        let mut ran = false;
        cache.attach(|_| inside(&entry, || ran = true)).unwrap();
        assert!(ran);
        assert!(mapping(&cache)[0].contains(permissions), "{}", mapping(&cache)[0]);
    }
}

#[test]
fn padding_and_freed_code_are_traps() {
    let cache = cache();
    let entry = defined(&cache);
    let start = entry.cell().load();
    assert_eq!(read(start, 64)[40..], code::TRAP.repeat(6));
    entry.retire();
    assert!(read(start, 64).starts_with(code::UP_TO_THE_CALL));
    assert_eq!(freed(&cache), 1);
    assert_eq!(read(start, 64), code::TRAP.repeat(16));
}

#[cfg(unix)]
#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "needs a real kernel, and CI emulates this target"
)]
fn empty_pages_go_back_to_the_system() {
    for debuggable in [false, true] {
        let cache = cache_with(|config| config.debuggable = debuggable);
        let filler = code::NOP.repeat(4000 / code::NOP.len());
        let entries = (0..1000).map(|_| {
            let (mut body, entry) = (host_region(&cache, 4090).unwrap(), cache.entry());
            body.write(64, &filler).unwrap();
            publish(&cache, &entry, body);
            entry
        });
        let mut entries: Vec<_> = entries.collect();
        assert!(resident_bytes(&cache) >= 4_000_000);
        let kept = entries.swap_remove(500);
        drop(entries);
        assert_eq!(freed(&cache), 999);
        assert!(resident_bytes(&cache) <= 128 << 10, "{}", resident_bytes(&cache));
        assert_eq!(cache.stats().resident_bytes, resident_bytes(&cache));
        cache.attach(|_| inside(&kept, || ())).unwrap();
    }
}

#[cfg(unix)]
#[test]
#[cfg_attr(
    not(target_arch = "x86_64"),
    ignore = "needs a real kernel, and CI emulates this target"
)]
fn child_that_does_not_inherit_has_no_way_to_the_parents_code() {
    testkit::in_own_process(child_has_no_way_to_the_code);
}

#[cfg(unix)]
fn child_has_no_way_to_the_code() {
    for debuggable in [false, true] {
        let cache =
            cache_with(|config| (config.debuggable, config.inheritable) = (debuggable, false));
        let (entry, mut unpublished) = (defined(&cache), region(&cache));
        let (start, answer) = (cache.code_range().start, cache.entry());
        define_constant(&cache, &answer, 1);
        let before = read(start, 256);

        // SAFETY: the child leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = matches!(unpublished.write(0, &code::TRAP), Err(Error::Forked))
                && matches!(cache.reserve(8, 16), Err(Error::Forked))
                && matches!(cache.reclaim(), Err(Error::Forked))
                && constant(&cache, &answer).is_none();
            // SAFETY: at worst it makes the cache's own view writable.
            let unmapped = unsafe { libc::mprotect(start.0 as *mut _, 1, libc::PROT_WRITE) } != 0;
            drop((entry, unpublished));
            // SAFETY: it ends the child.
            unsafe { libc::_exit(i32::from(!(refused && unmapped))) };
        }
        let mut status = -1;
        // SAFETY: the child is ours.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert_eq!(read(start, 256), before);
        cache.attach(|_| inside(&entry, || ())).unwrap();
    }
}

#[test]
#[should_panic(expected = "do not fit a region of 40")]
fn write_past_the_region_is_refused() {
    let _ = region(&cache()).write(37, &[0; 4]);
}

/// What an emulator gets wrong unless it is told.
#[test]
fn reused_address_runs_the_new_code() {
    for debuggable in [false, cfg!(unix)] {
        assert_reused_addresses_run_new_code(&cache_with(|config| config.debuggable = debuggable));
    }
}

#[cfg(unix)]
#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn file_size_limit_does_not_bound_the_cache() {
    testkit::in_own_process(|| {
        let limit = libc::rlimit { rlim_cur: 4096, rlim_max: 4096 };
        // SAFETY: the limit is valid for the call.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        let cache = cache();
        assert_reused_addresses_run_new_code(&cache);
        assert_eq!(cache.stats().backing, codecache::Backing::SharedMemory);
    });
}

#[cfg(unix)]
#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "an emulator shows its own view of the mappings")]
fn core_dump_takes_the_code_and_not_the_room_for_it() {
    let cache = cache();
    let entry = defined(&cache);
    let (code, pin) = (cache.code_range(), entry.pin().unwrap());
    let (maps, mut mapping, mut dumped) =
        (std::fs::read_to_string("/proc/self/smaps").unwrap(), 0..0, Vec::new());
    for line in maps.lines() {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let range = line.split(' ').next().unwrap().split_once('-');
        if let Some(range) = range.and_then(|(low, high)| Some(hex(low)?..hex(high)?)) {
            mapping = range;
        } else if line.starts_with("VmFlags:") && !line.contains(" dd") {
            dumped.push(mapping.clone());
        }
    }
    dumped.retain(|it| (code.start.0..code.end.0).contains(&it.start));
    assert!(dumped.iter().any(|it| it.contains(&pin.address().0)), "{dumped:x?}");
    assert!(dumped.iter().map(|it| it.len()).sum::<usize>() <= 256 << 10, "{dumped:x?}");
}

#[test]
fn records_are_counted_and_go_back_while_the_bodies_beside_them_stay_intact() {
    const BODIES: usize = 60_000;
    let cache = cache_with(|config| config.threshold = None);
    let defined = |number: usize| {
        let (entry, mut region) = (cache.entry(), constant_region(&cache, number as u16));
        region.tag(number as u64 % 2);
        // SAFETY: the region holds a `Constant`.
        let body = unsafe { cache.publish(&entry, region) }.unwrap();
        (number, entry, body)
    };
    let mut all = Vec::new();
    for _ in 0..2 {
        all.extend((0..BODIES).map(defined));
        let full = cache.stats().metadata_bytes;
        assert!((100 * BODIES..200 * BODIES).contains(&full), "{full}");
        all.retain(|(number, ..)| number % 30_001 == 30_000 || number % 59_998 == 0);
        cache.reclaim().unwrap();
        let left = cache.stats().metadata_bytes;
        assert!(left < full / 5, "{left} of {full}");
        for (number, entry, body) in &all {
            assert_eq!(constant(&cache, entry), Some(*number as u32));
            assert_eq!(cache.lookup(entry.cell().load()).unwrap().body, *body);
        }
    }
}

#[test]
fn pages_that_a_due_cycle_empties_stay_for_the_next_installs_until_a_cycle_is_asked_for() {
    const THRESHOLD: usize = 256 << 10;
    let cache = cache_with(|config| config.threshold = Some(THRESHOLD));
    let (entry, mut most) = (cache.entry(), 0);
    while cache.stats().cycles < 3 {
        publish(&cache, &entry, host_region(&cache, 1000).unwrap());
        let resident = cache.stats().resident_bytes;
        assert!((most..=2 * THRESHOLD).contains(&resident), "{resident} after {most}");
        most = resident;
    }
    assert!(freed(&cache) > 0);
    assert!(cache.stats().resident_bytes < THRESHOLD / 4);
}
