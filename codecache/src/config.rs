//! How a cache is set up.

use crate::observer::Observer;
use stackwalk::signal::Signal;
use stackwalk::sync::IS_MODEL;
use stackwalk::{CodeAddr, Interrupts, Registry, WalkOptions, Walker};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// How retired code is found to be dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reclaimer {
    /// Handshakes with each carrier, and walks only the stacks that have run since the last cycle.
    #[default]
    Concurrent,
    /// Stops all carriers and walks every stack.
    StopTheWorld,
    /// Never frees or evicts anything.
    Off,
}

/// Passes each code address in a runtime's heap to the function that it is given.
pub type CodeRoots = dyn Fn(&mut dyn FnMut(CodeAddr)) + Send + Sync;

/// How a cache is set up. Start from the default, and set fields:
///
/// ```
/// let mut config = codecache::Config::default();
/// config.capacity = 1 << 20;
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The most bytes of code held at once, current and retired together. 64 MiB by default. It is
    /// only address space until code is written.
    pub capacity: usize,
    /// How retired code is found to be dead.
    pub reclaimer: Reclaimer,
    /// How frames are found on a stack.
    pub walker: Walker,
    /// With [`Walker::Precise`], whether cycles also look for calls that have reached a safepoint with no anchor. The
    /// code of such a call is kept, and the call is named on standard error and in
    /// [`missing_anchors`](crate::CodeCache::missing_anchors). Each walk then costs what a conservative one does. It is
    /// on by default in a debug build.
    pub check_anchors: bool,
    /// A cycle is due once this many bytes have been retired since the last began. If as many are left over from earlier
    /// ones, it is also due once this many have been reserved. A [`Background`](crate::Background) thread runs it, or else
    /// the next [`reserve`](crate::CodeCache::reserve), which does not wait for a slow carrier. 1 MiB by default. With
    /// `None`, only a cache that is short of room starts a cycle unasked.
    ///
    /// `reserve` waits 200 µs for the carriers, and until a later call ends that cycle, each mount costs one atomic
    /// operation more. Under [`Reclaimer::StopTheWorld`] it waits 20 ms, and then gives up.
    pub threshold: Option<usize>,
    /// Lets a full cache [invalidate](crate::CodeCache::invalidate) the retired and evictable bodies that only
    /// parked frames hold, if those frames can [land](crate::Landing). Off by default.
    pub evict_parked: bool,
    /// How long a carrier may take to answer before a cycle gives up and frees nothing. It is also the
    /// [deadline](Registry::deadline) of a registry that the cache makes, which other walks and scans inherit.
    pub deadline: Duration,
    /// While [`reclaim`](crate::CodeCache::reclaim) or a full cache waits for a cycle, a carrier that takes longer than
    /// this to answer [makes way](WalkOptions::make_way_after) for it. If over two are running for each core, all do so
    /// at once. 20 µs by default. With `None` none does, and such a cycle may wait a time slice for each.
    pub make_way_after: Option<Duration>,
    /// Lets a cycle reach, by signal, a carrier that comes to no safepoint. It is on by default, and the handler is
    /// installed when a thread first has to be interrupted. With `None` such a carrier fails the cycle at the deadline.
    ///
    /// An address that host code has loaded through the library is kept until the interrupted thread's next safepoint. One
    /// that machine code has disguised, or has put on the heap, is not seen, and needs a hold or a pin.
    pub interrupts: Option<Interrupts>,
    /// Keeps code in private memory, written through `/proc/thread-self/mem`, so that a debugger can set
    /// breakpoints in it. Installing is slower, and needs `membarrier`. On Windows it is an error.
    pub debuggable: bool,
    /// Whether panics and exceptions pass through each body that has [`Symbol::eh_frame`](crate::Symbol::eh_frame), or
    /// on Windows a [function table](crate::Symbol::function_table). On by default, and free until such a body is
    /// published. The host functions on both sides must be `extern "C-unwind"`.
    ///
    /// Turn it off if that information is only for debuggers, and avoid these costs:
    ///
    /// | unwinder | an install or a free takes | each frame of a panic takes | memory |
    /// | --- | --- | --- | --- |
    /// | libgcc | time in proportion to the body's length | a search among about 100 ranges for 64 MiB of code, and then a binary search | about 3 bytes for each byte of the cache that has ever been used |
    /// | LLVM's libunwind, which Rust links on musl | for a free, a search among all bodies | if the frame is compiled, a search among all bodies | a few words for each body |
    ///
    /// Before version 13, libgcc takes one lock for each frame that any thread unwinds, once it has been told of a body. If
    /// another thread was unwinding at a `fork`, the child may wait for ever when it panics, or when it publishes a body
    /// with an `.eh_frame`.
    pub unwindable: bool,
    /// Who hears of installs, frees, cycles and pauses.
    pub observers: Vec<Arc<dyn Observer>>,
    /// A registry to share with other caches, so that a thread attaches, and a coroutine reports a
    /// switch, once for them all. Their cycles take turns, and their observers hear of each other's
    /// pauses. With `None`, the default, the cache makes its own.
    pub registry: Option<Registry>,
    /// Whether a forked child gets the code, and goes on with this cache. On by default. From the fork on, neither
    /// process can change the other's code. A process that forks keeps a second copy of it, which each `fork` brings up
    /// to date. With `false` there is no such copy, and the child has none of the code.
    ///
    /// Children share the copy's pages, until one first publishes, patches or frees, and so makes its own. In the cases
    /// below, a child can neither publish nor reclaim, and gets an error that says why. It can always drop what it has
    /// inherited, call `exec`, or make a new cache.
    ///
    /// | the fork | the inherited code |
    /// | --- | --- |
    /// | came from an observer or a walk's visitor, or waited in vain for one or for a cycle to end | still runs |
    /// | could not map the copy, or this setting is off | is gone: `Entry::call` gives `None`, and any other way in is a segmentation fault |
    /// | did not go through the C library, whose `pthread_atfork` hooks do this work | must not be run |
    ///
    /// A [call](crate::Entry::invoke) that another thread's fiber had open stays open in the child, since it cannot be told
    /// from a parked fiber's. Observers go on there, except that a timeline records nothing.
    pub inheritable: bool,
    /// For a runtime that keeps code addresses in its heap, and [says](crate::CodeCache::note_stored) when it stores
    /// one. Each body that the hook reports stays through that cycle.
    ///
    /// It runs as each cycle begins, before any stack is walked, on that cycle's thread and counted as blocked. That may
    /// be inside [`reserve`](crate::CodeCache::reserve), so it must not wait for a lock that is held there, or around
    /// anything else that waits for a cycle. It cannot start a cycle. If it panics, the cycle frees nothing.
    ///
    /// It may report dead objects too, which only keeps their code longer. An address in the heap is never diverted, so it
    /// keeps an invalidated body.
    pub code_roots: Option<Arc<CodeRoots>>,
}

impl Config {
    /// The smallest [`capacity`](Self::capacity).
    pub const MIN_CAPACITY: usize = 1 << 10;
    /// The largest [`capacity`](Self::capacity), which keeps all code within reach of a 32-bit
    /// displacement.
    pub const MAX_CAPACITY: usize = 1 << 30;
}

impl Default for Config {
    fn default() -> Self {
        Self {
            capacity: 64 << 20,
            reclaimer: Reclaimer::default(),
            walker: Walker::default(),
            check_anchors: cfg!(debug_assertions),
            threshold: Some(1 << 20),
            evict_parked: false,
            deadline: WalkOptions::DEFAULT_DEADLINE,
            // The clock must decide nothing in a model.
            make_way_after: (!IS_MODEL).then_some(Duration::from_micros(20)),
            interrupts: (!IS_MODEL).then(|| Interrupts::new(Signal::deferred())),
            debuggable: false,
            unwindable: true,
            observers: Vec::new(),
            registry: None,
            inheritable: true,
            code_roots: None,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("capacity", &self.capacity)
            .field("reclaimer", &self.reclaimer)
            .field("walker", &self.walker)
            .field("check_anchors", &self.check_anchors)
            .field("threshold", &self.threshold)
            .field("evict_parked", &self.evict_parked)
            .field("deadline", &self.deadline)
            .field("make_way_after", &self.make_way_after)
            .field("debuggable", &self.debuggable)
            .field("unwindable", &self.unwindable)
            .field("inheritable", &self.inheritable)
            .finish_non_exhaustive()
    }
}
