//! Looking inside a cache.

use super::caches::exuvia_cache;
use super::prelude::*;
use codecache::{Backing, Coherence, Holder, Stats};
use stackwalk::UnattachedStack;

/// What the code lies in.
#[repr(C)]
pub enum exuvia_backing {
    EXUVIA_BACKING_OTHER = 0,
    EXUVIA_BACKING_MEMFD = 1,
    EXUVIA_BACKING_SHARED_MEMORY = 2,
    EXUVIA_BACKING_PRIVATE = 3,
    EXUVIA_BACKING_SECTION = 4,
}

/// How new code is made visible to every core.
#[repr(C)]
pub enum exuvia_coherence {
    EXUVIA_COHERENCE_OTHER = 0,
    EXUVIA_COHERENCE_MEMBARRIER = 1,
    EXUVIA_COHERENCE_UNMAPPING = 2,
    EXUVIA_COHERENCE_REMAPPING = 3,
    EXUVIA_COHERENCE_FLUSHING = 4,
}

/// The counters. A later version may add fields at the end.
#[repr(C)]
pub struct exuvia_stats {
    /// Bodies ever published.
    pub installed: u64,
    /// Bodies ever retired, the evicted and the invalidated among them.
    pub retired: u64,
    pub evicted: u64,
    pub invalidated: u64,
    pub freed: u64,
    /// Cycles that ran to their end.
    pub cycles: u64,
    /// Cycles that gave up on a thread.
    pub failed_cycles: u64,
    pub stacks_walked: u64,
    /// Parked stacks known to hold code, as of the last cycle.
    pub summarised_stacks: size_t,
    /// Bytes now reserved, current or retired.
    pub used_bytes: size_t,
    pub peak_bytes: size_t,
    /// What invalidated bodies keep for their frames, outside the capacity.
    pub pad_bytes: size_t,
    pub resident_bytes: size_t,
    /// Where the code can lie.
    pub code: exuvia_range,
    pub backing: exuvia_backing,
    pub coherence: exuvia_coherence,
    /// About how much the cache takes to keep track of its bodies and their entries, without symbols and attachments.
    pub metadata_bytes: size_t,
}

/// What keeps a retired body alive.
#[derive(Default)]
#[repr(C)]
pub enum exuvia_holder_kind {
    #[default]
    EXUVIA_HELD_OTHERWISE = 0,
    EXUVIA_HELD_BY_STACK = 1,
    EXUVIA_HELD_BY_PINS = 2,
    EXUVIA_HELD_BY_CALLER = 3,
    /// `code_roots` reports it.
    EXUVIA_HELD_BY_HEAP = 4,
    /// A thread that never attached. `stack_id` is the system's id of it.
    EXUVIA_HELD_BY_THREAD = 5,
    /// A stack from exuvia_add_fiber_stack. `stack_id` is its lowest address.
    EXUVIA_HELD_BY_FIBER = 6,
    /// A call that asks nothing, whose frames are never read, and which may have reached the body.
    EXUVIA_HELD_BY_CALL = 7,
}

/// The fields of other kinds are zero.
#[derive(Default)]
#[repr(C)]
pub struct exuvia_holder {
    pub kind: exuvia_holder_kind,
    /// The stack, and where its youngest such frame or word points.
    pub stack_id: u64,
    pub address: usize,
    pub pins: size_t,
    pub caller: exuvia_body,
}

/// A retired body that has not been freed.
#[repr(C)]
pub struct exuvia_retained_body {
    pub location: exuvia_location,
    /// If there are none, the next cycle frees it. At most 16 are stacks.
    pub holders: *const exuvia_holder,
    pub holder_count: size_t,
    /// How many stacks hold it, listed or not.
    pub stacks: size_t,
}

/// Sees a body, which is good until this returns.
pub type exuvia_retained_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, body: &exuvia_retained_body)>;

/// Sees a symbol, which is good until this returns; or null.
pub type exuvia_symbol_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, symbol: *const exuvia_symbol)>;

impl From<&Holder> for exuvia_holder {
    fn from(holder: &Holder) -> Self {
        use exuvia_holder_kind::*;
        let none = Self::default();
        match *holder {
            Holder::Stack { stack, frame, .. } => {
                let (kind, stack_id) = match stack.unattached {
                    Some(UnattachedStack::Thread(id)) => (EXUVIA_HELD_BY_THREAD, id as u64),
                    Some(UnattachedStack::Fiber(low)) => (EXUVIA_HELD_BY_FIBER, low.0 as u64),
                    _ => (EXUVIA_HELD_BY_STACK, stack.id.to_bits()),
                };
                Self { kind, stack_id, address: frame.code().map_or(0, |it| it.0), ..none }
            }
            Holder::Pins(pins) => Self { kind: EXUVIA_HELD_BY_PINS, pins, ..none },
            Holder::Caller(body) => {
                Self { kind: EXUVIA_HELD_BY_CALLER, caller: exuvia_body::of(body), ..none }
            }
            Holder::Call { stack, .. } => {
                Self { kind: EXUVIA_HELD_BY_CALL, stack_id: stack.id.to_bits(), ..none }
            }
            Holder::Heap => Self { kind: EXUVIA_HELD_BY_HEAP, ..none },
            _ => none,
        }
    }
}

impl exuvia_stats {
    fn new(stats: Stats, code: exuvia_range) -> Self {
        use {exuvia_backing::*, exuvia_coherence::*};
        Self {
            installed: stats.installed,
            retired: stats.retired,
            evicted: stats.evicted,
            invalidated: stats.invalidated,
            freed: stats.freed,
            cycles: stats.cycles,
            failed_cycles: stats.failed_cycles,
            stacks_walked: stats.stacks_walked,
            summarised_stacks: stats.summarised_stacks,
            used_bytes: stats.used_bytes,
            peak_bytes: stats.peak_bytes,
            pad_bytes: stats.pad_bytes,
            resident_bytes: stats.resident_bytes,
            metadata_bytes: stats.metadata_bytes,
            code,
            backing: match stats.backing {
                Backing::Memfd => EXUVIA_BACKING_MEMFD,
                Backing::SharedMemory => EXUVIA_BACKING_SHARED_MEMORY,
                Backing::Private => EXUVIA_BACKING_PRIVATE,
                Backing::Section => EXUVIA_BACKING_SECTION,
                _ => EXUVIA_BACKING_OTHER,
            },
            coherence: match stats.coherence {
                Coherence::Membarrier => EXUVIA_COHERENCE_MEMBARRIER,
                Coherence::Unmapping => EXUVIA_COHERENCE_UNMAPPING,
                Coherence::Remapping => EXUVIA_COHERENCE_REMAPPING,
                Coherence::Flushing => EXUVIA_COHERENCE_FLUSHING,
                _ => EXUVIA_COHERENCE_OTHER,
            },
        }
    }
}

/// Fills `stats`. `size` is its sizeof.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_cache_stats(
    cache: Handle<exuvia_cache>,
    stats: *mut exuvia_stats,
    size: size_t,
) -> exuvia_status {
    guard(|| {
        let cache = &cache.get()?.cache;
        let code =
            exuvia_range { start: cache.code_range().start.0, end: cache.code_range().end.0 };
        // SAFETY: the header asks for that many bytes.
        unsafe { write_sized(stats, size, exuvia_stats::new(cache.stats(), code)) }
    })
}

/// Finds the published body that `address` lies in, or just past. A signal handler may call it. It gives false, and
/// no message, if there is none or the handle is bad.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_lookup(
    cache: Handle<exuvia_cache>,
    address: usize,
    location: Out<exuvia_location>,
) -> bool {
    let _ours = tsan::InLibrary::running();
    let found = cache.find().and_then(|it| it.cache.lookup(CodeAddr(address)));
    found.map(|found| location.set(found.into())).is_some()
}

/// Calls `visit` once, with the symbol of `body`; or with null, if it has none or has been freed.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_find_symbol(
    cache: Handle<exuvia_cache>,
    body: exuvia_body,
    visit: exuvia_symbol_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        let (visit, symbol) =
            (given(visit, "the function")?, cache.get()?.cache.symbol(body.id()?));
        exuvia_symbol::lend(symbol.as_deref(), |symbol| in_host(|| visit(data, symbol)));
        Ok(())
    })
}

/// Walks all stacks afresh, and then calls `visit` for each retired body that has not been freed, oldest first.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_retained(
    cache: Handle<exuvia_cache>,
    visit: exuvia_retained_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        let visit = given(visit, "the function")?;
        for body in cache.get()?.cache.retained()? {
            let (holders, stacks) =
                (Vec::from_iter(body.holders.iter().map(Into::into)), body.stacks);
            let (location, holder_count) = (body.location.into(), holders.len());
            let holders = holders.as_ptr();
            in_host(|| {
                visit(data, &exuvia_retained_body { location, holders, holder_count, stacks })
            });
        }
        Ok(())
    })
}
