//! A process whose threads and memory a model plays. Each thread blocks every signal, so it is only ever read asleep.

use super::{OwnStack, Signal, Suspension, ThreadHandle};
use crate::addr::{CodeAddr, StackAddr, StackBounds};
use crate::sys::{Refused, Sleeper, ThreadState};
use loom::sync::Mutex;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

/// What the kernel would know. Each use of it is one step of the model.
#[derive(Default)]
pub struct PlayedProcess {
    /// By their ids.
    pub threads: BTreeMap<i32, PlayedThread>,
    /// The words that are not zero, by their addresses.
    pub memory: BTreeMap<usize, usize>,
}

/// One of its threads.
#[derive(Default)]
pub struct PlayedThread {
    /// It changes with every step of the thread.
    pub run_time: u64,
    /// If not, it sleeps on its own stack.
    pub is_awake: bool,
    /// Threads are listed in this order, and then in that of their ids.
    pub started_at: u64,
}

thread_local!(static PLAYED: RefCell<Option<Rc<Mutex<PlayedProcess>>>> = const { RefCell::new(None) });

impl PlayedProcess {
    /// Makes it that of the running model.
    pub fn install(self) {
        PLAYED.set(Some(Rc::new(Mutex::new(self))));
    }

    /// One step.
    pub fn with<R>(step: impl FnOnce(&mut Self) -> R) -> R {
        let played = PLAYED.with_borrow(Clone::clone).expect("the model has installed one");
        step(&mut played.lock().unwrap())
    }

    /// The stack of thread `id`.
    pub fn stack_of(id: i32) -> StackBounds {
        let low = (id as usize) << 12;
        StackBounds { low: StackAddr(low), high: StackAddr(low + 64) }
    }
}

pub(crate) struct Process;

impl Process {
    pub(crate) fn open() -> Result<Self, Refused> {
        Ok(Self)
    }

    /// It is none of the played threads.
    pub(crate) fn caller(&self) -> Result<(i32, StackBounds), Refused> {
        Ok((0, StackBounds::ALL))
    }

    pub(crate) fn count_threads(&self) -> Result<usize, Refused> {
        Ok(PlayedProcess::with(|it| it.threads.len()))
    }

    pub(crate) fn for_each_thread(
        &self,
        visit: impl FnMut(i32) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        let mut threads = PlayedProcess::with(|it| {
            Vec::from_iter(it.threads.iter().map(|(&id, thread)| (thread.started_at, id)))
        });
        threads.sort_unstable();
        threads.into_iter().map(|(_, id)| id).try_for_each(visit)
    }

    pub(crate) fn open_thread(&self, id: i32) -> Result<Option<ThreadHandle>, Refused> {
        Ok(Some(ThreadHandle::with_id(id)))
    }

    pub(crate) fn run_time(&self, thread: &ThreadHandle) -> Option<u64> {
        PlayedProcess::with(|it| Some(it.threads.get(&thread.id())?.run_time))
    }

    pub(crate) fn waiter(&self, _thread: &ThreadHandle) -> Option<Sleeper> {
        None
    }

    pub(crate) fn state_of(&self, thread: &ThreadHandle, _signal: Signal) -> ThreadState {
        let sp = PlayedProcess::stack_of(thread.id()).low;
        let sleeper = Sleeper { sp, pc: CodeAddr(0), arguments: [0; 6], awaits_mutex: false };
        PlayedProcess::with(|it| match it.threads.get(&thread.id()) {
            Some(it) => {
                ThreadState::Live { is_masked: true, sleeper: (!it.is_awake).then_some(sleeper) }
            }
            None => ThreadState::Unknown,
        })
    }

    pub(crate) fn own_stack(
        &self,
        thread: &ThreadHandle,
        _suspension: Option<&Suspension>,
        _known: &mut OwnStack,
        _sp: Option<StackAddr>,
    ) -> Option<StackBounds> {
        Some(PlayedProcess::stack_of(thread.id()))
    }

    pub(crate) fn is_in_handler(&self, _sp: StackAddr, _end: StackAddr) -> bool {
        false
    }

    pub(crate) fn end_of_unknown_stack(&self, _thread: i32, sp: StackAddr) -> StackAddr {
        sp
    }

    pub(crate) fn read(&self, memory: StackBounds, mut visit: impl FnMut(&[usize])) -> bool {
        let words = |it: &mut PlayedProcess| {
            Vec::from_iter(it.memory.range(memory.low.0..memory.high.0).map(|(_, &word)| word))
        };
        visit(&PlayedProcess::with(words));
        true
    }

    pub(crate) fn read_used_pages(&self, memory: StackBounds, visit: impl FnMut(&[usize])) {
        self.read(memory, visit);
    }
}
