//! Compiles a function once, and forks workers that each call it and then replace it with their own.

#![cfg_attr(windows, allow(dead_code, unused_imports))]

use codecache::{CodeCache, Config, Entry, Error};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

type Function = Entry<extern "C" fn() -> u32>;

const WARMED: u32 = 100;

/// Makes `function` return `value`.
fn define(cache: &CodeCache, function: &Function, value: u32) -> Result<(), Error> {
    let mut code = SimpleAssembler::new();
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64; mov eax, value as i32; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64; movz w0, value; ret);
    let code = code.finalize();
    let mut region = cache.reserve(code.len(), 16)?;
    region.write(0, &code)?;
    // SAFETY: the code is a complete function of the entry's type.
    unsafe { cache.publish(function, region) }.map(drop)
}

#[cfg(unix)]
fn main() -> Result<(), Error> {
    let cache = CodeCache::new(Config::default())?;
    let function: Function = cache.entry();
    let call = || cache.attach(|carrier| function.call(carrier, ()));
    define(&cache, &function, WARMED)?;

    for worker in 1..=3 {
        // SAFETY: the program has one thread.
        let child = unsafe { libc::fork() };
        if child == 0 {
            assert_eq!(call()?, Some(WARMED));
            define(&cache, &function, worker)?;
            assert_eq!((cache.reclaim()?.freed, call()?), (1, Some(worker)));
            return Ok(());
        }
        let mut status = -1;
        // SAFETY: the child is ours.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }
    assert_eq!(call()?, Some(WARMED));
    println!("three workers each freed the warmed function, and the parent still has it");
    Ok(())
}

#[cfg(windows)]
fn main() {
    println!("skipped: Windows has no fork");
}
