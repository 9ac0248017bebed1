//! A function has a global folded into it. The global changes while coroutines are parked inside, so the
//! function is invalidated and freed, and their frames go on in an interpreter.

#![allow(clippy::useless_conversion, reason = "`dynasm!` converts each register number")]

use std::error::Error;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use codecache::stackwalk::{Anchor, ReturnAddr, StackAddr};
use codecache::{Carrier, CodeAddr, CodeCache, Config, Entry, Landing, Walker};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use dynasmrt::{DynasmApi, SimpleAssembler, dynasm};

/// The source is `fn price(count) { let fee = wait(); count * RATE + fee }`.
type Price = extern "C" fn(*const Suspender<u64, u64>, u64) -> u64;

static RATE: AtomicU32 = AtomicU32::new(3);

static CACHE: LazyLock<CodeCache> = LazyLock::new(|| {
    let mut config = Config::default();
    config.walker = Walker::Precise;
    CodeCache::new(config).expect("there is room for a cache")
});

/// The word that the compiler gives for the call of `wait`. A real one would point at a table of variables.
const AFTER_WAIT: u64 = 1;

/// The registers of the first three arguments.
#[cfg(target_arch = "x86_64")]
const ARG: [u8; 3] = if cfg!(windows) { [1, 2, 8] } else { [7, 6, 2] };

/// Gives the code, and the offset that its call returns to. It keeps `count` just beneath its frame pointer.
fn compile(exit: CodeAddr, rate: u32) -> (Vec<u8>, usize) {
    let mut code = SimpleAssembler::new();
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64
        ; push rbp; mov rbp, rsp; push Rq(ARG[1]); push rax; mov rax, QWORD exit.0 as i64; call rax);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; stp x29, x30, [sp, -16]!; mov x29, sp; stp x1, x1, [sp, -16]!;; call(&mut code, exit.0));
    let site = code.offset().0;
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64; imul rcx, [rbp - 8], rate as i32; add rax, rcx; leave; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; ldur x1, [x29, -8]; movz x2, rate; madd x0, x1, x2, x0
        ; mov sp, x29; ldp x29, x30, [sp], 16; ret);
    (code.finalize(), site)
}

/// The way out of compiled code: it makes a frame record, and gives that to `wait`.
fn exit_stub() -> Vec<u8> {
    let mut code = SimpleAssembler::new();
    let wait = wait as *const () as usize;
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64
        ; push rbp; mov rbp, rsp; sub rsp, 32
        ; mov Rq(ARG[1]), rbp; mov rax, QWORD wait as i64; call rax
        ; leave; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; stp x29, x30, [sp, -16]!; mov x29, sp
        ; mov x1, x29;; call(&mut code, wait)
        ; ldp x29, x30, [sp], 16; ret);
    code.finalize()
}

/// Calls `interpret(the call's result, count, its own return address)`, and leaves the frame of `price`.
fn landing() -> Vec<u8> {
    let mut code = SimpleAssembler::new();
    let interpret = interpret as *const () as usize;
    #[cfg(target_arch = "x86_64")]
    dynasm!(code; .arch x64
        ; mov Rq(ARG[0]), rax; mov Rq(ARG[1]), [rbp - 8]; mov Rq(ARG[2]), [rsp]
        ; sub rsp, 40; mov rax, QWORD interpret as i64; call rax
        ; leave; ret);
    #[cfg(target_arch = "aarch64")]
    dynasm!(code; .arch aarch64
        ; ldur x1, [x29, -8]; mov x2, x30;; call(&mut code, interpret)
        ; mov sp, x29; ldp x29, x30, [sp], 16; ret);
    code.finalize()
}

#[cfg(target_arch = "aarch64")]
fn call(code: &mut SimpleAssembler, target: usize) {
    let part = |shift: u32| u32::from((target >> shift) as u16);
    dynasm!(code; .arch aarch64
        ; movz x9, part(0); movk x9, part(16), lsl 16; movk x9, part(32), lsl 32; movk x9, part(48), lsl 48
        ; blr x9);
}

/// Parks the coroutine. `record` holds the frame pointer of `price`, and then the address to return to.
extern "C" fn wait(suspender: &Suspender<u64, u64>, record: *const StackAddr) -> u64 {
    // SAFETY: the stub has just made that record.
    let anchor = Anchor::exit_through(unsafe { *record }, StackAddr(record.addr() + 8));
    // SAFETY: the anchor describes our caller, lies on this stack, and stays put until it is popped.
    unsafe { suspender.anchors().push(&anchor) };
    let fee = suspender.suspend(0);
    // SAFETY: it was pushed above.
    unsafe { suspender.anchors().pop(&anchor) };
    fee
}

extern "C" fn interpret(fee: u64, count: u64, pad: ReturnAddr) -> u64 {
    // SAFETY: there has been no safepoint since the landing was called.
    let landed = unsafe { CACHE.landed(pad) }.expect("only a pad calls the landing");
    assert_eq!(landed.data, AFTER_WAIT);
    count * u64::from(RATE.load(Relaxed)) + fee
}

/// Publishes code that lives as long as the result.
fn stub(code: &[u8]) -> Result<(Entry, CodeAddr), Box<dyn Error>> {
    let (entry, mut region) = (CACHE.entry(), CACHE.reserve(code.len(), 16)?);
    region.write(0, code)?;
    let address = region.address();
    // SAFETY: the entry has no type, and only `price` leads to the code.
    unsafe { CACHE.publish(&entry, region) }?;
    Ok((entry, address))
}

fn main() -> Result<(), Box<dyn Error>> {
    let ((_exit, exit), (_landing, landing)) = (stub(&exit_stub())?, stub(&landing())?);
    let price = CACHE.entry::<Price>();
    let optimise = || {
        let (code, site) = compile(exit, RATE.load(Relaxed));
        let mut region = CACHE.reserve(code.len(), 16)?;
        region.write(0, &code)?;
        let mut landing = Landing::new(landing);
        landing.site(site, AFTER_WAIT);
        region.land_at(landing)?;
        // SAFETY: the code has the entry's type, and the landing can finish its frame.
        unsafe { CACHE.publish(&price, region) }
    };

    optimise()?;
    let first_address = price.cell().load();
    // SAFETY: no continuation here borrows a thread-local.
    let stacks = unsafe { StackPool::new(CACHE.registry(), StackConfig::default()) }?;
    let mut parked = Vec::new();
    for count in 0..100 {
        let price = price.clone();
        let mut call = Continuation::new(&stacks, move |suspender, _| {
            let carrier = Carrier::current().expect("continuations run on a carrier");
            price.call(carrier, (suspender, count)).expect("the function is compiled")
        })?;
        assert_eq!(CACHE.attach(|carrier| call.resume(carrier, 0))?, Resumed::Suspended(0));
        parked.push(call);
    }
    CACHE.reclaim()?;

    RATE.store(5, Relaxed);
    price.invalidate()?;
    assert_eq!(CACHE.reclaim()?.freed, 1, "it goes, with a hundred frames in it");
    optimise()?;
    assert_eq!(price.cell().load(), first_address, "and its memory is used again");

    for (count, mut call) in (0..).zip(parked) {
        let result = CACHE.attach(|carrier| call.resume(carrier, 7))?;
        assert_eq!(result, Resumed::Returned(count * 5 + 7));
    }
    CACHE.reclaim()?;
    assert_eq!(CACHE.stats().pad_bytes, 0, "the pads go with the last frame");
    println!("100 frames went on at the new rate");
    Ok(())
}
