//! A walker's side: the calls that were open as it began.

use super::table::{Asked, CallRecord, CallTable};
use crate::addr::{CodeAddr, StackAddr, StackBounds};
use crate::error::Error;
use crate::id::{Epoch, StackId};
use crate::signal::Signal;
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, IS_MODEL, ThreadToken};
use crate::unwind::StackCopy;
use crate::{arch, sys};
use std::time::{Duration, Instant};

/// Long enough for a thread that has no core to get one.
const TIME_TO_STOP: Duration = Duration::from_millis(20);

/// A call that a walk has asked.
pub(crate) struct OpenCall {
    record: Arc<CallRecord>,
    pub(crate) stack: StackId,
    pub(crate) code: CodeAddr,
}

/// The calls that have yet to answer one walk.
pub(crate) struct Watch {
    /// Those that no earlier walk has met, and that will probably end by themselves.
    young: Vec<OpenCall>,
    old: Vec<OpenCall>,
}

impl Watch {
    pub(crate) fn begin(table: &CallTable, epoch: Epoch) -> Result<Self, Error> {
        let (mut young, mut old) = (Vec::new(), Vec::new());
        table.ask_all(|record, stack, asked| {
            let call = |code| OpenCall { record: record.clone(), stack, code };
            match asked {
                Asked::Closed => {}
                Asked::Before(code) => old.push(call(code)),
                Asked::JustNow(code) => {
                    record.first_asked.store(epoch.0, Relaxed);
                    if record.is_of_caller() { &mut old } else { &mut young }.push(call(code));
                }
            }
        })?;
        Ok(Self { young, old })
    }

    pub(crate) fn is_worth_waiting(&mut self) -> bool {
        self.young.retain(|call| call.record.is_still_open());
        !self.young.is_empty()
    }

    /// One that has not ended, until none is left.
    pub(crate) fn take(&mut self) -> Option<OpenCall> {
        std::iter::from_fn(|| self.young.pop().or_else(|| self.old.pop()))
            .find(|it| it.record.is_still_open())
    }
}

impl CallRecord {
    fn is_of_caller(&self) -> bool {
        self.owner.token == ThreadToken::current()
    }
}

impl OpenCall {
    pub(crate) fn first_asked(&self) -> Epoch {
        Epoch(self.record.first_asked.load(Relaxed))
    }

    /// Copies its frames and registers, and says whether it could. It can if the call was made on its
    /// thread's own stack, and that thread is there now, and is the caller or stops for `signal`. A call on a fiber
    /// may be running on any thread, or on none.
    pub(crate) fn examine(&self, signal: Option<Signal>, copy: &mut StackCopy) -> bool {
        let record = &*self.record;
        let attempt = |copy: &mut StackCopy| match record.owner.thread.as_ref().zip(signal) {
            _ if IS_MODEL || record.own_frames().is_none() => false,
            _ if record.is_of_caller() => arch::with_registers_on_stack(|sp| {
                // SAFETY: they are the caller's own frames.
                unsafe { record.copy_frames(sp, std::iter::empty(), copy) }
            }),
            Some((thread, signal)) => {
                thread.suspend(signal, Instant::now() + TIME_TO_STOP).is_ok_and(|stopped| {
                    let context = stopped.context();
                    // SAFETY: the thread is suspended, with this context.
                    context.signal_stack().is_none()
                        && unsafe {
                            record.copy_frames(context.lowest_live(), context.registers(), copy)
                        }
                })
            }
            None => false,
        };
        loop {
            copy.reserve();
            if !attempt(copy) {
                return false;
            } else if copy.is_whole() {
                return true;
            }
        }
    }
}

impl CallRecord {
    /// It does not allocate (rule 11).
    ///
    /// # Safety
    /// Its thread is the caller or is suspended, and has nothing live below `youngest`.
    unsafe fn copy_frames(
        &self,
        youngest: StackAddr,
        registers: impl Iterator<Item = usize>,
        copy: &mut StackCopy,
    ) -> bool {
        let frames = self.own_frames().filter(|it| self.is_still_open() && it.contains(youngest));
        let Some(live) = frames.map(|it| StackBounds { low: youngest, ..it }) else { return false };
        // SAFETY: it is the live part of a stack that is not changing.
        copy.append(registers.chain(unsafe { sys::words_in(live.low.0..live.high.0) }), &[live]);
        true
    }
}
