//! Entries and pins. An entry is the way to a function's current body.

use super::caches::{Owner, exuvia_cache};
use super::prelude::*;
use codecache::{Entry, Pin};
use stackwalk::internal::note_loaded;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

/// The cell that callers load to reach a function.
pub struct exuvia_entry {
    pub(super) entry: Entry,
    pub(super) owner: Owner,
    route: [usize; 4],
}

impl exuvia_entry {
    /// Only C reads that field.
    pub(crate) const ROUTE_OFFSET: usize = std::mem::offset_of!(Self, route);
}

/// Keeps one body from being freed, retired or not. It belongs to no thread or stack.
pub struct exuvia_pin(Pin);

impl Object for exuvia_entry {
    const KIND: Kind = Kind::Entry;
}

impl Object for exuvia_pin {
    const KIND: Kind = Kind::Pin;
}

/// Makes an entry with no body.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_new(
    cache: Handle<exuvia_cache>,
    entry: Out<Handle<exuvia_entry>>,
) -> exuvia_status {
    let make = |it: &exuvia_cache| {
        let entry = it.cache.entry();
        exuvia_entry { route: entry.route(), entry, owner: Owner::of(&it.cache) }
    };
    guard(|| entry.make(|| cache.get().map(make)))
}

/// Frees the entry, and retires its body.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_free(entry: Handle<exuvia_entry>) -> exuvia_status {
    guard(|| entry.free())
}

/// Gives the address to call: the current body, revived if it was cold; or the fallback; or zero. The thread is
/// running in the entry's cache, and makes the call before its next safepoint, block or switch.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_load(
    entry: Handle<exuvia_entry>,
    address: Out<usize>,
) -> exuvia_status {
    hot_guard(|| {
        let (running, target) = entry.get()?.entry.checked_target()?;
        address.set(target.map_or(0, |it| running.note_loaded(it).0));
        Ok(())
    })
}

/// Gives the word that machine code and exuvia_cell_load read. It is there while the entry lives.
/// On aarch64, load it with `ldar` if you rely on the order in which a batch changes its entries.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_cell(
    entry: Handle<exuvia_entry>,
    cell: Out<*const usize>,
) -> exuvia_status {
    hot_guard(|| entry.get().map(|it| cell.set(it.entry.cell().address())))
}

/// Reads a cell as machine code does. Call what it gives as you would the result of exuvia_entry_load, which also checks
/// the thread and revives a cold body.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_cell_load(cell: *const usize) -> usize {
    let _ours = tsan::InLibrary::running();
    // SAFETY: the header asks for the cell of an entry that lives. Pairs with the Releases of publishing.
    note_loaded(CodeAddr(unsafe { AtomicUsize::from_ptr(cell.cast_mut()) }.load(Acquire))).0
}

/// Gives the current body, if any, and how many of the entry's bodies have not been freed.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_body(
    entry: Handle<exuvia_entry>,
    body: Out<exuvia_body>,
    versions: Out<size_t>,
) -> exuvia_status {
    guard(|| {
        let entry = &entry.get()?.entry;
        body.set(exuvia_body::of(entry.body()));
        versions.set(entry.versions());
        Ok(())
    })
}

/// Unlinks the current body, if any, so that no new call reaches it.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_retire(
    entry: Handle<exuvia_entry>,
    retired: Out<exuvia_body>,
) -> exuvia_status {
    guard(|| entry.get().map(|it| retired.set(exuvia_body::of(it.entry.retire()))))
}

/// Unlinks `body` from its entry, and says whether it was current.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_retire(
    cache: Handle<exuvia_cache>,
    body: exuvia_body,
    was_current: Out<bool>,
) -> exuvia_status {
    guard(|| {
        was_current.set(cache.get()?.cache.retire(body.id()?));
        Ok(())
    })
}

/// Sets where the cell leads while there is no body, or the body is cold. `fallback` can be called as a body can, for
/// as long as the cell lives; or it is zero, and callers test for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn exuvia_entry_set_fallback(
    entry: Handle<exuvia_entry>,
    fallback: usize,
) -> exuvia_status {
    guard(|| {
        let entry = &entry.get()?.entry;
        tsan::publish_through(|| entry.cell().address());
        // SAFETY: the header asks the same.
        unsafe { entry.set_fallback(CodeAddr(fallback)) };
        Ok(())
    })
}

/// Lets a full cache retire this entry's bodies, coldest first. Callers that read the cell themselves then need a
/// fallback, which should try exuvia_entry_revive.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_set_evictable(
    entry: Handle<exuvia_entry>,
    evictable: bool,
) -> exuvia_status {
    guard(|| entry.get().map(|it| it.entry.set_evictable(evictable)))
}

/// Points the cell at the current body again, and gives its address as exuvia_entry_load does; or zero.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_revive(
    entry: Handle<exuvia_entry>,
    address: Out<usize>,
) -> exuvia_status {
    guard(|| entry.get().map(|it| address.set(it.entry.revive().map_or(0, |it| it.0))))
}

/// Pins a published body, or gives EXUVIA_FREED.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_pin_new(
    cache: Handle<exuvia_cache>,
    body: exuvia_body,
    pin: Out<Handle<exuvia_pin>>,
) -> exuvia_status {
    guard(|| pin.make(|| Ok(exuvia_pin(cache.get()?.cache.pin(body.id()?)?))))
}

/// Pins the current body, or gives EXUVIA_FREED if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_entry_pin(
    entry: Handle<exuvia_entry>,
    pin: Out<Handle<exuvia_pin>>,
) -> exuvia_status {
    let none = || fail(exuvia_status::EXUVIA_FREED, "the entry has no body");
    guard(|| pin.make(|| entry.get()?.entry.pin().map(exuvia_pin).ok_or_else(none)))
}

/// Gives the body and its first byte, which may be kept anywhere while the pin lives.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_pin_body(
    pin: Handle<exuvia_pin>,
    body: Out<exuvia_body>,
    address: Out<usize>,
) -> exuvia_status {
    hot_guard(|| {
        let exuvia_pin(pin) = pin.get()?;
        body.set(exuvia_body::of(pin.body()));
        address.set(pin.address().0);
        Ok(())
    })
}

/// Lets go of the body. A call that was made under the pin may go on.
#[unsafe(no_mangle)]
pub extern "C" fn exuvia_pin_free(pin: Handle<exuvia_pin>) -> exuvia_status {
    guard(|| pin.free())
}
