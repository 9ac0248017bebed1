//! Gives each task a stack to run on, dedicated or compact, and takes it back.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;

use stackwalk::{Carrier, Registry};

use super::SchedulerConfig;
use super::job::Job;
use super::task::{Body, Status, TaskRef};
use crate::compact::{Homes, Key, Mover, Vacancies};
use crate::fiber::{Exit, Fiber, OnDrop, Remains};
use crate::local::Local;
use crate::pool::Dedicated;
use crate::slab::{Budget, Slab};
use crate::{Result, StackPool};

/// The most dedicated stacks that a carrier keeps for its next tasks.
const SPARE_STACKS: usize = 32;

/// The stacks of one scheduler. Handles do not hold it, so it goes with the scheduler even if a
/// handle was left on a discarded stack.
pub(super) struct Stacks {
    /// Stays empty if there are homes.
    pool: StackPool,
    homes: Option<Homes<TaskRef>>,
    copies: Slab,
}

impl Stacks {
    pub(super) fn new(
        registry: &Registry,
        config: &SchedulerConfig,
        budget: Arc<Budget>,
    ) -> Result<Self> {
        Ok(Self {
            pool: StackPool::new(registry, config.stacks)?,
            homes: config.homes.map(|count| Homes::new(count as u32, config.stacks.size)),
            copies: Slab::new(budget),
        })
    }
}

/// What came of offering a task a turn.
#[must_use]
pub(super) struct Turn {
    /// `None` if it has to wait for a home. After any but `Exit::Left` its body is gone.
    pub(super) exit: Option<Exit>,
    /// A task that has been passed the key of the home, and must be made runnable.
    pub(super) successor: Option<TaskRef>,
}

/// One thread's use of the [`Stacks`].
pub(super) struct Lodging {
    stacks: Arc<Stacks>,
    spare: Vec<Dedicated>,
    mover: Mover,
    vacancies: Vacancies,
}

impl Lodging {
    pub(super) fn new(stacks: Arc<Stacks>) -> Self {
        Self { stacks, spare: Vec::new(), mover: Mover::new(), vacancies: Vacancies::default() }
    }

    /// Runs `task` until it leaves or ends, if it can have its stack now. `on_carrier` stays set if
    /// it ran. After an error the task is as it was, and the scheduler must stop.
    ///
    /// # Safety
    /// The caller has taken the task from a run queue and seen it off its last carrier. `carrier`
    /// and `local` are this thread's.
    #[inline(always)]
    pub(super) unsafe fn run(
        &mut self,
        task: TaskRef,
        carrier: Carrier,
        local: &Local,
    ) -> Result<Turn> {
        let Stacks { pool, homes, copies } = &*self.stacks;
        // The job moves here, because the fiber takes its place in the record.
        let mut job = MaybeUninit::<ManuallyDrop<Job>>::uninit();
        let job = job.as_mut_ptr();
        // SAFETY: `install` fills `job`, and the fiber starts before this frame ends.
        let entry = move || unsafe { Job::call(job) };
        let run = |fiber: &Fiber| {
            task.set_on_carrier(true);
            task.set_status(Status::Running);
            // SAFETY: the task is ours, and its bytes are at home.
            unsafe { fiber.run(carrier, local) }
        };
        // SAFETY: the task is ours. The reference is not used after `install`.
        let body = unsafe { &*task.body() };

        let Some(homes) = homes else {
            if let Body::Unstarted(_) = body {
                let Dedicated { stack, memory } =
                    self.spare.pop().map_or_else(|| pool.take(), Ok)?;
                task.set_stack(stack.id());
                // SAFETY: the pool bound the stack to this memory, and records do not move.
                unsafe {
                    let fiber = Fiber::new(stack, memory.bounds(), entry);
                    install(task, Body::Dedicated(fiber, ManuallyDrop::new(memory)), job);
                }
            }
            // SAFETY: the task is ours.
            let Body::Dedicated(fiber, _) = (unsafe { &*task.body() }) else { unreachable!() };
            let exit = run(fiber);
            if !matches!(exit, Exit::Left(_)) {
                // SAFETY: it has ended.
                let dedicated = unsafe { take_dedicated(task) };
                if self.spare.len() < SPARE_STACKS {
                    self.spare.push(dedicated);
                } else {
                    pool.give(dedicated, Remains::Reusable);
                }
            }
            return Ok(Turn { exit: Some(exit), successor: None });
        };

        let key = match (task.granted().take(), body) {
            // SAFETY: `leave` granted it, before the task was queued.
            (Some(home), _) => Some(unsafe { homes.claim(home) }),
            (None, Body::Compact(tenant)) => homes.enter(tenant.home, task),
            (None, _) => homes.enter_any(&mut self.vacancies, task)?,
        };
        let Some(key) = key else { return Ok(Turn { exit: None, successor: None }) };
        if let Body::Unstarted(_) = body {
            // SAFETY: records do not move, and `compact_stacks` has the embedder's promise.
            unsafe {
                let tenant = self.mover.create(&key, pool.registry(), copies, entry)?;
                task.set_stack(tenant.fiber.stack_id());
                install(task, Body::Compact(tenant), job);
            }
        }
        // SAFETY: the task is ours.
        let Body::Compact(tenant) = (unsafe { &*task.body() }) else { unreachable!() };
        // SAFETY: this is the key of its home, and it runs next.
        unsafe { self.mover.admit(&key, copies, tenant)? };
        let exit = run(&tenant.fiber);
        if !matches!(exit, Exit::Left(_)) {
            // SAFETY: it has ended.
            unsafe { self.mover.remove(&key, copies, tenant) };
            self.vacancies.note(key.id());
        }
        Ok(Turn { exit: Some(exit), successor: leave(homes, key) })
    }

    /// Gives back what finished tasks have left behind. `resume` gets each task that was passed a
    /// key meanwhile.
    pub(super) fn tidy(&mut self, carrier: Carrier, mut resume: impl FnMut(TaskRef)) {
        let Stacks { pool, homes, copies } = &*self.stacks;
        self.spare.drain(..).for_each(|stack| pool.give(stack, Remains::Reusable));
        self.mover.flush(copies);
        stackwalk::blocking(|| copies.trim());
        let Some(homes) = homes else { return };
        for key in homes.ids().filter_map(|home| homes.try_enter(home)) {
            key.trim();
            leave(homes, key).map(&mut resume);
            carrier.safepoint();
        }
    }

    /// Drops the body of a task that will never run again.
    ///
    /// # Safety
    /// The task is live, every carrier has exited, and this is the only `Lodging` in use.
    pub(super) unsafe fn abandon(&mut self, task: TaskRef) {
        let Stacks { pool, homes, copies } = &*self.stacks;
        let policy = pool.on_drop();
        // SAFETY: the caller's promise makes every task and every key ours.
        unsafe {
            match &*task.body() {
                Body::Unstarted(job) => drop(ManuallyDrop::into_inner(std::ptr::read(job))),
                Body::Dedicated(fiber, _) => {
                    let remains = fiber.abandon(policy, pool.registry());
                    pool.give(take_dedicated(task), remains);
                }
                Body::Compact(tenant) => {
                    let key = homes.as_ref().expect("a tenant has a home").claim(tenant.home);
                    if policy == OnDrop::Unwind && self.mover.admit(&key, copies, tenant).is_ok() {
                        // Nothing points into a compact stack, so whatever remains can go.
                        let _ = tenant.fiber.abandon(policy, pool.registry());
                    }
                    self.mover.remove(&key, copies, tenant);
                }
            }
        }
    }
}

#[inline]
fn leave(homes: &Homes<TaskRef>, key: Key<'_>) -> Option<TaskRef> {
    let home = key.id();
    homes.leave(key).inspect(|successor| successor.granted().set(Some(home)))
}

/// Moves the job of an unstarted task to `job`, and puts `body` in its place.
///
/// # Safety
/// The task is the caller's, and `job` can be written.
#[inline(always)]
unsafe fn install(task: TaskRef, body: Body, job: *mut ManuallyDrop<Job>) {
    // SAFETY: the caller's promise.
    unsafe {
        let Body::Unstarted(unstarted) = &*task.body() else { unreachable!() };
        job.copy_from_nonoverlapping(unstarted, 1);
        task.body().write(body);
    }
}

/// # Safety
/// The task is the caller's, has a dedicated stack, and its body is not used again.
#[inline]
unsafe fn take_dedicated(task: TaskRef) -> Dedicated {
    // SAFETY: the caller's promise.
    unsafe {
        let Body::Dedicated(fiber, memory) = &*task.body() else { unreachable!() };
        Dedicated { stack: fiber.dismantle(), memory: std::ptr::read(&**memory) }
    }
}
