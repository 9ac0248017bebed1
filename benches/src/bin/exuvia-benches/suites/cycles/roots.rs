//! A collector's scans of parked tasks, beside a stop-the-world cycle over the same ones.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use codecache::roots::{Collector, Revisit, ScanOptions};
use codecache::{Carrier, CodeCache, Config, Reclaimer, Walker};
use continuations::{Channel, Scheduler, SchedulerConfig};
use exuvia_benches::Descent;
use stackwalk::{Anchor, ReturnAddr, StackAddr};

const FRAMES: usize = 4;
const HOMES: usize = 256;
const WOKEN: usize = 1000;
const SCANS_OF_ALL: usize = 5;
const SCANS_OF_FEW: usize = 100;
/// No real word lies here.
const HEAP: Range<usize> = 0x5eed << 48..0x5eee << 48;

struct Channels {
    gate: Channel<()>,
    arrivals: Channel<()>,
}

extern "C" fn wait(channels: &Channels, fp: StackAddr, return_addr: ReturnAddr) -> ! {
    let anchor = Anchor::exit(fp, return_addr);
    // SAFETY: it describes our caller, and this frame never ends.
    unsafe { Carrier::current().expect("a task runs on a carrier").anchors().push(&anchor) };
    loop {
        channels
            .arrivals
            .send(())
            .and_then(|()| channels.gate.recv())
            .expect("the channels stay open");
    }
}

pub(super) fn run(tasks: usize, is_precise: bool) -> Result<()> {
    let mut config = Config::default();
    config.reclaimer = Reclaimer::StopTheWorld;
    config.walker = if is_precise { Walker::Precise } else { Walker::Conservative };
    let cache = CodeCache::new(config)?;
    let descent = Descent::new(&cache, wait)?;
    // SAFETY: no task lends its locals.
    let scheduler = Scheduler::start(cache.registry(), unsafe {
        SchedulerConfig::default().compact_stacks(HOMES)
    })?;
    let [gate, arrivals] = [WOKEN, tasks].map(|room| Channel::new(scheduler.handle(), room));
    let (channels, descend) =
        (&*Box::leak(Box::new(Channels { gate, arrivals })), descent.function);
    for task in 0..tasks {
        // SAFETY: it runs on a carrier, holds nothing of a thread's, and never outlives the code.
        unsafe {
            scheduler
                .handle()
                .spawn(0, move || _ = descend(FRAMES as u64, channels, HEAP.start + 8 * task))
        }?;
    }
    (0..tasks).try_for_each(|_| channels.arrivals.recv())?;

    let mut options = if is_precise {
        ScanOptions::precise([cache.stack_maps()?])
    } else {
        ScanOptions::conservative()
    };
    (options.heap, options.stop) = (Vec::from([HEAP]), true);
    let collector = Collector::new(cache.registry());
    // Gives how many stacks had a root in each frame.
    let mut scan = |name, all| -> Result<usize> {
        options.all = all;
        let (began, mut found) = (Instant::now(), 0);
        collector.scan(&options)?.visit(|_, roots| {
            found += usize::from(roots.len() >= FRAMES);
            Revisit::IfItRuns
        });
        println!("{name} {}", began.elapsed().as_nanos());
        Ok(found)
    };
    let mut found = tasks;
    for _ in 0..SCANS_OF_ALL {
        found = found.min(scan("all_ns", true)?);
        let began = Instant::now();
        cache.reclaim()?;
        println!("cycle_ns {}", began.elapsed().as_nanos());
    }
    for _ in 0..SCANS_OF_FEW {
        (0..WOKEN).try_for_each(|_| channels.gate.send(()))?;
        (0..WOKEN).try_for_each(|_| channels.arrivals.recv())?;
        ensure!(scan("few_ns", false)? >= WOKEN, "a scan left out stacks that ran");
    }
    println!("{found}");
    // The tasks cannot end, or be unwound.
    std::mem::forget((scheduler, descent));
    Ok(())
}
