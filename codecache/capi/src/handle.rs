//! Handles: numbers that look like pointers to C, so that a stale one can be told.
//!
//! ```text
//!  63    60 59         27 26     0
//! +--------+-------------+--------+
//! |  kind  | generation  |  slot  |
//! +--------+-------------+--------+
//! ```
//!
//! The table takes no lock, so a signal handler and a forked child can use it. `exuvia_inline.h` looks up entries in it too.

use crate::failure::{Failed, Result, fail};
use crate::status::exuvia_status::{EXUVIA_BAD_HANDLE, EXUVIA_FULL};
use stackwalk::internal::have_other_threads_been_killed;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

const SLOTS: usize = 1 << 27;
const GENERATION: usize = SLOTS;
const KIND_SHIFT: u32 = 60;
const SLOTS_PER_CHUNK: usize = 1 << 12;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Cache = 1,
    Entry,
    Region,
    Pin,
    Stack,
    Background,
    Admission,
    Helper,
    Collector,
    Scan,
    Rewrite,
}

/// What a handle can name. No two types have one kind.
pub(crate) trait Object: Send {
    const KIND: Kind;
}

/// What C has as `T *`. It does not free one while a call uses it, nor share one that the call changes.
#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<*mut T>);

#[repr(C)]
struct Slot {
    /// The one that is valid, or zero.
    handle: AtomicUsize,
    /// The object; or, in a vacant slot, the next link of `VACANT`.
    content: AtomicPtr<()>,
}

type Chunk = [Slot; SLOTS_PER_CHUNK];

/// Static, so that a plug-in with few handles leaves nothing behind.
static FIRST: Chunk = [const { Slot::empty() }; _];
static CHUNKS: [AtomicPtr<Chunk>; SLOTS / SLOTS_PER_CHUNK] =
    [const { AtomicPtr::new(ptr::null_mut()) }; _];
static USED: AtomicUsize = AtomicUsize::new(0);
/// A list of slots, each named by its next handle less the kind. No link comes twice, so none can be mistaken for an
/// earlier one.
static VACANT: AtomicUsize = AtomicUsize::new(0);

/// For `exuvia_inline.h`, which finds even the first chunk there.
pub(crate) fn chunks() -> *const () {
    const { assert!(Kind::Entry as usize == 2 && KIND_SHIFT == 60) };
    const { assert!(SLOTS_PER_CHUNK == 0x1000 && SLOTS / SLOTS_PER_CHUNK == 0x8000) };
    // Relaxed: that chunk is static, and each thread that reads this has stored it.
    CHUNKS[0].store((&raw const FIRST).cast_mut(), Relaxed);
    CHUNKS.as_ptr().cast()
}

impl Slot {
    const fn empty() -> Self {
        Self { handle: AtomicUsize::new(0), content: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline(always)]
    fn of(handle: usize) -> Option<&'static Self> {
        let index = handle % SLOTS;
        FIRST.get(index).or_else(|| {
            // Pairs with the AcqRel in `fresh`.
            let chunk = CHUNKS[index / SLOTS_PER_CHUNK].load(Acquire);
            // SAFETY: chunks are never freed.
            Some(&unsafe { chunk.as_ref() }?[index % SLOTS_PER_CHUNK])
        })
    }

    fn take() -> Option<usize> {
        let next = |link| Some(Self::of(link).filter(|_| link != 0)?.content.load(Relaxed).addr());
        // Both pair with the Release in `give_back`.
        VACANT.fetch_update(Acquire, Acquire, next).ok().or_else(Self::fresh)
    }

    fn fresh() -> Option<usize> {
        // Relaxed: the count guards no data.
        let index =
            USED.fetch_update(Relaxed, Relaxed, |it| (it < SLOTS).then_some(it + 1)).ok()?;
        if Self::of(index).is_none() {
            let chunk: Box<[Self]> = (0..SLOTS_PER_CHUNK).map(|_| Self::empty()).collect();
            let (place, start) = (&CHUNKS[index / SLOTS_PER_CHUNK], Box::into_raw(chunk));
            // Pairs with the Acquire in `of`.
            if place.compare_exchange(ptr::null_mut(), start.cast(), AcqRel, Acquire).is_err() {
                // SAFETY: another thread's has won, so nobody has seen this one.
                drop(unsafe { Box::from_raw(start) });
            }
        }
        Some(GENERATION + index)
    }

    fn give_back(&self, handle: usize) {
        let link = handle % (1 << KIND_SHIFT) + GENERATION;
        // A slot whose generations have run out is not used again.
        if link >> KIND_SHIFT == 0 {
            // Pairs with the Acquires in `take`.
            VACANT.update(Release, Relaxed, |first| {
                self.content.store(ptr::without_provenance_mut(first), Relaxed);
                link
            });
        }
    }
}

impl<T> Handle<T> {
    pub(crate) const NULL: Self = Self(0, PhantomData);

    pub(crate) fn is_null(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn number(self) -> usize {
        self.0
    }

    pub(crate) fn from_number(number: usize) -> Self {
        Self(number, PhantomData)
    }
}

impl<T: Object> Handle<T> {
    pub(crate) fn new(object: T) -> Result<Self> {
        let link = Slot::take()
            .ok_or_else(|| fail(EXUVIA_FULL, format_args!("there are {SLOTS} handles")))?;
        let (slot, handle) =
            (Slot::of(link).expect("it has a chunk"), link | (T::KIND as usize) << KIND_SHIFT);
        slot.content.store(Box::into_raw(Box::new(object)).cast(), Relaxed);
        // Pairs with the Acquire in `slot`.
        slot.handle.store(handle, Release);
        Ok(Self(handle, PhantomData))
    }

    #[inline(always)]
    fn slot(self) -> Option<&'static Slot> {
        let is_of_kind = self.0 >> KIND_SHIFT == T::KIND as usize;
        // Pairs with the Release in `new`.
        Slot::of(self.0).filter(|slot| is_of_kind && slot.handle.load(Acquire) == self.0)
    }

    /// It leaves no message, so a signal handler may call it.
    #[inline(always)]
    pub(crate) fn find<'a>(self) -> Option<&'a T> {
        // SAFETY: the kind shows its type, and C does not free it during this call.
        self.slot().map(|slot| unsafe { &*slot.content.load(Relaxed).cast() })
    }

    #[inline(always)]
    pub(crate) fn get<'a>(self) -> Result<&'a T> {
        self.find().ok_or_else(|| self.refusal())
    }

    /// For what the header gives to one thread at a time. A call takes it once.
    #[inline]
    pub(crate) fn get_mut<'a>(self) -> Result<&'a mut T> {
        let slot = self.slot().ok_or_else(|| self.refusal())?;
        // SAFETY: as in `find`, and nothing else uses it meanwhile.
        Ok(unsafe { &mut *slot.content.load(Relaxed).cast() })
    }

    pub(crate) fn take(self) -> Result<T> {
        // Relaxed: `slot` has acquired it. Of two threads that free it at once, one is refused.
        let is_ours =
            |slot: &&Slot| slot.handle.compare_exchange(self.0, 0, Relaxed, Relaxed).is_ok();
        let slot = self.slot().filter(is_ours).ok_or_else(|| self.refusal())?;
        // SAFETY: `new` boxed it, and no handle leads there now.
        let object = unsafe { Box::from_raw(slot.content.load(Relaxed).cast::<T>()) };
        slot.give_back(self.0);
        Ok(*object)
    }

    /// As C's `free`, it passes over null.
    pub(crate) fn free(self) -> Result {
        match self.0 {
            0 => Ok(()),
            // A DLL's globals are destroyed then, and the dead threads may hold any lock.
            _ if have_other_threads_been_killed() => self.take().map(std::mem::forget),
            _ => self.take().map(drop),
        }
    }

    #[cold]
    #[inline(never)]
    fn refusal(self) -> Failed {
        let why = match self.0 {
            0 => "is null",
            handle
                if handle >> KIND_SHIFT == Kind::Region as usize
                    && matches!(T::KIND, Kind::Region) =>
            {
                "has been freed or published"
            }
            handle if handle >> KIND_SHIFT == T::KIND as usize => "has been freed",
            _ => "is a handle of another kind, or none",
        };
        fail(
            EXUVIA_BAD_HANDLE,
            format_args!("the {} {why}", format!("{:?}", T::KIND).to_lowercase()),
        )
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    impl Object for usize {
        const KIND: Kind = Kind::Pin;
    }

    #[test]
    fn each_handle_names_its_own_object_until_it_is_taken_while_threads_reuse_slots() {
        let churn = |thread: usize| {
            let mut stale = Vec::new();
            for count in [SLOTS_PER_CHUNK, 1, 2, 3].into_iter().chain([1; 20_000]) {
                let handles =
                    Vec::from_iter((0..count).map(|n| Handle::new(n * 4 + thread).unwrap()));
                assert!(stale.iter().all(|it: &Handle<usize>| it.find().is_none()));
                for (n, handle) in handles.iter().enumerate() {
                    assert_eq!(handle.take().unwrap(), n * 4 + thread);
                }
                stale = handles;
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|thread| _ = scope.spawn(move || churn(thread)))
        });
        assert!(USED.load(Relaxed) <= 4 * SLOTS_PER_CHUNK);
    }
}
