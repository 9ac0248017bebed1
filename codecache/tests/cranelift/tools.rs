//! What the unwinder, debuggers and perf are told. The system tests run the real ones.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fs, ptr, slice};

use codecache::cranelift::CacheModule;
#[cfg(unix)]
use codecache::tools::{GdbJit, JitDump};
use codecache::{LineRow, Location, Symbol};
use continuations::{Continuation, Resumed, StackConfig, StackPool, Suspender};
use cranelift_codegen::ir::SourceLoc;
use cranelift_module::{FuncId, Module};
use gimli::UnwindSection;

use crate::world::*;

/// Defines `outer` to call `inner`, and `inner` to call the host function `host`.
fn define_nested(module: &mut CacheModule, host: &str) -> *const u8 {
    let (host, inner, outer) =
        (import(module, host), declare(module, "inner"), declare(module, "outer"));
    for (id, callee) in [(inner, host), (outer, inner)] {
        define(module, id, |code, x| {
            let result = code.call(callee, x);
            code.add(result, x)
        });
    }
    module.finalize_definitions().unwrap();
    module.get_finalized_function(outer)
}

/// Defines a function that starts on line 10 of `guest.src`, and has code on lines 11 and 12.
fn define_with_lines(module: &mut CacheModule, name: &str) -> FuncId {
    let id = declare(module, name);
    define(module, id, |code, x| {
        code.builder.set_srcloc(SourceLoc::new(11));
        code.return_if_zero(x, 0);
        code.builder.set_srcloc(SourceLoc::new(12));
        code.add(x, x)
    });
    module.definition(id).unwrap().source("guest.src", 10).tag(77);
    module.finalize_definitions().unwrap();
    id
}

fn body_of(world: &World, module: &CacheModule, id: FuncId) -> (Location, Arc<Symbol>) {
    let location = world.cache.lookup(module.entry(id).cell().load()).unwrap();
    (location, world.cache.symbol(location.body).unwrap())
}

#[test]
fn panic_passes_through_compiled_frames_also_at_a_reused_address() {
    extern "C-unwind" fn fail(x: i64) -> i64 {
        panic::resume_unwind(Box::new(x))
    }
    let world = World::new();
    for round in 0..4 {
        let mut builder = world.builder();
        builder.symbol("fail", fail as *const u8);
        let mut module = CacheModule::new(builder);
        // A different layout each time, so that stale unwind information would be wrong.
        if round % 2 == 1 {
            define_with_lines(&mut module, "padding");
        }
        let outer = define_nested(&mut module, "fail");
        let caught = panic::catch_unwind(AssertUnwindSafe(|| world.call(outer, round)));
        assert_eq!(caught.unwrap_err().downcast_ref(), Some(&round));
        drop(module);
        assert_eq!(world.survivors(), [""; 0]);
    }
}

#[test]
fn unwinding_a_coroutine_parked_in_retired_code_runs_its_destructors() {
    let world = World::new();
    let (mut module, local) = (world.module(), Arc::new(()));
    define_nested(&mut module, "park");
    let parked = world.park_with(&module, "outer", local.clone());
    drop(module);
    assert_eq!(world.survivors(), ["inner", "outer", "stub_to_inner"]);
    parked.unwind();
    assert_eq!(Arc::strong_count(&local), 1);
    assert_eq!(world.survivors(), [""; 0]);
}

#[test]
fn dropping_a_parked_continuation_unwinds_it_if_the_cache_is_unwindable() {
    extern "C-unwind" fn suspend(suspender: *const Suspender<(), i64>) -> i64 {
        // SAFETY: compiled code passes on the argument that the continuation gave it.
        unsafe { &*suspender }.suspend(0);
        0
    }
    for unwind in [false, true] {
        let world = World::with(|config| config.unwindable = unwind);
        let mut builder = world.builder();
        builder.symbol("suspend", suspend as *const u8);
        let mut module = CacheModule::new(builder);
        let outer = as_function(define_nested(&mut module, "suspend"));

        // SAFETY: no continuation here borrows a thread-local.
        let stacks =
            unsafe { StackPool::new(world.cache.registry(), StackConfig::default()) }.unwrap();
        let local = Arc::new(());
        let moved = local.clone();
        let mut continuation = Continuation::new(&stacks, move |suspender, ()| {
            let _local = moved;
            outer(ptr::from_ref(suspender).expose_provenance() as i64)
        })
        .unwrap();
        let resumed = world.cache.attach(|carrier| continuation.resume(carrier, ()));
        assert_eq!(resumed.unwrap(), Resumed::Suspended(0));
        drop((continuation, module));
        assert_eq!(Arc::strong_count(&local), if unwind { 1 } else { 2 });
        assert_eq!(world.survivors(), [""; 0]);
    }
}

#[test]
fn body_carries_its_name_tag_file_and_lines() {
    let world = World::new();
    let mut module = world.module();
    let id = define_with_lines(&mut module, "f");
    let (body, symbol) = body_of(&world, &module, id);
    assert_eq!(body.tag, 77);
    assert_eq!((&*symbol.name, symbol.file.as_deref()), ("f", Some("guest.src")));
    let mut lines: Vec<_> = symbol.lines.iter().map(|row| row.line).collect();
    lines.sort();
    lines.dedup();
    assert_eq!((symbol.lines[0], lines), (LineRow::new(0, 10), vec![10, 11, 12]));
}

#[cfg(unix)]
#[test]
fn unwind_information_is_right_at_each_return() {
    let world = World::new();
    let mut module = world.module();
    let (park, id) = (import(&mut module, "park"), declare(&mut module, "two_returns"));
    define(&mut module, id, |code, x| {
        code.return_if_zero(x, 0);
        code.call(park, x)
    });
    module.finalize_definitions().unwrap();
    let (body, symbol) = body_of(&world, &module, id);

    let section = gimli::EhFrame::new(&symbol.eh_frame, gimli::LittleEndian);
    let (bases, mut context) = (gimli::BaseAddresses::default(), gimli::UnwindContext::new());
    let start = body.start.0 as u64;
    let frame = section.fde_for_address(&bases, start, gimli::EhFrame::cie_from_offset).unwrap();
    let mut table = frame.rows(&section, &bases, &mut context).unwrap();
    let mut rules = Vec::new();
    while let Some(row) = table.next_row().unwrap() {
        rules.extend((row.start_address() < row.end_address()).then(|| row.cfa().clone()));
    }
    // As on entry, at two returns; and inside the frame again between them.
    assert_eq!(rules.iter().filter(|rule| **rule == rules[0]).count(), 3, "{rules:?}");
    assert!(rules.windows(2).all(|pair| pair[0] != pair[1]), "{rules:?}");
}

/// This test program plays another JIT: it has its own definitions of the interface's symbols.
#[repr(C)]
struct Descriptor {
    version: u32,
    action: u32,
    relevant: *mut Node,
    first: *mut Node,
}

#[repr(C)]
struct Node {
    next: *mut Node,
    previous: *mut Node,
    object: *const u8,
    len: usize,
}

#[unsafe(no_mangle)]
static mut __jit_debug_descriptor: Descriptor =
    Descriptor { version: 1, action: 0, relevant: ptr::null_mut(), first: ptr::null_mut() };

thread_local! {
    /// The action of each notice, and whether its object describes a function of ours.
    static NOTICES: RefCell<Vec<(u32, bool)>> = const { RefCell::new(Vec::new()) };
}

#[unsafe(no_mangle)]
extern "C" fn __jit_debug_register_code() {
    // SAFETY: one test uses the interface, and a notice always has a valid node.
    let (action, object) = unsafe {
        let node = &*__jit_debug_descriptor.relevant;
        (__jit_debug_descriptor.action, slice::from_raw_parts(node.object, node.len))
    };
    assert!(object.starts_with(b"\x7fELF"));
    NOTICES.with_borrow_mut(|notices| notices.push((action, object.contains(&b'~'))));
}

#[cfg(unix)]
fn push_foreign_node() -> *mut Node {
    // SAFETY: one test uses the interface, and the list is valid.
    unsafe {
        let next = __jit_debug_descriptor.first;
        let node = Node { next, previous: ptr::null_mut(), object: ptr::null(), len: 0 };
        let node = Box::into_raw(Box::new(node));
        next.as_mut().into_iter().for_each(|next| next.previous = node);
        __jit_debug_descriptor.first = node;
        node
    }
}

/// The nodes, after a check of every backward link.
#[cfg(unix)]
fn debugger_list() -> Vec<*mut Node> {
    let mut nodes = Vec::new();
    // SAFETY: one test uses the interface, and the list is valid.
    unsafe {
        let mut node = __jit_debug_descriptor.first;
        while !node.is_null() {
            assert_eq!((*node).previous, nodes.last().copied().unwrap_or_default());
            nodes.push(node);
            node = (*node).next;
        }
    }
    nodes
}

#[cfg(unix)]
#[test]
fn forty_thousand_bodies_share_the_debugger_list_with_another_jit() {
    const BODIES: usize = 40_000;
    const REGISTER: u32 = 1;
    const UNREGISTER: u32 = 2;
    // The first 500 have one each, the rest come 256 at a time, and `flush` adds the last few.
    const OBJECTS: usize = 500 + (BODIES - 500).div_ceil(256);
    let gdb = Arc::new(GdbJit::new());
    let world = World::with(|config| config.observers.push(gdb.clone()));
    let mut module = world.module();
    let older = push_foreign_node();
    for index in 0..BODIES {
        let id = declare(&mut module, &format!("~{index}"));
        module.define_function_bytes(id, 4, &[0; 4], &[]).unwrap();
        // Among them, names and files that neither ELF nor DWARF can hold as they are.
        if let Some(file) = ["", "a\0b", "guest.src"].get(index) {
            module.definition(id).unwrap().name(format!("~{file}")).source(*file, 1);
        }
    }
    module.finalize_definitions().unwrap();
    assert_eq!(NOTICES.with_borrow(Vec::len), OBJECTS - 1);
    (0..2).for_each(|_| gdb.flush());
    let newer = push_foreign_node();
    let permanent = 2;
    assert_eq!(debugger_list().len(), OBJECTS + permanent + 2);
    assert_eq!(NOTICES.take(), vec![(REGISTER, true); OBJECTS]);

    drop(module);
    assert_eq!(world.survivors(), [""; 0]);
    assert!(matches!(debugger_list()[..], [first, _, _, last] if (first, last) == (newer, older)));
    let notices = NOTICES.take();
    let count = |action| notices.iter().filter(|&&notice| notice == (action, true)).count();
    assert_eq!(count(UNREGISTER), OBJECTS + count(REGISTER));
    assert!(notices.len() < BODIES / 10, "{} notices", notices.len());
    // The empty object makes gdb withdraw its breakpoints before the addresses are reused.
    assert!(notices.ends_with(&[(REGISTER, false), (UNREGISTER, false)]));
}

#[cfg(unix)]
#[test]
fn nul_in_a_name_does_not_end_it_in_the_jitdump() {
    let directory = tempfile::tempdir().unwrap();
    let dump = Arc::new(JitDump::create(directory.path()).unwrap());
    let world = World::with(|config| config.observers.push(dump.clone()));
    let mut module = world.module();
    define_with_lines(&mut module, "a\0b");
    let bytes = fs::read(dump.path()).unwrap();
    assert!(bytes.windows(5).any(|window| window == b"a\\0b\0"));
}

#[cfg(unix)]
#[test]
fn jitdump_holds_the_lines_then_the_code_of_each_body() {
    let directory = tempfile::tempdir().unwrap();
    let dump = Arc::new(JitDump::create(directory.path()).unwrap());
    let world = World::with(|config| config.observers.push(dump.clone()));
    let mut module = world.module();
    let id = define_with_lines(&mut module, "f");
    let (body, _) = body_of(&world, &module, id);
    dump.status().unwrap();

    let bytes = fs::read(dump.path()).unwrap();
    let word = |at: usize| u32::from_ne_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let address = |at: usize| usize::from_ne_bytes(*bytes[at..].first_chunk().unwrap());
    assert_eq!((word(0), word(20)), (0x4a69_5444, std::process::id() as usize));
    let lines = word(8);
    assert_eq!((word(lines), address(lines + 16), word(lines + 40)), (2, body.start.0, 10));
    assert!(bytes[lines + 48..].starts_with(b"guest.src\0"));
    let load = lines + word(lines + 4);
    assert_eq!((word(load), address(load + 32), address(load + 40)), (0, body.start.0, body.len));
    // SAFETY: the body is current, so its code is mapped.
    let code =
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(body.start.0), body.len) };
    assert_eq!(bytes[load + 56..], [b"f\0", code].concat());
}

#[cfg(unix)]
#[test]
fn jitdump_names_the_call_that_failed_and_spares_a_file_in_use() {
    let directory = tempfile::tempdir().unwrap();
    let failure = |directory| JitDump::create(directory).err().unwrap().to_string();
    assert!(failure(directory.path().join("absent")).starts_with("open of "));

    let first = JitDump::create(&directory).unwrap();
    assert!(failure(directory.path().to_owned()).starts_with("flock of "));
    assert_eq!(fs::metadata(first.path()).unwrap().len(), 40);
    drop(first);
    assert_eq!(fs::metadata(JitDump::create(&directory).unwrap().path()).unwrap().len(), 40);
}
