//! Linux threads that a signal would disturb, or cannot reach.

use crate::support::*;

#[test]
fn busy_thread_that_blocks_signals_keeps_all_code_and_is_named() {
    in_own_process(|| {
        let (cache, flag) =
            (cache_with(|it| it.deadline = Duration::from_millis(50)), AtomicU8::new(0));
        let function = Function::calling_back(&cache);
        function.free(&cache);
        let error = thread::scope(|scope| {
            let deaf = || {
                mask_all_signals(libc::SIG_BLOCK);
                flag.store(1, SeqCst);
                while flag.load(SeqCst) == 1 {}
            };
            let deaf =
                thread::Builder::new().name("deaf".into()).spawn_scoped(scope, deaf).unwrap();
            wait_until(|| flag.load(SeqCst) == 1);
            let outcome = cache.reclaim();
            flag.store(2, SeqCst);
            deaf.join().unwrap();
            outcome.unwrap_err().to_string()
        });
        assert!(error.contains("thread `deaf`") && error.contains("blocked the signal"), "{error}");
        assert!(!function.is_reclaimed());
        wait_until(|| cache.reclaim().is_ok());
        assert!(function.is_reclaimed());
    });
}

/// Only there can a thread be read in its sleep.
#[cfg(target_arch = "x86_64")]
mod asleep {
    use super::*;
    use std::io::Write;
    use std::os::fd::AsRawFd;

    /// Starts `work`, and waits until that sleeps in system call `number`.
    fn asleep_in<R: Send + 'static>(
        number: libc::c_long,
        work: impl FnOnce() -> R + Send + 'static,
    ) -> thread::JoinHandle<R> {
        let id = Arc::new(AtomicUsize::new(0));
        let noted = id.clone();
        let thread = thread::spawn(move || {
            // SAFETY: it has no preconditions.
            noted.store(unsafe { libc::gettid() } as usize, SeqCst);
            work()
        });
        let call =
            || std::fs::read_to_string(format!("/proc/self/task/{}/syscall", id.load(SeqCst)));
        wait_until(|| call().is_ok_and(|it| it.starts_with(&format!("{number} "))));
        thread
    }

    #[test]
    fn sleeper_that_blocks_every_signal_keeps_only_what_it_will_return_to() {
        in_own_process(|| {
            let cache = cache();
            let [kept, idle] = [(); 2].map(|()| Function::calling_back(&cache));
            let shared = kept.clone();
            let _waiter = Waiter::new(move |wait| {
                mask_all_signals(libc::SIG_BLOCK);
                shared.inside(wait);
            });
            [&kept, &idle].iter().for_each(|it| it.free(&cache));
            assert_eq!((kept.survives(&cache), idle.is_reclaimed()), (true, true));
        });
    }

    #[test]
    fn sleeper_that_blocks_every_signal_is_read_although_it_waits_for_a_mutex() {
        in_own_process(|| {
            let (cache, mutex) = (cache(), Arc::new(std::sync::Mutex::new(())));
            let (held, shared) = (mutex.lock(), mutex.clone());
            let waiting = asleep_in(libc::SYS_futex, move || {
                mask_all_signals(libc::SIG_BLOCK);
                drop(shared.lock());
            });
            let function = Function::calling_back(&cache);
            function.free(&cache);
            assert!(!function.survives(&cache));
            drop(held);
            waiting.join().unwrap();
        });
    }

    #[test]
    fn no_sleep_is_cut_short_even_beside_fibers() {
        in_own_process(|| {
            let (cache, (reader, mut writer)) = (cache(), std::io::pipe().unwrap());
            let _fiber = Fiber::new(Some(&cache), |_| ());
            let polling = asleep_in(libc::SYS_poll, move || {
                let mut pipe =
                    libc::pollfd { fd: reader.as_raw_fd(), events: libc::POLLIN, revents: 0 };
                // SAFETY: the descriptor is open.
                unsafe { libc::poll(&mut pipe, 1, -1) }
            });
            for _ in 0..10 {
                let function = Function::calling_back(&cache);
                function.free(&cache);
                assert!(!function.survives(&cache));
            }
            writer.write_all(b"!").unwrap();
            assert_eq!(polling.join().unwrap(), 1);
        });
    }

    #[test]
    fn fibers_are_read_beside_timer_threads_that_block_signals_or_not() {
        in_own_process(|| {
            let (cache, is_over) = (cache(), Arc::new(AtomicU8::new(0)));
            let _fibers = Vec::from_iter((0..500).map(|_| Fiber::new(Some(&cache), |_| ())));
            for how in [libc::SIG_BLOCK, libc::SIG_UNBLOCK].repeat(3) {
                let is_over = is_over.clone();
                thread::spawn(move || {
                    mask_all_signals(how);
                    while is_over.load(SeqCst) == 0 {
                        thread::sleep(Duration::from_millis(1));
                    }
                });
            }
            let function = Function::calling_back(&cache);
            function.free(&cache);
            assert!(!function.survives(&cache));
            is_over.store(1, SeqCst);
        });
    }

    #[test]
    fn sleeper_that_has_not_run_is_not_read_again() {
        /// How many reads this thread has made, of `/proc` among them.
        fn reads() -> usize {
            let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
            counts.lines().find_map(|it| it.strip_prefix("syscr: ")?.parse().ok()).unwrap()
        }
        const SLEEPERS: usize = 300;
        in_own_process(|| {
            let cache = cache();
            let function = Function::calling_back(&cache);
            let _sleepers = Vec::from_iter((0..SLEEPERS).map(|_| Waiter::inside(&function)));
            let reads_of_a_cycle = |_| {
                let before = reads();
                cache.reclaim().unwrap();
                reads() - before
            };
            let reads = Vec::from_iter((0..10).map(reads_of_a_cycle));
            assert!(reads[0] > SLEEPERS && reads.iter().any(|&it| it < SLEEPERS / 10), "{reads:?}");
        });
    }

    #[test]
    fn thread_that_waits_for_signals_gets_none_of_ours() {
        in_own_process(|| {
            let cache = cache();
            // SAFETY: the set is initialised before it is used.
            let waiting = asleep_in(libc::SYS_rt_sigtimedwait, || unsafe {
                mask_all_signals(libc::SIG_BLOCK);
                let (mut all, mut number) = (std::mem::zeroed(), 0);
                libc::sigfillset(&mut all);
                libc::sigwait(&all, &mut number);
                number
            });
            let function = Function::calling_back(&cache);
            function.free(&cache);
            assert!(!function.survives(&cache));
            // SAFETY: the thread has not been joined.
            unsafe {
                libc::pthread_kill(
                    std::os::unix::thread::JoinHandleExt::as_pthread_t(&waiting) as _,
                    libc::SIGUSR2,
                )
            };
            assert_eq!(waiting.join().unwrap(), libc::SIGUSR2);
        });
    }

    #[test]
    fn address_that_is_only_in_a_register_survives_a_wait_for_a_mutex() {
        /// As a contended mutex is.
        static WORD: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(2);
        in_own_process(|| {
            let cache = cache();
            let function = Function::calling_back(&cache);
            let complement = function.complement();
            // SAFETY: it only waits on the word, which is a static.
            let waiting = asleep_in(libc::SYS_futex, move || unsafe {
                std::arch::asm!("not r12", "syscall", "not r12", inout("r12") complement => _,
                    inout("rax") libc::SYS_futex => _, in("rdi") WORD.as_ptr(), in("rsi") libc::FUTEX_WAIT,
                    in("rdx") 2, in("r10") 0, out("rcx") _, out("r11") _);
            });
            function.free(&cache);
            assert!(function.survives(&cache));
            WORD.store(0, SeqCst);
            // SAFETY: the address is only a key.
            unsafe { libc::syscall(libc::SYS_futex, WORD.as_ptr(), libc::FUTEX_WAKE, 1) };
            waiting.join().unwrap();
            assert!(!function.survives(&cache));
        });
    }
}
