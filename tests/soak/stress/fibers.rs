//! Fibers of each kind that the cache can meet. Any thread may resume one.

use codecache::CodeCache;
use codecache::stackwalk::blocking;
use corosensei::Coroutine;
use corosensei::stack::{DefaultStack, Stack};
use testkit::Green;

use super::actor::Actor;
use super::scene::Scene;

pub(super) enum Fiber {
    /// Its switches are reported.
    Registered(Green),
    /// They are not. With an address, its stack has been added to the cache.
    Plain(Coroutine<(), (), ()>, Option<usize>),
}

// SAFETY: an actor keeps nothing that belongs to a thread while it is parked.
unsafe impl Send for Fiber {}

impl Fiber {
    pub(super) fn new(scene: &'static Scene, seed: u64) -> Self {
        let actor = move || Actor::on_thread(scene, seed);
        if seed.is_multiple_of(2) {
            let life = move |park: &dyn Fn()| {
                Actor { is_attached: true, park: Some(park), ..actor() }.act(40)
            };
            return Self::Registered(Green::new(scene.cache.registry(), life));
        }
        let stack = DefaultStack::new(1 << 20).unwrap();
        let (low, high) = (stack.limit().get(), stack.base().get());
        let added = (scene.mode.allocates && seed % 4 == 1).then(|| {
            // SAFETY: it is removed before it is unmapped.
            unsafe { scene.cache.add_fiber_stack(low as *const u8, high - low) }.unwrap();
            low
        });
        let fiber = Coroutine::with_stack(stack, move |yielder, ()| {
            let park = || blocking(|| yielder.suspend(()));
            Actor { is_read: added.is_some(), park: Some(&park), ..actor() }.live();
        });
        Self::Plain(fiber, added)
    }

    /// Gives it back unless it has ended.
    pub(super) fn resume(mut self, cache: &CodeCache) -> Option<Self> {
        let has_ended = match &mut self {
            Self::Registered(green) => cache.attach(|_| green.resume()).unwrap(),
            Self::Plain(fiber, _) => blocking(|| fiber.resume(()).as_return().is_some()),
        };
        if let (true, Self::Plain(_, Some(low))) = (has_ended, &self) {
            cache.remove_fiber_stack(*low as *const u8).unwrap();
        }
        (!has_ended).then_some(self)
    }
}
