//! A function with an owner, and the cache that it goes in unless another is named.

use crate::body::BodyId;
use crate::code::{CodeCache, Region};
use crate::error::Error;
use crate::reclaim::Core;
use stackwalk::internal::have_other_threads_been_killed;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A compiled function that is [freed](CodeCache::free) when this and its clones have been dropped. It dereferences to the
/// function pointer `F`.
///
/// A call needs no clone. Copy the pointer out and call that at once: whoever then drops the owner frees nothing under
/// you. Clone it only to keep the function for longer, as across a wait or in the heap.
///
/// ```
/// use codecache::OwnedFn;
/// use std::sync::RwLock;
///
/// # #[cfg(target_arch = "x86_64")]
/// # fn returning(n: u8) -> [u8; 6] { [0xb8, n, 0, 0, 0, 0xc3] }
/// # #[cfg(target_arch = "aarch64")]
/// # fn returning(n: u8) -> [u8; 8] { (0xd65f03c0_52800000 | (n as u64) << 5).to_le_bytes() }
/// // SAFETY: the code is a complete function of this type, and each pointer to it is called at once.
/// let compile = |n| unsafe { OwnedFn::<extern "C" fn() -> u32>::new(&returning(n)) };
/// let current = RwLock::new(compile(41)?);
/// *current.write().unwrap() = compile(42)?; // This frees the first.
///
/// let function = **current.read().unwrap();
/// assert_eq!(function(), 42);
/// # Ok::<(), codecache::Error>(())
/// ```
#[derive(Clone)]
pub struct OwnedFn<F> {
    function: F,
    owner: Arc<Owner>,
}

struct Owner {
    /// Unlike the address, it can never come to mean another function (rule 12).
    body: BodyId,
    core: Arc<Core>,
}

impl<F: Copy> OwnedFn<F> {
    /// Copies `code` into the [default cache](default_cache).
    ///
    /// # Safety
    /// As for [`new_in`](Self::new_in).
    ///
    /// # Errors
    /// If that cache cannot be made, or is full.
    pub unsafe fn new(code: &[u8]) -> Result<Self, Error> {
        // SAFETY: the contracts are the same.
        unsafe { Self::new_in(default_cache()?, code) }
    }

    /// Copies `code` into `cache`, at a multiple of 16 bytes.
    ///
    /// # Safety
    /// As for [`Region::finish_owned`], and the code works at any such address. Code that does not needs a region.
    ///
    /// # Errors
    /// As for [`CodeCache::allocate`].
    pub unsafe fn new_in(cache: &CodeCache, code: &[u8]) -> Result<Self, Error> {
        let mut region = cache.allocate(code.len())?;
        region.write(0, code)?;
        // SAFETY: the contracts are the same.
        unsafe { region.finish_owned() }
    }
}

impl Region {
    /// As [`finish`](Self::finish), for a function that is freed when the result is dropped.
    ///
    /// # Safety
    /// As for `finish`. Whoever frees it in another way, as by its address, calls it no more.
    pub unsafe fn finish_owned<F: Copy>(self) -> Result<OwnedFn<F>, Error> {
        // First, since an observer may panic once the function is installed.
        let owner = Arc::new(Owner { body: self.body(), core: self.core.clone() });
        // SAFETY: the contracts are the same.
        Ok(OwnedFn { function: unsafe { self.finish() }?, owner })
    }
}

impl<F> Deref for OwnedFn<F> {
    type Target = F;

    #[inline]
    fn deref(&self) -> &F {
        &self.function
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Threads that an exit has killed, or that a fork has lost, may hold the cache's locks.
        if have_other_threads_been_killed() {
            std::mem::forget(self.core.clone());
        } else if self.core.store.memory.ensure_not_forked().is_ok() {
            self.core.retiring(|ledger| ledger.retire(self.body));
        }
    }
}

impl<F> fmt::Debug for OwnedFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedFn").field(&self.owner.body).finish()
    }
}

/// The cache of [`OwnedFn::new`]. The first call makes it, with the default settings, and it is never dropped.
///
/// # Errors
/// If it has yet to be made, and the system refuses its memory.
pub fn default_cache() -> Result<&'static CodeCache, Error> {
    /// It has no lock, which a fork could leave held.
    static DEFAULT: AtomicPtr<CodeCache> = AtomicPtr::new(std::ptr::null_mut());
    // Both Acquires pair with the AcqRel, which publishes the cache.
    let mut cache = DEFAULT.load(Acquire);
    if cache.is_null() {
        let made = Box::into_raw(Box::new(CodeCache::with_default_config()?));
        let lost = DEFAULT.compare_exchange(cache, made, AcqRel, Acquire).err();
        // SAFETY: nobody else has seen the one that came second.
        lost.inspect(|_| drop(unsafe { Box::from_raw(made) }));
        cache = lost.unwrap_or(made);
    }
    // SAFETY: the one that has been stored is never freed.
    Ok(unsafe { &*cache })
}
