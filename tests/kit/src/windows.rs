//! Win32 fibers, and the state of pages.

use stackwalk::StackBounds;
use std::cell::Cell;
use std::ffi::c_void;
use std::{mem, ptr};
use windows_sys::Win32::System::Memory::{MEM_COMMIT, PAGE_GUARD, VirtualQuery};
pub use windows_sys::Win32::System::Memory::{PAGE_EXECUTE_READ, PAGE_READWRITE};
use windows_sys::Win32::System::ProcessStatus::K32QueryWorkingSetEx;
use windows_sys::Win32::System::Threading::{
    ConvertThreadToFiber, CreateFiberEx, DeleteFiber, GetCurrentProcess, IsThreadAFiber,
    SwitchToFiber, TerminateProcess,
};

/// The protection of the page at `address`, if it is committed and no guard.
pub fn protection(address: usize) -> Option<u32> {
    // SAFETY: all zeros is valid for it, and the call only fills it in.
    let pages = unsafe {
        let mut pages = mem::zeroed();
        assert_ne!(
            VirtualQuery(ptr::without_provenance(address), &mut pages, size_of_val(&pages)),
            0
        );
        pages
    };
    (pages.State == MEM_COMMIT && pages.Protect & PAGE_GUARD == 0).then_some(pages.Protect)
}

/// Whether the page at `address` is in the working set.
pub fn is_resident(address: usize) -> bool {
    let mut query = [address, 0];
    // SAFETY: it is an address, and room for that page's attributes.
    let answered =
        unsafe { K32QueryWorkingSetEx(GetCurrentProcess(), query.as_mut_ptr().cast(), 16) };
    assert_ne!(answered, 0);
    query[1] & 1 != 0
}

/// Dropping it abandons its frames.
pub struct Win32Fiber {
    handle: Cell<*mut c_void>,
    resumer: Cell<*mut c_void>,
    bounds: Cell<Option<StackBounds>>,
    body: Cell<Option<Box<dyn FnOnce(&Win32Fiber)>>>,
}

// SAFETY: the tests keep nothing on these stacks that belongs to a thread, and use each on one thread at a time.
unsafe impl Sync for Win32Fiber {}

impl Win32Fiber {
    /// It runs `body` when it is next entered, and then leaves for good.
    pub fn new(body: impl FnOnce(&Self) + 'static) -> Box<Self> {
        unsafe extern "system" fn start(this: *mut c_void) {
            // SAFETY: it is the box below, which outlives the fiber.
            let this = unsafe { &*this.cast::<Win32Fiber>() };
            this.bounds.set(Some(StackBounds::of_caller()));
            this.leave();
            this.body.take().unwrap()(this);
            this.leave();
        }
        let (handle, resumer) =
            (ptr::null_mut::<c_void>().into(), ptr::null_mut::<c_void>().into());
        let this = Box::new(Self {
            handle,
            resumer,
            bounds: None.into(),
            body: Cell::new(Some(Box::new(body))),
        });
        // SAFETY: `start` never returns.
        this.handle.set(unsafe {
            CreateFiberEx(0, 1 << 20, 0, Some(start), ptr::from_ref(&*this).cast())
        });
        this.enter();
        this
    }

    /// Its stack.
    pub fn bounds(&self) -> StackBounds {
        self.bounds.get().unwrap()
    }

    /// Switches to it.
    #[inline(always)]
    pub fn enter(&self) {
        // SAFETY: the information block has the current fiber at that offset, and this one is not running.
        unsafe {
            assert!(IsThreadAFiber() != 0 || !ConvertThreadToFiber(ptr::null()).is_null());
            std::arch::asm!("mov rax, gs:[0x20]", "mov [rcx], rax", in("rcx") self.resumer.as_ptr(), out("rax") _);
            SwitchToFiber(self.handle.get());
        }
    }

    /// Switches back from it.
    #[inline(always)]
    pub fn leave(&self) {
        // SAFETY: the resumer is waiting in `enter`.
        unsafe { SwitchToFiber(self.resumer.get()) };
    }
}

impl Drop for Win32Fiber {
    fn drop(&mut self) {
        // SAFETY: it is not running.
        unsafe { DeleteFiber(self.handle.get()) };
    }
}

/// Has an access violation end the process, with its code. Otherwise the system looks for a handler through frames that
/// have been freed, and Wine may then end only that thread.
pub(crate) fn end_at_the_first_fault() {
    const ACCESS_VIOLATION: u32 = 0xc000_0005;
    const CONTINUE_SEARCH: i32 = 0;
    /// It is given the address of a pointer to a record, which begins with the code.
    type Handler = unsafe extern "system" fn(*const *const u32) -> i32;
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn AddVectoredExceptionHandler(is_first: u32, handler: Handler) -> *mut c_void;
    }
    unsafe extern "system" fn handle(exception: *const *const u32) -> i32 {
        // SAFETY: the system has passed a whole record.
        unsafe {
            if **exception == ACCESS_VIOLATION {
                TerminateProcess(GetCurrentProcess(), ACCESS_VIOLATION);
            }
        }
        CONTINUE_SEARCH
    }
    // SAFETY: the handler has that signature.
    assert!(!unsafe { AddVectoredExceptionHandler(1, handle) }.is_null());
}
