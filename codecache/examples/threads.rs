//! Replaces a function a thousand times while plain threads call it, in a cache that holds 128.

use std::thread;

use codecache::{CodeCache, Config, Error};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

const LAST: u32 = 1000;

/// Machine code for `fn() -> u32 { version }`.
fn compile(version: u32) -> Vec<u8> {
    let mut code = SimpleAssembler::new();
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64; mov eax, version as i32; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64; movz w0, version; ret);
    code.finalize()
}

fn main() -> Result<(), Error> {
    let mut config = Config::default();
    config.capacity = 4096;
    let cache = CodeCache::new(config)?;
    let function = cache.entry::<extern "C" fn() -> u32>();

    thread::scope(|scope| {
        let callers = [(); 3].map(|()| {
            scope.spawn(|| {
                cache.attach(|carrier| {
                    while function.call(carrier, ()) != Some(LAST) {
                        // A cycle waits until each attached thread has come by here.
                        carrier.safepoint();
                    }
                })
            })
        });
        for version in 1..=LAST {
            let code = compile(version);
            // When the cache is full, this frees the versions that no thread is in.
            let mut region = cache.reserve(code.len(), 16)?;
            region.write(0, &code)?;
            // SAFETY: the code is a complete function of the entry's type.
            unsafe { cache.publish(&function, region) }?;
        }
        callers.into_iter().try_for_each(|caller| caller.join().expect("a caller panicked"))
    })?;

    // A thread that has not attached can call it too.
    assert_eq!(function.invoke(()), Some(LAST));

    cache.reclaim()?;
    let stats = cache.stats();
    println!("{} versions installed, {} freed", stats.installed, stats.freed);
    assert_eq!((stats.freed, function.versions()), (u64::from(LAST) - 1, 1));
    Ok(())
}
