//! Compact stacks without the scheduler, for the loom models. It adds nothing to the protocol.
//!
//! The fibers are real. A model that wants a frame keeps a code address in a local across
//! [`CompactTask`]'s park, and walks conservatively, or pushes an anchor and walks precisely.

use stackwalk::{Carrier, Registry};

use crate::stack::compact::{CompactFiber, HomeHints, HomeId, Homes, Permit, Swapper};
use crate::stack::slab::{Budget, Slab};
use crate::stack::{ControlBlock, Exit, Order, Switch};
use crate::sys::{FloatControl, GRANULE};

/// A few homes. It must outlive its tasks' frames.
pub struct CompactStacks {
    registry: Registry,
    homes: Homes<usize>,
    copies: Slab,
}

/// A fiber on a compact stack, known to the queues by its name.
pub struct CompactTask {
    name: usize,
    body: fn(park: fn()),
    compact: Option<Box<CompactFiber>>,
}

// SAFETY: a model's threads all run on one native thread.
unsafe impl Send for CompactTask {}

/// A permit that one task has passed to another.
pub struct Handover {
    /// The name of the task that must run next, with this.
    pub to: usize,
    home: HomeId,
}

/// How [`CompactStacks::run`] ended.
pub enum Turn {
    /// The home was busy. The task is queued, and a [`Handover`] will name it.
    Queued,
    /// It ran until it parked.
    Parked(Option<Handover>),
    /// It ran to its end.
    Finished(Option<Handover>),
}

impl CompactTask {
    /// A task that will run `body`, which is given the function that parks it.
    pub fn new(name: usize, body: fn(park: fn())) -> Self {
        Self { name, body, compact: None }
    }
}

impl CompactStacks {
    /// Up to `homes` homes; one will do.
    pub fn new(registry: &Registry, homes: u32) -> Self {
        let copies = Slab::new(Budget::new(usize::MAX));
        Self { registry: registry.clone(), homes: Homes::new(homes, homes, 4 * GRANULE), copies }
    }

    /// Gives `task` one turn, as a scheduler's carrier would.
    ///
    /// # Safety
    /// `carrier` is of their registry. A queued task runs next with its handover. Nothing points
    /// into a parked stack. A task that has started is finished before it is dropped.
    pub unsafe fn run(
        &self,
        carrier: Carrier,
        task: &mut CompactTask,
        grant: Option<Handover>,
    ) -> Turn {
        let mut swapper = Swapper::new(&self.copies);
        let slot = &mut task.compact;
        let permit = match (grant, &slot) {
            // SAFETY: a handover is made once for each permit that is passed on.
            (Some(handover), _) => Some(unsafe { self.homes.granted(handover.home) }),
            (None, Some(compact)) => self.homes.acquire(compact.home, task.name),
            (None, None) => self.homes.acquire_any(&mut HomeHints::default(), task.name).unwrap(),
        };
        let Some(permit) = permit else { return Turn::Queued };
        // SAFETY: only the body is given this function, and it runs on a fiber.
        let park =
            || unsafe { ControlBlock::innermost(Carrier::current().unwrap()).leave(Switch::Park) };
        let body = task.body;
        let entry = move || body(park);
        // SAFETY: the permit makes us the owner (compact rule 1), and the box keeps the fiber in place.
        unsafe {
            let create = || {
                Box::new(
                    swapper
                        .create(&permit, &self.registry, FloatControl::current(), entry)
                        .unwrap(),
                )
            };
            let compact = slot.get_or_insert_with(create);
            swapper.swap_in(&permit, compact).unwrap();
            match compact.fiber.run(Order::GoOn, carrier, || ()) {
                Exit::Left(_) => Turn::Parked(self.release(permit)),
                Exit::Returned => {
                    swapper.remove(&permit, compact);
                    *slot = None;
                    Turn::Finished(self.release(permit))
                }
                Exit::Panicked(payload) => std::panic::resume_unwind(*payload),
            }
        }
    }

    fn release(&self, permit: Permit<'_>) -> Option<Handover> {
        let home = permit.id();
        self.homes.release(permit).map(|to| Handover { to, home })
    }
}
