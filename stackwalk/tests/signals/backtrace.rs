//! The walk that a sampler makes from inside its callback.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};
use std::rc::Rc;

use stackwalk::signal::Interrupter;
use stackwalk::{Anchor, CodeAddr, Frame, Registry, ReturnAddr, StackAddr};

use super::frames::anchored;
use super::*;

// Stands in for JIT code. `outer` calls `inner` until a flag is set, so most instructions belong to
// a prologue or an epilogue. `bridge` calls back into Rust with what an exit anchor needs.
#[cfg(all(target_arch = "x86_64", not(windows)))]
std::arch::global_asm!(
    ".globl outer, after_inner, inner, bridge, after_bridge, code_end",
    "outer: push rbp; mov rbp, rsp",
    "2: call inner",
    "after_inner: cmp byte ptr [rdi], 0; je 2b; pop rbp; ret",
    "inner: push rbp; mov rbp, rsp; pause; pop rbp; ret",
    "bridge: push rbp; mov rbp, rsp; mov rax, rsi; mov rsi, rbp; call rax",
    "after_bridge: pop rbp; ret",
    "code_end:",
);
#[cfg(windows)]
std::arch::global_asm!(
    ".globl outer, after_inner, inner, bridge, after_bridge, code_end",
    "outer: push rbp; mov rbp, rsp",
    "2: call inner",
    "after_inner: cmp byte ptr [rcx], 0; je 2b; pop rbp; ret",
    "inner: push rbp; mov rbp, rsp; pause; pop rbp; ret",
    "bridge: push rbp; mov rbp, rsp; sub rsp, 32; mov rax, rdx; mov rdx, rbp; call rax",
    "after_bridge: leave; ret",
    "code_end:",
);
#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    ".globl outer, after_inner, inner, bridge, after_bridge, code_end",
    "outer: stp x29, x30, [sp, -16]!; mov x29, sp",
    "2: bl inner",
    "after_inner: ldrb w1, [x0]; cbz w1, 2b; ldp x29, x30, [sp], 16; ret",
    "inner: stp x29, x30, [sp, -16]!; mov x29, sp; b 3f; 3: ldp x29, x30, [sp], 16; ret",
    "bridge: stp x29, x30, [sp, -16]!; mov x29, sp; mov x2, x1; mov x1, x29; blr x2",
    "after_bridge: ldp x29, x30, [sp], 16; ret",
    "code_end:",
);

type Work<'a> = &'a dyn Fn();

#[expect(improper_ctypes, reason = "the machine code only passes `work` on")]
unsafe extern "C" {
    safe fn outer(stop: &AtomicBool);
    safe fn bridge(work: &Work<'_>, callback: extern "C" fn(&Work<'_>, usize));
    fn inner();
    fn after_inner();
    fn after_bridge();
    fn code_end();
}

macro_rules! label {
    ($name:ident) => {
        $name as *const () as usize
    };
}

fn code() -> Range<CodeAddr> {
    CodeAddr(label!(outer))..CodeAddr(label!(code_end))
}

fn inside_jit_frame(work: Work<'_>) {
    extern "C" fn callback(work: &Work<'_>, fp: usize) {
        anchored(Anchor::exit(StackAddr(fp), ReturnAddr(label!(after_bridge))), work);
    }
    bridge(&work, callback);
}

/// What the interrupts have found so far.
#[derive(Default)]
struct Findings {
    enough: AtomicBool,
    accepted: Cell<usize>,
    rejected: Cell<Option<([Frame; 8], usize)>>,
}

/// Runs `work` on a carrier until `judge` has accepted 500 of its backtraces, or rejected one.
/// `judge` runs in the handler, and gives `None` to abstain.
fn sample(judge: fn(&[Frame]) -> Option<bool>, work: impl FnOnce(&Registry, Rc<Findings>)) {
    let (registry, findings) = (Registry::new(), Rc::new(Findings::default()));
    let shared = findings.clone();
    let callback = move |at: &Interrupt<'_>| {
        let (mut frames, mut len) = ([Frame::Marker(0); 8], 0);
        at.walk_frames(&code(), |frame| {
            frames[len] = frame;
            len += 1;
            if len < frames.len() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        match judge(&frames[..len]) {
            Some(true) => shared.accepted.update(|count| count + 1),
            Some(false) => shared.rejected.set(Some((frames, len))),
            None => {}
        }
        shared
            .enough
            .store(shared.accepted.get() >= 500 || shared.rejected.get().is_some(), SeqCst);
    };
    let interrupter = Interrupter::start(shared_signal(), Duration::from_micros(100)).unwrap();
    // SAFETY: `walk_frames` keeps the contract, and the cells are read only after the last call.
    let registration = unsafe { interrupter.register(callback) }.unwrap();
    registry.attach(|_| work(&registry, findings.clone())).unwrap();
    drop(registration);
    if let Some((frames, len)) = findings.rejected.get() {
        panic!("wrong backtrace {:?} of code at {:?}", &frames[..len], code());
    }
}

#[test]
fn backtrace_is_exact_at_any_instruction_of_jit_code_in_nested_continuations() {
    fn judge(frames: &[Frame]) -> Option<bool> {
        let [Frame::Word(pc), rest @ ..] = frames else { return None };
        let returns_to = |addr| Frame::Return(ReturnAddr(addr));
        let (call, exit) = (returns_to(label!(after_inner)), returns_to(label!(after_bridge)));
        let from_inner = [call, Frame::Marker(3), exit, Frame::Marker(2), exit, Frame::Marker(1)];
        let skipped = usize::from(pc.0 < label!(inner));
        (pc.0 < label!(bridge)).then(|| rest == &from_inner[skipped..])
    }
    fn level(n: u64, registry: &Registry, findings: &Rc<Findings>) {
        let nested = || {
            let (inner, findings) = (registry.clone(), findings.clone());
            Green::new(registry, move |_| level(n + 1, &inner, &findings)).resume();
        };
        anchored(Anchor::marker(n), || match n {
            3 => outer(&findings.enough),
            _ => inside_jit_frame(&nested),
        });
    }
    sample(judge, |registry, findings| level(1, registry, &findings));
}

#[test]
fn backtrace_in_a_switch_is_short_but_never_wrong() {
    fn judge(frames: &[Frame]) -> Option<bool> {
        match frames {
            [Frame::Marker(2), Frame::Marker(1)] => Some(true),
            [] | [Frame::Marker(1)] => None,
            _ => Some(false),
        }
    }
    sample(judge, |registry, findings| {
        let mut green = Green::new(registry, move |suspend| {
            anchored(Anchor::marker(2), || {
                while !findings.enough.load(SeqCst) {
                    suspend();
                }
            })
        });
        anchored(Anchor::marker(1), || while !green.resume() {});
    });
}

#[test]
fn wild_frame_pointer_ends_only_its_own_run() {
    fn judge(frames: &[Frame]) -> Option<bool> {
        let [Frame::Marker(2), rest @ ..] = frames else { return None };
        Some(rest == [Frame::Return(ReturnAddr(label!(after_bridge))), Frame::Marker(1)])
    }
    for fp in [1, 4096, usize::MAX - 7] {
        let wild = || Anchor::exit(StackAddr(fp), ReturnAddr(label!(after_bridge)));
        sample(judge, |_, findings| {
            let wait = || spin_until(|| findings.enough.load(SeqCst));
            anchored(Anchor::marker(1), || anchored(wild(), || anchored(Anchor::marker(2), wait)));
        });
    }
}

#[cfg(unix)]
#[test]
fn handler_and_its_walk_fit_in_the_stack_room() {
    let (enough, deepest) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let shared = (enough.clone(), deepest.clone());
    let callback = move |at: &Interrupt<'_>| {
        at.walk_frames(&code(), |frame| {
            let here = std::hint::black_box(0u8);
            shared.1.fetch_max(at.context.sp().0 - (&raw const here).addr(), SeqCst);
            shared.0.fetch_or(matches!(frame, Frame::Return(_)), SeqCst);
            ControlFlow::Continue(())
        })
    };
    let interrupter = Interrupter::start(shared_signal(), MILLISECOND).unwrap();
    // SAFETY: the callback uses only `walk_frames` and atomics.
    let _registration = unsafe { interrupter.register(callback) }.unwrap();
    Registry::new().attach(|_| inside_jit_frame(&|| outer(&enough))).unwrap();
    let (used, room) = (deepest.load(SeqCst), stackwalk::signal::stack_room());
    assert!(used <= room, "{used} bytes used of {room}");
}

#[cfg(unix)]
#[test]
fn backtrace_on_a_stack_that_was_never_mounted_is_empty() {
    static IS_AWAY: AtomicBool = AtomicBool::new(false);
    sample(
        |frames| IS_AWAY.load(SeqCst).then_some(frames.is_empty()),
        |_, findings| {
            let mut fiber = corosensei::Coroutine::<(), (), ()>::new(move |_, ()| {
                IS_AWAY.store(true, SeqCst);
                spin_until(|| findings.enough.load(SeqCst));
                IS_AWAY.store(false, SeqCst);
            });
            anchored(Anchor::marker(1), || _ = fiber.resume(()));
        },
    );
}
