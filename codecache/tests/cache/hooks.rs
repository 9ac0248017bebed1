//! Switches that are reported by a pair of calls.

use crate::support::*;
use codecache::stackwalk::{Outgoing, Registry, Stack, StackAddr, StackBounds, blocking};
use codecache::{Carrier, CodeCache, Entry};
use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, Yielder};
use std::cell::UnsafeCell;
use std::rc::Rc;

/// Which stack a scheduler calls its hooks on.
#[derive(Clone, Copy, PartialEq)]
enum Hooks {
    /// The one that it leaves, and then the one that it arrives on.
    AtBothEnds,
    OnItsOwnStack,
}

const HOOKS: [Hooks; 2] = [Hooks::AtBothEnds, Hooks::OnItsOwnStack];

/// A hook's frame is gone by the time of the switch.
#[inline(never)]
fn before(registry: &Registry, outgoing: Outgoing) {
    // SAFETY: each caller goes on to make the switch and call `after`, or expects a panic.
    unsafe { registry.before_switch(outgoing) }
}

#[inline(never)]
fn after(registry: &Registry, incoming: Option<&UnsafeCell<Stack>>) {
    // SAFETY: that is where each caller's switch goes.
    unsafe { registry.after_switch(incoming.map(|stack| &mut *stack.get())) }
}

struct Task {
    stack: Rc<UnsafeCell<Stack>>,
    coroutine: Coroutine<(), (), ()>,
    registry: Registry,
    hooks: Hooks,
}

// SAFETY: the `Rc` is shared only with its own coroutine.
unsafe impl Send for Task {}

impl Task {
    fn new(
        cache: &CodeCache,
        hooks: Hooks,
        body: impl FnOnce(&dyn Fn(), &Yielder<(), ()>) + 'static,
    ) -> Self {
        let (registry, memory) = (cache.registry().clone(), DefaultStack::default());
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        // SAFETY: each task runs to its end, and so has no frames when its memory goes.
        let stack = Rc::new(UnsafeCell::new(
            unsafe { registry.register_stack(StackBounds { low, high }) }.unwrap(),
        ));
        let (own, of_registry) = (stack.clone(), registry.clone());
        let coroutine = Coroutine::with_stack(memory, move |yielder, ()| {
            if hooks == Hooks::OnItsOwnStack {
                return body(&|| carrier().suspending(|| yielder.suspend(())), yielder);
            }
            let park = || {
                before(&of_registry, Outgoing::Parks);
                yielder.suspend(());
                after(&of_registry, Some(&own));
            };
            after(&of_registry, Some(&own));
            body(&park, yielder);
            before(&of_registry, Outgoing::Ends);
        });
        Self { stack, coroutine, registry, hooks }
    }

    fn in_body_of(cache: &CodeCache, hooks: Hooks, entry: &Entry<Host>) -> Self {
        let entry = entry.clone();
        Self::new(cache, hooks, move |park, _| inside(&entry, park))
    }

    /// Says whether it has ended.
    fn resume(&mut self) -> bool {
        before(&self.registry, Outgoing::Parks);
        if self.hooks == Hooks::OnItsOwnStack {
            after(&self.registry, Some(&self.stack));
        }
        let has_ended = self.coroutine.resume(()).as_return().is_some();
        if self.hooks == Hooks::OnItsOwnStack {
            before(&self.registry, if has_ended { Outgoing::Ends } else { Outgoing::Parks });
        }
        after(&self.registry, None);
        has_ended
    }
}

#[test]
fn hooks_on_idle_workers_keep_a_parked_frame_as_it_changes_threads() {
    for (cache, hooks) in
        HOOKS.into_iter().flat_map(|it| each_cache().map(move |cache| (cache, it)))
    {
        let entry = defined(&cache);
        let mut task = Task::in_body_of(&cache, hooks, &entry);
        let mut on_a_new_worker = || {
            elsewhere(|| {
                cache.registry().attach_thread().unwrap();
                let has_ended = task.resume();
                assert!(Carrier::current().is_none());
                entry.retire();
                // The worker is idle again, or this would wait for it.
                (has_ended, elsewhere(|| freed(&cache)))
            })
        };
        assert_eq!([on_a_new_worker(), on_a_new_worker()], [(false, 0), (true, 1)]);
    }
}

#[test]
fn hooks_keep_the_frames_of_the_stack_that_was_left() {
    for (cache, hooks) in
        HOOKS.into_iter().flat_map(|it| each_cache().map(move |cache| (cache, it)))
    {
        let (entry, of_cache) = (defined(&cache), cache.clone());
        let mut task = Task::new(&cache, hooks, move |_, _| assert_eq!(freed(&of_cache), 0));
        let schedule = || {
            entry.retire();
            assert!(task.resume());
        };
        cache.attach(|_| inside(&entry, schedule)).unwrap();
        assert_eq!(freed(&cache), 1);
    }
}

#[test]
fn misuse_of_the_pair_is_named() {
    let (cache, other) = (cache(), cache());
    let registry = cache.registry();
    let says = |words: &str, misuse: &dyn Fn()| {
        let message = panic_message(misuse);
        assert!(message.contains(words), "{message}");
    };
    says("needs an attached thread", &|| before(registry, Outgoing::Parks));
    let misuse = |_| {
        says("must follow `before_switch`", &|| after(registry, None));
        says("cannot end", &|| before(registry, Outgoing::Ends));
        says("while blocked", &|| blocking(|| before(registry, Outgoing::Parks)));
        says("another registry", &|| other.attach(|_| before(registry, Outgoing::Parks)).unwrap());
        let stranger = Task::new(&other, Hooks::AtBothEnds, |_, _| ());
        before(registry, Outgoing::Parks);
        says("called twice", &|| before(registry, Outgoing::Parks));
        says("of another registry", &|| after(registry, Some(&stranger.stack)));
        after(registry, None);
    };
    cache.attach(misuse).unwrap();
}

#[test]
fn fiber_that_parks_without_saying_where_is_refused() {
    let cache = cache();
    let mut task = Task::new(&cache, Hooks::OnItsOwnStack, |park, yielder| {
        park();
        yielder.suspend(());
    });
    let run = |_| {
        assert!(!task.resume());
        let message = panic_message(|| _ = task.resume());
        assert!(message.contains("has parked outside `suspending`"), "{message}");
        assert!(task.coroutine.resume(()).as_return().is_some());
        before(cache.registry(), Outgoing::Ends);
        after(cache.registry(), None);
    };
    cache.attach(run).unwrap();
}

#[test]
fn detaching_in_the_middle_of_a_switch_is_refused() {
    let cache = cache();
    cache.registry().attach_thread().unwrap();
    before(cache.registry(), Outgoing::Parks);
    assert!(panic_message(|| _ = cache.registry().detach_thread()).contains("in a switch"));
}

#[test]
fn idle_thread_cannot_begin_two_switches() {
    let cache = cache();
    cache.registry().attach_thread().unwrap();
    before(cache.registry(), Outgoing::Parks);
    assert!(panic_message(|| before(cache.registry(), Outgoing::Parks)).contains("called twice"));
    after(cache.registry(), None);
    assert!(cache.registry().detach_thread());
}
