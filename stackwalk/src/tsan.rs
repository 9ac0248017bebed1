//! Tells ThreadSanitizer how the library orders a C program's threads.
//!
//! That program is instrumented and the library is not. So the sanitizer sees none of our locks and atomics, and yet it
//! sees our calls of `memcpy` and `free`. It is told to overlook those, and is given the order that matters to the host:
//!
//! ```text
//!   a managing call (publish, reclaim, scan)  ---->  every later call
//!   a running call (load, safepoint, mount)   ---->  every later managing call
//! ```
//!
//! Two running calls order nothing, so a race between threads that only run compiled code is still reported.

use crate::sys::ThreadSanitizer;
use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Running,
    Managing,
}

/// One for each role.
static CLOCKS: [u64; 2] = [0; 2];

thread_local!(static ROLE: Cell<Option<Role>> = const { Cell::new(None) });

/// Turns the rest on, if the sanitizer is there. Only the C API does: in a Rust program the library is instrumented too.
#[inline]
pub fn detect() {
    ThreadSanitizer::get().inspect(|runtime| runtime.note_uninstrumented_library());
}

/// Orders what the host has stored so far before each later atomic load of `word`.
#[inline]
pub fn publish_through(word: impl FnOnce() -> *const usize) {
    ThreadSanitizer::get().inspect(|runtime| (runtime.release)(word().addr()));
}

/// While it lives, the thread runs our code and not the host's.
#[must_use]
pub struct InLibrary(bool);

impl InLibrary {
    /// For a thread that may be running compiled code.
    #[inline(always)]
    pub fn running() -> Self {
        Self(ThreadSanitizer::sees_only_the_host() && enter(Role::Running))
    }

    /// For one that may change or free code, or read other threads' stacks.
    #[inline(always)]
    pub fn managing() -> Self {
        Self(ThreadSanitizer::sees_only_the_host() && enter(Role::Managing))
    }
}

impl Drop for InLibrary {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 {
            leave();
        }
    }
}

/// Runs a callback of the host's, which may come back on another thread.
#[inline(always)]
pub fn in_host<R>(callback: impl FnOnce() -> R) -> R {
    struct Away(Option<Role>);
    impl Drop for Away {
        #[inline(always)]
        fn drop(&mut self) {
            self.0.map(enter);
        }
    }
    let _away = Away(if ThreadSanitizer::sees_only_the_host() { leave() } else { None });
    callback()
}

/// Runs the host's function that releases a body's data. The threads that used the data may never have called the
/// library, so the sanitizer cannot know that they have finished. It overlooks this function's own reads and writes.
pub fn releasing(callback: impl FnOnce()) {
    struct Ignoring(&'static ThreadSanitizer);
    impl Drop for Ignoring {
        fn drop(&mut self) {
            (self.0.end_ignoring)();
        }
    }
    let runtime = ThreadSanitizer::get().filter(|_| ThreadSanitizer::sees_only_the_host());
    in_host(|| {
        let _ignoring = runtime.inspect(|runtime| (runtime.begin_ignoring)()).map(Ignoring);
        callback();
    });
}

fn clock(role: Role) -> usize {
    (&raw const CLOCKS[role as usize]).addr()
}

/// Says whether the thread was outside.
#[cold]
#[inline(never)]
fn enter(role: Role) -> bool {
    let Some(runtime) = ThreadSanitizer::get().filter(|_| ROLE.get().is_none()) else {
        return false;
    };
    ROLE.set(Some(role));
    (runtime.release)(clock(role));
    (runtime.begin_ignoring)();
    true
}

#[cold]
#[inline(never)]
fn leave() -> Option<Role> {
    let (runtime, role) = (ThreadSanitizer::get()?, ROLE.take()?);
    (runtime.end_ignoring)();
    (runtime.acquire)(clock(Role::Managing));
    if role == Role::Managing {
        (runtime.acquire)(clock(Role::Running));
    }
    Some(role)
}
