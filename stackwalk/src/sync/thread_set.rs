//! Which threads are inside something, so that one can be refused where it would wait for itself.

use super::imp::ThreadToken;
use super::plain::Mutex;

/// Each thread asks only about itself, so the lock orders nothing and loom does not see it.
#[derive(Default)]
pub struct ThreadSet(Mutex<Vec<ThreadToken>>);

impl ThreadSet {
    pub fn has_caller(&self) -> bool {
        let threads = self.0.lock();
        !threads.is_empty() && threads.contains(&ThreadToken::current())
    }

    /// Keeps other threads out, across a fork.
    pub fn freeze(&self) -> impl Sized {
        self.0.lock()
    }

    pub fn freeze_if_empty(&self) -> Option<impl Sized> {
        Some(self.0.lock()).filter(|threads| threads.is_empty())
    }

    /// Adds the caller, until some thread gives the result to `leave`.
    pub(crate) fn join(&self) -> ThreadToken {
        let thread = ThreadToken::current();
        self.0.lock().push(thread);
        thread
    }

    pub(crate) fn leave(&self, member: ThreadToken) {
        let mut threads = self.0.lock();
        let place = threads.iter().position(|&thread| thread == member);
        threads.swap_remove(place.expect("it joined the set"));
    }

    /// Runs `work`, which stays on this thread, with the caller in the set.
    pub fn with_caller<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Member<'a>(&'a ThreadSet, ThreadToken);
        impl Drop for Member<'_> {
            fn drop(&mut self) {
                self.0.leave(self.1);
            }
        }

        let _member = Member(self, self.join());
        work()
    }
}
