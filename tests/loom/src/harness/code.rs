//! Bodies, as the model knows them apart from the cache.

use super::Model;
use codecache::{BodyId, CallSite, CodeAddr, CodeCache, Entry, Error, Landing, Region, Target};
use stackwalk::ReturnAddr;
use stackwalk::internal::Diversion;
use stackwalk::sync::PlayedProcess;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

const BODY_LEN: usize = 16;

/// The truth about one body.
pub(super) struct Code {
    id: BodyId,
    pub(super) start: CodeAddr,
    frames: Cell<usize>,
    /// Loom's cell, so that a free which nothing orders after a use is caught as a race.
    freed: loom::cell::Cell<bool>,
    function: Weak<Entry>,
    callees: RefCell<Vec<Rc<Code>>>,
    /// Set if its frames can land. They are then counted here, and not in `frames`.
    landing: Option<LandingState>,
}

#[derive(Default)]
struct LandingState {
    frames: Cell<usize>,
    is_invalidated: Cell<bool>,
    has_landed: Cell<bool>,
    sites_freed: Rc<loom::cell::Cell<bool>>,
}

/// Attached to a landing, so dropped with the site data.
struct SitesTombstone(Rc<loom::cell::Cell<bool>>);

// SAFETY: all the threads of a model run on one native thread.
unsafe impl Send for SitesTombstone {}

impl Drop for SitesTombstone {
    fn drop(&mut self) {
        self.0.set(true);
    }
}

impl Code {
    pub(super) fn is_freed(&self) -> bool {
        self.freed.get()
    }

    pub(super) fn can_land(&self) -> bool {
        self.landing.is_some()
    }

    pub(super) fn has_landed(&self) -> bool {
        self.landing.as_ref().is_some_and(|landing| landing.has_landed.get())
    }

    fn count(&self) -> &Cell<usize> {
        self.landing.as_ref().map_or(&self.frames, |landing| &landing.frames)
    }

    pub(super) fn enter(&self) {
        assert!(!self.is_freed(), "live code was freed: {} is entered afterwards", self.id);
        self.count().update(|frames| frames + 1);
    }

    /// A call returns to `address`.
    pub(super) fn leave(&self, cache: &CodeCache, address: ReturnAddr) {
        self.abandon();
        let Some(landing) = self.landing.as_ref().filter(|_| address.0 != self.start.0 + 1) else {
            return assert!(
                !self.is_freed(),
                "live code was freed: a call returns into {}",
                self.id
            );
        };
        assert!(
            !landing.sites_freed.get(),
            "live site data was freed: a frame of {} lands",
            self.id
        );
        // SAFETY: the frame has reached no safepoint since its anchor was popped.
        let landed = unsafe { cache.landed(address) }.map(|it| it.body);
        assert!(landed == Some(self.id), "a frame of {} has landed as {landed:?}", self.id);
        landing.has_landed.set(true);
    }

    /// For a frame that will never be returned into.
    pub(super) fn abandon(&self) {
        self.count().update(|frames| frames - 1);
    }

    fn is_root(&self) -> bool {
        let is_current = |entry: Rc<Entry>| entry.body() == Some(self.id);
        let is_invalidated = self.landing.as_ref().is_some_and(|it| it.is_invalidated.get());
        self.count().get() > 0 && !is_invalidated || self.function.upgrade().is_some_and(is_current)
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

    /// Runs `inside` in a call of its entry that asks nothing, unless that has no body.
    pub(crate) fn invoke(&self, inside: impl FnOnce()) {
        self.invoke_and_then(inside, || ());
    }

    /// The same, and runs `before_ending` once the body has returned.
    pub(crate) fn invoke_and_then(&self, inside: impl FnOnce(), before_ending: impl FnOnce()) {
        let (thread, sp) = (stackwalk::internal::ThisThread::get(), stackwalk::StackAddr(8));
        if let Some((_call, address)) = self.entry.begin_call(thread, sp).unwrap() {
            Model::current().run_body(address, inside);
            before_ending();
        }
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

/// A function with one call site.
pub(crate) struct Patchable {
    pub(crate) function: Function,
    site: CallSite,
    /// The address in its veneer.
    target: *const CodeAddr,
}

impl Patchable {
    /// Where a call goes now, or zero for outside the cache. A patch has reached every core when it is over, so loom
    /// need not know of this load.
    pub(crate) fn target(&self, cache: &CodeCache) -> CodeAddr {
        // SAFETY: a model's code memory stays where it is.
        Some(unsafe { self.target.read_unaligned() })
            .filter(|it| cache.code_range().contains(it))
            .unwrap_or(CodeAddr(0))
    }

    pub(crate) fn point_at(&self, cache: &CodeCache, callee: &Function) {
        self.function.code.callees.replace(vec![callee.code.clone()]);
        // SAFETY: no machine code runs in a model.
        unsafe { cache.patches().point(self.site, callee.id()).apply() }.unwrap();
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

    /// A new function whose frames can land.
    pub(crate) fn function_with_landing(&self) -> Function {
        let (mut region, mut landing, state) =
            (self.reserve(), Landing::new(CodeAddr(1)), LandingState::default());
        landing.site(1, 0).attach(SitesTombstone(state.sites_freed.clone()));
        region.land_at(landing).unwrap();
        // The registry makes its table of diversions on demand, behind a lock that loom does not see.
        // SAFETY: it diverts nothing.
        drop(unsafe { Diversion::new(self.cache.registry(), self.cache.code_range(), Vec::new()) });
        self.publish_with(region, Some(state))
    }

    pub(crate) fn invalidate(&self, function: &Function) {
        function.code.landing.as_ref().expect("it has a landing").is_invalidated.set(true);
        self.cache.invalidate(function.id()).unwrap();
    }

    /// A new function with one site, which leads to `target`.
    pub(crate) fn patchable(&self, target: impl Into<Target>) -> Patchable {
        const CALL: &[u8] = if cfg!(target_arch = "x86_64") { &[0xe8] } else { &[0, 0, 0, 0x94] };
        let mut region = self.cache.reserve(8 + CallSite::VENEER_LEN, 1).unwrap();
        region.write(0, CALL).unwrap();
        let site = region.call_site(0, 8, target).unwrap();
        let target = region.bytes_mut().unwrap()[16..].as_ptr().cast();
        Patchable { function: self.publish(region), site, target }
    }

    /// A new function with `region` as its body.
    pub(crate) fn publish(&self, region: Region) -> Function {
        self.publish_with(region, None)
    }

    fn publish_with(&self, mut region: Region, landing: Option<LandingState>) -> Function {
        let entry = Rc::new(self.cache.entry());
        let code = Rc::new(Code {
            id: region.body(),
            start: region.address(),
            frames: Cell::new(0),
            freed: loom::cell::Cell::new(false),
            function: Rc::downgrade(&entry),
            callees: RefCell::default(),
            landing,
        });
        self.bodies.borrow_mut().push(code.clone());
        region.attach(Tombstone(code.clone()));
        // SAFETY: no machine code runs in a model.
        unsafe { self.cache.publish(&entry, region) }.unwrap();
        Function { entry, code }
    }

    /// The start of a range that the cache has not been told of.
    pub(crate) fn foreign_memory(&self) -> CodeAddr {
        // Cycles will look for threads, and find none.
        PlayedProcess::default().install();
        let start = CodeAddr(0x10_0000 + 2 * BODY_LEN * self.bodies.borrow().len());
        self.bodies.borrow_mut().push(Rc::new(Code {
            // Only a name for messages.
            id: self.reserve().body(),
            start,
            frames: Cell::new(0),
            freed: loom::cell::Cell::new(false),
            function: Weak::new(),
            callees: RefCell::default(),
            landing: None,
        }));
        start
    }

    pub(crate) fn free_later(&self, memory: CodeAddr) {
        let tombstone = Tombstone(self.code_at(memory));
        self.cache.free_later(memory.0 as *const u8, BODY_LEN, move || drop(tombstone)).unwrap();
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

impl Model {
    /// Runs `inside` in the body at `address`, if that is not zero, with a frame that no walker can find.
    pub(crate) fn run_body(&self, address: CodeAddr, inside: impl FnOnce()) {
        if address != CodeAddr(0) {
            let code = self.code_at(address);
            code.enter();
            inside();
            code.leave(&self.cache, ReturnAddr(address.0 + 1));
        }
    }
}
