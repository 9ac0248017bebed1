//! Gives each task a stack to run on, dedicated or compact, and takes it back.

use std::hint;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::time::{Duration, Instant};

use stackwalk::{Carrier, Registry};

use super::SchedulerConfig;
use super::deep::DeepTasks;
use super::job::Job;
use super::queue::{Remote, increment};
use super::task::{Departure, Stage, TaskRef};
use crate::error::Result;
use crate::stack::compact::{HomeHints, HomeId, Homes, Permit, Swapper};
use crate::stack::slab::{Budget, Slab};
use crate::stack::{DedicatedStack, Disposal, Fiber, OnDrop, StackPool};
use crate::sys::FloatControl;

/// The most dedicated stacks that a carrier keeps for its next tasks.
const SPARE_STACKS: usize = 32;
/// How long a task that has been woken waits for its home, before it asks the user to yield. So a busy task gets at
/// least this long at a time.
const HOME_PATIENCE: Duration = Duration::from_micros(10);
/// A user that takes longer than this to copy in keeps its whole slice.
const LONGEST_COPY: Duration = Duration::from_micros(20);

/// The stacks of one scheduler. Handles do not hold it, so it goes with the scheduler even if a
/// handle was left on a discarded stack.
pub(super) struct Stacks {
    /// Stays empty if there are homes.
    pool: StackPool,
    homes: Option<Homes<TaskRef>>,
    copies: Slab,
    deep: DeepTasks,
}

impl Stacks {
    pub(super) fn new(
        registry: &Registry,
        config: &SchedulerConfig,
        budget: Arc<Budget>,
    ) -> Result<Self> {
        Ok(Self {
            // SAFETY: only tasks run on it, and `Handle::spawn` forbids them such borrows.
            pool: unsafe { StackPool::new(registry, config.stacks) }?,
            homes: config
                .affordable_homes()
                .map(|[usual, most]| Homes::new(usual, most, config.stacks.size)),
            copies: Slab::new(budget),
            deep: DeepTasks::default(),
        })
    }

    pub(super) fn registry(&self) -> &Registry {
        self.pool.registry()
    }

    pub(super) fn leaked(&self) -> usize {
        self.pool.stats().leaked
    }

    /// Whether the running task's stack may be another's too. If not, it stays so until that task
    /// leaves it.
    pub(super) fn may_be_shared(&self) -> bool {
        self.homes.as_ref().is_some_and(Homes::may_be_shared)
    }
}

/// A task that is ready to run, from [`StackCache::prepare`] until it has left or ended.
#[must_use]
pub(super) struct ReadyTask<'a> {
    pub(super) fiber: &'a Fiber,
    /// `None` on a dedicated stack.
    permit: Option<Permit<'a>>,
}

/// One thread's use of the [`Stacks`].
pub(super) struct StackCache<'a> {
    stacks: &'a Stacks,
    remotes: &'a [Remote],
    /// Which of those is its own.
    index: usize,
    spare: Vec<DedicatedStack>,
    swapper: Swapper<'a>,
    hints: HomeHints,
    /// Those of its thread, with which each task begins.
    pub(super) float_control: FloatControl,
    /// The job of the task that is about to start, whose fiber has taken its place in the record.
    starting: MaybeUninit<ManuallyDrop<Job>>,
}

impl<'a> StackCache<'a> {
    pub(super) fn new(stacks: &'a Stacks, remotes: &'a [Remote], index: usize) -> Self {
        let (swapper, hints) = (Swapper::new(&stacks.copies), HomeHints::default());
        Self {
            stacks,
            remotes,
            index,
            spare: Vec::new(),
            swapper,
            hints,
            float_control: FloatControl::current(),
            starting: MaybeUninit::uninit(),
        }
    }

    /// Readies `task` to run, or else queues it for a home. After an error the task can still be
    /// abandoned, and the scheduler must stop.
    ///
    /// # Safety
    /// The caller has taken the task from a run queue and seen it off its last carrier. It runs the
    /// fiber next, before it uses or moves `self` again.
    #[inline(always)]
    pub(super) unsafe fn prepare(&mut self, task: TaskRef) -> Result<Option<ReadyTask<'a>>> {
        let Stacks { pool, homes, deep, .. } = self.stacks;
        let job = self.starting.as_mut_ptr();
        // SAFETY: `install` fills `job`, and the fiber starts next.
        let entry = move || unsafe { Job::call(job) };
        // SAFETY: the task is ours. No result is kept across `install`.
        let stage = || unsafe { &*task.stage() };

        let Some(homes) = homes else {
            if let Stage::Unstarted(_) = stage() {
                let spare = self.spare.pop();
                let DedicatedStack { stack, memory } = spare.map_or_else(|| pool.take(), Ok)?;
                task.set_stack(stack.id());
                // SAFETY: the pool bound the stack to this memory.
                unsafe {
                    let fiber = Fiber::new(stack, memory.bounds(), self.float_control, entry);
                    install(task, Stage::Dedicated(fiber, ManuallyDrop::new(memory)), job);
                }
            } else if task.is_listed_as_deep() {
                deep.remove(task);
            }
            let Stage::Dedicated(fiber, _) = stage() else { unreachable!() };
            return Ok(Some(ReadyTask { fiber, permit: None }));
        };

        let permit = match (task.take_grant(), stage()) {
            // SAFETY: `release` granted it, before the task was queued.
            (Some(home), _) => Some(unsafe { homes.granted(home) }),
            (None, Stage::Compact(compact)) => homes
                .try_acquire(compact.home)
                .or_else(|| self.await_home(homes, compact.home, task)),
            (None, _) => homes.acquire_any(&mut self.hints, task)?,
        };
        let Some(permit) = permit else {
            increment(&self.remotes[self.index].counters.home_waits);
            return Ok(None);
        };
        permit.set_user(None);
        if let Stage::Unstarted(_) = stage() {
            // SAFETY: records do not move, and `compact_stacks` forbids pointers into a parked stack.
            unsafe {
                let compact =
                    self.swapper.create(&permit, pool.registry(), self.float_control, entry)?;
                task.set_stack(compact.fiber.stack_id());
                install(task, Stage::Compact(compact), job);
            }
        }
        let Stage::Compact(compact) = stage() else { unreachable!() };
        // SAFETY: this is the permit of its home, and it runs next.
        if unsafe { self.swapper.swap_in(&permit, compact)? } {
            increment(&self.remotes[self.index].counters.copies);
        }
        permit.set_user(Some(self.index));
        Ok(Some(ReadyTask { fiber: &compact.fiber, permit: Some(permit) }))
    }

    /// Takes the permit of a home that was in use, or else queues `task` for it. One that has yielded may be busy
    /// itself, and waits for the end of the user's time slice.
    #[cold]
    fn await_home(
        &self,
        homes: &'a Homes<TaskRef>,
        home: HomeId,
        task: TaskRef,
    ) -> Option<Permit<'a>> {
        let (mut user, began) = (None, Instant::now());
        let mut patience = HOME_PATIENCE;
        while task.has_departed(Departure::Parked) && homes.is_only_held(home) && user.is_none() {
            let waited = began.elapsed();
            match homes.user(home) {
                None if waited >= LONGEST_COPY => break,
                // It is being copied in, and must get as long again to run.
                None => patience = 2 * waited + HOME_PATIENCE,
                running => user = running.filter(|_| waited >= patience),
            }
            hint::spin_loop();
        }
        let permit = homes.acquire(home, task);
        if let (None, Some(user)) = (&permit, user) {
            self.remotes[user].request_yield();
        }
        permit
    }

    /// The task has left. Gives the one that was passed its home, which must be made runnable.
    ///
    /// # Safety
    /// `ready` is that task's, and it is still on this carrier.
    #[inline(always)]
    #[must_use]
    pub(super) unsafe fn park(
        &self,
        task: TaskRef,
        ready: ReadyTask<'a>,
        departure: Departure,
    ) -> Option<TaskRef> {
        // It has then run through a whole slice.
        let is_busy = matches!(departure, Departure::Preempted) && task.has_departed(departure);
        task.set_departure(departure);
        // SAFETY: the task is ours (task rule 3), and has left. `prepare` takes it off the list.
        unsafe {
            match (&ready.permit, &*task.stage()) {
                (Some(permit), _) => permit.weigh_resident(is_busy),
                (None, Stage::Dedicated(fiber, memory)) if memory.seems_deep(fiber.left_at()) => {
                    self.stacks.deep.add(task)
                }
                _ => {}
            }
        }
        self.release(ready)
    }

    #[inline(always)]
    fn release(&self, ready: ReadyTask<'a>) -> Option<TaskRef> {
        release(self.stacks.homes.as_ref()?, ready.permit?)
    }

    /// As [`park`](Self::park), for a task that has ended.
    ///
    /// # Safety
    /// `ready` is that task's, and its stage is not used again.
    #[inline(always)]
    #[must_use]
    pub(super) unsafe fn finish(&mut self, task: TaskRef, ready: ReadyTask<'a>) -> Option<TaskRef> {
        // SAFETY: the task is this carrier's (task rule 3).
        if let (Stage::Compact(fiber), Some(permit)) = (unsafe { &*task.stage() }, &ready.permit) {
            // SAFETY: it is the permit of this fiber's home, and the fiber has ended.
            unsafe { self.swapper.remove(permit, fiber) };
            self.hints.note(permit.id());
        } else {
            // SAFETY: the task is ours (task rule 3) and has ended; with no permit, it is dedicated.
            let dedicated = unsafe { take_dedicated(task) };
            if self.spare.len() < SPARE_STACKS {
                self.spare.push(dedicated);
            } else {
                self.stacks.pool.give(dedicated, Disposal::Reuse);
            }
        }
        self.release(ready)
    }

    /// Gives back what finished tasks and deep calls have left behind. `resume` gets each task that was passed a
    /// permit meanwhile.
    pub(super) fn trim(&mut self, carrier: Carrier, mut resume: impl FnMut(TaskRef)) {
        let Stacks { pool, homes, copies, deep } = self.stacks;
        deep.trim(|| carrier.safepoint());
        self.spare.drain(..).for_each(|stack| pool.give(stack, Disposal::Reuse));
        self.swapper.flush();
        stackwalk::blocking(|| copies.trim());
        let Some(homes) = homes else { return };
        for permit in homes.ids().filter_map(|home| homes.try_acquire(home)) {
            permit.trim();
            release(homes, permit).map(&mut resume);
            carrier.safepoint();
        }
    }

    /// Drops the closure or the frames of a task that will never run again.
    ///
    /// # Safety
    /// The task is live, every carrier has exited, and this is the only `StackCache` in use.
    pub(super) unsafe fn abandon(&mut self, task: TaskRef) {
        let Stacks { pool, homes, .. } = self.stacks;
        let policy = pool.on_drop();
        // SAFETY: with the carriers gone, every task and every permit is ours.
        unsafe {
            match &*task.stage() {
                Stage::Unstarted(job) => drop(ManuallyDrop::into_inner(std::ptr::read(job))),
                Stage::Dedicated(fiber, _) => {
                    let disposal = fiber.abandon(policy, pool.registry());
                    pool.give(take_dedicated(task), disposal);
                }
                Stage::Compact(compact) => {
                    let permit = homes.as_ref().expect("a fiber has a home").granted(compact.home);
                    if policy != OnDrop::Discard && self.swapper.swap_in(&permit, compact).is_ok() {
                        // Nothing points into a compact stack, so whatever is left can go.
                        let _ = compact.fiber.abandon(policy, pool.registry());
                    }
                    self.swapper.remove(&permit, compact);
                }
            }
        }
    }
}

#[inline]
fn release(homes: &Homes<TaskRef>, permit: Permit<'_>) -> Option<TaskRef> {
    let home = permit.id();
    homes.release(permit).inspect(|successor| successor.grant(home))
}

/// Moves the job of an unstarted task to `job`, and puts `stage` in its place.
///
/// # Safety
/// The task is the caller's, and `job` can be written.
#[inline(always)]
unsafe fn install(task: TaskRef, stage: Stage, job: *mut ManuallyDrop<Job>) {
    // SAFETY: the stage is ours (task rule 3), and overwriting it leaves one copy of the job.
    unsafe {
        let Stage::Unstarted(unstarted) = &*task.stage() else { unreachable!() };
        job.copy_from_nonoverlapping(unstarted, 1);
        task.stage().write(stage);
    }
}

/// # Safety
/// The task is the caller's, has a dedicated stack, and its stage is not used again.
#[inline]
unsafe fn take_dedicated(task: TaskRef) -> DedicatedStack {
    // SAFETY: the stage is ours (task rule 3), and is never read again, so the memory moves out.
    unsafe {
        let Stage::Dedicated(fiber, memory) = &*task.stage() else { unreachable!() };
        DedicatedStack { stack: fiber.destroy(memory.bounds()), memory: std::ptr::read(&**memory) }
    }
}
