//! Walks that meet a carrier which reaches no safepoint.

use std::hint::black_box;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use stackwalk::{Carrier, Error, PauseKind, Registry, StackState, WalkOptions, Walker};

use super::frames::{CODE, Seen, holding, interrupting, walk};
use super::*;

/// Machine code reads these two bytes by their offsets.
#[derive(Default)]
#[repr(C)]
struct Gate {
    arrived: AtomicBool,
    open: AtomicBool,
}

impl Gate {
    /// Waits with no safepoint.
    fn wait(&self) {
        self.arrived.store(true, SeqCst);
        spin_until(|| self.open.load(SeqCst));
    }
}

/// Runs `check` while a carrier named `stubborn` waits at the gate, where `work` has taken it.
fn with_stubborn_carrier<R>(
    registry: &Registry,
    work: impl FnOnce(Arc<Gate>) + Send,
    check: impl FnOnce() -> R,
) -> R {
    let gate = Arc::new(Gate::default());
    let carrier = || registry.attach(|_| work(gate.clone())).unwrap();
    thread::scope(|scope| {
        thread::Builder::new().name("stubborn".into()).spawn_scoped(scope, carrier).unwrap();
        spin_until(|| gate.arrived.load(SeqCst));
        let outcome = catch_unwind(AssertUnwindSafe(check));
        gate.open.store(true, SeqCst);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    })
}

fn interrupt_and_walk(registry: &Registry) -> Vec<Seen> {
    walk(registry, &interrupting(shared_signal()), false).unwrap()
}

/// A function that waits at a gate with an address in one place, which `$keep` moves it to from the
/// scratch register. The address is passed inverted, so that the caller leaves no copy of it.
macro_rules! keeper {
    ($keep:literal, $restore:literal) => {{
        #[unsafe(naked)]
        unsafe extern "C" fn keeper(gate: &Gate, inverted_address: usize) {
            #[cfg(windows)]
            std::arch::naked_asm!(
                "push rdi; push rsi; mov rdi, rcx; mov rsi, rdx; not rsi",
                $keep,
                "xor esi, esi",
                "mov byte ptr [rdi], 1",
                "2: cmp byte ptr [rdi + 1], 0",
                "je 2b",
                $restore,
                "pop rsi; pop rdi; ret",
            );
            #[cfg(all(target_arch = "x86_64", not(windows)))]
            std::arch::naked_asm!(
                "not rsi",
                $keep,
                "xor esi, esi",
                "mov byte ptr [rdi], 1",
                "2: cmp byte ptr [rdi + 1], 0",
                "je 2b",
                $restore,
                "ret",
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "mvn x1, x1",
                $keep,
                "mov x1, 1",
                "strb w1, [x0]",
                "2: ldrb w1, [x0, 1]",
                "cbz w1, 2b",
                $restore,
                "ret",
            );
        }
        ($keep, keeper as unsafe extern "C" fn(&Gate, usize))
    }};
}

#[test]
fn address_is_found_wherever_the_machine_can_keep_it() {
    #[cfg(target_arch = "x86_64")]
    let keepers = [
        keeper!("mov rax, rsi", ""),
        keeper!("mov r8, rsi", ""),
        keeper!("push r15; mov r15, rsi", "pop r15"),
        keeper!("push rbp; mov rbp, rsi", "pop rbp"),
        keeper!("movq xmm0, rsi", ""),
        keeper!("movaps xmm1, xmm15; pinsrq xmm15, rsi, 1", "movaps xmm15, xmm1"),
        keeper!("push rsi", "pop rsi"),
        #[cfg(not(windows))]
        keeper!("mov [rsp - 128], rsi", ""),
    ];
    #[cfg(target_arch = "aarch64")]
    let keepers = [
        keeper!("mov x2, x1", ""),
        keeper!("mov x2, x28; mov x28, x1", "mov x28, x2"),
        keeper!("mov x2, x30; mov x30, x1", "mov x30, x2"),
        keeper!("fmov d0, x1", ""),
        keeper!("mov v31.d[1], x1", ""),
        keeper!("str x1, [sp, -16]!", "add sp, sp, 16"),
    ];
    for (n, (place, keeper)) in (1..).zip(keepers) {
        let (registry, inverted) = (Registry::new(), black_box(!(CODE.start.0 + n)));
        // SAFETY: a keeper touches only the gate, and restores what its caller relies on.
        let work = |gate: Arc<Gate>| unsafe { keeper(&gate, inverted) };
        let seen = with_stubborn_carrier(&registry, work, || interrupt_and_walk(&registry));
        assert!(seen[0].1.contains(&n), "lost after `{place}`: {seen:?}");
    }
}

/// Waits at the gate on `levels` nested green stacks. Level `n` holds address `n`.
fn nest(registry: Registry, level: usize, levels: usize, gate: Arc<Gate>) {
    holding(level, || {
        if level == levels {
            return gate.wait();
        }
        let inner = registry.clone();
        Green::new(&registry, move |_| nest(inner, level + 1, levels, gate)).resume();
    })
}

#[test]
fn each_stack_of_a_long_chain_is_visited_once_with_its_own_frames() {
    const LEVELS: usize = 20;
    for stop_the_world in [false, true] {
        let registry = Registry::new();
        let mut options = interrupting(shared_signal());
        options.walker = Walker::Precise;
        let work = |gate| nest(registry.clone(), 0, LEVELS, gate);
        let check = || walk(&registry, &options, stop_the_world).unwrap();
        let mut seen = with_stubborn_carrier(&registry, work, check);

        seen.sort_by_key(|(stack, _)| stack.depth);
        assert_eq!(seen.len(), LEVELS + 1);
        for (level, (stack, held)) in seen.iter().enumerate() {
            let state = if level == 0 { StackState::Native } else { StackState::Mounted };
            assert_eq!((stack.depth, stack.state, stack.interrupted), (level, state, true));
            assert!(held.contains(&level), "level {level} holds {held:?}");
        }
    }
}

#[test]
fn stack_larger_than_the_buffer_is_copied_whole() {
    fn descend(level: usize, gate: &Gate) {
        let ballast = [0u8; 2048];
        black_box(&ballast);
        holding(level, || if level == 200 { gate.wait() } else { descend(level + 1, gate) });
        black_box(&ballast);
    }
    let registry = Registry::new();
    let check = || interrupt_and_walk(&registry);
    let seen = with_stubborn_carrier(&registry, |gate| descend(0, &gate), check);
    assert!((0..=200).all(|level| seen[0].1.contains(&level)));
}

#[test]
fn more_stubborn_carriers_than_cores_are_all_reached() {
    fn crowd(registry: &Registry, n: usize) -> Vec<Seen> {
        let rest = || if n == 1 { interrupt_and_walk(registry) } else { crowd(registry, n - 1) };
        with_stubborn_carrier(registry, |gate| holding(n, || gate.wait()), rest)
    }
    let seen = crowd(&Registry::new(), 12);
    assert_eq!(seen.len(), 12);
    assert!((1..=12).all(|n| seen.iter().any(|(_, held)| held.contains(&n))));
}

#[test]
fn carrier_asleep_in_a_system_call_is_reached_and_sleeps_on() {
    let (registry, (wake, asleep)) = (Registry::new(), mpsc::channel());
    let work = move |gate: Arc<Gate>| {
        holding(7, || {
            gate.arrived.store(true, SeqCst);
            assert_eq!(asleep.recv(), Ok("woken"));
        })
    };
    let seen = with_stubborn_carrier(&registry, work, || {
        let seen = interrupt_and_walk(&registry);
        wake.send("woken").unwrap();
        seen
    });
    assert!(seen[0].1.contains(&7));
}

#[test]
fn interrupt_is_reported_as_a_pause_of_its_carrier() {
    let (sender, pauses) = mpsc::channel();
    let registry = Registry::with_pause_observer(move |pause| sender.send(pause).unwrap());
    let mut options = interrupting(shared_signal());
    options.report_pauses = true;
    let check = || walk(&registry, &options, false).unwrap();
    let seen = with_stubborn_carrier(&registry, |gate| gate.wait(), check);
    let pause = pauses.try_recv().unwrap();
    assert_eq!((pause.kind, Some(pause.carrier)), (PauseKind::Interrupt, seen[0].0.carrier));
}

#[test]
fn carrier_that_answers_within_the_patience_gets_no_signal() {
    let (registry, signal) = (Registry::new(), unshared_signal());
    let mut options = interrupting(signal);
    options.interrupts.as_mut().unwrap().patience = options.deadline;
    let work = |gate: Arc<Gate>| {
        gate.arrived.store(true, SeqCst);
        while !gate.open.load(SeqCst) {
            thread::sleep(5 * MILLISECOND);
            Carrier::current().unwrap().safepoint();
        }
    };
    with_stubborn_carrier(&registry, work, || walk(&registry, &options, false).unwrap());
    assert_eq!(signal.counters(), Default::default());
}

#[track_caller]
fn assert_unreachable(mut options: WalkOptions, work: impl FnOnce(Arc<Gate>) + Send) {
    options.deadline = 30 * MILLISECOND;
    let registry = Registry::new();
    with_stubborn_carrier(&registry, work, || {
        for stop_the_world in [false, true] {
            let error = walk(&registry, &options, stop_the_world).unwrap_err();
            let named = matches!(&error, Error::Unreachable { thread, .. } if thread == "stubborn");
            assert!(named, "{error}");
        }
    });
}

#[test]
fn with_interrupts_off_the_walk_ends_and_names_the_carrier() {
    assert_unreachable(WalkOptions::new(CODE, Walker::Conservative), |gate| gate.wait());
}

#[cfg(unix)]
#[test]
fn with_the_signal_blocked_the_walk_ends_and_names_the_carrier() {
    assert_unreachable(interrupting(shared_signal()), |gate| {
        mask(libc::SIG_BLOCK, shared_signal());
        gate.wait();
    });
}

/// This is also where a thread is between a mount and its switch.
#[test]
fn carrier_that_is_not_on_the_top_of_its_chain_is_never_captured() {
    assert_unreachable(interrupting(shared_signal()), |gate| {
        corosensei::Coroutine::<(), (), ()>::new(move |_, ()| gate.wait()).resume(());
    });
}
