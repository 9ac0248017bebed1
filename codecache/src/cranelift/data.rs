//! The memory of data objects. It is on the heap, so it is never executable and takes no room from
//! code.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::{io, slice};

use cranelift_codegen::binemit::Reloc;
use cranelift_module::{DataDescription, Init, ModuleError, ModuleReloc, ModuleResult};

use super::error;

/// What an object gets if it asks for no alignment: enough for any scalar or vector.
const DEFAULT_ALIGNMENT: u64 = 16;

/// A data object that is defined but not yet finalized.
pub(super) struct DataDefinition {
    pub(super) memory: DataMemory,
    pub(super) relocs: Vec<ModuleReloc>,
}

impl DataDefinition {
    pub(super) fn new(name: &str, description: &DataDescription) -> ModuleResult<Self> {
        let (len, contents) = match &description.init {
            Init::Uninitialized => return Err(error::backend(format!("`{name}` has no contents"))),
            Init::Zeros { size } => (*size, &[][..]),
            Init::Bytes { contents } => (contents.len(), &contents[..]),
        };
        let alignment = description.align.unwrap_or(DEFAULT_ALIGNMENT) as usize;
        let mut memory =
            DataMemory::zeroed(len, alignment).map_err(|err| ModuleError::Allocation { err })?;
        memory.bytes()[..contents.len()].copy_from_slice(contents);
        Ok(Self { memory, relocs: description.all_relocs(Reloc::Abs8).collect() })
    }
}

/// An allocation that compiled code reads and writes behind Rust's back.
pub(super) struct DataMemory {
    start: NonNull<u8>,
    layout: Layout,
    len: usize,
}

// SAFETY: it owns its allocation, as a `Box<[u8]>` does.
unsafe impl Send for DataMemory {}

impl DataMemory {
    fn zeroed(len: usize, alignment: usize) -> io::Result<Self> {
        let layout = Layout::from_size_align(len.max(1), alignment).map_err(io::Error::other)?;
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        Ok(Self { start: NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?, layout, len })
    }

    pub(super) fn address(&self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialized. No code can reach them yet: before it can, `self`
        // moves into its keeper, which lends it to nobody.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for DataMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}
