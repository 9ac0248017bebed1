//! Foreign memory: ranges that somebody else has allocated, and has handed over with the function that frees them.
//!
//! Each range is a body with no entry and no extent, and that function is its attachment. From the first one on, the
//! cache's walks report every word that may be a pointer, and this feature marks by those.
//!
//! Ranges that are adopted together call each other in a ring, and so live and die together.
//!
//! Another way to hand over memory is a caller of `CodeCache::adopt`, as `free_later` is. Below this folder, such a body is
//! called *outside*. `stackwalk`'s `thread/foreign.rs` is about foreign fibers, and has no part in this.

mod parked;
mod table;

pub(crate) use table::Foreign;

use crate::allocator::find_threads;
use crate::body::{BodyId, Location};
use crate::code::CodeCache;
use crate::error::Error;
use crate::ledger::Attachment;
use crate::symbol::Symbol;
use stackwalk::CodeAddr;
use stackwalk::internal::{Pointers, undisturbed};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

struct Release<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for Release<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|release| release());
    }
}

/// Memory of your own.
impl CodeCache {
    /// Calls `release` once no thread or fiber is in the `len` bytes at `memory`, can return there, or has a pointer into
    /// them or just past them in its registers or on its stack. They may be code, data or a whole shared library.
    ///
    /// Call it in place of freeing the memory, once nothing in your heap leads there. The cache never touches the
    /// bytes, so this is safe: it is `release` that relies on [your duties](crate#your-duties), and on those that
    /// `docs/data.md` adds for data. That runs on the thread
    /// of a later cycle, outside every lock of the cache, or else when the cache is dropped.
    ///
    /// Like [`allocate`](Self::allocate), this first works on a cycle if one is due. It is a safepoint, and may run the
    /// `release` of earlier calls.
    /// Each range counts as at least 256 bytes towards the [threshold](crate::Config::threshold). In other ways it is a
    /// body like any other: you can look it up, pin it, and ask why it is still alive.
    ///
    /// A cache that has never had such a range pays nothing. Once it has had one that may be data, its cycles signal
    /// sleeping threads too. A single range that is [adopted](Self::adopt) with a symbol counts as a function, and wakes
    /// nobody.
    ///
    /// The first range makes the next cycle read every registered stack once. From then on the cache remembers each word of
    /// a parked stack that could be a pointer, which takes 8 bytes for the word and a tree entry for each distinct value.
    /// It finds those words conservatively under every walker, so a stale one can keep a range until its stack runs again.
    ///
    /// ```
    /// # let cache = codecache::CodeCache::new(Default::default())?;
    /// let table = vec![0_u8; 4096];
    /// // ... other threads read it through a raw pointer, which is then replaced ...
    /// cache.free_later(table.as_ptr(), table.len(), move || drop(table))?;
    /// # Ok::<(), codecache::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Overlap`] if the cache already has some of the bytes, as after a second call for them, or
    /// [`Error::InvalidRange`]. `release` is then leaked, since even dropping it might free memory that is in use.
    pub fn free_later(
        &self,
        memory: *const u8,
        len: usize,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<BodyId, Error> {
        // SAFETY: there is no symbol.
        let body = unsafe { self.adopt(&[memory..memory.wrapping_add(len)], None, release) }?;
        self.retire(body);
        Ok(body)
    }

    /// The first half of [`free_later`](Self::free_later), for memory that is still in use: [`lookup`](Self::lookup) and the
    /// observers know it from now on. The second half is to [`free`](Self::free) the start of the first range, or to
    /// [`retire`](Self::retire) its body, which this gives.
    ///
    /// The ranges live and die together, so a frame in a module's code also keeps that module's data. Each is a body,
    /// and all but the first count as retired from the start.
    ///
    /// A `symbol` says that the first range is code, and names it for debuggers and profilers. Telling the system's
    /// unwinder of that code remains your job.
    ///
    /// # Safety
    /// With a `symbol` and any observer, the first range can be read until `release` is called. Nobody writes it while an observer is
    /// told of it, which is during this call and just before `release`.
    ///
    /// # Errors
    /// As for `free_later`.
    pub unsafe fn adopt(
        &self,
        ranges: &[Range<*const u8>],
        symbol: Option<Symbol>,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<BodyId, Error> {
        let (store, release) = (&self.core.store, ManuallyDrop::new(release));
        store.memory.ensure_not_forked()?;
        let ranges = checked(ranges)?;
        undisturbed(|| {
            self.core.work_if_due();
            let foreign = store.features.get::<Foreign>();
            if symbol.is_none() || ranges.len() > 1 {
                foreign.has_data.store(true, Relaxed);
            }
            find_threads(store);
            let bodies = foreign.add(store, &ranges)?;
            let mut symbol = symbol.map(Arc::new);
            let panic =
                store.make_known_outside(bodies.iter().zip(ranges).map(|(&body, range)| {
                    (
                        Location { body, start: CodeAddr(range.start), len: range.len(), tag: 0 },
                        symbol.take(),
                    )
                }));
            let release: Attachment = Box::new(Release(Some(ManuallyDrop::into_inner(release))));
            self.core.retiring(|ledger| {
                ledger.install(bodies[0].slot, None, vec![release]);
                for &other in &bodies[1..] {
                    ledger.install(other.slot, None, Vec::new());
                    ledger.retire(other);
                }
            });
            panic.resume();
            Ok(bodies[0])
        })
    }
}

fn checked(ranges: &[Range<*const u8>]) -> Result<Vec<Range<usize>>, Error> {
    let invalid =
        |address, len, reason| Error::InvalidRange { address: CodeAddr(address), len, reason };
    if ranges.is_empty() {
        return Err(invalid(0, 0, "no range was given"));
    }
    let check = |range: &Range<*const u8>| {
        let (start, end) = (range.start.expose_provenance(), range.end.addr());
        let reason = match [start, end].map(|it| Pointers::PLAUSIBLE.contains(&CodeAddr(it))) {
            _ if start == end => "the range is empty",
            [true, true] if start < end => return Ok(start..end),
            _ => "no memory can lie there",
        };
        Err(invalid(start, end.wrapping_sub(start), reason))
    };
    ranges.iter().map(check).collect()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::Config;

    fn range(start: usize) -> Range<*const u8> {
        std::ptr::without_provenance(start)..std::ptr::without_provenance(start + 64)
    }

    /// A pointer to data may lie only in a register of a sleeping thread, which must then be signalled.
    #[test]
    fn each_range_but_a_first_with_a_symbol_counts_as_data() {
        let has_data = |ranges: &[_], symbol| {
            let cache = CodeCache::new(Config::default()).unwrap();
            // SAFETY: there is no observer to read them.
            unsafe { cache.adopt(ranges, symbol, || ()) }.unwrap();
            cache.core.store.features.get::<Foreign>().has_data.load(Relaxed)
        };
        let (ranges, code) = ([0x1_0000, 0x2_0000].map(range), || Some(Symbol::default()));
        assert!(
            !has_data(&ranges[..1], code())
                && has_data(&ranges, code())
                && has_data(&ranges[..1], None)
        );
    }

    #[test]
    fn range_may_end_where_another_begins_and_counts_as_retired_only_once_it_is() {
        let cache = CodeCache::new(Config::default()).unwrap();
        for start in [0x1_0040, 0x1_0000] {
            // SAFETY: it has no symbol.
            unsafe { cache.adopt(&[range(start)], None, || ()) }.unwrap();
        }
        assert_eq!(cache.core.store.ledger.lock().counts.retired_outside_bytes, 0);
    }
}
