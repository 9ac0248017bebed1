//! The workload of `peers/asmjit_churn.cpp`: install 64 to 1,023 bytes, and once more than 10,000
//! bodies are live, free a random one. Both draw the same numbers, so both end with the same bytes.

use std::num::NonZero;
use std::time::Instant;

use anyhow::{Result, ensure};
use codecache::{CodeCache, Config, Entry};
use exuvia_benches::returning_code;

use crate::process::check;

const LIVE_BODIES: usize = 10_000;

#[derive(clap::Args)]
pub(crate) struct Options {
    bodies: NonZero<u64>,
    /// Publish under entries, so many at once, and do not use the cache as an allocator
    #[arg(long)]
    batch: Option<NonZero<u16>>,
    /// Run a cycle for each batch, and do not leave them to the default threshold
    #[arg(long, requires = "batch")]
    reclaim: bool,
    /// Keep another thread running meanwhile
    #[arg(long)]
    busy: bool,
}

/// The live bodies, each with its size.
struct Workload<T> {
    random: u64,
    live: Vec<(T, usize)>,
}

impl<T> Workload<T> {
    fn new() -> Self {
        Self { random: 1, live: Vec::new() }
    }

    fn next_size(&mut self) -> usize {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        64 + (self.random >> 33) as usize % 960
    }

    /// Gives the body to free in exchange.
    fn add(&mut self, body: T, size: usize) -> Option<T> {
        self.live.push((body, size));
        (self.live.len() > LIVE_BODIES)
            .then(|| self.live.swap_remove((self.random >> 20) as usize % self.live.len()).0)
    }

    fn live_bytes(&self) -> u64 {
        self.live.iter().map(|&(_, size)| size as u64).sum()
    }
}

pub(super) fn live_bytes_after(bodies: u64) -> u64 {
    let mut workload = Workload::new();
    for _ in 0..bodies {
        let size = workload.next_size();
        workload.add((), size);
    }
    workload.live_bytes()
}

pub(super) fn run(&Options { bodies, batch, reclaim, busy }: &Options) -> Result<()> {
    let (cache, bodies) = (CodeCache::new(Config::default())?, bodies.get());
    if busy {
        std::thread::spawn(|| {
            loop {
                std::hint::black_box(())
            }
        });
    }
    let began = Instant::now();
    let entries = batch.map_or(0, |size| LIVE_BODIES + usize::from(size.get()));
    let entries: Vec<_> = (0..entries).map(|_| cache.entry()).collect();
    let live_bytes = match batch {
        // As a carrier, so that each cycle has a stack to check.
        Some(size) => {
            cache.attach(|_| publish(&cache, &entries, bodies, size.get().into(), reclaim))??
        }
        None => allocate(&cache, bodies)?,
    };
    cache.reclaim()?;
    let took = began.elapsed();

    let stats = cache.stats();
    let held = stats.retired - stats.freed;
    ensure!(stats.installed == bodies, "{} of {bodies} bodies were installed", stats.installed);
    // A conservative walk may take a stale word for a frame.
    ensure!(held < 10, "{held} retired bodies were never freed");
    println!("body_ns {}", took.as_nanos() as f64 / bodies as f64);
    println!("resident_bytes {}", resident_bytes(&cache)?);
    println!("{live_bytes}");
    Ok(())
}

fn allocate(cache: &CodeCache, bodies: u64) -> Result<u64> {
    let (code, mut workload) = (returning_code(1024), Workload::new());
    for _ in 0..bodies {
        let size = workload.next_size();
        let mut region = cache.allocate(size)?;
        region.write(0, &code[..size])?;
        // SAFETY: the code returns at once.
        let function: *const u8 = unsafe { region.finish() }?;
        workload.add(function, size).map(|victim| cache.free(victim)).transpose()?;
    }
    Ok(workload.live_bytes())
}

fn publish(
    cache: &CodeCache,
    entries: &[Entry<extern "C" fn()>],
    bodies: u64,
    batch_size: usize,
    reclaim: bool,
) -> Result<u64> {
    let code = returning_code(1024);
    let mut workload = Workload::new();
    let mut vacant: Vec<_> = entries.iter().collect();
    let mut victims = Vec::new();
    for first in (0..bodies).step_by(batch_size) {
        let mut batch = cache.batch();
        for _ in (first..bodies).take(batch_size) {
            let entry = vacant.pop().expect("there are entries for the live bodies and a batch");
            let size = workload.next_size();
            victims.extend(workload.add(entry, size));
            let mut region = cache.reserve(size, 16)?;
            region.write(0, &code[..size])?;
            // SAFETY: the code returns at once.
            unsafe { batch.add(entry, region) };
        }
        batch.publish()?;
        for victim in &victims {
            victim.retire();
        }
        vacant.append(&mut victims);
        if reclaim {
            cache.reclaim()?;
        }
    }
    Ok(workload.live_bytes())
}

/// The code pages that exist, by the kernel's count and not the cache's.
fn resident_bytes(cache: &CodeCache) -> Result<usize> {
    // SAFETY: it only reads a constant of the process.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let code = cache.code_range();
    let (start, len) = (std::ptr::without_provenance_mut(code.start.0), code.end.0 - code.start.0);
    let mut pages = vec![0; len.div_ceil(page_size)];
    // SAFETY: `pages` has a byte for each page of the range.
    check("mincore", unsafe { libc::mincore(start, len, pages.as_mut_ptr()) }.into())?;
    Ok(pages.iter().filter(|&page| page & 1 == 1).count() * page_size)
}
