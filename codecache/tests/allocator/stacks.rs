//! Stacks that make themselves known: `FiberStack`, and those of a scheduler's tasks.

use crate::support::*;
use codecache::FiberStack;
use continuations::{Channel, Scheduler, SchedulerConfig};
use corosensei::Coroutine;
use corosensei::stack::Stack;

#[test]
fn fiber_stack_keeps_its_function_until_the_coroutine_is_discarded() {
    struct Parked(Coroutine<(), (), (), FiberStack>);
    // SAFETY: its frames hold nothing of a thread's.
    unsafe impl Send for Parked {}

    in_own_process(|| {
        let cache = cache();
        let function = Function::calling_back(&cache);
        let mut parked = elsewhere(|| {
            let (stack, called) = (FiberStack::new(&cache, 128 << 10).unwrap(), function.clone());
            let mut fiber =
                Coroutine::with_stack(stack, move |it, ()| called.inside(|| it.suspend(())));
            fiber.resume(());
            Parked(fiber)
        });
        function.free(&cache);
        assert!(function.survives(&cache));
        // SAFETY: nothing points into it.
        unsafe { parked.0.force_reset() };
        drop(parked);
        assert!(!function.survives(&cache));
    });
}

#[test]
fn fiber_stack_has_the_size_asked_for_or_says_why_not() {
    let cache = cache();
    let stack = FiberStack::new(&cache, 3 << 20).unwrap();
    assert!(stack.base().get() - stack.limit().get() >= 3 << 20);
    let refusal = FiberStack::new(&cache, usize::MAX).unwrap_err().to_string();
    assert!(refusal.contains("a fiber's stack"), "{refusal}");
}

#[test]
fn parked_tasks_keep_their_functions_wherever_their_frames_are() {
    in_own_process(|| {
        // SAFETY: no task lends an address on its stack.
        let compact = unsafe { SchedulerConfig::default().compact_stacks(2) };
        for config in [SchedulerConfig::default(), compact] {
            let cache = cache();
            let scheduler = Scheduler::start(cache.registry(), config.carriers(2)).unwrap();
            let [arrivals, gate] = [8, 0].map(|room| Channel::new(scheduler.handle(), room));
            let functions = [(); 8].map(|()| Function::calling_back(&cache));
            for function in &functions {
                let wait = || _ = (arrivals.send(()), gate.recv());
                // SAFETY: it holds nothing of a thread's, and never runs once the scheduler has gone.
                unsafe { scheduler.handle().spawn(0, move || function.inside(wait)) }.unwrap();
                arrivals.recv().unwrap();
            }
            functions.iter().for_each(|it| it.free(&cache));
            assert!(functions.iter().all(|it| it.survives(&cache)));
            drop(scheduler);
            assert!(!functions.iter().any(|it| it.survives(&cache)));
        }
    });
}

#[test]
fn fiber_stack_is_removed_before_its_memory_goes() {
    let cache = cache();
    let low = FiberStack::new(&cache, 64 << 10).unwrap().limit().get();
    assert!(cache.remove_fiber_stack(low as *const u8).is_err());
}
