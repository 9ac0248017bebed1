//! Calling an embedder's code from the middle of an operation.

use crate::observer::Observer;
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

/// Holds back the first panic of an embedder's code until the cache is in order again.
#[derive(Default)]
#[must_use]
pub(crate) struct DeferredPanic(Option<Box<dyn Any + Send>>);

impl DeferredPanic {
    pub(crate) fn shield(&mut self, callback: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(callback)) {
            self.0.get_or_insert(panic);
        }
    }

    pub(crate) fn tell(&mut self, observers: &[Arc<dyn Observer>], news: impl Fn(&dyn Observer)) {
        for observer in observers {
            self.shield(|| news(&**observer));
        }
    }

    pub(crate) fn absorb(&mut self, other: Self) {
        self.0 = self.0.take().or(other.0);
    }

    pub(crate) fn resume(self) {
        if let Some(panic) = self.0 {
            resume_unwind(panic);
        }
    }
}

/// A panic is ignored: the caller may be in the middle of a mount.
pub(crate) fn tell_pause(observers: &[Arc<dyn Observer>], pause: stackwalk::Pause) {
    DeferredPanic::default().tell(observers, |observer| observer.pause(pause));
}
