//! The threads that last for one run: that of `main`, and those that work beside the program.

use std::panic::resume_unwind;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::memory::thread_refused;
use super::{Options, Reclaim, Vm, setup};
use crate::program::{Function, FunctionId};
use crate::report::Error;
use crate::runtime::arch::Call;
use crate::runtime::{Code, Guest, MAIN, STACK_BYTES};

/// How often the process's memory is compared with its limits.
const MEMORY_CHECK_PERIOD: Duration = Duration::from_millis(10);

/// After a reload, cycles run this often while any retired body is left.
const CYCLE_PERIOD: Duration = Duration::from_millis(50);

/// What is done to one function after another.
#[derive(Clone, Copy)]
enum Churn {
    Recompile,
    Invalidate,
}

impl Vm {
    /// Returns once the program has ended.
    pub(super) fn run_threads(&self, main: &Function, args: &[i64]) {
        assert_eq!(args.len(), main.arity, "the caller has checked the arguments");
        thread::scope(|scope| {
            let main = self.start_thread(scope, "exuvia-main", || self.call_main(main, args));
            let Options { recompile_every, invalidate_every, .. } = self.options;
            let churns =
                [(recompile_every, Churn::Recompile), (invalidate_every, Churn::Invalidate)];
            let [recompiling, invalidating] = churns.map(|(period, churn)| {
                let period = period?;
                self.start_thread(scope, "exuvia-churn", move || self.churn(churn, period))
            });
            let reload = self.supervise(scope);
            // A scope waits only for the closures, which would leave threads still exiting.
            for thread in [main, recompiling, invalidating, reload].into_iter().flatten() {
                thread.join().unwrap_or_else(|panic| resume_unwind(panic));
            }
        });
    }

    fn start_thread<'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        work: impl FnOnce() + Send + 'scope,
    ) -> Option<ScopedJoinHandle<'scope, ()>> {
        let thread = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
        let fail = |error| {
            self.machine.end(Err(thread_refused(format!("pthread_create failed: {error}"))))
        };
        thread.spawn_scoped(scope, work).map_err(fail).ok()
    }

    /// The thread of carrier 0.
    fn call_main(&self, main: &Function, args: &[i64]) {
        let (machine, cache) = (&*self.machine, &self.machine.code.cache);
        setup::admit(self.interrupts);
        let attached = cache.attach(|carrier| {
            machine.tasks.carriers.add(MAIN, carrier);
            let _sampling = self.recorder.as_ref().map(|it| it.sample(cache, &machine.ending));
            machine.ending.set_main(carrier.handle());
            if !machine.ending.has_ended() {
                // SAFETY: the thread's stack is fresh, of that size and attached, and `Vm::run` has
                // counted the arguments.
                let start = || unsafe { Guest::start(machine, None, Call::new(main, args)) };
                machine.tasks.scheduler.enter(|| machine.end(Ok(start())));
            }
        });
        if let Err(error) = attached {
            machine.end(Err(Error::system(error)));
        }
    }

    /// Takes the functions that have bodies, one in each period, with a cycle after each.
    fn churn(&self, churn: Churn, period: Duration) {
        let Self { machine, options, .. } = self;
        let Code { functions, cache, .. } = &machine.code;
        let stops_the_world = options.verify || options.reclaim == Reclaim::StopTheWorld;
        let (mut next, mut rest) = (0, period);
        while !machine.ending.wait(rest) {
            let began = Instant::now();
            // Even after a slow round, leave the compiler's lock to the program for a moment.
            let mut least_rest = Duration::from_micros(50);
            let mut in_turn = (next..functions.len()).chain(0..next);
            let function = |index| functions.get(FunctionId(index as u32));
            let has_body = |&index: &usize| match churn {
                Churn::Recompile => function(index).entry.has_body(),
                Churn::Invalidate => function(index).entry.versions() > 0,
            };
            if let Some(index) = in_turn.find(has_body) {
                match churn {
                    Churn::Recompile => machine.code.refresh(function(index)),
                    // The cycle diverts the frames. Bodies that get no pads stay, and are tried again.
                    Churn::Invalidate => _ = function(index).entry.invalidate(),
                }
                let compiled = Instant::now();
                // A cycle that fails is counted, and leaves its bodies to the next.
                _ = cache.advance(Duration::MAX);
                if stops_the_world {
                    // Stops that outlast the period would otherwise leave the program no time.
                    least_rest = least_rest.max(compiled.elapsed());
                }
                next = index + 1;
            }
            rest = period.saturating_sub(began.elapsed()).max(least_rest);
        }
    }

    /// Watches the memory, and collects samples, until the program ends. Gives the thread that it
    /// starts at the first reload.
    fn supervise<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
    ) -> Option<ScopedJoinHandle<'scope, ()>> {
        let machine = &*self.machine;
        let mut after_reloads = Some(|| self.reclaim_reloaded());
        let mut reload_thread = None;
        while !machine.ending.wait(MEMORY_CHECK_PERIOD) {
            if let Err(error) = (machine.check_memory)() {
                machine.end(Err(error));
            }
            self.recorder.iter().for_each(|recorder| recorder.collect(machine));
            if let Some(reclaim) = after_reloads.take_if(|_| self.reloads.any()) {
                reload_thread = self.start_thread(scope, "exuvia-reload", reclaim);
            }
        }
        // The compiler and the scheduler's failure hook can declare the end, but cannot stop tasks.
        machine.tasks.scheduler.stop();
        reload_thread
    }

    /// Until the program ends, frees old code soon after its last frame has gone. The few bytes
    /// that an edit retires would never reach the cache's threshold.
    fn reclaim_reloaded(&self) {
        let (cache, mut spent) = (&self.machine.code.cache, Duration::ZERO);
        // A body may be held for good, so cycles get at most a fiftieth of one thread's time.
        while !self.machine.ending.wait(CYCLE_PERIOD.max(50 * spent)) {
            let (began, stats) = (Instant::now(), cache.stats());
            if stats.retired > stats.freed {
                // A cycle that fails is counted, and leaves its bodies to the next.
                _ = cache.reclaim();
            }
            spent = began.elapsed().min(Duration::from_millis(200));
        }
    }
}
