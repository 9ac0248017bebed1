//! Signals: the process-wide handler, which tells ours from foreign ones, and what sends them.

use super::{Context, Refused, check, timespec};
use crate::addr::StackAddr;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Acquire, Ordering::Release};
use std::time::Duration;
use std::{mem, ptr};

pub(crate) const INTERRUPT_SIGNAL: i32 = libc::SIGURG;
pub(crate) const SAMPLE_SIGNAL: i32 = libc::SIGPROF;
/// One more than the highest number.
pub(crate) const SIGNALS: usize = 65;

/// Signals that report a fault of the running instruction. Blocking one makes it fatal.
const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// Each is set once, and never freed.
static PREVIOUS: [AtomicPtr<libc::sigaction>; SIGNALS] =
    [const { AtomicPtr::new(ptr::null_mut()) }; _];

fn previous_action(number: i32) -> Option<&'static libc::sigaction> {
    // SAFETY: it is null, or leaked. Pairs with the Release in `install_handler`.
    unsafe { PREVIOUS[number as usize].load(Acquire).as_ref() }
}

/// What the handler calls. Both keep rule 11.
pub(crate) trait Handler {
    /// A signal of ours. One from a [`CpuTimer`] has its token, and the periods that it stands for.
    fn own(number: i32, token: u32, periods: u64, context: Context<'_>);

    /// Any other, before it goes to the previous handler.
    fn foreign(number: i32);
}

pub(crate) fn can_handle(number: i32) -> bool {
    (1..=libc::SIGRTMAX().min(SIGNALS as c_int - 1)).contains(&number)
        && ![libc::SIGKILL, libc::SIGSTOP].contains(&number)
        && !FAULTS.contains(&number)
}

/// No other thread is installing one.
pub(crate) fn install_handler<H: Handler>(number: i32) -> Result<(), Refused> {
    // SAFETY: all zeros is a valid `sigaction`.
    let [mut previous, mut ours]: [libc::sigaction; 2] = unsafe { mem::zeroed() };
    // SAFETY: this only reads the disposition, into a valid place.
    check("sigaction", unsafe { libc::sigaction(number, ptr::null(), &mut previous) })?;
    // Stored first, since a foreign signal may arrive as soon as the handler is ours.
    if previous_action(number).is_none() {
        // Pairs with the Acquire in `previous_action`.
        PREVIOUS[number as usize].store(Box::leak(Box::new(previous)), Release);
    }

    ours.sa_sigaction = handle::<H> as *const () as usize;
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
    check("sigaction", unsafe { libc::sigaction(number, &ours, ptr::null_mut()) })
}

/// On the calling thread, and so on those that it starts.
pub(crate) fn unblock(number: i32) {
    // SAFETY: the set is initialised before it is used, and the number is valid.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, number);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
    }
}

/// Whether thread `tid` is known to have the signal blocked.
pub(crate) fn is_blocking(tid: i32, number: i32) -> bool {
    let status =
        std::fs::read_to_string(format!("/proc/self/task/{tid}/status")).unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigBlk:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}

/// What it takes to reach a thread, beside its id.
#[derive(Debug)]
pub(crate) struct Target;

impl Target {
    /// Whether a thread runs its own callbacks, in a handler.
    pub(crate) const SERVES_ITSELF: bool = true;

    pub(crate) fn of_caller() -> Result<Self, Refused> {
        Ok(Self)
    }

    /// Makes the thread do whatever is due on it. A system with no signals stops it instead, and gives its registers.
    ///
    /// # Safety
    /// It is another thread. Unless it serves itself, the caller alone may stop it, and has not.
    pub(crate) unsafe fn interrupt(
        &self,
        number: i32,
        tid: i32,
    ) -> Result<Option<Context<'_>>, Refused> {
        send_signal(number, tid).map(|()| None)
    }

    /// Lets a frozen thread go on. It has been waiting for `state` to change.
    pub(crate) fn resume(&self, state: &AtomicU32) {
        super::futex_wake(state);
    }
}

fn send_signal(number: i32, tid: i32) -> Result<(), Refused> {
    let info = Info {
        number,
        errno: 0,
        code: libc::SI_QUEUE,
        _padding: 0,
        sender: 0,
        overrun: 0,
        value: cookie(0),
        _rest: [0; 12],
    };
    // SAFETY: `info` has the size and layout of a `siginfo_t`.
    let status = unsafe {
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), tid, number, &raw const info)
    };
    check("rt_tgsigqueueinfo", status)
}

/// Signals the thread that made it, once per period of that thread's CPU time. The kernel would keep
/// it past the thread's exit.
pub(crate) struct CpuTimer(libc::timer_t);

impl CpuTimer {
    pub(crate) fn start(number: i32, token: u32, period: Duration) -> Result<Self, Refused> {
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = super::thread_id();
        event.sigev_signo = number;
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
    // SAFETY: nothing lives beneath the red zone, and `stack_room` asks for room there.
    unsafe { crate::arch::call_on_stack(unused, call, (&raw mut work).cast()) };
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
    1 << 63 | PREVIOUS.as_ptr().addr() << 32 | token as usize
}

impl Info {
    /// If the signal is ours: its token, and how many periods it stands for.
    fn decode(&self) -> Option<(u32, u64)> {
        let token = self.value as u32;
        let periods = match self.code {
            libc::SI_TIMER => 1 + self.overrun.max(0) as u64,
            libc::SI_QUEUE => 0,
            _ => return None,
        };
        (self.value == cookie(token)).then_some((token, periods))
    }
}

extern "C" fn handle<H: Handler>(number: c_int, info: *mut libc::siginfo_t, frame: *mut c_void) {
    // SAFETY: the address of this thread's `errno`, which is always valid.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: as above.
    let saved_errno = unsafe { errno.read() };

    // SAFETY: the kernel passes a whole `siginfo_t`; a handler that chains to us may pass null.
    match unsafe { info.cast::<Info>().as_ref() }.and_then(Info::decode) {
        Some((token, periods)) => {
            // SAFETY: `frame` is this handler's third argument.
            let (frame, context) = unsafe { (&*frame.cast(), Context::new(frame.cast())) };
            with_room(frame, context, &mut || H::own(number, token, periods, context));
        }
        None => {
            H::foreign(number);
            if let Some(previous) = previous_action(number) {
                // SAFETY: these are the arguments with which the kernel would have called it.
                unsafe { chain(previous, number, info, frame) };
            }
        }
    }

    // SAFETY: as above.
    unsafe { errno.write(saved_errno) };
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
