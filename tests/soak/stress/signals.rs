//! A profiler's signal, which lands anywhere in the library, and in which the library's own may land.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{hint, mem, ptr};

use codecache::{CodeAddr, CodeCache};

static CACHE: OnceLock<&CodeCache> = OnceLock::new();

/// The caller, and any thread that it starts, gets none until it [accepts](accept) them.
pub(super) fn start(cache: &'static CodeCache) {
    CACHE.set(cache).expect("a process has one round");
    mask(libc::SIG_BLOCK);
    let period = libc::timeval { tv_sec: 0, tv_usec: 500 };
    // SAFETY: both structures are valid, and the handler does only what a handler may.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (sample as *const () as usize, libc::SA_RESTART);
        assert_eq!(libc::sigaction(libc::SIGPROF, &action, ptr::null_mut()), 0);
        let timer = libc::itimerval { it_interval: period, it_value: period };
        assert_eq!(libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()), 0);
    }
}

pub(super) fn accept() {
    mask(libc::SIG_UNBLOCK);
}

fn mask(how: libc::c_int) {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGPROF);
        assert_eq!(libc::pthread_sigmask(how, &set, ptr::null_mut()), 0);
    }
}

/// Looks up addresses that bodies are coming to and going from.
extern "C" fn sample(_: libc::c_int) {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let Some(cache) = CACHE.get() else { return };
    for _ in 0..200 {
        let pc = cache.code_range().start.0 + NEXT.fetch_add(97, Relaxed) % (16 << 10);
        let found = hint::black_box(cache.lookup(CodeAddr(pc)));
        assert!(
            found.is_none_or(|it| (it.start.0..=it.start.0 + it.len).contains(&pc)),
            "{found:?}"
        );
    }
}
