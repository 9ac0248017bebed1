//! What can go wrong.

use crate::body::BodyId;
use crate::config::Config;
use std::io;

/// Why an operation on the cache failed. The cache is usable after any of these, unless a fork has left it behind.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, even after reclaiming and evicting.
    #[error("{}", self.explain_full())]
    #[non_exhaustive]
    Full {
        /// The length asked for.
        requested: usize,
        /// The cache's capacity.
        capacity: usize,
        /// Bytes that no body takes.
        free: usize,
        /// The most of those that lie together.
        largest_free: usize,
        /// Bytes of regions, and of current bodies that are not evictable.
        fixed: usize,
        /// Bytes of evictable bodies, which are in use or lie between others that must stay.
        evictable: usize,
        /// Bytes of retired bodies. [`retained`](crate::CodeCache::retained) says what keeps them.
        retained: usize,
    },

    /// A [call site](crate::Region::call_site), [data word](crate::Region::data_word),
    /// [stack map](crate::Region::stack_map) or [landing](crate::Region::land_at) was declared where there can be none.
    #[error("cannot declare {what} at offset {offset}: {reason}")]
    #[non_exhaustive]
    Declaration {
        /// Which of them.
        what: &'static str,
        /// Where in its region.
        offset: usize,
        /// What is wrong with it.
        reason: &'static str,
    },

    /// Only [`Walker::Precise`](crate::Walker::Precise) can tell a return address from a word that looks like
    /// one, and this cache has another walker.
    #[error("{0} needs a cache with `Walker::Precise`")]
    NotPrecise(&'static str),

    /// The processor checks each return against a shadow stack, as with x86 CET or aarch64's guarded control stack.
    #[error(
        "a landing cannot be used while a hardware shadow stack is on: a diverted return would fault"
    )]
    ShadowStack,

    /// A body with a [landing](crate::Region::land_at) cannot be published, since no addresses are left for the pads
    /// that invalidating it would need.
    ///
    /// Pads have twice the capacity, from 64 MiB to 1 GiB. Under `ulimit -v`, `-d` or `-f` they have a 64th of the limit,
    /// but at least an eighth of the capacity and 256 KiB.
    #[error(
        "no room for the pads that {0} may need: too many frames of invalidated bodies have yet to land"
    )]
    NoRoomForPads(BodyId),

    /// The unwinder cannot be given a body's [`eh_frame`](crate::Symbol::eh_frame) or function table.
    ///
    /// The information may be malformed, or may not describe the body. With libgcc there are two more causes. The section
    /// may be over a megabyte and four times as long as the code. Or one of its several functions is shorter than 32 bytes,
    /// and it or a neighbour has landing pads or another common entry. Pad such a function to 32 bytes.
    #[error("no panic could unwind through {body}: {reason}")]
    #[non_exhaustive]
    Unwinding {
        /// The body.
        body: BodyId,
        /// What stands in the way.
        reason: &'static str,
    },

    /// [`Config::capacity`] is out of range.
    #[error(
        "a code cache of {0} bytes is out of range: the limits are {min} KiB and {max} GiB",
        min = Config::MIN_CAPACITY >> 10,
        max = Config::MAX_CAPACITY >> 30
    )]
    Capacity(usize),

    /// The alignment asked for is not a power of two, or is larger than 4096.
    #[error("cannot align code or data to {0} bytes: use a power of two up to 4096")]
    Alignment(usize),

    /// The body has been freed or invalidated, or is being freed.
    #[error("{0} has been freed")]
    Freed(BodyId),

    /// [`free`](crate::CodeCache::free) was given an address that [`finish`](crate::Region::finish) did not give, or
    /// was given it twice.
    #[error(
        "cannot free {address}: it has been freed already, or is no function that this cache has finished"
    )]
    #[non_exhaustive]
    NotAllocated {
        /// The address.
        address: stackwalk::CodeAddr,
    },

    /// Memory that was [handed over](crate::CodeCache::free_later) overlaps some that the cache has already, as when it is
    /// handed over twice.
    #[error(
        "the memory at {}..{} overlaps that at {}..{}, which this cache has already: was it freed twice?",
        range.start, range.end, other.start, other.end
    )]
    #[non_exhaustive]
    Overlap {
        /// One of the two ranges.
        range: std::ops::Range<stackwalk::CodeAddr>,
        /// The other.
        other: std::ops::Range<stackwalk::CodeAddr>,
    },

    /// These bytes cannot be [handed over](crate::CodeCache::free_later) or [rewritten](crate::CodeCache::rewrite).
    #[error("cannot use {len} bytes at {address}: {reason}")]
    #[non_exhaustive]
    InvalidRange {
        /// The first of them.
        address: stackwalk::CodeAddr,
        /// How many there are.
        len: usize,
        /// What is wrong with them.
        reason: &'static str,
    },

    /// There is no room for a body's [data](crate::Region::data), even after reclaiming.
    ///
    /// Data has as much room as the capacity, from 1 MiB to 512 MiB. Under `ulimit -v`, `-d` or `-f` it has at most a 64th
    /// of the limit.
    #[error(
        "no room for {requested} bytes of data among the {capacity} that the code cache has within reach of its code"
    )]
    #[non_exhaustive]
    NoRoomForData {
        /// The length asked for.
        requested: usize,
        /// How much data the cache can hold.
        capacity: usize,
    },

    /// The body is still being written.
    #[error("{0} has not been published")]
    Unpublished(BodyId),

    /// The region was reserved by this process's parent. Or the cache is the parent's: it is not
    /// [inheritable](Config::inheritable), or this process was not made by the C library's `fork`.
    #[error("this code cache or region was made before a fork, and belongs to the parent process")]
    Forked,

    /// The fork that made this process could not hand the cache on, so this process can neither publish nor free.
    #[error("this process could not inherit the code cache from its parent: {reason}")]
    #[non_exhaustive]
    NotInherited {
        /// What stood in the way.
        reason: &'static str,
    },

    /// A thread or stack could not be registered, or a carrier could not be reached. In the second
    /// case the cycle freed nothing.
    #[error(transparent)]
    Registry(#[from] stackwalk::Error),

    /// A system call failed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Os {
        /// The name of the call.
        call: &'static str,
        /// What it reported.
        cause: io::Error,
    },
}

impl Error {
    /// Names eviction only to a user who has asked for it.
    fn explain_full(&self) -> String {
        let Self::Full { requested, capacity, free, largest_free, fixed, evictable, retained } =
            self
        else {
            unreachable!("it is the message of that variant");
        };
        // Each body is followed by a trap byte.
        if requested >= capacity {
            return format!(
                "the code cache is too small: {requested} bytes would not fit even if all its {capacity} were free"
            );
        }
        let in_the_way = match evictable {
            0 => format!("{fixed} have not been retired, and {retained} are retired but in use"),
            _ => format!(
                "{fixed} are not evictable, {retained} are retired but in use, and evicting the other {evictable} \
                 would not make the room"
            ),
        };
        format!(
            "the code cache is full: no room for {requested} bytes among its {capacity}, of which {free} are free, in \
             pieces of at most {largest_free}; {in_the_way}"
        )
    }

    /// For `map_err`: names the call that failed.
    pub(crate) fn os(call: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Os { call, cause }
    }
}
