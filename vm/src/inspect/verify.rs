//! `--verify`: a second opinion on each batch of frees.
//!
//! It shares only the frame walker with the reclaimer. It finds the stacks in the VM's own tables
//! rather than the registry's, and reads each afresh rather than from a summary. A frame that the walker would
//! miss for want of an anchor is left to the cache's own check, whose findings end the run.

use std::collections::HashSet;
use std::fmt;
use std::io::Write;
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use codecache::{Body, Location, Observer, Phase};
use stackwalk::{Frame, World};

use crate::program::{FunctionId, Tag};
use crate::report::Error;
use crate::runtime::{Machine, NumberedCarrier};

/// A carrier that has to be interrupted goes unchecked, so one that is merely slow gets longer to
/// stop than a cycle would give it.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Verifier {
    /// Weak, since the machine's cache holds its observers.
    machine: OnceLock<Weak<Machine>>,
}

impl Verifier {
    pub(crate) fn watch(&self, machine: Weak<Machine>) {
        self.machine.get_or_init(|| machine);
    }
}

impl Observer for Verifier {
    fn freeing(&self, bodies: &[Body<'_>]) {
        let Some(machine) = self.machine.get().and_then(Weak::upgrade) else { return };
        let verify = |world: &mut World| check(&machine, world, bodies);
        let options = machine.walk_options(PATIENCE);
        if let Err(error) = machine.code.cache.registry().stop_the_world(&options, verify) {
            machine.end(Err(Error::system(format!("cannot verify: {error}"))));
        }
    }

    fn closing(&self, _: &[Body<'_>]) {}

    fn phase(&self, _: &Phase) {
        let Some(machine) = self.machine.get().and_then(Weak::upgrade) else { return };
        if let Some(call) = machine.code.cache.missing_anchors().first() {
            abort(format_args!("{call}"));
        }
    }
}

fn check(Machine { code, tasks, .. }: &Machine, world: &mut World, condemned: &[Body<'_>]) {
    let condemned: HashSet<_> = condemned.iter().map(|body| body.location.body).collect();
    let name = |function| &code.functions.get(function).name;
    let mut check_stack = |stack, owner: fmt::Arguments<'_>| {
        // A carrier that was interrupted, not stopped, has no precise walk to give.
        for &frame in world.frames(stack).unwrap_or_default() {
            let Some(pc) = frame.code() else { continue };
            let place = match code.cache.lookup(pc) {
                Some(Location { body, tag, .. }) if condemned.contains(&body) => {
                    let Tag { function, version, .. } = Tag::decode(tag);
                    let name = name(function);
                    format!("{body} (`{name}`, version {version}), which is about to be freed")
                }
                Some(_) => continue,
                None => "code that has been freed".to_owned(),
            };
            let subject = match frame {
                Frame::Return(address) => format!("return address {address} "),
                _ => String::new(),
            };
            abort(format_args!("{subject}is in {place}, on {stack} of {owner}"));
        }
    };

    for NumberedCarrier { number, stack, .. } in tasks.carriers.list() {
        check_stack(stack, format_args!("carrier {number}"));
    }
    tasks.scheduler.for_each_task(|task| {
        if let Some(stack) = task.stack {
            check_stack(stack, format_args!("a task of `{}`", name(FunctionId(task.label as u32))));
        }
    });
    for (index, slot) in tasks.continuations.iter() {
        if let Some(stack) = slot.stack() {
            check_stack(stack, format_args!("continuation {}", index + 1));
        }
    }
}

/// Going on could run freed code.
fn abort(complaint: fmt::Arguments<'_>) -> ! {
    _ = writeln!(std::io::stderr(), "verify failed: {complaint}");
    std::process::abort()
}
