//! An address in any callee-saved register is found, however its stack is left (rule 15).
//!
//! What the compiler spills depends on the build, so `.ci/run registers` runs this optimised too.
//!
//! The address is in that register and nowhere else. The switches are made by corosensei, by `swapcontext`, and by code
//! that saves registers on the heap. The C API's `registers.c` does the same for C.

use continuations::{Continuation, StackConfig, StackPool};
use corosensei::stack::{DefaultStack, Stack as _};
use corosensei::{Coroutine, Yielder};
use stackwalk::signal::Signal;
use stackwalk::{
    Carrier, CodeAddr, Frame, Interrupts, Outgoing, Registry, Stack, StackAddr, StackBounds,
    WalkOptions, Walker,
};
use std::arch::naked_asm;
use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, ptr, thread};

/// Only a holder adds this to a number, so the sum is nowhere but where a holder puts it.
const CODE: usize = 0x5eed << 20;

/// Calls its second argument with its first, while one register holds `CODE` plus its third.
type Holder = extern "C" fn(*mut (), extern "C" fn(*mut ()), usize);

#[cfg(windows)]
mod arch {
    use super::*;

    macro_rules! holders {
        ($($move:literal, $save:literal: $($register:literal)*;)*) => {&[$($(($register, {
            #[unsafe(naked)]
            extern "C" fn holder(_: *mut (), _: extern "C" fn(*mut ()), _: usize) {
                naked_asm!(
                    "sub rsp, 56",
                    concat!($save, " [rsp + 32], ", $register),
                    "mov rax, {code}",
                    "add rax, r8",
                    concat!($move, " ", $register, ", rax"),
                    "xor eax, eax",
                    "call rdx",
                    concat!($save, " ", $register, ", [rsp + 32]"),
                    "add rsp, 56",
                    "ret",
                    code = const CODE,
                )
            }
            holder
        })),*),*]};
    }

    pub(super) const HOLDERS: &[(&str, Holder)] = holders! {
        "mov", "mov": "rbx" "rbp" "rdi" "rsi" "r12" "r13" "r14" "r15";
        "movq", "movups": "xmm6" "xmm7" "xmm8" "xmm9" "xmm10" "xmm11" "xmm12" "xmm13" "xmm14" "xmm15";
    };
}

#[cfg(all(target_arch = "x86_64", not(windows)))]
mod arch {
    use super::*;

    macro_rules! holders {
        ($($register:literal)*) => {&[$(($register, {
            #[unsafe(naked)]
            extern "C" fn holder(_: *mut (), _: extern "C" fn(*mut ()), _: usize) {
                naked_asm!(
                    concat!("push ", $register),
                    "mov rax, {code}",
                    concat!("lea ", $register, ", [rax + rdx]"),
                    "call rsi",
                    concat!("pop ", $register),
                    "ret",
                    code = const CODE,
                )
            }
            holder
        })),*]};
    }

    pub(super) const HOLDERS: &[(&str, Holder)] = holders!("rbx" "rbp" "r12" "r13" "r14" "r15");

    /// The stack pointer, the address to go on at, and the callee-saved registers.
    pub(super) type Saved = [usize; 8];

    pub(super) fn starting(high: usize, at: extern "C" fn()) -> Saved {
        [high - 8, at as usize, 0, 0, 0, 0, 0, 0]
    }

    #[unsafe(naked)]
    pub(super) unsafe extern "C" fn switch(from: *mut Saved, to: *const Saved) {
        naked_asm!(
            "pop qword ptr [rdi + 8]",
            "mov [rdi], rsp; mov rsp, [rsi]",
            ".set exuvia_place, 16",
            ".irp register, rbx, rbp, r12, r13, r14, r15",
            "mov [rdi + exuvia_place], \\register; mov \\register, [rsi + exuvia_place]",
            ".set exuvia_place, exuvia_place + 8",
            ".endr",
            "jmp [rsi + 8]",
        )
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use super::*;

    macro_rules! holders {
        ($($move:literal: $($register:literal)*;)*) => {&[$($(($register, {
            #[unsafe(naked)]
            extern "C" fn holder(_: *mut (), _: extern "C" fn(*mut ()), _: usize) {
                naked_asm!(
                    concat!("str ", $register, ", [sp, #-16]!"),
                    "str x30, [sp, #8]",
                    "mov x9, #{code}",
                    "add x9, x2, x9, lsl #20",
                    concat!($move, " ", $register, ", x9"),
                    "mov x9, xzr",
                    "blr x1",
                    "ldr x30, [sp, #8]",
                    concat!("ldr ", $register, ", [sp], #16"),
                    "ret",
                    code = const CODE >> 20,
                )
            }
            holder
        })),*),*]};
    }

    pub(super) const HOLDERS: &[(&str, Holder)] = holders! {
        "mov": "x19" "x20" "x21" "x22" "x23" "x24" "x25" "x26" "x27" "x28" "x29";
        "fmov": "d8" "d9" "d10" "d11" "d12" "d13" "d14" "d15";
    };

    pub(super) type Saved = [usize; 21];

    pub(super) fn starting(high: usize, at: extern "C" fn()) -> Saved {
        std::array::from_fn(|index| [high, at as usize].get(index).copied().unwrap_or(0))
    }

    #[unsafe(naked)]
    pub(super) unsafe extern "C" fn switch(from: *mut Saved, to: *const Saved) {
        naked_asm!(
            "mov x9, sp",
            ".irp register, x9, x30, x19, x20, x21, x22, x23, x24, x25, x26, x27, x28, x29, \
                d8, d9, d10, d11, d12, d13, d14, d15",
            "str \\register, [x0], #8",
            "ldr \\register, [x1], #8",
            ".endr",
            "mov sp, x9",
            "ret",
        )
    }
}

/// One register, and an address that no other trial uses.
#[derive(Clone, Copy)]
struct Trial {
    holder: Holder,
    number: usize,
}

impl Trial {
    /// `work` is inlined into the holder's callee, so that little else can spill the register.
    fn holding<F: FnOnce()>(self, work: F) {
        extern "C" fn call<F: FnOnce()>(work: *mut ()) {
            // SAFETY: it is the local below, which is not used again.
            unsafe { work.cast::<F>().read()() }
        }
        let mut work = mem::ManuallyDrop::new(work);
        (self.holder)((&raw mut work).cast(), call::<F>, self.number);
    }

    /// The first address has a number that no trial gets.
    fn is_found(self, registry: &Registry, interrupts: Option<Interrupts>) -> bool {
        let mut options = WalkOptions::new(CodeAddr(CODE)..CodeAddr(2 * CODE), Walker::default());
        (options.deadline, options.interrupts) = (Duration::from_secs(100), interrupts);
        let mut found = false;
        let visit = |_: &_, frames: &[Frame]| {
            found |= frames.iter().any(|frame| frame.code().unwrap().0 % CODE == self.number);
            ControlFlow::Continue(())
        };
        registry.walk_all_stack_frames(&options, visit).unwrap();
        found
    }

    /// Walks from another thread, once `stay` has called its argument, until which that gives true.
    fn is_found_during(
        self,
        registry: &Registry,
        interrupted: bool,
        stay: impl FnOnce(Stay),
    ) -> bool {
        let mut interrupts = Interrupts::new(Signal::for_interrupts().unwrap());
        interrupts.patience = Duration::ZERO;
        let flags = Box::leak(Box::<[AtomicBool; 2]>::default());
        thread::scope(|scope| {
            let walker = scope.spawn(|| {
                while !flags[0].load(SeqCst) {
                    thread::yield_now();
                }
                let found = self.is_found(registry, interrupted.then_some(interrupts));
                flags[1].store(true, SeqCst);
                found
            });
            stay(Stay(flags));
            stackwalk::blocking(|| walker.join().unwrap())
        })
    }
}

/// Whether a carrier has arrived, and whether the walk is over.
#[derive(Clone, Copy)]
struct Stay(&'static [AtomicBool; 2]);

impl Stay {
    #[inline(always)]
    fn repeating(self, step: impl Fn()) {
        self.0[0].store(true, SeqCst);
        while !self.0[1].load(SeqCst) {
            step();
        }
    }
}

/// Runs `is_found` on a carrier for each register, and for no register to show that it can say no.
#[track_caller]
fn in_each_register(is_found: impl Fn(&Registry, Carrier, Trial) -> bool) {
    static TRIALS: AtomicUsize = AtomicUsize::new(1);
    extern "C" fn nowhere(argument: *mut (), callee: extern "C" fn(*mut ()), _: usize) {
        callee(argument);
    }
    let mut missed = Vec::new();
    for &(register, holder) in arch::HOLDERS.iter().chain(&[("none", nowhere as Holder)]) {
        let (registry, trial) =
            (Registry::new(), Trial { holder, number: TRIALS.fetch_add(1, SeqCst) });
        if !registry.attach(|carrier| is_found(&registry, carrier, trial)).unwrap() {
            missed.push(register);
        }
    }
    assert_eq!(missed, ["none"]);
}

/// A way to switch stacks. Each fiber is entered once, and left once.
trait Switch: 'static {
    /// A fiber that runs [`start`] on `memory`, unless it says that it has a stack of its own.
    fn new(memory: DefaultStack) -> Box<Self>;
    fn own_stack(&self) -> Option<StackBounds> {
        None
    }
    unsafe fn enter(this: *mut Self);
    unsafe fn leave(this: *mut Self);
}

thread_local!(static BODY: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) });

extern "C" fn start() {
    BODY.take().unwrap()();
    unreachable!("a fiber is never resumed");
}

/// It pushes registers outside the frame that switches.
struct Corosensei(mem::ManuallyDrop<Coroutine<(), (), ()>>);

thread_local!(static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) });

impl Switch for Corosensei {
    fn new(memory: DefaultStack) -> Box<Self> {
        let coroutine = Coroutine::with_stack(memory, |yielder, ()| {
            YIELDER.set(yielder);
            start();
        });
        Box::new(Self(mem::ManuallyDrop::new(coroutine)))
    }

    #[inline(always)]
    unsafe fn enter(this: *mut Self) {
        // SAFETY: it is the live box.
        unsafe { &mut *this }.0.resume(());
    }

    #[inline(always)]
    unsafe fn leave(_: *mut Self) {
        // SAFETY: the running fiber has set it.
        unsafe { &*YIELDER.get() }.suspend(());
    }
}

/// The resumer's context and the fiber's, on the heap.
#[cfg(unix)]
struct Contexts<T>([T; 2], #[expect(dead_code, reason = "it owns the memory")] DefaultStack);

// musl has no `makecontext`.
#[cfg(all(unix, target_env = "gnu"))]
type Swapcontext = Contexts<libc::ucontext_t>;
#[cfg(unix)]
type OffStack = Contexts<arch::Saved>;

#[cfg(all(unix, target_env = "gnu"))]
impl Switch for Swapcontext {
    fn new(memory: DefaultStack) -> Box<Self> {
        let (low, high) = (memory.limit().get(), memory.base().get());
        // SAFETY: zeros are a valid context, and `makecontext` gets one that `getcontext` has filled.
        unsafe {
            let mut this = Box::new(Self(mem::zeroed(), memory));
            let fiber = &mut this.0[1];
            libc::getcontext(fiber);
            (fiber.uc_stack.ss_sp, fiber.uc_stack.ss_size) = (low as *mut _, high - low);
            libc::makecontext(fiber, start, 0);
            this
        }
    }

    #[inline(always)]
    unsafe fn enter(this: *mut Self) {
        // SAFETY: it is the live box, and the fiber has not run.
        unsafe { libc::swapcontext(&raw mut (*this).0[0], &raw const (*this).0[1]) };
    }

    #[inline(always)]
    unsafe fn leave(this: *mut Self) {
        // SAFETY: it is the live box, and `enter` has saved the resumer.
        unsafe { libc::swapcontext(&raw mut (*this).0[1], &raw const (*this).0[0]) };
    }
}

/// It saves registers off the stack.
#[cfg(windows)]
struct Win32(Box<testkit::windows::Win32Fiber>);

#[cfg(windows)]
impl Switch for Win32 {
    fn new(_: DefaultStack) -> Box<Self> {
        Box::new(Self(testkit::windows::Win32Fiber::new(|_| start())))
    }

    fn own_stack(&self) -> Option<StackBounds> {
        Some(self.0.bounds())
    }

    #[inline(always)]
    unsafe fn enter(this: *mut Self) {
        // SAFETY: it is the live box.
        unsafe { &*this }.0.enter();
    }

    #[inline(always)]
    unsafe fn leave(this: *mut Self) {
        // SAFETY: it is the live box.
        unsafe { &*this }.0.leave();
    }
}

#[cfg(unix)]
impl Switch for OffStack {
    fn new(memory: DefaultStack) -> Box<Self> {
        Box::new(Self([arch::starting(memory.base().get(), start); 2], memory))
    }

    #[inline(always)]
    unsafe fn enter(this: *mut Self) {
        // SAFETY: it is the live box, and the fiber has not run.
        unsafe { arch::switch(&raw mut (*this).0[0], &raw const (*this).0[1]) };
    }

    #[inline(always)]
    unsafe fn leave(this: *mut Self) {
        // SAFETY: it is the live box, and `enter` has saved the resumer.
        unsafe { arch::switch(&raw mut (*this).0[1], &raw const (*this).0[0]) };
    }
}

struct Fiber<S> {
    stack: Stack,
    switch: Box<S>,
}

impl<S: Switch> Fiber<S> {
    /// `body` ends by leaving.
    fn new(registry: &Registry, body: impl FnOnce(*mut S) + 'static) -> Self {
        let memory = DefaultStack::new(1 << 20).unwrap();
        let (low, high) = (StackAddr(memory.limit().get()), StackAddr(memory.base().get()));
        let mut switch = S::new(memory);
        let bounds = switch.own_stack().unwrap_or(StackBounds { low, high });
        // SAFETY: the registration is dropped before the memory.
        let stack = unsafe { registry.register_stack(bounds) }.unwrap();
        let this = &raw mut *switch;
        BODY.set(Some(Box::new(move || body(this))));
        Self { stack, switch }
    }

    #[inline(always)]
    fn run(&mut self, carrier: Carrier) {
        // SAFETY: the switch is to this stack, whose body says that it is suspending as it leaves.
        unsafe {
            let mounted = carrier.mount(&mut self.stack);
            // Whatever was spilled in a frame that has returned is lost.
            clobber_stack();
            S::enter(&raw mut *self.switch);
            mounted.unmount();
        }
    }
}

#[inline(always)]
fn suspend<S: Switch>(this: *mut S) {
    // SAFETY: only a fiber's body calls this.
    Carrier::current().unwrap().suspending(|| unsafe { S::leave(this) });
}

fn across_suspending<S: Switch>() {
    in_each_register(|registry, carrier, trial| {
        let mut fiber = Fiber::<S>::new(registry, move |this| trial.holding(|| suspend(this)));
        fiber.run(carrier);
        trial.is_found(registry, None)
    });
}

/// The hook's frame, with whatever it has spilled, is gone by the time of the switch.
fn across_a_hook<S: Switch>() {
    #[inline(never)]
    fn hook(registry: &Registry) {
        // SAFETY: the switch comes next, and the resumer ends it.
        unsafe { registry.before_switch(Outgoing::Parks) };
    }
    in_each_register(|registry, _, trial| {
        let of_registry = registry.clone();
        let mut fiber = Fiber::<S>::new(registry, move |this| {
            // SAFETY: this is the fiber's body.
            trial.holding(|| (hook(&of_registry), clobber_stack(), unsafe { S::leave(this) }).2)
        });
        hook(registry);
        // SAFETY: each switch goes where it is said to.
        unsafe {
            registry.after_switch(Some(&mut fiber.stack));
            S::enter(&raw mut *fiber.switch);
            registry.after_switch(None);
        }
        trial.is_found(registry, None)
    });
}

#[inline(never)]
fn clobber_stack() {
    std::hint::black_box(&mut [0_u8; 2048]);
}

fn across_a_foreign_fibers_block<S: Switch>() {
    in_each_register(|registry, _, trial| {
        let of_registry = registry.clone();
        let mut fiber = Fiber::<S>::new(registry, move |this| {
            // SAFETY: this is the fiber's body.
            let block = || stackwalk::blocking(|| unsafe { S::leave(this) });
            of_registry.attach(|_| trial.holding(block)).unwrap();
        });
        // SAFETY: it is the live box.
        stackwalk::blocking(|| unsafe { S::enter(&raw mut *fiber.switch) });
        // The registry will go on reading it.
        mem::forget(fiber);
        trial.is_found(registry, None)
    });
}

fn across_a_mount<S: Switch>() {
    for interrupted in [false, true] {
        in_each_register(|registry, carrier, trial| {
            trial.is_found_during(registry, interrupted, |stay| {
                let mut fiber = Fiber::<S>::new(registry, move |this| {
                    stay.repeating(|| {
                        if !interrupted {
                            carrier.safepoint()
                        }
                    });
                    suspend(this);
                });
                trial.holding(|| fiber.run(carrier));
            })
        });
    }
}

macro_rules! with_each_switch {
    ($($module:ident: $switch:ty,)*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn registers_are_found_across_suspending() {
                across_suspending::<$switch>();
            }

            #[test]
            fn registers_are_found_across_a_hook() {
                across_a_hook::<$switch>();
            }

            #[test]
            fn registers_are_found_across_a_foreign_fibers_block() {
                across_a_foreign_fibers_block::<$switch>();
            }

            #[test]
            fn registers_are_found_across_a_mount() {
                across_a_mount::<$switch>();
            }
        }
    )*};
}

with_each_switch! {
    pushing_switch: Corosensei,
}

#[cfg(unix)]
with_each_switch! {
    off_stack_switch: OffStack,
}

#[cfg(windows)]
with_each_switch! {
    win32_fiber: Win32,
}

#[cfg(all(unix, target_env = "gnu"))]
with_each_switch! {
    swapcontext: Swapcontext,
}

#[test]
fn registers_are_found_in_a_parked_continuation() {
    in_each_register(|registry, carrier, trial| {
        // SAFETY: no continuation here borrows a thread-local.
        let pool = unsafe { StackPool::new(registry, StackConfig::default()) }.unwrap();
        let body = move |suspender: &continuations::Suspender<(), ()>, ()| {
            trial.holding(|| suspender.suspend(()))
        };
        let mut parked = Continuation::new(&pool, body).unwrap();
        parked.resume(carrier, ());
        trial.is_found(registry, None)
    });
}

#[test]
fn registers_are_found_at_a_safepoint() {
    in_each_register(|registry, carrier, trial| {
        let poll = |stay: Stay| trial.holding(|| stay.repeating(|| carrier.safepoint()));
        trial.is_found_during(registry, false, poll)
    });
}

#[test]
fn registers_are_found_across_a_block() {
    in_each_register(|registry, _, trial| {
        trial.is_found_during(registry, false, |stay| {
            trial.holding(|| stackwalk::blocking(|| stay.repeating(thread::yield_now)))
        })
    });
}

#[test]
fn registers_are_found_by_an_interrupt() {
    in_each_register(|registry, _, trial| {
        trial.is_found_during(registry, true, |stay| trial.holding(|| stay.repeating(|| ())))
    });
}
