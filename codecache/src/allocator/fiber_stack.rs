//! A stack for corosensei's coroutines.

use crate::code::CodeCache;
use crate::error::Error;
use corosensei::stack::{DefaultStack, Stack, StackPointer};
use stackwalk::internal::keeping_errno;
use std::{fmt, ptr};

/// A guarded stack for a corosensei coroutine that may call [finished](crate::Region::finish) functions. It is
/// [added](CodeCache::add_fiber_stack) to a cache for as long as it exists, and keeps that cache alive.
///
/// ```
/// use codecache::{CodeCache, Config, FiberStack};
/// use corosensei::{Coroutine, CoroutineResult};
///
/// let cache = CodeCache::new(Config::default())?;
/// let stack = FiberStack::new(&cache, 256 << 10)?;
/// let mut fiber = Coroutine::with_stack(stack, |yielder, ()| yielder.suspend(1));
/// assert_eq!(fiber.resume(()), CoroutineResult::Yield(1));
/// # Ok::<(), codecache::Error>(())
/// ```
///
/// A stack that is kept for reuse may still have words that point into the functions that ran on it, and so keep those.
pub struct FiberStack {
    memory: DefaultStack,
    cache: CodeCache,
}

impl FiberStack {
    /// Maps a stack with room for at least `size` bytes.
    ///
    /// # Errors
    /// If the system refuses the memory.
    pub fn new(cache: &CodeCache, size: usize) -> Result<Self, Error> {
        // corosensei panics if adding the guard overflows, and no system has half its address space to give.
        let memory = keeping_errno(|| DefaultStack::new(size.min(usize::MAX / 2)))
            .map_err(Error::os("mapping a fiber's stack"))?;
        let (low, high) = (memory.limit().get(), memory.base().get());
        // SAFETY: the mapping is private, and `drop` removes it before it is unmapped.
        unsafe { cache.add_fiber_stack(ptr::with_exposed_provenance(low), high - low) }?;
        Ok(Self { memory, cache: cache.clone() })
    }
}

impl Drop for FiberStack {
    fn drop(&mut self) {
        // It fails only if the user has removed the stack already.
        _ = self.cache.remove_fiber_stack(ptr::without_provenance(self.memory.limit().get()));
    }
}

// SAFETY: every method is that of corosensei's own stack.
unsafe impl Stack for FiberStack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.memory.base()
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.memory.limit()
    }

    crate::sys::forward_system_stack_methods!(memory);
}

impl fmt::Debug for FiberStack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FiberStack({:#x}..{:#x})", self.limit(), self.base())
    }
}
