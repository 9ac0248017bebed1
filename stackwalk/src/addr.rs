//! One type for each kind of address.

use std::fmt;

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    };
}

address! {
    /// The address of a byte of machine code.
    CodeAddr
}

address! {
    /// Where a call will return to.
    ReturnAddr
}

address! {
    /// An address on a stack, such as a stack or frame pointer.
    StackAddr
}

impl ReturnAddr {
    /// The last byte of the call. A call in last position returns one byte past its function.
    pub fn call_site(self) -> CodeAddr {
        CodeAddr(self.0.wrapping_sub(1))
    }
}

/// The memory of a stack, without its guard. Older frames lie nearer to `high`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackBounds {
    /// The lowest usable address.
    pub low: StackAddr,
    /// One past the highest usable address.
    pub high: StackAddr,
}

impl StackBounds {
    pub(crate) const EMPTY: Self = Self { low: StackAddr(0), high: StackAddr(0) };
    pub(crate) const ALL: Self = Self { low: StackAddr(0), high: StackAddr(usize::MAX) };

    /// Whether a stack pointer of `sp` is on this stack. That of an empty stack is `high`.
    #[inline]
    pub fn contains(self, sp: StackAddr) -> bool {
        self.low <= sp && sp <= self.high
    }

    /// Whether `words` aligned words at `addr` lie wholly on this stack.
    pub(crate) fn holds(self, addr: StackAddr, words: usize) -> bool {
        addr.0.is_multiple_of(WORD) && self.contains(addr) && self.high.0 - addr.0 >= words * WORD
    }
}

/// The size of a stack slot.
pub(crate) const WORD: usize = size_of::<usize>();
