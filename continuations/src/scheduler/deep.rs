//! The parked tasks whose dedicated stacks have pages to give back.
//!
//! Giving them back at once would have a task that keeps going deep fault them in again each time. So it is listed,
//! and trimmed when a carrier next tidies up. Whoever holds the lock may use the stacks of those on the list.

use std::collections::BTreeSet;

use stackwalk::sync::plain::Mutex;

use super::task::{Stage, TaskRef};

#[derive(Default)]
pub(super) struct DeepTasks(Mutex<BTreeSet<TaskRef>>);

impl DeepTasks {
    /// # Safety
    /// The task is the caller's, and has left a dedicated stack that seems deep. It is [removed](Self::remove) before
    /// it runs again.
    #[cold]
    pub(super) unsafe fn add(&self, task: TaskRef) {
        task.set_listed_as_deep(true);
        self.0.lock().insert(task);
    }

    /// Also waits for a trim of it to end.
    #[cold]
    pub(super) fn remove(&self, task: TaskRef) {
        task.set_listed_as_deep(false);
        self.0.lock().remove(&task);
    }

    /// Trims those that are on the list now, and calls `between` with no lock held.
    pub(super) fn trim(&self, mut between: impl FnMut()) {
        let count = self.0.lock().len();
        for _ in 0..count {
            let mut tasks = self.0.lock();
            let Some(task) = tasks.pop_first() else { return };
            // SAFETY: it has left, and cannot run again while we hold the lock.
            unsafe {
                let Stage::Dedicated(fiber, memory) = &*task.stage() else { unreachable!() };
                memory.trim_below(fiber.left_at());
            }
            drop(tasks);
            between();
        }
    }
}
