//! From [`Options`] to the settings of the libraries.

use std::sync::Arc;
use std::time::Duration;

use codecache::tools::GdbJit;
use codecache::{CodeCache, Config, Observer, Reclaimer};
use continuations::{Failure, SchedulerConfig, StackConfig};
use stackwalk::signal::Signal;
use stackwalk::{Interrupts, Walker};

use super::{Options, Reclaim};
use crate::inspect::Recorder;
use crate::limits;
use crate::report::Error;
use crate::runtime::{Carriers, Ending, STACK_BYTES};
use crate::sys::{address_space_limit, unblock_signal};

/// Installs the signal with which cycles and dumps reach a carrier, if the options allow one.
pub(super) fn interrupts(options: &Options) -> Result<Option<Signal>, Error> {
    // lldb stops at the usual signal. Like gdb, it passes on the sampler's in silence.
    let install = if options.debug_info { Signal::for_sampling } else { Signal::for_interrupts };
    options.interrupts.then(install).transpose().map_err(Error::system)
}

/// Lets `interrupts` reach the calling carrier, whatever mask it has inherited.
pub(super) fn admit(interrupts: Option<Signal>) {
    if let Some(signal) = interrupts {
        unblock_signal(signal.number());
    }
}

pub(super) fn cache(
    options: &Options,
    observers: Vec<Arc<dyn Observer>>,
    interrupts: Option<Signal>,
) -> Config {
    let mut config = Config::default();
    config.capacity = options.code_cache;
    config.reclaimer = match options.reclaim {
        Reclaim::Concurrent => Reclaimer::Concurrent,
        Reclaim::StopTheWorld => Reclaimer::StopTheWorld,
        Reclaim::Off => Reclaimer::Off,
    };
    config.walker = Walker::Precise;
    config.check_anchors |= options.verify;
    // Nothing unwinds through guest frames, whose unwind information is for debuggers.
    config.unwindable = false;
    config.evict_parked = options.evict_parked;
    // Early enough that a small cache is cleared in the background, before a compile finds it full.
    config.threshold = config.threshold.map(|bytes| bytes.min(options.code_cache / 4));
    config.observers = observers;
    config.observers.extend(options.jitdump.clone().map(|dump| dump as _));
    config.observers.extend(options.trace.clone().map(|trace| trace as _));
    config.interrupts = interrupts.map(Interrupts::new);
    if options.debug_info {
        config.observers.push(Arc::new(GdbJit::new()));
        config.debuggable = true;
        // A carrier does not answer while it sits at a breakpoint.
        config.deadline = Duration::from_hours(24);
        // And gdb counts the hit twice if a signal reaches it there.
        if let Some(interrupts) = &mut config.interrupts {
            interrupts.patience = Duration::from_secs(2);
        }
    }
    config
}

pub(super) fn stacks() -> StackConfig {
    let stacks = StackConfig::default().size(STACK_BYTES).max_stacks(limits::CONTINUATIONS);
    // SAFETY: guest frames own nothing, and nothing refers to them once they are parked for good.
    unsafe { stacks.discard_on_drop() }
}

pub(super) fn scheduler(
    options: &Options,
    ending: Arc<Ending>,
    carriers: Arc<Carriers>,
    interrupts: Option<Signal>,
    profiling: Option<(Arc<Recorder>, CodeCache)>,
) -> SchedulerConfig {
    let address_space = address_space_limit().unwrap_or(usize::MAX);
    // Enough that carriers seldom want the same one.
    let homes = (8 * options.carriers).max(256);
    let spare_homes = if options.homes.is_some() { 0 } else { 3 * homes };
    let memory = options.max_memory.unwrap_or_else(crate::sys::available_memory);

    let at_start = ending.clone();
    let config = SchedulerConfig::default()
        .carriers(options.carriers)
        .stacks(stacks())
        .spare_homes(spare_homes)
        .max_tasks(limits::TASKS)
        .memory_limit(memory.min(address_space / 2))
        .on_carrier_start(move |index, carrier| {
            admit(interrupts);
            carriers.add(index + 1, carrier);
            profiling.as_ref().map(|(recorder, cache)| recorder.sample(cache, &at_start))
        })
        .on_failure(move |_, failure| {
            ending.declare(Err(match failure {
                Failure::NoStack(error) => Error::OutOfMemory(error.to_string()),
                _ => Error::system("a task panicked inside the VM"),
            }));
        });
    // SAFETY: channels and continuations live in the machine's tables. A continuation points at the
    // task that resumed it, but follows that pointer only while both are running.
    unsafe { config.compact_stacks(options.homes.unwrap_or(homes)) }
}
