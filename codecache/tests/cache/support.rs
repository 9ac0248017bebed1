//! Machine code that calls back into Rust, and coroutines that park inside it.

use codecache::stackwalk::{Anchor, ReturnAddr, StackAddr};
use codecache::{BodyId, Carrier, CodeCache, Config, Entry, Reclaimer, Region, Walker};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
pub(crate) use testkit::Green;

pub(crate) const RECLAIMERS: [Reclaimer; 2] = [Reclaimer::Concurrent, Reclaimer::StopTheWorld];

type Callback = extern "C" fn(*mut (), StackAddr, ReturnAddr);

/// `host(data, callback)` calls `callback(data, its frame pointer, the return address)`.
pub(crate) type Host = extern "C" fn(*mut (), Callback);

#[cfg(target_arch = "x86_64")]
pub(crate) mod code {
    pub(crate) const UP_TO_THE_CALL: &[u8] = &[
        0x55, // push rbp
        0x48, 0x89, 0xe5, // mov rbp, rsp
        0x48, 0x89, 0xf0, // mov rax, rsi
        0x48, 0x89, 0xee, // mov rsi, rbp
        0x48, 0x8d, 0x15, 2, 0, 0, 0, // lea rdx, [rip + 2]
        0xff, 0xd0, // call rax
    ];
    pub(crate) const EPILOGUE: &[u8] = &[0x5d, 0xc3];
    pub(crate) const NOP: &[u8] = &[0x90];
    pub(crate) const TRAP: [u8; 4] = [0xcc; 4];
}

#[cfg(target_arch = "aarch64")]
pub(crate) mod code {
    pub(crate) const UP_TO_THE_CALL: &[u8] = &[
        0xfd, 0x7b, 0xbf, 0xa9, // stp x29, x30, [sp, #-16]!
        0xfd, 0x03, 0x00, 0x91, // mov x29, sp
        0xe3, 0x03, 0x01, 0xaa, // mov x3, x1
        0xe1, 0x03, 0x1d, 0xaa, // mov x1, x29
        0x42, 0x00, 0x00, 0x10, // adr x2, #8
        0x60, 0x00, 0x3f, 0xd6, // blr x3
    ];
    pub(crate) const EPILOGUE: &[u8] = &[0xfd, 0x7b, 0xc1, 0xa8, 0xc0, 0x03, 0x5f, 0xd6];
    pub(crate) const NOP: &[u8] = &[0x1f, 0x20, 0x03, 0xd5];
    pub(crate) const TRAP: [u8; 4] = [0x00, 0x00, 0x20, 0xd4];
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

pub(crate) fn carrier() -> Carrier {
    Carrier::current().expect("the test has attached")
}

/// Runs `work` beneath a frame of the current body of `entry`.
pub(crate) fn inside<F: FnOnce()>(entry: &Entry<Host>, work: F) {
    extern "C" fn callback<F: FnOnce()>(work: *mut (), fp: StackAddr, return_addr: ReturnAddr) {
        let (anchors, anchor) = (carrier().anchors(), Anchor::exit(fp, return_addr));
        // SAFETY: the anchor describes our caller and stays put; `work` is the local below.
        unsafe {
            anchors.push(&anchor);
            (*work.cast::<Option<F>>()).take().unwrap()();
            anchors.pop(&anchor);
        }
    }
    let mut work = Some(work);
    entry.call(carrier(), ((&raw mut work).cast(), callback::<F>)).expect("the entry has a body");
}

/// A coroutine that has entered the current body of `entry` and parked there.
pub(crate) fn parked_in(cache: &CodeCache, entry: &Entry<Host>) -> Green {
    let entry = entry.clone();
    let mut green = Green::new(cache.registry(), move |park| inside(&entry, park));
    assert!(!green.resume());
    green
}

/// Runs a closure when dropped.
pub(crate) struct OnDrop<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Gives a function that says whether the region's body has been freed.
pub(crate) fn watch(region: &mut Region) -> impl Fn() -> bool + use<> {
    let flag = Arc::new(AtomicBool::new(false));
    let seen = flag.clone();
    region.attach(OnDrop(move || flag.store(true, SeqCst)));
    move || seen.load(SeqCst)
}
