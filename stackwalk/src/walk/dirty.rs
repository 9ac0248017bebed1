//! Walks of only the stacks that have run.

use super::pass::Scope;
use super::stages::Walk;
use super::visit::WalkOptions;
use crate::error::Error;
use crate::plant;
use crate::registry::{Demands, Registry};
use crate::stack::Backlog;
use crate::sync::Arc;
use crate::thread::blocking_undisturbed;
use std::time::Instant;

/// The right to walk only the stacks that have run since this last walked them while parked.
#[derive(Debug)]
pub struct DirtyStacks {
    pub(crate) registry: Registry,
    pub(crate) backlog: Arc<Backlog>,
    /// Whether its walks have looked for pointers. Once one has, all do.
    finds_pointers: bool,
}

impl DirtyStacks {
    /// A new record of which stacks have run, in which none has been seen yet. Each user has its own: a
    /// stack that one has cleaned is still dirty for the others. A mount costs the same however many
    /// there are.
    pub fn new(registry: &Registry) -> Self {
        let shared = &registry.shared;
        shared.carriers.add_dirty_set();
        // Listed first: a walk that does not know of it has cleaned only slots that exist by now.
        let backlog = Arc::new(Backlog::default());
        shared.backlogs.push(Arc::downgrade(&backlog));
        backlog.insert_first(shared.stacks.len());
        Self { registry: registry.clone(), backlog, finds_pointers: false }
    }

    /// Opens a walk of the stacks on carriers and the dirty parked ones, after waiting for any other
    /// walk.
    ///
    /// A stack visited as [`Parked`](crate::StackState::Parked) becomes clean: its frames stay as the visitor saw
    /// them, or gain only code entered since a later walk began, until it is visited again or
    /// [superseded](super::Visitor::superseded). One visited in any other state stays dirty (rule 3).
    ///
    /// Where there are many carriers, the stacks of those that have stayed blocked since an earlier walk may be left
    /// out. The addresses on them are then visited as the frames of a stack that has no carrier (rule 29).
    ///
    /// It gives `None` if another walk is still open at `until`.
    pub fn begin(
        &mut self,
        options: &WalkOptions,
        until: Option<Instant>,
    ) -> Result<Option<Walk>, Error> {
        self.prepare_for(options);
        let Self { registry, backlog, .. } = self;
        // The barrier cannot see a backlog (rule 18).
        #[allow(unused_mut)]
        let mut demands = Demands {
            all_stacks: backlog.first_from(0).is_some(),
            passes_over_dormant: true,
            ..Demands::default()
        };
        plant!(BarrierTrustsOldSummaries => demands.all_stacks = false);
        plant!(ReadDirtySetEarly => crate::planted::read_dirty_set(&registry.shared.stacks));
        let scope = Scope { takes_all: false, backlogs: vec![backlog.clone()] };
        let walk = blocking_undisturbed(|| {
            Walk::open(registry, options, options.search(), demands, scope, until)
        })?;
        Ok(walk.inspect(|_| registry.shared.carriers.set_paused(true)))
    }

    /// If these are the first options to ask for pointers, no stack counts as seen any more (rule 28).
    pub(crate) fn prepare_for(&mut self, options: &WalkOptions) {
        plant!(KeepSummariesWithoutPointers => return);
        if options.pointers.is_some() && !std::mem::replace(&mut self.finds_pointers, true) {
            self.backlog.insert_first(self.registry.shared.stacks.len());
        }
    }
}
