//! A walker's side: the calls that were open as it began.

use super::table::{Asked, CallRecord, CallTable};
use crate::addr::CodeAddr;
use crate::error::Error;
use crate::id::{Epoch, StackId};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, ThreadToken};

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
                    let is_callers = record.owner.token == ThreadToken::current();
                    if is_callers { &mut old } else { &mut young }.push(call(code));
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

impl OpenCall {
    pub(crate) fn first_asked(&self) -> Epoch {
        Epoch(self.record.first_asked.load(Relaxed))
    }
}
