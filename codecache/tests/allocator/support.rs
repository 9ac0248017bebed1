//! Functions whose addresses the test's own stack never holds, since that would keep them.

pub(crate) use codecache::{CodeCache, Config, Error, stackwalk};
use corosensei::Coroutine;
use corosensei::stack::{DefaultStack, Stack};
use std::hint::black_box;
use std::sync::atomic::AtomicBool;
pub(crate) use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
pub(crate) use std::sync::{Arc, mpsc};
pub(crate) use std::thread;
pub(crate) use std::time::Duration;
use testkit::host::code;
pub(crate) use testkit::in_own_process;

pub(crate) fn cache_with(adjust: impl FnOnce(&mut Config)) -> CodeCache {
    let mut config = Config::default();
    (config.threshold, config.deadline) = (None, 20 * config.deadline);
    adjust(&mut config);
    CodeCache::new(config).unwrap()
}

pub(crate) fn cache() -> CodeCache {
    cache_with(|_| ())
}

/// Runs `work` on a new thread. The C library passes its stack on only to another of about that size.
pub(crate) fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    with_stack_of(192 << 10, work)
}

/// The same, on a stack that no function has been called or freed from.
pub(crate) fn on_clean_stack<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    with_stack_of(12 << 20, work)
}

fn with_stack_of<R: Send>(size: usize, work: impl FnOnce() -> R + Send) -> R {
    let builder = thread::Builder::new().stack_size(size);
    thread::scope(|scope| builder.spawn_scoped(scope, work).unwrap().join().unwrap())
}

pub(crate) fn wait_until(is_done: impl Fn() -> bool) {
    while !is_done() {
        thread::sleep(Duration::from_micros(200));
    }
}

/// Sets the byte that it is given to 1, and loops until that has changed. It has no frame.
#[cfg(target_arch = "x86_64")]
const SPIN: &[u8] =
    &[0xc6, code::ARGUMENTS[0], 1, 0x80, 0x38 | code::ARGUMENTS[0], 1, 0x74, 0xfb, 0xc3];
#[cfg(target_arch = "aarch64")]
const SPIN: &[u8] = &[
    0x21, 0x00, 0x80, 0x52, // mov w1, #1
    0x01, 0x00, 0x00, 0x39, // strb w1, [x0]
    0x01, 0x00, 0x40, 0x39, // ldrb w1, [x0]
    0x3f, 0x04, 0x00, 0x71, // cmp w1, #1
    0xc0, 0xff, 0xff, 0x54, // b.eq -8
    0xc0, 0x03, 0x5f, 0xd6, // ret
];

pub(crate) fn calling_back() -> Vec<u8> {
    [code::UP_TO_THE_CALL, code::EPILOGUE].concat()
}

/// Runs `work` under a frame of a function that is [`calling_back`].
pub(crate) fn call_back(function: usize, mut work: &mut dyn FnMut()) {
    extern "C" fn callback(work: &mut &mut dyn FnMut()) {
        work();
    }
    type CallingBack = extern "C" fn(&mut &mut dyn FnMut(), extern "C" fn(&mut &mut dyn FnMut()));
    // SAFETY: that is its type.
    #[allow(improper_ctypes_definitions)]
    let function = unsafe { std::mem::transmute::<usize, CallingBack>(function) };
    function(&mut work, callback);
}

#[derive(Clone)]
pub(crate) struct Function {
    complement: usize,
    is_reclaimed: Arc<AtomicBool>,
}

impl Function {
    pub(crate) fn calling_back(cache: &CodeCache) -> Self {
        Self::new(cache, &calling_back())
    }

    pub(crate) fn spinning(cache: &CodeCache) -> Self {
        Self::new(cache, SPIN)
    }

    fn new(cache: &CodeCache, code: &[u8]) -> Self {
        struct Notice(Arc<AtomicBool>);
        impl Drop for Notice {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        elsewhere(|| {
            // The first body's address is also the cache's, which any call may leave on a stack.
            let _first = cache.allocate(1).unwrap();
            let (mut region, is_reclaimed) = (cache.allocate(code.len()).unwrap(), Arc::default());
            region.write(0, code).unwrap();
            region.attach(Notice(Arc::clone(&is_reclaimed)));
            // SAFETY: the methods below call it as what it is.
            Self { complement: !unsafe { region.finish::<usize>() }.unwrap(), is_reclaimed }
        })
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        !black_box(self.complement)
    }

    #[cfg(all(unix, target_arch = "x86_64"))]
    pub(crate) fn complement(&self) -> usize {
        self.complement
    }

    #[inline(never)]
    pub(crate) fn inside(&self, mut work: impl FnMut()) {
        call_back(self.address(), &mut work);
    }

    #[inline(never)]
    pub(crate) fn spin(&self, flag: &AtomicU8) {
        // SAFETY: that is its type.
        unsafe { std::mem::transmute::<usize, extern "C" fn(&AtomicU8)>(self.address())(flag) }
    }

    pub(crate) fn free(&self, cache: &CodeCache) {
        elsewhere(|| cache.free(self.address() as *const u8).unwrap());
    }

    /// Runs two cycles, since the second may go by what the first has seen.
    pub(crate) fn survives(&self, cache: &CodeCache) -> bool {
        (0..2).for_each(|_| _ = on_clean_stack(|| cache.reclaim()).unwrap());
        !self.is_reclaimed()
    }

    pub(crate) fn is_reclaimed(&self) -> bool {
        self.is_reclaimed.load(SeqCst)
    }
}

/// A thread that waits in a place of the test's choosing until it is dropped.
pub(crate) struct Waiter(Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>);

impl Waiter {
    /// `work` is given the way to wait. It may lend that to a fiber, which must end before `work` does.
    pub(crate) fn new(work: impl FnOnce(&'static dyn Fn()) + Send + 'static) -> Self {
        let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel());
        let wait = move || _ = (arrive.send(()), released.recv());
        // SAFETY: no test keeps it beyond `work`.
        let run =
            move || work(unsafe { std::mem::transmute::<&dyn Fn(), &'static dyn Fn()>(&wait) });
        let thread = thread::Builder::new().name("waiter".into()).spawn(run);
        arrived.recv().unwrap();
        Self(Some((release, thread.unwrap())))
    }

    pub(crate) fn inside(function: &Function) -> Self {
        let function = function.clone();
        Self::new(move |wait| function.inside(wait))
    }

    /// Lets it go on to its next wait.
    pub(crate) fn step(&self) {
        self.0.as_ref().unwrap().0.send(()).unwrap();
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let (release, thread) = self.0.take().unwrap();
        drop(release);
        thread.join().unwrap();
    }
}

/// A corosensei coroutine, of whose switches the cache hears nothing.
pub(crate) struct Fiber(Box<dyn FnMut() -> bool>);

// SAFETY: the tests keep nothing of a thread's on one across a switch.
unsafe impl Send for Fiber {}

impl Fiber {
    /// With no cache, its stack is not added.
    pub(crate) fn new(cache: Option<&CodeCache>, work: impl FnOnce(&dyn Fn()) + 'static) -> Self {
        const SIZE: usize = 128 << 10;
        match cache {
            Some(cache) => Self::on(codecache::FiberStack::new(cache, SIZE).unwrap(), work),
            None => Self::on(DefaultStack::new(SIZE).unwrap(), work),
        }
    }

    pub(crate) fn on(stack: impl Stack + 'static, work: impl FnOnce(&dyn Fn()) + 'static) -> Self {
        let mut fiber = Coroutine::with_stack(stack, |yielder, ()| work(&|| yielder.suspend(())));
        Self(Box::new(move || fiber.done() || fiber.resume(()).as_return().is_some()))
    }

    /// Says whether it has ended.
    pub(crate) fn resume(&mut self) -> bool {
        self.0()
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        while !self.resume() {}
    }
}

#[cfg(unix)]
pub(crate) fn mask_all_signals(how: libc::c_int) {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        assert_eq!(libc::pthread_sigmask(how, &all, std::ptr::null_mut()), 0);
    }
}
