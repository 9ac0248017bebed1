//! Holding an address between loading it and calling it.

use super::entry::Entry;
use super::function::Function;
use super::pin::Pin;
use stackwalk::{Anchor, Anchors, Carrier, CodeAddr, StackId, Walker};
use std::cell::Cell;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

/// Where an entry led, for the length of [`Entry::hold`].
pub struct Held<'a, F> {
    entry: &'a Entry<F>,
    address: CodeAddr,
    carrier: Carrier,
    stack: StackId,
    anchor: &'a Anchor,
}

/// Ends the hold of a `call!` with its last argument, so that the frame alone keeps the body, and can be evacuated.
#[doc(hidden)]
pub struct Countdown<'a> {
    left: Cell<usize>,
    anchor: Option<&'a Anchor>,
}

impl Countdown<'_> {
    #[inline(always)]
    pub fn next<T>(&self, argument: T) -> T {
        if let (1, Some(anchor)) = (self.left.replace(self.left.get().wrapping_sub(1)), self.anchor)
        {
            anchor.release();
        }
        argument
    }
}

impl<F> Entry<F> {
    /// Runs `work` with the address that a [call](Self::call) would go to now. Gives `None`, without
    /// running it, if there is neither a body nor a fallback.
    ///
    /// That body counts as a frame of the caller's stack until `work` returns. So `work` may keep the
    /// address anywhere, reach safepoints, block, park and be interrupted before it calls it, as long
    /// as it calls it on this stack: the one that [`Carrier::stack_id`] names now. Unlike a [pin](Self::pin)
    /// it takes no lock.
    ///
    /// # Panics
    /// Unless the caller is [running in](Carrier::is_running_in) this cache's registry.
    #[inline]
    #[must_use = "`None` means that there was nothing to call"]
    pub fn hold<R>(&self, carrier: Carrier, work: impl FnOnce(&Held<'_, F>) -> R) -> Option<R> {
        self.calling(carrier, || self.hold_at(carrier, || self.load(), work))
    }

    /// As [`hold`](Self::hold), with the body of `pin` in place of the current one. Gives `None` only in a
    /// forked child that has none of the code.
    ///
    /// # Panics
    /// As `hold` does, or if that body was not published under this entry.
    #[inline]
    #[must_use = "`None` means that there was nothing to call"]
    pub fn hold_pinned<R>(
        &self,
        carrier: Carrier,
        pin: &Pin,
        work: impl FnOnce(&Held<'_, F>) -> R,
    ) -> Option<R> {
        assert!(self.is_entry_of(pin), "the pin is of another entry");
        self.calling(carrier, || self.hold_at(carrier, || Some(pin.address()), work))
    }

    /// The caller is running in this cache. `load` comes last, so that nothing is done between it and the push.
    #[inline(always)]
    fn hold_at<R>(
        &self,
        carrier: Carrier,
        load: impl FnOnce() -> Option<CodeAddr>,
        work: impl FnOnce(&Held<'_, F>) -> R,
    ) -> Option<R> {
        struct Pushed<'a>(Anchors, &'a Anchor);
        impl Drop for Pushed<'_> {
            fn drop(&mut self) {
                // SAFETY: `hold_at` pushed it on this stack, and `work` has left any block it entered.
                unsafe { self.0.pop(self.1) };
            }
        }

        let (anchors, stack) = (carrier.anchors(), carrier.stack_id());
        let address = load()?;
        let anchor = Anchor::holder(address);
        // SAFETY: we run on that stack, and `Pushed` borrows the anchor.
        unsafe { anchors.push(&anchor) };
        let _pushed = Pushed(anchors, &anchor);
        Some(work(&Held { entry: self, address, carrier, stack, anchor: &anchor }))
    }
}

/// Calls an [`Entry`] of any function pointer type: `call!(entry, carrier, arguments...)`.
///
/// It is [`Entry::call`] for the types that no trait can cover: those that take references, `unsafe fn`
/// types, and any convention or number of arguments. The arguments are checked as in a direct call, and an
/// `unsafe fn` needs an `unsafe` block.
///
/// ```
/// # use codecache::{CodeCache, call};
/// # let cache = CodeCache::new(Default::default())?;
/// let step = cache.entry::<extern "C" fn(&mut [u64; 4], u32) -> u32>();
/// let read = cache.entry::<unsafe extern "C" fn(*const u64) -> u64>();
/// let mut registers = [0; 4];
/// cache.attach(|carrier| {
///     // Neither has a body yet.
///     assert_eq!(call!(step, carrier, &mut registers, 7), None);
///     assert_eq!(unsafe { call!(read, carrier, registers.as_ptr()) }, None);
/// })?;
/// # Ok::<(), codecache::Error>(())
/// ```
///
/// ```compile_fail,E0133
/// # let cache = codecache::CodeCache::new(Default::default()).unwrap();
/// let read = cache.entry::<unsafe extern "C" fn(*const u64) -> u64>();
/// cache.attach(|carrier| codecache::call!(read, carrier, std::ptr::null()));
/// ```
///
/// The arguments are evaluated in a closure, and only if there is something to call. So the result cannot
/// borrow from a temporary among them.
#[macro_export]
macro_rules! call {
    ($entry:expr, $carrier:expr $(, $argument:expr)* $(,)?) => {
        $crate::Entry::hold(&$entry, $carrier, |held| {
            // SAFETY: it is called once, on this stack, before the hold ends.
            #[allow(unused_unsafe)]
            let function = unsafe { held.function() };
            // SAFETY: the call follows its last argument at once.
            #[allow(unused_unsafe)]
            let _arguments = unsafe { held.count_down(<[&str]>::len(&[$(stringify!($argument)),*])) };
            function($(_arguments.next($argument)),*)
        })
    };
}

impl<F> Held<'_, F> {
    /// The address: a body's first byte, or the fallback.
    #[inline]
    pub fn address(&self) -> CodeAddr {
        self.address
    }

    /// # Safety
    /// The address is called once, straight after that many arguments have passed through the result.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn count_down(&self, arguments: usize) -> Countdown<'_> {
        let anchor = (self.entry.store().config.walker == Walker::Precise).then_some(self.anchor);
        let countdown = Countdown { left: Cell::new(arguments + 1), anchor };
        countdown.next(());
        countdown
    }

    /// The address as a function pointer, for the types that [`call`](Self::call) does not take.
    ///
    /// # Safety
    /// It is called only during the hold, on the stack that holds it, and not while blocked. On a fiber
    /// that was never registered, an upcall counts as another stack, and needs a hold of its own.
    #[inline]
    pub unsafe fn function(&self) -> F
    where
        F: Copy,
    {
        // SAFETY: publishing promised a function of this type there (contract 1).
        unsafe { super::function::pointer_to(self.address) }
    }
}

impl<F: Function> Held<'_, F> {
    /// Calls it, even if it has been retired since.
    ///
    /// # Panics
    /// If the caller is blocked, or not on the stack that holds it.
    #[inline]
    pub fn call(&self, args: F::Args) -> F::Output {
        let store = self.entry.store();
        assert!(
            self.carrier.is_running_in(&store.registry)
                && self.carrier.stack_id() == self.stack
                && store.has_code.load(Relaxed),
            "a held address can be called only on the stack that holds it, and not while blocked"
        );
        // SAFETY: whoever published the body or set the fallback vouched for its type, and the anchor
        // keeps it for this stack.
        unsafe { F::call(self.address, args) }
    }
}

impl<F> fmt::Debug for Held<'_, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Held").field(&self.address).finish()
    }
}
