//! Making a body's pads.

use super::table::Landable;
use crate::arch::{self, JUMP_WITH_LEN, PAD_ENTRY, PAD_LEN};
use crate::body::{BodyId, Location};
use crate::deferred_panic::DeferredPanic;
use crate::error::Error;
use crate::sites::Sites;
use crate::space::GRANULE;
use crate::store::{Store, Written};
use crate::symbol::{LineRow, Symbol};
use crate::unwinder::PadRules;
use stackwalk::internal::Diversion;
use stackwalk::{CodeAddr, ReturnAddr};
use std::sync::Arc;

/// The most that [`PadRules`] appends for one row of a function table: a header, and 256 slots of two bytes.
const LONGEST_UNWIND_INFO: usize = 4 + 2 * 256;

/// With the trap byte that follows every body.
pub(super) fn size_for(sites: &Sites, symbol: Option<&Arc<Symbol>>) -> usize {
    let functions = symbol.map_or(0, |it| it.function_table.len()).min(sites.landable.len());
    let jump = if sites.plan.is_some() { JUMP_WITH_LEN } else { 0 };
    (sites.landable.len() * PAD_LEN + jump + functions * LONGEST_UNWIND_INFO + 1)
        .next_multiple_of(GRANULE)
}

/// Gives a reserved body that can run. The caller keeps cycles from running.
pub(super) fn make(
    store: &Store,
    &Landable { ref sites, room }: &Landable,
    panic: &mut DeferredPanic,
) -> Result<(BodyId, Diversion), Error> {
    let original = store.index.locate(sites.body.slot).expect("it is published");
    let returns =
        sites.landable.iter().map(|site| ReturnAddr(original.start.0 + site.offset as usize));
    let calls = Vec::from_iter(returns.clone().map(|it| it.call_site().0));
    let start = store.memory.address(room.offset);
    let mut code = assemble(store, sites, start);
    let symbol = store.index.symbol(sites.body);
    let bare = symbol.as_ref().map(|symbol| Arc::new(describe(symbol, original, &calls)));
    let with_rules = symbol.zip(bare.clone()).map(|(symbol, mut described)| {
        // SAFETY: the caller keeps cycles from running.
        let rules = unsafe { PadRules::new(&symbol, original, &calls, &mut code) };
        rules.describe(start.0, Arc::make_mut(&mut described));
        described
    });
    assert!(code.len() < room.size, "the pads of {} outgrow their room", sites.body);

    store.space.lock().pages.occupy(room);
    let body = store.ledger.lock().add(room);
    let location = Location { body, start, len: code.len(), tag: original.tag };
    let publish = |symbol| {
        let (entry, sites) = (None, Some(sites));
        store.make_runnable(&[Written {
            location,
            extent: room,
            entry,
            symbol,
            sites,
            is_patchable: false,
        }])
    };
    // SAFETY: the room is ours, and nothing leads to it yet.
    let written = unsafe { store.memory.write(room.offset, &code) };
    let published = written.and_then(|()| match publish(with_rules.as_ref()) {
        // The frames must land, even if no panic can then pass them.
        Err(Error::Unwinding { .. }) => publish(bare.as_ref()),
        outcome => outcome,
    });
    panic.absorb(published.inspect_err(|_| store.cancel(body))?);
    store.counters.lock().pad_bytes += room.size;

    let entries = (start.0 + PAD_ENTRY..).step_by(PAD_LEN).map(ReturnAddr);
    // SAFETY: publishing promised the precise walker its due, and a landing that can stand for each of these
    // returns. An earlier body here was sealed before it was freed, and no body ever lies among the pads.
    Ok((body, unsafe {
        Diversion::new(&store.registry, store.memory.range(), returns.zip(entries).collect())
    }))
}

/// The pads that will lie at `start`.
fn assemble(store: &Store, sites: &Sites, start: CodeAddr) -> Vec<u8> {
    let count = sites.landable.len();
    if sites.plan.is_none() {
        return arch::pad(sites.landing).repeat(count);
    }
    let mut code = arch::pad(CodeAddr(start.0 + count * PAD_LEN)).repeat(count);
    code.extend(arch::jump_with(std::ptr::from_ref(store).expose_provenance(), sites.landing));
    code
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::body::CacheId;
    use crate::ledger::Ledger;
    use crate::sites::Site;
    use crate::space::Extent;
    use crate::symbol::FunctionRow;

    fn sites(count: u32, has_plan: bool) -> Sites {
        let body = Ledger::new(CacheId::fresh(), CodeAddr(0)).add(Extent::outside(0));
        let landable = (0..count).map(|offset| Site { offset, data: 0 }).collect();
        Sites { landable, plan: has_plan.then(|| Box::new(()) as _), ..Sites::none(body) }
    }

    #[test]
    fn room_has_each_pad_the_jump_the_rules_of_each_function_and_a_trap() {
        let mut symbol = Symbol::default();
        symbol.function_table.resize(3, FunctionRow::new(0..1, 0));
        let symbol = Arc::new(symbol);
        for count in 3..40 {
            let pads = count as usize * PAD_LEN;
            let sizes = [
                size_for(&sites(count, false), None),
                size_for(&sites(count, true), Some(&symbol)),
            ];
            // Windows' longest `UNWIND_INFO` has 516 bytes.
            let needs = [pads, pads + JUMP_WITH_LEN + 3 * 516];
            assert_eq!(sizes, needs.map(|it| (it / GRANULE + 1) * GRANULE));
        }
    }

    #[test]
    fn each_pad_has_the_file_and_the_line_of_its_call() {
        let lines = vec![LineRow::new(0, 7), LineRow::new(10, 9)];
        let symbol = Symbol { file: Some("f.exu".into()), lines, ..Symbol::default() };
        let body = Location { body: sites(0, false).body, start: CodeAddr(100), len: 20, tag: 0 };
        let pads = describe(&symbol, body, &[104, 114]);
        assert_eq!(pads.file, symbol.file);
        assert_eq!(pads.lines, [LineRow::new(0, 7), LineRow::new(PAD_LEN as u32, 9)]);
    }
}
