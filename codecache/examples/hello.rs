//! The cache as an allocator: write a function, call it and free it.

fn main() -> Result<(), codecache::Error> {
    #[cfg(target_arch = "aarch64")]
    let code = [0x40, 0x05, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6];
    #[cfg(target_arch = "x86_64")]
    let code = [0xb8, 42, 0, 0, 0, 0xc3]; // From your compiler: `return 42` on x86-64.

    // SAFETY: the code is a complete function of this type, and we keep the tutorial's three duties.
    let owner = unsafe { codecache::OwnedFn::<extern "C" fn() -> u32>::new(&code) }?;

    let answer = *owner; // A plain function pointer, whose calls need no guard.
    assert_eq!(answer(), 42);
    drop(owner); // This frees it, and is safe even while other threads are still inside.
    Ok(())
}
