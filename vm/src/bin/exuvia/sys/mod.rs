//! Every call that the command makes to the operating system, other than through portable `std`.

mod allocator;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io, thread};

pub(crate) use allocator::fit_address_space;
pub(crate) use signal_hook::consts::{SIGINT, SIGPIPE, SIGQUIT, SIGTERM};
pub(crate) use signal_hook::low_level::emulate_default_handler;

/// Starts a thread of this name, which calls `handle` with each of `signals` that arrives.
pub(crate) fn listen(
    name: &str,
    signals: &[i32],
    handle: impl Fn(i32) + Send + 'static,
) -> io::Result<()> {
    let mut signals = signal_hook::iterator::Signals::new(signals)?;
    let thread = thread::Builder::new().name(name.to_owned());
    thread.spawn(move || signals.forever().for_each(handle)).map(drop)
}

/// What tells one state of a file from the next.
pub(crate) fn file_stamp(path: &Path) -> io::Result<impl PartialEq> {
    // Reading a pipe or a device again would take its data, or wait for ever.
    let file = Some(fs::metadata(path)?).filter(fs::Metadata::is_file);
    let file = file.ok_or_else(|| io::Error::other("it is not a regular file"))?;
    Ok((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
