//! Under the precise walker, a module anchors the calls of its imports.

use std::panic::catch_unwind;

use codecache::cranelift::{CacheModule, call_directly};
use codecache::stackwalk::Anchor;
use codecache::{Carrier, CodeAddr};
use cranelift_codegen::ir::types::{F64, I64};
use cranelift_codegen::ir::{InstBuilder, Value};
use cranelift_codegen::isa::CallConv;
use cranelift_module::{FuncId, FuncOrDataId, Linkage, Module};

use crate::world::*;

#[test]
fn import_keeps_its_caller_however_it_is_reached() {
    type Route = fn(&mut Code, FuncId, Value) -> Value;
    let routes: [Route; 4] = [
        |code, park, argument| code.call(park, argument),
        |code, park, argument| {
            let address = code.function_address(park);
            code.call_address(address, argument)
        },
        |code, _, argument| {
            let Some(FuncOrDataId::Data(table)) = code.module.get_name("table") else {
                panic!("no table")
            };
            let table = code.data_address(table);
            let address = code.load(table);
            code.call_address(address, argument)
        },
        |code, park, argument| {
            let park = code.function(park);
            let call = call_directly(&mut code.builder, park, &[argument]);
            code.result(call)
        },
    ];
    for route in routes {
        let world = World::precise();
        let mut module = world.module();
        let (park, id) = (import(&mut module, "park"), declare(&mut module, "caller"));
        define_table(&mut module, "table", park);
        define(&mut module, id, |code, argument| route(code, park, argument));
        module.finalize_definitions().unwrap();
        let mut parked = world.park_in(&module, "caller");
        drop(module);
        assert!(world.survivors().contains(&"caller".to_owned()));
        assert_eq!(parked.resume(), Some(0));
        assert_eq!(world.survivors(), [""; 0]);
    }
}

#[test]
fn import_has_an_exit_only_where_the_walker_needs_one() {
    let address_of_park = |world: &World, is_anchored: bool| {
        let mut builder = world.builder();
        if !is_anchored {
            builder.unanchored_symbol("park", park as *const u8);
        }
        let mut module = CacheModule::new(builder);
        let id = import(&mut module, "park");
        module.get_address(&id.into())
    };
    assert_eq!(address_of_park(&World::new(), true), park as *const u8);
    assert_eq!(address_of_park(&World::precise(), false), park as *const u8);
    let world = World::precise();
    assert!(world.cache.lookup(CodeAddr(address_of_park(&world, true).addr())).is_some());
}

#[test]
fn exit_passes_arguments_in_registers_and_on_the_stack_attached_or_not() {
    #[rustfmt::skip]
    extern "C" fn weigh(
        a: i64, b: f64, c: i64, d: f64, e: i64, f: f64, g: i64, h: f64, i: i64, j: f64, k: i64,
        l: f64, m: i64, n: f64, o: i64, p: f64, q: i64, r: f64, s: i64, t: f64, u: i64,
    ) -> f64 {
        assert_eq!([a, c, e, g, i, k, m, o, q, s, u], std::array::from_fn(|at| 2 * at as i64));
        assert_eq!([b, d, f, h, j, l, n, p, r, t], std::array::from_fn(|at| 2.0 * at as f64 + 1.0));
        42.0
    }
    let world = World::precise();
    let mut builder = world.builder();
    builder.symbol("weigh", weigh as *const u8);
    let mut module = CacheModule::new(builder);
    let types = Vec::from_iter([I64, F64].into_iter().cycle().take(21));
    let signature = signature_of(&module, &types, &[F64]);
    let weigh = module.declare_function("weigh", Linkage::Import, &signature).unwrap();
    let id = declare(&mut module, "caller");
    define(&mut module, id, |code, _| {
        let argument = |at: u8| match at % 2 {
            0 => code.constant(at.into()),
            _ => code.builder.ins().f64const(f64::from(at)),
        };
        let arguments = Vec::from_iter((0..21).map(argument));
        let call = code.call_with(weigh, &arguments);
        let weight = code.result(call);
        code.builder.ins().fcvt_to_sint_sat(I64, weight)
    });
    module.finalize_definitions().unwrap();
    let caller = module.get_finalized_function(id);
    assert_eq!(as_function(caller)(0), 42);
    // SAFETY: it has that type, and an assertion in `weigh` aborts.
    let outcome = world.cache.attach(|_| unsafe { testkit::registers::changed_by(caller, 0) });
    assert_eq!(outcome.unwrap(), (42, vec![]));
}

#[test]
fn panic_through_an_exit_pops_its_anchor() {
    extern "C-unwind" fn fail(_: i64) -> i64 {
        std::panic::resume_unwind(Box::new("planted"))
    }
    let world = World::precise();
    let mut builder = world.builder();
    builder.symbol("fail", fail as *const u8);
    let mut module = CacheModule::new(builder);
    let (fail, id) = (import(&mut module, "fail"), declare(&mut module, "caller"));
    define(&mut module, id, |code, argument| code.call(fail, argument));
    module.finalize_definitions().unwrap();
    let caller = as_function(module.get_finalized_function(id));
    let on_carrier = |carrier: Carrier| {
        testkit::marked(7, || {
            let youngest = || format!("{:?}", youngest_before_a_push(carrier));
            let before = youngest();
            assert!(catch_unwind(|| caller(0)).is_err());
            assert_eq!(youngest(), before);
        });
    };
    world.cache.attach(on_carrier).unwrap();
}

/// A new anchor, whose link shows which one was the youngest.
fn youngest_before_a_push(carrier: Carrier) -> Anchor {
    let anchor = Anchor::marker(0);
    // SAFETY: it lies on this stack until it is popped.
    unsafe {
        carrier.anchors().push(&anchor);
        carrier.anchors().pop(&anchor);
    }
    anchor
}

#[test]
fn import_that_no_exit_can_call_is_refused_by_name() {
    let world = World::precise();
    let mut module = world.module();
    let mut signature = signature_of(&module, &[], &[]);
    signature.call_conv = CallConv::PreserveAll;
    let park = module.declare_function("park", Linkage::Import, &signature).unwrap();
    let error = module.try_get_address(&park.into()).unwrap_err().to_string();
    assert!(error.contains("`park` cannot be anchored") && error.contains("unanchored_symbol"));
}
