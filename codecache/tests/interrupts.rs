//! Machine code that loops with no safepoint keeps its body, and no other.

#![cfg(not(loom))]

use codecache::{CodeCache, Config, Entry, Error, Reclaimer, Walker};
use dynasmrt::{DynasmApi, DynasmLabelApi, VecAssembler, dynasm};
use stackwalk::Interrupts;
use stackwalk::signal::Signal;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

const RECLAIMERS: [Reclaimer; 2] = [Reclaimer::Concurrent, Reclaimer::StopTheWorld];

/// What the body under test returns.
const ANSWER: usize = 42;

/// The machine code sets the first byte and waits for the second.
#[derive(Default)]
#[repr(C)]
struct Gate {
    arrived: AtomicBool,
    open: AtomicBool,
}

/// Takes the address of a [`Gate`], and that of the cell which leads to the body under test.
type Function = extern "C" fn(usize, usize) -> usize;

/// Where the only trace of the body under test is, while its carrier waits at the gate.
#[derive(Clone, Copy, Debug)]
enum Place {
    /// The body itself waits.
    Pc,
    /// Another body has loaded it from its cell, and calls it after waiting.
    Register,
    /// Another body has loaded it and spilled it.
    Stack,
    /// It has called another body, which waits.
    ReturnAddress,
}

/// The pieces that the bodies are made of.
#[derive(Clone, Copy)]
enum Step {
    Wait,
    Load,
    Spill,
    Reload,
    Call,
    Jump,
    Answer,
}

#[cfg(target_arch = "x86_64")]
#[allow(clippy::useless_conversion, reason = "`dynasm!` converts each register number")]
fn assemble(steps: &[Step]) -> Vec<u8> {
    let [gate, cell] = testkit::host::code::ARGUMENTS;
    let mut code = VecAssembler::<dynasmrt::x64::X64Relocation>::new(0);
    for step in steps {
        match step {
            Step::Wait => dynasm!(code; .arch x64
                ; mov BYTE [Rq(gate)], 1; again:; cmp BYTE [Rq(gate) + 1], 0; je <again),
            Step::Load => dynasm!(code; .arch x64; mov r11, [Rq(cell)]),
            Step::Spill => dynasm!(code; .arch x64; push r11; xor r11, r11),
            Step::Reload => dynasm!(code; .arch x64; pop r11),
            Step::Call => dynasm!(code; .arch x64; push rbp; call r11; pop rbp),
            Step::Jump => dynasm!(code; .arch x64; jmp r11),
            Step::Answer => dynasm!(code; .arch x64; mov eax, ANSWER as i32; ret),
        }
    }
    code.finalize().unwrap()
}

#[cfg(target_arch = "aarch64")]
fn assemble(steps: &[Step]) -> Vec<u8> {
    let mut code = VecAssembler::<dynasmrt::aarch64::Aarch64Relocation>::new(0);
    for step in steps {
        match step {
            Step::Wait => dynasm!(code; .arch aarch64
                ; mov w2, 1; strb w2, [x0]; again:; ldrb w2, [x0, 1]; cbz w2, <again),
            Step::Load => dynasm!(code; .arch aarch64; ldr x9, [x1]),
            Step::Spill => dynasm!(code; .arch aarch64; str x9, [sp, -16]!; mov x9, xzr),
            Step::Reload => dynasm!(code; .arch aarch64; ldr x9, [sp], 16),
            Step::Call => {
                dynasm!(code; .arch aarch64; str x30, [sp, -16]!; blr x9; ldr x30, [sp], 16)
            }
            Step::Jump => dynasm!(code; .arch aarch64; br x9),
            Step::Answer => dynasm!(code; .arch aarch64; mov x0, ANSWER as u64; ret),
        }
    }
    code.finalize().unwrap()
}

fn install(cache: &CodeCache, steps: &[Step]) -> Entry<Function> {
    let (entry, code) = (cache.entry(), assemble(steps));
    let mut region = cache.reserve(code.len(), 16).unwrap();
    region.write(0, &code).unwrap();
    // SAFETY: each body is a whole function, and `Scene::while_waiting` is its only caller.
    unsafe { cache.publish(&entry, region) }.unwrap();
    entry
}

struct Scene {
    cache: CodeCache,
    /// The body under test.
    held: Entry<Function>,
    /// A body that nothing runs.
    dead: Entry<Function>,
    /// What the carrier calls, and what that is given the cell of.
    first: Entry<Function>,
    second: Entry<Function>,
}

impl Scene {
    /// Built on a thread of its own: the carrier inherits its parent's vector registers, which must
    /// hold no address of the cache.
    fn new(config: Config, place: Place) -> Self {
        thread::spawn(move || Self::build(config, place)).join().unwrap()
    }

    fn build(config: Config, place: Place) -> Self {
        use Step::*;
        let cache = CodeCache::new(config).unwrap();
        let body = |steps| install(&cache, steps);
        let (held, other) = match place {
            Place::Pc => (body(&[Wait, Answer]), body(&[Answer])),
            Place::Register => (body(&[Answer]), body(&[Load, Wait, Jump])),
            Place::Stack => (body(&[Answer]), body(&[Load, Spill, Wait, Reload, Jump])),
            Place::ReturnAddress => (body(&[Load, Call, Answer]), body(&[Wait, Answer])),
        };
        let (first, second) = match place {
            Place::Pc | Place::ReturnAddress => (held.clone(), other),
            Place::Register | Place::Stack => (other, held.clone()),
        };
        Self { dead: body(&[Answer]), cache, held, first, second }
    }

    /// Retires `held` and `dead` while a carrier named `looping` waits at the gate, and then runs
    /// `check`. The carrier must go on to get its answer from `held`.
    fn while_waiting(&self, prepare_carrier: fn(), check: impl FnOnce()) {
        let gate = &Gate::default();
        let carrier = || {
            prepare_carrier();
            let args = (std::ptr::from_ref(gate) as usize, self.second.cell().address() as usize);
            self.cache.attach(|carrier| self.first.call(carrier, args)).unwrap()
        };
        thread::scope(|scope| {
            let looping = thread::Builder::new().name("looping".into());
            let looping = looping.spawn_scoped(scope, carrier).unwrap();
            while !gate.arrived.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
            }
            self.held.retire().unwrap();
            self.dead.retire().unwrap();
            let outcome = catch_unwind(AssertUnwindSafe(check));
            gate.open.store(true, SeqCst);
            outcome.unwrap_or_else(|panic| resume_unwind(panic));
            assert_eq!(looping.join().unwrap(), Some(ANSWER));
        });
    }

    fn versions(&self) -> (usize, usize) {
        (self.held.versions(), self.dead.versions())
    }
}

fn interrupting(reclaimer: Reclaimer) -> Config {
    let mut config = Config::default();
    config.reclaimer = reclaimer;
    // It finds nothing in these bodies, so only the capture can save them.
    config.walker = Walker::Precise;
    config.interrupts = Some(Interrupts::new(Signal::for_interrupts().unwrap()));
    config.deadline = Duration::from_secs(120);
    config
}

fn assert_kept_while_in(place: Place) {
    for reclaimer in RECLAIMERS {
        let scene = Scene::new(interrupting(reclaimer), place);
        scene.while_waiting(wipe_stack, || {
            for freed in [1, 0] {
                assert_eq!(scene.cache.reclaim().unwrap().freed, freed, "{reclaimer:?}");
                assert_eq!(scene.versions(), (1, 0), "{reclaimer:?}");
            }
        });
        assert_eq!(scene.cache.reclaim().unwrap().freed, 1, "{reclaimer:?}");
    }
}

/// A thread may be given the stack of an earlier one, whose stale words a capture would find.
#[inline(never)]
fn wipe_stack() {
    std::hint::black_box(&mut [0u8; 64 << 10]);
}

#[test]
fn body_that_holds_the_pc_is_kept() {
    assert_kept_while_in(Place::Pc);
}

#[test]
fn body_whose_address_is_only_in_a_register_is_kept() {
    assert_kept_while_in(Place::Register);
}

#[test]
fn body_whose_address_is_only_on_the_stack_is_kept() {
    assert_kept_while_in(Place::Stack);
}

#[test]
fn caller_of_a_looping_body_is_kept() {
    assert_kept_while_in(Place::ReturnAddress);
}

#[test]
fn slices_with_no_budget_get_past_a_looping_carrier() {
    let scene = Scene::new(interrupting(Reclaimer::Concurrent), Place::Pc);
    scene.while_waiting(wipe_stack, || {
        while scene.cache.advance(Duration::ZERO).unwrap() == codecache::Slice::Unfinished {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(scene.versions(), (1, 0));
    });
}

fn assert_unreachable(mut config: Config, prepare_carrier: fn()) {
    config.deadline = Duration::from_millis(50);
    let scene = Scene::new(config, Place::Pc);
    scene.while_waiting(prepare_carrier, || {
        let error = scene.cache.reclaim().unwrap_err();
        assert!(matches!(error, Error::Registry(stackwalk::Error::Unreachable { .. })), "{error}");
        assert!(error.to_string().contains("carrier 0 (thread `looping`, id "), "{error}");
        assert_eq!(scene.versions(), (1, 1));
    });
    assert_eq!(scene.cache.reclaim().unwrap().freed, 2);
}

#[test]
fn with_interrupts_off_the_cycle_frees_nothing_and_names_the_carrier() {
    for reclaimer in RECLAIMERS {
        let mut config = Config::default();
        (config.reclaimer, config.interrupts) = (reclaimer, None);
        assert_unreachable(config, || ());
    }
}

#[cfg(unix)]
#[test]
fn with_signals_blocked_the_cycle_frees_nothing_and_names_the_carrier() {
    fn block_signals() {
        // SAFETY: the set is initialised before it is used.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
        }
    }
    for reclaimer in RECLAIMERS {
        assert_unreachable(interrupting(reclaimer), block_signals);
    }
}
