//! Values that a forked child does not share with the threads that it has lost.

use crate::sys::forks;
use std::sync::atomic::{AtomicPtr, Ordering::AcqRel, Ordering::Acquire};

/// A value that starts afresh in each process. The parent's may be locked, or half changed.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    #[allow(clippy::new_without_default, reason = "statics need it to be `const`")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &T {
        crate::sys::settle_in();
        loop {
            // Pairs with the AcqRel below.
            let seen = self.0.load(Acquire);
            // SAFETY: a value that has been stored is never freed.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|it| it.0 == forks()) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((forks(), T::default())));
            if self.0.compare_exchange(seen, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let value = *self.0.get_mut();
        // SAFETY: it came from a box, and `&mut self` shows that nobody is using this process's.
        unsafe {
            if value.as_ref().is_some_and(|it| it.0 == forks()) {
                drop(Box::from_raw(value));
            }
        }
    }
}
