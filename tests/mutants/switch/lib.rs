//! Which mutant is on. Each has a byte in a file that is mapped before `main`, so the answer holds in signal handlers, in
//! forked children and in tests that run themselves again.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8};
use std::{env, ptr};

/// The environment variable that names the file. Without it, every mutant is off.
pub const VARIABLE: &str = "EXUVIA_MUTANTS";

/// The original code runs.
pub const OFF: u8 = 0;
/// The mutant runs.
pub const ON: u8 = 1;
/// The original code runs, and the byte turns to [`OFF`] to show that it has been reached.
pub const WATCHED: u8 = 2;

static SWITCHES: AtomicPtr<AtomicU8> = AtomicPtr::new(ptr::null_mut());

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = map_switches;

extern "C" fn map_switches() {
    let Some(path) = env::var_os(VARIABLE) else { return };
    let file = File::options().read(true).write(true).open(path).expect("the switches exist");
    let len = file.metadata().expect("the file is open").len() as usize;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: it replaces no mapping.
    let at =
        unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
    assert_ne!(at, libc::MAP_FAILED, "the switches cannot be mapped");
    SWITCHES.store(at.cast(), Relaxed);
}

/// Whether to run `mutant` in place of the original code.
///
/// Only generated code calls it, with a number that lies within the file.
#[inline(never)]
pub fn is_on(mutant: usize) -> bool {
    let switches = SWITCHES.load(Relaxed);
    if switches.is_null() {
        return false;
    }
    // SAFETY: the file has a byte for each mutant, and is never unmapped.
    let switch = unsafe { &*switches.add(mutant) };
    let state = switch.load(Relaxed);
    if state == WATCHED {
        switch.store(OFF, Relaxed);
    }
    state == ON
}

/// Gives one type to a function's own iterator and a mutant's.
#[derive(Clone)]
pub enum Either<A: Iterator, B: Iterator<Item = A::Item>> {
    /// The function's own.
    Original(A),
    /// The mutant's.
    Mutated(B),
}

impl<A: Iterator, B: Iterator<Item = A::Item>> Iterator for Either<A, B> {
    type Item = A::Item;

    fn next(&mut self) -> Option<A::Item> {
        match self {
            Self::Original(items) => items.next(),
            Self::Mutated(items) => items.next(),
        }
    }
}
