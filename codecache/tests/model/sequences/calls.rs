//! Planning a call by the reference, and making it.

use super::reference::{Frame, Level, Life, Link, Range};
use super::script::{Call, Way};
use super::world::{Marks, World, pieces};
use crate::code::{self, Door, Function, Route, Step};
use codecache::stackwalk::Anchor;
use codecache::{Carrier, CodeAddr, Entry, Walker};
use std::hint::black_box;

/// An entry that the world does not drop while a level of the reference names it.
#[derive(Clone, Copy)]
pub(super) struct Borrowed(*const Entry<Function>);

// SAFETY: it is a shared reference.
unsafe impl Send for Borrowed {}

impl Borrowed {
    pub(super) fn get(&self) -> &Entry<Function> {
        // SAFETY: it is boxed, and is used only before the next operation or under such a level.
        unsafe { &*self.0 }
    }
}

/// A call that is about to be made. It is boxed, so that no stack has an address of code but in that call's frames.
pub(super) struct Plan {
    pub(super) route: Route,
    way: Way,
    entry: Option<Borrowed>,
    address: usize,
    needs_bracket: bool,
    is_outside: bool,
    marks: Vec<Marks>,
}

impl Plan {
    /// Runs `work` inside the call, once that is seen to have gone through the right bodies.
    pub(super) fn call(&self, mut work: impl FnMut()) {
        let arrive = || {
            let marks = self.route.steps()[..self.marks.len()].iter().map(Marks::in_step);
            assert_eq!(Vec::from_iter(marks), self.marks, "the call has gone astray");
            work();
        };
        self.route.take(arrive, |steps| self.enter(steps)).expect("the entry has a body");
    }

    fn enter(&self, steps: *const Step) -> Option<()> {
        let carrier = || Carrier::current().unwrap();
        // SAFETY: the reference says that it is kept, and no safepoint has come since.
        let by_address = || unsafe { code::call(self.address, steps) };
        match (self.way, self.entry.as_ref().map(Borrowed::get)) {
            (Way::CallMacro(_), Some(entry)) if self.is_outside => {
                return codecache::invoke!(entry, steps);
            }
            (Way::Call(_), Some(entry)) if !self.is_outside => {
                return entry.call(carrier(), (steps,));
            }
            (Way::CallMacro(_), Some(entry)) => return codecache::call!(entry, carrier(), steps),
            (_, Some(entry)) => return entry.invoke((steps,)),
            _ if self.needs_bracket => {
                code::anchored(Anchor::holder(CodeAddr(self.address)), by_address)
            }
            _ => by_address(),
        }
        Some(())
    }
}

impl World {
    pub(super) fn borrow(&self, entry: usize) -> Borrowed {
        Borrowed(self.entry(entry))
    }

    /// Where a call of ours through `entry` leads. It revives a cold body.
    pub(super) fn load(&mut self, entry: usize) -> Option<Link> {
        self.reference.entries[entry].is_cold = false;
        self.reference.resolve(Link::Entry(entry))
    }

    /// Gives `None` if the call would reach no body. One that reaches a fallback or nothing has then been made.
    pub(super) fn plan(&mut self, call: &Call, is_outside: bool) -> Option<(Box<Plan>, Level)> {
        let (body, entry) = self.first_body(call.way)?;
        let can_divert = call.can_divert || is_outside;
        let last = if call.is_listed { Door::Host } else { Door::Unlisted };
        let mut frames = self.reference.frames(body, &call.doors, last);
        for frame in &mut frames {
            frame.root = self.new_root();
            frame.can_land &= !is_outside;
        }
        frames.last_mut().unwrap().can_land &= can_divert;
        let step = |frame: &Frame| {
            let mut step = Step::new(frame.door, frame.root);
            step.reclaims_on_landing = call.reclaims_on_landing.then(|| self.cache.clone());
            step
        };
        let plan = Plan {
            route: Route::new(frames.iter().map(step), can_divert),
            way: call.way,
            entry: entry.map(|it| self.borrow(it)),
            address: self.bodies[body].address,
            needs_bracket: self.walker == Walker::Bracketed && !is_outside,
            is_outside,
            marks: frames.iter().map(|it| self.marks_of(Link::Body(it.body))).collect(),
        };
        Some((Box::new(plan), Level::Call { entry, frames, can_divert }))
    }

    fn first_body(&mut self, way: Way) -> Option<(usize, Option<usize>)> {
        let reference = &self.reference;
        let body = match way {
            Way::Pin(nth) => nth.of(reference.pins.iter().copied()),
            Way::Heap(word) => reference.heap[word],
            Way::Function(nth) => {
                nth.of(reference.bodies_that(|it| it.life == Life::Current && it.entry.is_none()))
            }
            Way::Call(entry) | Way::CallMacro(entry) | Way::Invoke(entry) => {
                let entry = self.named_entries[entry];
                let callee = self.load(entry);
                if let Some(Link::Body(body)) = callee {
                    return Some((body, Some(entry)));
                }
                let reached = call_leaf(|steps| self.entry(entry).invoke((steps,)));
                assert_eq!(reached, callee.map(|it| self.marks_of(it)), "entry {entry}");
                None
            }
        };
        body.map(|body| (body, None))
    }

    pub(super) fn can_point_into(&self, range: usize) -> bool {
        self.setup.allocates && self.reference.ranges[range] != Range::Freed
    }
}

/// What `call` reaches, which then returns at once.
pub(super) fn call_leaf(call: impl FnOnce(*const Step) -> Option<()>) -> Option<Marks> {
    let route = Route::new([], true);
    route.take(|| (), call).map(|()| Marks::in_step(&route.steps()[0]))
}

/// Runs `work` with a pointer to either end of either piece of a foreign range on the stack.
#[inline(never)]
pub(super) fn pointing_into<R>(range: usize, place: usize, work: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn address(range: usize, place: usize) -> *const u8 {
        pieces(range).map(|piece| [piece.start, piece.end]).as_flattened()[place]
    }
    let pointer = address(range, place);
    black_box(&pointer);
    let result = work();
    black_box(&pointer);
    result
}
