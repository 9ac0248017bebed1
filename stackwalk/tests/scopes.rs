//! The steps that C takes one call at a time. A scope that is never left stands for one that `longjmp` has skipped.

#![cfg(all(target_os = "linux", not(loom)))]

use stackwalk::internal::{self, Running, Scope, Spilled, ThisThread};
use stackwalk::roots::{Collector, ScanOptions};
use stackwalk::{
    Anchor, Carrier, CodeAddr, Error, Outgoing, Registry, StackAddr, WalkOptions, Walker, blocking,
};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use testkit::Green;

/// It must stay in the frame of a test.
type Place = MaybeUninit<Scope>;

fn enter(scope: &mut Place, registry: &Registry) {
    // SAFETY: it stays where it is, and few frames return.
    Spilled::during(|at| unsafe { Scope::enter(scope.as_mut_ptr(), registry, at) }).unwrap();
}

fn leave(scope: &mut Place) -> Result<(), Error> {
    // SAFETY: it has been opened.
    unsafe { Scope::leave(scope.as_mut_ptr()) }
}

fn is_running_in(registry: &Registry) -> bool {
    ThisThread::get().running_in(registry).is_some()
}

/// How many stacks another thread finds, or `None` if this one holds up its walk.
fn stacks_of(registry: &Registry) -> Option<usize> {
    let (mut options, mut stacks) =
        (WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise), 0);
    (options.deadline, options.interrupts) = (Duration::ZERO, None);
    let count = |stack: &stackwalk::StackInfo, _: &_| {
        stacks += usize::from(stack.carrier.is_some());
        ControlFlow::Continue(())
    };
    let walk = || registry.walk_all_stack_frames(&options, count);
    std::thread::scope(|scope| scope.spawn(walk).join().unwrap()).ok().map(|_| stacks)
}

#[test]
fn leaving_a_scope_ends_those_of_other_registries_that_began_since_and_no_others() {
    let [outer, own, skipped, also_skipped] = [(); 4].map(|()| Registry::new());
    let mut scopes = [const { Place::uninit() }; 4];
    // So that the thread's memberships are not in the order of its scopes.
    also_skipped.attach_thread().unwrap();
    for (scope, registry) in scopes.iter_mut().zip([&outer, &own, &skipped, &also_skipped]) {
        enter(scope, registry);
    }
    assert!(is_running_in(&also_skipped) && !is_running_in(&own));

    leave(&mut scopes[1]).unwrap();
    assert!(is_running_in(&outer) && also_skipped.detach_thread());
    assert_eq!(
        [&outer, &own, &skipped, &also_skipped].map(stacks_of),
        [None, Some(0), Some(0), Some(0)]
    );
    leave(&mut scopes[0]).unwrap();
    assert_eq!(stacks_of(&outer), Some(0));
}

#[test]
fn thread_runs_again_in_the_registry_of_a_nested_scope_that_it_has_jumped_back_to() {
    let [own, skipped, also_skipped] = [(); 3].map(|()| Registry::new());
    also_skipped.attach_thread().unwrap();
    let jump = |_| {
        let mut scopes = [const { Place::uninit() }; 3];
        for (scope, registry) in scopes.iter_mut().zip([&own, &skipped, &also_skipped]) {
            enter(scope, registry);
        }
        leave(&mut scopes[0]).unwrap();
        assert!(is_running_in(&own));
        assert_eq!([&own, &skipped].map(stacks_of), [None, Some(0)]);
    };
    own.attach(jump).unwrap();
}

#[test]
fn registry_of_a_skipped_upcall_is_blocked_again() {
    let [outer, own] = [(); 2].map(|()| Registry::new());
    let mut scopes = [const { Place::uninit() }; 4];
    for (scope, registry) in scopes.iter_mut().zip([&outer, &own, &own, &outer]) {
        enter(scope, registry);
    }
    assert!(is_running_in(&outer));
    leave(&mut scopes[2]).unwrap();
    assert_eq!([&outer, &own].map(stacks_of), [Some(1), None]);
    leave(&mut scopes[1]).unwrap();
    assert_eq!([&outer, &own].map(stacks_of), [None, Some(0)]);
    leave(&mut scopes[0]).unwrap();
}

#[test]
fn skipped_scopes_end_in_whatever_order_the_thread_has_joined_their_registries() {
    let registries = [(); 4].map(|()| Registry::new());
    registries.iter().rev().for_each(|it| it.attach_thread().unwrap());
    let mut scopes = [const { Place::uninit() }; 4];
    scopes.iter_mut().zip(&registries).for_each(|(scope, registry)| enter(scope, registry));
    leave(&mut scopes[0]).unwrap();
    assert!(Carrier::current().is_none() && registries.iter().all(Registry::detach_thread));
    assert_eq!(registries.each_ref().map(stacks_of), [Some(0); 4]);
}

#[test]
fn skipped_scope_does_not_end_while_its_registry_keeps_the_thread_stopped() {
    let [own, skipped] = [(); 2].map(|()| Registry::new());
    let mut scopes = [const { Place::uninit() }; 3];
    enter(&mut scopes[0], &own);
    enter(&mut scopes[1], &skipped);
    // SAFETY: as in `enter`.
    Spilled::during(|at| unsafe { Scope::block(scopes[2].as_mut_ptr(), at) }).unwrap();
    let (has_stopped, has_left) = (Barrier::new(2), AtomicBool::new(false));
    let hold = |_: &mut _| {
        has_stopped.wait();
        std::thread::sleep(Duration::from_millis(50));
        has_left.load(SeqCst)
    };
    let options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Precise);
    std::thread::scope(|threads| {
        let stopper = threads.spawn(|| skipped.stop_the_world(&options, hold).unwrap());
        has_stopped.wait();
        leave(&mut scopes[0]).unwrap();
        has_left.store(true, SeqCst);
        assert!(!stopper.join().unwrap());
    });
}

#[test]
fn scope_is_not_left_while_that_would_wait_for_the_threads_own_stop() {
    let ([outer, own], mut options) =
        ([(); 2].map(|()| Registry::new()), ScanOptions::conservative());
    options.stop = true;
    let mut scopes = [const { Place::uninit() }; 4];
    for (scope, registry) in scopes.iter_mut().zip([&outer, &own, &outer]) {
        enter(scope, registry);
    }
    // SAFETY: as in `enter`.
    Spilled::during(|at| unsafe { Scope::block(scopes[3].as_mut_ptr(), at) }).unwrap();
    let scan = Collector::new(&outer).scan(&options).unwrap();
    assert!(matches!(leave(&mut scopes[1]), Err(Error::WorldStopped)));
    drop(scan);
    leave(&mut scopes[1]).unwrap();
    assert!(is_running_in(&outer));
    leave(&mut scopes[0]).unwrap();
}

/// It was opened under fewer registries than it is left under, as a scope that a jump has come back to would be.
#[test]
fn scope_on_a_coroutine_ends_no_attach_of_the_thread_that_has_resumed_it() {
    for is_under_a_coroutine in [false, true] {
        let [own, other] = [(); 2].map(|()| Registry::new());
        let registry = own.clone();
        let mut green = Green::new(&own, move |park| {
            let mut scope = Place::uninit();
            enter(&mut scope, &registry);
            park();
            leave(&mut scope).unwrap();
        });
        assert!(!own.attach(|_| green.resume()).unwrap());
        let (registry, resumer) = (own.clone(), other.clone());
        let mut finish = move |_: &dyn Fn()| {
            assert!(registry.attach(|_| green.resume()).unwrap());
            assert!(is_running_in(&resumer));
        };
        let in_other = |_| match is_under_a_coroutine {
            true => assert!(Green::new(&other, finish).resume()),
            false => finish(&|| ()),
        };
        own.attach(|_| other.attach(in_other).unwrap()).unwrap();
    }
}

#[test]
fn end_of_an_attach_ends_a_scope_that_was_skipped_inside_it() {
    let [own, skipped] = [(); 2].map(|()| Registry::new());
    own.attach(|_| enter(&mut Place::uninit(), &skipped)).unwrap();
    assert!(Carrier::current().is_none());
    assert_eq!([&own, &skipped].map(stacks_of), [Some(0); 2]);
}

#[test]
fn scope_cannot_be_left_from_another_stack_or_under_a_mount() {
    let ([own, other], mut scopes) =
        ([(); 2].map(|()| Registry::new()), [const { Place::uninit() }; 2]);
    enter(&mut scopes[0], &own);
    let scope = &raw mut scopes[0];
    // SAFETY: it outlives both calls.
    let is_refused = move || matches!(leave(unsafe { &mut *scope }), Err(Error::Misuse(_)));
    assert_eq!(
        corosensei::Coroutine::<(), (), _>::new(move |_, ()| is_refused()).resume(()).as_return(),
        Some(true)
    );

    enter(&mut scopes[1], &other);
    // SAFETY: it names memory of this thread's own stack, which the thread does not leave.
    unsafe {
        let carrier = Carrier::current().unwrap();
        let mut stack = other.register_stack(carrier.stack_bounds()).unwrap();
        let mounted = carrier.mount(&mut stack);
        assert!(is_refused() && !mounted.has_suspended());
    }
    leave(&mut scopes[0]).unwrap();
}

#[test]
fn blocked_scope_inside_a_blocked_region_wakes_nobody() {
    let (registry, mut scope) = (Registry::new(), Place::uninit());
    let block_again = || {
        // SAFETY: as in `enter`.
        Spilled::during(|at| unsafe { Scope::block(scope.as_mut_ptr(), at) }).unwrap();
        leave(&mut scope).unwrap();
        assert_eq!(stacks_of(&registry), Some(1));
    };
    registry.attach(|_| blocking(block_again)).unwrap();
}

#[test]
fn local_must_lie_wholly_in_the_live_frames() {
    let check = |carrier: Carrier| {
        let is_local = |start, count| {
            Running::here().unwrap().check_local(start as *const [u64; 2], count).is_ok()
        };
        let StackAddr(high) = carrier.stack_bounds().high;
        assert!(is_local(high - 64, 4) && !is_local(high - 64, 5));
        assert!(!is_local(high - (64 << 10), 1));
        let local = [0_u64; 2];
        let start = std::hint::black_box(&local).as_ptr().addr();
        assert!(is_local(start, 1) && !is_local(start, 1 << 20));
    };
    Registry::new().attach(check).unwrap();
}

#[test]
fn each_attach_thread_is_undone_once() {
    let registry = Registry::new();
    registry.attach_thread().unwrap();
    assert_eq!(
        registry.attach(|_| [(); 2].map(|()| registry.detach_thread())).unwrap(),
        [true, false]
    );
}

#[test]
fn mounted_stack_cannot_be_switched_to_nor_give_up_an_anchor_to_another() {
    let registry = Registry::new();
    // SAFETY: both name memory of this thread's own stack, which the thread does not leave.
    let run = |carrier: Carrier| unsafe {
        let [older, younger] =
            [(); 2].map(|()| registry.register_stack(carrier.stack_bounds()).unwrap());
        let (under, over) =
            (Running::here().unwrap().mount(&older), Running::here().unwrap().mount(&younger));
        assert!(Running::here().unwrap().pop(older.anchors(), &Anchor::marker(1)).is_err());
        registry.before_switch(Outgoing::Parks);
        let is_refused = internal::try_after_switch(&registry, Some(&older)).is_err();
        assert!(is_refused && internal::try_after_switch(&registry, Some(&younger)).is_ok());
        drop((over, under));
    };
    registry.attach(run).unwrap();
}

#[test]
fn no_two_registries_have_the_same_number_for_their_calls() {
    assert_ne!(
        internal::call_table_number(&Registry::new()),
        internal::call_table_number(&Registry::new())
    );
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn attach_that_ends_under_a_mount_aborts() {
    testkit::aborts("or left a stack mounted", || {
        let (registry, mut stack) = (Registry::new(), None);
        // SAFETY: it names memory of this thread's own stack, which the thread does not leave.
        let mount = |carrier: Carrier| unsafe {
            std::mem::forget(
                carrier
                    .mount(stack.insert(registry.register_stack(carrier.stack_bounds()).unwrap())),
            );
        };
        registry.attach(mount).unwrap();
    });
}

#[test]
fn thread_may_exit_inside_a_scope_while_it_keeps_the_world_stopped() {
    let stop_and_exit = || {
        let (registry, mut options) = (Registry::new(), ScanOptions::conservative());
        options.stop = true;
        let mut scopes = [const { Place::uninit() }; 2];
        enter(&mut scopes[0], &registry);
        // SAFETY: as in `enter`.
        Spilled::during(|at| unsafe { Scope::block(scopes[1].as_mut_ptr(), at) }).unwrap();
        std::mem::forget(Collector::new(&registry).scan(&options).unwrap());
        matches!(registry.attach(|_| ()), Err(Error::WorldStopped))
    };
    assert!(std::thread::spawn(stop_and_exit).join().unwrap());
}
