//! Long walks, divided among the threads that a host lends.

use super::part::Part;
use super::stages::{Progress, Walk};
use super::visit::Visitor;
use crate::error::Error;
use crate::plant;
use crate::registry::Registry;
use crate::registry::{refuses_walks, refusing_walks};
use crate::sync::scaled;
use crate::thread::blocking_undisturbed;
use std::sync::Weak;

/// How many of its breaks a thread works through before each call for help: about a millisecond, which is worth
/// waking a thread for, and waiting for it at the end.
const BREAKS_PER_CALL: usize = scaled(512, 1);

impl Registry {
    /// Has long walks, such as a code cache's first cycle after many stacks have run, call `wake` for a thread to
    /// [`help`](Self::help) them. It stays for as long as it has a strong reference.
    ///
    /// Each thread that is at work on such a walk calls it about once a millisecond. It should wake one thread that is
    /// idle, if there is one, and not wait for that.
    pub fn add_helper(&self, wake: Weak<dyn Fn() + Send + Sync>) {
        self.shared.helpers.push(wake);
    }

    /// Works on the open walk, if that has [called for help](Self::add_helper), and says whether there was such a call. Others
    /// may have taken all its stacks by then.
    ///
    /// It returns when no stack is left to take, or when `should_stop`, which it asks every few microseconds, gives
    /// true. Any thread may call it at any time, and counts as blocked meanwhile. `should_stop` must not wait: the walk
    /// ends only when its helpers have left.
    pub fn help(&self, mut should_stop: impl FnMut() -> bool) -> bool {
        !self.is_left_behind()
            && !refuses_walks(self)
            && blocking_undisturbed(|| self.shared.shared_work.join(&mut should_stop))
    }

    fn call_for_help(&self) {
        self.shared.helpers.all().iter().for_each(|wake| wake());
    }
}

impl Walk {
    /// Finishes this walk with any [helpers](Registry::add_helper), each of which gets a `visitor` of its own. All of
    /// those have been dropped when it returns. One that gives `Break` is not obeyed.
    pub fn finish_with_helpers<V: Visitor>(
        &mut self,
        visitor: impl Fn() -> V + Sync,
    ) -> Result<(), Error> {
        self.take_turn(|walk| {
            let _finished = walk.handshake(None)?;
            walk.with_part(|part, registry| part.finish_with_helpers(registry, visitor));
            Ok(())
        })
    }
}

impl Part {
    fn finish_with_helpers<V: Visitor>(
        &mut self,
        registry: &Registry,
        visitor: impl Fn() -> V + Sync,
    ) {
        let (mut own, mut breaks) = (visitor(), 1..);
        if self.visit(&mut own, || breaks.next() >= Some(BREAKS_PER_CALL)) == Progress::Finished {
            return;
        }
        if !registry.shared.helpers.all().is_empty() {
            let pass = self.pass.clone();
            let help = |should_stop: &mut dyn FnMut() -> bool| {
                let (mut part, mut visitor) = (Part::new(pass.clone()), visitor());
                refusing_walks(registry, || {
                    part.visit_calling(registry, &mut visitor, should_stop)
                });
            };
            registry.shared.shared_work.during(&help, || {
                registry.call_for_help();
                self.visit_calling(registry, &mut own, &mut || false);
            });
            plant!(ForgetWhatHelpersLeave => return);
            // A new part takes what the helpers have given back.
            *self = Part::new(self.pass.clone());
        }
        while self.visit(&mut own, || false) == Progress::Paused {}
    }

    /// Visits, and calls for help now and then.
    fn visit_calling(
        &mut self,
        registry: &Registry,
        visitor: &mut impl Visitor,
        should_stop: &mut dyn FnMut() -> bool,
    ) {
        let mut breaks = 0_usize;
        let _progress = self.visit(visitor, || {
            breaks += 1;
            if breaks.is_multiple_of(BREAKS_PER_CALL) {
                registry.call_for_help();
            }
            should_stop()
        });
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn visitor_does_not_help_the_walk_that_it_is_in() {
        let registry = Registry::new();
        let help =
            || [refusing_walks(&registry, || registry.help(|| true)), registry.help(|| true)];
        assert_eq!(registry.shared.shared_work.during(&|_| (), help), [false, true]);
    }
}
