//! The snippets of the how-to pages that no example shows. Each module is a page, and runs what that page says.

mod calls;
mod collectors;
mod continuations;
mod data;
mod debugging;
mod deoptimising;
mod fibers;
mod tuning;
mod walking;

use codecache::{CodeCache, Config, Entry, Error, Region, Walker};

type Outcome = Result<(), Box<dyn std::error::Error>>;
type Constant = Entry<extern "C" fn() -> u32>;

fn cache() -> Result<CodeCache, Error> {
    CodeCache::new(Config::default())
}

fn precise_cache() -> Result<CodeCache, Error> {
    let mut config = Config::default();
    config.walker = Walker::Precise;
    CodeCache::new(config)
}

/// Machine code that returns `value`.
fn returning(value: u16) -> Vec<u8> {
    #[cfg(target_arch = "x86_64")]
    let code = [&[0xb8][..], &u32::from(value).to_le_bytes(), &[0xc3]].concat();
    #[cfg(target_arch = "aarch64")]
    let code = [0x5280_0000 | u32::from(value) << 5, 0xd65f_03c0].map(u32::to_le_bytes).concat();
    code
}

/// A region that begins with `code`, and has spare bytes up to offset 64.
fn region_with(cache: &CodeCache, code: &[u8]) -> Result<Region, Error> {
    let mut region = cache.reserve(64, 16)?;
    region.write(0, code)?;
    Ok(region)
}

fn constant(cache: &CodeCache, value: u16) -> Result<Constant, Error> {
    let function = cache.entry();
    // SAFETY: it is a move and a return.
    unsafe { cache.publish(&function, region_with(cache, &returning(value))?) }?;
    Ok(function)
}

/// Machine code for address `start`, which calls `target` directly and returns its result.
fn calling(start: usize, target: usize) -> Vec<u8> {
    use testkit::host::code::{DIRECT_CALL, EPILOGUE, UP_TO_A_DIRECT_CALL};
    let distance = target.wrapping_sub(start + DIRECT_CALL) as u32;
    #[cfg(target_arch = "x86_64")]
    let operand = distance.wrapping_sub(5);
    #[cfg(target_arch = "aarch64")]
    let operand = 0x9400_0000 | (distance >> 2) & 0x03ff_ffff;
    let before = &UP_TO_A_DIRECT_CALL[..UP_TO_A_DIRECT_CALL.len() - 4];
    [before, &operand.to_le_bytes(), EPILOGUE].concat()
}
