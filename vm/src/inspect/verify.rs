//! `--verify`: a second opinion on each batch of frees.
//!
//! It shares only the frame walker with the reclaimer. It finds the stacks in the VM's own tables
//! rather than the registry's, and reads each afresh rather than from a summary.

use std::collections::HashMap;
use std::fmt;
use std::io::Write;
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use codecache::{Body, Observer};
use stackwalk::{Frame, StackId, World};

use crate::program::{FunctionId, Tag};
use crate::report::Error;
use crate::runtime::{Machine, NumberedCarrier};

/// A carrier that has to be interrupted goes unchecked, so one that is merely slow gets longer to
/// stop than a cycle would give it.
const PATIENCE: Duration = Duration::from_millis(100);

/// Whose a stack is.
#[derive(Clone, Copy)]
enum StackOwner {
    Carrier(usize),
    Task(FunctionId),
    Continuation(usize),
}

#[derive(Default)]
pub(crate) struct Verifier {
    /// Weak, since the machine's cache holds its observers.
    machine: OnceLock<Weak<Machine>>,
}

impl Verifier {
    pub(crate) fn watch(&self, machine: Weak<Machine>) {
        self.machine.get_or_init(|| machine);
    }

    fn check(&self, machine: &Machine, world: &mut World, condemned: &[Body<'_>]) {
        let condemned: HashMap<_, _> =
            condemned.iter().map(|body| (body.location.body, body)).collect();
        let mut check_stack = |owner, stack| {
            // A carrier that was interrupted, not stopped, has no precise walk to give.
            for &frame in world.frames(stack).unwrap_or_default() {
                let Some(pc) = frame.code() else { continue };
                let location = machine.code.cache.lookup(pc);
                let body = location.and_then(|location| condemned.get(&location.body).copied());
                if body.is_some() || location.is_none() {
                    abort(&Violation { machine, frame, body, owner, stack });
                }
            }
        };

        for NumberedCarrier { number, stack, .. } in machine.tasks.carriers.list() {
            check_stack(StackOwner::Carrier(number), stack);
        }
        machine.tasks.scheduler.for_each_task(|task| {
            if let Some(stack) = task.stack {
                check_stack(StackOwner::Task(FunctionId(task.label as u32)), stack);
            }
        });
        for (index, slot) in machine.tasks.continuations.iter() {
            if let Some(stack) = slot.stack() {
                check_stack(StackOwner::Continuation(index + 1), stack);
            }
        }
    }
}

impl Observer for Verifier {
    fn freeing(&self, bodies: &[Body<'_>]) {
        let Some(machine) = self.machine.get().and_then(Weak::upgrade) else { return };
        let check = |world: &mut World| self.check(&machine, world, bodies);
        let options = machine.walk_options(PATIENCE);
        if let Err(error) = machine.code.cache.registry().stop_the_world(&options, check) {
            machine.end(Err(Error::system(format!("cannot verify: {error}"))));
        }
    }

    fn closing(&self, _: &[Body<'_>]) {}
}

/// A frame in code that is about to be freed, or with no `body`, that has been already.
struct Violation<'a> {
    machine: &'a Machine,
    frame: Frame,
    body: Option<&'a Body<'a>>,
    owner: StackOwner,
    stack: StackId,
}

impl fmt::Display for Violation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |function| &self.machine.code.functions.get(function).name;
        if let Frame::Return(address) = self.frame {
            write!(f, "return address {address} ")?;
        }
        match self.body {
            Some(Body { location, .. }) => {
                let Tag { function, version, .. } = Tag::decode(location.tag);
                let (body, name) = (location.body, name(function));
                write!(f, "is in {body} (`{name}`, version {version}), ")?;
                write!(f, "which is about to be freed")?;
            }
            None => write!(f, "is in code that has been freed")?,
        }
        write!(f, ", on {} of ", self.stack)?;
        match self.owner {
            StackOwner::Carrier(number) => write!(f, "carrier {number}"),
            StackOwner::Task(function) => write!(f, "a task of `{}`", name(function)),
            StackOwner::Continuation(number) => write!(f, "continuation {number}"),
        }
    }
}

/// Going on would run freed code.
fn abort(violation: &Violation<'_>) -> ! {
    _ = writeln!(std::io::stderr(), "verify failed: {violation}");
    std::process::abort()
}
