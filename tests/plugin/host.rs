//! A host that loads Exuvia with `dlopen`.

// musl has no `mallinfo2`, and a program that links it statically cannot load a library.
#![cfg(target_env = "gnu")]

use std::ffi::{CString, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, fs, mem, ptr};

fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libplugin.so")
}

fn open(path: &Path) -> *mut c_void {
    let name = CString::new(path.to_str().unwrap()).unwrap();
    // SAFETY: the library runs nothing as it loads.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
    assert!(!handle.is_null(), "cannot load {path:?}");
    handle
}

fn mask_samples(how: c_int) {
    // SAFETY: the set is initialised before it is used.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGPROF);
        libc::pthread_sigmask(how, &set, ptr::null_mut());
    }
}

/// Once enough libraries with thread-locals have been loaded, glibc reallocates a thread's table of them
/// at its next read of any.
#[test]
fn handler_does_not_allocate_after_more_libraries_are_loaded() {
    static SAMPLES: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn load_more_and_await_a_sample() {
        mask_samples(libc::SIG_BLOCK);
        let folder = tempfile::tempdir().unwrap();
        for copy in (0..40).map(|number| folder.path().join(format!("{number}.so"))) {
            fs::copy(library(), &copy).unwrap();
            open(&copy);
        }
        // SAFETY: it only reads the allocator's counters.
        let allocated = || unsafe { libc::mallinfo2() }.uordblks;
        let (before, samples) = (allocated(), SAMPLES.load(SeqCst));
        mask_samples(libc::SIG_UNBLOCK);
        while SAMPLES.load(SeqCst) == samples {}
        assert_eq!(allocated(), before);
    }

    testkit::in_own_process(|| {
        type Sampled = extern "C" fn(&'static AtomicUsize, extern "C" fn());
        // SAFETY: that is its type in `lib.rs`.
        let sampled: Sampled =
            unsafe { mem::transmute(libc::dlsym(open(&library()), c"sampled".as_ptr())) };
        sampled(&SAMPLES, load_more_and_await_a_sample);
    });
}

#[test]
fn nothing_runs_unmapped_code_or_grows_after_dlclose() {
    let load_and_unload = || {
        let on_a_thread_that_ends_afterwards = || {
            let handle = open(&library());
            // SAFETY: that is its type in `lib.rs`, and nothing of the library is kept.
            unsafe {
                mem::transmute::<*mut c_void, extern "C" fn()>(libc::dlsym(
                    handle,
                    c"serve".as_ptr(),
                ))();
                assert_eq!(libc::dlclose(handle), 0);
            }
        };
        std::thread::spawn(on_a_thread_that_ends_afterwards).join().unwrap();
        // SAFETY: a sample that arrives late, which the handler ignores.
        unsafe { libc::raise(libc::SIGPROF) };
    };
    let resources = || {
        let lines = |path| fs::read_to_string(path).unwrap().lines().count();
        let files = |path| fs::read_dir(path).unwrap().count();
        // SAFETY: it only reads the allocator's counters.
        let heap_kib = unsafe { libc::mallinfo2() }.uordblks >> 10;
        [lines("/proc/self/maps"), files("/proc/self/fd"), files("/proc/self/task"), heap_kib]
    };
    testkit::in_own_process(|| {
        (0..200).for_each(|_| load_and_unload());
        let before = resources();
        (0..1000).for_each(|_| load_and_unload());
        let after = resources();
        assert!(
            before.iter().zip(after).all(|(before, after)| after < before + 30),
            "{before:?} {after:?}"
        );
    });
}
