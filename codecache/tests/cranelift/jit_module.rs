//! What a front end written for `JITModule` relies on.

use codecache::Config;
use codecache::cranelift::{CacheBuilder, CacheModule};
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, MemFlagsData};
use cranelift_codegen::isa::CallConv;
use cranelift_module::{
    DataDescription, FuncOrDataId, Linkage, Module, ModuleError, ModuleReloc, ModuleRelocTarget,
    default_libcall_names,
};

use crate::world::*;

extern "C" fn double(x: i64) -> i64 {
    2 * x
}

fn module_with_double(world: &World) -> CacheModule {
    let mut builder = world.builder();
    builder.symbol("double", double as *const u8);
    CacheModule::new(builder)
}

/// A function whose first instruction jumps to `name`, and the relocation that makes it so.
fn jump_to(name: ModuleRelocTarget) -> (&'static [u8], ModuleReloc) {
    if cfg!(target_arch = "x86_64") {
        (
            &[0xe9, 0, 0, 0, 0],
            ModuleReloc { offset: 1, kind: Reloc::X86CallPCRel4, name, addend: -4 },
        )
    } else {
        (&[0, 0, 0, 0x14], ModuleReloc { offset: 0, kind: Reloc::Arm64Call, name, addend: 0 })
    }
}

#[test]
fn functions_of_one_batch_call_each_other() {
    let world = World::new();
    let mut module = world.module();
    let [even, _] = define_even_and_odd(&mut module);
    module.finalize_definitions().unwrap();
    let even = module.get_finalized_function(even);
    assert_eq!([0, 7, 10].map(|n| world.call(even, n)), [1, 0, 1]);
}

#[test]
fn a_module_needs_no_carrier_while_nothing_is_retired() {
    let mut module = World::new().module();
    let id = declare(&mut module, "seven");
    define_constant(&mut module, id, 7);
    module.finalize_definitions().unwrap();
    assert_eq!(as_function(module.get_finalized_function(id))(0), 7);
    // SAFETY: its one address is not used again.
    unsafe { module.free_memory() };
}

#[test]
#[cfg_attr(target_feature = "crt-static", ignore = "a static program has no symbols for dlsym")]
fn host_symbols_come_from_the_table_then_the_latest_lookup_then_dlsym() {
    extern "C" fn negate(x: i64) -> i64 {
        -x
    }
    let world = World::new();
    let mut builder = world.builder();
    builder.symbols([("listed", double as *const u8)]);
    builder.symbol_lookup_fn(Box::new(|name| name.starts_with('l').then_some(double as *const u8)));
    builder
        .symbol_lookup_fn(Box::new(|name| name.starts_with("li").then_some(negate as *const u8)));
    let mut module = CacheModule::new(builder);
    for (name, expected) in [("listed", 200), ("like", -100), ("later", 200), ("toupper", 68)] {
        let (host, caller) = (import(&mut module, name), declare(&mut module, "caller"));
        define(&mut module, caller, |code, x| code.call(host, x));
        module.finalize_definitions().unwrap();
        assert_eq!(world.call(module.get_finalized_function(caller), 100), expected, "{name}");
    }
}

#[test]
fn a_host_function_said_to_be_near_is_reached_at_any_distance() {
    const FAR: usize = 0x1234_5678_9abc_0000;
    let world = World::new();
    let mut builder = world.builder();
    builder.symbol("double", double as *const u8).symbol("far", FAR as *const u8);
    let mut module = CacheModule::new(builder);
    let (host, far) = (import(&mut module, "double"), import(&mut module, "far"));
    let id = declare(&mut module, "caller");
    define(&mut module, id, |code, x| {
        let (doubled, address) = (code.call(host, x), code.function_address(far));
        code.builder.func.dfg.ext_funcs.values_mut().for_each(|callee| callee.colocated = true);
        code.add(doubled, address)
    });
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(id), 4), FAR as i64 + 8);
}

#[test]
fn raw_bytes_reach_the_host_through_a_veneer() {
    let world = World::new();
    let mut module = module_with_double(&world);
    let (host, id) = (import(&mut module, "double"), declare(&mut module, "jump"));
    let (code, reloc) = jump_to(host.into());
    module.define_function_bytes(id, 4, code, &[reloc]).unwrap();
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(id), 21), 42);
}

#[test]
fn a_last_pass_over_the_code_is_published_and_relocated() {
    let world = World::new();
    let mut module = module_with_double(&world);
    let (host, id) = (import(&mut module, "double"), declare(&mut module, "jump"));
    let (code, reloc) = jump_to(host.into());
    let mut backwards = code.to_vec();
    backwards.reverse();
    module.define_function_bytes(id, 4, &backwards, &[reloc]).unwrap();
    module.definition(id).unwrap().code_mut().reverse();
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(id), 21), 42);
}

#[test]
fn the_largest_cache_links_though_an_aarch64_call_cannot_span_it() {
    let world = World::with(|config| config.capacity = Config::MAX_CAPACITY);
    let mut module = world.module();
    let [even, _] = define_even_and_odd(&mut module);
    let id = declare(&mut module, "jump");
    let (code, reloc) = jump_to(even.into());
    module.define_function_bytes(id, 4, code, &[reloc]).unwrap();
    module.finalize_definitions().unwrap();
    let jump = module.get_finalized_function(id);
    assert_eq!([6, 7].map(|n| world.call(jump, n)), [1, 0]);
}

#[test]
fn libcalls_are_resolved_near_or_far() {
    for colocated in ["false", "true"] {
        let world = World::new();
        let flags = [("use_colocated_libcalls", colocated)];
        let builder = CacheBuilder::with_flags(&world.cache, &flags, default_libcall_names());
        let mut module = CacheModule::new(builder.unwrap());
        let (from, to) = (define_word(&mut module, "from", 99), define_word(&mut module, "to", 0));
        let id = declare(&mut module, "copy");
        define(&mut module, id, |code, len| {
            let (from, to) = (code.data_address(from), code.data_address(to));
            code.builder.call_memcpy(code.module.target_config(), to, from, len);
            code.load(to)
        });
        module.finalize_definitions().unwrap();
        assert_eq!(world.call(module.get_finalized_function(id), 8), 99);
    }
}

#[test]
fn the_host_sees_what_code_writes_to_data() {
    let world = World::new();
    let mut module = world.module();
    let (total, id) = (define_word(&mut module, "total", 10), declare(&mut module, "add"));
    define(&mut module, id, |code, x| {
        let address = code.data_address(total);
        let old = code.load(address);
        let new = code.add(old, x);
        code.builder.ins().store(MemFlagsData::trusted(), new, address, 0);
        old
    });
    module.finalize_definitions().unwrap();
    assert_eq!([1, 2].map(|x| world.call(module.get_finalized_function(id), x)), [10, 11]);
    let (address, len) = module.get_finalized_data(total);
    // SAFETY: the object is an aligned word, and no code is running.
    assert_eq!((unsafe { address.cast::<i64>().read() }, len), (13, 8));
}

#[test]
fn data_is_aligned_and_holds_the_addresses_of_other_data() {
    let mut module = World::new().module();
    let [pointer, empty] = [(); 2].map(|()| module.declare_anonymous_data(false, false).unwrap());
    let mut description = DataDescription::new();
    description.define_zeroinit(16);
    description.set_align(4096);
    let target = module.declare_data_in_data(empty, &mut description);
    description.write_data_addr(8, target, 3);
    module.define_data(pointer, &description).unwrap();
    description.clear();
    description.define(Box::default());
    module.define_data(empty, &description).unwrap();
    module.finalize_definitions().unwrap();

    let ((pointer, _), (empty, len)) =
        (module.get_finalized_data(pointer), module.get_finalized_data(empty));
    assert_eq!((pointer.addr() % 4096, len), (0, 0));
    // SAFETY: the object is two aligned words.
    assert_eq!(unsafe { pointer.cast::<[usize; 2]>().read() }, [0, empty.addr() + 3]);
}

#[test]
fn a_function_has_one_address_everywhere_and_across_redefinitions() {
    let world = World::new();
    let mut module = world.module();
    let (target, taker) = (declare(&mut module, "target"), declare(&mut module, "taker"));
    let table = define_table(&mut module, "table", target);
    define_constant(&mut module, target, 0);
    define(&mut module, taker, |code, _| code.function_address(target));
    module.finalize_definitions().unwrap();
    let address = module.get_finalized_function(target);

    for version in 1..4 {
        define_constant(&mut module, target, version);
        module.finalize_definitions().unwrap();
        world.cache.reclaim().unwrap();
        assert_eq!(world.call(address, 0), version);
        assert_eq!(world.call(module.get_finalized_function(taker), 0), address.addr() as i64);
        // SAFETY: the table is one aligned word.
        let in_table = unsafe { module.get_finalized_data(table).0.cast::<*const u8>().read() };
        assert_eq!(in_table, address);
    }
}

#[test]
fn stubs_serve_every_calling_convention() {
    for convention in [CallConv::Fast, CallConv::Tail, CallConv::PreserveAll] {
        let world = World::new();
        let mut module = world.module();
        let mut signature = signature(&module);
        (signature.call_conv, signature.returns) = (convention, Vec::new());
        let (callee, word) = (
            module.declare_anonymous_function(&signature).unwrap(),
            define_word(&mut module, "word", 0),
        );
        define(&mut module, callee, |code, x| {
            let address = code.data_address(word);
            code.builder.ins().store(MemFlagsData::trusted(), x, address, 0);
            x
        });
        let caller = declare(&mut module, "caller");
        define(&mut module, caller, |code, x| {
            // So many values are live across the call that every register holds one.
            let live: Vec<_> = (1..=40).map(|n| code.builder.ins().iadd_imm_s(x, n)).collect();
            let (callee, word) = (code.function(callee), code.data_address(word));
            code.builder.ins().call(callee, &[x]);
            let stored = code.load(word);
            live.into_iter().fold(stored, |sum, value| code.add(sum, value))
        });
        module.finalize_definitions().unwrap();
        let result = world.call(module.get_finalized_function(caller), 1);
        assert_eq!(result, 1 + (2..=41).sum::<i64>(), "{convention}");
    }
}

#[test]
fn an_undefined_weak_symbol_is_null() {
    let world = World::new();
    let mut module = world.module();
    let weak =
        module.declare_function("nobody_has_this", Linkage::Preemptible, &signature(&module));
    let (weak, id) = (weak.unwrap(), declare(&mut module, "taker"));
    define(&mut module, id, |code, _| code.function_address(weak));
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(id), 1), 0);
}

#[test]
fn an_import_can_become_a_definition_before_finalizing() {
    let world = World::new();
    let mut module = module_with_double(&world);
    let (callee, caller) = (import(&mut module, "double"), declare(&mut module, "caller"));
    define(&mut module, caller, |code, x| code.call(callee, x));
    assert_eq!(declare(&mut module, "double"), callee);
    assert_eq!(module.declarations().get_function_decl(callee).linkage, Linkage::Local);
    define_constant(&mut module, callee, 5);
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(caller), 1), 5);
}

#[test]
fn conflicting_declarations_and_definitions_are_errors() {
    use ModuleError::*;
    let mut module = World::new().module();
    let (function, word) = (import(&mut module, "function"), define_word(&mut module, "word", 0));
    assert_eq!(module.get_name("function"), Some(FuncOrDataId::Func(function)));

    let other = module.make_signature();
    let result = module.declare_function("function", Linkage::Local, &other);
    assert!(matches!(result, Err(IncompatibleSignature(..))));
    let result = module.declare_function("word", Linkage::Local, &other);
    assert!(matches!(result, Err(IncompatibleDeclaration(_))));
    let result = module.declare_data("function", Linkage::Local, true, false);
    assert!(matches!(result, Err(IncompatibleDeclaration(_))));
    let result = module.define_function_bytes(function, 4, &[0; 4], &[]);
    assert!(matches!(result, Err(InvalidImportDefinition(_))));
    let result = module.define_data(word, &DataDescription::new());
    assert!(matches!(result, Err(DuplicateDefinition(_))));
    let error = module.declare_anonymous_data(true, true).unwrap_err();
    assert!(error.to_string().contains("thread-local"), "{error}");
}

#[test]
fn a_bad_reference_is_an_error_that_names_it_and_publishes_nothing() {
    let world = World::new();
    let mut module = module_with_double(&world);
    let (good, bad) = (declare(&mut module, "good"), declare(&mut module, "bad"));
    let (host, missing) = (import(&mut module, "double"), import(&mut module, "nobody_has_this"));
    let (code, jump) = jump_to(host.into());
    let absolute = |kind, offset, addend| ModuleReloc { kind, offset, addend, ..jump.clone() };
    for (reloc, message) in [
        (jump_to(missing.into()).1, "Undeclared identifier: nobody_has_this"),
        (jump_to(ModuleRelocTarget::FunctionOffset(good, 1)).1, "inside another function"),
        (absolute(Reloc::Abs8, 2, 0), "Abs8 relocation at offset 2 of `bad` lies outside"),
        (absolute(Reloc::Abs4, 0, 1 << 32), "cannot reach its target"),
        (ModuleReloc { addend: 1 << 50, ..jump.clone() }, "cannot reach its target"),
        (absolute(Reloc::RiscvCallPlt, 0, 0), "not supported"),
    ] {
        define_constant(&mut module, good, 1);
        module.define_function_bytes(bad, 4, code, &[reloc]).unwrap();
        let error = module.finalize_definitions().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
        assert_eq!(world.survivors(), [""; 0]);
    }
}

#[test]
fn flags_reach_the_compiler() {
    let world = World::new();
    let with_flag =
        |flag| CacheBuilder::with_flags(&world.cache, &[(flag, "true")], default_libcall_names());
    assert!(matches!(with_flag("no_such_flag"), Err(ModuleError::Flag(_))));
    let mut module = CacheModule::new(with_flag("enable_pinned_reg").unwrap());
    let (inner, outer) = (declare(&mut module, "inner"), declare(&mut module, "outer"));
    define(&mut module, inner, |code, _| code.builder.ins().get_pinned_reg(I64));
    define(&mut module, outer, |code, x| {
        let saved = code.builder.ins().get_pinned_reg(I64);
        code.builder.ins().set_pinned_reg(x);
        let result = code.call(inner, saved);
        code.builder.ins().set_pinned_reg(saved);
        result
    });
    module.finalize_definitions().unwrap();
    assert_eq!(world.call(module.get_finalized_function(outer), 77), 77);
}
