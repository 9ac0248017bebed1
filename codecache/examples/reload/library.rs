//! Loading a copy of the plug-in, and finding the memory that it takes.

use std::ffi::{CStr, CString, c_int, c_long, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(crate) type Pause = extern "C" fn(*mut c_void);
pub(crate) type Work = extern "C" fn(Pause, *mut c_void) -> c_long;

/// Dropping it calls `dlclose`.
pub(crate) struct Library {
    handle: *mut c_void,
    /// From the first byte of its first segment to the end of its last.
    pub(crate) memory: Range<usize>,
}

// SAFETY: any thread may use a handle.
unsafe impl Send for Library {}

impl Library {
    /// The loader would give the same copy again for the same file, so this loads one that it then deletes.
    pub(crate) fn load(original: &Path, version: c_long) -> std::io::Result<Self> {
        let file = original.with_file_name(format!("copy-{version}.so"));
        std::fs::copy(original, &file)?;
        let name = CString::new(file.as_os_str().as_bytes())?;
        // SAFETY: it is our own library, which has no constructor.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null(), "cannot load {}", file.display());
        std::fs::remove_file(file)?;
        let library = Self { handle, memory: memory_of(&name) };
        // SAFETY: that is the variable's type, and nothing runs the library yet.
        unsafe { library.symbol(c"version").cast::<c_long>().write(version) };
        Ok(library)
    }

    pub(crate) fn symbol(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the handle is open.
        unsafe { libc::dlsym(self.handle, name.as_ptr()) }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: that nothing is in the library any more is what the example is about.
        unsafe { libc::dlclose(self.handle) };
    }
}

fn memory_of(name: &CStr) -> Range<usize> {
    struct Search<'a>(&'a CStr, Option<Range<usize>>);
    extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object truly, and passes on the pointer from below.
        let (search, name, base, headers) = unsafe {
            let object = &*object;
            let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            (
                &mut *search.cast::<Search<'_>>(),
                CStr::from_ptr(object.dlpi_name),
                object.dlpi_addr,
                headers,
            )
        };
        if name == search.0 {
            let loaded = headers.iter().filter(|it| it.p_type == libc::PT_LOAD);
            let segments = loaded
                .map(|it| (base + it.p_vaddr) as usize..(base + it.p_vaddr + it.p_memsz) as usize);
            search.1 = segments.reduce(|first, last| first.start..last.end);
        }
        search.1.is_some().into()
    }
    let mut search = Search(name, None);
    // SAFETY: `visit` takes that pointer.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1.expect("it has been loaded")
}
