//! Signals: the process-wide handler, which tells ours from foreign ones, and what sends them.

use super::{Context, Refused, ThreadHandle, check, keeping_errno, procfs, suspend, timespec};
use crate::addr::StackAddr;
use crate::sys::{Counters, Tick};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::time::Duration;
use std::{mem, ptr};

/// Signals that report a fault of the running instruction. Blocking one makes it fatal.
const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// What the process has for one signal number.
struct Handling {
    /// It is set once, and never freed.
    previous: AtomicPtr<libc::sigaction>,
    is_installed: AtomicBool,
    /// The fields of its [`Counters`]. They order nothing.
    counts: [AtomicU64; 3],
}

// SAFETY: all zeros is valid for atomics.
static HANDLING: [Handling; 65] = unsafe { mem::zeroed() };

/// Runs the callbacks that are due on the calling thread, and says whether there were any. It keeps rule 11.
type Serve = fn(Option<Tick>, Context<'_>) -> bool;

/// Null, or a `Serve`. Relaxed: it is code.
static SERVE: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

/// Has the handler call `serve`, which is the same in every call.
pub(crate) fn serve_interrupts_with(serve: Serve) {
    SERVE.store(serve as *mut (), Relaxed);
}

/// A number that can be handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signal(c_int);

impl Signal {
    pub(crate) const FOR_INTERRUPTS: Self = Self(libc::SIGURG);
    pub(crate) const FOR_SAMPLING: Self = Self(libc::SIGPROF);

    pub(crate) fn numbered(number: i32) -> Option<Self> {
        let can_handle = (1..=libc::SIGRTMAX().min(HANDLING.len() as c_int - 1)).contains(&number)
            && ![libc::SIGKILL, libc::SIGSTOP].contains(&number)
            && !FAULTS.contains(&number);
        can_handle.then_some(Self(number))
    }

    pub(crate) fn number(self) -> i32 {
        self.0
    }

    fn handling(self) -> &'static Handling {
        &HANDLING[self.0 as usize]
    }

    fn previous_action(self) -> Option<&'static libc::sigaction> {
        // SAFETY: it is null, or leaked. Pairs with the AcqRel in `install_handler`.
        unsafe { self.handling().previous.load(Acquire).as_ref() }
    }

    pub(crate) fn counters(self) -> Counters {
        let [own, foreign, dropped] = self.handling().counts.each_ref().map(|it| it.load(Relaxed));
        Counters { own, foreign, dropped }
    }

    /// Once it has succeeded it does nothing. Threads that race both install it: a fork could leave a lock held.
    pub(crate) fn install(self) -> Result<(), Refused> {
        // The two pair: the handler is there before a signal is sent.
        if !self.handling().is_installed.load(Acquire) {
            super::undisturbed(|| install_handler(self))?;
            self.handling().is_installed.store(true, Release);
        }
        Ok(())
    }

    /// On the calling thread, and so on those that it starts.
    pub(crate) fn unblock(self) {
        // SAFETY: the set is initialised before it is used, and the number is valid.
        unsafe {
            let mut set = mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, self.0);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
        }
    }

    /// Whether the thread is known to have it blocked.
    pub(crate) fn is_blocked_by(self, thread: i32) -> bool {
        procfs::Status::of(thread).is_ok_and(|status| status.blocks(self.0))
    }

    /// Has another thread run its callbacks, soon. A system with no signals suspends it, and calls `_serve_for_it`.
    pub(crate) fn interrupt(
        self,
        thread: &ThreadHandle,
        _serve_for_it: impl FnOnce(Context<'_>),
    ) -> Result<(), Refused> {
        self.send(thread.id()).map(drop)
    }

    /// Says whether there is such a thread.
    pub(super) fn send(self, thread: i32) -> Result<bool, Refused> {
        // SAFETY: all zeros is a valid `Info`.
        let blank = unsafe { mem::zeroed() };
        let info = Info { number: self.0, code: libc::SI_QUEUE, value: cookie(0), ..blank };
        // SAFETY: `info` has the size and layout of a `siginfo_t`.
        let status = unsafe {
            libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), thread, self.0, &info)
        };
        match check("rt_tgsigqueueinfo", status) {
            Err(refused) if refused.cause.raw_os_error() == Some(libc::ESRCH) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

fn install_handler(signal: Signal) -> Result<(), Refused> {
    super::settle_in();
    // SAFETY: all zeros is a valid `sigaction`.
    let [mut present, mut ours]: [libc::sigaction; 2] = unsafe { mem::zeroed() };
    // SAFETY: this only reads the disposition, into a valid place.
    check("sigaction", unsafe { libc::sigaction(signal.0, ptr::null(), &mut present) })?;
    // Stored first, since a foreign signal may arrive as soon as the handler is ours. So the first is never ours.
    if signal.previous_action().is_none() {
        let (previous, present) = (&signal.handling().previous, Box::leak(Box::new(present)));
        // Pairs with the Acquire in `previous_action`.
        let _lost = previous.compare_exchange(ptr::null_mut(), present, AcqRel, Acquire);
    }
    let previous = signal.previous_action().expect("it has just been stored");

    ours.sa_sigaction = super::arch::enter_handler as *const () as usize;
    ours.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
    // A handler that asked for the alternate stack still gets it when we call it: Go's must not
    // run on a goroutine's. Our own work leaves that stack unless it is large: see `with_room`.
    if alternate_stack().is_none_or(|stack| stack.len() >= kernel_frame() + DISPATCH_ROOM) {
        ours.sa_flags |= previous.sa_flags & libc::SA_ONSTACK;
    }
    // SAFETY: the set is valid, and so are the numbers. With the rest blocked, a suspended
    // thread runs nothing at all, and handlers do not pile up on a small stack.
    unsafe {
        libc::sigfillset(&mut ours.sa_mask);
        for fault in FAULTS {
            libc::sigdelset(&mut ours.sa_mask, fault);
        }
    }
    // SAFETY: `handle` has the signature that `SA_SIGINFO` asks for and is async-signal-safe.
    check("sigaction", unsafe { libc::sigaction(signal.0, &ours, ptr::null_mut()) })?;
    super::deferral::get_ahead_of_the_sanitizer(signal.0)
}

/// Signals the thread that made it, once per period of that thread's CPU time. The kernel would keep
/// it past the thread's exit.
pub(crate) struct CpuTimer(libc::timer_t);

impl CpuTimer {
    pub(crate) fn start(signal: Signal, token: u32, period: Duration) -> Result<Self, Refused> {
        signal.install()?;
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = super::thread_id();
        event.sigev_signo = signal.0;
        event.sigev_value.sival_ptr = ptr::without_provenance_mut(cookie(token));
        let mut id = ptr::null_mut();
        // SAFETY: both pointers are valid for the call.
        check("timer_create", unsafe {
            libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut id)
        })?;
        let timer = Self(id);
        let times = libc::itimerspec { it_interval: timespec(period), it_value: timespec(period) };
        // SAFETY: the timer exists until it is dropped.
        check("timer_settime", unsafe { libc::timer_settime(id, 0, &times, ptr::null_mut()) })?;
        Ok(timer)
    }
}

impl Drop for CpuTimer {
    fn drop(&mut self) {
        // SAFETY: the timer exists, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}

/// What the handler uses before it can choose a stack, and after.
const DISPATCH_ROOM: usize = 1 << 10;
const HANDLER_ROOM: usize = 8 << 10;
/// What an alternate stack must have left for a callback.
const CALLBACK_ROOM: usize = 16 << 10;

/// The bytes that a stack must have free at every instruction for our handler to run on it: the
/// kernel's signal frame on this processor, and 8 KiB for the handler. Add what a callback uses.
///
/// If the handler before ours asked for the alternate stack, and that has 16 KiB left for the
/// callback, it runs there instead.
pub fn stack_room() -> usize {
    kernel_frame() + HANDLER_ROOM
}

fn kernel_frame() -> usize {
    const AT_MINSIGSTKSZ: libc::c_ulong = 51;
    // Kernels that do not report the size predate the register sets that need more than this.
    const SMALLEST_FRAME: usize = 5 << 10;
    // SAFETY: `getauxval` has no preconditions.
    (unsafe { libc::getauxval(AT_MINSIGSTKSZ) } as usize).max(SMALLEST_FRAME)
}

/// The calling thread's, if it has one.
fn alternate_stack() -> Option<Range<usize>> {
    // SAFETY: all zeros is a valid `stack_t`, and the call only fills it in.
    let stack = unsafe {
        let mut stack: libc::stack_t = mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        stack
    };
    (stack.ss_size > 0).then(|| extent(&stack))
}

fn extent(stack: &libc::stack_t) -> Range<usize> {
    stack.ss_sp.addr()..stack.ss_sp.addr() + stack.ss_size
}

/// Runs `work`, on the interrupted stack if the signal has come on an alternate one that is small.
/// Each thread has its own, so this cannot be settled when the handler is installed.
fn with_room(frame: &libc::ucontext_t, context: Context<'_>, mut work: &mut dyn FnMut()) {
    unsafe extern "C" fn call(work: *mut ()) {
        // SAFETY: it is the argument below.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() }
    }
    let (alternate, here) = (extent(&frame.uc_stack), StackAddr::of_caller().0);
    let has_moved = alternate.contains(&here) && !alternate.contains(&context.sp().0);
    if !has_moved || here - alternate.start >= HANDLER_ROOM + CALLBACK_ROOM {
        return work();
    }
    let unused = StackAddr((context.sp().0 - Context::RED_ZONE) & !15);
    // SAFETY: nothing lives below the red zone, and `stack_room` asks for room there.
    unsafe { super::context::call_on_stack(unused, call, (&raw mut work).cast()) };
}

/// The kernel's `siginfo_t`, as laid out for timers and queued signals.
#[repr(C)]
struct Info {
    number: c_int,
    errno: c_int,
    code: c_int,
    _padding: c_int,
    sender: c_int,
    /// For a timer, the periods that passed unreported. Otherwise the sender's user id.
    overrun: c_int,
    value: usize,
    _rest: [u64; 12],
}

const _: () = assert!(size_of::<Info>() == size_of::<libc::siginfo_t>());

/// The value that our signals carry. Its high half comes from an address, so two copies of this
/// library in one process tell their signals apart, and has the top bit set, which no pointer has.
fn cookie(token: u32) -> usize {
    1 << 63 | HANDLING.as_ptr().addr() << 32 | token as usize
}

impl Info {
    fn is_ours(&self) -> bool {
        matches!(self.code, libc::SI_TIMER | libc::SI_QUEUE)
            && self.value == cookie(self.value as u32)
    }

    fn tick(&self) -> Option<Tick> {
        let periods = 1 + self.overrun.max(0) as u64;
        (self.code == libc::SI_TIMER).then_some(Tick { token: self.value as u32, periods })
    }
}

/// # Safety
/// `info` is what the kernel has passed to a handler.
pub(super) unsafe fn is_ours(info: *mut libc::siginfo_t) -> bool {
    // SAFETY: it is a whole `siginfo_t`.
    unsafe { &*info.cast::<Info>() }.is_ours()
}

pub(crate) extern "C" fn handle(number: c_int, info: *mut libc::siginfo_t, frame: *mut c_void) {
    let [own, foreign, dropped] = &Signal(number).handling().counts;
    // SAFETY: the kernel passes a whole `siginfo_t`; a handler that chains to us may pass null.
    let ours = unsafe { info.cast::<Info>().as_ref() }.filter(|it| it.is_ours());
    let Some(ours) = ours else {
        foreign.fetch_add(1, Relaxed);
        // SAFETY: these are the arguments with which the kernel would have called it.
        let pass_on = |previous| unsafe { chain(previous, number, info, frame) };
        return keeping_errno(|| Signal(number).previous_action().map_or((), pass_on));
    };
    // SAFETY: `frame` is this handler's third argument.
    let (frame, context) = unsafe { (&*frame.cast(), Context::new(frame.cast())) };
    // SAFETY: it is null, or such a function.
    let serve = unsafe { mem::transmute::<*mut (), Option<Serve>>(SERVE.load(Relaxed)) };
    with_room(frame, context, &mut || {
        let has_served = keeping_errno(|| serve.is_some_and(|serve| serve(ours.tick(), context)));
        if has_served | suspend::freeze_if_asked(context) { own } else { dropped }
            .fetch_add(1, Relaxed);
    });
}

/// # Safety
///
/// `action` must have been the disposition of signal `number`, which is being handled now.
unsafe fn chain(
    action: &libc::sigaction,
    number: c_int,
    info: *mut libc::siginfo_t,
    frame: *mut c_void,
) {
    type Plain = extern "C" fn(c_int);
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    match action.sa_sigaction {
        libc::SIG_DFL | libc::SIG_IGN => {}
        address if action.sa_flags & libc::SA_SIGINFO != 0 => {
            // SAFETY: the flag says that the handler has this signature.
            unsafe { mem::transmute::<usize, WithInfo>(address)(number, info, frame) }
        }
        // SAFETY: without the flag it has this one.
        address => unsafe { mem::transmute::<usize, Plain>(address)(number) },
    }
}
