//! Attaching on the main thread, which the test harness would keep for itself.

use stackwalk::{Carrier, CodeAddr, Registry, StackAddr, StackState, WalkOptions, Walker};
use std::ops::ControlFlow;

/// How far the main thread's stack may grow. musl would report only what is mapped so far.
#[cfg(target_env = "musl")]
fn lowest_address() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let stack = maps.lines().find(|line| line.ends_with("[stack]")).unwrap();
    let end = usize::from_str_radix(stack.split(['-', ' ']).nth(1).unwrap(), 16).unwrap();
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for the call.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_STACK, &mut limit) }, 0);
    end.saturating_sub(limit.rlim_cur as usize)
}

/// What the C library makes of `/proc/self/maps`.
#[cfg(all(unix, not(target_env = "musl")))]
fn lowest_address() -> usize {
    let (mut attributes, mut low, mut size) =
        (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
    // SAFETY: the first call initialises `attributes`.
    unsafe {
        assert_eq!(libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()), 0);
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
    }
    low.addr()
}

#[cfg(windows)]
fn lowest_address() -> usize {
    stackwalk::StackBounds::of_caller().low.0
}

#[inline(never)]
fn after_a_mebibyte(work: impl FnOnce()) {
    let mut frame = [0_u8; 1 << 20];
    std::hint::black_box(&mut frame);
    work();
    std::hint::black_box(&frame);
}

/// The state of the caller's stack in a walk of a new registry. That of a stack which is taken for a fiber differs.
#[cfg(unix)]
fn state_of_own_stack() -> Vec<StackState> {
    let (registry, mut states) = (Registry::new(), Vec::new());
    let options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Conservative);
    let note = |stack: &stackwalk::StackInfo, _: &_| {
        states.push(stack.state);
        ControlFlow::Continue(())
    };
    registry.attach(|_| registry.walk_all_stack_frames(&options, note)).unwrap().unwrap();
    states
}

#[cfg(unix)]
fn thread_that_forks_keeps_its_own_stack() {
    let in_the_child = || assert_eq!(state_of_own_stack(), [StackState::Native]);
    std::thread::spawn(move || testkit::fork::join(testkit::fork::fork(), in_the_child))
        .join()
        .unwrap();
}

#[cfg(unix)]
fn thread_outlives_the_main_one() {
    testkit::fork::join(testkit::fork::fork(), || {
        let state = format!("/proc/{}/stat", std::process::id());
        std::thread::spawn(move || {
            while !std::fs::read_to_string(&state).unwrap().contains(") Z ") {
                std::thread::yield_now();
            }
            testkit::fork::join(None, || assert_eq!(state_of_own_stack(), [StackState::Native]));
        });
        // SAFETY: it ends this thread alone, and nothing borrows from it.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
}

/// The limit is raised after the thread's bounds are known, and inside an `attach`.
#[cfg(unix)]
fn stack_may_grow_past_the_limit_that_it_had() {
    fn set_limit(bytes: libc::rlim_t) {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is valid for both calls.
        unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_STACK, &mut limit), 0);
            assert_eq!(
                libc::setrlimit(libc::RLIMIT_STACK, &libc::rlimit { rlim_cur: bytes, ..limit }),
                0
            );
        }
    }
    testkit::fork::join(testkit::fork::fork(), || {
        let registry = Registry::new();
        set_limit(512 << 10);
        let go_deeper = |carrier: Carrier| {
            set_limit(4 << 20);
            after_a_mebibyte(|| assert!(carrier.is_running_in(&registry)));
        };
        registry.attach(go_deeper).unwrap();
        after_a_mebibyte(|| {
            after_a_mebibyte(|| assert_eq!(state_of_own_stack(), [StackState::Native]))
        });
    });
}

fn main() {
    #[cfg(unix)]
    {
        stack_may_grow_past_the_limit_that_it_had();
        thread_that_forks_keeps_its_own_stack();
        thread_outlives_the_main_one();
    }
    let (registry, lowest) = (Registry::new(), lowest_address());
    // SAFETY: `limit` is valid for both calls.
    #[cfg(unix)]
    unsafe {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 0, ..limit }), 0);
    }

    let mut states = Vec::new();
    let look = |carrier: Carrier| {
        let (low, here) = (carrier.stack_bounds().low.0, StackAddr::of_caller().0);
        // A stack with no limit is cut off sooner than the C library would.
        assert!(
            low >= lowest && (low - lowest < 64 << 10 || here - low > 512 << 20),
            "{low:x} {lowest:x}"
        );
        let options = WalkOptions::new(CodeAddr(1)..CodeAddr(2), Walker::Conservative);
        let note = |stack: &stackwalk::StackInfo, _: &_| {
            states.push(stack.state);
            ControlFlow::Continue(())
        };
        after_a_mebibyte(|| registry.walk_all_stack_frames(&options, note).unwrap());
    };
    registry.attach(look).expect("it needs no descriptor");
    assert_eq!(states, [StackState::Native]);
    println!("the main thread attached with no descriptor to spare");
}
