//! Bodies, as the model knows them apart from the cache.

use super::Model;
use codecache::{BodyId, CodeAddr, Entry, Error, Region};
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

const BODY_LEN: usize = 16;

/// The truth about one body.
pub(super) struct Code {
    id: BodyId,
    start: CodeAddr,
    frames: Cell<usize>,
    /// Loom's cell, so that a free which nothing orders after a use is caught as a race.
    freed: loom::cell::Cell<bool>,
    function: Weak<Entry>,
    callees: RefCell<Vec<Rc<Code>>>,
}

impl Code {
    pub(super) fn is_freed(&self) -> bool {
        self.freed.get()
    }

    pub(super) fn enter(&self) {
        assert!(!self.is_freed(), "live code was freed: {} is entered afterwards", self.id);
        self.frames.update(|frames| frames + 1);
    }

    pub(super) fn leave(&self) {
        assert!(!self.is_freed(), "live code was freed: a call returns into {}", self.id);
        self.frames.update(|frames| frames - 1);
    }

    /// For a frame that will never be returned into.
    pub(super) fn abandon(&self) {
        self.frames.update(|frames| frames - 1);
    }

    fn is_root(&self) -> bool {
        let is_current = |entry: Rc<Entry>| entry.body() == Some(self.id);
        self.frames.get() > 0 || self.function.upgrade().is_some_and(is_current)
    }
}

/// Attached to a body, so dropped when the cache frees it.
struct Tombstone(Rc<Code>);

// SAFETY: all the threads of a model run on one native thread.
unsafe impl Send for Tombstone {}

impl Drop for Tombstone {
    fn drop(&mut self) {
        assert!(self.0.frames.get() == 0, "live code was freed: {} has a frame", self.0.id);
        self.0.freed.set(true);
    }
}

/// An entry, and the first body published under it.
pub(crate) struct Function {
    entry: Rc<Entry>,
    code: Rc<Code>,
}

impl Function {
    pub(crate) fn id(&self) -> BodyId {
        self.code.id
    }

    /// What a direct call would have been compiled with.
    pub(crate) fn address(&self) -> CodeAddr {
        self.code.start
    }

    /// Tells the model that this body can reach that of `callee`. The cache is told apart.
    pub(crate) fn reaches(&self, callee: &Self) {
        self.code.callees.borrow_mut().push(callee.code.clone());
    }
}

impl std::ops::Deref for Function {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl Model {
    /// A new function with a body.
    pub(crate) fn function(&self) -> Function {
        self.publish(self.reserve())
    }

    /// A new function whose body calls that of `callee` directly, unless that has been freed.
    pub(crate) fn caller_of(&self, callee: &Function) -> Result<Function, Error> {
        let mut region = self.reserve();
        region.calls(callee.id())?;
        let caller = self.publish(region);
        caller.reaches(callee);
        Ok(caller)
    }

    pub(crate) fn reserve(&self) -> Region {
        self.cache.reserve(BODY_LEN, 1).unwrap()
    }

    /// A new function with `region` as its body.
    pub(crate) fn publish(&self, mut region: Region) -> Function {
        let entry = Rc::new(self.cache.entry());
        let code = Rc::new(Code {
            id: region.body(),
            start: region.address(),
            frames: Cell::new(0),
            freed: loom::cell::Cell::new(false),
            function: Rc::downgrade(&entry),
            callees: RefCell::default(),
        });
        self.bodies.borrow_mut().push(code.clone());
        region.attach(Tombstone(code.clone()));
        // SAFETY: no machine code runs in a model.
        unsafe { self.cache.publish(&entry, region) }.unwrap();
        Function { entry, code }
    }

    /// The last body to have begun at `address`.
    pub(super) fn code_at(&self, address: CodeAddr) -> Rc<Code> {
        let bodies = self.bodies.borrow();
        bodies.iter().rfind(|code| code.start == address).expect("a body begins there").clone()
    }

    /// With nothing else going on, a cycle is exact.
    pub(super) fn assert_only_the_reachable_survive(&self) {
        self.reclaim();
        let bodies = self.bodies.borrow();
        let mut pending = Vec::from_iter(bodies.iter().filter(|code| code.is_root()).cloned());
        let mut reachable = Vec::new();
        while let Some(code) = pending.pop() {
            if !reachable.contains(&code.id) {
                reachable.push(code.id);
                pending.extend_from_slice(&code.callees.borrow());
            }
        }
        for code in bodies.iter() {
            match reachable.contains(&code.id) {
                true => assert!(!code.is_freed(), "live code was freed: {} is reachable", code.id),
                false => assert!(code.is_freed(), "dead code was kept: {}", code.id),
            }
        }
    }
}
