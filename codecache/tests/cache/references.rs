//! References from code to a heap, and from a heap to code.

use crate::support::*;
use codecache::{CodeAddr, CodeCache, Config, Error, Holder};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use testkit::WALKERS;

#[test]
fn heap_words_are_listed_from_publishing_until_their_body_is_freed() {
    for cache in each_cache() {
        let with_word = |value: u64| {
            let mut region = host_region(&cache, 56).unwrap();
            region.write(40, &value.to_ne_bytes()).unwrap();
            region.data_word(48).unwrap();
            (region.heap_word(40).unwrap(), region)
        };
        let (entry, (old, region), (_, dropped)) = (cache.entry(), with_word(1), with_word(9));
        assert_eq!(cache.heap_words().unwrap(), []);
        publish(&cache, &entry, region);
        drop(dropped);
        let green = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
        let (new, region) = with_word(2);
        publish(&cache, &entry, region);

        // SAFETY: the code never loads it.
        unsafe { cache.patches().set(old, 3).apply() }.unwrap();
        cache.reclaim().unwrap();
        assert_eq!(cache.heap_words().unwrap(), [(old, 3), (new, 2)]);
        drop(green);
        cache.reclaim().unwrap();
        assert_eq!(cache.heap_words().unwrap(), [(new, 2)]);
    }
}

#[test]
fn heap_words_in_a_nursery_follow_each_patch_and_free() {
    let (cache, nursery) = (cache(), [100..200, 150..160, 0..0]);
    let (entry, mut region) = (cache.entry(), host_region(&cache, 64).unwrap());
    let words = [(40, 99_u64), (48, 155), (56, 200)].map(|(offset, value)| {
        let word = region.heap_word(offset).unwrap();
        region.write(offset, &value.to_ne_bytes()).map(|()| word).unwrap()
    });
    assert_eq!(cache.heap_words_in(&nursery).unwrap(), []);
    publish(&cache, &entry, region);
    assert_eq!(cache.heap_words_in(&nursery).unwrap(), [(words[1], 155)]);
    // SAFETY: the code never loads them.
    unsafe { cache.patches().set(words[1], 300).set(words[2], 100).apply() }.unwrap();
    assert_eq!(cache.heap_words_in(&nursery).unwrap(), [(words[2], 100)]);
    drop(entry);
    assert_eq!((freed(&cache), cache.heap_words_in(&nursery).unwrap()), (1, vec![]));
}

type Heap = Arc<Mutex<Vec<CodeAddr>>>;

fn with_heap(adjust: impl FnOnce(&mut Config)) -> (CodeCache, Heap) {
    let heap = Heap::default();
    let shared = heap.clone();
    let cache = cache_with(|config| {
        config.code_roots =
            Some(Arc::new(move |keep| shared.lock().unwrap().iter().copied().for_each(keep)));
        adjust(config);
    });
    (cache, heap)
}

#[test]
fn address_in_the_heap_keeps_its_body_and_what_that_calls() {
    for (reclaimer, walker) in
        RECLAIMERS.into_iter().flat_map(|it| WALKERS.map(|walker| (it, walker)))
    {
        let (cache, heap) =
            with_heap(|config| (config.reclaimer, config.walker) = (reclaimer, walker));
        let (caller, callee, mut region) = (cache.entry(), defined(&cache), region(&cache));
        region.calls(callee.body().unwrap()).unwrap();
        heap.lock().unwrap().extend([CodeAddr(1), CodeAddr(region.address().0 + 40)]);
        let body = publish(&cache, &caller, region);
        drop((caller, callee));

        assert_eq!([freed(&cache), freed(&cache)], [0, 0]);
        let holders = Vec::from_iter(cache.retained().unwrap().into_iter().map(|it| it.holders));
        assert_eq!(holders, [[Holder::Caller(body)], [Holder::Heap]]);
        heap.lock().unwrap().clear();
        assert_eq!(freed(&cache), 2);
    }
}

#[test]
fn address_that_is_stored_after_the_hook_has_run_counts_if_it_is_noted() {
    for is_noted in [true, false] {
        let (cache, heap) = with_heap(|_| ());
        let entry = defined(&cache);
        let store = |address| {
            entry.retire();
            // This carrier has yet to answer, so the slice gets no further than the hook.
            let _unfinished = elsewhere(|| cache.advance(Duration::ZERO)).unwrap();
            heap.lock().unwrap().push(address);
            if is_noted {
                cache.note_stored(address);
            }
        };
        cache.attach(|carrier| entry.hold(carrier, |held| store(held.address()))).unwrap().unwrap();
        cache.reclaim().unwrap();
        assert_eq!(entry.versions(), usize::from(is_noted));
    }
}

#[test]
fn hook_that_panics_frees_nothing_and_one_cannot_start_a_cycle() {
    let (panics, own) = (Arc::new(AtomicBool::new(true)), Arc::new(Mutex::new(None::<CodeCache>)));
    let (should_panic, shared) = (panics.clone(), own.clone());
    let cache = cache_with(|config| {
        config.code_roots = Some(Arc::new(move |_| {
            assert!(!should_panic.swap(false, SeqCst), "the heap is broken");
            let nested = shared.lock().unwrap().take().unwrap().reclaim();
            assert!(matches!(
                nested,
                Err(Error::Registry(codecache::stackwalk::Error::NestedWalk))
            ));
        }));
    });
    *own.lock().unwrap() = Some(cache.clone());
    drop(defined(&cache));
    assert_eq!(panic_message(|| _ = cache.reclaim()), "the heap is broken");
    assert_eq!((cache.stats().freed, freed(&cache)), (0, 1));
}

#[test]
fn scans_inherit_the_deadline_of_the_cache_unless_they_have_their_own() {
    use codecache::roots::{Collector, ScanOptions};
    let deadline = Duration::from_millis(20);
    let cache = cache_with(|config| (config.deadline, config.interrupts) = (deadline, None));
    let sharing = cache_with(|config| {
        (config.deadline, config.interrupts) = (2 * deadline, None);
        config.registry = Some(cache.registry().clone());
    });
    let (collector, mut options) = (Collector::new(cache.registry()), ScanOptions::conservative());
    options.interrupts = None;
    let waited = |error: Error| match error {
        Error::Registry(codecache::stackwalk::Error::Unreachable { deadline, .. }) => deadline,
        other => panic!("{other}"),
    };
    let scans = || {
        let [own, shared] = [&cache, &sharing]
            .map(|it| it.reclaim_during(&collector, &options, |_| ()).unwrap_err());
        [collector.scan(&options).unwrap_err().into(), own, shared].map(waited)
    };
    assert_eq!(cache.attach(|_| elsewhere(scans)).unwrap(), [deadline, deadline, 2 * deadline]);

    options.deadline = deadline / 2;
    let scan = || waited(cache.reclaim_during(&collector, &options, |_| ()).unwrap_err());
    assert_eq!(cache.attach(|_| elsewhere(scan)).unwrap(), deadline / 2);
}
