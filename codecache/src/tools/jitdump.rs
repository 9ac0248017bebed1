//! perf's jitdump format: a log of the code that appeared at each address, and when.
//!
//! `perf inject --jit` turns each record into a small ELF file that is mapped from the record's
//! time on. So a reused address needs no record of the free: the later body wins from then on.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{mem, process};

use super::lock::ForkSafeLock;
use crate::observer::{Body, Observer};
use crate::symbol::{LineRow, Symbol};
use crate::sys::{Mapping, map_executable, perf_clock, thread_id};

const MAGIC: u32 = u32::from_be_bytes(*b"JiTD");
const VERSION: u32 = 1;
const HEADER_LEN: u32 = 40;
/// `EM_X86_64` or `EM_AARCH64`.
const MACHINE: u32 = if cfg!(target_arch = "x86_64") { 62 } else { 183 };

#[derive(Clone, Copy)]
enum Record {
    CodeLoad = 0,
    DebugInfo = 2,
}

/// Writes `jit-PID.dump` for `perf record -k mono` and `perf inject --jit`.
///
/// perf allows one such file per process and directory, so caches that run at the same time should
/// share one `JitDump`. A forked child writes a file of its own, beside its parent's.
///
/// With `perf report --sort symbol`, each version of a function has a row of its own. `perf record -g` follows frame
/// pointers through compiled frames.
#[derive(Debug)]
pub struct JitDump {
    path: PathBuf,
    log: ForkSafeLock<Log>,
}

#[derive(Debug)]
struct Log {
    process: u32,
    /// perf finds the file by seeing it mapped as executable. A failed write may have left half a record, so the file is
    /// then given up.
    file: io::Result<(File, Mapping)>,
    bodies: u64,
}

impl JitDump {
    /// Creates the file in `directory`, where `perf inject` will also put one file per body.
    ///
    /// # Errors
    ///
    /// If the file cannot be written or mapped as executable, another `JitDump` is writing it, or the system has no
    /// perf.
    pub fn create(directory: impl AsRef<Path>) -> io::Result<Self> {
        let path = directory.as_ref().join(file_name());
        let log = Log { process: process::id(), file: Ok(open(&path)?), bodies: 0 };
        let leak = |log: &mut Log| {
            log.process = 0;
            mem::forget(mem::replace(&mut log.file, Err(io::ErrorKind::Other.into())));
        };
        Ok(Self { path, log: ForkSafeLock::new(log, leak) })
    }

    /// The file of the process that made this.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether every body so far is in the file. Nothing is buffered.
    ///
    /// # Errors
    ///
    /// The failed write after which the file was given up.
    pub fn status(&self) -> io::Result<()> {
        self.log.with(|log| match &log.file {
            Err(error) if log.process == process::id() => {
                Err(io::Error::new(error.kind(), error.to_string()))
            }
            _ => Ok(()),
        })
    }
}

impl Observer for JitDump {
    fn installed(&self, body: &Body<'_>) {
        let Some(symbol) = &body.symbol else { return };
        let path = || self.path.with_file_name(file_name());
        self.log.with(|log| {
            if log.process != process::id() {
                *log = Log { process: process::id(), file: open(&path()), bodies: 0 };
            }
            let Ok((file, _)) = &mut log.file else { return };
            // The lines must come before the code that they describe.
            let records = [debug_info(body, symbol), code_load(body, symbol, log.bodies)].concat();
            log.bodies += 1;
            if let Err(error) = file.write_all(&records) {
                log.file = Err(in_call("write", &path(), &error));
            }
        });
    }
}

fn file_name() -> String {
    format!("jit-{}.dump", process::id())
}

fn open(path: &Path) -> io::Result<(File, Mapping)> {
    let no_perf = || io::Error::new(io::ErrorKind::Unsupported, "perf runs only on Linux");
    let now = perf_clock().ok_or_else(no_perf)?;
    let failed = |call, error| in_call(call, path, &error);
    let open = File::options().read(true).append(true).create(true).open(path);
    let mut file = open.map_err(|error| failed("open", error))?;
    // Empty it only once it is known to be a dead process's file, not a live observer's.
    file.try_lock().map_err(|error| failed("flock", error.into()))?;
    file.set_len(0).map_err(|error| failed("ftruncate", error))?;

    let fields = [MAGIC, VERSION, HEADER_LEN, MACHINE, 0, process::id()];
    let mut header = fields.map(u32::to_ne_bytes).concat();
    header.extend([now, 0].map(u64::to_ne_bytes).as_flattened());
    file.write_all(&header).map_err(|error| failed("write", error))?;
    let marker = map_executable(&file, header.len()).map_err(|error| failed("mmap", error))?;
    Ok((file, marker))
}

fn debug_info(body: &Body<'_>, symbol: &Symbol) -> Vec<u8> {
    let (Some(file), Some(&last)) = (&symbol.file, symbol.lines.last()) else {
        return Vec::new();
    };
    let (start, file) = (body.location.start.0 as u64, c_string(file));
    // perf ends the table at its last row, so one more row marks the end of the code.
    let rows =
        symbol.lines.iter().copied().chain([LineRow { offset: body.code.len() as u32, ..last }]);
    let mut fields = [start, symbol.lines.len() as u64 + 1].map(u64::to_ne_bytes).concat();
    for LineRow { offset, line } in rows {
        let discriminator = 0;
        fields.extend((start + u64::from(offset)).to_ne_bytes());
        fields.extend([line, discriminator].map(u32::to_ne_bytes).as_flattened());
        fields.extend(&file);
    }
    record(Record::DebugInfo, &fields)
}

fn code_load(body: &Body<'_>, symbol: &Symbol, index: u64) -> Vec<u8> {
    let start = body.location.start.0 as u64;
    let mut fields = [process::id(), thread_id()].map(u32::to_ne_bytes).concat();
    fields
        .extend([start, start, body.code.len() as u64, index].map(u64::to_ne_bytes).as_flattened());
    fields.extend(c_string(&symbol.name));
    fields.extend(body.code);
    record(Record::CodeLoad, &fields)
}

fn record(kind: Record, fields: &[u8]) -> Vec<u8> {
    const PREFIX_LEN: u32 = 16;
    let prefix = [kind as u32, PREFIX_LEN + fields.len() as u32].map(u32::to_ne_bytes);
    [prefix.as_flattened(), &perf_clock().unwrap_or(0).to_ne_bytes(), fields].concat()
}

fn c_string(text: &str) -> Vec<u8> {
    [text.replace('\0', "\\0").as_bytes(), &[0]].concat()
}

fn in_call(call: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call} of {} failed: {error}", path.display()))
}
