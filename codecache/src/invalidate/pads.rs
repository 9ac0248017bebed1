//! Making a body's pads, and finding the site of one.

use super::landing::Landed;
use crate::arch::{self, PAD_ENTRY, PAD_LEN};
use crate::body::{BodyId, Location};
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::sites::{Site, Sites};
use crate::space::GRANULE;
use crate::store::{Store, Written};
use crate::symbol::{LineRow, Symbol};
use crate::unwinder::PadRules;
use stackwalk::{Diversion, ReturnAddr};
use std::sync::Arc;

/// Says whether it has invalidated `body`. The caller keeps cycles, and other calls of this, from running.
pub(crate) fn invalidate(
    store: &Store,
    body: BodyId,
    panic: &mut DeferredPanic,
) -> Result<bool, Error> {
    let mut ledger = store.ledger.lock();
    if !ledger.begin_invalidation(body) {
        return Ok(false);
    }
    let sites = ledger.landable_sites(body.slot);
    drop(ledger);
    let pads = sites.map(|sites| make_pads(store, &sites, panic)).transpose();
    let pads = pads.inspect_err(|_| store.ledger.lock().cancel_invalidation(body))?;
    store.change(|ledger| ledger.invalidate(body, pads));
    Ok(true)
}

fn make_pads(
    store: &Store,
    sites: &Sites,
    panic: &mut DeferredPanic,
) -> Result<(BodyId, Diversion), Error> {
    let original = store.index.locate(sites.body.slot).expect("it is published");
    let returns =
        sites.landable.iter().map(|site| ReturnAddr(original.start.0 + site.offset as usize));
    let calls = Vec::from_iter(returns.clone().map(|it| it.call_site().0));
    let (mut code, symbol) =
        (arch::pad(sites.landing).repeat(calls.len()), store.index.symbol(sites.body));
    // SAFETY: the caller keeps cycles from running.
    let rules =
        symbol.as_ref().map(|it| (it, unsafe { PadRules::new(it, original, &calls, &mut code) }));

    let room = store.ledger.lock().reserve_pads((code.len() + 1).next_multiple_of(GRANULE));
    let (body, extent) = room.ok_or(Error::NoRoomForPads(sites.body))?;
    let start = store.memory.address(extent.offset);
    let symbol = rules.map(|(symbol, rules)| {
        let mut symbol = describe(symbol, original, &calls);
        rules.describe(start.0, &mut symbol);
        Arc::new(symbol)
    });
    let location = Location { body, start, len: code.len(), tag: original.tag };
    let written = Written { location, extent, symbol: symbol.as_ref(), sites: Some(sites) };
    // SAFETY: the extent is ours, and nothing leads to it yet.
    let known = unsafe { store.memory.write(extent.offset, &code) }
        .and_then(|()| store.make_known(std::iter::once(written)));
    panic.absorb(known.inspect_err(|_| store.ledger.lock().cancel(body, &store.memory))?);

    let entries = (start.0 + PAD_ENTRY..).step_by(PAD_LEN).map(ReturnAddr);
    // SAFETY: publishing promised the precise walker its due, and a landing that can stand for each of these
    // returns. An earlier body here was sealed before it was freed, and no body ever lies among the pads.
    Ok((body, unsafe {
        store.registry.divert(store.memory.range(), returns.zip(entries).collect())
    }))
}

/// The name and lines of the pads for the `calls` of a body.
fn describe(symbol: &Symbol, body: Location, calls: &[usize]) -> Symbol {
    let row = |(pad, call): (usize, &usize)| {
        Some(LineRow::new((pad * PAD_LEN) as u32, symbol.line_at(call - body.start.0)?))
    };
    Symbol {
        name: symbol.name.clone(),
        file: symbol.file.clone(),
        lines: calls.iter().enumerate().filter_map(row).collect(),
        ..Symbol::default()
    }
}

/// # Safety
/// If `address` is in a body, that is not freed meanwhile.
#[inline]
pub(crate) unsafe fn landed(store: &Store, address: ReturnAddr) -> Option<Landed> {
    let pads = store.index.lookup(address.call_site())?;
    // SAFETY: the caller keeps it.
    let sites = unsafe { store.index.sites(pads.body.slot) }.filter(|it| it.body != pads.body)?;
    let Site { offset, data } =
        *sites.landable.get((address.call_site().0 - pads.start.0) / PAD_LEN)?;
    Some(Landed { body: sites.body, tag: pads.tag, offset: offset as usize, data })
}
