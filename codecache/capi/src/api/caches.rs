//! Caches, and their settings. docs/tuning.md explains them.

use super::observers::{Callbacks, exuvia_body_fn, exuvia_pause_fn, exuvia_phase_fn};
use super::prelude::*;
use crate::status::exuvia_status::{EXUVIA_BAD_STATE, EXUVIA_SYSTEM};
use crate::tools::Tools;
use codecache::{CodeCache, Config, Reclaimer, Walker};
use stackwalk::Interrupts;
use stackwalk::signal::{self, Signal};
use std::any::Any;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::Duration;

/// A bounded store of machine code.
pub struct exuvia_cache {
    /// Shared with the threads that are inside it.
    pub(super) cache: Arc<CodeCache>,
    /// Its `Tools`, if it had settings. With that type, freeing any cache would link their destructors.
    tools: Box<dyn Any + Send + Sync>,
}

type WithSettings = unsafe fn(*const exuvia_config) -> Result<exuvia_cache>;

/// Null until `exuvia_config_init` has been called. So a program that has no settings links none of the tools and features
/// that they can ask for. Relaxed: whoever passes settings has seen them initialised.
static WITH_SETTINGS: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

impl exuvia_cache {
    /// # Safety
    /// `config` is null, or settings that have been initialised, with C strings in them.
    unsafe fn new(config: *const exuvia_config) -> Result<Self> {
        if config.is_null() {
            return Ok(Self {
                cache: Arc::new(CodeCache::with_default_config()?),
                tools: Box::new(()),
            });
        }
        // SAFETY: it is null, or what `exuvia_config_init` has stored.
        let make = unsafe {
            std::mem::transmute::<*mut (), Option<WithSettings>>(WITH_SETTINGS.load(Relaxed))
        };
        let make =
            make.ok_or_else(|| bad_argument("initialise settings with exuvia_config_init"))?;
        // SAFETY: the contracts are the same.
        unsafe { make(config) }
    }

    /// # Safety
    /// As for `new`.
    unsafe fn with_settings(config: *const exuvia_config) -> Result<Self> {
        // SAFETY: the caller has promised that.
        let (settings, directory, path) = unsafe {
            let settings = read_sized(config)?;
            let directory = text(settings.jitdump_directory, "jitdump_directory")?;
            let path = text(settings.trace_path, "trace_path")?;
            (settings, directory, path)
        };
        let mut config = settings.translate()?;
        let tools = Tools::start(settings.gdb, directory, path, &mut config)?;
        Ok(Self { cache: Arc::new(CodeCache::new(config)?), tools: Box::new(tools) })
    }

    fn with_tools(&self, work: impl FnOnce(&Tools) -> Result) -> Result {
        work(self.tools.downcast_ref().unwrap_or(&Tools::default()))
    }
}

impl Object for exuvia_cache {
    const KIND: Kind = Kind::Cache;
}

/// Walks only the stacks that have run since the last cycle, while the threads go on. The default.
pub const EXUVIA_RECLAIM_CONCURRENT: u32 = 0;
/// Stops every thread, and walks every stack.
pub const EXUVIA_RECLAIM_STOP_THE_WORLD: u32 = 1;
/// Frees nothing.
pub const EXUVIA_RECLAIM_OFF: u32 = 2;

/// Any live stack word or register that points into a body keeps it. The default.
pub const EXUVIA_WALKER_CONSERVATIVE: u32 = 0;
/// Only such a word in a frame that is younger than an exuvia_hold does. Compiled code runs nowhere else.
pub const EXUVIA_WALKER_BRACKETED: u32 = 1;
/// Only frames do. Compiled code keeps frame pointers, and each call out that may reach a safepoint pushes an anchor.
pub const EXUVIA_WALKER_PRECISE: u32 = 2;

/// Keeps the body at `address` through this cycle.
pub type exuvia_keep_fn = extern "C" fn(keeper: *mut c_void, address: usize);

/// Calls `keep(keeper, address)` for each address of code in your heap, as a cycle begins, on that cycle's thread.
pub type exuvia_code_roots_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, keep: exuvia_keep_fn, keeper: *mut c_void)>;

/// Begin with exuvia_config_init. A later version may add fields at the end.
#[repr(C)]
pub struct exuvia_config {
    /// Set by exuvia_config_init.
    pub size: size_t,
    /// The most bytes of code at once, from 1 KiB to 1 GiB. 64 MiB by default.
    pub capacity: size_t,
    /// A cycle is due once this many bytes have been retired. 1 MiB by default, and SIZE_MAX for never.
    pub threshold: size_t,
    /// How long a thread may take to reach a safepoint before a cycle or a scan gives up. Five seconds by default.
    pub deadline_ns: u64,
    /// An EXUVIA_RECLAIM_ value.
    pub reclaimer: u32,
    /// An EXUVIA_WALKER_ value.
    pub walker: u32,
    /// With `interrupts`, how long a thread has to reach a safepoint by itself. 10 ms by default.
    pub patience_ns: u64,
    /// With `interrupts`, the signal to use, or zero for SIGURG.
    pub signal: c_int,
    /// Interrupts a thread that reaches no safepoint. On Linux this installs a signal handler, for the life of the process.
    pub interrupts: bool,
    /// Lets a full cache invalidate the bodies that only parked frames hold.
    pub evict_parked: bool,
    /// Lets exceptions and backtraces pass through each body whose symbol has an .eh_frame, or functions. On by default.
    pub unwindable: bool,
    /// Whether a forked child gets the code, and goes on with the cache. On by default.
    pub inheritable: bool,
    /// Lets a debugger set breakpoints in the code. Installing is slower. Linux only, as are the next two.
    pub debuggable: bool,
    /// Shows each body that has a symbol to gdb and lldb.
    pub gdb: bool,
    /// Where to write jit-PID.dump for perf, or null. One cache of a process can.
    pub jitdump_directory: *const c_char,
    /// A file for a Perfetto timeline, or null. It is written by a thread of its own.
    pub trace_path: *const c_char,
    /// A cache whose threads and stacks this one shares, or null.
    pub share_with: Handle<exuvia_cache>,
    /// The first argument of the callbacks below, each of which may be null.
    pub data: *mut c_void,
    pub code_roots: exuvia_code_roots_fn,
    /// Called before any entry leads to the body.
    pub on_install: exuvia_body_fn,
    /// Called while its code is still intact.
    pub on_free: exuvia_body_fn,
    pub on_phase: exuvia_phase_fn,
    pub on_pause: exuvia_pause_fn,
    /// While a caller waits for a cycle, a thread that takes longer than this to answer then sleeps briefly, to leave its
    /// core to the others; in a crowd, all do. 20 microseconds by default, and UINT64_MAX for never.
    pub make_way_after_ns: u64,
    /// With the precise walker, keeps the code of each call that reaches a safepoint with no anchor, and names that call on
    /// standard error. On by default in a debug build of the library.
    pub check_anchors: bool,
}

impl Default for exuvia_config {
    fn default() -> Self {
        let config = Config::default();
        Self {
            size: size_of::<Self>(),
            capacity: config.capacity,
            threshold: config.threshold.unwrap_or(usize::MAX),
            deadline_ns: config.deadline.as_nanos() as u64,
            reclaimer: EXUVIA_RECLAIM_CONCURRENT,
            walker: EXUVIA_WALKER_CONSERVATIVE,
            patience_ns: Interrupts::DEFAULT_PATIENCE.as_nanos() as u64,
            signal: 0,
            interrupts: true,
            evict_parked: false,
            unwindable: config.unwindable,
            inheritable: config.inheritable,
            debuggable: false,
            gdb: false,
            jitdump_directory: ptr::null(),
            trace_path: ptr::null(),
            share_with: Handle::NULL,
            data: ptr::null_mut(),
            code_roots: None,
            on_install: None,
            on_free: None,
            on_phase: None,
            on_pause: None,
            make_way_after_ns: config.make_way_after.map_or(u64::MAX, |it| it.as_nanos() as u64),
            check_anchors: config.check_anchors,
        }
    }
}

impl exuvia_config {
    /// All but the tools.
    fn translate(&self) -> Result<Config> {
        let mut config = Config::default();
        if !(Config::MIN_CAPACITY..=Config::MAX_CAPACITY).contains(&self.capacity) {
            // Here too, so that no tool has emptied its file by then.
            return Err(codecache::Error::Capacity(self.capacity).into());
        }
        (config.capacity, config.deadline) =
            (self.capacity, Duration::from_nanos(self.deadline_ns));
        config.threshold = Some(self.threshold).filter(|&bytes| bytes != usize::MAX);
        config.make_way_after =
            Some(self.make_way_after_ns).filter(|&ns| ns != u64::MAX).map(Duration::from_nanos);
        config.reclaimer = match self.reclaimer {
            EXUVIA_RECLAIM_CONCURRENT => Reclaimer::Concurrent,
            EXUVIA_RECLAIM_STOP_THE_WORLD => Reclaimer::StopTheWorld,
            EXUVIA_RECLAIM_OFF => Reclaimer::Off,
            other => return Err(bad_argument(format_args!("there is no reclaimer {other}"))),
        };
        config.walker = match self.walker {
            EXUVIA_WALKER_CONSERVATIVE => Walker::Conservative,
            EXUVIA_WALKER_BRACKETED => Walker::Bracketed,
            EXUVIA_WALKER_PRECISE => Walker::Precise,
            other => return Err(bad_argument(format_args!("there is no walker {other}"))),
        };
        config.check_anchors = self.check_anchors;
        (config.evict_parked, config.unwindable) = (self.evict_parked, self.unwindable);
        (config.inheritable, config.debuggable) = (self.inheritable, self.debuggable);
        if !self.share_with.is_null() {
            config.registry = Some(self.share_with.get()?.cache.registry().clone());
        }
        config.interrupts = self.interrupts.then(|| self.install_handler()).transpose()?;

        let (data, &Self { on_install, on_free, on_phase, on_pause, .. }) =
            (Data::new(self.data), self);
        let callbacks = Callbacks { data, on_install, on_free, on_phase, on_pause };
        if callbacks.has_any() {
            config.observers.push(Arc::new(callbacks));
        }
        if let Some(hook) = self.code_roots {
            config.code_roots = Some(Arc::new(move |mut keeper: &mut dyn FnMut(CodeAddr)| {
                in_host(|| hook(data.get(), keep, (&raw mut keeper).cast()));
            }));
        }
        Ok(config)
    }

    fn install_handler(&self) -> Result<Interrupts> {
        let signal =
            if self.signal == 0 { Ok(Signal::deferred()) } else { Signal::install(self.signal) };
        let mut interrupts = Interrupts::new(signal.map_err(|error| match error {
            signal::Error::Os { .. } => fail(EXUVIA_SYSTEM, error),
            _ => bad_argument(error),
        })?);
        interrupts.patience = Duration::from_nanos(self.patience_ns);
        Ok(interrupts)
    }
}

extern "C" fn keep(keeper: *mut c_void, address: usize) {
    let _ours = tsan::InLibrary::running();
    // SAFETY: the hook passes back what it was given, before it returns.
    unsafe { (*keeper.cast::<&mut dyn FnMut(CodeAddr)>())(CodeAddr(address)) }
}

/// Fills `config` with the defaults. `size` is its sizeof.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_config_init(
    config: *mut exuvia_config,
    size: size_t,
) -> exuvia_status {
    // Or the optimiser sees that it is the only value, and has `new` call it by name.
    let make = std::hint::black_box(exuvia_cache::with_settings as WithSettings);
    WITH_SETTINGS.store(make as *mut (), Relaxed);
    // SAFETY: the header asks for that many bytes.
    guard(|| unsafe { write_sized(config, size, exuvia_config { size, ..Default::default() }) })
}

/// Makes a cache. `config` may be null for the defaults, and is not kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_cache_new(
    config: *const exuvia_config,
    cache: Out<Handle<exuvia_cache>>,
) -> exuvia_status {
    // SAFETY: the header asks for such settings.
    guard(|| cache.make(|| unsafe { exuvia_cache::new(config) }))
}

/// The handle of the default cache, or zero. It has no lock, which a fork could leave held.
static DEFAULT: AtomicUsize = AtomicUsize::new(0);

/// Gives the one cache that the adapters and their users share, which is never freed. The first call makes it, with `config`
/// or with null for the defaults. Settings in a later call give EXUVIA_BAD_STATE.
/// The cache belongs to one copy of Exuvia, so if several modules of a process use it, link them all to the shared library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_default_cache(
    config: *const exuvia_config,
    cache: Out<Handle<exuvia_cache>>,
) -> exuvia_status {
    cache.set(Handle::NULL);
    // SAFETY: the header asks for such settings.
    guard(|| unsafe { make_default(config) }.map(|it| cache.set(it)))
}

/// # Safety
/// As for `exuvia_cache::new`.
unsafe fn make_default(config: *const exuvia_config) -> Result<Handle<exuvia_cache>> {
    // Both Acquires pair with the AcqRel, which publishes the cache.
    let mut number = DEFAULT.load(Acquire);
    if number == 0 {
        // SAFETY: the contracts are the same.
        let made = Handle::new(unsafe { exuvia_cache::new(config) }?)?;
        let Err(first) = DEFAULT.compare_exchange(0, made.number(), AcqRel, Acquire) else {
            return Ok(made);
        };
        made.free()?;
        number = first;
    }
    if !config.is_null() {
        return Err(fail(EXUVIA_BAD_STATE, "the default cache has been made already"));
    }
    Ok(Handle::from_number(number))
}

/// The process's default cache, which is made when it is first needed and is never freed. It aborts if the system refuses
/// the memory; exuvia_default_cache gives a status instead.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_default() -> Handle<exuvia_cache> {
    // SAFETY: there are no settings.
    crate::status::exuvia_check(guard(|| unsafe { make_default(std::ptr::null()) }.map(drop)));
    // Relaxed: `make_default` has acquired it.
    Handle::from_number(DEFAULT.load(Relaxed))
}

/// Frees the handle. The code is unmapped once every other handle that was made from it has been freed too, and every
/// attached thread has left it.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_cache_free(cache: Handle<exuvia_cache>) -> exuvia_status {
    guard(|| {
        if !cache.is_null() && cache.number() == DEFAULT.load(Acquire) {
            return Err(bad_argument("the default cache is never freed"));
        }
        cache.free()
    })
}

/// Shows a debugger the bodies that are waiting for their batch, and fails if the jitdump file has lost any.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_tools_flush(cache: Handle<exuvia_cache>) -> exuvia_status {
    guard(|| cache.get()?.with_tools(Tools::flush))
}

/// Completes the trace's file, and says whether it was written. Later events are left out.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_trace_finish(cache: Handle<exuvia_cache>) -> exuvia_status {
    guard(|| cache.get()?.with_tools(Tools::finish_trace))
}

/// Tells apart the caches that exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner(usize);

impl Owner {
    pub(super) fn of(cache: &CodeCache) -> Self {
        // Complemented, or a conservative walk would take it for a frame of the first body.
        Self(!cache.code_range().start.0)
    }

    pub(super) fn check(self, other: Self, what: &str) -> Result {
        (self == other)
            .then_some(())
            .ok_or_else(|| bad_argument(format_args!("{what} is of another cache")))
    }
}
