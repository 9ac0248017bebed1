//! A carrier that makes one switch, a step at a time, among real frames of real code.
//!
//! ```text
//!   parked:  bystander
//!   chain:   native -> outer -> inner        the switch is to `inner` and back
//! ```
//!
//! Each of the four stacks is inside a body of its own.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::Scope;

use codecache::{CodeCache, Entry};
use continuations::{Continuation, StackConfig, StackPool, Suspender};
use stackwalk::planted::{Step, watch_steps};
use stackwalk::{Carrier, POLL_MASK, StackId};
use testkit::host::{self, Host, code};

type Work = Box<dyn FnMut(&Suspender<(), ()>)>;
pub(super) type Function = Entry<Host>;

pub(super) fn compile(cache: &CodeCache) -> Function {
    let (entry, code) = (cache.entry(), [code::UP_TO_THE_CALL, code::EPILOGUE].concat());
    let mut region = cache.reserve(code.len(), 16).unwrap();
    region.write(0, &code).unwrap();
    // SAFETY: it is a function of the entry's type, keeps a frame pointer, and its callback anchors.
    unsafe { cache.publish(&entry, region) }.unwrap();
    entry
}

/// Runs `work` under a frame of `function`.
fn inside(function: &Function, work: impl FnOnce()) {
    // SAFETY: every body of the entry is a `Host`.
    unsafe { host::with_arguments(work, |arguments| function.call(carrier(), arguments)) }
        .expect("it has a body");
}

fn carrier() -> Carrier {
    Carrier::current().expect("the scene runs on a carrier")
}

/// Where the carrier is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Halt {
    /// In `outer`, just before a safepoint that precedes the mount.
    Before,
    At(Step),
    /// In `inner`, which reaches no safepoint there.
    Inside,
}

/// The switch to make.
#[derive(Clone, Copy, Debug)]
pub(super) struct Switch {
    /// Whether a cycle has summarised `inner` since it last ran.
    pub(super) clean: bool,
    /// Whether `inner` returns, rather than suspending again.
    pub(super) ends: bool,
}

/// The stacks and their functions are in the order bystander, native, outer, inner.
pub(super) struct Scene {
    pub(super) stacks: [StackId; 4],
    poll_word: usize,
    halts: Receiver<Option<Halt>>,
    go: Sender<()>,
}

impl Scene {
    /// Starts the carrier. It halts first at [`Halt::Before`], inside all four functions.
    pub(super) fn start<'a>(
        scope: &'a Scope<'a, '_>,
        cache: &'a CodeCache,
        functions: &'a [Function; 4],
        switch: Switch,
    ) -> Self {
        let (ready, setting) = channel();
        let (halted, halts) = channel();
        let (go, may_go) = channel();
        scope.spawn(move || {
            let may_go = std::rc::Rc::new(may_go);
            // Once the scene is dropped, this no longer waits.
            let halt = move |halt| _ = halted.send(halt).map(|()| may_go.recv());
            cache.attach(|_| play(cache, functions, switch, ready, halt)).unwrap();
        });
        let (stacks, poll_word) = setting.recv().unwrap();
        Self { stacks, poll_word, halts, go }
    }

    /// Waits for the next halt. After the last, the carrier stays blocked in `outer`.
    pub(super) fn next_halt(&self) -> Option<Halt> {
        self.halts.recv().unwrap()
    }

    pub(super) fn go_on(&self) {
        self.go.send(()).unwrap();
    }

    /// Whether a walk is waiting for the carrier.
    pub(super) fn is_asked(&self) -> bool {
        let byte = std::ptr::with_exposed_provenance::<u8>(self.poll_word);
        // SAFETY: the carrier stays attached while `self` lives, and JIT code polls in the same way.
        unsafe { byte.read_volatile() & POLL_MASK != 0 }
    }
}

fn play(
    cache: &CodeCache,
    [in_bystander, in_native, in_outer, in_inner]: &[Function; 4],
    switch: Switch,
    ready: Sender<([StackId; 4], usize)>,
    halt: impl Fn(Option<Halt>) + Clone + 'static,
) {
    // SAFETY: no continuation here borrows a thread-local.
    let pool = unsafe { StackPool::new(cache.registry(), StackConfig::default()) }.unwrap();
    let start = |function: &Function, mut work: Work| {
        let function = function.clone();
        let body = move |this: &Suspender<(), ()>, ()| inside(&function, || work(this));
        let mut continuation = Continuation::new(&pool, body).unwrap();
        continuation.resume(carrier(), ());
        let stack = continuation.stack_id().unwrap();
        (continuation, stack)
    };
    let run_out = |continuation: &mut Continuation<(), ()>| {
        while !continuation.is_finished() {
            continuation.resume(carrier(), ());
        }
    };

    // First, so that a pass over the slots comes to it before `inner`.
    let (mut bystander, bystander_id) = start(in_bystander, Box::new(|this| this.suspend(())));
    let halt_inside = halt.clone();
    let inner_work = move |this: &Suspender<(), ()>| {
        this.suspend(());
        halt_inside(Some(Halt::Inside));
        if !switch.ends {
            this.suspend(());
        }
    };
    let (mut inner, inner_id) = start(in_inner, Box::new(inner_work));
    if switch.clean {
        cache.reclaim().unwrap();
    }

    let native_id = carrier().stack_id();
    let outer_work = move |this: &Suspender<(), ()>| {
        this.suspend(());
        let stacks = [bystander_id, native_id, carrier().stack_id(), inner_id];
        ready.send((stacks, carrier().poll_word().expose_provenance())).unwrap();
        halt(Some(Halt::Before));
        carrier().safepoint();

        let halt_at = halt.clone();
        watch_steps(move |step| halt_at(Some(Halt::At(step))));
        inner.resume(carrier(), ());
        watch_steps(|_| ());

        stackwalk::blocking(|| halt(None));
        run_out(&mut inner);
    };
    let (mut outer, _) = start(in_outer, Box::new(outer_work));
    inside(in_native, || run_out(&mut outer));
    run_out(&mut bystander);
}
