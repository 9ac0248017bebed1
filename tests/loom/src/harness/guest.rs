//! Guest code: calls that push real anchors, on stacks that are really mounted.
//!
//! No stack is switched. A task's frames lie on the heap, and its bounds are all of memory.

use super::code::Code;
use super::{Function, Model};
use codecache::CodeAddr;
use stackwalk::internal::{Scope, Spilled};
use stackwalk::{
    Anchor, Carrier, Mounted, Outgoing, ReturnAddr, Stack, StackAddr, StackBounds, StackId,
};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::rc::Rc;

/// A return address, and then a frame record whose caller is not JIT code, so that the walker goes on to the next
/// anchor.
#[repr(transparent)]
struct Words([Cell<usize>; 3]);

impl Words {
    fn in_body(body: CodeAddr) -> Self {
        Self([body.0 + 1, 0, 0].map(Cell::new))
    }

    fn anchor(&self, code: &Code) -> Anchor {
        let [slot, fp] =
            [0, 1].map(|word| StackAddr(self.0.as_ptr().wrapping_add(word).expose_provenance()));
        if code.can_land() {
            Anchor::exit_through(fp, slot)
        } else {
            Anchor::exit(fp, self.return_addr())
        }
    }

    fn return_addr(&self) -> ReturnAddr {
        ReturnAddr(self.0[0].get())
    }
}

struct Frame {
    anchor: Box<Anchor>,
    words: Box<Words>,
    code: Rc<Code>,
}

/// A continuation. Dropping it discards its frames.
pub(crate) struct Task {
    stack: Stack,
    frames: Vec<Frame>,
}

impl Task {
    pub(crate) fn id(&self) -> StackId {
        self.stack.id()
    }
}

impl Drop for Task {
    /// The stack is dropped before the anchors, which a walker may be reading until then.
    fn drop(&mut self) {
        self.frames.iter().for_each(|frame| frame.code.abandon());
    }
}

/// The code that runs on one stack of a carrier.
pub(crate) struct Guest<'a> {
    model: &'a Model,
    carrier: Carrier,
    frames: &'a mut Vec<Frame>,
}

impl Model {
    /// A continuation that has not started.
    pub(crate) fn task(&self) -> Task {
        let everywhere = StackBounds { low: StackAddr(0), high: StackAddr(usize::MAX) };
        // SAFETY: the precise walker reads only anchors and records, which outlive the frames.
        let stack = unsafe { self.cache.registry().register_stack(everywhere) }.unwrap();
        Task { stack, frames: Vec::new() }
    }

    /// A continuation that is parked inside `function`. It is dirty until a cycle has run.
    pub(crate) fn task_in(&self, function: &Function) -> Task {
        let mut task = self.task();
        self.attach(|guest| guest.resume(&mut task, |guest| guest.call(function)));
        task
    }

    /// Runs `script` on this thread as a carrier, and returns from the calls that it leaves open.
    pub(crate) fn attach(&self, script: impl FnOnce(&mut Guest<'_>)) {
        let attached = self.cache.attach(|carrier| {
            let mut guest = Guest { model: self, carrier, frames: &mut Vec::new() };
            script(&mut guest);
            guest.return_from_all();
        });
        attached.unwrap();
    }

    /// Ends this thread while it is blocked, with `task` mounted and two scopes open.
    pub(crate) fn end_thread_on(&self, task: &mut Task) {
        // Blocking copies the youngest frames, and a model's stack does not say where it ends.
        let room = std::hint::black_box([0_u8; 2048]);
        self.open_scopes_and_end(task);
        std::hint::black_box(&room);
    }

    #[inline(never)]
    fn open_scopes_and_end(&self, task: &mut Task) {
        let mut scopes = [const { MaybeUninit::<Scope>::uninit() }; 2];
        let [entered, blocked] = scopes.each_mut().map(MaybeUninit::as_mut_ptr);
        // SAFETY: the scope stays in this frame.
        Spilled::during(|at| unsafe { Scope::enter(entered, self.cache.registry(), at) }).unwrap();
        let carrier = Carrier::current().expect("it has entered");
        let mut guest = Guest { model: self, carrier, frames: &mut Vec::new() };
        std::mem::forget(guest.run(task, |guest| guest.return_from_all()));
        // SAFETY: as above.
        Spilled::during(|at| unsafe { Scope::block(blocked, at) }).unwrap();
        stackwalk::sync::end_thread();
    }
}

impl Guest<'_> {
    pub(crate) fn carrier(&self) -> Carrier {
        self.carrier
    }

    pub(crate) fn safepoint(&self) {
        self.carrier.safepoint();
    }

    /// Blocks, and wakes again.
    pub(crate) fn block(&self) {
        self.carrier.blocking(|| ());
    }

    /// Blocks, reads its youngest return address, and looks that up some time later, as an unwinder does.
    pub(crate) fn block_for_a_backtrace(&self) {
        let Frame { words, code, .. } = self.frames.last().expect("it has a frame");
        stackwalk::blocking(|| {
            let address = words.return_addr().call_site();
            // Only so that another thread can run here.
            let _ = self.model.cache.stats();
            let is_in_the_body = address == code.start;
            assert!(!(is_in_the_body && code.is_freed()), "code was freed under an unwinder");
        });
    }

    /// Returns through its one frame, and says whether that has landed.
    pub(crate) fn lands(&mut self) -> bool {
        let code = self.frames[0].code.clone();
        self.return_from_all();
        code.has_landed()
    }

    /// Blocks, and runs `script` as a callback of native code would.
    pub(crate) fn upcall(&mut self, script: impl FnOnce(&mut Guest<'_>)) {
        stackwalk::blocking(|| self.model.attach(script));
    }

    /// Leaves whichever stack it is on for `task`, or else for its own, and runs `script` there.
    pub(crate) fn switch_to(
        &mut self,
        outgoing: Outgoing,
        task: Option<&mut Task>,
        script: impl FnOnce(&mut Guest<'_>),
    ) {
        let registry = self.model.cache.registry();
        let (stack, frames) = task.map(|task| (&mut task.stack, &mut task.frames)).unzip();
        // SAFETY: the script stands for what follows the switch.
        unsafe {
            registry.before_switch(outgoing);
            registry.after_switch(stack);
        }
        script(&mut Guest {
            model: self.model,
            carrier: self.carrier,
            frames: frames.unwrap_or(self.frames),
        });
    }

    /// Enters the body that the cell of `function` leads to, if any, and stays inside.
    pub(crate) fn call(&mut self, function: &Function) {
        self.enter(function.cell().load());
    }

    /// Enters the body that begins at `address`, unless that is zero, and stays inside. Of foreign memory it only holds
    /// that address.
    pub(crate) fn enter(&mut self, address: CodeAddr) {
        if address == CodeAddr(0) {
            return;
        }
        let code = self.model.code_at(address);
        code.enter();
        let words = Box::new(Words::in_body(address));
        let is_foreign = !self.model.cache.code_range().contains(&address);
        let anchor =
            Box::new(if is_foreign { Anchor::holder(address) } else { words.anchor(&code) });
        // SAFETY: this stack is mounted, and the box stays until it is popped or discarded.
        unsafe { self.carrier.anchors().push(&anchor) };
        self.frames.push(Frame { anchor, words, code });
    }

    /// Runs `script` with `references` among this stack's roots.
    pub(crate) fn holding(&mut self, references: &[Cell<usize>], script: impl FnOnce(&mut Self)) {
        let anchor = Anchor::roots(references);
        // SAFETY: a model's stacks span all memory, and the script leaves no frame open.
        unsafe { self.carrier.anchors().push(&anchor) };
        script(self);
        // SAFETY: pushed above.
        unsafe { self.carrier.anchors().pop(&anchor) };
    }

    /// Returns through every frame of this stack.
    pub(crate) fn return_from_all(&mut self) {
        while let Some(Frame { anchor, words, code }) = self.frames.pop() {
            // SAFETY: it was pushed on this stack, which is mounted.
            unsafe { self.carrier.anchors().pop(&anchor) };
            code.leave(&self.model.cache, words.return_addr());
        }
    }

    /// Mounts `task`, runs `script` on it, and parks it.
    pub(crate) fn resume(&mut self, task: &mut Task, script: impl FnOnce(&mut Guest<'_>)) {
        self.run(task, script).unmount();
    }

    /// Mounts `task`, and lets it return through all its frames. It can then start anew.
    pub(crate) fn finish(&mut self, task: &mut Task) {
        self.run(task, |guest| guest.return_from_all()).finish();
    }

    fn run<'t>(&mut self, task: &'t mut Task, script: impl FnOnce(&mut Guest<'_>)) -> Mounted<'t> {
        // SAFETY: the script stands for the switch, and both callers consume the result at once.
        let mounted = unsafe { self.carrier.mount(&mut task.stack) };
        script(&mut Guest { model: self.model, carrier: self.carrier, frames: &mut task.frames });
        mounted
    }
}

/// For a real fiber: runs `inside` under a frame of the body at `address`, kept on the fiber's stack.
pub(crate) fn with_frame(address: CodeAddr, inside: impl FnOnce()) {
    let code = Model::current().code_at(address);
    let anchors = Carrier::current().expect("a fiber runs on a carrier").anchors();
    let words = Words::in_body(address);
    let anchor = words.anchor(&code);
    code.enter();
    // SAFETY: both lie on this stack until the pop.
    unsafe { anchors.push(&anchor) };
    inside();
    // SAFETY: pushed above.
    unsafe { anchors.pop(&anchor) };
    code.leave(&Model::current().cache, std::hint::black_box(&words).return_addr());
}
