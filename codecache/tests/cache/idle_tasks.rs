//! Tasks that have returned from compiled code, and park with a buffer that they have yet to fill.

use crate::support::*;
use codecache::{CodeAddr, CodeCache, Entry, Walker};
use std::hint::black_box;
use testkit::Green;
use testkit::host::{Host, with_arguments};

/// It is given a function that parks.
type Request = fn(&Entry<Host>, &dyn Fn());

const VERSIONS: usize = 50;

fn cache_with_default_walker() -> CodeCache {
    cache_with(|config| config.walker = Walker::default())
}

/// The buffer is too large for AddressSanitizer to move off the stack.
#[inline(never)]
fn await_input(park: &dyn Fn()) {
    let mut buffer = std::mem::MaybeUninit::<[u8; 65 << 10]>::uninit();
    black_box(&mut buffer);
    park();
    black_box(&buffer);
}

/// So that the frames of `request` lie well inside that buffer.
#[inline(never)]
fn deeper(request: impl FnOnce()) {
    let depth = black_box([0_u8; 512]);
    request();
    black_box(&depth);
}

/// How many versions go, when `tasks` have each run `request` on each of them, and are still parked.
fn freed_under(cache: &CodeCache, tasks: usize, request: Request) -> usize {
    let (entry, mut parked) = (cache.entry(), Vec::new());
    for _ in 0..VERSIONS {
        define(cache, &entry);
        for entry in vec![entry.clone(); tasks] {
            let mut green = Green::new(cache.registry(), move |park| {
                deeper(|| request(&entry, park));
                await_input(park);
            });
            assert!(!cache.attach(|_| green.resume()).unwrap());
            parked.push(green);
        }
    }
    entry.retire();
    freed(cache)
}

fn nested(entry: &Entry<Host>, depth: usize) {
    if depth > 0 {
        inside(entry, || nested(entry, depth - 1));
    }
}

/// Runs `work` in a frame of the body at `address`, of which the library knows nothing.
fn by_address(address: CodeAddr, work: impl FnOnce()) {
    // SAFETY: it is a `Host`, which is current.
    unsafe {
        with_arguments(work, |(data, callback)| {
            std::mem::transmute::<usize, Host>(address.0)(data, callback)
        })
    }
}

#[test]
fn idle_task_keeps_nothing_that_it_has_called_through_the_library() {
    let requests: [Request; 4] = [
        |entry, _| inside(entry, || ()),
        |entry, _| nested(entry, 5),
        // SAFETY: the body is a `Host`.
        |entry, _| unsafe {
            with_arguments(
                || (),
                |(data, callback)| codecache::call!(entry, carrier(), data, callback).unwrap(),
            )
        },
        // SAFETY: as above.
        |entry, _| unsafe {
            with_arguments(|| (), |it| entry.hold(carrier(), |held| held.call(it)).unwrap())
        },
    ];
    for walker in [Walker::Conservative, Walker::Bracketed] {
        let freed =
            requests.map(|it| freed_under(&cache_with(|config| config.walker = walker), 1, it));
        assert_eq!(freed, [VERSIONS; 4], "{walker:?}");
    }
}

/// Most of these calls do not search the stack.
#[test]
fn many_idle_tasks_keep_nothing_that_they_have_called_many_times() {
    assert_eq!(
        freed_under(&cache_with_default_walker(), 8, |entry, _| (0..5)
            .for_each(|_| inside(entry, || ()))),
        VERSIONS
    );
}

/// The control: the words are there to be found.
#[test]
fn idle_task_keeps_what_it_has_called_by_its_address() {
    assert_eq!(
        freed_under(&cache_with_default_walker(), 1, |entry, _| by_address(
            entry.cell().load(),
            || ()
        )),
        0
    );
}

#[test]
fn frame_that_was_entered_by_its_address_is_kept_whatever_the_library_calls_before_or_inside_it() {
    let request = |entry: &Entry<Host>, park: &dyn Fn()| {
        inside(entry, || ());
        by_address(entry.cell().load(), || {
            inside(entry, || ());
            park();
        });
    };
    assert_eq!(freed_under(&cache_with_default_walker(), 1, request), 0);
}
