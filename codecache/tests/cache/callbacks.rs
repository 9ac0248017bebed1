//! Observers and attachments, well behaved or not.

use crate::support::*;
use codecache::{Body, CodeAddr, CodeCache, Error, Observer, Phase, Symbol};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Default)]
struct Log {
    lines: Mutex<Vec<String>>,
    panics: AtomicBool,
}

impl Log {
    fn note(&self, what: &str, body: &Body<'_>) {
        assert!(body.code.starts_with(code::UP_TO_THE_CALL));
        let name = body.symbol.as_ref().map_or("?", |symbol| &symbol.name);
        self.lines.lock().unwrap().push(format!("{what} {name}"));
        assert!(!self.panics.load(SeqCst), "the observer's own panic");
    }
}

impl Observer for Log {
    fn installed(&self, body: &Body<'_>) {
        self.note("installed", body);
    }

    fn freeing(&self, bodies: &[Body<'_>]) {
        bodies.iter().for_each(|body| self.note("freeing", body));
    }

    fn phase(&self, phase: &Phase) {
        self.lines.lock().unwrap().push(format!("{:?} {}", phase.kind, phase.cycle));
    }
}

#[test]
fn observer_hears_of_every_install_phase_and_free_while_the_code_is_intact() {
    for reclaimer in RECLAIMERS {
        let log = Arc::new(Log::default());
        let cache =
            cache_with(|c| (c.reclaimer, c.observers) = (reclaimer, vec![log.clone() as _]));
        let entry = cache.entry();
        for name in ["old", "new"] {
            let mut body = region(&cache);
            body.describe(Symbol::new(name));
            publish(&cache, &entry, body);
        }
        assert_eq!(freed(&cache), 1);
        drop((entry, cache));
        assert_eq!(
            log.lines.lock().unwrap().join(", "),
            "installed old, installed new, Handshake 1, Mark 1, freeing old, Sweep 1, freeing new"
        );
    }
}

fn is_nested<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Registry(stackwalk::Error::NestedWalk)))
}

#[test]
fn observer_that_would_wait_for_its_own_cycle_gets_an_error() {
    #[derive(Default)]
    struct Meddler(Mutex<Option<CodeCache>>);
    impl Observer for Meddler {
        fn freeing(&self, _: &[Body<'_>]) {
            if let Some(cache) = &*self.0.lock().unwrap() {
                assert!(is_nested(cache.reclaim()) && cache.retained().is_ok());
            }
        }

        fn phase(&self, _: &Phase) {
            let cache = self.0.lock().unwrap().clone().unwrap();
            assert!(is_nested(cache.reclaim()) && is_nested(cache.retained()));
        }
    }

    for reclaimer in RECLAIMERS {
        let meddler = Arc::new(Meddler::default());
        let cache =
            cache_with(|c| (c.reclaimer, c.observers) = (reclaimer, vec![meddler.clone() as _]));
        *meddler.0.lock().unwrap() = Some(cache.clone());
        drop(defined(&cache));
        assert_eq!(freed(&cache), 1);
        meddler.0.lock().unwrap().take();
    }
}

#[test]
fn stopped_world_can_install_code_but_not_run_a_cycle() {
    let cache = cache_with(|config| config.threshold = Some(1));
    let entry = defined(&cache);
    let meddle = |_: &mut _| {
        // From the second on, a cycle is due.
        (0..3).for_each(|_| _ = define(&cache, &entry));
        assert!(is_nested(cache.reclaim()) && is_nested(cache.advance(Duration::ZERO)));
        assert!(is_nested(cache.retained()));
    };
    cache.registry().stop_the_world(&cache.walk_options(), meddle).unwrap();
    assert_eq!(freed(&cache), 3);
}

#[test]
fn panicking_observer_leaves_the_cache_usable() {
    let log = Arc::new(Log::default());
    let cache = cache_with(|config| config.observers.push(log.clone()));
    let entry = defined(&cache);
    log.panics.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| define(&cache, &entry))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| cache.reclaim())).is_err());
    log.panics.store(false, SeqCst);
    assert_eq!((cache.stats().installed, cache.stats().freed), (2, 1));
    define(&cache, &entry);
    assert_eq!((freed(&cache), entry.versions()), (1, 1));
}

#[test]
fn panicking_attachments_do_not_keep_others_from_being_dropped() {
    let cache = cache();
    let mut body = region(&cache);
    body.attach(OnDrop(|| panic!("the first attachment's own panic")));
    body.attach(OnDrop(|| panic!("the second attachment's own panic")));
    let is_dropped = watch(&mut body);
    publish(&cache, &cache.entry(), body);
    assert!(catch_unwind(AssertUnwindSafe(|| cache.reclaim())).is_err());
    assert!(is_dropped());
    drop(defined(&cache));
    assert_eq!(freed(&cache), 1);
}

#[test]
fn attachment_may_use_the_cache_as_it_is_dropped() {
    with_each_reclaimer(|cache| {
        let (mut body, of_cache) = (region(cache), cache.clone());
        body.attach(OnDrop(move || {
            inside(&defined(&of_cache), || ());
            assert_eq!(freed(&of_cache), 1);
        }));
        publish(cache, &cache.entry(), body);
        assert_eq!((freed(cache), cache.stats().freed), (1, 2));
    });
}

#[test]
fn freed_body_leaves_no_location_and_no_symbol() {
    let cache = cache();
    let (mut body, entry) = (region(&cache), cache.entry());
    let start = body.address();
    body.describe(Symbol::new("brief"));
    body.tag(7);
    assert_eq!(cache.lookup(start), None);
    let id = publish(&cache, &entry, body);

    let found = cache.lookup(CodeAddr(start.0 + 39)).unwrap();
    assert_eq!((found.body, found.start, found.len, found.tag), (id, start, 40, 7));
    for outside in [0, start.0 - 1, start.0 + 41, cache.code_range().end.0, usize::MAX] {
        assert_eq!(cache.lookup(CodeAddr(outside)), None);
    }
    let symbol = Arc::downgrade(&cache.symbol(id).unwrap());
    entry.retire();
    assert_eq!(freed(&cache), 1);
    assert_eq!((cache.lookup(start), cache.symbol(id), symbol.strong_count()), (None, None, 0));
}

#[test]
fn lookup_racing_with_reuse_never_mixes_two_bodies() {
    let cache = cache();
    let entry = cache.entry();
    let start = region(&cache).address();
    let done = AtomicBool::new(false);
    let len_of = |serial: u64| 32 + serial as usize % 30;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for serial in 2..3000 {
                let mut body = host_region(&cache, len_of(serial)).unwrap();
                body.tag(serial);
                body.describe(Symbol::new(serial.to_string()));
                publish(&cache, &entry, body);
                cache.reclaim().unwrap();
            }
            done.store(true, SeqCst);
        });
        let mut last_round = false;
        let mut hits = 0;
        while !std::mem::replace(&mut last_round, done.load(SeqCst)) {
            for found in [0, 64].into_iter().filter_map(|at| cache.lookup(CodeAddr(start.0 + at))) {
                assert_eq!((found.body.serial(), found.len), (found.tag, len_of(found.tag)));
                assert!(cache.symbol(found.body).is_none_or(|s| s.name == found.tag.to_string()));
                hits += 1;
            }
        }
        assert!(hits > 0);
    });
}
