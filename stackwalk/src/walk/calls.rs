//! The part of the handshake that deals with [calls that ask nothing](crate::call).

use super::capture::Interrupts;
use super::pass::Opening;
use super::stages::Progress;
use super::visit::WalkOptions;
use crate::call::{OpenCall, Watch};
use crate::registry::{Report, StackInfo, StackState};
use crate::sync::{Backoff, IS_MODEL};
use std::time::Instant;

/// Has walks with these options give each new call a little time to end. That pays only if a call can reach more code
/// than it entered.
pub fn await_calls(options: &mut WalkOptions) {
    options.awaits_calls = true;
}

impl Opening {
    /// Reports each call of `watch` that does not end in time.
    pub(super) fn report_calls(
        &self,
        watch: &mut Watch,
        options: &WalkOptions,
        opened: Instant,
        until: Option<Instant>,
    ) -> Progress {
        let is_time_up = || until.is_some_and(|until| Instant::now() >= until);
        let patience = options.interrupts.map_or(Interrupts::DEFAULT_PATIENCE, |it| it.patience);
        let (waits, mut backoff) = (options.awaits_calls && !IS_MODEL, Backoff::default());
        while waits && watch.is_worth_waiting() && opened.elapsed() < patience.min(options.deadline)
        {
            if is_time_up() {
                return Progress::Paused;
            }
            backoff.snooze();
        }
        while let Some(call) = watch.take() {
            self.registry.shared.carriers.deliver(self.epoch, vec![self.report(&call)]);
            if is_time_up() {
                return Progress::Paused;
            }
        }
        Progress::Finished
    }

    fn report(&self, call: &OpenCall) -> Report {
        let mut found = self.search.examine_copy(call.stack, &[call.code.0]);
        found.roots.clear();
        let stack = StackInfo {
            unseen_since: Some(call.first_asked().0),
            ..StackInfo::new(call.stack, StackState::Calling, None, 0)
        };
        Report { stack, found }
    }
}
