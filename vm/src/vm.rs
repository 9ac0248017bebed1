//! A VM's life: its parts are made, its threads run the program, and all of it goes.

use std::fmt;
use std::io::Write;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use codecache::{Background, CodeCache, Observer};
use continuations::{Scheduler, StackPool};

use crate::arch::Call;
use crate::bytecode::FunctionId;
use crate::carriers::{Carriers, MAIN};
use crate::ending::Ending;
use crate::functions::{Function, Functions};
use crate::inspection::Inspections;
use crate::jit::Compiler;
use crate::machine::Machine;
use crate::profile::Recorder;
use crate::reload::Reloads;
use crate::runtime::{Guest, Kind, Output, STACK_BYTES, Table};
use crate::stats::Pauses;
use crate::verify::Verifier;
use crate::{
    Dump, Error, Options, Profile, Program, Reclaim, Reload, Stats, limits, memory, setup,
};

/// How often the process's memory is compared with its limits.
const MEMORY_CHECK_PERIOD: Duration = Duration::from_millis(10);

/// One program with its carriers and its code cache.
///
/// It runs once. Other threads may [interrupt](Self::interrupt) it, read its
/// [counters](Self::stats), [dump](Self::dump) its stacks and [reload](Self::reload) it meanwhile.
pub struct Vm {
    // Dropped in this order: the threads and the tasks go before the machine that they point at.
    _background_cycles: Option<Background>,
    _scheduler: Scheduler,
    machine: Arc<Machine>,
    main: FunctionId,
    pauses: Arc<Pauses>,
    recorder: Option<Arc<Recorder>>,
    has_run: AtomicBool,
}

impl Vm {
    /// Maps the code cache and starts the carriers.
    ///
    /// # Errors
    ///
    /// If an option is out of range, or the system refuses a mapping or a thread.
    pub fn new(program: Program, options: Options) -> Result<Self, Error> {
        options.check()?;
        let (pauses, verifier) = (Arc::new(Pauses::new()), Arc::<Verifier>::default());
        let mut observers: Vec<Arc<dyn Observer>> = vec![pauses.clone()];
        if options.verify {
            observers.push(verifier.clone());
        }
        let recorder =
            options.profile_rate.map(|rate| Recorder::new(&program.file, rate)).transpose()?;
        observers.extend(recorder.clone().map(|recorder| recorder as _));
        let cache = CodeCache::new(setup::cache(&options, observers)?).map_err(Error::system)?;
        let background_cycles = (options.reclaim != Reclaim::Off)
            .then(|| cache.reclaim_in_background().map_err(Error::system))
            .transpose()?;

        let carriers = Arc::new(Carriers::new(options.trace.clone()));
        let ending = Arc::<Ending>::default();
        let profiling = recorder.clone().map(|recorder| (recorder, cache.clone()));
        let config = setup::scheduler(&options, ending.clone(), carriers.clone(), profiling);
        let scheduler = Scheduler::start(cache.registry(), config).map_err(Error::system)?;

        let with_main = options.carriers + 1;
        let machine = Arc::new(Machine {
            functions: Functions::new(&cache, program.definitions),
            channels: Table::new(Kind::Channel, limits::CHANNELS, with_main),
            continuations: Table::new(Kind::Continuation, limits::CONTINUATIONS, with_main),
            scheduler: scheduler.handle().clone(),
            stacks: StackPool::new(cache.registry(), setup::stacks()).map_err(Error::system)?,
            compiler: Compiler::new(&cache, options.debug_info)?.into(),
            cache,
            ending,
            carriers,
            inspections: Inspections::default(),
            reloads: Reloads::default(),
            output: Output::default(),
            options,
            file: program.file,
            started: Instant::now(),
        });
        verifier.watch(Arc::downgrade(&machine));

        Ok(Self {
            _background_cycles: background_cycles,
            _scheduler: scheduler,
            machine,
            main: program.main,
            pauses,
            recorder,
            has_run: AtomicBool::new(false),
        })
    }

    /// Calls `main` with `args` on a thread of its own, and gives its value. Each `print` is one
    /// call of `write_all` on `output`. When this returns, the tasks that are left have been told
    /// to stop, and print no more.
    ///
    /// # Errors
    ///
    /// Whatever ended the program, if `main` did not return first.
    pub fn run(&self, args: &[i64], output: &mut (impl Write + Send)) -> Result<i64, Error> {
        let machine = &*self.machine;
        let main = machine.functions.get(self.main);
        Error::check_arguments(main.arity, args)?;
        // Relaxed: the flag guards no data.
        if self.has_run.swap(true, Relaxed) {
            return Err(Error::AlreadyRun);
        }
        machine.output.lend(output, || {
            thread::scope(|scope| {
                let main = self.start_thread(scope, "exuvia-main", || self.call_main(main, args));
                let churn = machine.options.recompile_every.and_then(|period| {
                    self.start_thread(scope, "exuvia-churn", move || self.churn(period))
                });
                let reload = self.supervise(scope);
                // A scope waits only for the closures, which would leave threads still exiting.
                for thread in [main, churn, reload].into_iter().flatten() {
                    thread.join().unwrap_or_else(|panic| resume_unwind(panic));
                }
            });
        });
        machine.ending.take_result().expect("the supervisor has waited for the end")
    }

    /// Makes [`Self::run`] return [`Error::Interrupted`] soon, unless the program has ended.
    pub fn interrupt(&self) {
        self.machine.end(Err(Error::Interrupted));
    }

    /// The counters as they are now.
    pub fn stats(&self) -> Stats {
        Stats::gather(&self.machine, &self.pauses)
    }

    /// What `main` and every task are doing now, and which retired code they hold. The program
    /// stands still meanwhile, for a time that grows with the number of its tasks.
    ///
    /// # Errors
    ///
    /// If a carrier cannot be reached.
    pub fn dump(&self) -> Result<Dump, Error> {
        self.machine.dump(None)
    }

    /// Takes the functions of `program`, a new text of the source, by name. From one moment on,
    /// calls run the new code. Frames that exist finish in the old, which is then freed.
    ///
    /// A function that the new text leaves out stays for those frames to call.
    ///
    /// # Errors
    ///
    /// If a function's [arity](Error::Arity) would change, there would be too many functions, or a
    /// carrier cannot be reached. Nothing has changed then.
    pub fn reload(&self, program: Program) -> Result<Reload, Error> {
        self.machine.reload(program)
    }

    /// Where the CPU time has gone so far, if [`Options::profile_rate`] was set.
    pub fn profile(&self) -> Option<Profile> {
        self.recorder.as_ref().map(|recorder| recorder.profile(&self.machine))
    }

    #[cfg(test)]
    pub(crate) fn machine(&self) -> &Machine {
        &self.machine
    }

    fn start_thread<'scope>(
        &self,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
        work: impl FnOnce() + Send + 'scope,
    ) -> Option<ScopedJoinHandle<'scope, ()>> {
        let thread = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
        let fail =
            |error| self.machine.end(Err(Error::system(format!("pthread_create failed: {error}"))));
        thread.spawn_scoped(scope, work).map_err(fail).ok()
    }

    /// The thread of carrier 0.
    fn call_main(&self, main: &Function, args: &[i64]) {
        let machine = &*self.machine;
        let attached = machine.cache.attach(|carrier| {
            machine.carriers.add(MAIN, carrier);
            let _sampling =
                self.recorder.as_ref().map(|it| it.sample(&machine.cache, &machine.ending));
            machine.ending.set_main(carrier.handle());
            if !machine.ending.has_come() {
                // SAFETY: the thread's stack is fresh, of that size and attached, and `run` has
                // counted the arguments.
                let start = || unsafe { Guest::start(machine, None, Call::new(main, args)) };
                machine.scheduler.enter(|| machine.end(Ok(start())));
            }
        });
        if let Err(error) = attached {
            machine.end(Err(Error::system(error)));
        }
    }

    /// Recompiles the functions that have bodies, one in each period, with a cycle after each.
    fn churn(&self, period: Duration) {
        let Machine { functions, cache, ending, options, .. } = &*self.machine;
        let stops_the_world = options.verify || options.reclaim == Reclaim::StopTheWorld;
        let (mut next, mut rest) = (0, period);
        while !ending.wait(rest) {
            let began = Instant::now();
            // Even after a slow round, leave the compiler's lock to the program for a moment.
            let mut least_rest = Duration::from_micros(50);
            let mut in_turn = (next..functions.len()).chain(0..next);
            let function = |index| functions.get(FunctionId(index as u32));
            if let Some(index) = in_turn.find(|&index| function(index).entry.has_body()) {
                self.machine.refresh(function(index));
                let compiled = Instant::now();
                // A cycle that fails is counted, and leaves its bodies to the next.
                _ = cache.reclaim();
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
        let mut after_reloads = Some(|| machine.reclaim_reloaded());
        let mut reload_thread = None;
        while !machine.ending.wait(MEMORY_CHECK_PERIOD) {
            if let Err(error) = memory::check(machine.options.max_memory) {
                machine.end(Err(error));
            }
            self.recorder.iter().for_each(|recorder| recorder.collect(machine));
            if let Some(reclaim) = after_reloads.take_if(|_| machine.reloads.any()) {
                reload_thread = self.start_thread(scope, "exuvia-reload", reclaim);
            }
        }
        // The scheduler's own failure hook can declare the end, but has no handle to stop it with.
        machine.scheduler.stop();
        reload_thread
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Machine { file, options, .. } = &*self.machine;
        f.debug_struct("Vm").field("file", file).field("options", options).finish_non_exhaustive()
    }
}
