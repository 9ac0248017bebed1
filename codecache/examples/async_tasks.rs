//! Tokio tasks that call compiled code, and keep one version of it across an `await`, while it is
//! redefined all the time.

use std::error::Error;

use codecache::{CodeCache, Config, Entry};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

const TASKS: usize = 20;
const LAST: u32 = 1000;

type Function = extern "C" fn() -> u32;

/// Publishes machine code for `fn() -> u32 { version }`.
fn define(
    cache: &CodeCache,
    function: &Entry<Function>,
    version: u32,
) -> Result<(), codecache::Error> {
    let mut code = SimpleAssembler::new();
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64; mov eax, version as i32; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64; movz w0, version; ret);
    let code = code.finalize();
    let mut region = cache.reserve(code.len(), 16)?;
    region.write(0, &code)?;
    // SAFETY: the code is a complete function of the entry's type.
    unsafe { cache.publish(function, region) }.map(drop)
}

/// A worker is a carrier only inside `attach`, whose closure cannot `await`. So a future that is not being
/// polled has no frame in the cache, and no cycle waits for a worker that is idle or busy elsewhere.
async fn follow(cache: CodeCache, function: Entry<Function>) -> Result<(), codecache::Error> {
    loop {
        // A pin is how a future keeps a body: it is `Send`, and goes when the future is dropped.
        let pin = function.pin().expect("it has a body");
        let call_pinned = |carrier| function.hold_pinned(carrier, &pin, |held| held.call(()));
        let before = cache.attach(call_pinned)?;
        tokio::task::yield_now().await;
        assert_eq!(cache.attach(call_pinned)?, before, "it is the same body, retired or not");

        let current = cache.attach(|carrier| function.call(carrier, ()))?;
        assert!(current >= before);
        if current == Some(LAST) {
            return Ok(());
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::default();
    config.capacity = 4096;
    let cache = CodeCache::new(config)?;
    let function = cache.entry();
    define(&cache, &function, 0)?;

    // Optional: it spares each `attach` from joining the registry.
    let (starting, stopping) = (cache.registry().clone(), cache.registry().clone());
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(3)
        .on_thread_start(move || starting.attach_thread().expect("a worker can attach"))
        .on_thread_stop(move || assert!(stopping.detach_thread()))
        .build()?;

    let tasks = [(); TASKS].map(|()| runtime.spawn(follow(cache.clone(), function.clone())));
    (1..=LAST).try_for_each(|version| define(&cache, &function, version))?;
    for task in tasks {
        runtime.block_on(task)??;
    }

    // The workers are still attached, and asleep.
    cache.reclaim()?;
    println!("{} versions freed", cache.stats().freed);
    assert_eq!((cache.stats().freed, cache.stats().failed_cycles), (LAST.into(), 0));
    Ok(())
}
