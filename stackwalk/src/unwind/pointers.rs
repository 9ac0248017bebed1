//! Looking for pointers to any memory, and not only for frames of the code.

use crate::addr::CodeAddr;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// Has a walk report, as a [`Frame::Word`](crate::Frame::Word), each word that may point outside the code, whatever the
/// walker. A word that points into its own stack is left out.
#[derive(Clone)]
pub struct Pointers {
    /// Whether this walk needs to hear of a word. It is asked only where the findings do not outlast the walk, and while
    /// threads are suspended, so it neither locks nor allocates (rule 11).
    pub is_wanted: Arc<dyn Fn(CodeAddr) -> bool + Send + Sync>,
    /// Whether they may be pointers to data. Unlike a return address, one of those can lie only in a callee-saved
    /// register of a sleeping thread, which only a signal shows.
    pub may_be_data: bool,
}

impl Pointers {
    /// Where a process can have memory. No system maps the first page, and none has wider addresses.
    pub const PLAUSIBLE: Range<CodeAddr> = CodeAddr(4096)..CodeAddr(1 << 56);

    /// The words that a search for `code`, and for any `pointers`, takes up.
    pub(crate) fn widen(pointers: Option<&Self>, code: &Range<CodeAddr>) -> Range<CodeAddr> {
        let Range { start, end } = Self::PLAUSIBLE;
        pointers.map_or(code.clone(), |_| start.min(code.start)..end.max(code.end))
    }
}

impl fmt::Debug for Pointers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pointers").field("may_be_data", &self.may_be_data).finish_non_exhaustive()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn search_for_pointers_takes_up_the_heap_and_the_stacks_but_no_small_number() {
        let (heap, code) = (Box::new(0), CodeAddr(1 << 20)..CodeAddr(2 << 20));
        let pointers = Pointers { is_wanted: Arc::new(|_| true), may_be_data: true };
        let range = Pointers::widen(Some(&pointers), &code);
        let words = [(&raw const *heap).addr(), (&raw const code).addr(), 7, usize::MAX];
        assert_eq!(words.map(|it| range.contains(&CodeAddr(it))), [true, true, false, false]);
    }
}
