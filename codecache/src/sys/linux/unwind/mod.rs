//! Tells the unwinder that panics and exceptions use of each body's `.eh_frame`.
//!
//! | unwinder | one registration is | and it keeps them in |
//! | --- | --- | --- |
//! | libgcc up to 12 | a whole section | a list, which each withdrawal and each lookup searches |
//! | libgcc from 13 | a whole section | a tree, which up to 14.2 loses a range that straddles the start of an earlier one |
//! | LLVM's libunwind | one description, whose range it copies | an array |
//!
//! libgcc also frees what a concurrent lookup reads, so a registration that covers running code can
//! never be replaced. It is therefore given a few [`Window`]s, which last as long as the cache and
//! are filled in place. LLVM's cannot read those, and is given each description.

mod registration;
mod window;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use self::registration::Registration;
pub(crate) use self::registration::freeze_unwinder;
use self::window::Window;
use crate::eh_frame::{self, Description};
use crate::error::Error;
use crate::extent::GRANULE;
use crate::symbol::Symbol;

/// What the unwinder has been told of one cache's code.
pub(crate) struct UnwindTables(Kind);

enum Kind {
    Libgcc(WindowSet),
    /// By where each body starts.
    Llvm(HashMap<usize, Vec<Registration>>),
}

impl UnwindTables {
    /// Whether they are made from a symbol's `.eh_frame`, and not from its function table.
    pub(crate) const READ_EH_FRAME: bool = true;

    /// For addresses that have just been mapped.
    pub(crate) fn withdraw_stale(code: Range<usize>) {
        registration::withdraw_all_in(code);
    }

    pub(crate) fn new(code: Range<usize>) -> Result<Self, Error> {
        Ok(Self(match reads_whole_sections(code.start) {
            true => Kind::Libgcc(WindowSet::new(code)),
            false => Kind::Llvm(HashMap::new()),
        }))
    }

    /// For a body that nothing runs yet. The error says why they cannot take it.
    pub(crate) fn describe(
        &mut self,
        body: Range<usize>,
        symbol: &Arc<Symbol>,
    ) -> Result<(), &'static str> {
        let descriptions = eh_frame::descriptions(&symbol.eh_frame, &body);
        match &mut self.0 {
            Kind::Libgcc(windows) => windows.describe(granules(body), &descriptions)?,
            Kind::Llvm(registered) => {
                let register = |it: &Description<'_>| {
                    let first = &raw const symbol.eh_frame[it.offset];
                    // SAFETY: whoever published the body vouched for its symbol, which is the owner.
                    unsafe { Registration::new(it.code.clone(), first, symbol.clone()) }
                };
                registered.insert(body.start, descriptions.iter().map(register).collect());
            }
        }
        Ok(())
    }

    /// For a body that nothing runs, described or not.
    pub(crate) fn forget(&mut self, body: Range<usize>) {
        match &mut self.0 {
            Kind::Libgcc(windows) => windows.forget(granules(body)),
            Kind::Llvm(all) => drop(all.remove(&body.start)),
        }
    }
}

fn granules(body: Range<usize>) -> Range<usize> {
    body.start..body.end.next_multiple_of(GRANULE)
}

/// Whether the unwinder reads on past the first description that it is given. Nothing is registered at `unused`.
fn reads_whole_sections(unused: usize) -> bool {
    let (first, second) = (unused + 1..unused + 2, unused..unused + 1);
    let _probe = Registration::without_rules(second.start..first.end, &[first, second]);
    !registration::find(unused).is_null()
}

/// The windows of one cache, by their first address. Each is made when a body first needs it.
struct WindowSet {
    code: Range<usize>,
    windows: BTreeMap<usize, Window>,
    /// libgcc 12 looks for any higher address in the highest registration. This empty one keeps such
    /// lookups out of a window's last leaf, which may be changing.
    _fence: Registration,
}

impl WindowSet {
    fn new(code: Range<usize>) -> Self {
        let last = code.end - 1;
        let fence = Registration::without_rules(last..last, std::slice::from_ref(&(last..last)));
        Self { code, windows: BTreeMap::new(), _fence: fence }
    }

    fn describe(
        &mut self,
        mut extent: Range<usize>,
        descriptions: &[Description<'_>],
    ) -> Result<(), &'static str> {
        while !extent.is_empty() {
            let window = self.window_at(extent.start);
            let part = extent.start..extent.end.min(window.code().end);
            extent.start = part.end;
            window.describe(part, descriptions)?;
        }
        Ok(())
    }

    fn forget(&mut self, extent: Range<usize>) {
        let below = self.windows.range_mut(..extent.end).rev().map(|(_, window)| window);
        for window in below.take_while(|window| window.code().end > extent.start) {
            let code = window.code();
            window.forget(extent.start.max(code.start)..extent.end.min(code.end));
        }
    }

    fn window_at(&mut self, address: usize) -> &mut Window {
        let below = self.windows.range(..=address).next_back().map(|(_, window)| window.code());
        let start = below.filter(|code| code.contains(&address)).map(|code| code.start);
        let start = start.unwrap_or_else(|| self.add_window(address));
        self.windows.get_mut(&start).expect("it was just found or added")
    }

    /// A range that libgcc's tree loses is halved until it straddles nothing.
    fn add_window(&mut self, address: usize) -> usize {
        let vacant = blocks_at(address, &self.code)
            .filter(|block| self.windows.range(block.clone()).next().is_none());
        let window = vacant
            .map(Window::new)
            .find(|window| window.is_found() || window.code().len() == Window::SMALLEST)
            .expect("the smallest block around an address that is in no window is vacant");
        let start = window.code().start;
        self.windows.insert(start, window);
        start
    }
}

/// The ranges that a window for `address` may have, largest first. They grow with the distance from
/// the cache's start, so that windows are few and yet a cache that is hardly used has small ones.
fn blocks_at(address: usize, code: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    const LARGEST: usize = 1 << 20;
    const ALWAYS_ALLOWED: usize = 4 << 10;
    let sizes = (Window::SMALLEST.ilog2()..=LARGEST.ilog2()).rev().map(|bits| 1_usize << bits);
    let blocks = sizes.map(move |size| address & !(size - 1)..(address | (size - 1)) + 1);
    blocks.filter(|block| {
        let is_inside = code.start <= block.start && block.end <= code.end;
        is_inside && block.len() <= ALWAYS_ALLOWED.max((block.start - code.start) / 4)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_windows_cover_a_cache_wherever_it_lies() {
        for (capacity, most) in [(1 << 20, 40), (64 << 20, 120), (1 << 30, 1080)] {
            for start in (1..600).step_by(7).map(|page| page << 12) {
                let (code, mut next, mut count) = (start..start + capacity, start, 0);
                while next < code.end {
                    let block = blocks_at(next, &code).next().unwrap();
                    assert_eq!(block.start, next);
                    assert_eq!(blocks_at(block.end - 1, &code).next().unwrap(), block);
                    (next, count) = (block.end, count + 1);
                }
                assert!(count <= most, "{count} windows for {code:x?}");
            }
        }
    }
}
