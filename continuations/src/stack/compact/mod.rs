//! Compact stacks: many fibers take turns on a few guarded stacks.
//!
//! Frames hold addresses on their stack, so a [`CompactFiber`] keeps one *home* for life. Whoever
//! holds a home's [`Permit`] may run a fiber there. The *resident*, whose bytes are in the home, is
//! copied out only when another fiber needs the place.
//!
//! 1. The holder of the permit owns the home's memory, its `resident`, its fibers and their copies.
//! 2. Bytes move only inside `Stack::relocate`, so a walker reads the old place or the new, whole.
//! 3. A walker needs no permit, and nobody waits for a permit on a carrier: see [`homes`].

mod copy;
mod homes;

use std::ops::Range;
use std::ptr::{self, NonNull};

use stackwalk::sync::Cell;
use stackwalk::{Registry, Stack};

use self::copy::Buffers;
pub(crate) use self::homes::{HomeHints, HomeId, Homes, Permit};
use crate::error::Result;
use crate::stack::Fiber;
use crate::stack::slab::Slab;
use crate::sys::{FloatControl, unpoison};

/// The most registrations that a carrier keeps for its next fibers.
const SPARE_STACKS: usize = 128;
/// Copying more bytes than this out and in costs several switches.
const DEAR_TO_COPY: usize = 4096;

/// A fiber on a compact stack. It does not move once it has been [swapped in](Swapper::swap_in).
pub(crate) struct CompactFiber {
    pub(crate) fiber: Fiber,
    pub(crate) home: HomeId,
    /// Its live bytes, unless it is the resident.
    copy: Cell<Option<NonNull<u8>>>,
    /// It is for life. Like the copy, it belongs to the holder of the permit, so loom need not see both.
    has_reserved: std::cell::Cell<bool>,
}

impl Permit<'_> {
    /// Reserves the home for the resident, if that has proved busy or deep.
    ///
    /// # Safety
    /// The resident has just left.
    #[inline(always)]
    pub(crate) unsafe fn weigh_resident(&self, is_busy: bool) {
        // SAFETY: there is one, and the permit makes it ours (rule 1).
        let resident = unsafe { &*self.resident().get() };
        // SAFETY: it has left.
        let is_deep = unsafe { resident.fiber.live_bytes(self.bounds()) }.len() > DEAR_TO_COPY;
        if (is_busy || is_deep) && !resident.has_reserved.replace(true) {
            self.add_reservations(1);
        }
    }
}

/// What one carrier needs to move fibers in and out. It serves one registry.
pub(crate) struct Swapper<'a> {
    buffers: Buffers<'a>,
    spare_stacks: Vec<Stack>,
}

impl<'a> Swapper<'a> {
    pub(crate) fn new(copies: &'a Slab) -> Self {
        Self { buffers: Buffers::new(copies), spare_stacks: Vec::new() }
    }

    /// Clears the home, and makes a fiber for it that will run `entry`.
    ///
    /// # Safety
    /// As for [`Fiber::new`]. The fiber is put in its final place and swapped in under this permit, and
    /// is later [removed](Self::remove). Nothing points into its stack while it is parked.
    #[inline(always)]
    pub(crate) unsafe fn create(
        &mut self,
        permit: &Permit<'_>,
        registry: &Registry,
        float_control: FloatControl,
        entry: impl FnOnce() + Copy,
    ) -> Result<CompactFiber> {
        self.evict(permit)?;
        let bounds = permit.bounds();
        let stack = match self.spare_stacks.pop() {
            Some(mut stack) => {
                // SAFETY: a spare stack has no frames.
                unsafe { stack.rebind(bounds) };
                stack
            }
            // SAFETY: `remove` discards the frames before the homes are unmapped.
            None => unsafe { registry.register_stack(bounds) }?,
        };
        // SAFETY: the home is vacant and ours (rule 1).
        let fiber = unsafe { Fiber::new(stack, bounds, float_control, entry) };
        Ok(CompactFiber {
            fiber,
            home: permit.id(),
            copy: Cell::new(None),
            has_reserved: false.into(),
        })
    }

    /// Makes `target` the resident, so that its fiber can run. Says whether that took a copy.
    ///
    /// # Safety
    /// The permit is that of its home. It runs before the permit is given up, unless it has run before.
    #[inline(always)]
    pub(crate) unsafe fn swap_in(
        &mut self,
        permit: &Permit<'_>,
        target: &CompactFiber,
    ) -> Result<bool> {
        if ptr::eq(permit.resident().get(), target) {
            return Ok(false);
        }
        self.evict(permit)?;
        // SAFETY: the home is vacant, and the permit is that of this fiber's home.
        let copied = target.copy.take().map(|copy| unsafe { self.restore(permit, target, copy) });
        permit.resident().set(target);
        Ok(copied.is_some())
    }

    /// Ends a fiber, whose frames are discarded if it still has any.
    ///
    /// # Safety
    /// The permit is that of its home, and the fiber is not used again.
    #[inline(always)]
    pub(crate) unsafe fn remove(&mut self, permit: &Permit<'_>, target: &CompactFiber) {
        let CompactFiber { fiber, copy, has_reserved, .. } = target;
        if has_reserved.get() {
            permit.add_reservations(-1);
        }
        // SAFETY: the permit makes us the owner (rule 1), and a fiber with a copy has left.
        let copy = copy.get().map(|copy| (copy, unsafe { fiber.live_bytes(permit.bounds()) }));
        // SAFETY: we are the owner (rule 1), and this is the fiber's last use.
        let stack = unsafe { fiber.destroy(permit.bounds()) };
        match copy {
            // SAFETY: the stack has no frames any more, so no walker reads the copy.
            Some((copy, live)) => unsafe { self.buffers.free(copy, live.len()) },
            None => permit.resident().set(ptr::null()),
        }
        if self.spare_stacks.len() < SPARE_STACKS {
            self.spare_stacks.push(stack);
        }
    }

    /// Gives back the buffers that it keeps at hand.
    pub(crate) fn flush(&mut self) {
        self.buffers.flush();
    }

    #[inline]
    fn evict(&mut self, permit: &Permit<'_>) -> Result<()> {
        // SAFETY: a fiber stays in place until `remove`, which takes this permit.
        match unsafe { permit.resident().get().as_ref() } {
            Some(resident) => self.copy_out(permit, resident),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn copy_out(&mut self, permit: &Permit<'_>, resident: &CompactFiber) -> Result<()> {
        // SAFETY: we hold the permit, so the resident has run and left (rule 1).
        let live = unsafe { resident.fiber.live_bytes(permit.bounds()) };
        let copy = self.buffers.allocate(live.len())?;
        let (home, away) = (unpoisoned(&live), copy.as_ptr());
        // SAFETY: the copy holds all the live bytes, until `restore` or `remove`.
        unsafe {
            resident.fiber.relocate(|| {
                away.copy_from_nonoverlapping(home, live.len());
                away.expose_provenance().wrapping_sub(live.start).cast_signed()
            });
        }
        resident.copy.set(Some(copy));
        permit.resident().set(ptr::null());
        Ok(())
    }

    /// # Safety
    /// The home is vacant and `target`'s, and `copy` is the one it had.
    #[inline(never)]
    unsafe fn restore(&mut self, permit: &Permit<'_>, target: &CompactFiber, copy: NonNull<u8>) {
        // SAFETY: we hold the permit, and a fiber with a copy has left.
        let live = unsafe { target.fiber.live_bytes(permit.bounds()) };
        let home = unpoisoned(&live);
        // SAFETY: the bytes go back where they came from.
        unsafe {
            target.fiber.relocate(|| {
                home.copy_from_nonoverlapping(copy.as_ptr(), live.len());
                0
            });
        }
        // SAFETY: walkers read the home again (rule 2).
        unsafe { self.buffers.free(copy, live.len()) };
    }
}

/// Points to part of a home, all of which may then be copied.
///
/// AddressSanitizer marks the gaps between locals, and those marks do not travel with a copy. So it
/// misses an overflow in a frame that has been copied, and reports no false one.
fn unpoisoned(bytes: &Range<usize>) -> *mut u8 {
    unpoison(bytes);
    ptr::with_exposed_provenance_mut(bytes.start)
}

mod tests {
    #![cfg(all(test, not(loom), unix))]

    use super::*;
    use crate::stack::slab::Budget;
    use crate::sys::GRANULE;

    #[test]
    fn removed_fiber_leaves_its_home_unreserved_and_its_registration_for_the_next() {
        let (registry, slab) = (Registry::new(), Slab::new(Budget::new(usize::MAX)));
        let (homes, mut swapper) = (Homes::new(1, 2, 16 * GRANULE), Swapper::new(&slab));
        let permit = homes.acquire_any(&mut HomeHints::default(), ()).unwrap().unwrap();
        let mut run_one = |spares: usize| {
            // An entry is one word.
            let entry = move || _ = std::hint::black_box(spares);
            // SAFETY: it is swapped in and removed under the one permit, and never runs.
            unsafe {
                let fiber =
                    swapper.create(&permit, &registry, FloatControl::current(), entry).unwrap();
                let spare = |_| registry.register_stack(permit.bounds()).unwrap();
                swapper.spare_stacks = (0..spares).map(spare).collect();
                swapper.swap_in(&permit, &fiber).unwrap();
                fiber.has_reserved.set(true);
                permit.add_reservations(1);
                swapper.remove(&permit, &fiber);
            }
            swapper.spare_stacks.len()
        };
        assert_eq!([0, SPARE_STACKS].map(&mut run_one), [1, SPARE_STACKS]);
        assert_eq!(homes.release(permit), None);
        assert_eq!(
            homes.acquire_any(&mut HomeHints::default(), ()).unwrap().unwrap().id(),
            HomeId(0)
        );
    }

    #[test]
    fn flushing_leaves_the_carrier_no_spare_buffer() {
        let slab = Slab::new(Budget::new(usize::MAX));
        let mut swapper = Swapper::new(&slab);
        let _in_use = swapper.buffers.allocate(64).unwrap();
        swapper.flush();
        assert_eq!(slab.cells_lent(), 1);
    }
}
