//! Caches of machine code that calls back into Rust, and coroutines that park inside it.

use codecache::{
    BodyId, CallSite, Carrier, CodeCache, Config, Entry, Reclaimer, Region, Target, Walker,
};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
pub(crate) use testkit::host::{self, Host, code};
pub(crate) use testkit::{Green, OnDrop};

pub(crate) const RECLAIMERS: [Reclaimer; 2] = [Reclaimer::Concurrent, Reclaimer::StopTheWorld];

/// A cache for each reclaimer with each walker. Under the conservative one, a count of frees is exact
/// only while no stack that has run the code is attached or parked.
pub(crate) fn each_cache() -> impl Iterator<Item = CodeCache> {
    let with = |walker| RECLAIMERS.map(|it| cache_with(|c| (c.reclaimer, c.walker) = (it, walker)));
    testkit::WALKERS.into_iter().chain([Walker::Bracketed]).flat_map(with)
}

/// A precise cache that runs no cycle unasked, so that tests can count frees exactly.
pub(crate) fn cache_with(adjust: impl FnOnce(&mut Config)) -> CodeCache {
    let mut config = Config::default();
    config.walker = Walker::Precise;
    config.threshold = None;
    config.deadline *= 20;
    adjust(&mut config);
    CodeCache::new(config).unwrap()
}

pub(crate) fn cache() -> CodeCache {
    cache_with(|_| ())
}

/// Runs `test` on a carrier, once with each reclaimer.
pub(crate) fn with_each_reclaimer(test: impl Fn(&CodeCache)) {
    for reclaimer in RECLAIMERS {
        let cache = cache_with(|config| config.reclaimer = reclaimer);
        cache.attach(|_| test(&cache)).unwrap();
    }
}

/// A region of `len` bytes that begins with a [`Host`].
pub(crate) fn host_region(cache: &CodeCache, len: usize) -> Result<Region, codecache::Error> {
    let mut region = cache.reserve(len, 16)?;
    region.write(0, &[code::UP_TO_THE_CALL, code::EPILOGUE].concat())?;
    Ok(region)
}

pub(crate) fn region(cache: &CodeCache) -> Region {
    host_region(cache, 40).unwrap()
}

pub(crate) fn publish(cache: &CodeCache, entry: &Entry<Host>, region: Region) -> BodyId {
    // SAFETY: each test writes a `Host`, which keeps a frame pointer and whose callback anchors it.
    unsafe { cache.publish(entry, region) }.unwrap()
}

pub(crate) fn define(cache: &CodeCache, entry: &Entry<Host>) -> BodyId {
    publish(cache, entry, region(cache))
}

pub(crate) fn defined(cache: &CodeCache) -> Entry<Host> {
    let entry = cache.entry();
    define(cache, &entry);
    entry
}

pub(crate) fn freed(cache: &CodeCache) -> usize {
    cache.reclaim().unwrap().freed
}

pub(crate) fn redefine_300_times(cache: &CodeCache, entry: &Entry<Host>) {
    for _ in 0..300 {
        define(cache, entry);
        cache.reclaim().unwrap();
    }
}

/// Runs `work` on a new thread, to that thread's very end.
pub(crate) fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

pub(crate) fn panic_message(work: impl FnOnce()) -> String {
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_err();
    panic
        .downcast()
        .map_or_else(|other| other.downcast_ref::<&str>().unwrap().to_string(), |text| *text)
}

pub(crate) fn carrier() -> Carrier {
    Carrier::current().expect("the test has attached")
}

/// Runs `work` inside a frame of the current body of `entry`.
pub(crate) fn inside(entry: &Entry<Host>, work: impl FnOnce()) {
    // SAFETY: every body of the entry is a `Host`.
    unsafe { host::with_arguments(work, |arguments| entry.call(carrier(), arguments)) }
        .expect("it has a body");
}

/// A coroutine that has entered the current body of `entry` and parked there.
pub(crate) fn parked_in(cache: &CodeCache, entry: &Entry<Host>) -> Green {
    let entry = entry.clone();
    let mut green = Green::new(cache.registry(), move |park| inside(&entry, park));
    assert!(!green.resume());
    green
}

/// Gives a function that says whether the region's body has been freed.
pub(crate) fn watch(region: &mut Region) -> impl Fn() -> bool + use<> {
    let flag = Arc::new(AtomicBool::new(false));
    let seen = flag.clone();
    region.attach(OnDrop(move || flag.store(true, SeqCst)));
    move || seen.load(SeqCst)
}

pub(crate) type Constant = extern "C" fn() -> u32;

/// Gives `entry` a body that returns `value`.
pub(crate) fn define_constant(cache: &CodeCache, entry: &Entry<Constant>, value: u16) -> BodyId {
    // SAFETY: it is a move and a return.
    unsafe { cache.publish(entry, constant_region(cache, value)) }.unwrap()
}

pub(crate) fn constant_region(cache: &CodeCache, value: u16) -> Region {
    #[cfg(target_arch = "x86_64")]
    let code = [&[0xb8][..], &u32::from(value).to_le_bytes(), &[0xc3]].concat();
    #[cfg(target_arch = "aarch64")]
    let code = [0x5280_0000 | u32::from(value) << 5, 0xd65f_03c0].map(u32::to_le_bytes).concat();
    let mut region = cache.reserve(code.len(), 16).unwrap();
    region.write(0, &code).unwrap();
    region
}

/// A function that only calls `target`, by a site that can be patched, and gives its result.
pub(crate) fn forwarding(cache: &CodeCache, target: impl Into<Target>) -> (Region, CallSite) {
    let mut region = cache.reserve(24 + CallSite::VENEER_LEN, 16).unwrap();
    region.write(0, &[code::UP_TO_A_DIRECT_CALL, code::EPILOGUE].concat()).unwrap();
    let site = region.call_site(code::DIRECT_CALL, 24, target).unwrap();
    (region, site)
}

pub(crate) fn constant(cache: &CodeCache, entry: &Entry<Constant>) -> Option<u32> {
    cache.attach(|carrier| entry.call(carrier, ())).unwrap()
}

pub(crate) fn assert_reused_addresses_run_new_code(cache: &CodeCache) {
    let (entry, peak) = (cache.entry(), cache.stats().used_bytes + 128);
    for value in 0..200 {
        define_constant(cache, &entry, value);
        assert_eq!(constant(cache, &entry), Some(value.into()));
        cache.reclaim().unwrap();
    }
    assert!(cache.stats().used_bytes <= peak);
}

/// Runs `work` many pages below the caller's stack pointer.
#[inline(never)]
pub(crate) fn deep(work: impl FnOnce()) {
    let mut frame = [0_u8; 100 << 10];
    std::hint::black_box(&mut frame);
    work();
    std::hint::black_box(&frame);
}
