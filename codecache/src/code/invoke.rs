//! Calling an entry with no carrier in hand.

use super::entry::Entry;
use super::function::Function;
use stackwalk::internal::{Call, ThisThread, call_table_number};
use stackwalk::{Carrier, CodeAddr, StackAddr};
use std::sync::atomic::Ordering::Relaxed;

impl<F: Function> Entry<F> {
    /// Calls the current body, or else the fallback, from any thread or fiber. Gives `None` if there is neither. If an
    /// argument is a reference, use [`invoke!`](crate::invoke).
    ///
    /// Inside the call, code may spin, wait, park its fiber, go on on another thread or panic, and need tell nobody.
    /// No cycle signals the thread or reads its stack. The body stays until the call ends. So does any body that is
    /// retired meanwhile and that the call could have reached through a cell, a site, a pin or the heap. If a call lasts
    /// long and goes on through cells, make it inside [`attach`](crate::CodeCache::attach), where it keeps only the
    /// bodies that it is in.
    ///
    /// On a running carrier it is [`call`](Self::call), and the rules of that `attach` apply. Anywhere else the code has
    /// no carrier, so a collector finds no roots in its frames, and they cannot be invalidated.
    ///
    /// ```
    /// # let cache = codecache::CodeCache::new(Default::default())?;
    /// let square = cache.entry::<extern "C" fn(i64) -> i64>();
    /// assert_eq!(square.invoke((3,)), None); // It has no body yet.
    /// # Ok::<(), codecache::Error>(())
    /// ```
    ///
    /// # Panics
    /// If the registry has no room to record another call.
    #[inline]
    #[must_use = "`None` means that nothing was called"]
    pub fn invoke(&self, args: F::Args) -> Option<F::Output> {
        let thread = ThisThread::get();
        if let Some(running) = thread.running_in(&self.store().registry) {
            return self.call_as(running.carrier(), args);
        }
        let (_call, target) = self.begin_call(thread, StackAddr::of_caller()).expect(NO_ROOM)?;
        // SAFETY: whoever published the body or set the fallback vouched for its type, and the call keeps it.
        Some(unsafe { F::call(target, args) })
    }

    /// Keeps `invoke` small enough to be inlined.
    #[inline(never)]
    fn call_as(&self, carrier: Carrier, args: F::Args) -> Option<F::Output> {
        self.call(carrier, args)
    }
}

const NO_ROOM: &str = "the call could not be recorded";

impl<F> Entry<F> {
    /// For C's inline `exuvia_call_begin`: the addresses of the cell, the fallback and `has_code`, and the number of the
    /// table of calls. They are good while the entry lives.
    #[doc(hidden)]
    pub fn route(&self) -> [usize; 4] {
        let (state, store) = (self.state(), self.store());
        [
            state.address().expose_provenance(),
            state.fallback_address().expose_provenance(),
            store.has_code.as_ptr().expose_provenance(),
            call_table_number(&store.registry) as usize,
        ]
    }

    /// Opens a call on the stack that has `sp`, unless there is nothing to call. The cache outlives it.
    #[doc(hidden)]
    #[inline(always)]
    pub fn begin_call(
        &self,
        thread: ThisThread,
        sp: StackAddr,
    ) -> Result<Option<(Call, CodeAddr)>, stackwalk::Error> {
        if !self.store().has_code.load(Relaxed) {
            std::hint::cold_path();
            return Ok(None);
        }
        thread.begin_call(&self.store().registry, sp, || self.load(), || self.state().word())
    }

    /// For `invoke!`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_function<R>(&self, work: impl FnOnce(Pending<F>) -> R) -> Option<R> {
        let run = |address| work(Pending(address, std::marker::PhantomData));
        let thread = ThisThread::get();
        if let Some(running) = thread.running_in(&self.store().registry) {
            return self.hold(running.carrier(), |held| run(held.address()));
        }
        let (_call, target) = self.begin_call(thread, StackAddr::of_caller()).expect(NO_ROOM)?;
        Some(run(target))
    }
}

impl Entry {
    /// For the same: what a cell may hold in place of zero.
    #[doc(hidden)]
    pub fn no_body() -> CodeAddr {
        crate::ledger::no_body::address()
    }
}

/// The function that `invoke!` is about to call.
#[doc(hidden)]
pub struct Pending<F>(CodeAddr, std::marker::PhantomData<F>);

impl<F: Copy> Pending<F> {
    /// # Safety
    /// It is called only on this stack, and before the closure that was given it returns.
    #[inline(always)]
    pub unsafe fn function(self) -> F {
        // SAFETY: publishing promised a function of this type there (contract 1).
        unsafe { super::function::pointer_to(self.0) }
    }
}

/// Calls an [`Entry`] of any function pointer type, from any thread or fiber: `invoke!(entry, arguments...)`.
///
/// It is to [`Entry::invoke`] what [`call!`](crate::call) is to [`Entry::call`].
///
/// ```
/// # let cache = codecache::CodeCache::new(Default::default())?;
/// let step = cache.entry::<extern "C" fn(&mut [u64; 4], u32) -> u32>();
/// assert_eq!(codecache::invoke!(step, &mut [0; 4], 7), None); // It has no body yet.
/// # Ok::<(), codecache::Error>(())
/// ```
#[macro_export]
macro_rules! invoke {
    ($entry:expr $(, $argument:expr)* $(,)?) => {
        $crate::Entry::with_function(&$entry, |pending| {
            // SAFETY: it is called once, here.
            #[allow(unused_unsafe)]
            let function = unsafe { pending.function() };
            function($($argument),*)
        })
    };
}
