//! Redefining, freeing and running out of room, with frames parked in the code.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use codecache::CodeAddr;
use codecache::Config;
use codecache::cranelift::{CacheModule, is_full};
use cranelift_module::{FuncId, FuncOrDataId, Linkage, Module, ModuleError};

use crate::world::*;
use testkit::CountingAllocator;

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator;

const NOTHING: [&str; 0] = [];

/// Defines `id` to park, then return `value`.
fn define_parking(module: &mut CacheModule, id: FuncId, value: i64) {
    let park = import(module, "park");
    define(module, id, |code, yielder| {
        code.call(park, yielder);
        code.constant(value)
    });
}

/// Defines `main` to park, then call through a table a function that reads a word holding 42.
fn define_chain(module: &mut CacheModule) -> [FuncOrDataId; 4] {
    let (park, main) = (import(module, "park"), declare(module, "main"));
    let (word, reader) = (define_word(module, "word", 42), declare(module, "reader"));
    let table = define_table(module, "table", reader);
    define(module, reader, |code, _| {
        let address = code.data_address(word);
        code.load(address)
    });
    define(module, main, |code, yielder| {
        let (zero, table) = (code.call(park, yielder), code.data_address(table));
        let reader = code.load(table);
        code.call_address(reader, zero)
    });
    module.finalize_definitions().unwrap();
    use FuncOrDataId::{Data, Func};
    [Func(main), Func(reader), Data(table), Data(word)]
}

#[test]
fn parked_frame_finishes_in_the_old_definition() {
    let world = World::new();
    let mut module = world.module();
    let id = declare(&mut module, "f");
    define_parking(&mut module, id, 1);
    module.finalize_definitions().unwrap();
    let mut parked = world.park_in(&module, "f");

    for version in [2, 3] {
        define_constant(&mut module, id, version);
        module.finalize_definitions().unwrap();
    }
    assert_eq!(world.survivors(), ["f", "f"]);
    assert_eq!(world.call(module.get_finalized_function(id), 0), 3);
    assert_eq!(parked.resume(), Some(1));
    assert_eq!(world.survivors(), ["f", "stub_to_f"]);
}

#[test]
fn parked_frame_keeps_every_freed_item_that_it_can_reach() {
    let world = World::new();
    let mut module = world.module();
    let items = define_chain(&mut module);
    let mut parked = world.park_in(&module, "main");
    for item in items {
        match item {
            FuncOrDataId::Func(id) => module.free_function(id).unwrap(),
            FuncOrDataId::Data(id) => module.free_data(id).unwrap(),
        }
    }
    assert_eq!(world.survivors(), ["data", "data", "main", "reader", "stub_to_reader"]);

    // Successors take the same names and ids, and must not be mistaken for the originals.
    let (reader, _) = (declare(&mut module, "reader"), define_word(&mut module, "word", -1));
    define_constant(&mut module, reader, -1);
    module.finalize_definitions().unwrap();
    assert_eq!(parked.resume(), Some(42));
    assert_eq!(world.survivors(), ["data", "reader"]);
}

#[test]
fn parked_frame_outlives_its_module() {
    let world = World::new();
    let mut module = world.module();
    define_chain(&mut module);
    let mut parked = world.park_in(&module, "main");
    drop(module);
    assert_eq!(world.survivors(), ["data", "data", "main", "reader", "stub_to_reader"]);
    assert_eq!(parked.resume(), Some(42));
    assert_eq!(world.survivors(), NOTHING);
}

#[test]
fn call_that_asks_nothing_keeps_what_it_may_have_reached_by_a_finalized_address() {
    let world = World::new();
    let (mut module, mut callers) = (world.module(), world.module());
    let (id, _) = (declare(&mut module, "f"), define_word(&mut module, "word", 7));
    define_constant(&mut module, id, 1);
    module.finalize_definitions().unwrap();
    let (address, caller) = (module.get_finalized_function(id), declare(&mut callers, "caller"));
    define_constant(&mut callers, caller, 0);
    callers.finalize_definitions().unwrap();

    // The call is open while its argument is evaluated.
    let entry = world.cache.entry::<extern "C" fn(i64) -> i64>();
    // SAFETY: the function has that signature, and its module outlives the entry.
    unsafe { entry.set_fallback(CodeAddr(callers.get_finalized_function(caller).addr())) };
    codecache::invoke!(entry, {
        drop(module);
        assert_eq!(world.survivors(), ["caller", "data", "f", "stub_to_caller", "stub_to_f"]);
        as_function(address)(0)
    });
    assert_eq!(world.survivors(), ["caller", "stub_to_caller"]);
}

#[test]
fn current_caller_keeps_a_freed_callee() {
    let world = World::new();
    let mut module = world.module();
    let [even, odd] = define_even_and_odd(&mut module);
    module.finalize_definitions().unwrap();
    module.free_function(odd).unwrap();
    assert_eq!(world.survivors(), ["even", "odd", "stub_to_even", "stub_to_odd"]);
    assert_eq!(world.call(module.get_finalized_function(even), 9), 0);

    define_constant(&mut module, even, 5);
    module.finalize_definitions().unwrap();
    assert_eq!(world.survivors(), ["even", "stub_to_even"]);
}

#[test]
fn items_that_refer_only_to_each_other_are_freed_in_one_cycle() {
    let world = World::new();
    let mut module = world.module();
    define_even_and_odd(&mut module);
    let id = declare(&mut module, "reads_its_own_address");
    let table = define_table(&mut module, "table", id);
    define(&mut module, id, |code, _| code.data_address(table));
    module.finalize_definitions().unwrap();
    assert_eq!(world.survivors().len(), 7);
    drop(module);
    assert_eq!(world.survivors(), NOTHING);
}

#[test]
fn calls_through_a_cell_take_no_stub_and_keep_the_callee() {
    let world = World::new();
    let mut module = world.module();
    let (callee, caller) = (declare(&mut module, "callee"), declare(&mut module, "caller"));
    let entry = module.entry(callee).clone();
    define_constant(&mut module, callee, 8);
    define(&mut module, caller, |code, x| {
        let cell = code.constant(entry.cell().address().expose_provenance() as i64);
        let body = code.load(cell);
        code.call_address(body, x)
    });
    module.definition(caller).unwrap().calls_through(&entry);
    drop(entry);
    module.finalize_definitions().unwrap();
    module.free_function(callee).unwrap();
    assert_eq!(world.survivors(), ["callee", "caller"]);
    assert_eq!(world.call(module.get_finalized_function(caller), 0), 8);
}

#[test]
fn function_with_no_body_reaches_the_fallback_of_its_entry() {
    extern "C-unwind" fn interpret(_: i64) -> i64 {
        -1
    }
    let world = World::new();
    let mut module = world.module();
    let (callee, caller) = (declare(&mut module, "callee"), declare(&mut module, "caller"));
    let entry = world.cache.entry::<Function>();
    // SAFETY: the fallback has the signature of every function here.
    unsafe {
        entry.set_fallback(CodeAddr((interpret as *const ()).expose_provenance()));
        module.set_entry(callee, entry.clone()).unwrap();
    }
    // SAFETY: it is refused.
    let error = unsafe { module.set_entry(callee, entry.clone()) }.unwrap_err().to_string();
    assert!(error.contains("already has an entry"), "{error}");
    define(&mut module, caller, |code, x| code.call(callee, x));
    module.finalize_definitions().unwrap();
    let caller = module.get_finalized_function(caller);
    assert_eq!(world.call(caller, 0), -1);

    define_constant(&mut module, callee, 1);
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(caller, 0), 1);
    module.free_function(callee).unwrap();
    assert_eq!(world.cache.attach(|carrier| entry.call(carrier, (0,))).unwrap(), Some(1));
    entry.retire();
    assert_eq!(world.survivors(), ["caller", "stub_to_callee", "stub_to_caller"]);
    assert_eq!(world.call(caller, 0), -1);
}

#[test]
fn attached_data_is_dropped_with_its_body() {
    let world = World::new();
    let mut module = world.module();
    let (id, data) = (declare(&mut module, "f"), Arc::new(()));
    define_parking(&mut module, id, 1);
    module.definition(id).unwrap().attach(Arc::clone(&data));
    module.finalize_definitions().unwrap();
    let mut parked = world.park_in(&module, "f");
    module.free_function(id).unwrap();
    assert_eq!((world.survivors().len(), Arc::strong_count(&data)), (1, 2));
    parked.resume();
    assert_eq!((world.survivors().len(), Arc::strong_count(&data)), (0, 1));
}

#[test]
fn pending_caller_of_a_freed_function_does_not_meet_its_successor() {
    let world = World::new();
    let mut module = world.module();
    let (freed, caller) = (declare(&mut module, "freed"), declare(&mut module, "caller"));
    define(&mut module, caller, |code, x| code.call(freed, x));
    module.free_function(freed).unwrap();
    let successor = declare(&mut module, "successor");
    define_constant(&mut module, successor, 1);
    assert!(matches!(module.finalize_definitions(), Err(ModuleError::Undeclared(_))));
    assert!(matches!(module.free_function(freed), Err(ModuleError::Undeclared(_))));
}

#[test]
fn freed_name_can_return_with_another_signature() {
    let mut module = World::new().module();
    let old = declare(&mut module, "f");
    module.free_function(old).unwrap();
    assert_eq!(module.get_name("f"), None);
    let new = module.declare_function("f", Linkage::Local, &module.make_signature()).unwrap();
    assert_ne!(new, old);
    assert_eq!(declare(&mut module, "g"), old);
    assert_eq!(module.get_name("f"), Some(FuncOrDataId::Func(new)));
    assert_eq!(module.get_name("g"), Some(FuncOrDataId::Func(old)));
}

#[test]
fn discarded_definition_is_never_published() {
    let world = World::new();
    let mut module = world.module();
    let id = declare(&mut module, "f");
    define_constant(&mut module, id, 1);
    module.finalize_definitions().unwrap();
    define_constant(&mut module, id, 2);
    module.discard_definitions();
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(id), 0), 1);
}

#[test]
fn full_cache_is_an_error_that_changes_nothing() {
    const CAPACITY: usize = 64 << 10;
    let world = World::with(|config| config.capacity = CAPACITY);
    let mut module = world.module();
    let (id, big, bigger) =
        (declare(&mut module, "f"), declare(&mut module, "big"), declare(&mut module, "bigger"));
    define_constant(&mut module, id, 1);
    module.define_function_bytes(big, 4, &[0; CAPACITY / 2], &[]).unwrap();
    module.finalize_definitions().unwrap();
    let address = module.get_finalized_function(id);

    let grow = |module: &mut CacheModule| {
        define_constant(module, id, 2);
        define_word(module, "word", 0);
        module.define_function_bytes(bigger, 4, &[0; CAPACITY / 2], &[]).unwrap();
        module.finalize_definitions()
    };
    assert!(is_full(&grow(&mut module).unwrap_err()));
    assert_eq!(world.survivors(), ["big", "f", "stub_to_f"]);
    assert_eq!(world.call(address, 0), 1);

    module.free_function(big).unwrap();
    grow(&mut module).unwrap();
    assert_eq!(world.call(address, 0), 2);
    assert!(!is_full(&module.free_function(big).unwrap_err()));
}

#[test]
fn first_address_of_a_function_needs_room_for_its_stub() {
    let world = World::with(|config| config.capacity = Config::MIN_CAPACITY);
    let mut module = world.module();
    let id = declare(&mut module, "f");
    define_constant(&mut module, id, 7);
    module.finalize_definitions().unwrap();

    let ballast = Vec::from_iter(std::iter::from_fn(|| world.cache.reserve(1, 1).ok()));
    assert!(is_full(&module.try_get_address(&id.into()).unwrap_err()));
    drop(ballast);
    assert_eq!(world.call(module.try_get_address(&id.into()).unwrap(), 0), 7);
}

#[test]
fn churn_of_unique_names_leaves_ids_and_heap_flat() {
    let world = World::with(|config| config.capacity = 64 << 10);
    let mut module = world.module();
    let mut churn = |rounds: std::ops::Range<i64>| {
        for round in rounds {
            let word = define_word(&mut module, &format!("word {round}"), round);
            let id = declare(&mut module, &format!("function {round}"));
            define(&mut module, id, |code, _| {
                let address = code.data_address(word);
                code.load(address)
            });
            module.finalize_definitions().unwrap();
            assert_eq!(world.call(module.get_finalized_function(id), 0), round);
            module.free_function(id).unwrap();
            module.free_data(word).unwrap();
            if round % 50 == 49 {
                assert_eq!(world.survivors(), NOTHING);
            }
        }
        HEAP.held()
    };
    // A leak would show in every stretch, even a table that only grows by doubling.
    let held = [0..100, 100..200, 200..400, 400..800].map(&mut churn);
    assert!(held.windows(2).any(|pair| pair[1] <= pair[0]), "the heap kept growing: {held:?}");
    assert_eq!(module.declarations().get_functions().count(), 1);
    assert_eq!(module.declarations().get_data_objects().count(), 1);
}

#[test]
fn running_threads_never_meet_a_half_linked_batch() {
    let world = World::with(|config| config.capacity = 64 << 10);
    let mut module = world.module();
    let front = declare(&mut module, "front");
    define_constant(&mut module, front, 0);
    module.finalize_definitions().unwrap();
    let function = as_function(module.get_finalized_function(front));
    let (stop, latest) = (AtomicBool::new(false), AtomicUsize::new(0));

    thread::scope(|scope| {
        let caller = scope.spawn(|| {
            world.cache.attach(|carrier| {
                while !stop.load(Relaxed) {
                    let version = function(0) as usize;
                    assert!(version >= latest.swap(version, Relaxed), "an older version came back");
                    carrier.safepoint();
                }
            })
        });
        let _stop = testkit::OnDrop(|| stop.store(true, Relaxed));
        for version in 1..=100 {
            // Its id is higher than its caller's, and it is freed as soon as it is published.
            let helper = declare(&mut module, "helper");
            define_constant(&mut module, helper, version as i64);
            define(&mut module, front, |code, x| code.call(helper, x));
            module.finalize_definitions().unwrap();
            module.free_function(helper).unwrap();
            world.cache.reclaim().unwrap();
            while latest.load(Relaxed) != version && !caller.is_finished() {
                thread::yield_now();
            }
        }
    });
    assert_eq!(world.survivors(), ["front", "helper", "stub_to_front", "stub_to_helper"]);
}
