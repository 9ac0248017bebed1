//! The switch on aarch64. `x86_64` says what each item is for.
//!
//! `x0` carries the message, and `x1` the stack pointer of the context that has suspended. `hint #36`
//! is `bti j`, which an indirect jump must land on where branch targets are checked.

use std::arch::{asm, naked_asm};

use super::{Link, start};

/// The first two fields form a frame record.
#[repr(C)]
pub(super) struct Saved {
    x29: *const Link,
    pc: usize,
    x19: *const (),
    /// Written, or a conservative walk would find a stale word here.
    padding: usize,
}

impl Saved {
    #[inline(always)]
    pub(super) fn at_root(root: usize, link: *const Link, entry: *const ()) -> Self {
        Self { x29: link, pc: root, x19: entry, padding: 0 }
    }
}

macro_rules! save {
    () => {
        "stp x29, x30, [sp, #-32]!\n .cfi_def_cfa_offset 32\n .cfi_offset x29, -32\n .cfi_offset x30, -24
         stp x19, xzr, [sp, #16]\n .cfi_offset x19, -16"
    };
}

macro_rules! restore {
    () => {
        "ldr x19, [sp, #16]\n .cfi_restore x19
         ldp x29, x30, [sp], #32\n .cfi_def_cfa_offset 0\n .cfi_restore x29\n .cfi_restore x30"
    };
}

/// # Safety
/// As on x86-64.
#[inline(always)]
pub(super) unsafe fn resume(message: usize, link: *const Link, sp: usize) -> (usize, usize) {
    let (answer, left_at);
    // SAFETY: `sp`, `x29` and `x19` come back as they were, and all others are declared clobbered.
    unsafe {
        asm!(
            "bl {enter}",
            enter = sym enter,
            inlateout("x0") message => answer,
            inlateout("x1") sp => left_at,
            in("x2") link,
            lateout("x20") _, lateout("x21") _, lateout("x22") _, lateout("x23") _, lateout("x24") _,
            lateout("x25") _, lateout("x26") _, lateout("x27") _, lateout("x28") _,
            clobber_abi("C"),
        );
    }
    (answer, left_at)
}

/// # Safety
/// As on x86-64.
#[inline(always)]
pub(super) unsafe fn suspend(answer: usize, link: *const Link) -> usize {
    let message;
    // SAFETY: as in `resume`.
    unsafe {
        asm!(
            "adr x30, 2f",
            "b {leave}",
            "2: hint #36",
            leave = sym leave,
            inlateout("x0") answer => message,
            in("x2") link,
            lateout("x20") _, lateout("x21") _, lateout("x22") _, lateout("x23") _, lateout("x24") _,
            lateout("x25") _, lateout("x26") _, lateout("x27") _, lateout("x28") _,
            clobber_abi("C"),
        );
    }
    message
}

#[unsafe(naked)]
unsafe extern "C" fn enter() {
    naked_asm!(
        ".cfi_startproc",
        save!(),
        "mov x3, sp",
        "str x3, [x2]",
        "mov sp, x1",
        restore!(),
        "br x30",
        ".cfi_endproc",
    )
}

#[unsafe(naked)]
unsafe extern "C" fn leave() {
    naked_asm!(
        ".cfi_startproc",
        save!(),
        "mov x1, sp",
        "ldr x3, [x2]",
        "mov sp, x3",
        restore!(),
        "ret",
        ".cfi_endproc",
    )
}

#[inline(always)]
pub(super) fn root_address<Entry: FnOnce() -> usize>() -> usize {
    root::<Entry> as *const () as usize + 4
}

#[unsafe(naked)]
unsafe extern "C" fn root<Entry: FnOnce() -> usize>() {
    naked_asm!(
        ".cfi_startproc\n .cfi_signal_frame",
        // The CFA is [x29] + 32: DW_CFA_def_cfa_expression, of DW_OP_breg29 0, DW_OP_deref, DW_OP_plus_uconst 32.
        ".cfi_escape 0x0f, 5, 0x8d, 0, 0x06, 0x23, 32",
        ".cfi_offset x29, -32\n .cfi_offset x30, -24\n .cfi_offset x19, -16",
        "nop",
        "hint #36",
        "mov x0, x19",
        "mov x1, x29",
        "bl {start}",
        "mov x1, xzr",
        "ldr x3, [x29]",
        "mov sp, x3\n .cfi_def_cfa sp, 32",
        restore!(),
        "ret",
        ".cfi_endproc",
        start = sym start::<Entry>,
    )
}

/// A program cannot single-step itself here, as the crate's other tests do on x86-64. So each
/// instruction in turn is replaced by a breakpoint.
#[cfg(all(test, not(loom)))]
mod tests {
    use std::ops::ControlFlow;
    use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

    use super::*;
    use crate::sys::{Context, Stop, for_each_frame};

    static PLACE: AtomicUsize = AtomicUsize::new(0);
    static REPLACED: AtomicU32 = AtomicU32::new(0);
    static SEEN: AtomicUsize = AtomicUsize::new(0);

    fn oldest_frame() -> usize {
        let (mut oldest, mut count) = (0, 0);
        for_each_frame(&mut |frame| {
            (oldest, count) = (oldest.max(frame.sp.0), count + 1);
            if count < 200 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        if count < 200 { oldest } else { 0 }
    }

    fn replace(instruction: u32) -> u32 {
        let place = PLACE.load(Relaxed);
        // SAFETY: no other test of this process switches stacks.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
            assert_eq!(libc::mprotect((place - place % page) as _, page, access), 0);
            let replaced = (place as *mut u32).replace(instruction);
            asm!("dc cvau, {0}", "dsb ish", "ic ivau, {0}", "dsb ish", "isb", in(reg) place);
            replaced
        }
    }

    extern "C" fn at_breakpoint(_: i32) {
        SEEN.store(oldest_frame(), Relaxed);
        replace(REPLACED.load(Relaxed));
    }

    fn root_of<Entry: FnOnce() -> usize>(_: Entry) -> usize {
        root_address::<Entry>()
    }

    #[test]
    fn unwinder_reaches_the_oldest_frame_from_every_instruction_of_a_switch() {
        const BRK: u32 = 0xd420_0000;
        const LAST: [u32; 2] = [0xd65f_03c0, 0xd61f_03c0];
        // Part of this frame, so that the thread's oldest frame is also the highest.
        let mut memory = [0_u128; 16 << 10];
        let ends = memory.as_mut_ptr_range();
        let [low, high] = [ends.start, ends.end].map(|end| stackwalk::StackAddr(end.addr()));
        let bounds = stackwalk::StackBounds { low, high };
        let link = Link::of(bounds);
        // SAFETY: it runs on the stack whose link this is.
        let entry = move || unsafe { (*link).suspend(1) };
        // SAFETY: the handler runs only at our breakpoints.
        unsafe { libc::signal(libc::SIGTRAP, at_breakpoint as *const () as usize) };
        for start in [enter as *const () as usize, leave as *const () as usize, root_of(entry)] {
            for place in (start..).step_by(4) {
                PLACE.store(place, Relaxed);
                REPLACED.store(replace(BRK), Relaxed);
                // SAFETY: the memory is ours, and is deep enough for the handler.
                let stops = unsafe {
                    let mut context = Context::new(bounds, entry);
                    [context.resume(0), context.resume(2)]
                };
                assert!(matches!(stops, [Stop::Suspended(1), Stop::Ended(2)]));
                assert_eq!(SEEN.swap(0, Relaxed), oldest_frame(), "at offset {}", place - start);
                if LAST.contains(&REPLACED.load(Relaxed)) {
                    break;
                }
            }
        }
    }
}
