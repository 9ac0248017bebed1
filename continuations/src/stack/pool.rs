//! Dedicated stacks: one for each continuation, reused after it.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use stackwalk::{Registry, Stack};

use super::orphans::Orphans;
use crate::error::{Error, Result, check_range};
use crate::stack::{Disposal, OnDrop, StackMemory};
use crate::sys::GRANULE;

const MAX_STACK_SIZE: usize = 1 << 30;
/// How many unused stacks keep their first pages.
const WARM_STACKS: usize = 512;

/// The size and number of stacks, and what becomes of one that is dropped while parked.
///
/// By default such a stack is *leaked*: no destructor runs, and its memory is never reused. That
/// cannot abort, whatever frames are on it, and it keeps the promises that safe code relies on, such
/// as those of `Pin` and `std::thread::scope`. Either of the alternatives gets the memory back.
///
/// A stack that is not unwound does not drop the continuations that it owns. See
/// [orphans](crate::Continuation#orphans).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct StackConfig {
    pub(crate) size: usize,
    max_stacks: usize,
    pub(crate) on_drop: OnDrop,
}

impl Default for StackConfig {
    fn default() -> Self {
        Self { size: 1 << 20, max_stacks: 1 << 20, on_drop: OnDrop::Leak }
    }
}

impl StackConfig {
    /// The address space of each stack, from 64 KiB to 1 GiB; 1 MiB by default. Only the pages that
    /// are touched take memory. Beneath it lies a guard of 64 KiB.
    pub fn size(self, bytes: usize) -> Self {
        Self { size: bytes, ..self }
    }

    /// The most dedicated stacks at one time, leaked ones included; 1,048,576 by default.
    pub fn max_stacks(self, count: usize) -> Self {
        Self { max_stacks: count, ..self }
    }

    /// Unwinds a stack that is dropped while parked, so that its destructors run.
    ///
    /// Every frame on it must have unwind information, or the process aborts. It is leaked after
    /// all if it was parked in the middle of an unwinding, if it suspends again, if panics abort,
    /// or if the dropping thread cannot run as a carrier of its registry.
    pub fn unwind_on_drop(self) -> Self {
        Self { on_drop: OnDrop::Unwind, ..self }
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
/// Clones share the stacks. An unused stack gives back its pages but keeps its addresses, until the
/// last clone and the last continuation are gone.
#[derive(Clone)]
pub struct StackPool(Arc<PoolState>);

struct PoolState {
    registry: Registry,
    config: StackConfig,
    spare: Mutex<Spare>,
    orphans: Arc<Orphans>,
}

#[derive(Default)]
struct Spare {
    warm: Vec<DedicatedStack>,
    /// Unmapping these would split the mapping that they share, and run into `vm.max_map_count`.
    cold: Vec<StackMemory>,
    mapped: usize,
}

impl StackPool {
    /// A pool that maps stacks as they are needed.
    pub fn new(registry: &Registry, config: StackConfig) -> Result<Self> {
        config.check()?;
        let (registry, orphans) = (registry.clone(), Orphans::of(registry));
        Ok(Self(Arc::new(PoolState { registry, config, spare: Mutex::default(), orphans })))
    }

    #[inline]
    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }

    #[inline]
    pub(crate) fn orphans(&self) -> &Orphans {
        &self.0.orphans
    }

    pub(crate) fn on_drop(&self) -> OnDrop {
        self.0.config.on_drop
    }

    pub(crate) fn take(&self) -> Result<DedicatedStack> {
        let config = &self.0.config;
        let mut spare = self.0.spare.lock();
        if let Some(warm) = spare.warm.pop() {
            return Ok(warm);
        }
        let memory = match spare.cold.pop() {
            Some(memory) => memory,
            None if spare.mapped >= config.max_stacks => {
                return Err(Error::TooManyStacks { limit: config.max_stacks });
            }
            None => {
                let memory = StackMemory::map(config.size)?;
                spare.mapped += 1;
                memory
            }
        };
        // SAFETY: every user of a `DedicatedStack` discards the frames before dropping the memory.
        match unsafe { self.0.registry.register_stack(memory.bounds()) } {
            Ok(stack) => Ok(DedicatedStack { stack, memory }),
            Err(error) => {
                spare.cold.push(memory);
                Err(error.into())
            }
        }
    }

    /// Takes back a stack that came from [`take`](Self::take).
    pub(crate) fn give(&self, dedicated: DedicatedStack, disposal: Disposal) {
        if disposal == Disposal::Leak {
            return std::mem::forget(dedicated.memory);
        }
        // SAFETY: we own it, and it has no frames.
        unsafe { dedicated.memory.trim() };
        let mut spare = self.0.spare.lock();
        if spare.warm.len() < WARM_STACKS {
            return spare.warm.push(dedicated);
        }
        drop(spare);
        // SAFETY: it is still ours, and has no frames.
        unsafe { dedicated.memory.release() };
        self.0.spare.lock().cold.push(dedicated.memory);
    }
}

impl fmt::Debug for StackPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("StackPool").field(&self.0.config).finish()
    }
}
