//! Compact stacks: many fibers take turns on a few guarded stacks.
//!
//! A fiber's frames hold addresses on its stack, so a [`Tenant`] keeps one *home* for life. Whoever
//! holds a home's [`Key`] may run a tenant there. The *resident*, whose bytes are in the home, is
//! copied out only when another tenant needs the place.
//!
//! 1. The holder of the key owns the home's memory and `resident`, and the fiber and the copy of
//!    every tenant of that home.
//! 2. Bytes move only inside `Stack::relocate`, so a walker reads the old place or the new, whole.
//! 3. A walker needs no key, and nobody waits for a key on a carrier: see [`homes`].

mod copy;
mod homes;

use std::ops::Range;
use std::ptr::{self, NonNull};

use stackwalk::sync::Cell;
use stackwalk::{Registry, Stack};

use self::copy::Buffers;
pub(crate) use self::homes::{HomeId, Homes, Key, Vacancies};
use crate::error::Result;
use crate::stack::Fiber;
use crate::stack::slab::Slab;

/// The most registrations that a carrier keeps for its next tenants.
const SPARE_STACKS: usize = 128;

/// A fiber on a compact stack. It does not move once it has been [admitted](Mover::admit).
pub(crate) struct Tenant {
    pub(crate) fiber: Fiber,
    pub(crate) home: HomeId,
    /// Its live bytes, unless it is the resident.
    copy: Cell<Option<NonNull<u8>>>,
}

/// What one carrier needs to move tenants in and out. It serves one registry and one slab.
pub(crate) struct Mover {
    buffers: Buffers,
    spare_stacks: Vec<Stack>,
}

impl Mover {
    pub(crate) fn new() -> Self {
        Self { buffers: Buffers::new(), spare_stacks: Vec::new() }
    }

    /// Clears the home, and makes a tenant for it that will run `entry`.
    ///
    /// # Safety
    /// As for [`Fiber::new`]. The tenant is put in its final place and admitted under this key, and
    /// is later [removed](Self::remove). Nothing points into its stack while it is parked.
    #[inline(always)]
    pub(crate) unsafe fn create(
        &mut self,
        key: &Key<'_>,
        registry: &Registry,
        copies: &Slab,
        entry: impl FnOnce() + Copy,
    ) -> Result<Tenant> {
        self.evict(key, copies)?;
        let bounds = key.bounds();
        // SAFETY: a spare stack has no frames, and `remove` comes before the homes are unmapped.
        let stack = unsafe {
            match self.spare_stacks.pop() {
                Some(mut stack) => {
                    stack.rebind(bounds);
                    stack
                }
                None => registry.register_stack(bounds)?,
            }
        };
        // SAFETY: the home is vacant and ours (rule 1).
        let fiber = unsafe { Fiber::new(stack, bounds, entry) };
        Ok(Tenant { fiber, home: key.id(), copy: Cell::new(None) })
    }

    /// Makes `tenant` the resident, so that its fiber can run.
    ///
    /// # Safety
    /// The key is that of its home. It runs before the key is given up, unless it has run before.
    #[inline(always)]
    pub(crate) unsafe fn admit(
        &mut self,
        key: &Key<'_>,
        copies: &Slab,
        tenant: &Tenant,
    ) -> Result<()> {
        if !ptr::eq(key.resident().get(), tenant) {
            self.evict(key, copies)?;
            if let Some(copy) = tenant.copy.take() {
                // SAFETY: the home is vacant, and the caller says it is this tenant's.
                unsafe { self.restore(key, copies, tenant, copy) };
            }
            key.resident().set(tenant);
        }
        Ok(())
    }

    /// Ends a tenant, whose frames are discarded if it still has any.
    ///
    /// # Safety
    /// The key is that of its home, and the tenant is not used again.
    #[inline(always)]
    pub(crate) unsafe fn remove(&mut self, key: &Key<'_>, copies: &Slab, tenant: &Tenant) {
        // SAFETY: the key makes us the owner (rule 1), and a tenant with a copy has left.
        let copy =
            tenant.copy.get().map(|copy| (copy, unsafe { tenant.fiber.live_bytes(key.bounds()) }));
        // SAFETY: we are the owner.
        let stack = unsafe { tenant.fiber.dismantle() };
        match copy {
            // SAFETY: the stack has no frames any more, so no walker reads the copy.
            Some((copy, live)) => unsafe { self.buffers.free(copies, copy, live.len()) },
            None => key.resident().set(ptr::null()),
        }
        if self.spare_stacks.len() < SPARE_STACKS {
            self.spare_stacks.push(stack);
        }
    }

    /// Gives back the buffers that it keeps at hand.
    pub(crate) fn flush(&mut self, copies: &Slab) {
        self.buffers.flush(copies);
    }

    #[inline]
    fn evict(&mut self, key: &Key<'_>, copies: &Slab) -> Result<()> {
        // SAFETY: a tenant stays in place until `remove`, which takes this key.
        match unsafe { key.resident().get().as_ref() } {
            Some(resident) => self.copy_out(key, copies, resident),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn copy_out(&mut self, key: &Key<'_>, copies: &Slab, resident: &Tenant) -> Result<()> {
        // SAFETY: we hold the key, so the resident has run and left (rule 1).
        let live = unsafe { resident.fiber.live_bytes(key.bounds()) };
        let copy = self.buffers.allocate(copies, live.len())?;
        let (home, away) = (unpoisoned(&live), copy.as_ptr());
        // SAFETY: the copy holds all the live bytes, until `restore` or `remove`.
        unsafe {
            resident.fiber.relocate(|| {
                away.copy_from_nonoverlapping(home, live.len());
                away.expose_provenance().wrapping_sub(live.start).cast_signed()
            });
        }
        resident.copy.set(Some(copy));
        key.resident().set(ptr::null());
        Ok(())
    }

    /// # Safety
    /// The home is vacant and `tenant`'s, and `copy` is the one it had.
    #[inline(never)]
    unsafe fn restore(&mut self, key: &Key<'_>, copies: &Slab, tenant: &Tenant, copy: NonNull<u8>) {
        // SAFETY: we hold the key, and a tenant with a copy has left.
        let live = unsafe { tenant.fiber.live_bytes(key.bounds()) };
        let home = unpoisoned(&live);
        // SAFETY: the bytes go back where they came from.
        unsafe {
            tenant.fiber.relocate(|| {
                home.copy_from_nonoverlapping(copy.as_ptr(), live.len());
                0
            });
        }
        // SAFETY: walkers read the home again (rule 2).
        unsafe { self.buffers.free(copies, copy, live.len()) };
    }
}

/// Points to part of a home, all of which may then be copied.
///
/// AddressSanitizer marks the gaps between locals, and those marks do not travel with a copy. So it
/// misses an overflow in a frame that has been copied, and reports no false one.
fn unpoisoned(bytes: &Range<usize>) -> *mut u8 {
    let start = ptr::with_exposed_provenance_mut(bytes.start);
    #[cfg(feature = "sanitizer")]
    {
        unsafe extern "C" {
            fn __asan_unpoison_memory_region(start: *const u8, len: usize);
        }
        // SAFETY: it only changes the sanitizer's own records.
        unsafe { __asan_unpoison_memory_region(start, bytes.len()) };
    }
    start
}
