//! A pretend runtime on the real cache and registry, and the checks that every model shares.
//!
//! A model sets a scene, and then [races](Model::race) a few threads. In every execution:
//!
//! - no body is freed while it has a frame, or is entered or returned into after it was freed;
//! - every thread ends, and so does every cycle;
//! - one more cycle after the race leaves exactly the bodies that something still reaches;
//! - once the model has dropped all it had, one more cycle frees every body.
//!
//! And over all executions, the race both frees and keeps the first body that the model compiled. If any
//! has a landing, the last of those is instead both returned into and landed from.
//!
//! It is not enough that a free comes later than the last return: the memory model must order the two.
//!
//! `remount_of_a_clean_continuation`, in `models/mounts.rs`, is a short model to begin from. Keep to two threads where you
//! can, since a third with work of its own turns seconds into many minutes. A carrier can run a cycle in slices around its
//! own work, as the model `migration` does. Nothing may depend on the clock. For a data race, run the model again with
//! `LOOM_LOCATION=1` to see both accesses.

mod code;
mod guest;
mod race;

pub(crate) use code::Function;
pub(crate) use guest::{Guest, Task, with_frame};

use code::Code;
use codecache::{CodeCache, Config, Walker};
use std::cell::{Cell, RefCell};
use std::io::Write;
use std::rc::Rc;
use std::sync::Once;
use std::time::Duration;

/// `LOOM_MAX_PREEMPTIONS` overrides it.
const PREEMPTION_BOUND: usize = 3;
const MAX_BRANCHES: usize = 5000;

/// One execution's cache, and the truth about its bodies.
pub(crate) struct Model {
    pub(crate) cache: CodeCache,
    bodies: RefCell<Vec<Rc<Code>>>,
}

/// In how many executions the race left the first body in each state.
#[derive(Clone, Copy, Default)]
struct Outcomes {
    kept: usize,
    freed: usize,
}

// All the threads of a model run on the thread of its test.
thread_local! {
    static CURRENT: RefCell<Option<Rc<Model>>> = const { RefCell::new(None) };
    static OUTCOMES: Cell<Option<Outcomes>> = const { Cell::new(None) };
}

/// Runs `model` under every schedule within the preemption bound.
pub(crate) fn check(model: fn(&Model)) {
    check_with(|_| (), model);
}

/// As [`check`], with a cache that `configure` has set up.
pub(crate) fn check_with(configure: fn(&mut Config), model: fn(&Model)) {
    exit_when_a_model_panics();
    let mut loom = loom::model::Builder::new();
    loom.preemption_bound.get_or_insert(PREEMPTION_BOUND);
    loom.max_branches = loom.max_branches.max(MAX_BRANCHES);
    // Either would end the search early, and pass.
    (loom.max_duration, loom.max_permutations) = (None, None);
    loom.expect_explicit_explore = true;

    OUTCOMES.set(Some(Outcomes::default()));
    loom.check(move || {
        let this = Rc::new(Model::new(configure));
        CURRENT.set(Some(this.clone()));
        model(&this);
        this.assert_only_the_reachable_survive();
        CURRENT.set(None);
    });
    let Outcomes { kept, freed } = OUTCOMES.take().expect("set above");
    println!("kept in {kept} executions, freed in {freed}");
    assert!(kept > 0 && freed > 0, "the race must both keep and free the first body");
}

/// Unwinding out of half a protocol would abort, and lose the message.
fn exit_when_a_model_panics() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let default = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let Some(Outcomes { kept, freed }) = OUTCOMES.get() else { return default(panic) };
            let (test, passed) = (std::thread::current(), kept + freed);
            let name = test.name().unwrap_or("a model");
            let _ = writeln!(std::io::stderr(), "\n{name} failed after {passed} races: {panic}");
            std::process::exit(101);
        }));
    });
}

impl Model {
    fn new(configure: fn(&mut Config)) -> Self {
        let mut config = Self::config();
        configure(&mut config);
        Self { cache: CodeCache::new(config).unwrap(), bodies: RefCell::default() }
    }

    fn config() -> Config {
        let mut config = Config::default();
        config.capacity = Config::MIN_CAPACITY;
        config.walker = Walker::Precise;
        config.threshold = None;
        // The clock must decide nothing, or a schedule could not be replayed.
        config.deadline = Duration::MAX;
        config
    }

    /// A cache with no code, in `registry` or in one of its own.
    pub(crate) fn other_cache(&self, registry: Option<&stackwalk::Registry>) -> CodeCache {
        let mut config = Self::config();
        config.registry = registry.cloned();
        CodeCache::new(config).unwrap()
    }

    /// For code that can capture nothing.
    pub(crate) fn current() -> Rc<Self> {
        CURRENT.with_borrow(|model| model.clone().expect("a model is running"))
    }

    /// Runs a whole cycle.
    pub(crate) fn reclaim(&self) {
        self.cache.reclaim().unwrap();
    }

    /// Retires the body of `function`, and runs a whole cycle.
    pub(crate) fn unload(&self, function: &Function) {
        function.retire();
        self.reclaim();
    }

    fn note_outcome(&self) {
        let mut outcomes = OUTCOMES.get().expect("a model is running");
        let bodies = self.bodies.borrow();
        let last_with_a_landing = bodies.iter().rfind(|code| code.can_land());
        match last_with_a_landing.map_or_else(|| bodies[0].is_freed(), |code| code.has_landed()) {
            true => outcomes.freed += 1,
            false => outcomes.kept += 1,
        }
        OUTCOMES.set(Some(outcomes));
    }
}
