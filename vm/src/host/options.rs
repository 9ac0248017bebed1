//! How a VM is set up.

use std::sync::Arc;
use std::time::Duration;

use codecache::Config;
use codecache::tools::{JitDump, Trace};

use crate::limits;
use crate::report::Error;
use crate::runtime::Jit;

/// How retired code is freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reclaim {
    /// While the program runs, walking only the stacks that have run since they were last walked.
    #[default]
    Concurrent,
    /// With every carrier stopped, walking every stack.
    StopTheWorld,
    /// Not at all.
    Off,
}

/// The settings of a [`Vm`](crate::Vm). Start from the default and assign to fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Threads that run tasks. By default, one for each CPU.
    pub carriers: usize,
    /// When functions are compiled.
    ///
    /// While one task compiles, others that find a hot function interpret it rather than wait, up to its 2,000th call. Each
    /// time that a full cache refuses a function, that function waits twice as many calls before it tries again.
    pub jit: Jit,
    /// How retired code is freed.
    pub reclaim: Reclaim,
    /// The size of the code cache in bytes.
    pub code_cache: usize,
    /// Recompile one function this often, taking those with bodies in turn, and then run a cycle.
    /// A cycle that stops the world is followed by at least as long for the program to run.
    pub recompile_every: Option<Duration>,
    /// Invalidate one function this often, likewise, so that its frames go on in the interpreter.
    pub invalidate_every: Option<Duration>,
    /// Let a full cache also evict the bodies that only parked frames hold. Those go on in the interpreter.
    pub evict_parked: bool,
    /// Before each batch of frees, check it against every stack, and abort the process if it is
    /// still in use.
    pub verify: bool,
    /// Reach a carrier that is in `spin` by signal, so that cycles need not wait for it. This is on
    /// by default, and installs a handler for that signal, which passes on those of others.
    pub interrupts: bool,
    /// How many stacks the tasks share. With more live tasks than this, parked ones are copied to
    /// the heap. By default it suits the number of carriers and any limit on the address space, and grows
    /// fourfold if tasks are busy or deep.
    pub homes: Option<usize>,
    /// End the program with an error once the whole process holds this many bytes, its page tables included.
    /// It is off by default, since the VM may be only a part of that process.
    pub max_memory: Option<usize>,
    /// Show compiled code to gdb and lldb. It is then not optimized, and since they see no
    /// interpreted frame, [`Jit::Auto`] means [`Jit::Eager`].
    /// Cycles interrupt carriers with `SIGPROF`, wait two seconds before they do, and wait up to a day in all.
    pub debug_info: bool,
    /// Sample each carrier this many times per second of its CPU time, for
    /// [`Vm::profile`](crate::Vm::profile). It installs a handler for `SIGPROF`.
    pub profile_rate: Option<usize>,
    /// Log compiled code for perf.
    pub jitdump: Option<Arc<JitDump>>,
    /// Write a timeline of cycles, pauses, compiles and frees. Call [`Trace::finish`] after the run.
    pub trace: Option<Arc<Trace>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            carriers: std::thread::available_parallelism()
                .map_or(1, |cpus| cpus.get().min(limits::CARRIERS)),
            jit: Jit::default(),
            reclaim: Reclaim::default(),
            code_cache: Config::default().capacity,
            recompile_every: None,
            invalidate_every: None,
            evict_parked: false,
            verify: false,
            interrupts: true,
            homes: None,
            max_memory: None,
            debug_info: false,
            profile_rate: None,
            jitdump: None,
            trace: None,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let (least_cache, most_cache) = (Config::MIN_CAPACITY, limits::CODE_CACHE_BYTES);
        let settings = [
            ("the number of carriers", Some(self.carriers), 1, limits::CARRIERS),
            ("the profile rate", self.profile_rate, 1, limits::PROFILE_RATE),
            ("the number of homes", self.homes, 2, limits::HOMES),
            ("the code cache's size in bytes", Some(self.code_cache), least_cache, most_cache),
        ];
        for (setting, value, least, most) in settings {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(Error::OutOfRange { setting, value, least, most });
            }
        }
        Ok(())
    }
}
