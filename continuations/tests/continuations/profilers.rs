//! An unwinder that starts at any instruction of a switch reaches the oldest frame of the thread.
//!
//! The processor traps after each instruction. The crate's own tests do the like on aarch64.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use continuations::{Continuation, StackConfig, Suspender};
use testkit::in_own_process;

use crate::support::{compact, dedicated, run, with_pool};

static STEPS: AtomicUsize = AtomicUsize::new(0);
/// The last address from which a backtrace ended anywhere else.
static LOST_AT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static OLDEST: Cell<usize> = const { Cell::new(0) };
    static IS_STEPPING: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: extern "C" fn(*mut c_void, &mut [usize; 2]) -> c_int,
        _: &mut [usize; 2],
    );
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

/// Its return address, or zero if there seems to be no end.
fn oldest_frame() -> usize {
    extern "C" fn step(context: *mut c_void, [oldest, count]: &mut [usize; 2]) -> c_int {
        // SAFETY: the unwinder passes its context.
        if let pc @ 1.. = unsafe { _Unwind_GetIP(context) } {
            (*oldest, *count) = (if *count < 300 { pc } else { 0 }, *count + 1);
        }
        c_int::from(*count > 300)
    }
    let mut found = [0; 2];
    // SAFETY: `step` takes that argument.
    unsafe { _Unwind_Backtrace(step, &mut found) };
    found[0]
}

extern "C" fn stepped(_: c_int, _: *mut libc::siginfo_t, context: &mut libc::ucontext_t) {
    const TRAP_FLAG: i64 = 0x100;
    let registers = &mut context.uc_mcontext.gregs;
    let pc = registers[libc::REG_RIP as usize] as usize;
    // The stubs that lld makes for calls between libraries have no unwind information.
    // SAFETY: the instruction there is about to run.
    let is_in_a_stub = unsafe { *(pc as *const [u8; 2]) } == [0xff, 0x25];
    if !IS_STEPPING.get() {
        registers[libc::REG_EFL as usize] &= !TRAP_FLAG;
    } else if oldest_frame() != OLDEST.get() && !is_in_a_stub {
        LOST_AT.store(pc, SeqCst);
    }
    STEPS.fetch_add(1, SeqCst);
}

fn begin_stepping() {
    #[unsafe(naked)]
    extern "C" fn set_trap_flag() {
        naked_asm!(
            ".cfi_startproc",
            "pushfq\n .cfi_def_cfa_offset 16",
            "bts qword ptr [rsp], 8",
            "popfq\n .cfi_def_cfa_offset 8",
            "ret",
            ".cfi_endproc",
        )
    }
    // SAFETY: the handler has the signature that the flag asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (stepped as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut());
    }
    OLDEST.set(oldest_frame());
    IS_STEPPING.set(true);
    set_trap_flag();
}

fn assert_none_was_lost() {
    assert!(STEPS.load(SeqCst) > 100);
    let (lost_at, landmark) = (LOST_AT.load(SeqCst), stepped as *const () as usize);
    assert_eq!(lost_at, 0, "at `stepped` {:+}", lost_at.wrapping_sub(landmark).cast_signed());
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "steps through musl, which has no unwind information")]
fn continuations_can_be_unwound_through_as_they_start_nest_suspend_and_end() {
    in_own_process(|| {
        with_pool(StackConfig::default(), |pool, carrier| {
            let leaf = |suspender: &Suspender<(), ()>, ()| suspender.suspend(());
            let mut inner = Continuation::new(pool, leaf).unwrap();
            let mut outer = Continuation::new(pool, move |suspender, ()| {
                inner.resume(carrier, ());
                suspender.suspend(());
                inner.resume(carrier, ());
            })
            .unwrap();
            begin_stepping();
            (0..2).for_each(|_| _ = outer.resume(carrier, ()));
            IS_STEPPING.set(false);
            assert!(outer.is_finished());
        });
        assert_none_was_lost();
    });
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "steps through musl, which has no unwind information")]
#[cfg_attr(feature = "sanitizer", ignore = "would step through the sanitizer for minutes")]
fn tasks_can_be_unwound_through_as_they_start_yield_are_copied_and_end() {
    in_own_process(|| {
        for config in [dedicated(1), compact(1, 2)] {
            run(config.time_slice(std::time::Duration::from_mins(1)), |runtime| {
                let parent = runtime.ask(|runtime| {
                    let done = runtime.channel(3);
                    for done in std::iter::repeat_n(done.clone(), 3) {
                        runtime.go(move |runtime| {
                            runtime.yield_now();
                            done.send(1).unwrap();
                        });
                    }
                    begin_stepping();
                    let count = (0..3).map(|_| done.recv().unwrap()).sum();
                    IS_STEPPING.set(false);
                    count
                });
                assert_eq!(parent.recv(), Ok(3));
            });
        }
        assert_none_was_lost();
    });
}
