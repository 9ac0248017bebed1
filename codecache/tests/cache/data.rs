//! Writable data beside the code, and where the cache lies.

use crate::support::*;
use codecache::{CodeCache, Config, Entry, Error, Region};
use std::ptr::NonNull;

/// A function that adds one to a counter, which it addresses relative to itself, and gives the sum.
fn counting(cache: &CodeCache) -> (Region, NonNull<u32>) {
    let mut region = cache.reserve(32, 16).unwrap();
    let (counter, start) = (region.data(4, 4).unwrap(), region.address().0 as i64);
    let target = counter.addr().get() as i64;
    #[cfg(target_arch = "x86_64")]
    let code = {
        let from = |end| i32::try_from(target - start - end).unwrap().to_le_bytes();
        [&[0xff, 0x05][..], &from(6), &[0x8b, 0x05], &from(12), &[0xc3]].concat()
    };
    #[cfg(target_arch = "aarch64")]
    let code = {
        let (pages, low) =
            (((target >> 12) - (start >> 12)) as u32, (target as u32 & 0xfff) / 4 * 0x400);
        let adrp = 0x9000_0001 | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5;
        [adrp, 0xb940_0020 | low, 0x1100_0400, 0xb900_0020 | low, 0xd65f_03c0]
            .map(u32::to_le_bytes)
            .concat()
    };
    region.write(0, &code).unwrap();
    (region, counter.cast())
}

fn published(cache: &CodeCache, region: Region) -> Entry<Constant> {
    let entry = cache.entry();
    // SAFETY: it only counts and returns.
    unsafe { cache.publish(&entry, region) }.unwrap();
    entry
}

#[test]
fn code_writes_its_data_which_outlives_its_attachments() {
    let cache = cache();
    let ((mut region, counter), (last, seen)) = (counting(&cache), std::sync::mpsc::channel());
    let address = counter.as_ptr().expose_provenance();
    // SAFETY: that the data is still there is under test.
    region.attach(OnDrop(move || last.send(unsafe { *(address as *const u32) }).unwrap()));
    let entry = published(&cache, region);
    assert_eq!([(); 3].map(|()| constant(&cache, &entry).unwrap()), [1, 2, 3]);
    entry.retire();
    assert_eq!((freed(&cache), seen.try_recv()), (1, Ok(3)));
    assert_eq!(counting(&cache).1, counter, "its room is used again");
}

#[test]
fn data_is_aligned_zeroed_and_reclaimed_when_there_is_no_room() {
    let cache = cache_with(|config| config.capacity = 1 << 20);
    let (entry, mut random) = (cache.entry(), fastrand::Rng::with_seed(1));
    for _ in 0..100 {
        let mut region = region(&cache);
        for len in [random.usize(..100), random.usize(..200_000)] {
            let align = 1 << random.u8(..=12);
            let data = region.data(len, align).unwrap();
            // SAFETY: the bytes are the region's.
            let bytes = unsafe { std::slice::from_raw_parts_mut(data.as_ptr(), len) };
            assert!(data.addr().get().is_multiple_of(align) && *bytes == *vec![0; len]);
            bytes.fill(0xff);
        }
        publish(&cache, &entry, region);
    }
    assert!(cache.stats().freed > 50);
    let mut region = region(&cache);
    assert!(matches!(region.data(8, 3), Err(Error::Alignment(3))));
    for len in [1 << 20, usize::MAX] {
        assert!(matches!(
            region.data(len, 8),
            Err(Error::NoRoomForData { capacity: 0x10_0000, .. })
        ));
    }
}

#[test]
fn data_is_within_reach_however_large_or_many_the_caches_are() {
    let capacities =
        [vec![Config::MAX_CAPACITY], [Config::MIN_CAPACITY, 64 << 20].repeat(6)].concat();
    let caches =
        Vec::from_iter(capacities.into_iter().map(|it| cache_with(|config| config.capacity = it)));
    for cache in &caches {
        let (region, counter) = counting(cache);
        assert!(
            (cache.code_range().start.0 + cache.capacity()).abs_diff(counter.addr().get())
                < 1 << 31
        );
        assert_eq!(constant(cache, &published(cache, region)), Some(1));
    }
}

// On aarch64 a cache of the default size is itself larger than a direct call's reach.
#[test]
#[cfg(target_arch = "x86_64")]
fn first_few_caches_lie_within_a_direct_call_of_the_host() {
    testkit::in_own_process(|| {
        let host = (counting as *const ()).addr();
        for cache in
            [false, cfg!(unix), false].map(|it| cache_with(|config| config.debuggable = it))
        {
            let code = cache.code_range();
            assert!(
                [code.start, code.end].iter().all(|it| it.0.abs_diff(host) < 1 << 31),
                "{code:?}, {host:#x}"
            );
        }
    });
}

#[test]
#[cfg(unix)]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn child_has_a_copy_of_the_data() {
    testkit::in_own_process(|| {
        let cache = cache();
        let entry = published(&cache, counting(&cache).0);
        assert_eq!(constant(&cache, &entry), Some(1));
        testkit::fork::join(testkit::fork::fork(), || {
            assert_eq!(constant(&cache, &entry), Some(2));
            assert_eq!(constant(&cache, &published(&cache, counting(&cache).0)), Some(1));
        });
        assert_eq!(constant(&cache, &entry), Some(2));
    });
}
