//! A VM's life: its parts are made, its threads run the program, and all of it goes.

use std::fmt;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use codecache::{Background, CodeCache, Observer};
use continuations::{Scheduler, StackPool};
use stackwalk::signal::Signal;

use super::memory::{self, thread_refused};
use super::reload::Reloads;
use super::{Options, Reclaim, Reload, setup};
use crate::front::Program;
use crate::inspect::{Pauses, Profile, Recorder, Stats, Verifier, take_dump};
use crate::jit::Cranelift;
use crate::limits;
use crate::program::FunctionId;
use crate::report::{Dump, Error};
use crate::runtime::{
    Carriers, Code, Ending, HandleKind, Inspections, Jit, Machine, Output, Table, Tasks,
};

/// One program with its carriers and its code cache.
///
/// It runs once. Other threads may [interrupt](Self::interrupt) it, read its
/// [counters](Self::stats), [dump](Self::dump) its stacks and [reload](Self::reload) it meanwhile.
pub struct Vm {
    // Dropped in this order: the threads and the tasks go before the machine that they point at.
    _background_cycles: Option<Background>,
    _scheduler: Scheduler,
    pub(super) machine: Arc<Machine>,
    pub(super) options: Options,
    pub(super) reloads: Reloads,
    main: FunctionId,
    pauses: Arc<Pauses>,
    pub(super) recorder: Option<Arc<Recorder>>,
    pub(super) interrupts: Option<Signal>,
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
        let interrupts = setup::interrupts(&options)?;
        let cache =
            CodeCache::new(setup::cache(&options, observers, interrupts)).map_err(Error::system)?;
        let background_cycles = (options.reclaim != Reclaim::Off)
            .then(|| cache.reclaim_in_background().map_err(thread_refused))
            .transpose()?;

        let carriers = Arc::new(Carriers::new(options.trace.clone()));
        let ending = Arc::<Ending>::default();
        let profiling = recorder.clone().map(|recorder| (recorder, cache.clone()));
        let config =
            setup::scheduler(&options, ending.clone(), carriers.clone(), interrupts, profiling);
        let scheduler = Scheduler::start(cache.registry(), config).map_err(thread_refused)?;

        let with_main = options.carriers + 1;
        let tasks = Tasks {
            channels: Table::new(HandleKind::Channel, limits::CHANNELS, with_main),
            continuations: Table::new(HandleKind::Continuation, limits::CONTINUATIONS, with_main),
            scheduler: scheduler.handle().clone(),
            // SAFETY: guest frames borrow no thread-local.
            stacks: unsafe { StackPool::new(cache.registry(), setup::stacks()) }
                .map_err(Error::system)?,
            carriers,
        };
        let Options { jit, debug_info, max_memory, .. } = options;
        let mode = if debug_info && jit == Jit::Auto { Jit::Eager } else { jit };
        let compiler = Cranelift::new(&cache, debug_info, options.trace.clone(), ending.clone())?;
        let code = Code::new(cache, program.file, Box::new(compiler), mode);
        program.definitions.into_iter().for_each(|definition| code.add(definition));
        let machine = Arc::new(Machine {
            tasks,
            code,
            ending,
            inspections: Inspections::default(),
            output: Output::default(),
            started: Instant::now(),
            check_memory: Box::new(move || memory::check(max_memory)),
            dump_deadlock: |machine, main| take_dump(machine, Some(main)),
        });
        verifier.watch(Arc::downgrade(&machine));

        Ok(Self {
            _background_cycles: background_cycles,
            _scheduler: scheduler,
            machine,
            options,
            reloads: Reloads::default(),
            main: program.main,
            pauses,
            recorder,
            interrupts,
            has_run: AtomicBool::new(false),
        })
    }

    /// Calls `main` with `args` on a thread of its own, and gives its value. Each `print` is one
    /// call of `write_all` on `output`. When this returns, the tasks that are left have been told
    /// to stop, and print no more.
    /// The end of a run waits for a write that is under way.
    ///
    /// # Errors
    ///
    /// Whatever ended the program, if `main` did not return first.
    pub fn run(&self, args: &[i64], output: &mut (impl Write + Send)) -> Result<i64, Error> {
        let machine = &*self.machine;
        let main = machine.code.functions.get(self.main);
        Error::check_arguments(main.arity, args)?;
        // Relaxed: the flag guards no data.
        if self.has_run.swap(true, Relaxed) {
            return Err(Error::AlreadyRun);
        }
        machine.output.lend(output, || self.run_threads(main, args));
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
    /// A carrier that gives no answer in 2 s is interrupted and marked as such, and its frames may be missing or stale. A
    /// dump takes about 40 bytes for each task, and 230 more for each distinct stack.
    ///
    /// # Errors
    ///
    /// If a carrier cannot be reached, or the dump would pass a limit on memory.
    pub fn dump(&self) -> Result<Dump, Error> {
        take_dump(&self.machine, None)
    }

    /// Takes the functions of `program`, a new text of the source, by name. From one moment on,
    /// calls run the new code. Frames that exist finish in the old, which is then freed.
    ///
    /// A function that the new text leaves out stays for those frames to call.
    /// Handles can still call it too, and it goes on counting towards the limit on functions.
    ///
    /// Backtraces mark an old frame with `before a reload`. Each reload that replaces a function walks every stack once,
    /// while the program runs. Old machine code is freed soon after its last frame has gone, and old bytecode by the next
    /// reload after that. One old frame keeps the bytecode of all the functions from its text.
    ///
    /// # Errors
    ///
    /// If a function's [arity](Error::Arity) would change, there would be too many functions, or a
    /// carrier cannot be reached. Nothing has changed then.
    pub fn reload(&self, program: Program) -> Result<Reload, Error> {
        self.reloads.reload(&self.machine, program)
    }

    /// Where the CPU time has gone so far, if [`Options::profile_rate`] was set.
    pub fn profile(&self) -> Option<Profile> {
        self.recorder.as_ref().map(|recorder| recorder.profile(&self.machine))
    }
}

impl fmt::Debug for Vm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (file, options) = (&self.machine.code.file, &self.options);
        f.debug_struct("Vm").field("file", file).field("options", options).finish_non_exhaustive()
    }
}
