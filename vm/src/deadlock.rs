//! Says what each task waits for, once nothing can run.

use std::collections::BTreeMap;
use std::fmt::Write;

use continuations::TaskState;

use crate::bytecode::FunctionId;
use crate::machine::Machine;
use crate::runtime::{Shown, Wait};
use crate::{Error, GuestBacktrace};

/// Of the channels that one function's tasks wait on in one way, this many are named.
const CHANNELS_NAMED: usize = 16;

impl Wait {
    fn phrase(self) -> &'static str {
        match self {
            Self::Send => "to send on",
            Self::Receive => "to receive from",
        }
    }
}

/// `main` is the one to find out, in a `wait` on `channel`.
pub(crate) fn report(machine: &Machine, wait: Wait, channel: i64, main: &GuestBacktrace) -> Error {
    let mut waiters = BTreeMap::<_, BTreeMap<i64, usize>>::new();
    machine.scheduler.for_each_task(|task| {
        let (wait, channel) = match task.state {
            TaskState::Sending { tag } => (Wait::Send, tag),
            TaskState::Receiving { tag } => (Wait::Receive, tag),
            _ => return,
        };
        let channels = waiters.entry((task.label, wait)).or_default();
        *channels.entry(channel.cast_signed()).or_default() += 1;
    });

    let mut text = format!("main waits {} {}\n{main}", wait.phrase(), Shown(channel));
    for ((label, wait), channels) in waiters {
        let function = &machine.functions.get(FunctionId(label as u32)).name;
        let mut add = |tasks: usize, what: &dyn std::fmt::Display| {
            let (noun, verb) = if tasks == 1 { ("task", "waits") } else { ("tasks", "wait") };
            _ = write!(text, "\n{tasks} {noun} of `{function}` {verb} {} {what}", wait.phrase());
        };
        for (&channel, &tasks) in channels.iter().take(CHANNELS_NAMED) {
            add(tasks, &Shown(channel));
        }
        if channels.len() > CHANNELS_NAMED {
            add(channels.values().skip(CHANNELS_NAMED).sum(), &"other channels");
        }
    }
    Error::Deadlock(text)
}
