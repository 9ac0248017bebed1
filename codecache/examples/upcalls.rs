//! Compiled code calls `qsort`, which calls compiled code back, while both are redefined all the time.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use codecache::{CodeCache, Config, Entry, call, stackwalk};
use dynasmrt::{SimpleAssembler, dynasm};

type Numbers = [i32; 100];
type Native = extern "C" fn(&mut Numbers);

type Comparator = unsafe extern "C" fn(*const c_void, *const c_void) -> c_int;

unsafe extern "C" {
    fn qsort(start: *mut c_void, len: usize, size: usize, compare: Comparator);
}

/// `qsort` passes its comparator no context.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut config = Config::default();
    config.capacity = 1024;
    let cache = CodeCache::new(config).expect("a cache can be made");
    Runtime { sort: cache.entry(), compare: cache.entry(), cache }
});

struct Runtime {
    cache: CodeCache,
    /// Calls its second argument with its first.
    sort: Entry<extern "C" fn(&mut Numbers, Native)>,
    compare: Entry<unsafe extern "C" fn(*const i32, *const i32) -> c_int>,
}

impl Runtime {
    fn redefine(&self) -> Result<(), codecache::Error> {
        let (mut sort, mut compare) = (SimpleAssembler::new(), SimpleAssembler::new());
        #[cfg(windows)]
        {
            use dynasmrt::DynasmApi;
            dynasm!(sort; .arch x64; sub rsp, 40; call rdx; add rsp, 40; ret);
            dynasm!(compare; .arch x64; mov eax, [rcx]; sub eax, [rdx]; ret);
        }
        #[cfg(all(target_arch = "x86_64", not(windows)))]
        {
            dynasm!(sort; .arch x64; push rbp; call rsi; pop rbp; ret);
            dynasm!(compare; .arch x64; mov eax, [rdi]; sub eax, [rsi]; ret);
        }
        #[cfg(target_arch = "aarch64")]
        {
            dynasm!(sort; .arch aarch64; stp x29, x30, [sp, -16]!; blr x1; ldp x29, x30, [sp], 16; ret);
            dynasm!(compare; .arch aarch64; ldr w0, [x0]; ldr w1, [x1]; sub w0, w0, w1; ret);
        }
        for (entry, code) in [(self.sort.untyped(), sort), (self.compare.untyped(), compare)] {
            let code = code.finalize();
            // When the cache is full, this frees the versions that no thread is in.
            let mut region = self.cache.reserve(code.len(), 16)?;
            region.write(0, &code)?;
            // SAFETY: the code is a complete function of the entry's type.
            unsafe { self.cache.publish(&entry, region) }?;
        }
        Ok(())
    }
}

/// Native code may take any time, so it is called while blocked: no cycle waits for it.
extern "C" fn native_sort(numbers: &mut Numbers) {
    let (start, len) = (numbers.as_mut_ptr().cast(), numbers.len());
    // SAFETY: they describe the array, and the comparator takes its elements.
    stackwalk::blocking(|| unsafe { qsort(start, len, size_of::<i32>(), upcall) });
}

/// Attaching again is all that an upcall takes. The older frame of `sort` stays live.
unsafe extern "C" fn upcall(left: *const c_void, right: *const c_void) -> c_int {
    // SAFETY: `qsort` passes two elements of the array.
    let compare = |carrier| unsafe { call!(RUNTIME.compare, carrier, left.cast(), right.cast()) };
    RUNTIME.cache.attach(compare).expect("a blocked carrier can attach").expect("it has a body")
}

fn main() -> Result<(), Box<dyn Error>> {
    RUNTIME.redefine()?;
    let done = AtomicBool::new(false);
    let sorts = thread::scope(|scope| {
        let compiler = scope.spawn(|| {
            let outcome = (0..1000).try_for_each(|_| RUNTIME.redefine());
            done.store(true, Relaxed);
            outcome
        });
        let sorts = RUNTIME.cache.attach(|carrier| {
            let mut sorts = 0;
            while sorts == 0 || !done.load(Relaxed) {
                let mut numbers = std::array::from_fn(|index| (index as i32 * 37 + sorts) % 100);
                call!(RUNTIME.sort, carrier, &mut numbers, native_sort).expect("it has a body");
                assert!(numbers.into_iter().eq(0..100));
                sorts += 1;
            }
            sorts
        });
        compiler.join().expect("the compiler panicked").and(sorts)
    })?;

    RUNTIME.cache.reclaim()?;
    println!("{sorts} sorts, {} versions freed", RUNTIME.cache.stats().freed);
    assert_eq!(RUNTIME.cache.stats().freed, 2000, "only the current versions are left");
    Ok(())
}
