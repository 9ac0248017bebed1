//! The program of docs/tutorial.md. Each step has a function, which `main` calls in turn.

use codecache::stackwalk::{Stack, StackAddr, StackBounds};
use codecache::{Carrier, Entry, FiberStack, call};
use codecache::{CodeCache, Config, Error, OwnedFn};
use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, Yielder};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};
use std::cell::Cell;
use std::sync::{Arc, Barrier, Mutex};
use std::{ptr, thread};

/// Stands in for your compiler.
fn compile(version: u32) -> Vec<u8> {
    let mut code = SimpleAssembler::new();
    #[cfg(windows)]
    dynasm!(code; .arch x64; sub rsp, 40; call rcx; mov eax, version as i32; add rsp, 40; ret);
    #[cfg(all(target_arch = "x86_64", not(windows)))]
    dynasm!(code; .arch x64; push rbp; call rdi; mov eax, version as i32; pop rbp; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; stp x29, x30, [sp, -16]!; blr x0; movz w0, version; ldp x29, x30, [sp], 16; ret);
    code.finalize()
}

pub(crate) fn main() -> Result<(), Error> {
    let cache = allocate_and_free()?;
    let jit = Arc::new(Jit { current: Mutex::new(install(&cache, 1)?), cache });
    replace_a_running_function(&jit)?;
    park_fibers_inside(&jit)?;
    cooperate()
}

// Step 1: allocate and free.

/// Compiled code calls the host function that it is given, and then returns its version.
type Compiled = extern "C" fn(host: extern "C" fn()) -> u32;

fn install(cache: &CodeCache, version: u32) -> Result<OwnedFn<Compiled>, Error> {
    let code: Vec<u8> = compile(version);
    // SAFETY: the code is a complete function of this type, and we keep the three duties.
    unsafe { OwnedFn::new_in(cache, &code) }
}

extern "C" fn do_nothing() {}

fn allocate_and_free() -> Result<CodeCache, Error> {
    let mut config = Config::default();
    config.capacity = 64 << 10; // Room for about 2,000 of our functions.
    let cache = CodeCache::new(config)?;
    for version in 1..=10_000 {
        let function = install(&cache, version)?;
        assert_eq!(function(do_nothing), version);
        drop(function);
    }
    assert!(cache.stats().freed > 7_900); // The rest wait for the next cycle.
    println!("{} functions have run in 64 KiB", cache.stats().installed);
    Ok(cache)
}

// Step 2: replace a running function.

struct Jit {
    cache: CodeCache,
    current: Mutex<OwnedFn<Compiled>>,
}

impl Jit {
    fn call(&self, host: extern "C" fn()) -> u32 {
        let function: Compiled = **self.current.lock().unwrap();
        function(host)
    }

    fn replace(&self, version: u32) -> Result<(), Error> {
        let new = install(&self.cache, version)?;
        *self.current.lock().unwrap() = new; // This drops the old one.
        Ok(())
    }
}

static MEETING: Barrier = Barrier::new(2);

extern "C" fn wait_for_main() {
    MEETING.wait();
    MEETING.wait();
}

fn replace_a_running_function(jit: &Arc<Jit>) -> Result<(), Error> {
    let shared = jit.clone();
    let caller = thread::spawn(move || shared.call(wait_for_main));
    MEETING.wait(); // The thread is now inside version 1.
    for version in 2..=10_000 {
        jit.replace(version)?;
    }
    MEETING.wait(); // Let it go on.
    println!("the thread returned from version {}", caller.join().unwrap());
    println!("a new call runs version {}", jit.call(do_nothing));
    Ok(())
}

// Step 3: park fibers inside.

thread_local! {
    /// That of the fiber which has started last. Each fiber here parks only once, before the next starts.
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

extern "C" fn park() {
    // SAFETY: the running fiber has just set it.
    unsafe { &*YIELDER.get() }.suspend(());
}

fn park_fibers_inside(jit: &Arc<Jit>) -> Result<(), Error> {
    let mut fibers = Vec::new();
    for version in 1..=10_000 {
        jit.replace(version)?;
        if version % 2_000 == 0 {
            let stack = FiberStack::new(&jit.cache, 256 << 10)?;
            let shared = jit.clone();
            let mut fiber = Coroutine::with_stack(stack, move |yielder, ()| {
                YIELDER.set(yielder);
                shared.call(park)
            });
            fiber.resume(()); // It parks inside this version.
            fibers.push(fiber);
        }
    }
    let versions = Vec::from_iter(fibers.iter_mut().filter_map(|it| it.resume(()).as_return()));
    println!("the fibers returned from versions {versions:?}");
    Ok(())
}

// Step 4: cooperate for speed.

fn publish(cache: &CodeCache, entry: &Entry<Compiled>, version: u32) -> Result<(), Error> {
    let code = compile(version);
    let mut region = cache.allocate(code.len())?;
    region.write(0, &code)?;
    // SAFETY: the code is a complete function of the entry's type, and we keep the contract.
    unsafe { cache.publish(entry, region) }?;
    Ok(())
}

extern "C" fn report_and_park() {
    Carrier::current().unwrap().suspending(|| park());
}

struct Fiber {
    /// Before the coroutine, so that the stack is unregistered before it is unmapped.
    stack: Stack,
    coroutine: Coroutine<(), (), Option<u32>>,
}

impl Fiber {
    fn new(cache: &CodeCache, entry: Entry<Compiled>) -> Result<Self, Error> {
        let memory = DefaultStack::new(256 << 10).expect("there is room for a stack");
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: `stack` is dropped before the memory is unmapped.
        let stack = unsafe { cache.registry().register_stack(StackBounds { low, high }) }?;
        let coroutine = Coroutine::with_stack(memory, move |yielder, ()| {
            YIELDER.set(yielder);
            call!(entry, Carrier::current().unwrap(), report_and_park)
        });
        Ok(Self { stack, coroutine })
    }

    fn resume(&mut self, carrier: Carrier) {
        // SAFETY: the fiber runs only here, and parks only inside `suspending`.
        let mounted = unsafe { carrier.mount(&mut self.stack) };
        let has_ended = self.coroutine.resume(()).as_return().is_some();
        if has_ended { mounted.finish() } else { mounted.unmount() }
    }
}

fn cooperate() -> Result<(), Error> {
    let cache = CodeCache::new(Config::default())?;
    let entry = cache.entry::<Compiled>();
    let mut fibers = Vec::new();
    for version in 1..=1_000 {
        publish(&cache, &entry, version)?;
        let mut fiber = Fiber::new(&cache, entry.clone())?;
        cache.attach(|carrier| fiber.resume(carrier))?; // It parks inside this version.
        fibers.push(fiber);
    }
    println!("the first cycle read {} stacks", cache.reclaim()?.stacks_walked);
    println!("the second cycle read {} stacks", cache.reclaim()?.stacks_walked);

    // Step 5: ask why code is still alive.

    let mut forgotten = fibers.remove(6);
    cache.attach(|carrier| fibers.iter_mut().for_each(|it| it.resume(carrier)))?;
    println!("{} versions were reclaimed", cache.reclaim()?.freed);
    for body in cache.retained()? {
        println!("{body}");
    }
    println!("the forgotten fiber has {}", forgotten.stack.id());
    cache.attach(|carrier| forgotten.resume(carrier))
}
