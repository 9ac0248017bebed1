//! Compact stacks without the scheduler, for the loom models. It adds nothing to the protocol.
//!
//! The fibers are real. A model that wants a frame keeps a code address in a local across
//! [`Lodger`]'s park, and walks conservatively, or pushes an anchor and walks precisely.

use stackwalk::{Carrier, Registry};

use crate::stack::compact::{HomeId, Homes, Key, Mover, Tenant, Vacancies};
use crate::stack::slab::{Budget, Slab};
use crate::stack::{Exit, Root, Switch};
use crate::sys::GRANULE;

/// A few homes. It must outlive its lodgers' frames.
pub struct House {
    registry: Registry,
    homes: Homes<usize>,
    copies: Slab,
}

/// A fiber on a compact stack, known to the queues by its name.
pub struct Lodger {
    name: usize,
    body: fn(park: fn()),
    tenant: Option<Box<Tenant>>,
}

// SAFETY: the contract of `House::run`.
unsafe impl Send for Lodger {}

/// A key that one lodger has passed to another.
pub struct Handover {
    /// The name of the lodger that must run next, with this.
    pub to: usize,
    home: HomeId,
}

/// How [`House::run`] ended.
pub enum Turn {
    /// The home was busy. The lodger is queued, and a [`Handover`] will name it.
    Queued,
    /// It ran until it parked.
    Parked(Option<Handover>),
    /// It ran to its end.
    Finished(Option<Handover>),
}

impl Lodger {
    /// A lodger that will run `body`, which is given the function that parks it.
    pub fn new(name: usize, body: fn(park: fn())) -> Self {
        Self { name, body, tenant: None }
    }
}

impl House {
    /// A house with up to `homes` homes; one will do.
    pub fn new(registry: &Registry, homes: u32) -> Self {
        let copies = Slab::new(Budget::new(usize::MAX));
        Self { registry: registry.clone(), homes: Homes::new(homes, 4 * GRANULE), copies }
    }

    /// Gives `lodger` one turn, as a scheduler's carrier would.
    ///
    /// # Safety
    /// `carrier` is of this house's registry. A queued lodger runs next with its handover. Nothing
    /// points into a parked stack. A lodger that has started is finished or discarded before it is
    /// dropped.
    pub unsafe fn run(&self, carrier: Carrier, lodger: &mut Lodger, key: Option<Handover>) -> Turn {
        let mut mover = Mover::new();
        let slot = &mut lodger.tenant;
        let key = match (key, &slot) {
            // SAFETY: a handover is made once for each key that is passed on.
            (Some(handover), _) => Some(unsafe { self.homes.claim(handover.home) }),
            (None, Some(tenant)) => self.homes.enter(tenant.home, lodger.name),
            (None, None) => self.homes.enter_any(&mut Vacancies::default(), lodger.name).unwrap(),
        };
        let Some(key) = key else { return Turn::Queued };
        let body = lodger.body;
        let entry = move || {
            // SAFETY: only the body is given this function.
            body(|| unsafe { Root::innermost(Carrier::current().unwrap()).leave(Switch::Park) })
        };
        // SAFETY: we hold the key, the box keeps the tenant in place, and the caller vouches for the rest.
        unsafe {
            let tenant = slot.get_or_insert_with(|| {
                Box::new(mover.create(&key, &self.registry, &self.copies, entry).unwrap())
            });
            mover.admit(&key, &self.copies, tenant).unwrap();
            match tenant.fiber.run(carrier) {
                Exit::Left(_) => Turn::Parked(self.leave(key)),
                Exit::Returned => {
                    mover.remove(&key, &self.copies, tenant);
                    *slot = None;
                    Turn::Finished(self.leave(key))
                }
                Exit::Panicked(payload) => std::panic::resume_unwind(*payload),
            }
        }
    }

    /// Discards the frames of a parked lodger, as a scheduler's shutdown would.
    ///
    /// # Safety
    /// No lodger is running or will run again. Walkers may still be at work.
    pub unsafe fn discard(&self, lodger: Lodger) {
        if let Some(tenant) = &lodger.tenant {
            // SAFETY: the caller's promise.
            unsafe { Mover::new().remove(&self.homes.claim(tenant.home), &self.copies, tenant) };
        }
    }

    fn leave(&self, key: Key<'_>) -> Option<Handover> {
        let home = key.id();
        self.homes.leave(key).map(|to| Handover { to, home })
    }
}
