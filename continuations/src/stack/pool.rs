//! Dedicated stacks: one for each continuation, reused after it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use stackwalk::{Registry, Stack};

use super::islands::Islands;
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
/// Clones share the stacks. Up to 512 unused ones are kept for the next continuations, and the others give back
/// their pages and page tables.
#[derive(Clone)]
pub struct StackPool(Arc<PoolState>);

struct PoolState {
    registry: Registry,
    config: StackConfig,
    spare: Mutex<Spare>,
    orphans: Arc<Orphans>,
}

struct Spare {
    warm: Vec<DedicatedStack>,
    /// By base. They have no pages, but cannot be unmapped before a neighbour is.
    cold: BTreeMap<usize, StackMemory>,
    mapped: Islands,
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
    pub fn new(registry: &Registry, config: StackConfig) -> Result<Self> {
        config.check()?;
        let (registry, orphans) = (registry.clone(), Orphans::of(registry));
        let mapped = Islands::new(GRANULE + config.size.next_multiple_of(GRANULE));
        let spare = Mutex::new(Spare { warm: Vec::new(), cold: BTreeMap::new(), mapped });
        Ok(Self(Arc::new(PoolState { registry, config, spare, orphans })))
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
        let memory = match spare.cold.pop_first() {
            Some((_, memory)) => memory,
            None if spare.mapped.stacks() >= config.max_stacks => {
                return Err(Error::TooManyStacks { limit: config.max_stacks });
            }
            None => {
                let memory = StackMemory::map(config.size)?;
                spare.mapped.insert(memory.bounds().high.0);
                memory
            }
        };
        // SAFETY: every user of a `DedicatedStack` discards the frames before dropping the memory.
        match unsafe { self.0.registry.register_stack(memory.bounds()) } {
            Ok(stack) => Ok(DedicatedStack { stack, memory }),
            Err(error) => {
                spare.cool(memory);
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
        let DedicatedStack { stack, memory } = dedicated;
        drop(spare);
        drop(stack);
        let _unmapped_outside_the_lock = self.0.spare.lock().cool(memory);
    }
}

impl fmt::Debug for StackPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("StackPool").field(&self.0.config).finish()
    }
}
