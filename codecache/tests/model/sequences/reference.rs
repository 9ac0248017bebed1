//! What the manual promises, as plain data: where each call leads, which bodies stay, and which frames land.
//!
//! It has no cycles, summaries or dirty stacks. Where the manual leaves the library a choice, it gives two bounds.

use super::script::{COLLECTORS, HEAP_WORDS, RANGES};
use crate::code::Door;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    Host(usize),
    Entry(usize),
    Body(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    Reserved,
    Current,
    Retired,
    Invalidated,
    Abandoned,
}

#[derive(Debug)]
pub(super) struct Body {
    pub(super) life: Life,
    /// The library decides when, and the reference whether it may.
    pub(super) is_freed: bool,
    pub(super) entry: Option<usize>,
    pub(super) lands: bool,
    pub(super) links: [Link; 4],
    pub(super) label: u64,
    pub(super) word: u64,
}

impl Body {
    pub(super) fn is_published(&self) -> bool {
        !self.is_freed && !matches!(self.life, Life::Reserved | Life::Abandoned)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.is_published() && self.life != Life::Current
    }

    /// Whether it can gain a pin or a caller.
    pub(super) fn is_callable(&self) -> bool {
        !self.is_freed && matches!(self.life, Life::Reserved | Life::Current | Life::Retired)
    }
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    /// Once the entry has been dropped, this is its last body.
    pub(super) body: Option<usize>,
    pub(super) fallback: Option<usize>,
    pub(super) is_evictable: bool,
    pub(super) is_cold: bool,
    pub(super) is_dropped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Returns,
    MayLand,
    Lands,
}

#[derive(Clone, Debug)]
pub(super) struct Frame {
    pub(super) body: usize,
    pub(super) door: Door,
    pub(super) root: usize,
    pub(super) can_land: bool,
    pub(super) fate: Fate,
}

/// Something that a stack is inside of.
#[derive(Debug)]
pub(super) enum Level {
    /// Its frames are oldest first.
    Call {
        entry: Option<usize>,
        frames: Vec<Frame>,
        can_divert: bool,
    },
    Hold {
        entry: usize,
        body: Option<usize>,
    },
    Root(usize),
    Pointer(usize),
    Upcall,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Its thread is named by the number of its own stack.
    On(usize),
    Parked,
    OutsideThread,
    OutsideFiber,
}

#[derive(Debug)]
pub(super) struct Stack {
    pub(super) place: Place,
    pub(super) levels: Vec<Level>,
    /// Whether each collector's next scan must give it, if it is parked.
    pub(super) is_owed: [bool; COLLECTORS],
}

impl Stack {
    pub(super) fn frames(&self) -> impl DoubleEndedIterator<Item = &Frame> {
        self.levels.iter().flat_map(|level| match level {
            Level::Call { frames, .. } => &frames[..],
            _ => &[],
        })
    }

    fn frames_mut(&mut self) -> impl Iterator<Item = &mut Frame> {
        self.levels.iter_mut().flat_map(|level| match level {
            Level::Call { frames, .. } => &mut frames[..],
            _ => &mut [],
        })
    }

    pub(super) fn is_outside(&self) -> bool {
        matches!(self.place, Place::OutsideThread | Place::OutsideFiber)
    }

    /// In order of value.
    pub(super) fn roots(&self) -> Vec<usize> {
        let own = self.levels.iter().filter_map(|level| match *level {
            Level::Root(root) => Some(root),
            _ => None,
        });
        Vec::from_iter(BTreeSet::from_iter(own.chain(self.frames().map(|frame| frame.root))))
    }

    pub(super) fn move_root(&mut self, from: usize, to: usize) {
        self.frames_mut().filter(|it| it.root == from).for_each(|frame| frame.root = to);
        for level in &mut self.levels {
            if matches!(*level, Level::Root(root) if root == from) {
                *level = Level::Root(to);
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Range {
    #[default]
    Owned,
    Adopted,
    Freed,
}

#[derive(Debug, Default)]
pub(super) struct Reference {
    pub(super) bodies: Vec<Body>,
    pub(super) entries: Vec<Entry>,
    pub(super) pins: Vec<usize>,
    pub(super) heap: [Option<usize>; HEAP_WORDS],
    pub(super) ranges: [Range; RANGES],
    pub(super) stacks: BTreeMap<usize, Stack>,
    /// The stacks of each thread, oldest first.
    pub(super) chains: BTreeMap<usize, Vec<usize>>,
    /// The thread that takes the next operation.
    pub(super) thread: usize,
}

/// Calls.
impl Reference {
    /// The body or the host's function that a call reaches. With neither, it must not be made.
    pub(super) fn resolve(&self, link: Link) -> Option<Link> {
        let Link::Entry(entry) = link else { return Some(link) };
        let Entry { body, fallback, is_cold, .. } = self.entries[entry];
        body.filter(|_| !is_cold).map(Link::Body).or(fallback.map(Link::Host))
    }

    /// The frames that a call of `body` makes by those of `doors` that lead to bodies, and then by `last`.
    pub(super) fn frames(&self, mut body: usize, doors: &[Door], last: Door) -> Vec<Frame> {
        let frame = |body: usize, door| {
            let can_land = self.bodies[body].lands && door != Door::Unlisted;
            Frame { body, door, root: 0, can_land, fate: Fate::Returns }
        };
        let mut frames = Vec::new();
        for &door in doors {
            if let Some(Link::Body(next)) = self.resolve(self.bodies[body].links[door as usize]) {
                frames.push(frame(std::mem::replace(&mut body, next), door));
            }
        }
        frames.push(frame(body, last));
        frames
    }
}

/// The steps of a body's life.
impl Reference {
    pub(super) fn publish(&mut self, body: usize) {
        if let Some(entry) = self.bodies[body].entry {
            self.entries[entry].body.inspect(|&previous| _ = self.retire(previous));
            self.entries[entry].body = Some(body);
        }
        self.bodies[body].life = Life::Current;
    }

    pub(super) fn retire(&mut self, body: usize) -> bool {
        let Body { life: life @ Life::Current, entry, .. } = &mut self.bodies[body] else {
            return false;
        };
        *life = Life::Retired;
        if let Some(entry) = entry.map(|it| &mut self.entries[it]) {
            (entry.body, entry.is_cold) = (None, false);
        }
        true
    }

    pub(super) fn drop_entry(&mut self, entry: usize) {
        let entry = &mut self.entries[entry];
        (entry.is_dropped, entry.is_cold) = (true, false);
        entry.body.inspect(|&last| self.bodies[last].life = Life::Retired);
    }

    /// Says whether it had been neither invalidated nor freed.
    pub(super) fn invalidate(&mut self, body: usize) -> bool {
        self.retire(body);
        let is_new = self.bodies[body].is_retired() && self.bodies[body].life == Life::Retired;
        if is_new {
            self.bodies[body].life = Life::Invalidated;
        }
        is_new
    }

    /// The frames of invalidated bodies may land from now on, and on the stacks that `is_sure` picks they must.
    pub(super) fn divert(&mut self, is_sure: impl Fn(Place) -> bool) {
        for stack in self.stacks.values_mut() {
            let fate = if is_sure(stack.place) { Fate::Lands } else { Fate::MayLand };
            for frame in stack.frames_mut().filter(|it| it.can_land && it.fate != Fate::Lands) {
                if self.bodies[frame.body].life == Life::Invalidated {
                    frame.fate = fate;
                }
            }
        }
    }
}

/// What stays.
impl Reference {
    /// The bodies that can run again, and so must not be freed.
    pub(super) fn must_stay(&self) -> BTreeSet<usize> {
        self.with_callees(self.held(|_, frame| frame.fate == Fate::Returns))
    }

    /// Those that a whole cycle may leave, if it reads every stack precisely. Frames that would land keep their body on
    /// a stack that cannot be diverted throughout, and on another thread if that `may_be_unwinding`.
    pub(super) fn may_stay(&self, may_be_unwinding: bool) -> BTreeSet<usize> {
        self.with_callees(self.held(|stack, frame| {
            let is_fixed = |level: &Level| matches!(level, Level::Call { can_divert: false, .. });
            frame.fate == Fate::Returns
                || stack.levels.iter().any(is_fixed)
                || may_be_unwinding && matches!(stack.place, Place::On(it) if it != self.thread)
        }))
    }

    fn held(&self, keeps: impl Fn(&Stack, &Frame) -> bool) -> Vec<usize> {
        let mut held = self.bodies_that(|it| matches!(it.life, Life::Reserved | Life::Current));
        held.extend(self.pins.iter().chain(self.heap.iter().flatten()));
        for stack in self.stacks.values() {
            held.extend(stack.frames().filter(|it| keeps(stack, it)).map(|frame| frame.body));
            held.extend(stack.levels.iter().filter_map(|level| match *level {
                Level::Hold { body, .. } => body,
                _ => None,
            }));
        }
        held
    }

    pub(super) fn with_callees(&self, mut pending: Vec<usize>) -> BTreeSet<usize> {
        let mut reached = BTreeSet::new();
        while let Some(body) = pending.pop() {
            if reached.insert(body) {
                pending.extend(self.callees(body));
            }
        }
        reached
    }

    /// A link to an entry keeps no body, until that entry is dropped.
    pub(super) fn callees(&self, body: usize) -> impl Iterator<Item = usize> {
        self.bodies[body].links.into_iter().filter_map(|link| match link {
            Link::Body(callee) => Some(callee),
            Link::Entry(entry) => {
                self.entries[entry].body.filter(|_| self.entries[entry].is_dropped)
            }
            Link::Host(_) => None,
        })
    }

    pub(super) fn bodies_that(&self, test: impl Fn(&Body) -> bool) -> Vec<usize> {
        (0..self.bodies.len()).filter(|&it| test(&self.bodies[it])).collect()
    }

    pub(super) fn is_pointed_into(&self, range: usize) -> bool {
        self.levels().any(|level| matches!(*level, Level::Pointer(it) if it == range))
    }

    /// Whether a call or a hold has the entry's handle.
    pub(super) fn is_borrowed(&self, entry: usize) -> bool {
        self.levels().any(|level| match *level {
            Level::Call { entry: Some(it), .. } | Level::Hold { entry: it, .. } => it == entry,
            _ => false,
        })
    }
}

/// Stacks.
impl Reference {
    fn levels(&self) -> impl Iterator<Item = &Level> {
        self.stacks.values().flat_map(|stack| &stack.levels)
    }

    pub(super) fn stacks_that(&self, test: impl Fn(&Stack) -> bool) -> Vec<usize> {
        self.stacks.iter().filter(|(_, stack)| test(stack)).map(|(&number, _)| number).collect()
    }

    pub(super) fn chain(&mut self) -> &mut Vec<usize> {
        self.chains.get_mut(&self.thread).unwrap()
    }

    pub(super) fn stack(&mut self, number: usize) -> &mut Stack {
        self.stacks.get_mut(&number).unwrap()
    }

    /// The one that takes the next operation.
    pub(super) fn top(&mut self) -> &mut Stack {
        let top = *self.chain().last().unwrap();
        self.stack(top)
    }

    pub(super) fn add_stack(&mut self, number: usize, place: Place, levels: Vec<Level>) {
        self.stacks.insert(number, Stack { place, levels, is_owed: [true; _] });
    }

    pub(super) fn mount(&mut self, fiber: usize) {
        self.chain().push(fiber);
        self.stack(fiber).place = Place::On(self.thread);
    }

    pub(super) fn unmount(&mut self) {
        let top = self.top();
        (top.place, top.is_owed) = (Place::Parked, [true; _]);
        self.chain().pop();
    }

    /// As a forked child does.
    #[cfg(unix)]
    pub(super) fn lose_other_threads(&mut self) {
        self.chains.retain(|&thread, _| thread == self.thread);
        self.stacks.retain(|_, stack| match stack.place {
            Place::On(thread) => thread == self.thread,
            Place::OutsideThread => false,
            Place::Parked | Place::OutsideFiber => true,
        });
    }
}
