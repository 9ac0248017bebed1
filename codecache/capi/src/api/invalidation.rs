//! Invalidation: freeing a body under its frames, which go on at a landing of yours. It needs EXUVIA_WALKER_PRECISE and
//! exuvia_anchor_exit_through. docs/changing-code.md says what a landing does.

use super::caches::exuvia_cache;
use super::entries::exuvia_entry;
use super::prelude::*;
use super::regions::{Attachment, exuvia_drop_fn, exuvia_region};
use codecache::{Landed, Landing};
use stackwalk::ReturnAddr;
use std::sync::{Arc, OnceLock};

/// A call from which a frame can land.
#[repr(C)]
pub struct exuvia_landing_site {
    /// Where the call ends, from the body's start.
    pub return_offset: size_t,
    /// A word of yours.
    pub data: u64,
}

/// Where a frame that has landed came from.
#[repr(C)]
pub struct exuvia_landed {
    /// It may have been freed.
    pub body: exuvia_body,
    pub tag: u64,
    pub site: exuvia_landing_site,
}

/// Says that frames in these `count` calls go on at `landing` once the body is invalidated. Unless it is null or this
/// call fails, `drop(data)` is called once the body and its last frame have gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_region_land_at(
    region: Handle<exuvia_region>,
    landing: usize,
    sites: *const exuvia_landing_site,
    count: size_t,
    drop: exuvia_drop_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| {
        required(landing != 0, "the landing")?;
        let (mut landing, attachment) =
            (Landing::new(CodeAddr(landing)), Arc::new(OnceLock::new()));
        // SAFETY: the header asks for that many.
        for site in unsafe { list(sites, count, "the list of sites") }? {
            landing.site(site.return_offset, site.data);
        }
        landing.attach(attachment.clone());
        region.get_mut()?.region.land_at(landing)?;
        attachment.get_or_init(|| Attachment(Data::new(data), drop));
        Ok(())
    })
}

/// Retires `body` and diverts its frames, and says whether it had not been before. That holds at once for the caller's
/// stack, and for all others after exuvia_await_invalidations. It is a safepoint.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_invalidate(
    cache: Handle<exuvia_cache>,
    body: exuvia_body,
    is_new: Out<bool>,
) -> exuvia_status {
    guard(|| Ok(cache.get()?.cache.invalidate(body.id()?).map(|it| is_new.set(it))?))
}

/// The same for every body of `entry`, current or retired, and says how many there were.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_invalidate(
    entry: Handle<exuvia_entry>,
    count: Out<size_t>,
) -> exuvia_status {
    guard(|| Ok(entry.get()?.entry.invalidate().map(|it| count.set(it))?))
}

/// Waits until every earlier invalidation holds on every stack. It gives the number of invalidated bodies that can run
/// all the same, and the first `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_await_invalidations(
    cache: Handle<exuvia_cache>,
    runnable: *mut exuvia_body,
    capacity: size_t,
    count: Out<size_t>,
) -> exuvia_status {
    guard(|| {
        required(capacity == 0 || !runnable.is_null(), "the list of bodies")?;
        let bodies = cache.get()?.cache.await_invalidations()?;
        for (index, &body) in bodies.iter().enumerate().take(capacity) {
            // SAFETY: the header asks for that much room.
            unsafe { runnable.add(index).write(exuvia_body::of(body)) };
        }
        count.set(bodies.len());
        Ok(())
    })
}

/// Tells a landing where its frame came from, given its own return address. Call it before the landing's first
/// safepoint, or with an anchor for that address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_find_landed(
    cache: Handle<exuvia_cache>,
    return_address: usize,
    landed: Out<exuvia_landed>,
) -> exuvia_status {
    hot_guard(|| {
        // SAFETY: the header asks the same.
        let found = unsafe { cache.get()?.cache.landed(ReturnAddr(return_address)) };
        let refusal = || bad_argument(format_args!("no landing returns to {return_address:#x}"));
        let Landed { body, tag, offset, data, .. } = found.ok_or_else(refusal)?;
        let site = exuvia_landing_site { return_offset: offset, data };
        landed.set(exuvia_landed { body: exuvia_body::of(body), tag, site });
        Ok(())
    })
}
