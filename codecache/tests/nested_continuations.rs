//! A continuation that is dropped without unwinding gives up the code of those that it owns, and
//! of no others.

use codecache::{Carrier, CodeCache, Config, Entry, Error, Walker};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use testkit::host::{self, Host, code};

type Plain = Continuation<(), ()>;

/// Far more bodies than the cache has room for.
const ROUNDS: usize = 100;

struct Runtime {
    cache: CodeCache,
    entry: Entry<Host>,
    stacks: StackConfig,
}

/// Runs `test` on a carrier of a 1 KiB cache, with each walker, leaking and discarding.
fn in_every_setting(test: impl Fn(&Runtime)) {
    // SAFETY: no test keeps an address on a stack that it drops.
    let discard = unsafe { StackConfig::default().discard_on_drop() };
    for walker in [Config::default().walker, Walker::Precise] {
        for stacks in [StackConfig::default(), discard] {
            let mut config = Config::default();
            (config.capacity, config.walker) = (1024, walker);
            let cache = CodeCache::new(config).unwrap();
            let runtime = Runtime { entry: cache.entry(), cache, stacks };
            runtime.cache.attach(|_| test(&runtime)).unwrap();
        }
    }
}

fn resume<Out>(continuation: &mut Continuation<(), Out>) -> Resumed<Out> {
    continuation.resume(Carrier::current().unwrap(), ())
}

impl Runtime {
    /// A new one for each continuation, since stacks nest across pools.
    fn pool(&self) -> StackPool {
        StackPool::new(self.cache.registry(), self.stacks).unwrap()
    }

    /// Replaces the entry's body.
    fn define(&self) -> Result<(), Error> {
        let host = [code::UP_TO_THE_CALL, code::EPILOGUE].concat();
        let mut region = self.cache.reserve(host.len(), 16)?;
        region.write(0, &host)?;
        // SAFETY: it is a `Host`, which keeps a frame pointer and whose callback anchors it.
        unsafe { self.cache.publish(&self.entry, region) }.map(drop)
    }

    /// A continuation that will run `work` inside whichever body is current when it starts.
    fn inside(&self, work: impl FnOnce(&Suspender<(), ()>) + 'static) -> Plain {
        let entry = self.entry.clone();
        let body = move |suspender: &Suspender<(), ()>, ()| {
            let call = |arguments| entry.call(Carrier::current().unwrap(), arguments);
            // SAFETY: every body of the entry is a `Host`.
            unsafe { host::with_arguments(|| work(suspender), call) }.unwrap();
        };
        Continuation::new(&self.pool(), body).unwrap()
    }

    /// It suspends twice inside a body, and then returns through it.
    fn leaf(&self) -> Plain {
        self.inside(|suspender| (0..2).for_each(|_| suspender.suspend(())))
    }

    /// It resumes `inner` from its own stack, and suspends.
    fn around(&self, mut inner: Plain) -> Plain {
        self.inside(move |suspender| {
            resume(&mut inner);
            suspender.suspend(());
        })
    }

    /// Gives `inner` back, after a stack that is now dropped has resumed it and moved it out.
    fn escaped(&self, mut inner: Plain) -> Plain {
        let outer = Continuation::new(&self.pool(), move |suspender, ()| {
            resume(&mut inner);
            suspender.suspend(Some(inner));
            None
        });
        let Resumed::Suspended(Some(inner)) = resume(&mut outer.unwrap()) else { panic!("ended") };
        inner
    }

    /// Fills the cache several times over with bodies that only orphans hold.
    fn churn(&self, depth: usize) {
        for round in 0..ROUNDS {
            self.define().unwrap_or_else(|error| panic!("round {round}: {error}"));
            resume(&mut (1..depth).fold(self.leaf(), |inner, _| self.around(inner)));
        }
    }
}

#[test]
fn dropped_continuation_gives_up_the_code_of_one_it_owns() {
    in_every_setting(|runtime| runtime.churn(2));
}

#[test]
fn code_is_given_up_at_any_depth() {
    in_every_setting(|runtime| (3..=4).for_each(|depth| runtime.churn(depth)));
}

#[test]
fn escaped_continuation_outlasts_cycles_and_a_resume_makes_it_safe() {
    in_every_setting(|runtime| {
        runtime.define().unwrap();
        let mut inner = runtime.escaped(runtime.leaf());
        for _ in 0..ROUNDS {
            runtime.define().unwrap();
        }
        assert_eq!(resume(&mut inner), Resumed::Suspended(()));
        runtime.churn(2);
        assert_eq!(resume(&mut inner), Resumed::Returned(()));
    });
}

#[test]
fn continuation_that_escaped_from_a_stack_that_returned_is_never_touched() {
    in_every_setting(|runtime| {
        runtime.define().unwrap();
        let mut inner = runtime.leaf();
        let outer = Continuation::new(&runtime.pool(), move |_, ()| {
            resume(&mut inner);
            inner
        });
        let Resumed::Returned(mut inner) = resume(&mut outer.unwrap()) else { panic!("suspended") };
        runtime.churn(2);
        assert_eq!(resume(&mut inner), Resumed::Suspended(()));
    });
}

#[test]
fn shared_continuation_is_never_touched() {
    in_every_setting(|runtime| {
        runtime.define().unwrap();
        let inner = Rc::new(RefCell::new(runtime.leaf()));
        let shared = Rc::clone(&inner);
        resume(&mut runtime.inside(move |suspender| {
            resume(&mut shared.borrow_mut());
            suspender.suspend(());
        }));
        runtime.churn(2);
        assert_eq!(resume(&mut inner.borrow_mut()), Resumed::Suspended(()));
        assert_eq!(resume(&mut inner.borrow_mut()), Resumed::Returned(()));
    });
}

#[test]
fn resuming_an_orphan_that_lost_its_frames_panics_and_says_why() {
    in_every_setting(|runtime| {
        runtime.define().unwrap();
        let mut inner = runtime.escaped(runtime.leaf());
        runtime.churn(2);
        for _ in 0..2 {
            let panic = catch_unwind(AssertUnwindSafe(|| resume(&mut inner))).unwrap_err();
            let message = panic.downcast_ref::<&str>().unwrap();
            assert!(message.contains("dropped without unwinding"), "{message}");
        }
    });
}

#[test]
fn orphan_that_lost_its_frames_is_not_unwound() {
    in_every_setting(|runtime| {
        let (registry, alive) = (runtime.cache.registry(), Rc::new(()));
        let pool = StackPool::new(registry, StackConfig::default().unwind_on_drop()).unwrap();
        let token = Rc::clone(&alive);
        let inner = Continuation::new(&pool, move |suspender, ()| {
            let _token = token;
            suspender.suspend(());
        });
        let inner = runtime.escaped(inner.unwrap());
        assert!(registry.run_last_resorts());
        assert!(!registry.run_last_resorts(), "nothing is left to give up");
        drop(inner);
        assert_eq!(Rc::strong_count(&alive), 2);
    });
}
