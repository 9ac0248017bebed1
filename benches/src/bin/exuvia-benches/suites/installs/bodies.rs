//! The memory that small bodies take beside their code, by the kernel's count.

use anyhow::{Context, Result, ensure};
use codecache::{CodeCache, Config, Entry};
use exuvia_benches::{install, returning_code};

const CODE_BYTES: usize = 96;

pub(super) fn run(bodies: usize, has_entries: bool) -> Result<()> {
    let (cache, code) = (CodeCache::new(Config::default())?, returning_code(CODE_BYTES));
    // A program keeps its functions' addresses with any allocator. Its entries do count.
    let mut functions = vec![std::ptr::dangling::<u8>(); if has_entries { 0 } else { bodies }];
    let before = private_bytes()?;

    let entries: Vec<Entry<_>> = (functions.len()..bodies).map(|_| cache.entry()).collect();
    entries.iter().try_for_each(|entry| install(&cache, entry, &code))?;
    for function in &mut functions {
        let mut region = cache.allocate(code.len())?;
        region.write(0, &code)?;
        // SAFETY: the code returns at once.
        *function = unsafe { region.finish() }?;
    }
    let (full, reported) = (private_bytes()? - before, cache.stats().metadata_bytes);

    drop(entries);
    functions.iter().try_for_each(|&function| cache.free(function))?;
    cache.reclaim()?;
    let (left, stats) = (private_bytes()?.saturating_sub(before), cache.stats());
    // A conservative walk may take a stale word for a frame.
    ensure!(stats.retired - stats.freed < 10, "{stats:?}");
    println!("body_bytes {}", full as f64 / bodies as f64);
    println!("reported_body_bytes {}", reported as f64 / bodies as f64);
    println!("full_bytes {full}\nleft_bytes {left}\n{}", stats.retired);
    Ok(())
}

/// What the process has resident, once `malloc` has given back what is free. Code lies in shared memory, and is left out.
fn private_bytes() -> Result<usize> {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
    // It counts the pages, where `status` has an estimate.
    let memory = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = memory.lines().find_map(|line| line.strip_prefix("Anonymous:"));
    let kib = line.and_then(|it| it.trim().strip_suffix(" kB")).context("no anonymous memory")?;
    Ok(kib.parse::<usize>()? << 10)
}
