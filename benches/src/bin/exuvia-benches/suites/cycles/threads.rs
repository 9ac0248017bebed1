//! Cycles beside many threads that sleep. `peers/boehm_threads.c` has the same threads.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use codecache::{CodeCache, Config, Slice};
use exuvia_benches::{install, returning_code};

const STACK_SIZE: usize = 128 << 10;
/// What each thread has on its stack as it sleeps.
const FRAME_BYTES: usize = 8 << 10;
const CYCLES_ASLEEP: usize = 20;
const WAKINGS: usize = 3;
/// Long enough for every thread that was woken to be asleep again.
const TIME_TO_SETTLE: Duration = Duration::from_millis(20);
pub(super) const SLICE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Sleepers {
    /// They are attached, and blocked
    Attached,
    /// They tell the cache nothing, and the allocator's cycles find them
    Found,
}

pub(super) fn run(sleepers: Sleepers, count: usize) -> Result<()> {
    let cache = CodeCache::new(Config::default())?;
    let (entry, code) = (cache.entry(), returning_code(64));
    let retire_one = || -> Result<()> {
        if sleepers == Sleepers::Attached {
            install(&cache, &entry, &code)?;
            entry.retire();
            return Ok(());
        }
        let mut region = cache.allocate(code.len())?;
        region.write(0, &code)?;
        // SAFETY: it is never called.
        Ok(cache.free(unsafe { region.finish::<*const u8>() }?)?)
    };
    let time_a_cycle = |name| -> Result<()> {
        retire_one()?;
        let began = Instant::now();
        cache.reclaim()?;
        println!("{name} {}", began.elapsed().as_nanos());
        Ok(())
    };

    let [all_asleep, woken] = [(); 2].map(|()| Barrier::new(count + 1));
    let sleep = || {
        for _ in 0..2 * WAKINGS {
            let frame = [1_u8; FRAME_BYTES];
            black_box(&frame);
            stackwalk::blocking(|| _ = [all_asleep.wait(), woken.wait()]);
        }
    };
    let once_asleep = |measure: &dyn Fn() -> Result<()>| {
        all_asleep.wait();
        thread::sleep(TIME_TO_SETTLE);
        let measured = measure();
        woken.wait();
        measured
    };
    let rounds: Vec<_> = thread::scope(|scope| {
        for _ in 0..count {
            let body = || match sleepers {
                Sleepers::Attached => cache.attach(|_| sleep()).expect("a thread can attach"),
                Sleepers::Found => sleep(),
            };
            let builder = thread::Builder::new().stack_size(STACK_SIZE);
            builder.spawn_scoped(scope, body).expect("a thread can start");
        }
        let whole_cycles = || {
            time_a_cycle("after_running_ns")?;
            (0..CYCLES_ASLEEP).try_for_each(|_| time_a_cycle("asleep_ns"))
        };
        let in_slices = || retire_one().and_then(|()| time_slices(&cache));
        (0..WAKINGS).flat_map(|_| [once_asleep(&whole_cycles), once_asleep(&in_slices)]).collect()
    });
    rounds.into_iter().collect::<Result<()>>()?;

    let stats = cache.stats();
    // A conservative walk may take a stale word for a frame.
    ensure!(stats.retired - stats.freed < 10, "{} of {} were freed", stats.freed, stats.retired);
    println!("{count}");
    Ok(())
}

fn time_slices(cache: &CodeCache) -> Result<()> {
    let mut longest = Duration::ZERO;
    loop {
        let began = Instant::now();
        let slice = cache.advance(SLICE)?;
        longest = longest.max(began.elapsed());
        if slice != Slice::Unfinished {
            println!("longest_slice_ns {}", longest.as_nanos());
            return Ok(());
        }
    }
}
