//! A retired body lives exactly as long as something can run it.

use crate::support::*;
use codecache::stackwalk::{self, Frame, StackState};
use codecache::{Error, Holder, Reclaimer, Symbol, Walker};
use std::collections::HashSet;
use std::ops::ControlFlow;

#[test]
fn parked_frame_keeps_retired_body() {
    with_each_reclaimer(|cache| {
        let entry = defined(cache);
        let mut green = parked_in(cache, &entry);
        define(cache, &entry);
        assert_eq!((freed(cache), freed(cache), entry.versions()), (0, 0, 2));
        assert!(green.resume());
        assert_eq!((freed(cache), entry.versions()), (1, 1));
    });
}

#[test]
fn conservative_walk_keeps_a_parked_frame_and_lets_go_with_its_stack() {
    for reclaimer in RECLAIMERS {
        let cache = cache_with(|c| (c.reclaimer, c.walker) = (reclaimer, Walker::Conservative));
        let entry = defined(&cache);
        let mut green = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
        entry.retire();
        assert_eq!(freed(&cache), 0);
        assert!(cache.attach(|_| green.resume()).unwrap());
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn summary_taken_while_a_body_was_current_keeps_it_once_retired() {
    let cache = cache();
    let entry = defined(&cache);
    let _green = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
    assert_eq!(cache.reclaim().unwrap().stacks_walked, 1);
    entry.retire();
    let cycle = cache.reclaim().unwrap();
    assert_eq!((cycle.stacks_walked, cycle.freed), (0, 0));
}

#[test]
fn summary_that_was_given_up_is_not_taken_for_the_next_one_like_it() {
    let cache = cache();
    let (other, entry) = (defined(&cache), defined(&cache));
    let run = |_| {
        let _keeps_the_table = parked_in(&cache, &other);
        let mut first = parked_in(&cache, &entry);
        assert_eq!((freed(&cache), first.resume(), freed(&cache)), (0, true, 0));
        let _second = parked_in(&cache, &entry);
        entry.retire();
        assert_eq!((freed(&cache), cache.stats().summarised_stacks), (0, 2));
    };
    cache.attach(run).unwrap();
}

#[test]
fn cycle_walks_only_the_stacks_that_ran() {
    let cache = cache();
    let park_for_ever = |park: &dyn Fn()| loop {
        park()
    };
    let mut greens: Vec<_> =
        (0..200).map(|_| Green::new(cache.registry(), park_for_ever)).collect();
    for ran in [200, 0, 7, 0] {
        cache.attach(|_| greens[..ran].iter_mut().for_each(|g| assert!(!g.resume()))).unwrap();
        assert_eq!(cache.reclaim().unwrap().stacks_walked, ran);
    }
}

#[test]
fn body_whose_helper_runs_the_cycle_is_kept() {
    with_each_reclaimer(|cache| {
        let entry = defined(cache);
        inside(&entry, || {
            entry.retire();
            assert_eq!(freed(cache), 0);
        });
        assert_eq!(freed(cache), 1);
    });
}

#[test]
fn frames_older_than_nested_continuations_are_kept() {
    with_each_reclaimer(|cache| {
        let (native, outer) = (defined(cache), defined(cache));
        let (of_cache, of_native, of_outer) = (cache.clone(), native.clone(), outer.clone());
        let mut inner = Green::new(cache.registry(), move |_| {
            of_native.retire();
            of_outer.retire();
            assert_eq!(freed(&of_cache), 0);
        });
        let mut middle =
            Green::new(cache.registry(), move |_| inside(&outer, || assert!(inner.resume())));
        inside(&native, || assert!(middle.resume()));
        assert_eq!(freed(cache), 2);
    });
}

#[test]
fn running_stack_gives_up_the_summary_that_it_has_outgrown() {
    let cache = cache();
    let entry = defined(&cache);
    let (of_cache, of_entry) = (cache.clone(), entry.clone());
    let mut green = Green::new(cache.registry(), move |park| {
        inside(&of_entry, park);
        assert_eq!(freed(&of_cache), 1);
    });
    let run = |_| {
        assert!(!green.resume());
        entry.retire();
        assert_eq!(freed(&cache), 0);
        assert!(green.resume());
    };
    cache.attach(run).unwrap();
}

#[test]
fn dropped_continuation_gives_up_its_summary_even_when_its_slot_is_running_again() {
    let cache = cache();
    let entry = defined(&cache);
    let run = |_| {
        let green = parked_in(&cache, &entry);
        let slot = green.id().slot();
        entry.retire();
        assert_eq!((freed(&cache), cache.stats().summarised_stacks), (0, 1));
        drop(green);
        let of_cache = cache.clone();
        let mut next = Green::new(cache.registry(), move |_| assert_eq!(freed(&of_cache), 1));
        assert_eq!(next.id().slot(), slot);
        assert!(next.resume());
    };
    cache.attach(run).unwrap();
    assert_eq!(cache.stats().summarised_stacks, 0);
}

#[test]
fn dead_version_goes_though_its_neighbours_are_live() {
    with_each_reclaimer(|cache| {
        let entry = defined(cache);
        let _before = parked_in(cache, &entry);
        let mut dead = region(cache);
        let is_freed = watch(&mut dead);
        publish(cache, &entry, dead);
        define(cache, &entry);
        let _after = parked_in(cache, &entry);
        entry.retire();
        assert_eq!((freed(cache), is_freed(), entry.versions()), (1, true, 2));
    });
}

#[test]
fn stale_id_cannot_touch_the_next_tenant_of_its_region() {
    let cache = cache();
    let entry = cache.entry();
    let stale = define(&cache, &entry);
    let address = entry.cell().load();
    assert!(cache.retire(stale) && !cache.retire(stale));
    assert_eq!(freed(&cache), 1);

    let mut next = region(&cache);
    next.describe(Symbol::new("tenant"));
    let tenant = publish(&cache, &entry, next);
    assert_eq!(entry.cell().load(), address);
    assert!(!cache.retire(stale));
    assert!(matches!(cache.pin(stale), Err(Error::Freed(body)) if body == stale));
    assert!(matches!(region(&cache).calls(stale), Err(Error::Freed(_))));
    assert_eq!((cache.symbol(stale), freed(&cache), entry.body()), (None, 0, Some(tenant)));
}

#[test]
fn id_from_another_cache_names_nothing() {
    let [ours, theirs] = [(); 2].map(|()| cache());
    let (entry, mut described) = (ours.entry(), region(&ours));
    described.describe(Symbol::new("ours"));
    let (body, foreign) = (publish(&ours, &entry, described), define(&theirs, &theirs.entry()));
    assert_eq!(body.serial(), foreign.serial());

    assert!(!ours.retire(foreign));
    assert!(matches!(ours.pin(foreign), Err(Error::Freed(_))));
    assert!(matches!(region(&ours).calls(foreign), Err(Error::Freed(_))));
    assert_eq!((ours.symbol(foreign), entry.body()), (None, Some(body)));
}

#[test]
fn return_address_one_past_the_end_keeps_its_own_body_and_not_the_next() {
    for walker in [Walker::Precise, Walker::Conservative] {
        let cache = cache_with(|config| config.walker = walker);
        let nops = code::NOP.repeat((64 - code::UP_TO_THE_CALL.len()) / code::NOP.len());
        let mut ends_in_a_call = cache.reserve(64, 16).unwrap();
        ends_in_a_call.write(0, &[&nops, code::UP_TO_THE_CALL].concat()).unwrap();
        let entry = cache.entry();
        publish(&cache, &entry, ends_in_a_call);
        let neighbour = defined(&cache);

        let never_resumed = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
        entry.retire();
        neighbour.retire();
        assert_eq!((freed(&cache), entry.versions(), neighbour.versions()), (1, 1, 0));
        drop(never_resumed);
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn pin_keeps_a_retired_body() {
    with_each_reclaimer(|cache| {
        let entry = defined(cache);
        let pin = entry.pin().unwrap();
        assert_eq!(Some(pin.body()), entry.retire());
        assert_eq!(freed(cache), 0);
        assert_eq!(cache.lookup(pin.address()).unwrap().body, pin.body());
        drop(pin);
        assert_eq!(freed(cache), 1);
    });
}

#[test]
fn reclaimer_that_is_off_frees_nothing() {
    let cache = cache_with(|config| config.reclaimer = Reclaimer::Off);
    drop(defined(&cache));
    assert_eq!((freed(&cache), cache.stats().retired, cache.stats().cycles), (0, 1, 0));
}

#[test]
fn retained_says_what_holds_each_body() {
    let cache = cache();
    let (entry, other) = (defined(&cache), cache.entry());
    let green = cache.attach(|_| parked_in(&cache, &entry)).unwrap();
    let pin = entry.pin().unwrap();
    let mut caller = region(&cache);
    caller.calls(pin.body()).unwrap();
    let caller = publish(&cache, &other, caller);
    let unheld = define(&cache, &entry);
    entry.retire();

    let [held, loose] = &cache.retained().unwrap()[..] else { panic!("two bodies are retired") };
    assert_eq!((loose.location.body, &loose.holders[..]), (unheld, &[][..]));
    assert_eq!((held.location.body, held.stacks), (pin.body(), 1));
    assert_eq!(held.holders[..2], [Holder::Pins(1), Holder::Caller(caller)]);
    let Holder::Stack { stack, frame, younger: 0, .. } = held.holders[2] else {
        panic!("{held:?}")
    };
    assert_eq!((stack.id, stack.state), (green.id(), StackState::Parked));
    let sentence =
        format!("{} is kept by a pin, a call in {caller}, parked {}", pin.body(), stack.id);
    assert_eq!(held.to_string(), sentence);
    assert_eq!(loose.to_string(), format!("{unheld} only waits for the next cycle"));
    assert_eq!(frame.code().unwrap().0 + 1, pin.address().0 + code::UP_TO_THE_CALL.len());
}

#[test]
fn precise_frames_are_among_the_conservative_ones() {
    fn descend(path: &[codecache::Entry<Host>], park: &dyn Fn()) {
        match path {
            [] => park(),
            [entry, rest @ ..] => inside(entry, || descend(rest, park)),
        }
    }
    let cache = cache();
    let entries: Vec<_> = (0..8).map(|_| defined(&cache)).collect();
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let path: Vec<_> =
            (0..random.usize(..40)).map(|_| entries[random.usize(..8)].clone()).collect();
        let expected: Vec<_> = path.iter().rev().map(|entry| entry.body().unwrap()).collect();
        let mut green = Green::new(cache.registry(), move |park| descend(&path, park));
        assert!(!cache.attach(|_| green.resume()).unwrap());

        let [precise, conservative] = [Walker::Precise, Walker::Conservative].map(|walker| {
            let (mut options, mut found) = (cache.walk_options(), Vec::new());
            options.walker = walker;
            let walked = cache.registry().walk_all_stack_frames(&options, |_, frames| {
                found.extend_from_slice(frames);
                ControlFlow::Continue(())
            });
            walked.map(|()| found).unwrap()
        });
        let bodies = precise.iter().map(|frame| cache.lookup(frame.code().unwrap()).unwrap().body);
        assert_eq!(Vec::from_iter(bodies), expected, "seed {seed}");
        let words: HashSet<_> = conservative.iter().map(|frame| frame.code().unwrap().0).collect();
        let is_word = |frame: &Frame| matches!(frame, Frame::Return(to) if words.contains(&to.0));
        assert!(precise.iter().all(is_word), "seed {seed}");
    }
}

#[test]
#[should_panic(expected = "only by an unblocked carrier of its cache")]
fn carrier_of_another_cache_cannot_call() {
    let entry = defined(&cache());
    cache().attach(|_| inside(&entry, || ())).unwrap();
}

#[test]
#[should_panic(expected = "only by an unblocked carrier of its cache")]
fn blocked_carrier_cannot_call() {
    let cache = cache();
    let entry = defined(&cache);
    cache.attach(|_| stackwalk::blocking(|| inside(&entry, || ()))).unwrap();
}
