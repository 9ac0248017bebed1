//! Gives each task a stack to run on, dedicated or compact, and takes it back.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;

use stackwalk::{Carrier, Registry};

use super::SchedulerConfig;
use super::job::Job;
use super::task::{Body, TaskRef};
use crate::error::Result;
use crate::stack::compact::{Homes, Key, Mover, Vacancies};
use crate::stack::slab::{Budget, Slab};
use crate::stack::{Dedicated, Fiber, OnDrop, Remains, StackPool};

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
            homes: config.affordable_homes().map(|count| Homes::new(count, config.stacks.size)),
            copies: Slab::new(budget),
        })
    }

    /// Whether the running task's stack may be another's too. If not, it stays so until that task
    /// leaves it.
    pub(super) fn may_be_shared(&self) -> bool {
        self.homes.as_ref().is_some_and(Homes::are_all_mapped)
    }
}

/// The place where a task runs, from [`Lodging::seat`] until it has left or ended.
#[must_use]
pub(super) struct Seat<'a> {
    pub(super) fiber: &'a Fiber,
    /// `None` on a dedicated stack.
    key: Option<Key<'a>>,
}

/// One thread's use of the [`Stacks`].
pub(super) struct Lodging<'a> {
    stacks: &'a Stacks,
    spare: Vec<Dedicated>,
    mover: Mover,
    vacancies: Vacancies,
    /// The job of the task that is about to start, whose fiber has taken its place in the record.
    starting: MaybeUninit<ManuallyDrop<Job>>,
}

impl<'a> Lodging<'a> {
    pub(super) fn new(stacks: &'a Stacks) -> Self {
        let (mover, vacancies) = (Mover::new(), Vacancies::default());
        Self { stacks, spare: Vec::new(), mover, vacancies, starting: MaybeUninit::uninit() }
    }

    /// Readies `task` to run, or else queues it for a home. After an error the task can still be
    /// abandoned, and the scheduler must stop.
    ///
    /// # Safety
    /// The caller has taken the task from a run queue and seen it off its last carrier. It runs the
    /// fiber next, before it uses or moves `self` again.
    #[inline(always)]
    pub(super) unsafe fn seat(&mut self, task: TaskRef) -> Result<Option<Seat<'a>>> {
        let Stacks { pool, homes, copies } = self.stacks;
        let job = self.starting.as_mut_ptr();
        // SAFETY: `install` fills `job`, and the fiber starts next.
        let entry = move || unsafe { Job::call(job) };
        // SAFETY: the task is ours. No result is kept across `install`.
        let body = || unsafe { &*task.body() };

        let Some(homes) = homes else {
            if let Body::Unstarted(_) = body() {
                let Dedicated { stack, memory } = match self.spare.pop() {
                    Some(spare) => spare,
                    None => pool.take()?,
                };
                task.set_stack(stack.id());
                // SAFETY: the pool bound the stack to this memory.
                unsafe {
                    let fiber = Fiber::new(stack, memory.bounds(), entry);
                    install(task, Body::Dedicated(fiber, ManuallyDrop::new(memory)), job);
                }
            }
            let Body::Dedicated(fiber, _) = body() else { unreachable!() };
            return Ok(Some(Seat { fiber, key: None }));
        };

        let key = match (task.take_grant(), body()) {
            // SAFETY: `leave` granted it, before the task was queued.
            (Some(home), _) => Some(unsafe { homes.claim(home) }),
            (None, Body::Compact(tenant)) => homes.enter(tenant.home, task),
            (None, _) => homes.enter_any(&mut self.vacancies, task)?,
        };
        let Some(key) = key else { return Ok(None) };
        if let Body::Unstarted(_) = body() {
            // SAFETY: records do not move, and `compact_stacks` has the embedder's promise.
            unsafe {
                let tenant = self.mover.create(&key, pool.registry(), copies, entry)?;
                task.set_stack(tenant.fiber.stack_id());
                install(task, Body::Compact(tenant), job);
            }
        }
        let Body::Compact(tenant) = body() else { unreachable!() };
        // SAFETY: this is the key of its home, and it runs next.
        unsafe { self.mover.admit(&key, copies, tenant)? };
        Ok(Some(Seat { fiber: &tenant.fiber, key: Some(key) }))
    }

    /// The task has left. Gives the one that was passed its home, which must be made runnable.
    #[inline(always)]
    #[must_use]
    pub(super) fn vacate(&self, seat: Seat<'a>) -> Option<TaskRef> {
        leave(self.stacks.homes.as_ref()?, seat.key?)
    }

    /// As [`vacate`](Self::vacate), for a task that has ended.
    ///
    /// # Safety
    /// The seat is that task's, and its body is not used again.
    #[inline(always)]
    #[must_use]
    pub(super) unsafe fn retire(&mut self, task: TaskRef, seat: Seat<'a>) -> Option<TaskRef> {
        // SAFETY: the task is the caller's.
        if let (Body::Compact(tenant), Some(key)) = (unsafe { &*task.body() }, &seat.key) {
            // SAFETY: the caller's promise.
            unsafe { self.mover.remove(key, &self.stacks.copies, tenant) };
            self.vacancies.note(key.id());
        } else {
            // SAFETY: the caller's promise.
            let dedicated = unsafe { take_dedicated(task) };
            if self.spare.len() < SPARE_STACKS {
                self.spare.push(dedicated);
            } else {
                self.stacks.pool.give(dedicated, Remains::Reusable);
            }
        }
        self.vacate(seat)
    }

    /// Gives back what finished tasks have left behind. `resume` gets each task that was passed a
    /// key meanwhile.
    pub(super) fn tidy(&mut self, carrier: Carrier, mut resume: impl FnMut(TaskRef)) {
        let Stacks { pool, homes, copies } = self.stacks;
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
        let Stacks { pool, homes, copies } = self.stacks;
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
    homes.leave(key).inspect(|successor| successor.grant(home))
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
