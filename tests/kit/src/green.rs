//! A raw corosensei coroutine on a registered stack, as an embedder would write one.

use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, CoroutineResult};
use stackwalk::{Carrier, Registry, Stack, StackAddr, StackBounds, StackId};

/// Dropping it abandons its frames.
pub struct Green {
    stack: Stack,
    coroutine: Coroutine<(), (), ()>,
}

// SAFETY: the tests keep nothing on these stacks that belongs to a thread.
unsafe impl Send for Green {}

impl Green {
    /// `body` is given a function that parks it.
    pub fn new(registry: &Registry, body: impl FnOnce(&dyn Fn()) + 'static) -> Self {
        let memory = DefaultStack::new(1 << 20).unwrap();
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: `stack` is dropped before `coroutine`, which owns the memory.
        let stack = unsafe { registry.register_stack(StackBounds { low, high }) }.unwrap();
        let coroutine = Coroutine::with_stack(memory, |yielder, ()| {
            body(&|| Carrier::current().unwrap().suspending(|| yielder.suspend(())));
        });
        Self { stack, coroutine }
    }

    /// The name under which walks report it.
    pub fn id(&self) -> StackId {
        self.stack.id()
    }

    /// Runs it on the calling carrier, and says whether it has finished.
    pub fn resume(&mut self) -> bool {
        // SAFETY: the switch is to this stack, which comes back by ending or through `suspending`.
        let mounted = unsafe { Carrier::current().unwrap().mount(&mut self.stack) };
        match self.coroutine.resume(()) {
            CoroutineResult::Yield(()) => mounted.unmount(),
            CoroutineResult::Return(()) => mounted.finish(),
        }
        self.coroutine.done()
    }
}

impl Drop for Green {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the frames, whose destructors would only free memory.
        unsafe { self.coroutine.force_reset() };
    }
}
