//! Machine code that calls back into Rust.

use stackwalk::{Anchor, Carrier, ReturnAddr, StackAddr};

type Callback = extern "C" fn(*mut (), StackAddr, ReturnAddr);

/// `host(data, callback)` calls `callback(data, its frame pointer, the return address)`.
pub type Host = extern "C" fn(*mut (), Callback);

/// The pieces of a [`Host`], and fillers.
#[cfg(target_arch = "x86_64")]
pub mod code {
    /// Makes a frame, and ends in the call.
    #[cfg(not(windows))]
    pub const UP_TO_THE_CALL: &[u8] = &[
        0x55, // push rbp
        0x48, 0x89, 0xe5, // mov rbp, rsp
        0x48, 0x89, 0xf0, // mov rax, rsi
        0x48, 0x89, 0xee, // mov rsi, rbp
        0x48, 0x8d, 0x15, 2, 0, 0, 0, // lea rdx, [rip + 2]
        0xff, 0xd0, // call rax
    ];
    /// Makes a frame, and ends in the call.
    #[cfg(windows)]
    pub const UP_TO_THE_CALL: &[u8] = &[
        0x55, // push rbp
        0x48, 0x89, 0xe5, // mov rbp, rsp
        0x48, 0x83, 0xec, 32, // sub rsp, 32
        0x48, 0x89, 0xd0, // mov rax, rdx
        0x48, 0x89, 0xea, // mov rdx, rbp
        0x4c, 0x8d, 0x05, 2, 0, 0, 0, // lea r8, [rip + 2]
        0xff, 0xd0, // call rax
    ];
    /// Makes a frame, with the shadow space that Windows needs, and ends in a direct call that can be patched.
    pub const UP_TO_A_DIRECT_CALL: &[u8] =
        &[0x55, 0x48, 0x89, 0xe5, 0x48, 0x83, 0xec, 32, 0xe8, 0, 0, 0, 0];
    /// Where that call begins.
    pub const DIRECT_CALL: usize = 8;
    /// Leaves the frame, and returns.
    pub const EPILOGUE: &[u8] = &[0xc9, 0xc3];
    /// The same for a frame with locals.
    pub const LONG_EPILOGUE: &[u8] = EPILOGUE;
    /// The numbers of the registers that hold the first two arguments.
    pub const ARGUMENTS: [u8; 2] = if cfg!(windows) { [1, 2] } else { [7, 6] };

    /// [`UP_TO_THE_CALL`], with `local` in each of the two words below the frame pointer.
    pub fn up_to_the_call_with(local: u16) -> Vec<u8> {
        let push = [&[0x68][..], &u32::from(local).to_le_bytes()].concat();
        [&UP_TO_THE_CALL[..4], &push, &push, &UP_TO_THE_CALL[4..]].concat()
    }

    /// Does nothing.
    pub const NOP: &[u8] = &[0x90];
    /// What a cache fills unused bytes with.
    pub const TRAP: [u8; 4] = [0xcc; 4];
}

/// The pieces of a [`Host`], and fillers.
#[cfg(target_arch = "aarch64")]
pub mod code {
    /// Makes a frame, and ends in the call.
    pub const UP_TO_THE_CALL: &[u8] = &[
        0xfd, 0x7b, 0xbf, 0xa9, // stp x29, x30, [sp, #-16]!
        0xfd, 0x03, 0x00, 0x91, // mov x29, sp
        0xe3, 0x03, 0x01, 0xaa, // mov x3, x1
        0xe1, 0x03, 0x1d, 0xaa, // mov x1, x29
        0x42, 0x00, 0x00, 0x10, // adr x2, #8
        0x60, 0x00, 0x3f, 0xd6, // blr x3
    ];
    /// Makes a frame, and ends in a direct call that can be patched.
    pub const UP_TO_A_DIRECT_CALL: &[u8] =
        &[0xfd, 0x7b, 0xbf, 0xa9, 0xfd, 0x03, 0x00, 0x91, 0, 0, 0, 0x94];
    /// Where that call begins.
    pub const DIRECT_CALL: usize = 8;
    /// Leaves the frame, and returns.
    pub const EPILOGUE: &[u8] = &[0xfd, 0x7b, 0xc1, 0xa8, 0xc0, 0x03, 0x5f, 0xd6];
    /// The same for a frame with locals: `mov sp, x29` comes first.
    pub const LONG_EPILOGUE: &[u8] =
        &[0xbf, 0x03, 0x00, 0x91, 0xfd, 0x7b, 0xc1, 0xa8, 0xc0, 0x03, 0x5f, 0xd6];

    /// [`UP_TO_THE_CALL`], with `local` in each of the two words below the frame pointer.
    pub fn up_to_the_call_with(local: u16) -> Vec<u8> {
        // movz x9, local; stp x9, x9, [sp, -16]!
        let push = [0xd280_0009 | u32::from(local) << 5, 0xa9bf_27e9].map(u32::to_le_bytes);
        [&UP_TO_THE_CALL[..8], push.as_flattened(), &UP_TO_THE_CALL[8..]].concat()
    }

    /// Does nothing.
    pub const NOP: &[u8] = &[0x1f, 0x20, 0x03, 0xd5];
    /// What a cache fills unused bytes with.
    pub const TRAP: [u8; 4] = [0x00, 0x00, 0x20, 0xd4];
}

/// Gives `call` the arguments with which a [`Host`] runs `work` inside its frame.
///
/// # Safety
///
/// `call` passes them to a `Host` on the calling carrier, and does nothing else with them.
pub unsafe fn with_arguments<F: FnOnce(), R>(
    work: F,
    call: impl FnOnce((*mut (), Callback)) -> R,
) -> R {
    extern "C" fn callback<F: FnOnce()>(work: *mut (), fp: StackAddr, return_addr: ReturnAddr) {
        let (anchors, anchor) =
            (Carrier::current().unwrap().anchors(), Anchor::exit(fp, return_addr));
        // SAFETY: the anchor describes our caller and stays put; `work` is the local below.
        unsafe {
            anchors.push(&anchor);
            (*work.cast::<Option<F>>()).take().unwrap()();
            anchors.pop(&anchor);
        }
    }
    let mut work = Some(work);
    call(((&raw mut work).cast(), callback::<F>))
}

/// Gives `call` the arguments with which a [`Host`] runs `work`, with no anchor and so with no need of a carrier.
pub fn bare<F: FnOnce(), R>(work: F, call: impl FnOnce((*mut (), Callback)) -> R) -> R {
    extern "C" fn callback<F: FnOnce()>(work: *mut (), _: StackAddr, _: ReturnAddr) {
        // SAFETY: it is the first argument below.
        unsafe { &mut *work.cast::<Option<F>>() }.take().unwrap()();
    }
    let mut work = Some(work);
    call(((&raw mut work).cast(), callback::<F>))
}
