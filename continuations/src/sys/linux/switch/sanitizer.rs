//! Tells AddressSanitizer of each switch. Without the feature `sanitizer`, it has no size and no code.

use std::ptr;

use stackwalk::StackBounds;

const IS_ON: bool = cfg!(feature = "sanitizer");

// They are linked only if they are called.
unsafe extern "C" {
    fn __sanitizer_start_switch_fiber(fake_stack: *mut *mut (), low: usize, len: usize);
    fn __sanitizer_finish_switch_fiber(fake_stack: *mut (), low: *mut usize, len: *mut usize);
}

/// The low address and the length of a stack that will be switched to.
#[derive(Clone, Copy)]
pub(super) struct Destination([[usize; 2]; IS_ON as usize]);

/// The *fake stack*, where the sanitizer keeps the locals of the stack that was left.
pub(super) struct Departure([*mut (); IS_ON as usize]);

impl Destination {
    #[inline(always)]
    pub(super) fn of(bounds: StackBounds) -> Self {
        Self([[bounds.low.0, bounds.high.0 - bounds.low.0]; _])
    }

    /// # Safety
    /// The caller switches to this stack next, and comes back through the result.
    #[inline(always)]
    pub(super) unsafe fn depart(self) -> Departure {
        let mut departure = Departure([ptr::null_mut(); _]);
        // SAFETY: the caller keeps the contract, and the place is valid.
        unsafe { self.announce(departure.0.as_mut_ptr()) };
        departure
    }

    /// # Safety
    /// The caller switches to this stack next, and never runs again.
    #[inline(always)]
    pub(super) unsafe fn depart_for_good(self) {
        // SAFETY: with no place for it, the fake stack is freed, and no frame needs it any more.
        unsafe { self.announce(ptr::null_mut()) }
    }

    #[inline(always)]
    unsafe fn announce(self, fake_stack: *mut *mut ()) {
        if IS_ON && let &[low, len] = self.0.as_flattened() {
            // SAFETY: both callers switch to those bounds next.
            unsafe { __sanitizer_start_switch_fiber(fake_stack, low, len) };
        }
    }

    /// Gives the stack that the switch came from.
    ///
    /// # Safety
    /// The caller's stack has just been switched to for the first time.
    #[inline(always)]
    pub(super) unsafe fn arrive() -> Self {
        // SAFETY: a new stack has no fake stack yet.
        unsafe { Departure([ptr::null_mut(); _]).come_back() }
    }
}

impl Departure {
    /// Gives the stack that the switch came from.
    ///
    /// # Safety
    /// The caller's stack has just been switched back to.
    #[inline(always)]
    pub(super) unsafe fn come_back(self) -> Destination {
        let mut origin = Destination([[0; 2]; _]);
        if IS_ON && let (&[fake_stack], [low, len]) = (&self.0[..], origin.0.as_flattened_mut()) {
            // SAFETY: the other side has announced the switch.
            unsafe { __sanitizer_finish_switch_fiber(fake_stack, low, len) };
        }
        origin
    }
}
