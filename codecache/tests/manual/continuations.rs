use crate::{Outcome, cache};
use continuations::{
    Channel, Continuation, Resumed, Scheduler, SchedulerConfig, StackConfig, StackPool,
};
use std::sync::Arc;

#[test]
fn continuation_is_resumed_twice() -> Outcome {
    let cache = cache()?;
    // SAFETY: no continuation suspends while it borrows a thread-local.
    let pool = unsafe { StackPool::new(cache.registry(), StackConfig::default()) }?;
    let mut sum = Continuation::new(&pool, |suspender, first: i32| {
        let second = suspender.suspend(first);
        first + second
    })?;
    cache.attach(|carrier| {
        assert_eq!(sum.resume(carrier, 2), Resumed::Suspended(2));
        assert_eq!(sum.resume(carrier, 3), Resumed::Returned(5));
    })?;
    Ok(())
}

#[test]
fn task_answers_on_a_channel() -> Outcome {
    let cache = cache()?;
    let scheduler = Scheduler::start(cache.registry(), SchedulerConfig::default())?;
    let handle = scheduler.handle();
    let answers = Arc::new(Channel::new(handle, 0));
    let reply = Arc::clone(&answers);
    // SAFETY: the task holds nothing that belongs to a thread.
    unsafe { handle.spawn(0, move || reply.send(42).unwrap()) }?;
    assert_eq!(handle.enter(|| answers.recv()), Ok(42));
    Ok(())
}
