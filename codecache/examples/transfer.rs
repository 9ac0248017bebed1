//! A ring of fibers that switch straight to each other with `swapcontext`, from inside compiled code
//! that is redefined all the time.

#![cfg_attr(any(target_env = "musl", windows), allow(dead_code, unused_imports))]

use std::cell::{Cell, UnsafeCell};
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, ptr, thread};

use codecache::stackwalk::{Outgoing, Stack, StackAddr, StackBounds};
use codecache::{Carrier, CodeCache, Config, Entry};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

const FIBERS: usize = 8;
const VERSIONS: u32 = 1000;
const STACK_BYTES: usize = 256 << 10;

/// Calls its second argument with its first, and then returns its own version.
type Function = extern "C" fn(usize, extern "C" fn(usize)) -> u32;

fn define(
    cache: &CodeCache,
    function: &Entry<Function>,
    version: u32,
) -> Result<(), codecache::Error> {
    let mut code = SimpleAssembler::new();
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64; push rbp; call rsi; mov eax, version as i32; pop rbp; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; stp x29, x30, [sp, -16]!; blr x1; movz w0, version; ldp x29, x30, [sp], 16; ret);
    let code = code.finalize();
    let mut region = cache.reserve(code.len(), 16)?;
    region.write(0, &code)?;
    // SAFETY: the code is a complete function of the entry's type.
    unsafe { cache.publish(function, region) }.map(drop)
}

/// A fiber, or with no stack the thread itself.
struct Context {
    #[cfg(unix)]
    registers: UnsafeCell<libc::ucontext_t>,
    stack: UnsafeCell<Option<Stack>>,
    /// After the stack, which is unregistered first.
    memory: Vec<u128>,
}

struct Ring<'a> {
    cache: &'a CodeCache,
    function: &'a Entry<Function>,
    compiled: &'a AtomicBool,
    /// The fibers, and then the thread.
    contexts: Vec<Context>,
    current: Cell<usize>,
    /// Whether this is the last time round.
    is_ending: Cell<bool>,
    calls: Cell<u64>,
}

thread_local!(static RING: Cell<*const ()> = const { Cell::new(ptr::null()) });

fn ring<'a>() -> &'a Ring<'a> {
    // SAFETY: it is set for as long as the fibers run.
    unsafe { &*RING.get().cast() }
}

#[cfg(not(any(target_env = "musl", windows)))]
impl Ring<'_> {
    fn transfer(&self, to: usize, outgoing: Outgoing) {
        let from = self.current.replace(to);
        // SAFETY: both contexts are whole, and whichever one goes on calls `arrive` first.
        unsafe {
            self.cache.registry().before_switch(outgoing);
            libc::swapcontext(
                self.contexts[from].registers.get(),
                self.contexts[to].registers.get(),
            );
        }
        self.arrive();
    }

    fn arrive(&self) {
        let stack = self.contexts[self.current.get()].stack.get();
        // SAFETY: we are on that stack, and only it uses its handle.
        unsafe { self.cache.registry().after_switch((*stack).as_mut()) };
    }
}

#[cfg(not(any(target_env = "musl", windows)))]
extern "C" fn pass_on(fiber: usize) {
    ring().transfer((fiber + 1) % FIBERS, Outgoing::Parks);
}

#[cfg(not(any(target_env = "musl", windows)))]
extern "C" fn fiber_main() {
    let ring = ring();
    ring.arrive();
    let (me, mut last_version) = (ring.current.get(), 0);
    while !ring.is_ending.get() {
        let carrier = Carrier::current().expect("the thread is attached");
        let version = ring.function.call(carrier, (me, pass_on)).expect("it has a body");
        assert!((last_version..=VERSIONS).contains(&version));
        last_version = version;
        ring.calls.update(|calls| calls + 1);
        if me == 0 {
            ring.is_ending.set(ring.compiled.load(Relaxed));
        }
    }
    ring.transfer(me + 1, Outgoing::Ends);
}

#[cfg(not(any(target_env = "musl", windows)))]
fn run_ring(
    cache: &CodeCache,
    function: &Entry<Function>,
    compiled: &AtomicBool,
) -> Result<u64, codecache::Error> {
    // SAFETY: all zeros is a valid context.
    let registers = || UnsafeCell::new(unsafe { mem::zeroed() });
    let context = |_| Context {
        registers: registers(),
        stack: None.into(),
        memory: vec![0; STACK_BYTES / 16],
    };
    let mut contexts = Vec::from_iter((0..=FIBERS).map(context));
    for Context { registers, stack, memory } in &mut contexts[..FIBERS] {
        let (registers, low) = (registers.get_mut(), memory.as_mut_ptr());
        let bounds = StackBounds {
            low: StackAddr(low as usize),
            high: StackAddr(low as usize + STACK_BYTES),
        };
        // SAFETY: the memory outlives the registration, and the context does not move.
        unsafe {
            *stack.get_mut() = Some(cache.registry().register_stack(bounds)?);
            libc::getcontext(registers);
            (registers.uc_stack.ss_sp, registers.uc_stack.ss_size) = (low.cast(), STACK_BYTES);
            libc::makecontext(registers, fiber_main, 0);
        }
    }
    let (current, is_ending, calls) = (FIBERS.into(), false.into(), 0.into());
    let ring = Ring { cache, function, compiled, contexts, current, is_ending, calls };
    RING.set(ptr::from_ref(&ring).cast());
    cache.attach(|_| ring.transfer(0, Outgoing::Parks))?;
    Ok(ring.calls.get())
}

#[cfg(any(target_env = "musl", windows))]
fn main() {
    println!("skipped: this system has no `swapcontext`");
}

#[cfg(not(any(target_env = "musl", windows)))]
fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::default();
    config.capacity = 4096;
    let cache = CodeCache::new(config)?;
    let (function, compiled) = (cache.entry(), AtomicBool::new(false));
    define(&cache, &function, 0)?;

    let calls = thread::scope(|scope| {
        let ring = scope.spawn(|| run_ring(&cache, &function, &compiled));
        let outcome = (1..=VERSIONS).try_for_each(|version| define(&cache, &function, version));
        compiled.store(true, Relaxed);
        outcome.and(ring.join().expect("a fiber panicked"))
    })?;

    cache.reclaim()?;
    println!("{calls} calls, {} versions freed", cache.stats().freed);
    assert!(calls >= FIBERS as u64);
    assert_eq!((cache.stats().freed, function.versions()), (VERSIONS.into(), 1));
    Ok(())
}
