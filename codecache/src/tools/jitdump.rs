//! perf's jitdump format: a log of the code that appeared at each address, and when.
//!
//! `perf inject --jit` turns each record into a small ELF file that is mapped from the record's
//! time on. So a reused address needs no record of the free: the later body wins from then on.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process;

use crate::sys::perf::{MACHINE, Mmap, map_marker, now, thread_id};
use stackwalk::sync::plain::Mutex;

use crate::observer::{Body, Observer};
use crate::symbol::{LineRow, Symbol};

const MAGIC: u32 = u32::from_be_bytes(*b"JiTD");
const VERSION: u32 = 1;
const HEADER_LEN: u32 = 40;

#[derive(Clone, Copy)]
enum Record {
    CodeLoad = 0,
    DebugInfo = 2,
}

/// Writes `jit-PID.dump` for `perf record -k mono` and `perf inject --jit`.
///
/// perf allows one such file per process and directory, so caches that run at the same time should
/// share one `JitDump`.
#[derive(Debug)]
pub struct JitDump {
    path: PathBuf,
    log: Mutex<Log>,
    /// perf finds the file by seeing it mapped as executable.
    _marker: Mmap,
}

#[derive(Debug)]
struct Log {
    file: File,
    bodies: u64,
    /// The first failed write. It may have left half a record, so nothing more is written.
    failure: Option<io::Error>,
}

impl JitDump {
    /// Creates the file in `directory`, where `perf inject` will also put one file per body.
    ///
    /// # Errors
    ///
    /// If the file cannot be written or mapped as executable, or another `JitDump` is writing it.
    pub fn create(directory: impl AsRef<Path>) -> io::Result<Self> {
        let path = directory.as_ref().join(format!("jit-{}.dump", process::id()));
        let failed = |call, error| in_call(call, &path, &error);
        let open = File::options().read(true).append(true).create(true).open(&path);
        let mut file = open.map_err(|error| failed("open", error))?;
        // Empty it only once it is known to be a dead process's file, not a live observer's.
        file.try_lock().map_err(|error| failed("flock", error.into()))?;
        file.set_len(0).map_err(|error| failed("ftruncate", error))?;

        let fields = [MAGIC, VERSION, HEADER_LEN, MACHINE.into(), 0, process::id()];
        let mut header = fields.map(u32::to_ne_bytes).concat();
        header.extend([now(), 0].map(u64::to_ne_bytes).as_flattened());
        file.write_all(&header).map_err(|error| failed("write", error))?;

        let marker = map_marker(&file, header.len()).map_err(|error| failed("mmap", error))?;
        Ok(Self { path, log: Mutex::new(Log { file, bodies: 0, failure: None }), _marker: marker })
    }

    /// The file being written.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether every body so far is in the file. Nothing is buffered.
    ///
    /// # Errors
    ///
    /// The failed write after which the file was given up.
    pub fn status(&self) -> io::Result<()> {
        self.log
            .lock()
            .failure
            .as_ref()
            .map_or(Ok(()), |error| Err(in_call("write", &self.path, error)))
    }
}

impl Observer for JitDump {
    fn installed(&self, body: &Body<'_>) {
        let Some(symbol) = &body.symbol else { return };
        let log = &mut *self.log.lock();
        if log.failure.is_none() {
            // The lines must come before the code that they describe.
            let mut records = debug_info(body, symbol);
            records.extend(code_load(body, symbol, log.bodies));
            log.bodies += 1;
            log.failure = log.file.write_all(&records).err();
        }
    }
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
    [prefix.as_flattened(), &now().to_ne_bytes(), fields].concat()
}

fn c_string(text: &str) -> Vec<u8> {
    [text.replace('\0', "\\0").as_bytes(), &[0]].concat()
}

fn in_call(call: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call} of {} failed: {error}", path.display()))
}
