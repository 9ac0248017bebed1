//! The heap's one kind of object: an immutable cell of a list. Nothing here concerns Exuvia but the root in `cons`.

use codecache::{Carrier, with_roots};
use mmtk::util::copy::{CopySemantics, GCWorkerCopyContext};
use mmtk::util::opaque_pointer::{VMMutatorThread, VMWorkerThread};
use mmtk::util::{Address, ObjectReference};
use mmtk::vm::*;
use mmtk::{AllocationSemantics, memory_manager};

use crate::binding::Binding;

/// The address of a cell, or zero for the empty list.
pub type List = usize;

#[derive(Clone, Copy)]
#[repr(C)]
struct Cell {
    /// For MMTk's forwarding pointer.
    header: usize,
    head: u64,
    tail: List,
}

const SIZE: usize = size_of::<Cell>();
const ALIGN: usize = align_of::<Cell>();

pub fn object(list: List) -> Option<ObjectReference> {
    // SAFETY: it is zero, or an address in the heap.
    ObjectReference::from_raw_address(unsafe { Address::from_usize(list) })
}

pub fn tail_field(cell: ObjectReference) -> Address {
    cell.to_raw_address() + std::mem::offset_of!(Cell, tail)
}

pub fn cons(thread: VMMutatorThread, head: u64, tail: List) -> List {
    let carrier = Carrier::current().expect("a mutator is a carrier");
    with_roots(carrier, [tail], |[tail]| {
        carrier.safepoint();
        let semantics = AllocationSemantics::Default;
        let start = memory_manager::alloc(Binding::mutator(thread), SIZE, ALIGN, 0, semantics);
        let cell = ObjectReference::from_raw_address(start).expect("the heap has room");
        // SAFETY: it has just been allocated.
        unsafe { start.store(Cell { header: 0, head, tail: tail.get() }) };
        memory_manager::post_alloc(Binding::mutator(thread), cell, SIZE, semantics);
        start.as_usize()
    })
}

/// # Safety
/// `list` has been a root at every safepoint since it was made.
pub unsafe fn sum(mut list: List) -> u64 {
    let mut total = 0;
    while let Some(cell) = object(list) {
        // SAFETY: it is reachable.
        let Cell { head, tail, .. } = unsafe { cell.to_raw_address().load() };
        (total, list) = (total + head, tail);
    }
    total
}

pub struct Cells;

impl ObjectModel<Binding> for Cells {
    const GLOBAL_LOG_BIT_SPEC: VMGlobalLogBitSpec = VMGlobalLogBitSpec::side_first();
    const LOCAL_FORWARDING_POINTER_SPEC: VMLocalForwardingPointerSpec =
        VMLocalForwardingPointerSpec::in_header(0);
    const LOCAL_FORWARDING_BITS_SPEC: VMLocalForwardingBitsSpec =
        VMLocalForwardingBitsSpec::in_header(0);
    const LOCAL_MARK_BIT_SPEC: VMLocalMarkBitSpec = VMLocalMarkBitSpec::side_first();
    const LOCAL_LOS_MARK_NURSERY_SPEC: VMLocalLOSMarkNurserySpec =
        VMLocalLOSMarkNurserySpec::side_after(Self::LOCAL_MARK_BIT_SPEC.as_spec());
    const UNIFIED_OBJECT_REFERENCE_ADDRESS: bool = true;
    const OBJECT_REF_OFFSET_LOWER_BOUND: isize = 0;

    fn copy(
        from: ObjectReference,
        semantics: CopySemantics,
        context: &mut GCWorkerCopyContext<Binding>,
    ) -> ObjectReference {
        let start = context.alloc_copy(from, SIZE, ALIGN, 0, semantics);
        let to = Self::get_reference_when_copied_to(from, start);
        Self::copy_to(from, to, start);
        context.post_copy(to, SIZE, semantics);
        to
    }

    fn copy_to(from: ObjectReference, to: ObjectReference, _: Address) -> Address {
        // SAFETY: MMTk gives a live cell, and room for it.
        unsafe { to.to_raw_address().store(Cell { header: 0, ..from.to_raw_address().load() }) };
        to.to_raw_address() + SIZE
    }

    fn get_reference_when_copied_to(_: ObjectReference, to: Address) -> ObjectReference {
        ObjectReference::from_raw_address(to).expect("the heap has room")
    }

    fn get_current_size(_: ObjectReference) -> usize {
        SIZE
    }

    fn get_size_when_copied(_: ObjectReference) -> usize {
        SIZE
    }

    fn get_align_when_copied(_: ObjectReference) -> usize {
        ALIGN
    }

    fn get_align_offset_when_copied(_: ObjectReference) -> usize {
        0
    }

    fn get_type_descriptor(_: ObjectReference) -> &'static [i8] {
        &[]
    }

    fn ref_to_object_start(cell: ObjectReference) -> Address {
        cell.to_raw_address()
    }

    fn ref_to_header(cell: ObjectReference) -> Address {
        cell.to_raw_address()
    }

    fn dump_object(cell: ObjectReference) {
        eprintln!("the cell at {cell}");
    }
}

impl ReferenceGlue<Binding> for Cells {
    type FinalizableType = ObjectReference;

    fn clear_referent(_: ObjectReference) {
        unreachable!("no cell is a weak reference")
    }

    fn get_referent(_: ObjectReference) -> Option<ObjectReference> {
        unreachable!("no cell is a weak reference")
    }

    fn set_referent(_: ObjectReference, _: ObjectReference) {
        unreachable!("no cell is a weak reference")
    }

    fn enqueue_references(references: &[ObjectReference], _: VMWorkerThread) {
        assert!(references.is_empty(), "no cell is a weak reference");
    }
}
