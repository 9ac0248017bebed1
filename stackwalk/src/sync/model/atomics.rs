//! Loom's atomics, with a blind spot of its search closed.
//!
//! Loom tries the other order of two accesses only if the first is the *last* access to that atomic.
//! So when one thread loads a word, and another loads and then changes it, the second load hides the
//! first, which is never tried after the change. That is the shape of every handshake here.
//!
//! So each reader leaves a mark of its own before it loads, and a writer touches the marks that are
//! hidden. A mark is a condition variable that nobody waits on: to loom's scheduler two touches are a
//! race, yet they order no memory, and the load can still be stale.

use crate::sync::plain::Mutex;
use loom::sync::Condvar;
use loom::thread::{self, ThreadId};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// The threads that have loaded an atomic since it was last written, the latest last.
#[derive(Debug, Default)]
struct Readers(Mutex<Vec<(ThreadId, Arc<Condvar>)>>);

impl Readers {
    // A touch may switch threads, so none is made under the lock.
    fn load<T>(&self, load: impl FnOnce() -> T) -> T {
        let (me, mark) = (thread::current().id(), Arc::new(Condvar::new()));
        mark.notify_one();
        let value = load();
        let mut readers = self.0.lock();
        readers.retain(|&(reader, _)| reader != me);
        readers.push((me, mark));
        value
    }

    fn before_write(&self) {
        let mut hidden = std::mem::take(&mut *self.0.lock());
        hidden.pop();
        for (_, mark) in hidden.iter().filter(|(reader, _)| *reader != thread::current().id()) {
            mark.notify_one();
        }
    }
}

macro_rules! writers {
    ($($method:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub fn $method(&self, $($arg: $type),*) -> $result {
            self.readers.before_write();
            self.value.$method($($arg),*)
        }
    )*};
}

macro_rules! atomics {
    ($($name:ident($int:ty)),*) => {$(
        #[derive(Debug, Default)]
        pub struct $name {
            value: loom::sync::atomic::$name,
            readers: Readers,
        }

        impl $name {
            pub fn new(value: $int) -> Self {
                Self { value: value.into(), readers: Readers::default() }
            }

            pub fn load(&self, order: Ordering) -> $int {
                self.readers.load(|| self.value.load(order))
            }

            pub fn fetch_update(
                &self,
                set: Ordering,
                fetch: Ordering,
                mut update: impl FnMut($int) -> Option<$int>,
            ) -> Result<$int, $int> {
                let mut old = self.load(fetch);
                while let Some(new) = update(old) {
                    match self.compare_exchange(old, new, set, fetch) {
                        Ok(old) => return Ok(old),
                        Err(newer) => old = newer,
                    }
                }
                Err(old)
            }

            writers! {
                store(value: $int, order: Ordering) -> ();
                swap(value: $int, order: Ordering) -> $int;
                fetch_add(value: $int, order: Ordering) -> $int;
                fetch_sub(value: $int, order: Ordering) -> $int;
                fetch_and(value: $int, order: Ordering) -> $int;
                fetch_or(value: $int, order: Ordering) -> $int;
                compare_exchange(old: $int, new: $int, set: Ordering, fetch: Ordering)
                    -> Result<$int, $int>;
            }
        }
    )*};
}

atomics!(AtomicU32(u32), AtomicU64(u64), AtomicUsize(usize));
