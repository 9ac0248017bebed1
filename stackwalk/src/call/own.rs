//! A thread's side: beginning a call, and the records that it keeps for that.

use super::table::{CallRecord, CallTable, Owner};
use crate::addr::{CodeAddr, StackAddr, StackBounds};
use crate::error::Error;
use crate::sync::Ordering::SeqCst;
use crate::sync::{Arc, CALLS, Cell, LAST_CALL, ThreadToken, fence};
use crate::{plant, sys};
use std::ptr::{self, NonNull};
use std::sync::atomic::compiler_fence;

/// An open call. Dropping it, on any thread, ends it.
#[derive(Debug)]
#[must_use]
pub struct Call(NonNull<CallRecord>);

impl Call {
    /// Opens a call of what `load` gives, on the stack that has `sp`. It reads the `cell` again once walks can see
    /// that address, and goes on only if it is still there. `exuvia_inline.h` has the same steps in C.
    ///
    /// # Safety
    /// `last` is what the calling thread has had in `LAST_CALL`.
    #[inline(always)]
    pub(crate) unsafe fn begin(
        table: &CallTable,
        last: *const (),
        sp: StackAddr,
        load: impl Fn() -> Option<CodeAddr>,
        cell: impl Fn() -> CodeAddr,
    ) -> Result<Option<(Self, CodeAddr)>, Error> {
        // SAFETY: the thread holds it.
        let last = unsafe { last.cast::<CallRecord>().as_ref() };
        let record = match last.filter(|it| it.table == table.number && it.is_closed()) {
            Some(record) => record,
            None => another_record(table)?,
        };
        let call = Self(record.into());
        while let Some(code) = load() {
            record.open(code, sp);
            plant!(CallWithoutAFence => return Ok(Some((call, code))));
            // The partner of both is `sys::fence_others` in `CallTable::ask_all`.
            if record.needs_fence {
                std::hint::cold_path();
                fence(SeqCst)
            } else {
                compiler_fence(SeqCst)
            }
            if cell() == code {
                return Ok(Some((call, code)));
            }
            std::hint::cold_path();
        }
        Ok(None)
    }

    /// Gives the word to which a release store of zero ends the call.
    #[inline]
    pub fn into_word(self) -> *mut usize {
        std::mem::ManuallyDrop::new(self).0.as_ptr().cast()
    }

    /// # Safety
    /// `word` is null, or came from `into_word` and has not been used since.
    pub unsafe fn from_word(word: *mut usize) -> Option<Self> {
        NonNull::new(word.cast()).map(Self)
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the table keeps a record that is open, even as it is dropped.
        unsafe { self.0.as_ref() }.close();
    }
}

/// All the records of one thread.
struct Records {
    owner: Owner,
    tables: Vec<InTable>,
}

struct InTable {
    /// It has at least one.
    all: Vec<Arc<CallRecord>>,
    /// Some of those, which were closed when the thread last looked at them all.
    spare: Vec<*const CallRecord>,
}

/// For a nested call, one beside a parked fiber's, or one of another registry.
#[cold]
#[inline(never)]
fn another_record<'a>(table: &CallTable) -> Result<&'a CallRecord, Error> {
    sys::using_thread_locals(|| {
        if CALLS.with(Cell::get).is_null() {
            let records = sys::undisturbed(Records::new);
            CALLS.with(|it| it.set(Box::into_raw(records).cast_const().cast()));
        }
        // SAFETY: they are this thread's until it ends, and nothing below comes back here.
        let records = unsafe { &mut *CALLS.with(Cell::get).cast::<Records>().cast_mut() };
        LAST_CALL.with(|it| it.set(ptr::null()));
        let record = sys::keeping_errno(|| records.closed_in(table))?;
        LAST_CALL.with(|it| it.set(record.cast()));
        // SAFETY: the thread holds it for as long as the table does.
        Ok(unsafe { &*record })
    })
}

impl Records {
    fn new() -> Box<Self> {
        static AT_EXIT: sys::ExitHook = sys::ExitHook::new(Records::give_up);
        // Without it, a call that the thread never ends stays open after its exit.
        let stack = sys::first_stack().unwrap_or(StackBounds::EMPTY);
        let owner = Owner { token: ThreadToken::current(), stack };
        AT_EXIT.arm();
        Box::new(Self { owner, tables: Vec::new() })
    }

    fn give_up() {
        let _ours = crate::tsan::InLibrary::running();
        LAST_CALL.with(|it| it.set(ptr::null()));
        let records = CALLS.with(|it| it.replace(ptr::null())).cast::<Self>().cast_mut();
        if !records.is_null() {
            // SAFETY: `another_record` boxed them.
            let records = unsafe { Box::from_raw(records) };
            records.tables.iter().flat_map(|it| &it.all).for_each(|it| it.lose_thread());
        }
    }

    fn closed_in(&mut self, table: &CallTable) -> Result<*const CallRecord, Error> {
        let Some(own) = self.tables.iter_mut().find(|it| it.all[0].table == table.number) else {
            // Those that only this thread has are of registries that have gone.
            self.tables.retain(|it| Arc::strong_count(&it.all[0]) > 1);
            let first = table.add(self.owner)?;
            let record = Arc::as_ptr(&first);
            self.tables.push(InTable { all: vec![first], spare: Vec::new() });
            return Ok(record);
        };
        if own.spare.is_empty() {
            own.spare.extend(own.all.iter().filter(|it| it.is_closed()).map(Arc::as_ptr));
            // So that the next look at them all is paid for by as many calls.
            while own.spare.len() <= own.all.len() / 4 {
                let record = table.add(self.owner)?;
                own.spare.push(Arc::as_ptr(&record));
                own.all.push(record);
            }
        }
        Ok(own.spare.pop().expect("some were just added"))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::stack::StackTable;

    #[test]
    fn thread_keeps_the_records_of_live_registries_and_drops_the_others() {
        let owner = Owner { token: ThreadToken::current(), stack: StackBounds::EMPTY };
        let mut records = Records { owner, tables: Vec::new() };
        let [first, gone, last] =
            [(); 3].map(|()| CallTable::new(&Arc::new(StackTable::new(|_, _| ()))));
        records.closed_in(&first).unwrap();
        records.closed_in(&gone).unwrap();
        drop(gone);
        records.closed_in(&last).unwrap();
        assert_eq!(
            Vec::from_iter(records.tables.iter().map(|it| it.all[0].table)),
            [first.number, last.number]
        );
    }

    #[test]
    fn thread_that_has_no_closed_record_makes_a_quarter_more() {
        let owner = Owner { token: ThreadToken::current(), stack: StackBounds::EMPTY };
        let (mut records, table) = (
            Records { owner, tables: Vec::new() },
            CallTable::new(&Arc::new(StackTable::new(|_, _| ()))),
        );
        let mut sizes = Vec::from_iter((0..1000).map(|_| {
            // SAFETY: the table holds it.
            unsafe { &*records.closed_in(&table).unwrap() }.open(CodeAddr(8), StackAddr(0));
            records.tables[0].all.len()
        }));
        sizes.dedup();
        assert!(sizes.is_sorted_by(|before, after| after - before >= before / 4), "{sizes:?}");
        records.tables[0].all.iter().for_each(|it| it.close());
    }
}
