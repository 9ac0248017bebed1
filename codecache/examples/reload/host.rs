//! The program that calls the library, and reloads it.

use crate::library::{Library, Pause, Work};
use codecache::{CodeCache, Config};
use corosensei::stack::{DefaultStack, Stack};
use corosensei::{Coroutine, Yielder};
use std::collections::{BTreeSet, VecDeque};
use std::ffi::{c_long, c_void};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst};
use std::{fs, mem, ptr, thread};

pub(crate) type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
pub(crate) type Unload = fn(&CodeCache, Library) -> Result;

const RELOADS: c_long = 1000;
const THREADS: usize = 2;
/// A fiber parks in each copy, and stays there for this many reloads.
const PARKED: usize = 20;

/// The one call that takes the place of `dlclose`.
pub(crate) fn unload_later(cache: &CodeCache, library: Library) -> Result {
    let (start, len) = (library.memory.start as *const u8, library.memory.len());
    cache.free_later(start, len, move || drop(library))?;
    Ok(())
}

/// The control.
pub(crate) fn unload_at_once(_: &CodeCache, library: Library) -> Result {
    drop(library);
    Ok(())
}

/// `work` in the newest copy.
static CURRENT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

fn call_current(pause: Pause, context: *mut c_void) -> c_long {
    // SAFETY: that is the function's type.
    let work = unsafe { mem::transmute::<*mut c_void, Work>(CURRENT.load(SeqCst)) };
    work(pause, context)
}

extern "C" fn yield_thread(_: *mut c_void) {
    thread::yield_now();
}

extern "C" fn yield_fiber(yielder: *mut c_void) {
    // SAFETY: the library passes on the pointer that the fiber gave it.
    unsafe { &*yielder.cast::<Yielder<(), ()>>() }.suspend(());
}

struct Fiber {
    coroutine: Coroutine<(), (), c_long>,
    stack: *const u8,
    version: c_long,
}

impl Fiber {
    fn parked_in_current(cache: &CodeCache, version: c_long) -> Result<Self> {
        let memory = DefaultStack::new(64 << 10)?;
        let (stack, len) =
            (memory.limit().get() as *const u8, memory.base().get() - memory.limit().get());
        // SAFETY: `finish` removes it before it is unmapped.
        unsafe { cache.add_fiber_stack(stack, len) }?;
        let mut coroutine = Coroutine::with_stack(memory, |yielder, ()| {
            call_current(yield_fiber, ptr::from_ref(yielder).cast_mut().cast())
        });
        assert_eq!(coroutine.resume(()).as_yield(), Some(()));
        Ok(Self { coroutine, stack, version })
    }

    fn finish(mut self, cache: &CodeCache) -> Result {
        assert_eq!(
            self.coroutine.resume(()).as_return(),
            Some(self.version),
            "it went on in another copy"
        );
        Ok(cache.remove_fiber_stack(self.stack)?)
    }
}

/// Gives the most copies that were mapped at once.
fn reload(cache: &CodeCache, plugin: &Path, mut current: Library, unload: Unload) -> Result<usize> {
    let (mut fibers, mut most) = (VecDeque::new(), 0);
    for version in 1..=RELOADS {
        fibers.push_back(Fiber::parked_in_current(cache, version - 1)?);
        let old = mem::replace(&mut current, Library::load(plugin, version)?);
        CURRENT.store(current.symbol(c"work"), SeqCst);
        unload(cache, old)?;
        if fibers.len() > PARKED {
            fibers.pop_front().map_or(Ok(()), |fiber| fiber.finish(cache))?;
        }
        if version % 50 == 0 {
            most = most.max(mapped_copies()?.len());
        }
    }
    fibers.into_iter().try_for_each(|fiber| fiber.finish(cache))?;
    // The threads are still calling this one.
    mem::forget(current);
    Ok(most)
}

/// Their versions, as the kernel has them.
fn mapped_copies() -> Result<BTreeSet<c_long>> {
    let version = |line: &str| line.rsplit_once("/copy-")?.1.split_once(".so")?.0.parse().ok();
    Ok(fs::read_to_string("/proc/self/maps")?.lines().filter_map(version).collect())
}

pub(crate) fn run(folder: &Path, unload: Unload) -> Result {
    let (source, plugin) = (folder.join("plugin.c"), folder.join("plugin.so"));
    fs::write(&source, include_str!("plugin.c"))?;
    let built = Command::new("cc")
        .args(["-O2", "-shared", "-fPIC", "-o"])
        .args([&plugin, &source])
        .status()?;
    assert!(built.success(), "cc could not build the library");

    let (cache, is_over) = (CodeCache::new(Config::default())?, AtomicBool::new(false));
    let reload_under_threads = || {
        let first = Library::load(&plugin, 0)?;
        CURRENT.store(first.symbol(c"work"), SeqCst);
        thread::scope(|scope| {
            let keep_calling = || {
                while !is_over.load(SeqCst) {
                    assert!(call_current(yield_thread, ptr::null_mut()) >= 0);
                }
            };
            let callers = [(); THREADS].map(|()| scope.spawn(keep_calling));
            let most = scope.spawn(|| reload(&cache, &plugin, first, unload)).join();
            is_over.store(true, SeqCst);
            callers.into_iter().for_each(|caller| caller.join().unwrap());
            most.unwrap()
        })
    };
    // On a thread of its own, whose end takes away every stale copy of an address.
    let most = thread::scope(|scope| scope.spawn(reload_under_threads).join().unwrap())?;
    cache.reclaim()?;
    let left = mapped_copies()?;
    println!(
        "{RELOADS} reloads left the copies {left:?} mapped, and at most {most} were seen at once"
    );
    assert_eq!(left, BTreeSet::from([RELOADS]));
    Ok(())
}
