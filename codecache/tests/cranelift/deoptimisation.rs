//! Frames of invalidated functions go on in a handler.

use std::panic::catch_unwind;
use std::sync::Arc;

use codecache::cranelift::{CacheBuilder, CacheModule, Deoptimised, Recorded, describe_frame};
use codecache::roots::{Collector, Revisit, ScanOptions};
use codecache::stackwalk::{Frame, blocking};
use codecache::{Carrier, CodeAddr, CodeCache, Entry, Landing, with_roots};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use cranelift_codegen::ir::types::{F32, F64, I8, I32, I64, I128};
use cranelift_codegen::ir::{Inst, InstBuilder, MemFlagsData, StackSlotData, StackSlotKind, Value};
use cranelift_codegen::isa::CallConv;
use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use testkit::registers::changed_by;

use crate::world::*;

extern "C" fn invalidate(entry: &Entry) -> i64 {
    entry.invalidate().unwrap() as i64
}

fn module_with_invalidate(world: &World, flags: &[(&str, &str)]) -> (CacheModule, FuncId) {
    let mut builder =
        CacheBuilder::with_flags(&world.cache, flags, default_libcall_names()).unwrap();
    builder.symbol("invalidate", invalidate as *const u8);
    let mut module = CacheModule::new(builder);
    let id = import(&mut module, "invalidate");
    (module, id)
}

fn address_of(entry: &Entry) -> i64 {
    std::ptr::from_ref(entry).expose_provenance() as i64
}

/// Emits `call` with more live values around it than there are registers.
fn with_every_register_in_use(code: &mut Code, call: impl FnOnce(&mut Code) -> Inst) -> Value {
    static WORDS: [u64; 64] = [0x4045_0000_0000_0000; 64];
    let base = code.constant(WORDS.as_ptr().expose_provenance() as i64);
    let load =
        |(ty, at): (_, i32)| code.builder.ins().load(ty, MemFlagsData::trusted(), base, 8 * at);
    let live = Vec::from_iter([I64, F64].into_iter().cycle().zip(0..64).map(load));
    let call = call(code);
    live.chunks(2).fold(code.result(call), |sum, pair| {
        let float = code.builder.ins().fcvt_to_sint_sat(I64, pair[1]);
        let both = code.add(pair[0], float);
        code.add(sum, both)
    })
}

#[test]
fn caller_gets_every_callee_saved_register_back_from_a_handler() {
    for unwind_info in ["true", "false"] {
        let world = World::precise();
        let (mut module, invalidate) =
            module_with_invalidate(&world, &[("unwind_info", unwind_info)]);
        let id = declare(&mut module, "speculates");
        define(&mut module, id, |code, entry| {
            with_every_register_in_use(code, |code| {
                let call = code.call_with(invalidate, &[entry]);
                describe_frame(&mut code.builder, call, 0, &[]).unwrap();
                call
            })
        });
        module.definition(id).unwrap().on_deoptimisation(|frame| [98 + frame.result(0)]).unwrap();
        module.finalize_definitions().unwrap();
        let (function, entry) = (module.get_finalized_function(id), address_of(module.entry(id)));
        // SAFETY: it has that type.
        let outcome = world.cache.attach(|_| unsafe { changed_by(function, entry) });
        assert_eq!(outcome.unwrap(), (99, vec![]));
    }
}

#[test]
fn caller_gets_them_back_from_machine_code_that_only_leaves_the_frame() {
    let world = World::precise();
    let (mut module, invalidate) = module_with_invalidate(&world, &[]);
    let (code, finisher) = (testkit::host::code::LONG_EPILOGUE, world.cache.entry::<()>());
    let mut region = world.cache.reserve(code.len(), 16).unwrap();
    region.write(0, code).unwrap();
    let mut landing = Landing::new(region.address());
    // SAFETY: only the frames below reach it.
    unsafe { world.cache.publish(&finisher, region) }.unwrap();

    let id = declare(&mut module, "speculates");
    let context = define(&mut module, id, |code, entry| {
        with_every_register_in_use(code, |code| code.call_with(invalidate, &[entry]))
    });
    for call in context.compiled_code().unwrap().buffer.call_sites() {
        landing.site(call.ret_addr as usize, 0);
    }
    module.definition(id).unwrap().land_at(landing);
    module.finalize_definitions().unwrap();
    let (function, entry) = (module.get_finalized_function(id), address_of(module.entry(id)));
    // SAFETY: it has that type.
    let outcome = world.cache.attach(|_| unsafe { changed_by(function, entry) });
    assert_eq!(outcome.unwrap(), (1, vec![]), "the call's own result is the function's");
}

#[test]
fn handler_gets_the_site_and_each_kind_of_value_after_the_body_is_freed() {
    for level in ["none", "speed"] {
        let world = World::precise();
        let builder = CacheBuilder::with_flags(
            &world.cache,
            &[("opt_level", level)],
            default_libcall_names(),
        );
        let mut builder = builder.unwrap();
        builder.symbol("park", park as *const u8);
        let mut module = CacheModule::new(builder);
        let (park, id) = (import(&mut module, "park"), declare(&mut module, "waits"));
        define(&mut module, id, |code, yielder| {
            let first = code.call_with(park, &[yielder]);
            describe_frame(&mut code.builder, first, 1, &[Recorded::Value(yielder)]).unwrap();
            let zero = code.result(first);
            let builder = &mut code.builder;
            let wide = builder.ins().iadd_imm_s(zero, -2);
            let [byte, half] = [I8, I32].map(|ty| builder.ins().ireduce(ty, wide));
            let [single, double] = [F32, F64].map(|ty| builder.ins().fcvt_from_sint(ty, wide));
            let constant = builder.ins().iconst(I64, i64::MIN + 5);
            let slot = builder.create_sized_stack_slot(StackSlotData::new(
                StackSlotKind::ExplicitSlot,
                16,
                3,
            ));
            builder.ins().stack_store(I64, constant, slot, 8);
            let second = code.call_with(park, &[yielder]);
            let values = [wide, byte, half, single, double, constant, code.result(second)];
            let mut values = values.map(Recorded::Value).to_vec();
            values.extend([Recorded::Stored(slot, 8), Recorded::Address(slot)]);
            describe_frame(&mut code.builder, second, u32::MAX, &values).unwrap();
            wide
        });
        let token = Arc::new(());
        let captured = token.clone();
        let definition = module.definition(id).unwrap();
        definition
            .on_deoptimisation(move |frame| {
                let (values, _) = (Vec::from_iter(frame.values()), &captured);
                if frame.site() == 1 {
                    return [values.len() as u64];
                }
                let (single, double) = ((-2_f32).to_bits().into(), (-2_f64).to_bits());
                let constant = (1 << 63) + 5;
                let expected = [!1, 0xfe, 0xffff_fffe, single, double, constant, 0, constant];
                assert_eq!((frame.site(), &values[..8]), (u32::MAX, &expected[..]));
                // SAFETY: it is the slot's address, and the frame is intact.
                assert_eq!(unsafe { *(values[8] as *const u64).add(1) }, constant);
                [77]
            })
            .unwrap();
        module.finalize_definitions().unwrap();

        let [mut early, mut late] = [(); 2].map(|()| world.park_in(&module, "waits"));
        assert_eq!(late.resume(), None);
        let body = module.entry(id).body().unwrap();
        assert_eq!(world.cache.invalidate_all(&[body, body]).unwrap(), 1);
        assert_eq!(world.cache.reclaim().unwrap().freed, 1);
        assert_eq!((early.resume(), late.resume()), (Some(1), Some(77)));
        assert_eq!(Arc::strong_count(&token), 2);
        world.cache.reclaim().unwrap();
        assert_eq!(Arc::strong_count(&token), 1, "the handler goes after the last frame");
    }
}

const HEAP: std::ops::Range<usize> = 0x10_0000..0x20_0000;

/// Moves every object by one byte.
fn collect(cache: &CodeCache) {
    let mut options = ScanOptions::precise([cache.stack_maps().unwrap()]);
    (options.heap, options.stop, options.all) = (vec![HEAP], true, true);
    let collector = Collector::new(cache.registry());
    blocking(|| {
        let scan = collector.scan(&options).unwrap();
        scan.visit(|_, roots| {
            // SAFETY: nothing follows these references.
            roots.iter().for_each(|root| unsafe { scan.set(root, root.value() + 1) });
            Revisit::IfItRuns
        });
    });
}

#[test]
fn reference_follows_collections_before_invalidation_after_it_and_in_the_handler() {
    let world = World::precise();
    let mut module = world.module();
    let (park, id) = (import(&mut module, "park"), declare(&mut module, "holds"));
    define(&mut module, id, |code, yielder| {
        let object = code.constant(HEAP.start as i64);
        let call = code.call_with(park, &[yielder]);
        let values = [Recorded::Reference(object), Recorded::Value(yielder)];
        describe_frame(&mut code.builder, call, 0, &values).unwrap();
        object
    });
    let definition = module.definition(id).unwrap();
    definition
        .on_deoptimisation(|frame| {
            let before = frame.value(0) as usize;
            with_roots(Carrier::current().unwrap(), [before], |[copy]| {
                crate::world::park(frame.value(1) as _);
                assert_eq!([copy.get(), frame.value(0) as usize], [before + 1; 2]);
                [frame.value(0)]
            })
        })
        .unwrap();
    module.finalize_definitions().unwrap();

    let [mut valid, mut landing] = [(); 2].map(|()| world.park_in(&module, "holds"));
    collect(&world.cache);
    assert_eq!(valid.resume(), Some(HEAP.start as i64 + 1), "the code's own copy has moved too");
    module.entry(id).invalidate().unwrap();
    assert_eq!(world.cache.reclaim().unwrap().freed, 1);
    collect(&world.cache);
    assert_eq!(landing.resume(), None);
    world.cache.reclaim().unwrap();
    collect(&world.cache);
    assert_eq!(landing.resume(), Some(HEAP.start as i64 + 3));
}

#[test]
fn copy_of_a_reference_in_a_slot_of_the_front_end_follows_it_and_other_words_do_not() {
    let world = World::precise();
    let mut module = world.module();
    let (park, id) = (import(&mut module, "park"), declare(&mut module, "holds"));
    let mut slot = None;
    let context = define(&mut module, id, |code, yielder| {
        let [object, number] = [(); 2].map(|()| code.constant(HEAP.start as i64));
        let words = StackSlotData::new(StackSlotKind::ExplicitSlot, 24, 3);
        let slot = *slot.insert(code.builder.create_sized_stack_slot(words));
        code.builder.declare_value_needs_stack_map(object);
        for (value, offset) in [(object, 0), (object, 8), (object, 16), (number, 8)] {
            code.builder.ins().stack_store(I64, value, slot, offset);
        }
        // The last word is a copy on only one of the ways to the call.
        let [overwrites, waits] = [(); 2].map(|()| code.builder.create_block());
        code.builder.ins().brif(yielder, overwrites, &[], waits, &[]);
        code.builder.switch_to_block(overwrites);
        code.builder.ins().stack_store(I64, number, slot, 16);
        code.builder.ins().jump(waits, &[]);
        code.builder.switch_to_block(waits);
        code.call(park, yielder);
        object
    });
    let buffer = &context.compiled_code().unwrap().buffer;
    let layout = buffer.frame_layout().unwrap();
    let depth = (layout.frame_to_fp_offset - layout.stackslots[slot.unwrap()].offset) as usize;
    let mut landing = Landing::calling(move |frame| {
        // SAFETY: the slot lies there, and the frame is intact.
        let words = unsafe { *((frame.frame_pointer.0 - depth) as *const [usize; 3]) };
        assert_eq!(words, [HEAP.start + 1, HEAP.start, HEAP.start]);
        frame.integers[0] = 5;
    });
    landing.site(buffer.call_sites().next().unwrap().ret_addr as usize, 0);
    module.definition(id).unwrap().land_at(landing);
    module.finalize_definitions().unwrap();

    let mut parked = world.park_in(&module, "holds");
    module.entry(id).invalidate().unwrap();
    assert_eq!(world.cache.await_invalidations().unwrap(), []);
    collect(&world.cache);
    assert_eq!(parked.resume(), Some(5));
}

/// `outer` calls `inner`, which invalidates itself and goes on in `handler`.
fn call_through_a_handler(
    replaces_frame: bool,
    handler: impl Fn(&CodeCache) -> u64 + Send + Sync + 'static,
) -> std::thread::Result<i64> {
    let world = World::precise();
    let (mut module, invalidate) = module_with_invalidate(&world, &[]);
    let (outer, inner) = (declare(&mut module, "outer"), declare(&mut module, "inner"));
    define(&mut module, outer, |code, entry| code.call(inner, entry));
    define(&mut module, inner, |code, entry| {
        with_every_register_in_use(code, |code| {
            let call = code.call_with(invalidate, &[entry]);
            describe_frame(&mut code.builder, call, 0, &[]).unwrap();
            call
        })
    });
    let (cache, definition) = (world.cache.clone(), module.definition(inner).unwrap());
    let landing = definition.on_deoptimisation(move |_| [handler(&cache)]).unwrap();
    if replaces_frame {
        landing.replaces_frame();
    }
    module.finalize_definitions().unwrap();
    let (function, entry) = (module.get_finalized_function(outer), address_of(module.entry(inner)));
    let outcome = world.cache.attach(|_| {
        let outcome = catch_unwind(|| as_function(function)(entry));
        drop(module);
        assert_eq!(world.survivors(), [""; 0], "no anchor is left");
        outcome
    });
    outcome.unwrap()
}

#[test]
fn handler_shows_its_frame_unless_it_replaces_it() {
    let count_frames = |cache: &CodeCache| {
        cache.reclaim().unwrap();
        // SAFETY: they are this stack's.
        let frames = unsafe { Carrier::current().unwrap().anchors().frames(cache.code_range()) };
        frames.iter().filter(|frame| matches!(frame, Frame::Return(_))).count() as u64
    };
    assert_eq!(call_through_a_handler(false, count_frames).unwrap(), 2);
    assert_eq!(call_through_a_handler(true, count_frames).unwrap(), 1);
}

#[test]
fn panic_in_a_handler_passes_the_frame_of_a_freed_body() {
    for replaces_frame in [false, true] {
        let outcome = call_through_a_handler(replaces_frame, |cache| {
            std::panic::resume_unwind(Box::new(cache.reclaim().unwrap().freed))
        });
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&1_usize));
    }
}

#[test]
fn continuation_that_is_dropped_in_an_exit_or_a_handler_is_unwound() {
    extern "C-unwind" fn wait(suspender: &Suspender<(), ()>) -> i64 {
        suspender.suspend(());
        0
    }
    let world = World::precise();
    let mut builder = world.builder();
    builder.symbol("wait", wait as *const u8);
    let mut module = CacheModule::new(builder);
    let (import, id) = (import(&mut module, "wait"), declare(&mut module, "waits"));
    define(&mut module, id, |code, suspender| {
        let call = code.call_with(import, &[suspender]);
        describe_frame(&mut code.builder, call, 0, &[Recorded::Value(suspender)]).unwrap();
        code.result(call)
    });
    // SAFETY: the value is the function's argument.
    let handler =
        |frame: &Deoptimised<'_>| [wait(unsafe { &*(frame.value(0) as *const _) }) as u64];
    module.definition(id).unwrap().on_deoptimisation(handler).unwrap();
    module.finalize_definitions().unwrap();

    // SAFETY: no continuation here borrows a thread-local.
    let stacks = unsafe { StackPool::new(world.cache.registry(), StackConfig::default()) }.unwrap();
    let (waits, local) = (as_function(module.get_finalized_function(id)), Arc::new(()));
    let resume = |parked: &mut Continuation<(), ()>| {
        assert_eq!(world.cache.attach(|it| parked.resume(it, ())).unwrap(), Resumed::Suspended(()));
    };
    let [in_exit, diverted, mut in_handler] = [(); 3].map(|()| {
        let local = local.clone();
        let mut parked = Continuation::new(&stacks, move |suspender, ()| {
            let _local = local;
            waits(std::ptr::from_ref(suspender).expose_provenance() as i64);
        });
        resume(parked.as_mut().unwrap());
        parked.unwrap()
    });
    drop(in_exit);
    module.entry(id).invalidate().unwrap();
    assert_eq!(world.cache.reclaim().unwrap().freed, 1);
    resume(&mut in_handler);
    drop((diverted, in_handler));
    assert_eq!(Arc::strong_count(&local), 1);
}

#[test]
fn results_pass_through_a_handler_in_each_convention() {
    let host = World::new().module().isa().default_call_conv();
    for (convention, returns) in [
        (host, &[F64][..]),
        (CallConv::SystemV, &[I64, F64, I64]),
        (CallConv::Tail, &[I64, F64, I64]),
    ] {
        let world = World::precise();
        let (mut module, invalidate) = module_with_invalidate(&world, &[]);
        let mut signature = signature_of(&module, &[I64], returns);
        signature.call_conv = convention;
        let [inner, middle] = ["inner", "middle"]
            .map(|name| module.declare_function(name, Linkage::Local, &signature).unwrap());
        let outer = declare(&mut module, "outer");
        define_with_results(&mut module, inner, |code, entry| {
            code.call(invalidate, entry);
            let constant = |(&ty, n)| match ty {
                F64 => code.builder.ins().f64const(f64::from_bits(n)),
                _ => code.constant(n as i64),
            };
            returns.iter().zip(1..).map(constant).collect()
        });
        define_with_results(&mut module, middle, |code, entry| {
            let call = code.call_with(inner, &[entry]);
            describe_frame(&mut code.builder, call, 0, &[]).unwrap();
            code.builder.inst_results(call).to_vec()
        });
        define(&mut module, outer, |code, entry| {
            let (call, zero) = (code.call_with(middle, &[entry]), code.constant(0));
            code.builder.inst_results(call).to_vec().into_iter().fold(zero, |digits, result| {
                let digit = code.builder.ins().bitcast(I64, MemFlagsData::new(), result);
                let shifted = code.builder.ins().imul_imm_s(digits, 10);
                code.add(shifted, digit)
            })
        });
        let definition = module.definition(middle).unwrap();
        let expected = match returns.len() {
            1 => definition.on_deoptimisation(|frame| [frame.result(0) + 5]).map(|_| 6),
            _ => definition
                .on_deoptimisation(|frame| [2, 1, 0].map(|it| frame.result(it) + 5))
                .map(|_| 876),
        };
        module.finalize_definitions().unwrap();
        let result =
            world.call(module.get_finalized_function(outer), address_of(module.entry(middle)));
        assert_eq!(result, expected.unwrap(), "{convention}");
    }
}

#[test]
fn what_cannot_be_deoptimised_is_refused_with_the_reason() {
    let world = World::precise();
    let mut module = world.module();
    let (park, id) = (import(&mut module, "park"), declare(&mut module, "waits"));
    define(&mut module, id, |code, yielder| {
        let wide = code.builder.ins().uextend(I128, yielder);
        let call = code.call_with(park, &[yielder]);
        let (result, no_call) = (code.result(call), code.builder.ins().nop());
        for (call, value, reason) in [
            (no_call, Recorded::Value(yielder), "not a `call`"),
            (call, Recorded::Value(wide), "wider than 64 bits"),
            (call, Recorded::Reference(result), "cannot be a root"),
        ] {
            let error =
                describe_frame(&mut code.builder, call, 3, &[value]).unwrap_err().to_string();
            assert!(error.contains("site 3") && error.contains(reason), "{error}");
        }
        result
    });
    let definition = module.definition(id).unwrap();
    let error = definition.on_deoptimisation(|_| []).unwrap_err().to_string();
    assert!(error.contains("`waits`: it has 1 results, and its handler gives 0"), "{error}");
    definition.land_at(Landing::new(CodeAddr(1)));
    assert!(definition.on_deoptimisation(|_| [0]).unwrap_err().to_string().contains("already"));

    let mut signature = signature_of(&module, &[I64; 9], &[]);
    signature.call_conv = CallConv::Tail;
    let id = module.declare_function("pops", Linkage::Local, &signature).unwrap();
    define(&mut module, id, |_, first| first);
    let error = module.definition(id).unwrap().on_deoptimisation(|_| []).unwrap_err().to_string();
    assert!(error.contains("on the stack"), "{error}");
}
