//! Parks raw corosensei coroutines inside retired code, under a scheduler of its own.

use std::collections::VecDeque;
use std::error::Error;

use codecache::stackwalk::{Stack, StackAddr, StackBounds};
use codecache::{Carrier, CodeCache, Config, Entry};
use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, Yielder};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

type Pause = extern "C" fn(*const Yielder<(), ()>);
type Function = extern "C" fn(*const Yielder<(), ()>, Pause) -> u32;

/// Machine code for `fn(yielder, pause) -> u32 { pause(yielder); version }`.
fn compile(version: u32) -> Vec<u8> {
    let mut code = SimpleAssembler::new();
    #[cfg(windows)]
    dynasm!(code; .arch x64; sub rsp, 40; call rdx; mov eax, version as i32; add rsp, 40; ret);
    #[cfg(all(target_arch = "x86_64", not(windows)))]
    dynasm!(code; .arch x64; push rbp; call rsi; mov eax, version as i32; pop rbp; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; stp x29, x30, [sp, -16]!; blr x1; movz w0, version; ldp x29, x30, [sp], 16; ret);
    code.finalize()
}

extern "C" fn pause(yielder: *const Yielder<(), ()>) {
    let carrier = Carrier::current().expect("tasks run on a carrier");
    // SAFETY: the code passes on the pointer that its task gave it.
    carrier.suspending(|| unsafe { &*yielder }.suspend(()));
}

struct Task {
    /// Before the coroutine, so that the stack is unregistered before it is unmapped.
    stack: Stack,
    coroutine: Coroutine<(), (), Option<u32>>,
}

impl Task {
    fn new(cache: &CodeCache, function: Entry<Function>) -> Result<Self, Box<dyn Error>> {
        let memory = DefaultStack::new(256 << 10)?;
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: the memory outlives the registration; see the order of the fields.
        let stack = unsafe { cache.registry().register_stack(StackBounds { low, high }) }?;
        let coroutine = Coroutine::with_stack(memory, move |yielder, ()| {
            function.call(Carrier::current()?, (yielder, pause))
        });
        Ok(Self { stack, coroutine })
    }

    /// Runs the task until it pauses or returns.
    fn step(&mut self, carrier: Carrier) -> Option<u32> {
        // SAFETY: the coroutine runs only here, and suspends only through `pause`.
        let mounted = unsafe { carrier.mount(&mut self.stack) };
        let result = self.coroutine.resume(()).as_return();
        if result.is_some() {
            mounted.finish()
        } else {
            mounted.unmount()
        }
        result.flatten()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let cache = CodeCache::new(Config::default())?;
    let function = cache.entry::<Function>();
    let mut queue = VecDeque::new();
    for version in 1..=10 {
        let code = compile(version);
        let mut region = cache.reserve(code.len(), 16)?;
        region.write(0, &code)?;
        // SAFETY: the code is a complete function of the entry's type.
        unsafe { cache.publish(&function, region) }?;
        let mut task = Task::new(&cache, function.clone())?;
        assert_eq!(cache.attach(|carrier| task.step(carrier))?, None);
        queue.push_back(task);
    }
    assert_eq!(cache.reclaim()?.freed, 0, "a task is parked in each version");
    println!("{}", cache.retained()?[0]);

    let mut results = Vec::new();
    while let Some(mut task) = queue.pop_front() {
        match cache.attach(|carrier| task.step(carrier))? {
            Some(version) => results.push(version),
            None => queue.push_back(task),
        }
    }
    println!("the tasks finished in versions {results:?}");
    assert_eq!(results, Vec::from_iter(1..=10));
    assert_eq!(cache.reclaim()?.freed, 9, "only the current version is left");
    Ok(())
}
