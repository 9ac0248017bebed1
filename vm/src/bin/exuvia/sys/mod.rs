//! Every call that the command makes to the operating system, other than through portable `std`.

mod allocator;
mod crash;
mod limits;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io, mem, ptr, thread};

pub(crate) use crash::{await_crash, trim_core_dumps};
pub(crate) use limits::{
    file_size_limit, fit_address_space, memory_limits, survive_file_size_limit,
};
pub(crate) use signal_hook::consts::{SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
pub(crate) use signal_hook::low_level::emulate_default_handler;

/// Starts a thread of this name, which calls `handle` with each of `signals` that arrives, even if the
/// launcher left it blocked or ignored.
pub(crate) fn listen(
    name: &str,
    signals: &'static [i32],
    handle: impl Fn(i32) + Send + 'static,
) -> io::Result<()> {
    let mut arrivals = signal_hook::iterator::Signals::new(signals)?;
    let thread = thread::Builder::new().name(name.to_owned());
    let serve = move || {
        unblock(signals);
        arrivals.forever().for_each(handle);
    };
    thread.spawn(serve).map(drop)
}

/// Lets `signals` reach the calling thread.
fn unblock(signals: &[i32]) {
    // SAFETY: all zeros is an empty set, and it is valid for each call.
    unsafe {
        let mut set = mem::zeroed();
        for &signal in signals {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, ptr::null_mut());
    }
}

/// What tells one state of a file from the next.
pub(crate) fn file_stamp(path: &Path) -> io::Result<impl PartialEq> {
    // Reading a pipe or a device again would take its data, or wait for ever.
    let file = Some(fs::metadata(path)?).filter(fs::Metadata::is_file);
    let file = file.ok_or_else(|| io::Error::other("it is not a regular file"))?;
    Ok((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
