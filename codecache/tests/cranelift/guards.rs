//! What a module does so that safe calls cannot make its code run wild.

use codecache::CodeAddr;
use codecache::cranelift::{CacheBuilder, CacheModule};
use cranelift_codegen::ir::{InstBuilder, StackSlotData, StackSlotKind, types::I64};
use cranelift_codegen::settings;
use cranelift_module::default_libcall_names;

use crate::world::*;

#[test]
fn stub_cannot_be_retired_from_outside() {
    let world = World::new();
    let mut module = world.module();
    let id = declare(&mut module, "answer");
    define_constant(&mut module, id, 42);
    module.finalize_definitions().unwrap();
    let stub = module.get_finalized_function(id);
    assert!(!world.cache.retire(world.cache.lookup(CodeAddr(stub.addr())).unwrap().body));
    assert_eq!(world.survivors(), ["answer", "stub_to_answer"]);
    assert_eq!(world.call(stub, 0), 42);
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "runs itself again, and CI emulates this target")]
fn call_of_a_retired_function_stops_and_names_it() {
    testkit::aborts("no body and no fallback: `answer`", || {
        let world = World::new();
        let mut module = world.module();
        let id = declare(&mut module, "answer");
        define_constant(&mut module, id, 42);
        module.finalize_definitions().unwrap();
        module.entry(id).retire();
        world.call(module.get_finalized_function(id), 0);
    });
}

const FRAME: usize = 256 << 10;

/// Whether a function whose frame is [`FRAME`] bytes, of which it uses none, touches all its pages.
fn probes(builder: impl FnOnce(&World) -> CacheBuilder) -> bool {
    let world = World::new();
    let mut module = CacheModule::new(builder(&world));
    let id = declare(&mut module, "large");
    define(&mut module, id, |code, _| {
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, FRAME as u32, 3);
        let slot = code.builder.create_sized_stack_slot(slot);
        code.builder.ins().stack_addr(I64, slot, 0)
    });
    module.finalize_definitions().unwrap();
    let large = as_function(module.get_finalized_function(id));

    // Unoptimised, the frames on the way to the function take a few pages.
    let mut memory = vec![u128::MAX; 2 * FRAME / size_of::<u128>()];
    struct Borrowed(std::ops::Range<*mut u128>);
    // SAFETY: the memory is aligned and outlives the call, which cannot overflow it.
    unsafe impl corosensei::stack::Stack for Borrowed {
        fn base(&self) -> corosensei::stack::StackPointer {
            self.0.end.expose_provenance().try_into().unwrap()
        }
        fn limit(&self) -> corosensei::stack::StackPointer {
            self.0.start.expose_provenance().try_into().unwrap()
        }
        #[cfg(windows)]
        fn teb_fields(&self) -> corosensei::stack::StackTebFields {
            let (low, high) = (self.limit().get(), self.base().get());
            corosensei::stack::StackTebFields {
                StackBase: high,
                StackLimit: low,
                DeallocationStack: low,
                GuaranteedStackBytes: 0,
            }
        }
        #[cfg(windows)]
        fn update_teb_fields(&mut self, _: usize, _: usize) {}
    }
    corosensei::on_stack(Borrowed(memory.as_mut_ptr_range()), || large(0));
    let mut pages = memory[memory.len() / 2..][..memory.len() / 4].chunks(4096 / size_of::<u128>());
    pages.all(|page| page.iter().any(|&word| word != u128::MAX))
}

#[test]
fn large_frame_touches_every_page_and_so_any_guard() {
    assert!(probes(World::builder));
    assert!(probes(|world| {
        let isa =
            cranelift_native::builder().unwrap().finish(settings::Flags::new(settings::builder()));
        CacheBuilder::with_isa(&world.cache, isa.unwrap(), default_libcall_names())
    }));
    assert!(!probes(|world| {
        let off = [("enable_probestack", "false")];
        CacheBuilder::with_flags(&world.cache, &off, default_libcall_names()).unwrap()
    }));
}
