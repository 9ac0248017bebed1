//! Threads that never attach.

use crate::support::*;
use codecache::{Holder, Reclaimer};
use stackwalk::UnattachedStack;

#[test]
fn sleeping_thread_keeps_the_function_that_it_will_return_to() {
    in_own_process(|| {
        for reclaimer in [Reclaimer::Concurrent, Reclaimer::StopTheWorld] {
            let cache = cache_with(|it| it.reclaimer = reclaimer);
            let [kept, idle] = [(); 2].map(|()| Function::calling_back(&cache));
            let waiter = Waiter::inside(&kept);
            [&kept, &idle].iter().for_each(|it| it.free(&cache));
            assert_eq!((kept.survives(&cache), idle.is_reclaimed()), (true, true));
            drop(waiter);
            assert!(!kept.survives(&cache));
        }
    });
}

#[test]
fn running_thread_keeps_the_function_that_it_is_in() {
    in_own_process(|| {
        let (cache, flag) = (cache(), AtomicU8::new(0));
        let function = Function::spinning(&cache);
        thread::scope(|scope| {
            let spinner = scope.spawn(|| function.spin(&flag));
            wait_until(|| flag.load(SeqCst) == 1);
            function.free(&cache);
            let has_survived = function.survives(&cache);
            flag.store(2, SeqCst);
            spinner.join().unwrap();
            assert!(has_survived);
        });
        assert!(!function.survives(&cache));
    });
}

#[test]
fn thread_that_has_woken_since_the_last_cycle_is_read_again() {
    in_own_process(|| {
        let (cache, has_entered) = (cache(), Arc::new(AtomicU8::new(0)));
        let (function, noted) = (Function::calling_back(&cache), has_entered.clone());
        let shared = function.clone();
        let waiter = Waiter::new(move |wait| {
            wait();
            shared.inside(|| {
                noted.store(1, SeqCst);
                wait();
            });
        });
        assert!(function.survives(&cache));
        waiter.step();
        wait_until(|| has_entered.load(SeqCst) == 1);
        function.free(&cache);
        assert!(function.survives(&cache));
    });
}

#[test]
fn oldest_of_many_frames_is_found() {
    fn descend(function: &Function, depth: usize, wait: &dyn Fn()) {
        if depth == 0 { wait() } else { function.inside(|| descend(function, depth - 1, wait)) }
    }
    in_own_process(|| {
        let cache = cache();
        let [oldest, other] = [(); 2].map(|()| Function::calling_back(&cache));
        let shared = oldest.clone();
        let _waiter = Waiter::new(move |wait| shared.inside(|| descend(&other, 2000, wait)));
        oldest.free(&cache);
        assert!(oldest.survives(&cache));
    });
}

#[test]
fn address_that_is_handed_from_thread_to_new_thread_is_not_lost() {
    /// Each starts the next from inside the function, and leaves once that one is inside too.
    fn relay(
        function: Function,
        is_over: Arc<AtomicU8>,
        arrival: mpsc::Sender<()>,
        _alive: mpsc::Sender<()>,
    ) {
        function.inside(|| {
            let _ = arrival.send(());
            if is_over.load(SeqCst) == 0 {
                let (next, arrived) = mpsc::channel();
                let (function, is_over, alive) =
                    (function.clone(), is_over.clone(), _alive.clone());
                thread::spawn(move || relay(function, is_over, next, alive));
                arrived.recv().unwrap();
            }
        });
    }
    in_own_process(|| {
        let (cache, is_over, (alive, all_gone)) = (cache(), Arc::default(), mpsc::channel());
        let (function, (arrival, arrived)) = (Function::calling_back(&cache), mpsc::channel());
        let arguments = (function.clone(), Arc::clone(&is_over));
        thread::spawn(move || relay(arguments.0, arguments.1, arrival, alive));
        arrived.recv().unwrap();
        function.free(&cache);
        assert!((0..50).all(|_| function.survives(&cache)));
        is_over.store(1, SeqCst);
        assert!(all_gone.recv().is_err());
    });
}

#[test]
fn retained_names_the_thread() {
    in_own_process(|| {
        let (cache, (tell, told)) = (cache(), mpsc::channel());
        let function = Function::calling_back(&cache);
        let shared = function.clone();
        let _waiter = Waiter::new(move |wait| {
            tell.send(stackwalk::signal::Thread::current().unwrap().id()).unwrap();
            shared.inside(wait);
        });
        function.free(&cache);
        let holders = on_clean_stack(|| cache.retained().unwrap().remove(0).holders);
        let [Holder::Stack { stack, .. }] = holders[..] else { panic!("{holders:?}") };
        let id = told.recv().unwrap();
        assert_eq!(stack.unattached, Some(UnattachedStack::Thread(id)));
        assert_eq!(holders[0].to_string(), format!("thread {id}"));
    });
}

#[test]
fn carrier_may_call_a_function_on_a_stack_that_it_has_mounted() {
    in_own_process(|| {
        let cache = cache();
        let (function, shared) = (Function::calling_back(&cache), cache.clone());
        let called = function.clone();
        let work = move |park: &dyn Fn()| {
            called.inside(|| {
                called.free(&shared);
                shared.reclaim().unwrap();
                stackwalk::blocking(|| assert!(called.survives(&shared)));
                park();
            })
        };
        let run = || {
            let mut green = testkit::Green::new(cache.registry(), work);
            assert!(!green.resume());
            stackwalk::blocking(|| assert!(function.survives(&cache)));
            assert!(green.resume());
        };
        thread::scope(|scope| scope.spawn(|| cache.attach(|_| run())).join()).unwrap().unwrap();
        assert!(!function.survives(&cache));
    });
}

#[test]
fn blocked_carrier_keeps_a_function_that_it_calls_on_a_mounted_stack() {
    in_own_process(|| {
        let cache = cache();
        let [spun, slept_in] = [Function::spinning(&cache), Function::calling_back(&cache)];
        let (flag, shared, called) =
            (Arc::new(AtomicU8::new(0)), cache.clone(), (spun.clone(), slept_in.clone()));
        let seen = flag.clone();
        let waiter = Waiter::new(move |wait| {
            let work = move |_: &dyn Fn()| {
                stackwalk::blocking(|| {
                    called.1.inside(|| {
                        wait();
                        called.0.spin(&seen);
                    })
                })
            };
            assert!(
                shared.attach(|_| testkit::Green::new(shared.registry(), work).resume()).unwrap()
            );
        });
        slept_in.free(&cache);
        let is_kept_asleep = slept_in.survives(&cache);
        waiter.step();
        wait_until(|| flag.load(SeqCst) == 1);
        let is_kept_running = slept_in.survives(&cache);
        flag.store(2, SeqCst);
        assert_eq!((is_kept_asleep, is_kept_running), (true, true));
    });
}
