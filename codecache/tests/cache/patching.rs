//! Call sites and data words that change after publishing.

use crate::support::*;
use codecache::{CallSite, CodeAddr, CodeCache, Entry, Error, Holder, Target};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;

fn constant_entry(cache: &CodeCache, value: u16) -> Entry<Constant> {
    let entry = cache.entry();
    define_constant(cache, &entry, value);
    entry
}

fn caller_of(cache: &CodeCache, target: impl Into<Target>) -> (Entry<Constant>, CallSite) {
    let (entry, (region, site)) = (cache.entry(), forwarding(cache, target));
    // SAFETY: every target in these tests is a `Constant` that reaches no safepoint.
    unsafe { cache.publish(&entry, region) }.unwrap();
    (entry, site)
}

fn point(cache: &CodeCache, site: CallSite, target: impl Into<Target>) -> Result<(), Error> {
    // SAFETY: as in `caller_of`.
    unsafe { cache.patches().point(site, target).apply() }
}

fn host<const VALUE: u32>() -> CodeAddr {
    extern "C" fn constant<const VALUE: u32>() -> u32 {
        VALUE
    }
    CodeAddr(constant::<VALUE> as *const () as usize)
}

#[test]
fn site_leads_to_a_body_an_entry_or_the_host_and_keeps_only_its_present_target() {
    for cache in each_cache().chain([cache_with(|config| config.debuggable = cfg!(unix))]) {
        let (first, second) = (constant_entry(&cache, 1), constant_entry(&cache, 2));
        let (caller, site) = caller_of(&cache, first.body().unwrap());
        drop(first);
        assert_eq!((freed(&cache), constant(&cache, &caller)), (0, Some(1)));
        assert_eq!(cache.retained().unwrap()[0].holders, [Holder::Caller(site.body())]);

        point(&cache, site, &second).unwrap();
        assert_eq!((freed(&cache), constant(&cache, &caller)), (1, Some(2)));
        point(&cache, site, Target::Host(host::<3>())).unwrap();
        define_constant(&cache, &second, 4);
        drop(second);
        assert_eq!((freed(&cache), constant(&cache, &caller)), (2, Some(3)));
    }
}

#[test]
fn site_that_follows_an_entry_is_relinked_at_each_change_and_keeps_the_last_body() {
    for cache in each_cache() {
        let callee = constant_entry(&cache, 0);
        let (caller, _) = caller_of(&cache, &callee);
        for value in 1..50 {
            define_constant(&cache, &callee, value);
            assert_eq!((freed(&cache), constant(&cache, &caller)), (1, Some(value.into())));
        }
        // SAFETY: it is a `Constant`.
        unsafe { callee.set_fallback(host::<77>()) };
        callee.retire();
        assert_eq!((freed(&cache), constant(&cache, &caller)), (1, Some(77)));
        define_constant(&cache, &callee, 5);
        drop(callee);
        assert_eq!((freed(&cache), constant(&cache, &caller)), (0, Some(5)));
        drop(caller);
        assert_eq!((freed(&cache), cache.stats().used_bytes), (2, 0));
    }
}

#[test]
fn site_that_is_relinked_during_a_rewrite_of_its_body_stays_so() {
    let cache = cache_with(|config| config.debuggable = cfg!(unix));
    let callee = constant_entry(&cache, 1);
    let (caller, (region, _)) = (cache.entry(), forwarding(&cache, &callee));
    let start = region.address();
    // SAFETY: as in `caller_of`.
    unsafe { cache.publish(&caller, region) }.unwrap();
    let rewrite = cache.rewrite(start, cache.lookup(start).unwrap().len).unwrap();
    define_constant(&cache, &callee, 2);
    rewrite.finish().unwrap();
    assert_eq!(constant(&cache, &caller), Some(2));
}

#[test]
fn site_sees_its_entry_cool_and_revive() {
    let cache = cache_with(|config| config.capacity = 1 << 10);
    let callee = constant_entry(&cache, 1);
    // SAFETY: it is a `Constant`.
    unsafe { callee.set_fallback(host::<77>()) };
    callee.set_evictable(true);
    let (caller, _) = caller_of(&cache, &callee);
    let others = Vec::from_iter((0..20).map(|_| cache.entry()));
    others.iter().for_each(|other| other.set_evictable(true));
    others.iter().for_each(|other| _ = define_constant(&cache, other, 0));
    assert_eq!(constant(&cache, &caller), Some(77));
    callee.revive().unwrap();
    assert_eq!(constant(&cache, &caller), Some(1));
}

#[test]
fn site_leads_to_a_later_member_of_its_batch_from_the_start() {
    let cache = cache();
    let (caller, callee) = (cache.entry::<Constant>(), cache.entry::<Constant>());
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        // The callee has no fallback, so a site that followed its cell too early would abort.
        scope.spawn(|| {
            while !done.load(SeqCst) {
                assert_ne!(constant(&cache, &caller), Some(0))
            }
        });
        let mut batch = cache.batch();
        // SAFETY: both are `Constant`s.
        unsafe {
            batch.add(&caller, forwarding(&cache, &callee).0);
            batch.add(&callee, constant_region(&cache, 9));
        }
        batch.publish().unwrap();
        done.store(true, SeqCst);
    });
    assert_eq!(constant(&cache, &caller), Some(9));
}

#[test]
fn running_threads_see_each_patch_once_it_is_applied_and_never_freed_code() {
    for cache in each_cache() {
        let followed = constant_entry(&cache, 0);
        let (caller, site) = caller_of(&cache, &followed);
        let (applied, done) = (AtomicU32::new(0), AtomicBool::new(false));
        let call = |carrier: codecache::Carrier| {
            while !done.load(SeqCst) {
                let at_least = applied.load(SeqCst);
                let value = caller.call(carrier, ()).unwrap();
                assert!(value >= at_least, "{value} after patch {at_least}");
                carrier.safepoint();
            }
        };
        thread::scope(|scope| {
            let _stop = OnDrop(|| done.store(true, SeqCst));
            scope.spawn(|| cache.attach(call).unwrap());
            for value in 1..=150 {
                match value % 3 {
                    0 => {
                        point(&cache, site, constant_entry(&cache, value).body().unwrap()).unwrap()
                    }
                    1 => {
                        define_constant(&cache, &followed, value);
                        point(&cache, site, &followed).unwrap();
                    }
                    _ => _ = define_constant(&cache, &followed, value),
                }
                applied.store(value.into(), SeqCst);
                cache.reclaim().unwrap();
            }
        });
        assert!(cache.stats().freed >= 140, "{:?}", cache.stats());
    }
}

#[test]
fn data_word_changes_what_the_code_loads() {
    // The load, a return, and the word.
    #[cfg(target_arch = "x86_64")]
    const LOAD: [u8; 8] = [0x48, 0x8b, 0x05, 1, 0, 0, 0, 0xc3];
    #[cfg(target_arch = "aarch64")]
    const LOAD: [u8; 8] = 0xd65f_03c0_5800_0040_u64.to_le_bytes();

    for debuggable in [false, cfg!(unix)] {
        let cache = cache_with(|config| config.debuggable = debuggable);
        let (entry, mut region) =
            (cache.entry::<extern "C" fn() -> u64>(), cache.reserve(16, 16).unwrap());
        region.write(0, &[LOAD, 5_u64.to_le_bytes()].concat()).unwrap();
        let word = region.data_word(8).unwrap();
        // SAFETY: the code returns the word, whatever it is.
        let set = |value| unsafe { cache.patches().set(word, value).apply() };
        assert!(matches!(set(6), Err(Error::Unpublished(_))));
        // SAFETY: as above.
        unsafe { cache.publish(&entry, region) }.unwrap();
        let load = || cache.attach(|carrier| entry.call(carrier, ())).unwrap();
        assert_eq!(load(), Some(5));
        set(u64::MAX).unwrap();
        assert_eq!(load(), Some(u64::MAX));
    }
}

#[test]
fn batch_with_a_bad_target_changes_nothing_and_a_stale_site_is_passed_over() {
    let cache = cache();
    let gone = constant_entry(&cache, 0).body().unwrap();
    let [(first, first_site), (second, second_site)] =
        [(); 2].map(|()| caller_of(&cache, Target::Host(host::<1>())));
    cache.reclaim().unwrap();
    let unpublished = constant_region(&cache, 0);
    let both = |target: Target| {
        // SAFETY: as in `caller_of`.
        unsafe {
            cache
                .patches()
                .point(first_site, Target::Host(host::<2>()))
                .point(second_site, target)
                .apply()
        }
    };
    assert!(matches!(both(gone.into()), Err(Error::Freed(_))));
    assert!(matches!(both(unpublished.body().into()), Err(Error::Unpublished(_))));
    assert_eq!(constant(&cache, &first), Some(1));

    drop(second);
    cache.reclaim().unwrap();
    let (reuser, _) = caller_of(&cache, Target::Host(host::<3>()));
    both(Target::Host(host::<4>())).unwrap();
    assert_eq!([&first, &reuser].map(|it| constant(&cache, it)), [Some(2), Some(3)]);
}

#[test]
fn declaration_that_could_not_be_patched_safely_says_why() {
    let (cache, call) = (cache(), &code::UP_TO_A_DIRECT_CALL[code::DIRECT_CALL..]);
    let mut region = cache.reserve(128, 16).unwrap();
    region.write(0, &[0; 128]).unwrap();
    [5, 16, 40, 120].into_iter().for_each(|offset| region.write(offset, call).unwrap());
    region.data_word(96).unwrap();
    let mut refusal = |offset, veneer| {
        region.call_site(offset, veneer, Target::Host(host::<0>())).unwrap_err().to_string()
    };
    for (offset, veneer, reason) in [
        (5, 64, "multiple of"),
        (24, 64, "has been written there"),
        (126, 64, "ends past the region"),
        (usize::MAX, 64, "ends past the region"),
        (16, 68, "a veneer at offset 68: it is not at a multiple of 8"),
        (16, 120, "ends past the region"),
        (40, 32, "overlaps its site"),
        (16, 88, "overlaps an earlier declaration"),
    ] {
        assert!(refusal(offset, veneer).contains(reason), "{}", refusal(offset, veneer));
    }
    assert!([4, 96, 128].into_iter().all(|offset| region.data_word(offset).is_err()));
    assert!(panic_message(|| region.truncate(100)).contains("up to offset 104"));
}

#[test]
#[cfg(target_arch = "aarch64")]
fn veneer_beyond_the_reach_of_its_site_is_refused() {
    let cache = cache_with(|config| config.capacity = 256 << 20);
    let mut region = cache.reserve(200 << 20, 16).unwrap();
    region.write(0, code::UP_TO_A_DIRECT_CALL).unwrap();
    let refused = region.call_site(code::DIRECT_CALL, 199 << 20, Target::Host(host::<0>()));
    assert!(refused.unwrap_err().to_string().contains("out of its site's reach"));
    // Dropping it would fill it with traps.
    std::mem::forget(region);
}

#[test]
fn code_that_an_observer_borrows_does_not_change_when_its_site_is_relinked() {
    #[derive(Default)]
    struct Retirer(std::sync::Mutex<Option<codecache::Entry<Constant>>>);
    impl codecache::Observer for Retirer {
        fn installed(&self, body: &codecache::Body<'_>) {
            let Some(callee) = self.0.lock().unwrap().take() else { return };
            let before = body.code.to_vec();
            callee.retire().unwrap();
            assert_eq!(std::hint::black_box(body.code), before);
        }
    }
    let retirer = std::sync::Arc::new(Retirer::default());
    let cache = cache_with(|config| config.observers.push(retirer.clone()));
    let (caller, callee) = (cache.entry::<Constant>(), cache.entry());
    define_constant(&cache, &callee, 1);
    let (region, _) = forwarding(&cache, &callee);
    *retirer.0.lock().unwrap() = Some(callee.clone());
    // SAFETY: it only calls the callee.
    unsafe { cache.publish(&caller, region) }.unwrap();
    assert!(!callee.has_body());
    define_constant(&cache, &callee, 2);
    assert_eq!(constant(&cache, &caller), Some(2));
}

#[test]
fn site_that_is_published_with_its_entrys_body_follows_later_bodies_and_fallbacks() {
    let cache = cache();
    let [caller, callee, spare] = [(); 3].map(|()| cache.entry::<Constant>());
    let mut batch = cache.batch();
    // SAFETY: both are `Constant`s.
    unsafe {
        batch.add(&caller, forwarding(&cache, &callee).0);
        batch.add(&callee, constant_region(&cache, 1));
    }
    batch.publish().unwrap();
    assert_eq!(constant(&cache, &caller), Some(1));
    define_constant(&cache, &callee, 2);
    assert_eq!((freed(&cache), constant(&cache, &caller)), (1, Some(2)));
    callee.retire();
    define_constant(&cache, &spare, 3);
    // SAFETY: it is a `Constant` that stays current.
    unsafe { callee.set_fallback(spare.cell().load()) };
    assert_eq!(constant(&cache, &caller), Some(3));
}

/// A shared C library lies too far from the cache for a direct call.
#[cfg(unix)]
#[test]
fn site_reaches_one_far_target_after_another() {
    let far =
        |function: unsafe extern "C" fn() -> libc::pid_t| Target::Host(CodeAddr(function as usize));
    let cache = cache();
    let _first = constant_entry(&cache, 0);
    let (caller, site) = caller_of(&cache, far(libc::getpid));
    assert_eq!(
        (site.offset(), constant(&cache, &caller)),
        (code::DIRECT_CALL, Some(std::process::id()))
    );
    point(&cache, site, far(libc::getppid)).unwrap();
    assert_eq!(constant(&cache, &caller), Some(std::os::unix::process::parent_id()));
}

/// Another thread may call the first entry before the sites have been relinked.
#[test]
fn site_leads_to_its_own_batch_before_any_entry_does() {
    struct CallsAtOnce(CodeAddr, AtomicU32);
    static CALLER: std::sync::OnceLock<CallsAtOnce> = std::sync::OnceLock::new();
    struct Listener;
    impl codecache::Observer for Listener {
        fn installed(&self, _: &codecache::Body<'_>) {
            if let Some(CallsAtOnce(caller, result)) = CALLER.get() {
                // SAFETY: it is a `Constant`, and an observer hears of it only once it can run.
                result.store(unsafe { std::mem::transmute::<usize, Constant>(caller.0) }(), SeqCst);
            }
        }
    }

    let cache = cache_with(|config| config.observers.push(std::sync::Arc::new(Listener)));
    let (caller, callee) = (cache.entry::<Constant>(), constant_entry(&cache, 1));
    let (region, mut batch) = (forwarding(&cache, &callee).0, cache.batch());
    let CallsAtOnce(_, result) =
        CALLER.get_or_init(|| CallsAtOnce(region.address(), AtomicU32::new(0)));
    // SAFETY: both are a `Constant`.
    unsafe { (batch.add(&caller, region), batch.add(&callee, constant_region(&cache, 2))) };
    batch.publish().unwrap();
    assert_eq!(result.load(SeqCst), 2);
}

#[test]
fn target_within_an_unpublished_body_cannot_be_its_trap_byte() {
    let cache = cache();
    let (mut region, callee) = (cache.reserve(64, 16).unwrap(), cache.reserve(31, 16).unwrap());
    region.write(0, code::UP_TO_A_DIRECT_CALL).unwrap();
    let refusal =
        region.call_site(code::DIRECT_CALL, 24, Target::Within(callee.body(), 31)).unwrap_err();
    assert!(refusal.to_string().contains("past the end"), "{refusal}");
}
