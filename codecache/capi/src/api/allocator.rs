//! The allocator: functions that are called through plain pointers, and freed by their address.

use super::caches::exuvia_cache;
use super::prelude::*;
use super::regions::exuvia_region;

/// Copies in `length` bytes of code that work at any multiple of 16, and gives the address to cast to a function pointer.
/// It is exuvia_allocate and exuvia_finish in one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_add(
    cache: Handle<exuvia_cache>,
    code: *const c_void,
    length: size_t,
    function: Out<usize>,
) -> exuvia_status {
    guard(|| {
        // SAFETY: the header asks for that many bytes.
        let code = unsafe { list(code.cast(), length, "the code") }?;
        let mut region = cache.get()?.cache.allocate(length)?;
        region.write(0, code)?;
        // SAFETY: the header asks for the same duties.
        Ok(unsafe { region.finish() }.map(|address| function.set(address))?)
    })
}

/// Makes room for `length` bytes of code. Write them at `bytes`, assembled to run at `address`. This may first free
/// functions that nothing uses any more, and gives EXUVIA_FULL if there is still no room.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_allocate(
    cache: Handle<exuvia_cache>,
    length: size_t,
    region: Out<Handle<exuvia_region>>,
    bytes: Out<*mut u8>,
    address: Out<usize>,
) -> exuvia_status {
    let make = || {
        let cache = &cache.get()?.cache;
        let mut region = cache.allocate(length)?;
        bytes.set(region.bytes_mut()?.as_mut_ptr());
        address.set(region.address().0);
        Ok(exuvia_region::new(region, cache, length))
    };
    guard(|| region.make(make))
}

/// Makes the code callable, on every thread, and gives the address to cast to a function pointer. It frees the region's
/// handle, even if it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_finish(
    region: Handle<exuvia_region>,
    function: Out<usize>,
) -> exuvia_status {
    // SAFETY: the header asks for the same duties.
    guard(|| Ok(unsafe { region.take()?.region.finish() }.map(|address| function.set(address))?))
}

/// Frees the function that exuvia_add or exuvia_finish gave, or does nothing with zero. Calls that are under way go on: the memory is
/// reused only once no thread or fiber is in it, or can return to it.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_free(cache: Handle<exuvia_cache>, function: usize) -> exuvia_status {
    guard(|| match (&cache.get()?.cache, function) {
        (_, 0) => Ok(()),
        (cache, _) => Ok(cache.free(function)?),
    })
}

/// Says that the `size` bytes at `memory`, its lowest address, are a fiber's stack. They are private to the
/// process, and may include guard pages. The fiber's switches need no call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_add_fiber_stack(
    cache: Handle<exuvia_cache>,
    memory: *const c_void,
    size: size_t,
) -> exuvia_status {
    guard(|| {
        required(!memory.is_null(), "the stack's memory")?;
        if size == 0 || memory.addr().checked_add(size).is_none() {
            return Err(bad_argument(format_args!("a stack cannot have {size} bytes")));
        }
        // SAFETY: the header asks that it is removed before it is unmapped.
        Ok(unsafe { cache.get()?.cache.add_fiber_stack(memory.cast(), size) }?)
    })
}

/// Undoes exuvia_add_fiber_stack. Call it once the fiber will not run again, and before freeing the memory.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_remove_fiber_stack(
    cache: Handle<exuvia_cache>,
    memory: *const c_void,
) -> exuvia_status {
    guard(|| Ok(cache.get()?.cache.remove_fiber_stack(memory.cast())?))
}
