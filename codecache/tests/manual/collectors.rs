use crate::{Outcome, constant, precise_cache, region_with};
use codecache::roots::{Collector, MapSlot, Revisit, ScanOptions};
use codecache::stackwalk::{self, blocking};
use codecache::{Carrier, CodeAddr, CodeCache, Config};
use std::sync::{Arc, Mutex};
use testkit::Green;
use testkit::host::{self, Host, code};

#[test]
fn scan_moves_the_reference_in_a_parked_frame() -> Outcome {
    let cache = precise_cache()?;
    let start = code::up_to_the_call_with(0x1008);
    let mut region = region_with(&cache, &[&start, code::LONG_EPILOGUE].concat())?;
    let return_offset = start.len();
    region.stack_map(return_offset, [MapSlot::Word(-16)])?;
    let function = cache.entry::<Host>();
    // SAFETY: it is a `Host`, which keeps a frame pointer and whose callback anchors it.
    unsafe { cache.publish(&function, region) }?;
    let mut fiber = Green::new(cache.registry(), move |park| {
        let call = |arguments| function.call(Carrier::current()?, arguments);
        // SAFETY: the body is a `Host`.
        unsafe { host::with_arguments(park, call) };
    });
    assert!(!cache.attach(|_| fiber.resume())?);
    let (nursery, forward) = (0x1000..0x2000, |object| object + 0x1000);

    let collector = Collector::new(cache.registry()); // Make it once, and keep it.
    let mut options = ScanOptions::precise([cache.stack_maps()?]);
    options.heap = vec![nursery];
    options.stop = true;
    blocking(|| {
        let scan = collector.scan(&options)?;
        scan.visit(|_stack, roots| {
            for root in roots {
                // SAFETY: the object has been moved there.
                unsafe { scan.set(root, forward(root.value())) };
            }
            Revisit::IfItRuns
        });
        Ok::<_, stackwalk::Error>(()) // Dropping the scan lets the carriers go on.
    })?;

    let mut found = Vec::new();
    options.heap.push(0x2000..0x3000);
    collector.scan(&options)?.visit_parked(fiber.id(), |roots| {
        found.extend(roots.iter().map(|root| root.value()));
    });
    assert_eq!(found, [0x2008]);
    Ok(())
}

#[test]
fn address_in_the_heap_keeps_its_body() -> Outcome {
    let closures = Arc::new(Mutex::new(Vec::<CodeAddr>::new()));
    let (mut config, heap) = (Config::default(), closures.clone());
    config.code_roots = Some(Arc::new(move |keep| {
        heap.lock().unwrap().iter().for_each(|&address| keep(address));
    }));
    let cache = CodeCache::new(config)?;
    let function = constant(&cache, 7)?;
    let address = function.cell().load();

    closures.lock().unwrap().push(address);
    cache.note_stored(address);

    function.retire();
    assert_eq!(cache.reclaim()?.freed, 0);
    closures.lock().unwrap().clear();
    assert_eq!(cache.reclaim()?.freed, 1);
    Ok(())
}
