//! Takes a [`Dump`]: one walk finds every stack's frames, and the VM's tables say whose they are.
//!
//! The world is stopped meanwhile, so that states and frames agree.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use codecache::{BodyId, Location};
use continuations::TaskState;
use stackwalk::{CarrierId, StackId, World};

use super::walked::{PathId, Walked};
use crate::program::{FunctionId, Tag};
use crate::report::dump::{Activity, Dump, Group, Owner, RetiredBody};
use crate::report::{Error, FrameTable, GuestBacktrace, Step};
use crate::runtime::{ContinuationState, HandleKind, MAIN, Machine};

/// How many groups are made between two looks at the process's memory.
const GROUPS_PER_CHECK: usize = 4096;

/// `main` passes its own state, if it is the one that asks.
pub(crate) fn take_dump(machine: &Machine, main: Option<TaskState>) -> Result<Dump, Error> {
    machine.inspect(|options| {
        // First, so that each of these is still retired when the snapshot finds its holders.
        let retained = machine.code.cache.retained().map_err(Error::system)?;
        let take = |world: &mut World| Snapshot::take(machine, world, main);
        let snapshot = machine.code.cache.registry().stop_the_world(options, take);
        snapshot.map_err(Error::system)??.finish(retained.iter().map(|body| body.location))
    })
}

/// An activity, with the number of the channel or carrier that it speaks of.
type ActivityAt = (Activity, Option<usize>);

/// An [`Owner`] in one word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Main,
    Task(u32),
    Continuation,
}

/// What the members of a [`Group`] have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    who: Who,
    activity: Activity,
    /// Through the owner's own stack, and each continuation that it is inside of.
    path: PathId,
    approximate: bool,
}

/// One stack's owner, and its channel or carrier. Sorting these takes less room than a map of the groups.
type Member = (GroupKey, Option<u32>);

struct Snapshot<'a> {
    machine: &'a Machine,
    walked: Walked,
    /// From a stack to the continuation that it is resuming.
    resumed: HashMap<StackId, StackId>,
    /// The scheduler's carriers that no task has been found on.
    idle: HashMap<CarrierId, usize>,
    members: Vec<Member>,
}

impl<'a> Snapshot<'a> {
    fn take(
        machine: &'a Machine,
        world: &mut World,
        main: Option<TaskState>,
    ) -> Result<Self, Error> {
        let carriers = machine.tasks.carriers.list();
        let scheduler_carriers = carriers.iter().filter(|carrier| carrier.number != MAIN);
        let mut snapshot = Self {
            machine,
            walked: Walked::walk(machine, world)?,
            resumed: HashMap::new(),
            idle: scheduler_carriers.map(|carrier| (carrier.id, carrier.number)).collect(),
            members: Vec::new(),
        };
        for (_, slot) in machine.tasks.continuations.iter() {
            snapshot.add_continuation(slot.state());
        }
        // Its carrier is gone once it has returned.
        if let Some(carrier) = carriers.iter().find(|carrier| carrier.number == MAIN)
            && snapshot.walked.on_carriers.contains_key(&carrier.stack)
        {
            let state = main.or_else(|| machine.tasks.scheduler.carrier_wait(carrier.id));
            let activity = state.map_or((Activity::Running, Some(MAIN)), waiting);
            snapshot.add(Who::Main, activity, Some(carrier.stack));
        }
        machine.tasks.scheduler.for_each_task(|task| {
            let activity = match task.stack {
                None => (Activity::Unstarted, None),
                Some(stack) => snapshot.on_carrier(stack).unwrap_or_else(|| waiting(task.state)),
            };
            snapshot.add(Who::Task(task.label as u32), activity, task.stack);
        });
        Ok(snapshot)
    }

    fn add_continuation(&mut self, state: ContinuationState) {
        match state {
            ContinuationState::Gone => {}
            ContinuationState::Resumed { stack, resumer } => {
                _ = self.resumed.insert(resumer, stack)
            }
            ContinuationState::Ready(stack) => {
                let started = self.walked.path_of(stack).is_some();
                let activity = if started { Activity::Suspended } else { Activity::Unstarted };
                self.add(Who::Continuation, (activity, None), Some(stack));
            }
        }
    }

    /// The activity and carrier of the task with this stack, if a carrier has it.
    fn on_carrier(&mut self, stack: StackId) -> Option<ActivityAt> {
        let carrier = self.walked.on_carriers.get(&stack)?.carrier?;
        let activity = match self.machine.tasks.scheduler.carrier_wait(carrier) {
            Some(_) => Activity::Blocking,
            None => Activity::Running,
        };
        Some((activity, self.idle.remove(&carrier)))
    }

    fn add(&mut self, who: Who, (activity, place): ActivityAt, own: Option<StackId>) {
        let Self { walked, resumed, .. } = self;
        let approximate =
            own.and_then(|own| walked.on_carriers.get(&own)).is_some_and(|own| own.interrupted);
        let path = walked.path_through(iter::successors(own, |stack| resumed.remove(stack)));
        self.members
            .push((GroupKey { who, activity, path, approximate }, place.map(|it| it as u32)));
    }

    fn finish(self, retired: impl Iterator<Item = Location> + Clone) -> Result<Dump, Error> {
        let Self { machine, mut walked, idle, mut members, .. } = self;
        walked.forget_stacks();
        let owner = |who| match who {
            Who::Main => Owner::Main,
            Who::Task(function) => {
                Owner::Task(machine.code.functions.get(FunctionId(function)).name.clone())
            }
            Who::Continuation => Owner::Continuation,
        };
        members.sort_unstable();
        let mut sorted = Vec::from_iter(members.chunk_by(|(a, _), (b, _)| a == b));
        sorted.sort_unstable_by_key(|alike| {
            let (GroupKey { who, activity, path, approximate }, _) = alike[0];
            (owner(who), activity, Reverse(alike.len()), path, approximate)
        });

        let frames = walked.places.iter().map(|place| place.frame.clone()).collect();
        let table = Arc::new(FrameTable { file: machine.code.file.clone(), frames });
        let mut holders: HashMap<BodyId, Vec<usize>> =
            retired.clone().map(|it| (it.body, Vec::new())).collect();
        let retired_at = Vec::from_iter(
            walked.places.iter().map(|it| it.body.filter(|body| holders.contains_key(body))),
        );
        let mut groups = Vec::with_capacity(sorted.len());
        for (index, alike) in sorted.into_iter().enumerate() {
            if (index + 1).is_multiple_of(GROUPS_PER_CHECK) {
                (machine.check_memory)()?;
            }
            let (GroupKey { who, activity, path, approximate }, _) = alike[0];
            for step in walked.path(path).steps() {
                if let Step::Frame(place) = step
                    && let Some(holders) = retired_at[place].and_then(|body| holders.get_mut(&body))
                    && holders.last() != Some(&index)
                {
                    holders.push(index);
                }
            }
            let distinct = alike.chunk_by(PartialEq::eq).filter_map(|same| same[0].1);
            let mut places = Vec::from_iter(distinct.map(|place| place as usize));
            places.shrink_to_fit();
            let backtrace = GuestBacktrace::along(table.clone(), walked.path(path).clone());
            groups.push(Group {
                owner: owner(who),
                activity,
                count: alike.len(),
                places,
                backtrace,
                approximate,
            });
        }

        let retired = retired.map(|Location { body, len, tag, .. }| {
            let Tag { function, version, .. } = Tag::decode(tag);
            let function = machine.code.functions.get(function).name.clone();
            let holders = holders.remove(&body).unwrap_or_default();
            RetiredBody { function, version, bytes: len, holders }
        });
        let mut idle_carriers: Vec<_> = idle.into_values().collect();
        idle_carriers.sort_unstable();
        Ok(Dump { groups, idle_carriers, retired: retired.collect() })
    }
}

/// The activity and channel of whoever is in `state`, and is not running.
fn waiting(state: TaskState) -> ActivityAt {
    let channel = |tag: u64| HandleKind::Channel.index(tag.cast_signed()).map(|index| index + 1);
    match state {
        TaskState::Sending { tag } => (Activity::Sending, channel(tag)),
        TaskState::Receiving { tag } => (Activity::Receiving, channel(tag)),
        TaskState::Sleeping => (Activity::Sleeping, None),
        _ => (Activity::Runnable, None),
    }
}
