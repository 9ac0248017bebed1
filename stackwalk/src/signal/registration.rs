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

use super::{Context, Error, Thread};
use crate::sys::Turn;
use crate::sys::{CpuTimer, InChild, ThreadKey, settle_in};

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
#[derive(Debug)]
pub(super) struct Mailbox {
    pub(super) id: ListenerId,
    pub(super) thread: Thread,
    due: AtomicU64,
    disabled: AtomicUsize,
}

impl Mailbox {
    /// Makes the callback due at the thread's next signal, unless it is disabled.
    pub(super) fn post(&self, periods: u64) -> bool {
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
    thread: Option<Thread>,
    listeners: Vec<Listener>,
    last_id: u32,
}

/// All that a thread's handler uses, from when the thread first needs it until it exits.
#[derive(Default)]
pub(super) struct Listeners {
    in_use: AtomicBool,
    local: UnsafeCell<Local>,
    /// The address of the thread's carrier record, or zero.
    carrier: AtomicUsize,
}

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
    pub(super) fn serve(&self, fired: Option<(ListenerId, u64)>, context: Context<'_>) -> bool {
        // Pairs with the Release in `set_carrier`.
        let carrier = self.carrier.load(Acquire);
        let served = self.try_with(|local| {
            let Some(thread) = &local.thread else { return false };
            let mut served = false;
            for Listener { mailbox, callback, .. } in &mut local.listeners {
                if let Some((_, periods)) = fired.filter(|&(id, _)| id == mailbox.id) {
                    mailbox.post(periods);
                }
                let periods = mailbox.take();
                if periods > 0 {
                    callback(&Interrupt { thread_id: thread.id(), context, periods, carrier });
                    served = true;
                }
            }
            served | thread.freeze_if_asked(context)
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
        let (listeners, Some(local)) = (KEY.get(), with_local(mem::take)) else { return };
        local.thread.inspect(Thread::note_exit);
        if KEY.set(std::ptr::null()).is_ok() {
            // SAFETY: `current_thread` boxed them. No handler can find them now, and no suspender will look.
            drop(unsafe { Box::from_raw(listeners.cast::<Listeners>().cast_mut()) });
        }
    }
}

#[inline(never)]
pub(super) fn current_thread() -> Result<Thread, Error> {
    expect_forks();
    AT_EXIT.try_with(|_| ()).map_err(|_| Error::Exited)?;
    if let Some(thread) = with_local(|local| local.thread.clone()).flatten() {
        return Ok(thread);
    }
    if KEY.get().is_null() {
        let listeners = Box::into_raw(Box::<Listeners>::default());
        // SAFETY: if it could not be set, nobody else has it.
        KEY.set(listeners.cast()).inspect_err(|_| drop(unsafe { Box::from_raw(listeners) }))?;
    }
    let thread = Thread::describe_caller(KEY.get().cast())?;
    with_local(|local| local.thread = Some(thread.clone()));
    Ok(thread)
}

pub(super) fn expect_forks() {
    /// The thread has a new id, and none of its timers. The child's own will reuse their numbers.
    extern "C" fn start_afresh() {
        Turn::reset();
        let renew = |local: &mut Local| {
            local.thread.iter().for_each(Thread::renew);
            local
                .listeners
                .iter_mut()
                .for_each(|listener| _ = mem::ManuallyDrop::new(listener._timer.take()));
        };
        Listeners::of_caller().map(|it| it.try_with(renew));
    }
    static START_AFRESH: InChild = InChild::new(start_afresh);
    settle_in();
    START_AFRESH.register();
}

/// As [`Listeners::serve`], in this thread's handler.
pub(super) fn serve(fired: (ListenerId, u64), context: Context<'_>) -> bool {
    Listeners::of_caller().is_some_and(|it| it.serve(Some(fired), context))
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
        let thread = current_thread()?;
        let id = with_local(|local| {
            local.last_id = local.last_id.checked_add(1).unwrap_or(1);
            ListenerId(local.last_id)
        });
        let id = id.ok_or(Error::Exited)?;
        let mailbox = Arc::new(Mailbox { id, thread, due: 0.into(), disabled: 0.into() });
        let listener = Listener { _timer: connect(&mailbox)?, mailbox, callback };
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
