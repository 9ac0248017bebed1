//! A continuation that is dropped gives up its code, and that of those which it owns and unwinds.

use codecache::{Carrier, CodeCache, Config, Entry, Error, Walker};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use testkit::host::{self, Host, code};

type Plain = Continuation<(), ()>;

/// Far more bodies than the cache has room for.
const ROUNDS: usize = 100;

struct Runtime {
    cache: CodeCache,
    entry: Entry<Host>,
    stacks: StackConfig,
}

/// Runs `test` on a carrier of a 1 KiB cache, with each walker, by default and discarding.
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
        // SAFETY: no continuation here borrows a thread-local.
        unsafe { StackPool::new(self.cache.registry(), self.stacks) }.unwrap()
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

    /// Fills the cache several times over with bodies that only dropped continuations have been in.
    fn churn(&self, new: impl Fn() -> Plain) {
        for round in 0..ROUNDS {
            self.define().unwrap_or_else(|error| panic!("round {round}: {error}"));
            resume(&mut new());
        }
    }
}

#[test]
fn continuation_that_cannot_be_unwound_still_gives_up_its_code() {
    in_every_setting(|runtime| runtime.churn(|| runtime.leaf()));
}

#[test]
fn unwound_continuation_gives_up_the_code_of_those_it_owns_at_any_depth() {
    in_every_setting(|runtime| {
        // SAFETY: no continuation here borrows a thread-local.
        let pool =
            unsafe { StackPool::new(runtime.cache.registry(), StackConfig::default()) }.unwrap();
        let around = |mut inner: Plain, _| {
            let body = move |suspender: &Suspender<(), ()>, ()| {
                resume(&mut inner);
                suspender.suspend(());
            };
            Continuation::new(&pool, body).unwrap()
        };
        (1..=3).for_each(|depth| runtime.churn(|| (0..depth).fold(runtime.leaf(), around)));
    });
}

#[test]
fn continuation_that_escaped_from_a_dropped_stack_keeps_its_code_in_a_full_cache() {
    in_every_setting(|runtime| {
        runtime.define().unwrap();
        let mut inner = runtime.escaped(runtime.leaf());
        let mut others = Vec::new();
        while runtime.define().is_ok() {
            resume(others.push_mut(runtime.leaf()));
        }
        assert_eq!(resume(&mut inner), Resumed::Suspended(()));
        assert_eq!(resume(&mut inner), Resumed::Returned(()));
    });
}
