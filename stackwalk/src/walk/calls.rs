//! The part of the handshake that deals with [calls that ask nothing](crate::call).

use super::capture::Interrupts;
use super::pass::Opening;
use super::stages::Progress;
use super::visit::WalkOptions;
use crate::call::{OpenCall, Watch};
use crate::registry::{Report, StackInfo, StackState};
use crate::sync::{Backoff, IS_MODEL};
use crate::unwind::StackCopy;
use std::time::Instant;

/// Has walks with these options wait a little for each open call, and then examine it if they can. That pays only if
/// a call can reach more code than it entered.
pub fn examine_calls(options: &mut WalkOptions) {
    options.examines_calls = true;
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
        let (examines, mut backoff) = (options.examines_calls && !IS_MODEL, Backoff::default());
        while examines
            && watch.is_worth_waiting()
            && opened.elapsed() < patience.min(options.deadline)
        {
            if is_time_up() {
                return Progress::Paused;
            }
            backoff.snooze();
        }
        let mut copy = StackCopy::default();
        while let Some(call) = watch.take() {
            let signal = options.interrupts.map(|it| it.signal);
            let words = (examines && call.examine(signal, &mut copy)).then(|| copy.words());
            self.registry.shared.carriers.deliver(self.epoch, vec![self.report(&call, words)]);
            if is_time_up() {
                return Progress::Paused;
            }
        }
        Progress::Finished
    }

    fn report(&self, call: &OpenCall, words: Option<&[usize]>) -> Report {
        let mut found = self.search.examine_copy(call.stack, &[call.code.0]);
        found.frames.extend(self.search.examine_copy(call.stack, words.unwrap_or(&[])).frames);
        found.roots.clear();
        let stack = StackInfo {
            interrupted: words.is_some(),
            unseen_since: words.is_none().then(|| call.first_asked().0),
            ..StackInfo::new(call.stack, StackState::Calling, None, 0)
        };
        Report { stack, found }
    }
}
