use crate::{Constant, Outcome, region_with, returning};
use codecache::{CodeCache, Config, Symbol, tools};
use std::sync::Arc;

#[test]
#[cfg_attr(windows, ignore = "Windows has neither of these tools")]
fn tools_are_told_the_name_of_a_body() -> Outcome {
    let directory = tempfile::tempdir()?;
    let mut config = Config::default();
    config.observers.push(Arc::new(tools::GdbJit::new()));
    config.observers.push(Arc::new(tools::JitDump::create(directory.path())?));
    config.debuggable = true; // Without this, a debugger cannot set breakpoints.
    let cache = CodeCache::new(config)?;

    let mut region = region_with(&cache, &returning(7))?;
    region.describe(Symbol::new("filter_17"));
    let function: Constant = cache.entry();
    // SAFETY: it is a move and a return.
    unsafe { cache.publish(&function, region) }?;
    drop((function, cache));
    let dump = std::fs::read(directory.path().join(format!("jit-{}.dump", std::process::id())))?;
    assert!(dump.windows(9).any(|name| name == b"filter_17"));
    Ok(())
}
