//! A direct call needs no stub, and follows its callee.

use codecache::Landing;
use codecache::cranelift::{CacheModule, Recorded, call_directly, describe_frame};
use cranelift_codegen::ir::InstBuilder;

use crate::world::*;

/// Enough that some lie at each offset within eight bytes.
const CALLS: u32 = 32;

fn park_after(world: &World, module: &CacheModule, calls: u32) -> Parked {
    let mut parked = world.park_in(module, "caller");
    (0..calls).for_each(|_| assert_eq!(parked.resume(), None));
    parked
}

#[test]
fn calls_at_every_alignment_follow_a_redefinition_with_no_stub() {
    for capacity in [1 << 20, 1 << 30] {
        let world = World::with(|config| config.capacity = capacity);
        let mut module = world.module();
        let (caller, callee) = (declare(&mut module, "caller"), declare(&mut module, "callee"));
        define(&mut module, caller, |code, start| {
            let callee = code.function(callee);
            (0..CALLS).fold(start, |sum, at| {
                // Its length varies with its constant.
                let argument =
                    code.builder.ins().bxor_imm_u(sum, i64::from(at % 3) << (at % 5 * 9));
                let call = call_directly(&mut code.builder, callee, &[argument]);
                code.add(sum, code.result(call))
            })
        });
        for version in 1..4 {
            define_constant(&mut module, callee, version);
            module.finalize_definitions().unwrap();
            assert_eq!(world.survivors(), ["callee", "caller"]);
            let caller = module.entry(caller).cell().load().0 as *const u8;
            assert_eq!(world.call(caller, 0), version * i64::from(CALLS));
        }
    }
}

#[test]
fn frame_lands_from_a_direct_call_at_every_alignment() {
    let world = World::precise();
    let mut module = world.module();
    let park = import(&mut module, "park");
    let (caller, callee) = (declare(&mut module, "caller"), declare(&mut module, "callee"));
    define(&mut module, callee, |code, yielder| code.call(park, yielder));
    define(&mut module, caller, |code, yielder| {
        let (callee, zero) = (code.function(callee), code.constant(0));
        (0..CALLS).fold(zero, |count, site| {
            let count = code.builder.ins().iadd_imm_s(count, 1 << (site % 3 * 7));
            let call = call_directly(&mut code.builder, callee, &[yielder]);
            describe_frame(&mut code.builder, call, site, &[Recorded::Value(count)]).unwrap();
            code.add(count, code.result(call))
        })
    });
    let definition = module.definition(caller).unwrap();
    definition.on_deoptimisation(|frame| [frame.value(0) << 8 | u64::from(frame.site())]).unwrap();
    module.finalize_definitions().unwrap();

    let parked = Vec::from_iter((0..CALLS).map(|calls| park_after(&world, &module, calls)));
    module.entry(caller).invalidate().unwrap();
    assert_eq!(world.cache.reclaim().unwrap().freed, 1);
    let mut count = 0;
    for (site, mut parked) in (0..).zip(parked) {
        count += 1 << (site % 3 * 7);
        assert_eq!(parked.resume(), Some(count << 8 | site));
    }
}

#[test]
fn landing_may_take_its_sites_from_what_cranelift_reports() {
    let world = World::precise();
    let mut module = world.module();
    let park = import(&mut module, "park");
    let (caller, callee) = (declare(&mut module, "caller"), declare(&mut module, "callee"));
    define(&mut module, callee, |code, yielder| code.call(park, yielder));
    let context = define(&mut module, caller, |code, yielder| {
        let callee = code.function(callee);
        (0..CALLS).for_each(|_| _ = call_directly(&mut code.builder, callee, &[yielder]));
        yielder
    });
    let mut landing = Landing::calling(|frame| frame.integers[0] = 9);
    for call in context.compiled_code().unwrap().buffer.call_sites() {
        landing.site(call.ret_addr as usize, 0);
    }
    module.definition(caller).unwrap().land_at(landing);
    module.finalize_definitions().unwrap();

    let parked = Vec::from_iter((0..CALLS).map(|calls| park_after(&world, &module, calls)));
    module.entry(caller).invalidate().unwrap();
    assert_eq!(world.cache.await_invalidations().unwrap(), []);
    parked.into_iter().for_each(|mut parked| assert_eq!(parked.resume(), Some(9)));
}

#[test]
fn functions_that_call_each_other_directly_outlive_their_module_only_while_in_use() {
    let world = World::precise();
    let mut module = world.module();
    let park = import(&mut module, "park");
    let (first, second) = (declare(&mut module, "first"), declare(&mut module, "second"));
    define(&mut module, first, |code, yielder| {
        code.return_if_zero(yielder, 5);
        let (zero, second) = (code.call(park, yielder), code.function(second));
        let call = call_directly(&mut code.builder, second, &[zero]);
        code.result(call)
    });
    define(&mut module, second, |code, zero| {
        let first = code.function(first);
        let call = call_directly(&mut code.builder, first, &[zero]);
        code.result(call)
    });
    module.finalize_definitions().unwrap();
    let mut parked = world.park_in(&module, "first");
    drop(module);
    assert_eq!(world.survivors(), ["exit_to_park", "first", "second"]);
    assert_eq!(parked.resume(), Some(5));
    assert_eq!(world.survivors(), [""; 0]);
}
