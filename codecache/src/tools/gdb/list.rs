//! The GDB JIT interface, which lldb reads too.
//!
//! The process keeps a list of ELF objects under a well-known symbol, and calls a well-known
//! function after each change. A debugger has a breakpoint on that function, and reads the whole
//! list when it attaches.
//!
//! Another JIT in the program shares both symbols with us, but not our lock. So our nodes lie
//! between two permanent, empty ones, and after placing those we write no link that it writes:
//!
//! ```text
//! descriptor.first ─► theirs ⇄ opening ⇄ ours ⇄ ours ⇄ closing ⇄ theirs
//! ```

use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering::Release, fence};

use super::elf;
use crate::sys::debugger_interface;
use crate::tools::lock::ForkSafeLock;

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
    object: *mut u8,
    object_len: usize,
}

#[derive(Clone, Copy)]
enum Action {
    Register = 1,
    Unregister = 2,
}

/// Our stretch of the list. The interface makes it one per process.
static LIST: ForkSafeLock<Option<List>> =
    ForkSafeLock::new(None, |list| list.iter_mut().for_each(List::mend));

struct List {
    descriptor: *mut Descriptor,
    breakpoint: extern "C" fn(),
    opening: NonNull<Node>,
    closing: NonNull<Node>,
}

// SAFETY: the nodes are touched only under `LIST`.
unsafe impl Send for List {}

impl List {
    fn new() -> Self {
        let (descriptor, breakpoint) = debugger_interface().expect("`GdbJit` has asked");
        let descriptor = descriptor.cast::<Descriptor>();
        let [closing, opening] = [Node::leak(elf::empty()), Node::leak(elf::empty())];
        for node in [closing, opening].map(NonNull::as_ptr) {
            // SAFETY: the node is ours and is never freed, and the interface keeps `first` valid.
            unsafe {
                (*node).next = (*descriptor).first;
                if let Some(next) = NonNull::new((*node).next) {
                    (*next.as_ptr()).previous = node;
                }
                (*descriptor).first = node;
            }
        }
        Self { descriptor, breakpoint, opening, closing }
    }

    /// After a change that was cut short by `fork`. The forward links are whole at every instant.
    fn mend(&mut self) {
        let mut node = self.opening.as_ptr();
        while node != self.closing.as_ptr() {
            // SAFETY: `&mut self` shows that we hold `LIST`, and each node up to the closing one is ours.
            unsafe {
                (*(*node).next).previous = node;
                node = (*node).next;
            }
        }
    }

    fn notify(&mut self, action: Action, node: *mut Node) {
        // SAFETY: `&mut self` shows that we hold `LIST`. The function does nothing.
        unsafe {
            (*self.descriptor).relevant = node;
            (*self.descriptor).action = action as u32;
            (self.breakpoint)();
            (*self.descriptor).action = 0;
            (*self.descriptor).relevant = ptr::null_mut();
        }
    }
}

impl Node {
    fn leak(object: Vec<u8>) -> NonNull<Self> {
        let (object_len, object) = (object.len(), Box::into_raw(object.into_boxed_slice()).cast());
        let (next, previous) = (ptr::null_mut(), ptr::null_mut());
        Box::leak(Box::new(Self { next, previous, object, object_len })).into()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // SAFETY: `leak` made these two fields from a box.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.object, self.object_len)) });
    }
}

/// An object that debuggers know of until this is dropped. Both steps take constant time.
#[derive(Debug)]
pub(super) struct Registration(NonNull<Node>);

// SAFETY: the node is touched only under `LIST`.
unsafe impl Send for Registration {}

impl Registration {
    pub(super) fn new(object: Vec<u8>) -> Self {
        let registration = Node::leak(object);
        LIST.with(|list| {
            let list = list.get_or_insert_with(List::new);
            let (node, opening) = (registration.as_ptr(), list.opening.as_ptr());
            // SAFETY: we hold `LIST`, and the node after the opening one is always ours.
            unsafe {
                ((*node).previous, (*node).next) = (opening, (*opening).next);
                (*(*node).next).previous = node;
                // For `mend`, and a debugger that attaches now: a node is complete before it is linked.
                fence(Release);
                (*opening).next = node;
            }
            list.notify(Action::Register, node);
        });
        Self(registration)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let node = self.0.as_ptr();
        LIST.with(|list| {
            // SAFETY: we hold `LIST`, and both neighbours are ours.
            unsafe {
                (*(*node).previous).next = (*node).next;
                (*(*node).next).previous = (*node).previous;
            }
            list.get_or_insert_with(List::new).notify(Action::Unregister, node);
        });
        // SAFETY: it came from `Node::leak`, and neither the list nor a debugger refers to it now.
        drop(unsafe { Box::from_raw(node) });
    }
}
