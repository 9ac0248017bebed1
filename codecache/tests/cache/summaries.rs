//! Parked stacks keep exactly the bodies that they hold, however many share a summary.

use crate::support::*;
use codecache::{CodeCache, Entry};
use std::collections::BTreeSet;

/// A coroutine that is parked inside a frame of each of `entries`.
fn parked_in_all(cache: &CodeCache, entries: Vec<Entry<Host>>) -> Green {
    fn descend(entries: &[Entry<Host>], park: &dyn Fn()) {
        match entries {
            [] => park(),
            [first, rest @ ..] => inside(first, || descend(rest, park)),
        }
    }
    let mut green = Green::new(cache.registry(), move |park| descend(&entries, park));
    assert!(!green.resume());
    green
}

#[test]
fn survivors_are_exactly_the_bodies_that_some_parked_stack_holds() {
    for cache in each_cache() {
        let exact = cache.walk_options().walker == codecache::Walker::Precise;
        let entries = [(); 3].map(|()| defined(&cache));
        let mut random = fastrand::Rng::with_seed(1);
        let (mut greens, mut retired) = (Vec::new(), Vec::new());
        for _ in 0..100 {
            let run = |_| {
                for _ in 0..random.usize(..4) {
                    let held = Vec::from_iter(entries.iter().filter(|_| random.bool()).cloned());
                    let bodies = Vec::from_iter(held.iter().filter_map(Entry::body));
                    greens.push((parked_in_all(&cache, held), bodies));
                }
                for _ in 0..random.usize(..4).min(greens.len()) {
                    let (mut green, _) = greens.swap_remove(random.usize(..greens.len()));
                    assert!(random.bool() || green.resume());
                }
            };
            cache.attach(run).unwrap();
            if random.bool() {
                let entry = &entries[random.usize(..entries.len())];
                retired.extend(entry.body());
                define(&cache, entry);
            }
            cache.reclaim().unwrap();
            let alive =
                BTreeSet::from_iter(cache.retained().unwrap().iter().map(|it| it.location.body));
            let held = greens.iter().flat_map(|(_, bodies)| bodies);
            let held = BTreeSet::from_iter(held.filter(|body| retired.contains(body)).copied());
            assert!(if exact { alive == held } else { alive.is_superset(&held) });
        }
        drop(greens);
        cache.reclaim().unwrap();
        let stats = cache.stats();
        assert_eq!((stats.freed, stats.summarised_stacks), (retired.len() as u64, 0));
    }
}
