//! Threads and fibers that the registry does not know, each of which waits inside one call or with one pointer.

use super::calls::pointing_into;
use super::reference::{Level, Place};
use super::script::{Call, Way};
use super::world::World;
use crate::code::Ending;
use codecache::CodeCache;
use codecache::stackwalk::blocking;
use corosensei::Coroutine;
use corosensei::stack::{DefaultStack, Stack};
use std::sync::mpsc;
use std::thread;

pub(super) enum Outsider {
    Thread(mpsc::Sender<()>, thread::JoinHandle<()>),
    /// With the cache that its stack has been added to, and that stack's address.
    Fiber(Coroutine<(), (), ()>, Option<(CodeCache, usize)>),
}

// SAFETY: the fibers keep nothing that belongs to a thread.
unsafe impl Send for Outsider {}

impl Outsider {
    /// Returns once `work` has called the function that it is given, and so waits.
    pub(super) fn thread(work: impl FnOnce(&dyn Fn()) + Send + 'static) -> Self {
        let ((arrive, arrived), (dismiss, dismissed)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::spawn(move || work(&|| _ = (arrive.send(()), dismissed.recv())));
        arrived.recv().unwrap();
        Self::Thread(dismiss, thread)
    }

    fn fiber(added_to: Option<CodeCache>, work: impl FnOnce(&dyn Fn()) + 'static) -> Self {
        let stack = DefaultStack::new(256 << 10).unwrap();
        let (low, high) = (stack.limit().get(), stack.base().get());
        if let Some(cache) = &added_to {
            // SAFETY: `dismiss` removes it before it is unmapped.
            unsafe { cache.add_fiber_stack(low as *const u8, high - low) }.unwrap();
        }
        let mut fiber = Coroutine::with_stack(stack, |yielder, ()| work(&|| yielder.suspend(())));
        assert!(fiber.resume(()).as_yield().is_some());
        Self::Fiber(fiber, added_to.map(|cache| (cache, low)))
    }

    pub(super) fn dismiss(self) {
        blocking(|| match self {
            Self::Thread(dismiss, thread) => {
                drop(dismiss);
                thread.join().unwrap();
            }
            Self::Fiber(mut fiber, added) => {
                assert!(fiber.resume(()).as_return().is_some());
                added.inspect(|(cache, low)| cache.remove_fiber_stack(*low as *const u8).unwrap());
            }
        });
    }
}

impl World {
    pub(super) fn call_from_outside(&mut self, call: &Call, on_fiber: bool) {
        if matches!(call.way, Way::Pin(_) | Way::Heap(_)) {
            return;
        }
        let Some((plan, level)) = self.plan(call, true) else { return };
        self.add_outsider(level, on_fiber, matches!(call.way, Way::Function(_)), move |wait| {
            plan.call(wait);
            assert!(plan.route.steps().iter().all(|step| step.ending.get() != Ending::Landed));
        });
    }

    pub(super) fn point_from_outside(&mut self, range: usize, place: usize, on_fiber: bool) {
        if self.can_point_into(range) {
            let work = move |wait: &dyn Fn()| pointing_into(range, place, wait);
            self.add_outsider(Level::Pointer(range), on_fiber, true, work);
        }
    }

    fn add_outsider(
        &mut self,
        level: Level,
        on_fiber: bool,
        must_be_read: bool,
        work: impl FnOnce(&dyn Fn()) + Send + 'static,
    ) {
        // The lost threads may have held the locks that starting one takes.
        let (on_fiber, number) = (on_fiber || self.is_forked, self.new_number());
        let (outsider, place) = blocking(|| match on_fiber {
            true => (
                Outsider::fiber(must_be_read.then(|| self.cache.clone()), work),
                Place::OutsideFiber,
            ),
            false => (Outsider::thread(work), Place::OutsideThread),
        });
        self.outsiders.insert(number, outsider);
        self.reference.add_stack(number, place, vec![level]);
    }
}
