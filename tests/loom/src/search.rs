//! The search itself must reach the schedules that the protocol depends on.

use stackwalk::sync::Ordering::Relaxed;
use stackwalk::sync::{Arc, AtomicU64};
use std::collections::BTreeSet;
use std::sync::Mutex;

/// With loom's own atomics, the first thread only ever sees zero.
#[test]
fn load_is_tried_on_both_sides_of_another_threads_update() {
    static SEEN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    loom::model(|| {
        let word = Arc::new(AtomicU64::new(0));
        let shared = word.clone();
        let writer = loom::thread::spawn(move || shared.store(shared.load(Relaxed) + 1, Relaxed));
        let seen = word.load(Relaxed);
        SEEN.lock().unwrap().insert(seen);
        writer.join().unwrap();
    });
    assert_eq!(*SEEN.lock().unwrap(), BTreeSet::from([0, 1]));
}
