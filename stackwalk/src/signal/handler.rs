//! The process-wide handler: it tells our signals from foreign ones, and passes those on.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{mem, ptr};

use parking_lot::Mutex;

use super::registration::{self, ListenerId};
use super::{Context, Error, check};
use crate::addr::StackAddr;

/// Signals that report a fault of the running instruction. Blocking one makes it fatal.
const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS];

/// What we know of one signal number. The counters order nothing.
struct Line {
    previous: OnceLock<libc::sigaction>,
    own: AtomicU64,
    foreign: AtomicU64,
    dropped: AtomicU64,
}

static LINES: [Line; 65] = [const {
    Line {
        previous: OnceLock::new(),
        own: AtomicU64::new(0),
        foreign: AtomicU64::new(0),
        dropped: AtomicU64::new(0),
    }
}; 65];

/// A signal number for which our handler is installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(c_int);

/// How many signals of one number the process has handled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Ours, and they ran a callback or suspended their thread.
    pub own: u64,
    /// Not ours, so they went to the handler that was there before.
    pub foreign: u64,
    /// Ours, but with nothing to do: the callback was gone, disabled, running or being replaced.
    pub dropped: u64,
}

impl Signal {
    /// Installs the handler for `SIGURG`, the usual choice for interrupts and suspension: few
    /// programs use it, and gdb passes it on in silence. lldb stops at it, but not at `SIGPROF`.
    pub fn for_interrupts() -> Result<Signal, Error> {
        Signal::install(libc::SIGURG)
    }

    /// Installs the handler for `SIGPROF`, the usual choice for sampling.
    pub fn for_sampling() -> Result<Signal, Error> {
        Signal::install(libc::SIGPROF)
    }

    /// Installs the handler for signal `number`, unless an earlier call has.
    ///
    /// A signal that this library did not send goes to the handler that was there before, and is
    /// ignored if there was none. Ours stays for the life of the process: one of our signals may be
    /// pending on a thread that blocks it, and a handler installed later may chain to ours.
    pub fn install(number: i32) -> Result<Signal, Error> {
        static INSTALLED: Mutex<[bool; LINES.len()]> = Mutex::new([false; LINES.len()]);

        let catchable = (1..=libc::SIGRTMAX().min(LINES.len() as c_int - 1)).contains(&number)
            && ![libc::SIGKILL, libc::SIGSTOP].contains(&number);
        if !catchable || FAULTS.contains(&number) {
            return Err(Error::UnusableSignal(number));
        }
        let signal = Signal(number);
        let installed = &mut INSTALLED.lock()[number as usize];
        if !*installed {
            signal.replace_handler()?;
            *installed = true;
        }
        Ok(signal)
    }

    fn replace_handler(self) -> Result<(), Error> {
        // SAFETY: all zeros is a valid `sigaction`.
        let [mut previous, mut ours]: [libc::sigaction; 2] = unsafe { mem::zeroed() };
        // SAFETY: this only reads the disposition, into a valid place.
        check("sigaction", unsafe { libc::sigaction(self.0, ptr::null(), &mut previous) })?;
        // Stored first, since a foreign signal may arrive as soon as the handler is ours.
        let previous = self.line().previous.get_or_init(|| previous);

        ours.sa_sigaction = handle as *const () as usize;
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
        check("sigaction", unsafe { libc::sigaction(self.0, &ours, ptr::null_mut()) })
    }

    /// The signal's number.
    pub fn number(self) -> i32 {
        self.0
    }

    /// What the handler has seen of this signal, on all threads, since it was installed.
    pub fn counters(self) -> Counters {
        let line = self.line();
        Counters {
            own: line.own.load(Relaxed),
            foreign: line.foreign.load(Relaxed),
            dropped: line.dropped.load(Relaxed),
        }
    }

    fn line(self) -> &'static Line {
        &LINES[self.0 as usize]
    }

    /// Makes thread `tid` of this process do whatever is due on it.
    pub(super) fn send(self, tid: libc::pid_t) -> Result<(), Error> {
        let info = Info {
            number: self.0,
            errno: 0,
            code: libc::SI_QUEUE,
            _padding: 0,
            sender: 0,
            overrun: 0,
            value: cookie(ListenerId::NONE),
            _rest: [0; 12],
        };
        // SAFETY: `info` has the size and layout of a `siginfo_t`.
        let status = unsafe {
            libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), tid, self.0, &raw const info)
        };
        check("rt_tgsigqueueinfo", status)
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
pub(super) fn cookie(listener: ListenerId) -> usize {
    1 << 63 | LINES.as_ptr().addr() << 32 | listener.0 as usize
}

impl Info {
    /// If the signal is ours: the listener whose timer fired, and how many periods it stands for.
    fn decode(&self) -> Option<(ListenerId, u64)> {
        let listener = ListenerId(self.value as u32);
        let periods = match self.code {
            libc::SI_TIMER => 1 + self.overrun.max(0) as u64,
            libc::SI_QUEUE => 0,
            _ => return None,
        };
        (self.value == cookie(listener)).then_some((listener, periods))
    }
}

extern "C" fn handle(number: c_int, info: *mut libc::siginfo_t, frame: *mut c_void) {
    // SAFETY: the address of this thread's `errno`, which is always valid.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: as above.
    let saved_errno = unsafe { errno.read() };

    let line = Signal(number).line();
    // SAFETY: the kernel passes a whole `siginfo_t`; a handler that chains to us may pass null.
    match unsafe { info.cast::<Info>().as_ref() }.and_then(Info::decode) {
        Some((listener, periods)) => {
            // SAFETY: `frame` is this handler's third argument.
            let (frame, context) = unsafe { (&*frame.cast(), Context::new(frame.cast())) };
            with_room(frame, context, &mut || {
                let served = registration::serve(listener, periods, context);
                if served { &line.own } else { &line.dropped }.fetch_add(1, Relaxed);
            });
        }
        None => {
            line.foreign.fetch_add(1, Relaxed);
            if let Some(previous) = line.previous.get() {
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
