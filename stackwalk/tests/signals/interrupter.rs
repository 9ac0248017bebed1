use std::cell::Cell;
use std::rc::Rc;

use stackwalk::signal::{Error, Interrupter};

use super::*;

fn interrupter() -> Interrupter {
    Interrupter::start(shared_signal(), MILLISECOND).unwrap()
}

fn counting(interrupter: &Interrupter) -> (Tally, stackwalk::signal::Registration) {
    let tally = Tally::default();
    // SAFETY: a tally keeps the contract.
    let registration = unsafe { interrupter.register(tally.callback()) }.unwrap();
    (tally, registration)
}

/// Loops until `*flag` is set, with `frame` in the frame pointer. Gives the loop's addresses and
/// its stack pointer.
fn loop_with_frame_pointer(flag: &AtomicBool, frame: usize) -> (std::ops::Range<usize>, usize) {
    let (start, end, sp): (usize, usize, usize);
    // SAFETY: the code reads only `flag`, and restores the frame pointer.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "lea rax, [rip + 2f]", "lea rcx, [rip + 3f]", "mov rdx, rsp", "xchg rbp, rsi",
            "2: cmp byte ptr [rdi], 0", "je 2b",
            "3: mov rbp, rsi",
            in("rdi") flag, inout("rsi") frame => _,
            out("rax") start, out("rcx") end, out("rdx") sp,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "adr x2, 2f", "adr x3, 3f", "mov x4, sp", "mov x5, x29", "mov x29, x1",
            "2: ldrb w1, [x0]", "cbz w1, 2b",
            "3: mov x29, x5",
            in("x0") flag, inout("x1") frame => _,
            out("x2") start, out("x3") end, out("x4") sp, out("x5") _,
        );
    }
    (start..end, sp)
}

#[test]
fn callback_gets_the_thread_id_pc_sp_and_fp() {
    const FRAME: usize = 0xf4a3e0;
    let interrupter = interrupter();
    let seen = Rc::new((AtomicBool::new(false), Cell::new((0, 0, 0))));
    let shared = seen.clone();
    let callback = move |at: &Interrupt<'_>| {
        if at.context.fp().0 == FRAME && !shared.0.load(SeqCst) {
            shared.1.set((at.thread_id, at.context.pc().0, at.context.sp().0));
            shared.0.store(true, SeqCst);
        }
    };
    // SAFETY: the callback only stores, to memory that is read after it is done.
    let _registration = unsafe { interrupter.register(callback) }.unwrap();

    let (code, expected_sp) = loop_with_frame_pointer(&seen.0, FRAME);
    let (id, pc, sp) = seen.1.get();
    assert_eq!((id, sp), (Thread::current().unwrap().id(), expected_sp));
    assert!(code.contains(&pc), "{pc:#x} is outside {code:x?}");
}

#[test]
fn update_drops_the_old_callback_and_runs_the_new() {
    let interrupter = interrupter();
    let (old, registration) = counting(&interrupter);
    old.await_more(2);
    let new = Tally::default();
    // SAFETY: a tally keeps the contract.
    unsafe { registration.update(new.callback()) };
    assert!(!old.has_callbacks());
    new.await_more(2);
    drop(registration);
    assert!(!new.has_callbacks());
}

#[test]
fn disabling_nests() {
    let interrupter = interrupter();
    let (clock, _running) = counting(&interrupter);
    let (tally, registration) = counting(&interrupter);
    let (outer, inner) = (registration.disable(), registration.disable());
    let before = tally.get();
    clock.await_more(5);
    drop(inner);
    clock.await_more(5);
    assert_eq!(tally.get(), before);
    drop(outer);
    tally.await_more(1);
}

#[test]
fn new_period_cuts_the_current_one_short() {
    let interrupter = Interrupter::start(shared_signal(), Duration::MAX).unwrap();
    let (tally, _registration) = counting(&interrupter);
    thread::sleep(10 * MILLISECOND);
    assert_eq!(tally.get(), 0);
    assert!(matches!(interrupter.set_period(Duration::ZERO), Err(Error::PeriodTooShort)));
    interrupter.set_period(MILLISECOND).unwrap();
    tally.await_more(3);
}

#[test]
fn two_interrupters_share_a_signal_and_a_thread() {
    let (first, second) = (interrupter(), interrupter());
    let ((a, _a), (b, _b)) = (counting(&first), counting(&second));
    a.await_more(10);
    b.await_more(10);
}

#[test]
fn registration_outlives_a_shutdown_in_mid_period() {
    let signal = unshared_signal();
    let interrupter = Interrupter::start(signal, MILLISECOND).unwrap();
    let (tally, _registration) = counting(&interrupter);
    tally.await_more(2);
    interrupter.set_period(Duration::from_secs(3600)).unwrap();
    drop(interrupter);
    // Delivers what was on its way.
    #[cfg(unix)]
    mask(libc::SIG_UNBLOCK, signal);
    let before = tally.get();
    thread::sleep(10 * MILLISECOND);
    assert_eq!(tally.get(), before);
}

#[test]
fn exit_without_unregistering_drops_the_callback() {
    let interrupter = Arc::new(interrupter());
    for _ in 0..20 {
        let interrupter = interrupter.clone();
        let exited = thread::spawn(move || {
            let (tally, registration) = counting(&interrupter);
            std::mem::forget(registration);
            tally.await_more(1);
            tally
        });
        assert!(!exited.join().unwrap().has_callbacks());
    }
}

#[cfg(unix)]
#[test]
fn errno_survives_a_callback() {
    let (interrupter, tally) = (interrupter(), Tally::default());
    let mut count = tally.callback();
    // SAFETY: `close` is async-signal-safe, and here it only fails.
    let _registration = unsafe {
        interrupter.register(move |at| {
            libc::close(-1);
            count(at);
        })
    }
    .unwrap();
    // SAFETY: the address of `errno` is always valid.
    unsafe { *libc::__errno_location() = libc::EDOM };
    let goal = tally.get() + 3;
    while tally.get() < goal {}
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EDOM));
}

#[cfg(unix)]
#[test]
fn callback_is_not_re_entered() {
    let signal = unshared_signal();
    let interrupter = Interrupter::start(signal, MILLISECOND).unwrap();
    let (depth, deepest) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let shared = deepest.clone();
    let callback = move |_: &Interrupt<'_>| {
        let level = depth.fetch_add(1, SeqCst) + 1;
        if level == 1 && shared.load(SeqCst) == 0 {
            let refused = signal.counters().dropped;
            mask(libc::SIG_UNBLOCK, signal);
            while signal.counters().dropped == refused && shared.load(SeqCst) == 0 {}
        }
        shared.fetch_max(level, SeqCst);
        depth.fetch_sub(1, SeqCst);
    };
    // SAFETY: the callback uses atomics and the signal mask, which are async-signal-safe.
    let _registration = unsafe { interrupter.register(callback) }.unwrap();
    spin_until(|| deepest.load(SeqCst) > 0);
    assert_eq!(deepest.load(SeqCst), 1);
}

#[test]
#[cfg(windows)]
fn sampler_says_what_to_use_in_its_place() {
    let sampler =
        stackwalk::signal::Sampler::new(Signal::for_sampling().unwrap(), MILLISECOND).unwrap();
    // SAFETY: the callback does nothing.
    let error = unsafe { sampler.register(|_| ()) }.unwrap_err().to_string();
    assert!(error.contains("use an `Interrupter`"), "{error}");
}
