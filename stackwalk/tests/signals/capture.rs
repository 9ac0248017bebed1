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
    assert_each_is_found(keepers);
}

type Keeper = (&'static str, unsafe extern "C" fn(&Gate, usize));

/// Each runs only on a processor that has its registers. Every x86-64 has the first.
#[cfg(target_arch = "x86_64")]
#[test]
fn address_is_found_in_every_kind_of_register_that_the_processor_has() {
    let mut keepers = vec![keeper!("movq mm3, rsi", "emms")];
    if is_x86_feature_detected!("avx2") {
        keepers.extend([
            keeper!("vmovq xmm0, rsi; vpermq ymm0, ymm0, 0x45", "vzeroupper"),
            keeper!("vmovq xmm5, rsi; vpermq ymm5, ymm5, 0x15", "vzeroupper"),
        ]);
    }
    if is_x86_feature_detected!("avx512bw") && system_shows_avx512() {
        keepers.extend([
            keeper!("vmovq xmm31, rsi", ""),
            keeper!("vmovq xmm0, rsi; valignq zmm0, zmm0, zmm0, 1", "vzeroupper"),
            keeper!("kmovq k7, rsi", ""),
        ]);
    }
    assert_each_is_found(keepers);
}

/// Wine 8 lets a program use those registers, but tells it that they are off, and leaves them out of a thread's context.
#[cfg(target_arch = "x86_64")]
fn system_shows_avx512() -> bool {
    // SAFETY: it has no preconditions.
    #[cfg(windows)]
    if unsafe { windows_sys::Win32::System::Diagnostics::Debug::GetEnabledXStateFeatures() } >> 5
        & 0b111
        != 0b111
    {
        std::io::Write::write_all(
            &mut std::io::stderr(),
            b"AVX-512 is not tested: the system says it is off\n",
        )
        .unwrap();
        return false;
    }
    true
}

/// The last lane of an SVE register is beyond its NEON part, unless the two are of one size.
#[cfg(target_arch = "aarch64")]
#[test]
fn address_is_found_in_every_kind_of_register_that_the_processor_has() {
    let mut keepers = vec![keeper!("mov v16.d[1], x1", "")];
    if std::arch::is_aarch64_feature_detected!("sve") {
        keepers.push(keeper!(
            ".arch_extension sve; dup z31.d, 0; insr z31.d, x1; rev z31.d, z31.d",
            ""
        ));
    }
    assert_each_is_found(keepers);
}

fn assert_each_is_found(keepers: impl IntoIterator<Item = Keeper>) {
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
    let registry = testkit::observed(move |pause| sender.send(pause).unwrap());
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

#[test]
fn signals_grow_with_the_number_of_late_carriers_and_not_with_its_square() {
    const CARRIERS: u64 = 200;
    let (registry, signal) = (Registry::new(), unshared_signal());
    let [arrived, walked] = [(); 2].map(|()| std::sync::Barrier::new(CARRIERS as usize + 1));
    let seen = thread::scope(|scope| {
        for _ in 0..CARRIERS {
            scope.spawn(|| registry.attach(|_| (arrived.wait(), walked.wait())).unwrap());
        }
        arrived.wait();
        let seen = walk(&registry, &interrupting(signal), false);
        walked.wait();
        seen.unwrap()
    });
    let counters = signal.counters();
    assert_eq!(seen.len() as u64, CARRIERS);
    assert!(counters.own + counters.dropped < 40 * CARRIERS, "{counters:?}");
}

#[cfg(unix)]
mod alternate_stack {
    use super::*;
    use std::cell::RefCell;

    const SIZE: usize = 256 << 10;

    thread_local!(static GATE: RefCell<Option<Arc<Gate>>> = const { RefCell::new(None) });

    /// Waits at the gate in a handler that runs on `memory`. The caller holds address 1, and the handler 2.
    fn wait_in_a_handler(memory: &mut [u8], gate: Arc<Gate>) {
        wait_in_a_handler_with(0, memory, gate);
    }

    fn wait_in_a_handler_with(ss_flags: i32, memory: &mut [u8], gate: Arc<Gate>) {
        extern "C" fn handler(_: i32) {
            holding(2, || GATE.take().unwrap().wait());
        }
        static NUMBER: std::sync::LazyLock<i32> = std::sync::LazyLock::new(unshared_number);
        GATE.set(Some(gate));
        let stack =
            libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags, ss_size: memory.len() };
        // SAFETY: the memory is this thread's alternate stack only while it is borrowed.
        unsafe {
            let (mut action, mut before): (libc::sigaction, libc::stack_t) = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) =
                (handler as *const () as usize, libc::SA_ONSTACK);
            assert_eq!(libc::sigaction(*NUMBER, &action, std::ptr::null_mut()), 0);
            assert_eq!(libc::sigaltstack(&stack, &mut before), 0);
            holding(1, || libc::raise(*NUMBER));
            assert_eq!(libc::sigaltstack(&before, std::ptr::null_mut()), 0);
        }
    }

    fn youngest_stack_holds_both(registry: &Registry, work: impl FnOnce(Arc<Gate>) + Send) {
        let seen = with_stubborn_carrier(registry, work, || interrupt_and_walk(registry));
        let (_, held) = seen.iter().max_by_key(|(stack, _)| stack.depth).unwrap();
        assert!(held.contains(&1) && held.contains(&2), "{seen:?}");
    }

    #[test]
    fn handler_is_captured_with_the_stack_that_it_has_interrupted() {
        youngest_stack_holds_both(&Registry::new(), |gate| {
            wait_in_a_handler(&mut vec![0; SIZE], gate)
        });
    }

    #[test]
    fn handler_is_captured_with_the_coroutine_that_it_has_interrupted() {
        let registry = Registry::new();
        youngest_stack_holds_both(&registry, |gate| {
            Green::new(&registry, |_| wait_in_a_handler(&mut vec![0; SIZE], gate)).resume();
        });
    }

    /// The frames that were interrupted then lie below the handler's stack pointer.
    #[test]
    fn alternate_stack_may_be_a_local_variable() {
        youngest_stack_holds_both(&Registry::new(), |gate| wait_in_a_handler(&mut [0; SIZE], gate));
    }

    #[test]
    #[cfg_attr(
        not(target_arch = "x86_64"),
        ignore = "needs a real kernel, and CI emulates this target"
    )]
    fn alternate_stack_may_be_a_local_variable_that_the_kernel_has_disarmed() {
        const SS_AUTODISARM: i32 = 1 << 31;
        youngest_stack_holds_both(&Registry::new(), |gate| {
            wait_in_a_handler_with(SS_AUTODISARM, &mut [0; SIZE], gate)
        });
    }

    #[test]
    fn handler_that_has_interrupted_an_unknown_stack_is_never_captured() {
        assert_unreachable(interrupting(shared_signal()), |gate| {
            let wait = |_: &_, ()| wait_in_a_handler(&mut vec![0; SIZE], gate);
            corosensei::Coroutine::<(), (), ()>::new(wait).resume(());
        });
    }
}
