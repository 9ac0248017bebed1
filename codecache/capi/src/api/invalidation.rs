//! Invalidation: freeing a body under its frames, which go on at a landing of yours. It needs EXUVIA_WALKER_PRECISE and
//! exuvia_region_write_exit. docs/deoptimising.md says what a landing does.

use super::caches::exuvia_cache;
use super::entries::exuvia_entry;
use super::prelude::*;
use super::regions::{Attachment, exuvia_drop_fn, exuvia_region};
use codecache::{Landed, LandedFrame, Landing, Register};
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

impl From<Landed> for exuvia_landed {
    fn from(Landed { body, tag, offset, data, .. }: Landed) -> Self {
        let site = exuvia_landing_site { return_offset: offset, data };
        Self { body: exuvia_body::of(body), tag, site }
    }
}

/// A frame that has reached its handler. Registers are indexed by the numbers that instructions encode them with, and are
/// as the callee left them. The frame's caller gets them, so put the result there.
#[repr(C)]
pub struct exuvia_landed_frame {
    pub landed: exuvia_landed,
    /// The frame is intact until the handler returns.
    pub frame_pointer: usize,
    pub integers: *mut u64,
    /// Two words for each register, the low one first.
    pub vectors: *mut u64,
}

/// Finishes the work of a frame, which is anchored meanwhile. It may reach safepoints, park, call compiled code and throw.
pub type exuvia_handler_fn =
    Option<extern "C-unwind" fn(data: *mut c_void, frame: &exuvia_landed_frame)>;

/// A register that a body's prologue saves, `offset` bytes from the frame pointer.
#[repr(C)]
pub struct exuvia_saved_register {
    pub number: u8,
    pub is_vector: bool,
    pub offset: i32,
}

/// A landing that needs no assembly. It calls `handler`, restores the saved registers, and returns to the body's caller
/// through the frame record, which must be the first thing that the prologue pushes.
#[repr(C)]
pub struct exuvia_landing {
    pub handler: exuvia_handler_fn,
    pub data: *mut c_void,
    /// Unless it is null, it is given `data` once the body and its last frame have gone.
    pub drop: exuvia_drop_fn,
    pub sites: *const exuvia_landing_site,
    pub site_count: size_t,
    pub saved: *const exuvia_saved_register,
    pub saved_count: size_t,
    /// Hides the frame from walks and scans while the handler runs.
    pub replaces_frame: bool,
}

/// Says how this body's frames go on once it is invalidated. If this call fails, `drop` is not called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_region_set_landing(
    region: Handle<exuvia_region>,
    landing: Option<&exuvia_landing>,
) -> exuvia_status {
    guard(|| {
        let given = landing.ok_or_else(|| bad_argument("the landing is null"))?;
        let handler = given.handler.ok_or_else(|| bad_argument("the handler is null"))?;
        let data = Data::new(given.data);
        let mut landing = Landing::calling(move |frame: &mut LandedFrame<'_>| {
            let frame = exuvia_landed_frame {
                landed: frame.landed.into(),
                frame_pointer: frame.frame_pointer.0,
                integers: frame.integers.as_mut_ptr(),
                vectors: frame.vectors.as_mut_ptr().cast(),
            };
            handler(data.get(), &frame);
        });
        // SAFETY: the header asks for that many.
        for saved in unsafe { list(given.saved, given.saved_count, "the list of registers") }? {
            let class = if saved.is_vector { Register::Vector } else { Register::Integer };
            landing.saves(class(saved.number), saved.offset);
        }
        if given.replaces_frame {
            landing.replaces_frame();
        }
        // SAFETY: the header asks for that many.
        let sites = unsafe { list(given.sites, given.site_count, "the list of sites") }?;
        land_at(region, landing, sites, given.drop, given.data)
    })
}

fn land_at(
    region: Handle<exuvia_region>,
    mut landing: Landing,
    sites: &[exuvia_landing_site],
    drop: exuvia_drop_fn,
    data: *mut c_void,
) -> Result {
    for site in sites {
        landing.site(site.return_offset, site.data);
    }
    let attachment = Arc::new(OnceLock::new());
    landing.attach(attachment.clone());
    region.get_mut()?.region.land_at(landing)?;
    attachment.get_or_init(|| Attachment(Data::new(data), drop));
    Ok(())
}

/// The same, with machine code of yours: frames in these `count` calls go on at `landing`. Unless it is null or this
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
        // SAFETY: the header asks for that many.
        let sites = unsafe { list(sites, count, "the list of sites") }?;
        land_at(region, Landing::new(CodeAddr(landing)), sites, drop, data)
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

/// The same for `count` bodies, for the price of one, and says how many had not been invalidated before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_invalidate_all(
    cache: Handle<exuvia_cache>,
    bodies: *const exuvia_body,
    count: size_t,
    new_count: Out<size_t>,
) -> exuvia_status {
    guard(|| {
        // SAFETY: the header asks for that many.
        let bodies = unsafe { list(bodies, count, "the list of bodies") }?;
        let bodies = bodies.iter().map(|body| body.id()).collect::<Result<Vec<_>>>()?;
        Ok(cache.get()?.cache.invalidate_all(&bodies).map(|it| new_count.set(it))?)
    })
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
/// Such a body has a frame in a call that its landing does not list or that cannot be diverted, or else a pin, a hold
/// or a direct caller has its address. It interrupts no thread.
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

/// Tells a landing in machine code where its frame came from, given its own return address. Call it before the landing's first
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
        landed.set(found.ok_or_else(refusal)?.into());
        Ok(())
    })
}
