//! Threads, fibers and processes that do what their hosts please.

use stackwalk::{Carrier, CodeAddr, Registry, WalkOptions, Walker};
use std::hint::black_box;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

fn walk(registry: &Registry) -> Result<usize, stackwalk::Error> {
    let (options, mut stacks) =
        (WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Conservative), 0);
    let count = |_: &_, _: &[_]| {
        stacks += 1;
        ControlFlow::Continue(())
    };
    registry.walk_all_stack_frames(&options, count).map(|()| stacks)
}

fn patient() -> Registry {
    let registry = Registry::new();
    registry.set_deadline(Duration::from_secs(120));
    registry
}

/// The two sizes of frame reach every alignment between them.
#[inline(never)]
fn descend<const WORDS: usize>(levels: usize, work: &mut dyn FnMut()) {
    let frame = black_box([0_usize; WORDS]);
    if levels == 0 {
        work()
    } else {
        descend::<WORDS>(levels - 1, work)
    }
    black_box(&frame);
}

#[test]
fn safepoint_on_a_foreign_fiber_is_answered_at_any_depth() {
    let registry = patient();
    for (small, large) in (0..130).flat_map(|small| (0..4).map(move |large| (small, large))) {
        let registry = registry.clone();
        let mut fiber = corosensei::Coroutine::<(), (), ()>::new(move |_, ()| {
            let has_walked = AtomicBool::new(false);
            let answer = |carrier: Carrier| {
                thread::scope(|scope| {
                    let walker =
                        scope.spawn(|| (walk(&registry), has_walked.store(true, SeqCst)).0);
                    let mut poll = || {
                        while !has_walked.load(SeqCst) {
                            carrier.safepoint();
                            thread::yield_now();
                        }
                    };
                    descend::<1>(small, &mut || descend::<3>(large, &mut poll));
                    assert_eq!(walker.join().unwrap().unwrap(), 2);
                })
            };
            registry.attach(answer).unwrap();
        });
        fiber.resume(());
    }
}

#[test]
fn walk_inherits_the_deadline_of_its_registry() {
    let (registry, brief) = (Registry::new(), Duration::from_millis(20));
    registry.set_deadline(brief);
    let outcome = registry.attach(|_| thread::scope(|it| it.spawn(|| walk(&registry)).join()));
    let error = outcome.unwrap().unwrap().unwrap_err();
    assert!(matches!(error, stackwalk::Error::Unreachable { deadline, .. } if deadline == brief));
}

#[test]
fn thread_that_stays_attached_may_exit_while_the_world_is_stopped() {
    let registry = patient();
    let (options, theirs) =
        (WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise), registry.clone());
    let come_and_go =
        |_: &mut _| thread::spawn(move || theirs.attach_thread().unwrap()).join().unwrap();
    registry.stop_the_world(&options, come_and_go).unwrap();
    assert_eq!(walk(&registry).unwrap(), 0);
}

#[test]
#[cfg(target_os = "linux")]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn process_that_was_stopped_past_the_deadline_has_no_late_thread() {
    testkit::in_own_process(|| {
        let registry = Registry::new();
        registry.set_deadline(Duration::from_secs(2));
        let stop_for_a_while =
            format!("kill -STOP {0}; sleep 2.5; kill -CONT {0}", std::process::id());
        let answer_afterwards = |carrier: Carrier| {
            thread::scope(|scope| {
                let walker = scope.spawn(|| walk(&registry));
                // SAFETY: the byte is this carrier's.
                while unsafe { carrier.poll_word().read_volatile() } & stackwalk::POLL_MASK == 0 {}
                let shell =
                    std::process::Command::new("sh").args(["-c", &stop_for_a_while]).status();
                assert!(shell.unwrap().success());
                thread::sleep(Duration::from_millis(50));
                carrier.blocking(|| walker.join().unwrap())
            })
        };
        assert_eq!(registry.attach(answer_afterwards).unwrap().unwrap(), 1);
    });
}
