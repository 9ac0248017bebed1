//! The cache as an allocator: write a function, call it and free it.

fn main() -> Result<(), codecache::Error> {
    #[cfg(target_arch = "aarch64")]
    let code = [0x40, 0x05, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6];
    #[cfg(target_arch = "x86_64")]
    let code = [0xb8, 42, 0, 0, 0, 0xc3]; // From your compiler: `return 42` on x86-64.

    let cache = codecache::CodeCache::new(Default::default())?;
    let mut region = cache.allocate(code.len())?;
    region.write(0, &code)?;
    // SAFETY: the code is a complete function of this type, and we keep the tutorial's three duties.
    let answer: extern "C" fn() -> u32 = unsafe { region.finish() }?;

    assert_eq!(answer(), 42);
    cache.free(answer)?; // Safe even while other threads are still inside it.
    Ok(())
}
