//! Work that the open walk offers to other threads.

use crate::sync::RwLock;
use std::sync::PoisonError;

/// It is given a way to ask whether to stop early.
type Work<'a> = dyn Fn(&mut dyn FnMut() -> bool) + Sync + 'a;

/// Helpers hold the lock for as long as they work. So they see all that the walker saw when it made the offer, and
/// once it has withdrawn that, it sees all that they did.
pub(crate) struct SharedWork(RwLock<Option<&'static Work<'static>>>);

impl SharedWork {
    pub(crate) fn new() -> Self {
        Self(RwLock::new(None))
    }

    fn set(&self, work: Option<&'static Work<'static>>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = work;
    }

    /// Keeps helpers out, across a fork.
    pub(crate) fn freeze(&self) -> impl Sized {
        self.0.write()
    }

    /// Offers `work` while `own` runs, and then waits for those who have taken it up. The caller has the open walk.
    pub(crate) fn during<R>(&self, work: &Work<'_>, own: impl FnOnce() -> R) -> R {
        struct Made<'a>(&'a SharedWork);
        impl Drop for Made<'_> {
            fn drop(&mut self) {
                self.0.set(None);
            }
        }

        let _made = Made(self);
        // SAFETY: it is used only under the lock, and `_made` withdraws it before the borrow ends.
        self.set(Some(unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(work) }));
        own()
    }

    /// Says whether there was any. It does not wait for an offer that is being made or withdrawn.
    pub(crate) fn join(&self, should_stop: &mut dyn FnMut() -> bool) -> bool {
        self.0.try_read().is_ok_and(|offered| offered.map(|work| work(should_stop)).is_some())
    }
}
