//! The twin of `peers/c_api.c`.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use codecache::{Carrier, CodeCache, Config};
use exuvia_benches::{install, returning_code};
use stackwalk::{StackAddr, StackBounds};

const BATCH: usize = 256;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Step {
    Call,
    Mount,
    Install,
}

impl Step {
    pub(super) fn run(self, times: u64) -> Result<()> {
        let cache = CodeCache::new(Config::default())?;
        let repeat = match self {
            Self::Call => call,
            Self::Mount => mount,
            Self::Install => install_batches,
        };
        let began = Instant::now();
        let done = cache.attach(|carrier| repeat(&cache, carrier, times))??;
        println!("step_ns {}\n{done}", began.elapsed().as_nanos() as f64 / times as f64);
        Ok(())
    }
}

fn call(cache: &CodeCache, carrier: Carrier, times: u64) -> Result<u64> {
    let entry = cache.entry();
    install(cache, &entry, &returning_code(4))?;
    Ok((0..times).filter_map(|_| entry.call(carrier, ())).count() as u64)
}

/// The switch is left out, since it would cost both sides the same: a call that counts stands for it.
fn mount(cache: &CodeCache, carrier: Carrier, times: u64) -> Result<u64> {
    extern "C" fn count(switches: &mut u64) {
        *switches += 1;
    }
    let (memory, mut switches) = (vec![0_usize; 512], 0);
    let [low, high] =
        [0, memory.len()].map(|at| StackAddr(memory[at..].as_ptr().expose_provenance()));
    // SAFETY: the memory is dropped later.
    let mut stack = unsafe { cache.registry().register_stack(StackBounds { low, high }) }?;
    let switch = black_box(count as extern "C" fn(&mut u64));
    for _ in 0..times {
        // SAFETY: nothing runs on the stack, so it comes back with no frames above its top.
        unsafe {
            let mounted = carrier.mount(&mut stack);
            switch(&mut switches);
            mounted.unmount_at(high);
        }
    }
    Ok(switches)
}

fn install_batches(cache: &CodeCache, _: Carrier, times: u64) -> Result<u64> {
    let code = returning_code(256);
    let entries = Vec::from_iter((0..BATCH).map(|_| cache.entry::<extern "C" fn()>()));
    for _ in 0..times / BATCH as u64 {
        let mut batch = cache.batch();
        for entry in &entries {
            let mut region = cache.reserve(code.len(), 16)?;
            region.write(0, &code)?;
            // SAFETY: the code returns at once.
            unsafe { batch.add(entry, region) };
        }
        batch.publish()?;
    }
    Ok(cache.stats().installed)
}
