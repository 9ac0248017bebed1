//! The cache as an allocator: write a function, call it and free it.

use codecache::{CodeCache, Config};

/// `return 42`, in place of what your compiler would emit.
#[cfg(target_arch = "x86_64")]
const CODE: &[u8] = &[0xb8, 42, 0, 0, 0, 0xc3];
#[cfg(target_arch = "aarch64")]
const CODE: &[u8] = &[0x40, 0x05, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6];

fn main() -> Result<(), codecache::Error> {
    let cache = CodeCache::new(Config::default())?;
    let mut memory = cache.allocate(CODE.len())?;
    memory.write(0, CODE)?;
    // SAFETY: the code is a complete function of this type.
    let answer: extern "C" fn() -> u32 = unsafe { memory.finish() }?;

    assert_eq!(answer(), 42);
    cache.free(answer as *const u8)?; // Safe even while other threads are still inside it.
    Ok(())
}
