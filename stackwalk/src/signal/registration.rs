//! What a thread does when one of our signals reaches it.
//!
//! A thread's callbacks belong to that thread alone: it changes them itself, runs them in its own
//! handler, and drops those that are left when it exits. The only race is between the thread and
//! its own handler, and a flag settles it.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::{Context, Error, Signal, Thread};
use crate::sync::{CARRIER, Cell};
use crate::sys::{self, CpuTimer, InChild, ThreadKey, Tick};

/// What a callback is told.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Interrupt<'a> {
    /// The kernel's id of the interrupted thread.
    pub thread_id: i32,
    /// Its registers.
    pub context: Context<'a>,
    /// How many periods this call stands for: more than one if signals could not keep up.
    pub periods: u64,
    pub(crate) carrier: usize,
}

type Callback = Box<dyn FnMut(&Interrupt<'_>)>;

/// Names a listener among all that its thread has had, so a late signal cannot reach a successor.
/// Zero names none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ListenerId(pub(super) u32);

/// The part of a listener that senders see. Its counts publish no other data.
pub(super) struct Mailbox {
    pub(super) id: ListenerId,
    thread: Thread,
    listeners: Arc<Listeners>,
    due: AtomicU64,
    disabled: AtomicUsize,
}

impl Mailbox {
    /// Has the callback run for one more period, unless it is disabled. The caller is another thread.
    pub(super) fn interrupt(&self, signal: Signal) {
        if self.post(1) {
            // This fails if the kernel's queue is full. The period stays due, and the next round tries again.
            let _ = signal.0.interrupt(&self.thread.0, |it| _ = self.listeners.serve(None, it));
        }
    }

    /// Makes the callback due at the thread's next signal, unless it is disabled.
    fn post(&self, periods: u64) -> bool {
        let enabled = self.disabled.load(Relaxed) == 0;
        if enabled {
            self.due.fetch_add(periods, Relaxed);
        }
        enabled
    }

    fn take(&self) -> u64 {
        let periods = self.due.swap(0, Relaxed);
        if self.disabled.load(Relaxed) == 0 { periods } else { 0 }
    }
}

struct Listener {
    mailbox: Arc<Mailbox>,
    callback: Callback,
    _timer: Option<CpuTimer>,
}

#[derive(Default)]
struct Local {
    listeners: Vec<Listener>,
    last_id: u32,
}

/// All that a thread's handler uses, from when the thread first needs it until it exits.
#[derive(Default)]
struct Listeners {
    in_use: AtomicBool,
    local: UnsafeCell<Local>,
    /// The address of the thread's carrier record, or zero.
    carrier: AtomicUsize,
}

// SAFETY: `in_use` guards `local`, which another thread uses only while their own is suspended.
unsafe impl Sync for Listeners {}
// SAFETY: their thread empties `local` before it lets go of them.
unsafe impl Send for Listeners {}

/// Ends the thread's registrations when it exits, whether or not they were dropped.
struct AtExit;

thread_local!(static AT_EXIT: AtExit = const { AtExit });

/// How a thread and its handler find their `Listeners`.
static KEY: ThreadKey = ThreadKey::new();

impl Listeners {
    /// The result is not kept across a switch.
    fn of_caller<'a>() -> Option<&'a Self> {
        // SAFETY: it is null, or this thread's until `AtExit` has cleared it.
        unsafe { KEY.get().cast::<Self>().as_ref() }
    }

    /// Gives `None` if the code that this call interrupted is using the state.
    fn try_with<R>(&self, f: impl FnOnce(&mut Local) -> R) -> Option<R> {
        // Pairs with the Release below: a handler sees the state only between two whole changes.
        if self.in_use.swap(true, Acquire) {
            return None;
        }
        // SAFETY: the state is this thread's or a frozen one's, and the flag keeps its handlers out.
        let result = f(unsafe { &mut *self.local.get() });
        self.in_use.store(false, Release);
        Some(result)
    }

    /// Does all that is due on their thread, which is the caller or is frozen, after crediting some periods to the
    /// listener that has `fired`. Gives whether there was anything to do.
    fn serve(&self, fired: Option<Tick>, context: Context<'_>) -> bool {
        // Pairs with the Release in `set_carrier`.
        let carrier = self.carrier.load(Acquire);
        let served = self.try_with(|local| {
            let mut served = false;
            for Listener { mailbox, callback, .. } in &mut local.listeners {
                fired.filter(|it| it.token == mailbox.id.0).map(|it| mailbox.post(it.periods));
                let (thread_id, periods) = (mailbox.thread.id(), mailbox.take());
                if periods > 0 {
                    callback(&Interrupt { thread_id, context, periods, carrier });
                    served = true;
                }
            }
            served
        });
        served == Some(true)
    }
}

/// Tells this thread's callbacks which carrier they interrupt.
#[inline(never)]
pub(crate) fn set_carrier(record: usize) {
    // Pairs with the Acquire in `serve`, on this thread.
    Listeners::of_caller().inspect(|it| it.carrier.store(record, Release));
}

/// Gives `None` once the thread is exiting. Callbacks must be dropped after this returns: their destructors may use
/// this module.
// Never inlined: a caller on a green stack may have been on another thread a moment ago.
#[inline(never)]
fn with_local<R>(f: impl FnOnce(&mut Local) -> R) -> Option<R> {
    let result = Listeners::of_caller()?.try_with(f);
    Some(result.expect("a signal callback must not change its thread's registrations"))
}

impl Drop for AtExit {
    fn drop(&mut self) {
        let (listeners, Some(_local)) = (KEY.get(), with_local(mem::take)) else { return };
        if KEY.set(std::ptr::null()).is_ok() {
            // SAFETY: `own_listeners` gave the key this count, and no handler can find them now.
            drop(unsafe { Arc::from_raw(listeners.cast::<Listeners>()) });
        }
    }
}

#[inline(never)]
fn own_listeners() -> Result<Arc<Listeners>, Error> {
    /// The thread has none of its timers. The child's own will reuse their numbers.
    extern "C" fn forget_timers() {
        let forget = |it: &mut Listener| _ = mem::ManuallyDrop::new(it._timer.take());
        Listeners::of_caller().map(|it| it.try_with(|it| it.listeners.iter_mut().for_each(forget)));
    }
    static FORGET_TIMERS: InChild = InChild::new(forget_timers);

    AT_EXIT.try_with(|_| ()).map_err(|_| Error::Exited)?;
    if KEY.get().is_null() {
        FORGET_TIMERS.register();
        sys::serve_interrupts_with(|fired, context| {
            Listeners::of_caller().is_some_and(|it| it.serve(fired, context))
        });
        let carrier = CARRIER.with(Cell::get).expose_provenance().into();
        let listeners = Arc::new(Listeners { carrier, ..Listeners::default() });
        KEY.set(Arc::as_ptr(&listeners).cast())?;
        mem::forget(listeners);
    }
    // SAFETY: the key has one count.
    let of_key = mem::ManuallyDrop::new(unsafe { Arc::from_raw(KEY.get().cast::<Listeners>()) });
    Ok(Arc::clone(&of_key))
}

/// A callback's place on its thread. Dropping it unregisters the callback; so does the thread's
/// exit.
///
/// It cannot leave its thread:
///
/// ```compile_fail
/// fn send(registration: stackwalk::signal::Registration) {
///     std::thread::spawn(move || drop(registration));
/// }
/// ```
#[derive(Debug)]
#[must_use = "dropping a registration unregisters its callback"]
pub struct Registration {
    id: ListenerId,
    on_this_thread: PhantomData<*const ()>,
}

impl Registration {
    /// Registers `callback` on this thread. `connect` arranges for its signals, and gives the timer
    /// if one sends them.
    pub(super) fn new(
        callback: Callback,
        connect: impl FnOnce(&Arc<Mailbox>) -> Result<Option<CpuTimer>, Error>,
    ) -> Result<Registration, Error> {
        let (thread, listeners) = (Thread::current()?, sys::undisturbed(own_listeners)?);
        let id = with_local(|local| {
            local.last_id = local.last_id.checked_add(1).unwrap_or(1);
            ListenerId(local.last_id)
        });
        let id = id.ok_or(Error::Exited)?;
        let mailbox =
            Arc::new(Mailbox { id, thread, listeners, due: 0.into(), disabled: 0.into() });
        let listener =
            Listener { _timer: sys::keeping_errno(|| connect(&mailbox))?, mailbox, callback };
        with_local(|local| local.listeners.push(listener));
        Ok(Registration { id, on_this_thread: PhantomData })
    }

    /// Replaces the callback and the data that it captured. The old one does not run again.
    ///
    /// # Safety
    ///
    /// `callback` must keep [the callback contract](super#the-callback-contract).
    pub unsafe fn update(&self, callback: impl FnMut(&Interrupt<'_>) + 'static) {
        let mut callback: Callback = Box::new(callback);
        self.with_listener(|listener| mem::swap(&mut listener.callback, &mut callback));
    }

    /// Keeps the callback from running until the guard is dropped. Guards nest, and the periods
    /// that pass meanwhile are not made up for.
    pub fn disable(&self) -> Disabled<'_> {
        self.with_listener(|listener| listener.mailbox.disabled.fetch_add(1, Relaxed));
        Disabled(self)
    }

    /// Does nothing once the thread's exit has removed the listener.
    fn with_listener<R>(&self, f: impl FnOnce(&mut Listener) -> R) {
        with_local(|local| local.listeners.iter_mut().find(|it| it.mailbox.id == self.id).map(f));
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        with_local(|local| local.listeners.extract_if(.., |it| it.mailbox.id == self.id).next());
    }
}

/// Keeps a callback from running. See [`Registration::disable`].
#[derive(Debug)]
#[must_use = "dropping the guard enables the callback again"]
pub struct Disabled<'a>(&'a Registration);

impl Drop for Disabled<'_> {
    fn drop(&mut self) {
        self.0.with_listener(|listener| listener.mailbox.disabled.fetch_sub(1, Relaxed));
    }
}
