//! Every call to the operating system. Another system is one more folder with the items of `linux`.

mod frames;
#[cfg(loom)]
mod model;
#[cfg_attr(loom, allow(dead_code, unused_imports))]
#[cfg_attr(not(windows), path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod native;
mod thread_sanitizer;
mod turn;
#[cfg(target_arch = "x86_64")]
mod x86_64;

pub(crate) use frames::{FakeFrame, is_fake_local, words_in};
#[cfg(loom)]
pub use model::*;
#[cfg(not(loom))]
pub use native::*;
pub(crate) use thread_sanitizer::ThreadSanitizer;
pub(crate) use turn::Turn;

#[cfg(windows)]
impl crate::addr::StackBounds {
    /// The stack that the caller is on, as the thread's information block has it: a Win32 fiber's own, on that fiber.
    pub fn of_caller() -> Self {
        running_stack()
    }
}

/// How to find the caller of an interrupted function. Its frame record is incomplete for the first
/// instructions of its prologue, and gone at its `ret`.
pub(crate) enum Caller {
    /// In the frame record at this address.
    Record(usize),
    /// The frame pointer is still, or again, the caller's, and this is the return address.
    Frameless(usize),
}

/// A call that the system refused.
pub(crate) struct Refused {
    pub(crate) call: &'static str,
    pub(crate) cause: std::io::Error,
}

/// A thread that a [`Suspension`] has stopped.
#[derive(Clone, Copy)]
pub(crate) struct Stopped<'a> {
    pub(crate) context: Context<'a>,
    pub(crate) since: std::time::Instant,
}

/// What a [`CpuTimer`] says as it fires.
#[derive(Clone, Copy)]
pub(crate) struct Tick {
    pub(crate) token: u32,
    /// How many periods it stands for.
    pub(crate) periods: u64,
}

/// How many signals of one number the process has handled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Ours, and they ran a callback or suspended their thread.
    pub own: u64,
    /// Not ours, so they went to the handler that was there before.
    pub foreign: u64,
    /// Ours, but with nothing to do: the callback was gone, disabled, running or being replaced.
    pub dropped: u64,
}

/// What a thread is doing, as far as that can be told without disturbing it.
#[cfg_attr(any(windows, loom), allow(dead_code))]
pub(crate) enum ThreadState {
    /// It has ended, or never runs the program's code.
    Frameless,
    Live {
        /// Whether it cannot be suspended now.
        is_masked: bool,
        /// Set if it sleeps in a system call, with every return address on its stack.
        sleeper: Option<Sleeper>,
    },
    /// It may be starting, or have just exited.
    Unknown,
}

/// The registers that the system shows of a sleeping thread. The callee-saved ones are not among them.
#[derive(Clone, Copy)]
pub(crate) struct Sleeper {
    pub(crate) sp: crate::addr::StackAddr,
    pub(crate) pc: crate::addr::CodeAddr,
    pub(crate) arguments: [usize; 6],
    /// If so, suspending it cuts nothing short.
    pub(crate) awaits_mutex: bool,
}
