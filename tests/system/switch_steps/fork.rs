//! Forks while another thread's carrier is at each step of a switch (rule 19).

use std::thread;

use codecache::{CodeCache, Reclaimer};
use stackwalk::planted::Step;
use testkit::fork::{fork, join};

use super::scene::{Halt, Scene, compile};
use super::{SWITCHES, WALKERS, config};

#[test]
fn child_keeps_the_code_of_exactly_the_parked_stacks() {
    testkit::in_own_process(|| {
        for (walker, switch) in WALKERS.into_iter().flat_map(|it| SWITCHES.map(|to| (it, to))) {
            let config = config(Reclaimer::Concurrent, walker);
            let cache = CodeCache::new(config).unwrap();
            let functions = std::array::from_fn(|_| compile(&cache));
            thread::scope(|scope| {
                let scene = Scene::start(scope, &cache, &functions, switch);
                let bodies = functions.each_ref().map(|function| function.retire().unwrap());
                let (mut inner_is_parked, mut changes) = (true, 0);
                while let Some(halt) = scene.next_halt() {
                    if let Halt::At(step @ (Step::MountPublished | Step::UnmountPublished)) = halt {
                        inner_is_parked = step == Step::UnmountPublished && !switch.ends;
                        changes += 1;
                    }
                    join(fork(), || {
                        cache.reclaim().unwrap();
                        let kept = bodies.map(|body| cache.pin(body).is_ok());
                        assert_eq!(
                            kept,
                            [true, false, false, inner_is_parked],
                            "{switch:?} {halt:?}"
                        );
                    });
                    scene.go_on();
                }
                assert_eq!(changes, 2);
            });
        }
    });
}
