//! Dedicated stacks: one for each continuation, reused after it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use stackwalk::sync::PerProcess;
use stackwalk::sync::plain::{Mutex, MutexGuard};
use stackwalk::{Registry, Stack, StackBounds};

use super::mappings::Mappings;
use crate::error::{Error, Result, check_range};
use crate::stack::{Disposal, OnDrop, StackMemory};
use crate::sys::GRANULE;

const MAX_STACK_SIZE: usize = 1 << 30;
/// How many unused stacks keep their first pages.
const WARM_STACKS: usize = 512;

/// The size and number of stacks, and what becomes of one that is dropped while parked.
///
/// By default such a stack is unwound as if by a panic, so that its destructors run, and is then reused.
/// Unless its frames show that this will reach the end of the stack, it is *leaked* instead: no destructor
/// runs, its memory is never reused, and [`PoolStats::leaked`] counts it. That keeps the promises that
/// safe code relies on, such as those of `Pin` and `std::thread::scope`. Either way it holds no code afterwards.
///
/// A stack is leaked if:
///
/// - a frame has no unwind information, or is one that a panic cannot leave, as an `extern "C"` function's is;
/// - a frame would catch the panic, or has tables that Exuvia cannot read, as all have with MSVC;
/// - it parked while it was already unwinding, or a destructor suspends it again;
/// - less than 24 KiB of it is free;
/// - panics abort, or the dropping thread cannot attach to the registry.
///
/// So to have a stack reused under compiled code, give that code unwind information, and declare the functions on both
/// sides of it `extern "C-unwind"`. A stack that is not unwound does not drop the continuations that it owns, so those keep
/// their code for good.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct StackConfig {
    pub(crate) size: usize,
    max_stacks: usize,
    pub(crate) on_drop: OnDrop,
}

impl Default for StackConfig {
    fn default() -> Self {
        Self { size: 1 << 20, max_stacks: 1 << 20, on_drop: OnDrop::UnwindIfCertain }
    }
}

impl StackConfig {
    /// The address space of each stack, from 64 KiB to 1 GiB; 1 MiB by default. Only the pages that
    /// are touched take memory. A guard of 64 KiB stops an overflow.
    ///
    /// Pages that are deeper than 64 KiB go back to the system once the stack is unused, or within a second or so after a
    /// task has returned from a deep call. On Linux 6.14 or later, their page tables go too. A suspended continuation keeps
    /// them, and so does a task with its own stack on Windows.
    pub fn size(self, bytes: usize) -> Self {
        Self { size: bytes, ..self }
    }

    /// The most dedicated stacks in use at one time; 1,048,576 by default. Leaked ones do not count.
    pub fn max_stacks(self, count: usize) -> Self {
        Self { max_stacks: count, ..self }
    }

    /// Also unwinds a stack on which a frame would catch the panic, or has tables that Exuvia cannot read.
    ///
    /// A body that catches the panic runs on inside the drop, and is leaked if it suspends again. The
    /// process aborts if the panic is raised anew, or goes on unread, into a frame that it cannot leave.
    pub fn unwind_on_drop(self) -> Self {
        Self { on_drop: OnDrop::UnwindUnlessItAborts, ..self }
    }

    /// Reuses a stack that is dropped while parked, and runs no destructor.
    ///
    /// # Safety
    /// When it is dropped, nothing outside it may still use an address on it: it is not suspended
    /// inside `std::thread::scope`, say, or with a pinned local that is linked into a list.
    pub unsafe fn discard_on_drop(self) -> Self {
        Self { on_drop: OnDrop::Discard, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_range("the stack size", self.size, GRANULE..=MAX_STACK_SIZE)
    }
}

/// A stack without frames, and the memory it is bound to.
pub(crate) struct DedicatedStack {
    // First, so that it is unregistered before the memory is unmapped.
    pub(crate) stack: Stack,
    pub(crate) memory: StackMemory,
}

/// Guarded stacks for the [`Continuation`](crate::Continuation)s of one registry.
///
/// Clones share the stacks. Up to 512 unused ones are kept for the next continuations, and the others give back
/// their pages and page tables. A forked child can go on using the pool and its continuations.
#[derive(Clone)]
pub struct StackPool(Arc<PoolState>);

/// What has become of the stacks of a [`StackPool`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// How many belong to a continuation now.
    pub in_use: usize,
    /// How many were dropped while parked, and [could not be unwound](StackConfig).
    pub leaked: usize,
}

struct PoolState {
    registry: Registry,
    config: StackConfig,
    /// A forked child starts with none, since a thread that it lacks may hold the parent's lock.
    spare: PerProcess<Mutex<Spare>>,
    // Only counts, so they order nothing.
    in_use: AtomicUsize,
    leaked: AtomicUsize,
}

#[derive(Default)]
struct Spare {
    warm: Vec<DedicatedStack>,
    /// By base. They have no pages, but cannot be unmapped before a neighbour is.
    cold: BTreeMap<usize, StackMemory>,
    mapped: Mappings,
}

impl Spare {
    /// Makes `memory` cold, and gives the cold stacks that can now be unmapped.
    fn cool(&mut self, memory: StackMemory) -> Vec<StackMemory> {
        let base = memory.bounds().high.0;
        if !self.mapped.try_remove(base) {
            // SAFETY: it is ours, and has no frames.
            unsafe { memory.release() };
            self.cold.insert(base, memory);
            return Vec::new();
        }
        let (mut gone, mut next) = (vec![memory], 0);
        while let Some(base) = gone.get(next).map(|memory| memory.bounds().high.0) {
            for other in self.mapped.beside(base) {
                if self.cold.contains_key(&other) && self.mapped.try_remove(other) {
                    gone.extend(self.cold.remove(&other));
                }
            }
            next += 1;
        }
        gone
    }
}

impl StackPool {
    /// A pool that maps stacks as they are needed.
    ///
    /// # Safety
    /// No continuation from this pool suspends inside [`LocalKey::with`](std::thread::LocalKey::with), or
    /// while it has any other borrow of a thread-local. The thread could exit and destroy the value while
    /// the borrow is parked, and no library can see the borrow or hold that exit back. Copy or clone the
    /// value out, and suspend afterwards.
    ///
    /// ```compile_fail,E0133
    /// continuations::StackPool::new(&stackwalk::Registry::new(), Default::default());
    /// ```
    pub unsafe fn new(registry: &Registry, config: StackConfig) -> Result<Self> {
        config.check()?;
        if stackwalk::internal::has_shadow_stack() {
            return Err(Error::ShadowStack);
        }
        let (registry, spare) = (registry.clone(), PerProcess::new());
        let (in_use, leaked) = Default::default();
        Ok(Self(Arc::new(PoolState { registry, config, spare, in_use, leaked })))
    }

    /// The counts so far.
    pub fn stats(&self) -> PoolStats {
        PoolStats { in_use: self.0.in_use.load(Relaxed), leaked: self.0.leaked.load(Relaxed) }
    }

    #[inline]
    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }

    pub(crate) fn on_drop(&self) -> OnDrop {
        self.0.config.on_drop
    }

    fn spare(&self) -> MutexGuard<'_, Spare> {
        self.0.spare.get().lock()
    }

    pub(crate) fn take(&self) -> Result<DedicatedStack> {
        let PoolState { config, in_use, .. } = &*self.0;
        let limit = config.max_stacks;
        let counted =
            in_use.try_update(Relaxed, Relaxed, |count| (count < limit).then(|| count + 1));
        counted.map_err(|_| Error::TooManyStacks { limit })?;
        let warm = self.spare().warm.pop();
        warm.map_or_else(|| self.take_cold(), Ok).inspect_err(|_| _ = in_use.fetch_sub(1, Relaxed))
    }

    #[cold]
    fn take_cold(&self) -> Result<DedicatedStack> {
        let cold = self.spare().cold.pop_first();
        let memory = match cold {
            Some((_, memory)) => memory,
            None => {
                let memory = StackMemory::map(self.0.config.size)?;
                let StackBounds { low, high } = memory.bounds();
                self.spare().mapped.insert(high.0, GRANULE + high.0 - low.0);
                memory
            }
        };
        // SAFETY: every user of a `DedicatedStack` discards the frames before dropping the memory.
        match unsafe { self.0.registry.register_stack(memory.bounds()) } {
            Ok(stack) => Ok(DedicatedStack { stack, memory }),
            Err(error) => {
                self.spare().cool(memory);
                Err(error.into())
            }
        }
    }

    /// Takes back a stack that came from [`take`](Self::take).
    pub(crate) fn give(&self, dedicated: DedicatedStack, disposal: Disposal) {
        self.0.in_use.fetch_sub(1, Relaxed);
        if let Disposal::Leak(sp) = disposal {
            self.0.leaked.fetch_add(1, Relaxed);
            // SAFETY: its fiber left there, and has been destroyed.
            return unsafe { dedicated.memory.leak(sp) };
        }
        // SAFETY: we own it, and it has no frames.
        unsafe { dedicated.memory.trim() };
        let mut spare = self.spare();
        if spare.warm.len() < WARM_STACKS {
            return spare.warm.push(dedicated);
        }
        let DedicatedStack { stack, memory } = dedicated;
        drop(spare);
        drop(stack);
        let _unmapped_outside_the_lock = self.spare().cool(memory);
    }
}

impl fmt::Debug for StackPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("StackPool").field(&self.0.config).finish()
    }
}
