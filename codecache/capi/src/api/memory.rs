//! Memory: ranges of your own that are freed once nothing uses them, writes to finished code, and data beside it.

use super::caches::exuvia_cache;
use super::prelude::*;
use super::regions::{Attachment, exuvia_drop_fn, exuvia_region};
use codecache::Rewrite;
use std::ptr::with_exposed_provenance;

/// Some bytes of finished code, open for writing.
pub struct exuvia_rewrite(Rewrite);

impl Object for exuvia_rewrite {
    const KIND: Kind = Kind::Rewrite;
}

/// It owns no memory, so the cache loses nothing by leaking it.
fn releasing(release: exuvia_drop_fn, data: *mut c_void) -> Result<impl FnOnce() + Send> {
    required(release.is_some(), "the function that releases the memory")?;
    let data = Data::new(data);
    Ok(move || drop(Attachment(data, release)))
}

/// Calls `release(data)` once no thread or fiber is in the `length` bytes at `memory`, can return there, or has a pointer
/// into them or just past them in its registers or on its stack; but not if this call fails. Call it in place of freeing
/// the memory, once nothing in your heap leads there. It may first release memory that earlier calls handed over. Bytes
/// that the cache has already, as after a second call for them, give EXUVIA_BAD_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_free_later(
    cache: Handle<exuvia_cache>,
    memory: *const c_void,
    length: size_t,
    release: exuvia_drop_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        Ok(cache
            .get()?
            .cache
            .free_later(memory.cast(), length, releasing(release, data)?)
            .map(drop)?)
    })
}

/// The first half of exuvia_free_later, for memory that is still in use. The second is exuvia_free, with the start of
/// the first range. The ranges live and die together, and `body` is that of the first. With a `symbol`, which may be null,
/// the first is readable code that debuggers and profilers are told of.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_adopt(
    cache: Handle<exuvia_cache>,
    ranges: *const exuvia_range,
    count: size_t,
    symbol: Option<&exuvia_symbol>,
    release: exuvia_drop_fn,
    data: *mut c_void,
    body: Out<exuvia_body>,
) -> exuvia_status {
    guard(|| {
        let cache = &cache.get()?.cache;
        let pointers =
            |it: &exuvia_range| with_exposed_provenance(it.start)..with_exposed_provenance(it.end);
        // SAFETY: the header asks for that many ranges, for a symbol whose pointers lead to what its fields say, and
        // for code to go with that.
        let adopted = unsafe {
            let ranges =
                Vec::from_iter(list(ranges, count, "the list of ranges")?.iter().map(pointers));
            cache.adopt(&ranges, symbol.map(|it| it.copy()).transpose()?, releasing(release, data)?)
        };
        body.set(exuvia_body::of(adopted?));
        Ok(())
    })
}

/// Opens `length` bytes of a finished or published body for writing, at `bytes`. That is where they were first written,
/// and `address` is either that place or where they run. No thread may run them meanwhile, unless the change is one aligned
/// store of a kind that the processor allows in running code.
/// An address that you write there keeps no body alive.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_rewrite_begin(
    cache: Handle<exuvia_cache>,
    address: usize,
    length: size_t,
    rewrite: Out<Handle<exuvia_rewrite>>,
    bytes: Out<*mut u8>,
) -> exuvia_status {
    let make = || {
        let rewrite = cache.get()?.cache.rewrite(address, length)?;
        bytes.set(rewrite.as_mut_ptr());
        Ok(exuvia_rewrite(rewrite))
    };
    guard(|| rewrite.make(make))
}

/// Once this has returned, every core runs the new bytes. It frees the handle, even if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_rewrite_end(rewrite: Handle<exuvia_rewrite>) -> exuvia_status {
    guard(|| Ok(rewrite.take()?.0.finish()?))
}

/// Gives `length` bytes of zeros that stay writable, within 2 GiB of all the cache's code. `alignment` is a power of two up
/// to 4096. They are freed with the body, after what is attached to it. If there is no room it runs a cycle, and then gives
/// EXUVIA_FULL.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_data(
    region: Handle<exuvia_region>,
    length: size_t,
    alignment: size_t,
    data: Out<*mut c_void>,
) -> exuvia_status {
    guard(|| {
        data.set(region.get_mut()?.region.data(length, alignment)?.as_ptr().cast());
        Ok(())
    })
}
