//! The caller's writer, lent to every task for the length of a run.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use parking_lot::Mutex;

struct Borrowed(NonNull<dyn Write + Send>);

// SAFETY: it stands for a `&mut (dyn Write + Send)`.
unsafe impl Send for Borrowed {}

#[derive(Default)]
pub(crate) struct Output(Mutex<Option<Borrowed>>);

impl Output {
    /// Lines go to `writer` while `run` runs. Tasks that print later than that print nothing.
    pub(crate) fn lend<R>(&self, writer: &mut (dyn Write + Send), run: impl FnOnce() -> R) -> R {
        struct LoanGuard<'a>(&'a Output);
        impl Drop for LoanGuard<'_> {
            fn drop(&mut self) {
                *self.0.0.lock() = None;
            }
        }

        // SAFETY: only the lifetime changes, and `LoanGuard` ends all use before the borrow does.
        let writer: &mut (dyn Write + Send + 'static) = unsafe { std::mem::transmute(writer) };
        let _recall = LoanGuard(self);
        *self.0.lock() = Some(Borrowed(writer.into()));
        run()
    }

    /// Writes `line` whole, counting as blocked meanwhile.
    pub(crate) fn write(&self, line: &str) -> io::Result<()> {
        stackwalk::blocking(|| {
            let mut lent = self.0.lock();
            let Some(Borrowed(writer)) = &mut *lent else { return Ok(()) };
            // SAFETY: the writer is still lent, and the lock makes it ours.
            let writer = unsafe { writer.as_mut() };
            // A panic cannot unwind through the guest's older frames.
            catch_unwind(AssertUnwindSafe(|| writer.write_all(line.as_bytes())))
                .unwrap_or_else(|_| Err(io::Error::other("the writer panicked")))
        })
    }
}
