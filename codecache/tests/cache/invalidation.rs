//! Frames that go on at a landing, and code that is freed under them.

use crate::support::*;
use codecache::stackwalk::{Frame, ReturnAddr};
use codecache::{
    BodyId, CodeAddr, CodeCache, Entry, Error, Holder, Landed, Landing, LineRow, Reclaimer, Region,
    Symbol, Untyped, Walker,
};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::thread;
use testkit::landing::{LandingHost, landing, with_arguments};

const RETURN: usize = code::UP_TO_THE_CALL.len();

fn landing_at(offset: usize, data: u64) -> Landing {
    let mut landing = Landing::new(landing());
    landing.site(offset, data);
    landing
}

fn publish_host(cache: &CodeCache, entry: &Entry<LandingHost>, region: Region) -> BodyId {
    // SAFETY: it keeps a frame pointer, saves nothing else, and its callee anchors it.
    unsafe { cache.publish(entry, region) }.unwrap()
}

/// Its one site has the word `data`.
fn define_landing(cache: &CodeCache, entry: &Entry<LandingHost>, data: u64) -> BodyId {
    let mut region = region(cache);
    region.land_at(landing_at(RETURN, data)).unwrap();
    publish_host(cache, entry, region)
}

fn with_landing(cache: &CodeCache, data: u64) -> (Entry<LandingHost>, BodyId) {
    let entry = cache.entry();
    let body = define_landing(cache, &entry, data);
    (entry, body)
}

/// Runs `work` inside the current body of `entry`, and lists the frames that land, youngest first.
fn landings(cache: &CodeCache, entry: &Entry<LandingHost>, work: impl FnOnce()) -> Vec<Landed> {
    let mut all = Vec::new();
    // SAFETY: the landing has just been called, and the body is a `LandingHost`.
    unsafe {
        with_arguments(
            work,
            |pad| all.push(cache.landed(pad).unwrap()),
            |it| entry.call(carrier(), it),
        )
    }
    .unwrap();
    all
}

fn words(landings: &[Landed]) -> Vec<u64> {
    landings.iter().map(|it| it.data).collect()
}

/// A coroutine that is parked in a body.
struct Sleeper(Green, Rc<RefCell<Vec<Landed>>>);

impl Sleeper {
    fn new(cache: &CodeCache, entry: &Entry<LandingHost>) -> Self {
        let (own_cache, entry, landed) =
            (cache.clone(), entry.clone(), Rc::new(RefCell::new(Vec::new())));
        let result = landed.clone();
        let mut green = Green::new(cache.registry(), move |park| {
            _ = result.replace(landings(&own_cache, &entry, park))
        });
        assert!(!green.resume());
        Self(green, landed)
    }

    fn finish(mut self) -> Vec<u64> {
        assert!(self.0.resume());
        words(&self.1.borrow())
    }
}

#[test]
fn own_frame_lands_at_once_and_learns_its_body_and_site() {
    with_each_reclaimer(|cache| {
        let (entry, mut region) = (cache.entry(), region(cache));
        let mut landing = landing_at(RETURN + 2, 1);
        landing.site(RETURN, 42).site(1, 3);
        region.land_at(landing).unwrap();
        region.tag(9);
        let body = publish_host(cache, &entry, region);
        assert_eq!(landings(cache, &entry, || ()), []);

        let landed = landings(cache, &entry, || assert!(cache.invalidate(body).unwrap()));
        let [Landed { body: from, tag: 9, offset: RETURN, data: 42, .. }] = landed[..] else {
            panic!("{landed:?}")
        };
        assert_eq!((from, entry.has_body(), cache.invalidate(body).unwrap()), (body, false, false));
    });
}

#[test]
fn code_goes_under_parked_frames_and_site_data_with_the_last_of_them() {
    with_each_reclaimer(|cache| {
        let (entry, mut region) = (cache.entry(), region(cache));
        let (code_is_freed, data) = (watch(&mut region), Arc::new(()));
        let mut landing = landing_at(RETURN, 7);
        landing.attach(data.clone());
        region.land_at(landing).unwrap();
        let (start, body) = (region.address(), publish_host(cache, &entry, region));
        let (summarised, abandoned) = (Sleeper::new(cache, &entry), Sleeper::new(cache, &entry));
        cache.reclaim().unwrap();
        let dirty = Sleeper::new(cache, &entry);

        cache.invalidate(body).unwrap();
        assert_eq!((freed(cache), entry.versions(), code_is_freed()), (1, 0, true));
        assert_eq!((cache.stats().used_bytes, cache.retained().unwrap().len()), (0, 0));
        let other = defined(cache);
        assert_eq!(other.cell().load(), start);

        assert_eq!([summarised, dirty].map(Sleeper::finish), [[7], [7]]);
        cache.reclaim().unwrap();
        assert_eq!(Arc::strong_count(&data), 2);
        drop(abandoned);
        cache.reclaim().unwrap();
        assert_eq!((Arc::strong_count(&data), cache.stats().pad_bytes), (1, 0));
    });
}

#[test]
fn evacuating_walks_no_summarised_stack() {
    let cache = cache();
    let (entry, body) = with_landing(&cache, 1);
    let sleepers =
        cache.attach(|_| Vec::from_iter((0..100).map(|_| Sleeper::new(&cache, &entry)))).unwrap();
    cache.reclaim().unwrap();
    cache.invalidate(body).unwrap();
    let cycle = cache.reclaim().unwrap();
    assert_eq!((cycle.freed, cycle.stacks_walked), (1, 0));
    assert!(cache.attach(|_| sleepers.into_iter().all(|it| it.finish() == [1])).unwrap());
}

#[test]
fn each_stack_lands_as_the_body_that_lay_at_its_address_when_it_parked() {
    with_each_reclaimer(|cache| {
        let (mut random, entry, mut sleepers) =
            (fastrand::Rng::with_seed(1), cache.entry(), Vec::new());
        for version in 0..200 {
            let body = define_landing(cache, &entry, version);
            sleepers.push((vec![version], Sleeper::new(cache, &entry)));
            if random.bool() {
                cache.reclaim().unwrap();
            }
            if random.u8(..4) == 0 {
                assert!(sleepers.pop().unwrap().1.finish().is_empty());
            }
            cache.invalidate(body).unwrap();
            assert_eq!((freed(cache), cache.stats().used_bytes), (1, 0));
            if random.u8(..4) == 0 && !sleepers.is_empty() {
                let (expected, sleeper) = sleepers.swap_remove(random.usize(..sleepers.len()));
                assert_eq!(sleeper.finish(), expected);
            }
        }
        sleepers.into_iter().for_each(|(expected, sleeper)| assert_eq!(sleeper.finish(), expected));
        cache.reclaim().unwrap();
        assert_eq!(cache.stats().pad_bytes, 0);
    });
}

#[test]
fn frames_older_than_other_compiled_frames_or_a_coroutine_land() {
    with_each_reclaimer(|cache| {
        let ((inner, _), outer) = (with_landing(cache, 1), cache.entry());
        let (mut region, _) = forwarding(cache, &inner);
        region.land_at(landing_at(code::UP_TO_A_DIRECT_CALL.len(), 2)).unwrap();
        publish_host(cache, &outer, region);

        let (own_cache, entries) = (cache.clone(), [inner.clone(), outer.clone()]);
        let mut on_top = Green::new(cache.registry(), move |_| {
            entries.iter().for_each(|entry| assert_eq!(entry.invalidate().unwrap(), 1));
            assert_eq!(freed(&own_cache), 2);
        });
        assert_eq!(words(&landings(cache, &outer, || assert!(on_top.resume()))), [1, 2]);
    });
}

#[test]
fn waiting_covers_running_and_blocked_carriers_with_any_reclaimer() {
    for reclaimer in [Reclaimer::Concurrent, Reclaimer::StopTheWorld, Reclaimer::Off] {
        let cache = cache_with(|config| config.reclaimer = reclaimer);
        let ((entry, body), done) = (with_landing(&cache, 1), AtomicBool::new(false));
        let (arrived, arrivals) = channel();
        let run = |step: fn(&AtomicBool)| {
            let work = || {
                arrived.send(()).unwrap();
                while !done.load(SeqCst) {
                    step(&done);
                }
            };
            words(&cache.attach(|_| landings(&cache, &entry, work)).unwrap())
        };
        let sleep = |done: &AtomicBool| {
            carrier().blocking(|| {
                while !done.load(SeqCst) {
                    thread::yield_now()
                }
            })
        };
        thread::scope(|scope| {
            let threads = [|_: &_| carrier().safepoint(), sleep as fn(&_)]
                .map(|step| scope.spawn(move || run(step)));
            arrivals.iter().take(2).for_each(drop);
            cache.invalidate(body).unwrap();
            let runnable = cache.await_invalidations();
            done.store(true, SeqCst);
            assert_eq!((runnable.unwrap(), cache.stats().freed), (vec![], 0));
            assert_eq!(threads.map(|thread| thread.join().unwrap()), [[1], [1]]);
        });
        assert_eq!(freed(&cache), usize::from(reclaimer != Reclaimer::Off));
    }
}

#[test]
fn frame_that_cannot_be_diverted_keeps_the_body_and_is_named() {
    with_each_reclaimer(|cache| {
        let (undeclared, mut elsewhere) = (cache.entry(), region(cache));
        elsewhere.land_at(landing_at(1, 0)).unwrap();
        let (by_copy, mut declared) = (cache.entry(), region(cache));
        declared.land_at(landing_at(RETURN, 0)).unwrap();
        let bodies =
            [publish_host(cache, &undeclared, elsewhere), publish(cache, &by_copy, declared)];
        let (sleeper, mut green) = (Sleeper::new(cache, &undeclared), parked_in(cache, &by_copy));
        cache.reclaim().unwrap();

        bodies.iter().for_each(|&body| assert!(cache.invalidate(body).unwrap()));
        assert_eq!((cache.await_invalidations().unwrap(), freed(cache)), (bodies.into(), 0));
        let retained = cache.retained().unwrap();
        assert_eq!(Vec::from_iter(retained.iter().map(|it| it.location.body)), bodies);
        assert!(
            retained.iter().all(|it| matches!(it.holders[..], [Holder::Stack { .. }])),
            "{retained:?}"
        );
        assert!(sleeper.finish().is_empty() && green.resume());
        assert_eq!((freed(cache), cache.stats().pad_bytes), (2, 0));
    });
}

#[test]
fn pin_and_hold_keep_the_code_but_its_frames_land_and_no_new_way_in_is_given() {
    with_each_reclaimer(|cache| {
        let (entry, body) = with_landing(cache, 1);
        let (pin, sleeper) = (entry.pin().unwrap(), Sleeper::new(cache, &entry));
        entry
            .hold(carrier(), |_| {
                cache.invalidate(body).unwrap();
                drop(pin);
                assert_eq!((cache.await_invalidations().unwrap(), freed(cache)), (vec![body], 0));
            })
            .unwrap();
        assert!(matches!(cache.pin(body), Err(Error::Freed(_))));
        assert!(matches!(region(cache).calls(body), Err(Error::Freed(_))));
        assert_eq!((freed(cache), sleeper.finish()), (1, vec![1]));
    });
}

#[test]
fn call_macro_holds_the_body_for_its_arguments_but_not_for_its_frame() {
    with_each_reclaimer(|cache| {
        let ((entry, body), mut landed) = (with_landing(cache, 1), 0);
        let evacuate = || assert_eq!((cache.invalidate(body).unwrap(), freed(cache)), (true, 1));
        let call = |(data, exit)| {
            let last = || {
                assert_eq!((entry.retire(), freed(cache)), (Some(body), 0));
                exit
            };
            codecache::call!(entry, carrier(), data, last())
        };
        // SAFETY: the body is a `LandingHost`.
        unsafe { with_arguments(evacuate, |_| landed += 1, call) }.unwrap();
        assert_eq!(landed, 1);
    });
}

#[test]
fn walks_find_the_tag_name_and_line_of_an_evacuated_frame() {
    with_each_reclaimer(|cache| {
        let (entry, mut region, mut symbol) = (cache.entry(), region(cache), Symbol::new("f"));
        symbol.lines =
            vec![LineRow::new(0, 10), LineRow::new(4, 11), LineRow::new(RETURN as u32, 12)];
        let mut landing = landing_at(RETURN, 0);
        landing.site(2, 0);
        region.land_at(landing).unwrap();
        region.describe(symbol);
        region.tag(5);
        let body = publish_host(cache, &entry, region);
        let _sleeper = Sleeper::new(cache, &entry);
        cache.reclaim().unwrap();
        cache.invalidate(body).unwrap();
        assert_eq!(freed(cache), 1);
        let _reuser = defined(cache);

        let mut seen = Vec::new();
        let visit = |_: &_, frames: &[Frame]| {
            for pc in frames.iter().filter_map(|frame| frame.code()) {
                let found = cache.lookup(pc).unwrap();
                let symbol = cache.symbol(found.body).unwrap();
                seen.push((found.tag, symbol.name.clone(), symbol.line_at(pc.0 - found.start.0)));
            }
            std::ops::ControlFlow::Continue(())
        };
        cache.registry().walk_all_stack_frames(&cache.walk_options(), visit).unwrap();
        assert_eq!(seen, [(5, "f".to_owned(), Some(11))]);
    });
}

#[test]
fn walk_of_another_cache_in_the_registry_leaves_a_stack_able_to_land() {
    let cache = cache();
    let other = cache_with(|it| {
        (it.registry, it.walker) = (Some(cache.registry().clone()), Walker::Conservative)
    });
    cache
        .attach(|_| {
            let (entry, body) = with_landing(&cache, 1);
            let sleeper = Sleeper::new(&cache, &entry);
            cache.reclaim().unwrap();
            cache.invalidate(body).unwrap();
            assert_eq!(freed(&cache), 1);
            let _reuser = defined(&cache);
            other.reclaim().unwrap();
            assert_eq!(sleeper.finish(), [1]);
        })
        .unwrap();
}

#[test]
fn full_cache_evicts_bodies_that_only_parked_frames_hold_if_asked_to() {
    for (reclaimer, evict_parked) in RECLAIMERS.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let cache = cache_with(|it| {
            (it.capacity, it.reclaimer, it.evict_parked) = (1 << 10, reclaimer, evict_parked)
        });
        cache
            .attach(|_| {
                let (entry, running) = (cache.entry(), with_landing(&cache, 99).0);
                let mut sleepers = Vec::new();
                let landed = landings(&cache, &running, || {
                    running.retire();
                    while sleepers.len() < 40
                        && let Ok(mut region) = host_region(&cache, 40)
                    {
                        region.land_at(landing_at(RETURN, sleepers.len() as u64)).unwrap();
                        publish_host(&cache, &entry, region);
                        sleepers.push(Sleeper::new(&cache, &entry));
                    }
                });
                assert_eq!((landed, sleepers.len()), (vec![], if evict_parked { 40 } else { 15 }));
                let landed = sleepers.into_iter().flat_map(Sleeper::finish);
                assert!(landed.eq(0..if evict_parked { 25 } else { 0 }), "the oldest go first");
            })
            .unwrap();
    }
}

#[test]
fn body_that_a_parked_frame_is_in_is_not_evicted_unasked() {
    let cache = cache_with(|config| config.capacity = 1 << 10);
    let (entry, _) = with_landing(&cache, 1);
    entry.set_evictable(true);
    let sleeper = cache.attach(|_| Sleeper::new(&cache, &entry)).unwrap();
    assert!(matches!(host_region(&cache, 1000), Err(Error::Full { .. })) && entry.has_body());
    assert!(cache.attach(|_| sleeper.finish()).unwrap().is_empty());
}

#[test]
fn misuse_is_named_and_changes_nothing() {
    let conservative = cache_with(|config| config.walker = Walker::Conservative);
    let entry = defined(&conservative);
    assert!(matches!(entry.invalidate(), Err(Error::NotPrecise(_))) && entry.has_body());
    assert!(matches!(region(&conservative).land_at(landing_at(1, 0)), Err(Error::NotPrecise(_))));

    let cache = cache_with(|config| config.capacity = 256 << 10);
    let mut twice = landing_at(4, 0);
    twice.site(4, 1);
    for (landing, reason) in
        [(landing_at(0, 0), "no call"), (landing_at(41, 0), "no call"), (twice, "twice")]
    {
        assert!(region(&cache).land_at(landing).unwrap_err().to_string().contains(reason));
    }

    let (entry, _) = with_landing(&cache, 0);
    let start = entry.cell().load();
    // SAFETY: the body is current.
    assert_eq!(unsafe { cache.landed(ReturnAddr(start.0 + RETURN)) }, None);
}

/// It has a site at each of its bytes, so its pads are sixteen times as long as it is.
fn dense_region(cache: &CodeCache, len: usize) -> Region {
    let (mut region, mut landing) = (host_region(cache, len).unwrap(), Landing::new(landing()));
    (1..=len).for_each(|offset| _ = landing.site(offset, 7));
    region.land_at(landing).map(|()| region).unwrap()
}

#[test]
fn invalidation_needs_no_room_however_many_frames_have_yet_to_land() {
    let cache = cache_with(|config| config.capacity = 4 << 10);
    let round = |_| {
        let entry = cache.entry();
        publish_host(&cache, &entry, dense_region(&cache, (4 << 10) - 1));
        let sleeper = Sleeper::new(&cache, &entry);
        assert_eq!((entry.invalidate().unwrap(), entry.has_body()), (1, false));
        sleeper
    };
    let all = |_| {
        let sleepers = Vec::from_iter((0..20).map(round));
        assert_eq!(cache.await_invalidations().unwrap(), []);
        assert!(cache.stats().pad_bytes > 256 * cache.capacity());
        sleepers.into_iter().for_each(|sleeper| assert_eq!(sleeper.finish(), [7]));
    };
    cache.attach(all).unwrap();
    assert_eq!((freed(&cache), cache.stats().pad_bytes), (1, 0));
}

#[test]
fn body_whose_pads_would_not_fit_is_not_published_until_others_have_gone() {
    let cache = cache_with(|config| config.capacity = 8 << 20);
    let (entry, len) = (cache.entry::<LandingHost>(), 2_200_000);
    let first = publish_host(&cache, &entry, dense_region(&cache, len));
    let second = dense_region(&cache, len);
    entry.retire();
    // SAFETY: it is never called.
    let refused = unsafe { cache.publish(&entry, second) };
    assert!(matches!(refused, Err(Error::NoRoomForPads(_))) && cache.pin(first).is_ok());
    (0..2).for_each(|_| drop(region(&cache)));
    publish_host(&cache, &entry, dense_region(&cache, len));
}

#[test]
fn running_threads_land_exactly_under_constant_invalidation() {
    for reclaimer in RECLAIMERS {
        // An interrupted carrier's frames cannot be diverted, and would keep the body for one more cycle.
        let cache = cache_with(|config| {
            (config.reclaimer, config.capacity, config.interrupts) = (reclaimer, 1 << 10, None);
        });
        let ((entry, _), done) = (with_landing(&cache, 1), AtomicBool::new(false));
        let churn = |_| {
            let (mut sleepers, mut landed) = (std::collections::VecDeque::new(), 0);
            while !done.load(SeqCst) || landed == 0 {
                let version = cache.lookup(entry.cell().load()).unwrap().body;
                sleepers.push_back((version, Sleeper::new(&cache, &entry)));
                if let Some((version, mut sleeper)) =
                    (sleepers.len() > 20).then(|| sleepers.pop_front()).flatten()
                {
                    assert!(sleeper.0.resume());
                    let result = sleeper.1.take();
                    assert!(
                        result.iter().all(|it| it.body.serial() == it.data && it.body >= version)
                    );
                    landed += result.len();
                }
                carrier().safepoint();
            }
        };
        thread::scope(|scope| {
            let worker = scope.spawn(|| cache.attach(churn).unwrap());
            for round in 0.. {
                let (old, mut region) = (entry.body().unwrap(), region(&cache));
                region.land_at(landing_at(RETURN, region.body().serial())).unwrap();
                publish_host(&cache, &entry, region);
                cache.invalidate(old).unwrap();
                assert_eq!((freed(&cache), entry.versions()), (1, 1));
                done.store(round > 200, SeqCst);
                if worker.is_finished() {
                    break;
                }
            }
        });
    }
}

#[test]
fn own_frame_lands_though_another_thread_invalidated_the_body_first() {
    with_each_reclaimer(|cache| {
        let (entry, body) = with_landing(cache, 5);
        let landed = landings(cache, &entry, || {
            assert!(elsewhere(|| cache.invalidate(body).unwrap()));
            assert!(!cache.invalidate(body).unwrap());
        });
        assert_eq!(words(&landed), [5]);
    });
}

#[test]
fn own_frame_on_a_foreign_fiber_lands_at_once() {
    for is_blocked in [false, true] {
        let cache = cache();
        let (entry, body) = with_landing(&cache, 5);
        let mut fiber = corosensei::Coroutine::<(), (), _>::new(move |_, ()| {
            let invalidate = || assert!(cache.invalidate(body).unwrap());
            let work = || if is_blocked { carrier().blocking(invalidate) } else { invalidate() };
            cache.attach(|_| words(&landings(&cache, &entry, work))).unwrap()
        });
        assert_eq!(fiber.resume(()).as_return().unwrap(), [5]);
    }
}

#[test]
fn observer_that_invalidates_the_body_of_new_pads_is_refused() {
    #[derive(Default)]
    struct Again(std::sync::Mutex<Option<Entry<LandingHost>>>);
    impl codecache::Observer for Again {
        fn installed(&self, _: &codecache::Body<'_>) {
            let entry = self.0.lock().unwrap().take();
            entry.inspect(|entry| assert_eq!(entry.invalidate().unwrap(), 0));
        }
    }
    let again = Arc::new(Again::default());
    let cache = cache_with(|config| config.observers.push(again.clone()));
    let (entry, body) = with_landing(&cache, 5);
    let sleeper = cache.attach(|_| Sleeper::new(&cache, &entry)).unwrap();
    cache.reclaim().unwrap();
    *again.0.lock().unwrap() = Some(entry);
    assert!(cache.invalidate(body).unwrap());
    assert!(again.0.lock().unwrap().is_none());
    assert_eq!(cache.attach(|_| sleeper.finish()).unwrap(), [5]);
    cache.reclaim().unwrap();
    assert_eq!((cache.stats().invalidated, cache.stats().pad_bytes), (1, 0));
}

#[test]
fn landing_in_the_cache_lives_until_the_last_frame_has_landed() {
    with_each_reclaimer(|cache| {
        let (stub, jump) = (cache.entry::<Untyped>(), jump_to(landing()));
        let mut stub_region = cache.reserve(jump.len(), 16).unwrap();
        stub_region.write(0, &jump).unwrap();
        let (stub_is_freed, mut landing) =
            (watch(&mut stub_region), Landing::new(stub_region.address()));
        // SAFETY: it only jumps to a landing.
        unsafe { cache.publish(&stub, stub_region) }.unwrap();
        landing.site(RETURN, 7);
        let (entry, mut region) = (cache.entry(), region(cache));
        region.land_at(landing).unwrap();
        let body = publish_host(cache, &entry, region);

        let sleeper = Sleeper::new(cache, &entry);
        drop(stub);
        cache.invalidate(body).unwrap();
        cache.reclaim().unwrap();
        assert_eq!((entry.versions(), stub_is_freed()), (0, false));
        assert_eq!(sleeper.finish(), [7]);
        cache.reclaim().unwrap();
        assert!(stub_is_freed());
    });
}

/// It changes no register that the landing looks at.
fn jump_to(target: CodeAddr) -> Vec<u8> {
    #[cfg(target_arch = "x86_64")]
    let jump = [0xff, 0x25, 0, 0, 0, 0]; // jmp [rip]
    #[cfg(target_arch = "aarch64")]
    let jump = 0xd61f_0220_5800_0051_u64.to_le_bytes(); // ldr x17, 8; br x17
    [&jump[..], &target.0.to_le_bytes()].concat()
}
