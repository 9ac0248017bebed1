use crate::{Outcome, cache, constant};
use codecache::stackwalk::{StackAddr, StackBounds, blocking};
use codecache::{Carrier, CodeCache, Config, FiberStack};
use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, CoroutineResult, Yielder};

#[test]
fn coroutine_runs_on_an_added_stack() -> Outcome {
    let cache = cache()?;
    let work = |_: &Yielder<(), ()>, ()| 7;
    let mut fiber = Coroutine::with_stack(FiberStack::new(&cache, 256 << 10)?, work);
    assert_eq!(fiber.resume(()), CoroutineResult::Return(7));
    Ok(())
}

#[test]
fn reported_fiber_is_not_walked_until_it_runs_again() -> Outcome {
    let cache = cache()?;
    let memory = DefaultStack::new(256 << 10)?;
    let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
    let mut fiber = Coroutine::with_stack(memory, |yielder, ()| {
        let carrier = Carrier::current().expect("it has been mounted");
        // The fiber parks like this. The closure does nothing but switch.
        carrier.suspending(|| yielder.suspend(()));
    });

    // SAFETY: `stack` is dropped before the memory is unmapped.
    let mut stack = unsafe { cache.registry().register_stack(StackBounds { low, high }) }?;
    let mut resume = |carrier: Carrier| {
        // SAFETY: the fiber runs only here, and parks only inside `suspending`.
        let mounted = unsafe { carrier.mount(&mut stack) };
        match fiber.resume(()) {
            CoroutineResult::Yield(()) => mounted.unmount(),
            CoroutineResult::Return(()) => mounted.finish(),
        }
    };

    cache.attach(&mut resume)?;
    let walked = || {
        constant(&cache, 7)?.retire();
        cache.reclaim().map(|cycle| cycle.stacks_walked)
    };
    assert_eq!((walked()?, walked()?), (1, 0));
    Ok(cache.attach(resume)?)
}

#[test]
fn no_cycle_waits_for_a_fiber_that_has_parked_inside_blocking() -> Outcome {
    let cache = cache()?;
    let (function, elsewhere) = (constant(&cache, 7)?, cache.clone());
    let mut fiber = Coroutine::new(move |yielder, ()| {
        cache.attach(|carrier| {
            blocking(|| yielder.suspend(())); // Any thread may resume the fiber.
            function.call(carrier, ())
        })
    });
    assert!(fiber.resume(()).as_yield().is_some());
    std::thread::spawn(move || elsewhere.reclaim()).join().unwrap()?;
    assert_eq!(fiber.resume(()).as_return().transpose()?, Some(Some(7)));
    Ok(())
}

#[test]
fn one_attach_serves_two_caches() -> Outcome {
    let first = cache()?;
    let mut config = Config::default();
    config.registry = Some(first.registry().clone());
    let second = CodeCache::new(config)?;
    let function = constant(&second, 7)?;
    assert_eq!(first.attach(|carrier| function.call(carrier, ()))?, Some(7));
    Ok(())
}
