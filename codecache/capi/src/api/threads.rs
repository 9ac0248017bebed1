//! Threads. A thread runs compiled code only while it is attached to the cache and not blocked, and must then reach a
//! safepoint now and then.

use super::caches::exuvia_cache;
use super::prelude::*;
use crate::failure::open_guard;
use stackwalk::Carrier;
use stackwalk::internal::{Misuse, Running, Scope, Spilled, try_detach_thread};
use std::mem::MaybeUninit;

/// What exuvia_leave undoes. It is a local variable of the function that leaves it, needs no initialiser, and is not
/// copied or moved. Scopes and anchors nest. Frames that return while it is open, such as a wrapper's or a
/// constructor's, take at most 1 KiB. A thread may exit, be cancelled or longjmp while it is open.
/// If it exits, the cache forgets it, and the frames of any fibers that it had mounted. A function that has a scope cannot
/// use SafeStack.
///
/// Blocking copies the callee-saved registers into the scope, with up to about 1 KiB of the frames that lie between the
/// scope and the call. So it is cheapest in a function that has no other large local. A collector's conservative scan may
/// miss a reference that a blocked function moves about beyond that copy.
#[repr(C)]
pub struct exuvia_scope {
    pub opaque: [u64; 216],
}

const _: () = assert!(
    size_of::<Scope>() <= size_of::<exuvia_scope>() && align_of::<Scope>() <= align_of::<u64>()
);

/// Work of yours.
pub type exuvia_work_fn = Option<extern "C-unwind" fn(data: *mut c_void)>;

/// A safepoint is wanted while the byte of exuvia_poll_word has any of these bits.
pub const EXUVIA_POLL_MASK: u8 = 7;

const _: () = assert!(EXUVIA_POLL_MASK == stackwalk::POLL_MASK);

/// Attaches this thread until exuvia_leave. It nests, and inside exuvia_block it is an upcall. It fails on a fiber that
/// has not been registered: use exuvia_attach there.
/// It takes in the thread's whole stack, so a stale address in an older frame can keep a body. exuvia_attach takes in only
/// the frames of its callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_enter(
    cache: Handle<exuvia_cache>,
    scope: *mut exuvia_scope,
) -> exuvia_status {
    Spilled::during(|spilled| {
        hot_guard(|| {
            let cache = &cache.get()?.cache;
            required(!scope.is_null(), "the scope")?;
            // SAFETY: the header asks the same of a scope, which has room.
            unsafe { Scope::enter(scope.cast(), cache.registry(), spilled) }?;
            // The code stays mapped, should C free every handle meanwhile.
            Ok(Running::here().map(|running| running.keep(cache))?)
        })
    })
}

/// Lets cycles go on without this thread until exuvia_leave: for a wait, or for native code that may take long. Until
/// then it runs no compiled code. On a thread that is not running in a cache, the pair does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_block(scope: *mut exuvia_scope) -> exuvia_status {
    Spilled::during(|spilled| {
        hot_guard(|| {
            required(!scope.is_null(), "the scope")?;
            // SAFETY: the header asks the same of a scope, which has room.
            Ok(unsafe { Scope::block(scope.cast(), spilled) }?)
        })
    })
}

/// Ends an exuvia_enter or exuvia_block of this stack, with any younger scopes and anchors that a longjmp or an exception
/// has left behind. Waking may wait for a stopped world.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_leave(scope: *mut exuvia_scope) -> exuvia_status {
    hot_guard(|| {
        required(!scope.is_null(), "the scope")?;
        // SAFETY: a scope has room.
        Ok(unsafe { Scope::leave(scope.cast()) }?)
    })
}

/// Calls `work(data)` with this thread attached. It works on any stack. A fiber that was never registered may switch
/// away, and go on on any thread, inside exuvia_block and nowhere else.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_attach(
    cache: Handle<exuvia_cache>,
    work: exuvia_work_fn,
    data: *mut c_void,
) -> exuvia_status {
    open_guard(|| {
        let (work, cache) = (given(work, "the function")?, &cache.get()?.cache);
        Ok(cache.attach(|_| {
            // `work` may free the handle.
            Running::here().inspect(|running| running.keep(cache)).expect("it has attached");
            in_host(|| work(data));
            if let Err(why) = Running::here() {
                eprintln!("exuvia: the callback of `exuvia_attach` has returned, but {why}");
                std::process::abort();
            }
        })?)
    })
}

/// Calls `work(data)` between exuvia_block and exuvia_leave, for a language that cannot put a scope on its stack.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_blocking(work: exuvia_work_fn, data: *mut c_void) -> exuvia_status {
    open_guard(|| {
        let (work, mut scope) = (given(work, "the function")?, MaybeUninit::<Scope>::uninit());
        // SAFETY: the scope stays in this frame.
        Spilled::during(|spilled| unsafe { Scope::block(scope.as_mut_ptr(), spilled) })?;
        in_host(|| work(data));
        // SAFETY: as above.
        Ok(unsafe { Scope::leave(scope.as_mut_ptr()) }?)
    })
}

/// Keeps this thread known to the cache until exuvia_detach_thread or its exit, for a pool's start hook. No cycle
/// waits for it outside exuvia_enter, which then takes no lock. It may report switches.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_attach_thread(cache: Handle<exuvia_cache>) -> exuvia_status {
    guard(|| Ok(cache.get()?.cache.registry().attach_thread()?))
}

/// Undoes one exuvia_attach_thread.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_detach_thread(cache: Handle<exuvia_cache>) -> exuvia_status {
    guard(|| {
        let was_attached = try_detach_thread(cache.get()?.cache.registry())?;
        Ok(was_attached.then_some(()).ok_or("this thread has not been attached to stay")?)
    })
}

fn carrier() -> std::result::Result<Carrier, Misuse> {
    Carrier::current().ok_or("this thread is not attached")
}

/// Answers a cycle, if one is waiting for this thread. Machine code may call it as it would any C function; with
/// the precise walker, only through one that pushes an anchor. In an executable for Linux, C tests for a cycle inline.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_safepoint() -> exuvia_status {
    hot_guard(|| Ok(carrier().map(Carrier::safepoint)?))
}

/// Gives the byte that machine code tests against EXUVIA_POLL_MASK. It is this thread's, so fetch it again after each
/// exuvia_enter, and after anything that may have moved the caller to another thread.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_poll_word(word: Out<*const u8>) -> exuvia_status {
    hot_guard(|| Ok(carrier().map(|carrier| word.set(carrier.poll_word()))?))
}
