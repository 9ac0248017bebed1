//! The cache as an allocator of functions: no entry, and no cooperation from the threads and fibers that call them.
//!
//! Such a body is current until it is freed by its address, and is then retired like any other. From the first one on,
//! each walk of the cache also reads the [unattached](Unattached) stacks.

#[cfg(feature = "corosensei")]
pub(crate) mod fiber_stack;
pub(crate) mod owned;

use crate::code::{Address, CodeCache, Region};
use crate::error::Error;
use crate::store::{Feature, Locks, Store};
use stackwalk::internal::{Unattached, keeping_errno};
use stackwalk::{CodeAddr, StackAddr, StackBounds, WalkOptions};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Allocator {
    unattached: Arc<Unattached>,
    /// Relaxed: the ledger's lock orders it before any cycle that has such a body among its candidates.
    has_functions: AtomicBool,
}

impl Feature for Allocator {
    fn adjust_walk(&self, store: &Store, options: &mut WalkOptions) {
        if self.has_functions.load(Relaxed) {
            self.unattached.allow_anywhere(|| needs_no_known_stack(store));
            self.unattached.include_in(options);
        }
    }

    fn freeze(&self) -> Box<dyn Locks + '_> {
        Box::new(self.unattached.freeze())
    }
}

/// A body with an entry is kept by the call that has entered it, on whatever stack (rule 27). Such a call leaves stale
/// return addresses there, and any function may since have taken over the body's memory.
fn needs_no_known_stack(store: &Store) -> impl Fn(CodeAddr, bool) -> bool + use<> {
    // Weakly, since a walk's options may outlive the cache.
    let (index, ledger) = (Arc::downgrade(&store.index), Arc::downgrade(&store.ledger));
    move |frame, is_running| {
        let body = index.upgrade().and_then(|it| it.lookup(frame)).map(|it| it.body);
        body.zip(ledger.upgrade()).is_none_or(|(body, ledger)| {
            let ledger = ledger.lock();
            (!is_running && ledger.counts.has_had_entry)
                || ledger.find(body).is_none_or(|it| it.entry.is_some())
        })
    }
}

/// Has every later cycle read the unattached stacks.
pub(crate) fn find_threads(store: &Store) {
    store.features.get::<Allocator>().has_functions.store(true, Relaxed);
}

impl CodeCache {
    /// Room for a function of `len` bytes. Write it, and then [finish](Region::finish) it.
    ///
    /// This is also where freed functions are reclaimed, as memory is needed. It is [`reserve`](Self::reserve), with
    /// the usual alignment.
    ///
    /// # Errors
    /// If there is no room even then. The error says what stands in the way.
    pub fn allocate(&self, len: usize) -> Result<Region, Error> {
        self.reserve(len, 16)
    }

    /// Frees the function that [`finish`](Region::finish) gave at `address`. Any thread may call this, also from
    /// within that function. Its memory is reused once no thread or fiber is in it, or can return to it.
    ///
    /// The calling thread's stack is read like any other. So a [`reclaim`](Self::reclaim) on the next line may leave the
    /// function to a later cycle, because a local variable still has its address.
    ///
    /// It also frees memory that was [adopted](Self::adopt) at `address`.
    ///
    /// # Errors
    /// [`Error::NotAllocated`], if it has been freed already or is no such function.
    pub fn free(&self, address: impl Address) -> Result<(), Error> {
        let (store, address) = (&self.core.store, address.into_code_addr());
        store.memory.ensure_not_forked()?;
        let is_freed = store.index.slot_at(address).is_some_and(|slot| {
            self.core.retiring(|ledger| {
                let body = ledger.starting_at(address, slot).filter(|it| it.entry.is_none());
                body.map(|it| it.id).is_some_and(|id| ledger.retire(id))
            })
        });
        is_freed.then_some(()).ok_or(Error::NotAllocated { address })
    }

    /// Says that the `len` bytes at `memory` are the stack of a fiber that may run [finished](Region::finish)
    /// functions. It may then switch and move between threads as it likes.
    ///
    /// # Safety
    /// The memory is private to this process, as that of `malloc` is, and stays mapped until it is
    /// [removed](Self::remove_fiber_stack). It may include guard pages.
    ///
    /// # Errors
    /// If it is empty, or overlaps a stack that has been added.
    pub unsafe fn add_fiber_stack(&self, memory: *const u8, len: usize) -> Result<(), Error> {
        self.core.store.memory.ensure_not_forked()?;
        let low = memory.expose_provenance();
        let bounds = StackBounds { low: StackAddr(low), high: StackAddr(low.saturating_add(len)) };
        // SAFETY: the contracts are the same.
        Ok(keeping_errno(|| unsafe { self.unattached().add_fiber(bounds) })?)
    }

    /// Says that the fiber on the stack that was [added](Self::add_fiber_stack) at `memory` will never run again.
    /// The memory may then be released.
    ///
    /// # Errors
    /// If no stack is there.
    pub fn remove_fiber_stack(&self, memory: *const u8) -> Result<(), Error> {
        // A child that has not inherited the cache reads no stack, and may not be able to take its lock.
        if self.core.store.memory.ensure_not_forked().is_err() {
            return Ok(());
        }
        Ok(keeping_errno(|| self.unattached().remove_fiber(StackAddr(memory.addr())))?)
    }

    fn unattached(&self) -> &Unattached {
        &self.core.store.features.get::<Allocator>().unattached
    }
}

impl Region {
    /// Makes the code callable from any thread, and gives its address as an `F`: a function pointer, or else a raw
    /// pointer or a `usize`. It stays until it is [freed](CodeCache::free).
    ///
    /// From the first call on, the cache's cycles find the process's threads for themselves.
    ///
    /// # Threads that are signalled
    /// A cycle signals each thread that is running or waits for a mutex, and on aarch64 every thread. On x86-64 Linux,
    /// another sleeping thread costs it about 1 µs, or 30 to 100 µs if that thread has run since the last cycle. Such a
    /// thread is signalled only in these cases:
    ///
    /// - It fell asleep just as the signal was sent, it sleeps on a stack that the cache does not know, or it keeps waking
    ///   while fibers are read.
    /// - The cache has been [handed](CodeCache::free_later) memory that may be data, since a pointer to that may lie in a
    ///   register that `/proc` does not show.
    /// - The process is not dumpable, as after `setuid`, or `process_vm_readv` is refused, or Valgrind is running it.
    ///
    /// # Limits
    /// `docs/signals.md` has those that a program must heed. These concern where it runs:
    ///
    /// - A sleeping thread is taken not to have run while its CPU clock stands still. In a virtual machine, Linux subtracts
    ///   stolen time from that clock, and so could in principle hide a brief run.
    /// - qemu's user-mode emulator has a thread of its own that blocks every signal, so nothing is reclaimed under it.
    /// - Under ThreadSanitizer, a running thread handles a signal only when it next calls the C library, so a cycle waits
    ///   for that.
    ///
    /// # Safety
    /// The code is sound to call as an `F`, and you keep [the three duties](crate#your-duties). In a cache with
    /// another [walker](crate::Walker) than the default, the code and its callers also do what that asks.
    pub unsafe fn finish<F: Copy>(self) -> Result<F, Error> {
        const { assert!(size_of::<F>() == size_of::<usize>(), "`F` must be a pointer") };
        let (core, address) = (self.core.clone(), self.address());
        find_threads(&core.store);
        crate::code::Batch::of_one_without_entry(&core, self).publish()?;
        // SAFETY: it has the size of an address, and the caller vouches for the rest.
        Ok(unsafe { std::mem::transmute_copy(&std::ptr::with_exposed_provenance::<u8>(address.0)) })
    }
}
