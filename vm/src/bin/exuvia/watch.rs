//! `--watch`: reloads the program when its file is saved.
//!
//! It polls the path, where a notification would follow an inode. So it needs no special case for a
//! save by rename, a symlink that is pointed elsewhere, a replaced directory or a network mount.
//!
//! It reads the file only once that has stopped changing.

use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use exuvia::{Program, Vm};

use crate::failure::Failure;
use crate::sys::file_stamp;
use crate::{read_source, say};

/// A file is read once it has stayed the same for this long, which lets a save finish.
const PERIOD: Duration = Duration::from_millis(50);
/// Some file systems keep times to two seconds, and a second save within them could look like no
/// change. So a file is read again until it has stayed the same for this many periods.
const PERIODS_TO_SETTLE: u32 = 50;
/// Editors remove a file while they save it. It is reported only if it stays away this long.
const PERIODS_TO_MISS: u32 = 20;

pub(crate) fn check(path: &Path) -> Result<(), Failure> {
    file_stamp(path).map(drop).map_err(|error| Failure::usage(unwatchable(path, &error)))
}

fn unwatchable(path: &Path, error: &io::Error) -> String {
    format!("cannot watch {}: {error}", path.display())
}

/// `source` is the text that `vm` was made from.
pub(crate) fn start(vm: &'static Vm, path: PathBuf, source: Vec<u8>) -> io::Result<()> {
    let thread = thread::Builder::new().name("exuvia-watch".to_owned());
    // The parser recurses, and was first run on a main thread's stack.
    thread.stack_size(8 << 20).spawn(move || watch(vm, &path, source)).map(drop)
}

fn watch(vm: &Vm, path: &Path, source: Vec<u8>) -> ! {
    let (mut last_stamp, mut last_source, mut unchanged_for) = (None, Some(source), 0);
    loop {
        thread::sleep(PERIOD);
        let stamp = file_stamp(path);
        if stamp.as_ref().ok() != last_stamp.as_ref() {
            (last_stamp, unchanged_for) = (stamp.ok(), 0);
            continue;
        }
        if unchanged_for == PERIODS_TO_SETTLE {
            continue;
        }
        unchanged_for += 1;
        match stamp.and_then(|_| read_source(path)) {
            Ok(source) if last_source.as_ref() == Some(&source) => {}
            // A save began during the read.
            Ok(_) if file_stamp(path).ok() != last_stamp => {}
            Ok(source) => {
                say(&reload(vm, path, &source));
                last_source = Some(source);
            }
            Err(error) if unchanged_for == PERIODS_TO_MISS => {
                say(&format!("error: {}; waiting for it", unwatchable(path, &error)));
                last_source = None;
            }
            Err(_) => {}
        }
    }
}

/// Gives what there is to tell the user.
fn reload(vm: &Vm, path: &Path, source: &[u8]) -> String {
    let file = path.to_string_lossy();
    let error = match Program::parse(&file, source).map(|program| vm.reload(program)) {
        Ok(Ok(reload)) => return format!("reloaded {file}: {reload}"),
        Ok(Err(error)) => format!("error: {error}"),
        Err(error) => error.to_string(),
    };
    format!("{error}\n{file} was not reloaded; the program runs on unchanged")
}
