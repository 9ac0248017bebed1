//! Regions: reserve one, write it, and publish it. A region is used by one thread at a time.

use super::caches::{Owner, exuvia_cache};
use super::entries::exuvia_entry;
use super::prelude::*;
use codecache::{CodeCache, Region};

/// Room for one body, at its final address.
pub struct exuvia_region {
    pub(super) region: Region,
    pub(super) owner: Owner,
    length: usize,
    /// Set while a batch is being checked.
    is_listed: bool,
}

impl exuvia_region {
    pub(super) fn new(region: Region, cache: &CodeCache, length: usize) -> Self {
        Self { region, owner: Owner::of(cache), length, is_listed: false }
    }
}

impl Object for exuvia_region {
    const KIND: Kind = Kind::Region;
}

/// Releases your data, on any thread, outside every lock of the cache.
pub type exuvia_drop_fn = Option<extern "C-unwind" fn(data: *mut c_void)>;

pub(super) struct Attachment(pub(super) Data, pub(super) exuvia_drop_fn);

impl Drop for Attachment {
    fn drop(&mut self) {
        self.1.inspect(|drop| tsan::releasing(|| drop(self.0.get())));
    }
}

/// Reserves `length` bytes, aligned to `alignment`: a power of two up to 4096. It is a safepoint. If there is no room
/// it runs cycles and evicts, and then gives EXUVIA_FULL.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_reserve(
    cache: Handle<exuvia_cache>,
    length: size_t,
    alignment: size_t,
    region: Out<Handle<exuvia_region>>,
) -> exuvia_status {
    let make = || {
        let cache = &cache.get()?.cache;
        Ok(exuvia_region::new(cache.reserve(length, alignment)?, cache, length))
    };
    guard(|| region.make(make))
}

/// Gives back the room of a region that will not be finished or published.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_free(region: Handle<exuvia_region>) -> exuvia_status {
    guard(|| region.free())
}

/// Gives the name that the body will have, and the address at which it will run.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_body(
    region: Handle<exuvia_region>,
    body: Out<exuvia_body>,
    address: Out<usize>,
) -> exuvia_status {
    guard(|| {
        let region = &region.get()?.region;
        body.set(exuvia_body::of(region.body()));
        address.set(region.address().0);
        Ok(())
    })
}

/// Copies `length` bytes to `offset` bytes past the region's start.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_region_write(
    region: Handle<exuvia_region>,
    offset: size_t,
    bytes: *const c_void,
    length: size_t,
) -> exuvia_status {
    guard(|| {
        let exuvia_region { region, length: room, .. } = region.get_mut()?;
        if offset.checked_add(length).is_none_or(|end| end > *room) {
            let why =
                format_args!("{length} bytes at offset {offset} do not fit a region of {room}");
            return Err(bad_argument(why));
        }
        // SAFETY: the header asks for that many bytes.
        Ok(region.write(offset, unsafe { list(bytes.cast(), length, "the code") }?)?)
    })
}

/// Lends the region's bytes to an assembler, until it is published or freed. They are a second view: the code runs at
/// the address that exuvia_region_body gives.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_bytes(
    region: Handle<exuvia_region>,
    bytes: Out<*mut u8>,
) -> exuvia_status {
    guard(|| {
        bytes.set(region.get_mut()?.region.bytes_mut()?.as_mut_ptr());
        Ok(())
    })
}

/// Keeps only the first `length` bytes, which must hold all that has been declared.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_truncate(
    region: Handle<exuvia_region>,
    length: size_t,
) -> exuvia_status {
    guard(|| {
        let region = region.get_mut()?;
        let (least, most) = (region.region.declared_len(), region.length);
        if !(least..=most).contains(&length) {
            let why =
                format_args!("this region can have from {least} to {most} bytes, not {length}");
            return Err(bad_argument(why));
        }
        region.region.truncate(length);
        region.length = length;
        Ok(())
    })
}

/// Calls `drop(data)` once the body or the region has been freed; but not if this call fails.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_attach(
    region: Handle<exuvia_region>,
    drop: exuvia_drop_fn,
    data: *mut c_void,
) -> exuvia_status {
    guard(|| region.get_mut().map(|it| it.region.attach(Attachment(Data::new(data), drop))))
}

/// Sets the word that exuvia_lookup gives with the body.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_tag(region: Handle<exuvia_region>, tag: u64) -> exuvia_status {
    guard(|| region.get_mut().map(|it| it.region.tag(tag)))
}

/// Gives the body a copy of `symbol`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_region_describe(
    region: Handle<exuvia_region>,
    symbol: Option<&exuvia_symbol>,
) -> exuvia_status {
    guard(|| {
        // SAFETY: the header asks for pointers that lead to what the fields say.
        region.get_mut()?.region.describe(unsafe { given(symbol, "the symbol")?.copy() }?);
        Ok(())
    })
}

/// Declares a direct call of `callee`, which then lives as long as this body, and gives the address to call.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_calls(
    region: Handle<exuvia_region>,
    callee: exuvia_body,
    address: Out<usize>,
) -> exuvia_status {
    guard(|| {
        address.set(region.get_mut()?.region.calls(callee.id()?)?.0);
        Ok(())
    })
}

/// Declares that the body loads and calls the cell of `entry`, which then lives as long as it does, and gives that cell.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_region_calls_through(
    region: Handle<exuvia_region>,
    entry: Handle<exuvia_entry>,
    cell: Out<*const usize>,
) -> exuvia_status {
    guard(|| {
        let (region, entry) = (region.get_mut()?, entry.get()?);
        region.owner.check(entry.owner, "the entry")?;
        cell.set(region.region.calls_through(&entry.entry));
        Ok(())
    })
}

/// Makes `region` the body of `entry`, and retires the one before. By this you promise to keep the contract in
/// docs/choosing.md. It frees the region's handle, unless it gives EXUVIA_BAD_HANDLE or EXUVIA_BAD_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_publish(
    cache: Handle<exuvia_cache>,
    entry: Handle<exuvia_entry>,
    region: Handle<exuvia_region>,
) -> exuvia_status {
    // SAFETY: there is one of each, and the contracts are the same.
    unsafe { exuvia_publish_batch(cache, &entry, &region, 1) }
}

/// The same for `count` regions, for the price of one system call: all of them, or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_publish_batch(
    cache: Handle<exuvia_cache>,
    entries: *const Handle<exuvia_entry>,
    regions: *const Handle<exuvia_region>,
    count: size_t,
) -> exuvia_status {
    guard(|| {
        let cache = &cache.get()?.cache;
        // SAFETY: the header asks for that many of each.
        let (entries, regions) = unsafe {
            (
                list(entries, count, "the list of entries")?,
                list(regions, count, "the list of regions")?,
            )
        };
        check_batch(Owner::of(cache), entries, regions)?;
        let mut batch = cache.batch();
        for (entry, region) in entries.iter().zip(regions) {
            let entry = &entry.get()?.entry;
            tsan::publish_through(|| entry.cell().address());
            // SAFETY: the header asks for the same contract.
            unsafe { batch.add(entry, region.take()?.region) };
        }
        Ok(batch.publish()?)
    })
}

fn check_batch(
    owner: Owner,
    entries: &[Handle<exuvia_entry>],
    regions: &[Handle<exuvia_region>],
) -> Result {
    entries.iter().try_for_each(|entry| owner.check(entry.get()?.owner, "an entry"))?;
    let mut listed = 0;
    let checked = regions.iter().try_for_each(|region| {
        let region = region.get_mut()?;
        owner.check(region.owner, "a region")?;
        if std::mem::replace(&mut region.is_listed, true) {
            return Err(fail(exuvia_status::EXUVIA_BAD_HANDLE, "a region is in the batch twice"));
        }
        listed += 1;
        Ok(())
    });
    if checked.is_err() {
        regions[..listed].iter().flat_map(|it| it.get_mut()).for_each(|it| it.is_listed = false);
    }
    checked
}
