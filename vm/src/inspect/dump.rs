//! Takes a [`Dump`]: one walk finds every stack's frames, and the VM's tables say whose they are.
//!
//! The world is stopped meanwhile, so that states and frames agree. Each distinct run of frames is
//! decoded and kept once, so a task costs a few words however deep it is.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::iter;
use std::ops::ControlFlow;

use codecache::{BodyId, Location};
use continuations::TaskState;
use stackwalk::{CarrierId, Frame, StackId, StackInfo, World};

use crate::program::{FunctionId, Tag, decode_frame};
use crate::report::dump::{Activity, Dump, Group, Owner, RetiredBody};
use crate::report::{Error, GuestBacktrace, GuestFrame};
use crate::runtime::{Code, ContinuationState, HandleKind, MAIN, Machine};

/// `main` passes its own state, if it is the one that asks.
pub(crate) fn take_dump(machine: &Machine, main: Option<TaskState>) -> Result<Dump, Error> {
    machine.inspect(|options| {
        // First, so that each of these is still retired when the snapshot finds its holders.
        let retained = machine.code.cache.retained().map_err(Error::system)?;
        let take = |world: &mut World| Snapshot::take(machine, world, main);
        let snapshot = machine.code.cache.registry().stop_the_world(options, take);
        Ok(snapshot.map_err(Error::system)?.finish(retained.iter().map(|body| body.location)))
    })
}

/// The decoded frames of one stack.
#[derive(PartialEq, Eq, Hash)]
struct DecodedStack {
    frames: Vec<GuestFrame>,
    bodies: Vec<BodyId>,
}

/// An index into [`Walked::decoded`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct DecodedId(u32);

/// What the walk found.
#[derive(Default)]
struct Walked {
    decoded: Vec<DecodedStack>,
    /// By [`StackId::slot`].
    stacks: Vec<Option<(StackId, DecodedId)>>,
    on_carriers: HashMap<StackId, StackInfo>,
}

impl Walked {
    fn walk(Code { functions, cache, .. }: &Code, world: &mut World) -> Self {
        let body = |frame: &Frame| Some(cache.lookup(frame.code()?)?.body);
        // SAFETY: the world stays stopped while `world` is borrowed, so no reload can walk or free.
        let decode = |&frame: &Frame| unsafe { decode_frame(functions, cache, frame) };
        let mut walked = Self::default();
        // Two return addresses on one line make different frames but decode alike.
        let mut by_frames = HashMap::<Box<[Frame]>, DecodedId>::new();
        let mut by_decoded = HashMap::<DecodedStack, DecodedId>::new();
        world.walk_all_stack_frames(|stack, frames| {
            let id = by_frames.get(frames).copied().unwrap_or_else(|| {
                let mut bodies: Vec<_> = frames.iter().filter_map(body).collect();
                bodies.dedup();
                let found =
                    DecodedStack { frames: frames.iter().filter_map(decode).collect(), bodies };
                let next = DecodedId(by_decoded.len() as u32);
                let id = *by_decoded.entry(found).or_insert(next);
                by_frames.insert(frames.into(), id);
                id
            });
            let slot = stack.id.slot();
            walked.stacks.resize(walked.stacks.len().max(slot + 1), None);
            walked.stacks[slot] = Some((stack.id, id));
            if stack.carrier.is_some() {
                walked.on_carriers.insert(stack.id, *stack);
            }
            ControlFlow::Continue(())
        });
        let mut decoded: Vec<_> = by_decoded.into_iter().collect();
        decoded.sort_unstable_by_key(|&(_, id)| id);
        walked.decoded = decoded.into_iter().map(|(stack, _)| stack).collect();
        walked
    }

    /// `None` if the stack has no frames.
    fn decoded_id(&self, stack: StackId) -> Option<DecodedId> {
        let (found, id) = (*self.stacks.get(stack.slot())?)?;
        (found == stack && !self.get(id).frames.is_empty()).then_some(id)
    }

    fn get(&self, id: DecodedId) -> &DecodedStack {
        &self.decoded[id.0 as usize]
    }
}

/// An activity, with the number of the channel or carrier that it speaks of.
type ActivityAt = (Activity, Option<usize>);

/// What the members of a [`Group`] have in common.
#[derive(PartialEq, Eq, Hash)]
struct GroupKey {
    owner: Owner,
    activity: Activity,
    /// The owner's own stack, then each continuation that it is inside of.
    chain: smallvec::SmallVec<[DecodedId; 2]>,
    approximate: bool,
}

#[derive(Default)]
struct Members {
    count: usize,
    places: Vec<usize>,
}

struct Snapshot<'a> {
    machine: &'a Machine,
    walked: Walked,
    /// From a stack to the continuation that it is resuming.
    resumed: HashMap<StackId, StackId>,
    /// The scheduler's carriers that no task has been found on.
    idle: HashMap<CarrierId, usize>,
    groups: HashMap<GroupKey, Members>,
}

impl<'a> Snapshot<'a> {
    fn take(machine: &'a Machine, world: &mut World, main: Option<TaskState>) -> Self {
        let carriers = machine.tasks.carriers.list();
        let scheduler_carriers = carriers.iter().filter(|carrier| carrier.number != MAIN);
        let mut snapshot = Self {
            machine,
            walked: Walked::walk(&machine.code, world),
            resumed: HashMap::new(),
            idle: scheduler_carriers.map(|carrier| (carrier.id, carrier.number)).collect(),
            groups: HashMap::new(),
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
            snapshot.add(Owner::Main, activity, Some(carrier.stack));
        }
        machine.tasks.scheduler.for_each_task(|task| {
            let activity = match task.stack {
                None => (Activity::Unstarted, None),
                Some(stack) => snapshot.on_carrier(stack).unwrap_or_else(|| waiting(task.state)),
            };
            let function = machine.code.functions.get(FunctionId(task.label as u32)).name.clone();
            snapshot.add(Owner::Task(function), activity, task.stack);
        });
        snapshot
    }

    fn add_continuation(&mut self, state: ContinuationState) {
        match state {
            ContinuationState::Gone => {}
            ContinuationState::Resumed { stack, resumer } => {
                _ = self.resumed.insert(resumer, stack)
            }
            ContinuationState::Ready(stack) => {
                let started = self.walked.decoded_id(stack).is_some();
                let activity = if started { Activity::Suspended } else { Activity::Unstarted };
                self.add(Owner::Continuation, (activity, None), Some(stack));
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

    fn add(&mut self, owner: Owner, (activity, place): ActivityAt, own: Option<StackId>) {
        let Self { walked, resumed, .. } = self;
        let approximate =
            own.and_then(|own| walked.on_carriers.get(&own)).is_some_and(|own| own.interrupted);
        let stacks = iter::successors(own, |stack| resumed.remove(stack));
        let chain = stacks.filter_map(|stack| walked.decoded_id(stack)).collect();
        let members =
            self.groups.entry(GroupKey { owner, activity, chain, approximate }).or_default();
        members.count += 1;
        members.places.extend(place.filter(|place| members.places.last() != Some(place)));
    }

    fn finish(self, retired: impl Iterator<Item = Location>) -> Dump {
        let Self { machine, walked, idle, groups, .. } = self;
        let mut sorted = Vec::from_iter(groups);
        sorted.sort_by_cached_key(|(key, members)| {
            (key.owner.clone(), key.activity, Reverse(members.count), key.chain.clone())
        });

        let mut holders = HashMap::<BodyId, Vec<usize>>::new();
        let mut groups = Vec::new();
        for (GroupKey { owner, activity, chain, approximate }, members) in sorted {
            let decoded = chain.iter().rev().map(|&id| walked.get(id));
            for &body in decoded.clone().flat_map(|it| &it.bodies).collect::<HashSet<_>>() {
                holders.entry(body).or_default().push(groups.len());
            }
            let backtrace = GuestBacktrace::of_chain(
                machine.code.file.clone(),
                decoded.map(|it| &it.frames[..]),
            );
            let Members { count, mut places } = members;
            places.sort_unstable();
            places.dedup();
            groups.push(Group { owner, activity, count, places, backtrace, approximate });
        }

        let retired = retired.map(|Location { body, len, tag, .. }| {
            let Tag { function, version, .. } = Tag::decode(tag);
            let function = machine.code.functions.get(function).name.clone();
            let holders = holders.remove(&body).unwrap_or_default();
            RetiredBody { function, version, bytes: len, holders }
        });
        let mut idle_carriers: Vec<_> = idle.into_values().collect();
        idle_carriers.sort_unstable();
        Dump { groups, idle_carriers, retired: retired.collect() }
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
