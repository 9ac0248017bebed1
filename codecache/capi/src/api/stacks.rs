//! Fibers. Register each one's stack, and report its switches: with exuvia_mount if it comes back to its resumer, or
//! else with exuvia_before_switch. A stack is used by one thread at a time.

use super::caches::exuvia_cache;
use super::prelude::*;
use super::threads::exuvia_work_fn;
use codecache::CodeCache;
use stackwalk::internal::{Running, Spilled, try_after_switch, try_before_switch};
use stackwalk::{Outgoing, Stack, StackAddr, StackBounds};
use std::ptr;

/// The registration of a fiber's stack. Once its frames have gone, it can serve another fiber.
pub struct exuvia_stack(
    Stack,
    #[expect(dead_code, reason = "it keeps the frames' code mapped")] CodeCache,
);

impl Object for exuvia_stack {
    const KIND: Kind = Kind::Stack;
}

/// Switches to a fiber, and once that has come back says whether it has ended. If it parked without exuvia_suspend, set
/// `*stack_pointer` to where the switch pushed its registers, as Boost.Context's fcontext_t says.
pub type exuvia_resume_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, stack_pointer: *mut *mut c_void) -> bool>;

/// Registers the `size` bytes at `memory`, which no other stack has, before a fiber first runs there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_stack_new(
    cache: Handle<exuvia_cache>,
    memory: *mut c_void,
    size: size_t,
    stack: Out<Handle<exuvia_stack>>,
) -> exuvia_status {
    let make = || {
        required(!memory.is_null(), "the stack's memory")?;
        let low = memory.expose_provenance();
        let high = low.checked_add(size).map(|end| end & !7).filter(|&high| high > low);
        let high =
            high.ok_or_else(|| bad_argument(format_args!("a stack cannot have {size} bytes")))?;
        let bounds = StackBounds { low: StackAddr(low), high: StackAddr(high) };
        let cache = CodeCache::clone(&cache.get()?.cache);
        // SAFETY: the header asks that it is freed before its memory.
        Ok(exuvia_stack(unsafe { cache.registry().register_stack(bounds) }?, cache))
    };
    guard(|| stack.make(make))
}

fn check_unmounted(stack: Handle<exuvia_stack>) -> Result {
    if stack.get()?.0.is_mounted() { Err("the stack is mounted".into()) } else { Ok(()) }
}

/// Gives up any frames that are parked on it, and unregisters it. Call it before freeing the memory.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_stack_free(stack: Handle<exuvia_stack>) -> exuvia_status {
    guard(
        || {
            if stack.is_null() {
                Ok(())
            } else {
                check_unmounted(stack).and_then(|()| stack.free())
            }
        },
    )
}

/// Gives up the frames that are parked on it. The next switch to it starts a new fiber.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_stack_discard_frames(stack: Handle<exuvia_stack>) -> exuvia_status {
    hot_guard(|| {
        check_unmounted(stack).and_then(|()| stack.get_mut()).map(|it| it.0.discard_frames())
    })
}

/// Gives the number by which scans and exuvia_retained name it. That changes when its frames go.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_stack_id(stack: Handle<exuvia_stack>, id: Out<u64>) -> exuvia_status {
    hot_guard(|| stack.get().map(|it| id.set(it.0.id().to_bits())))
}

/// Mounts `stack` on this running thread, calls `resume`, and unmounts it. `resume` does nothing but switch. Mounts
/// nest, any thread may make the next, and each end is a safepoint. It aborts if a fiber parks and says nowhere how.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_mount(
    stack: Handle<exuvia_stack>,
    resume: exuvia_resume_fn,
    data: *mut c_void,
) -> exuvia_status {
    hot_guard(|| {
        let (resume, mut sp) = (given(resume, "the function")?, ptr::null_mut());
        // SAFETY: the header asks the same.
        let mounted = unsafe { Running::here()?.mount(&stack.get()?.0) }?;
        if in_host(|| resume(data, &mut sp)) {
            mounted.finish();
        } else if !sp.is_null() {
            // SAFETY: the switch has said so.
            unsafe { mounted.unmount_at(StackAddr(sp.addr())) };
        } else if mounted.has_suspended() {
            mounted.unmount();
        } else {
            eprintln!(
                "exuvia: a fiber has parked outside `exuvia_suspend`, so nobody knows where its frames end"
            );
            std::process::abort();
        }
        Ok(())
    })
}

/// Inside a mounted fiber: calls `switch_away`, which does nothing but switch back to the resumer. It returns once the
/// fiber has been mounted again.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_suspend(switch_away: exuvia_work_fn, data: *mut c_void) -> exuvia_status {
    hot_guard(|| {
        let switch_away = given(switch_away, "the function")?;
        Ok(Running::suspending(true, || in_host(|| switch_away(data)))?)
    })
}

/// Says that this thread is about to leave the stack that it is on; for good, if `ends`. It is a safepoint. Until
/// exuvia_after_switch the thread only switches, and the frames that return meanwhile take at most 1 KiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_before_switch(
    cache: Handle<exuvia_cache>,
    ends: bool,
) -> exuvia_status {
    Spilled::during(|spilled| {
        let outgoing = if ends { Outgoing::Ends } else { Outgoing::Parks };
        hot_guard(|| {
            // SAFETY: the header asks the same.
            Ok(unsafe { try_before_switch(cache.get()?.cache.registry(), spilled, outgoing) }?)
        })
    })
}

/// Says where the thread has arrived: on `stack`, or with null on its own. A new fiber begins with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_after_switch(
    cache: Handle<exuvia_cache>,
    stack: Handle<exuvia_stack>,
) -> exuvia_status {
    hot_guard(|| {
        let incoming = if stack.is_null() { None } else { Some(&stack.get()?.0) };
        // SAFETY: the header asks the same.
        Ok(unsafe { try_after_switch(cache.get()?.cache.registry(), incoming) }?)
    })
}
