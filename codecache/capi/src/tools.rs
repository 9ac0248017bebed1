//! The ready-made observers of one cache.

use crate::failure::{Result, fail};
use crate::status::exuvia_status::{EXUVIA_BAD_STATE, EXUVIA_SYSTEM};
use codecache::Config;
use codecache::tools::{GdbJit, JitDump, Trace};
use std::fs::File;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Tools {
    gdb: Option<Arc<GdbJit>>,
    jitdump: Option<Arc<JitDump>>,
    trace: Option<Arc<Trace>>,
}

impl Tools {
    /// Adds them to `config` too.
    pub(crate) fn start(
        gdb: bool,
        jitdump: Option<&str>,
        trace: Option<&str>,
        config: &mut Config,
    ) -> Result<Self> {
        let mut tools = Self::default();
        if gdb && !GdbJit::is_supported() {
            return Err(fail(EXUVIA_SYSTEM, "`gdb` works only on Linux"));
        } else if gdb {
            config.observers.push(tools.gdb.insert(Arc::default()).clone());
        }
        if let Some(directory) = jitdump {
            let jitdump = JitDump::create(directory).map_err(|error| fail(EXUVIA_SYSTEM, error))?;
            config.observers.push(tools.jitdump.insert(Arc::new(jitdump)).clone());
        }
        if let Some(path) = trace {
            let refusal = |error| fail(EXUVIA_SYSTEM, format_args!("cannot write {path}: {error}"));
            let trace = File::create(path).and_then(Trace::new).map_err(refusal)?;
            config.observers.push(tools.trace.insert(Arc::new(trace)).clone());
        }
        Ok(tools)
    }

    pub(crate) fn finish_trace(&self) -> Result {
        let trace =
            self.trace.as_ref().ok_or_else(|| fail(EXUVIA_BAD_STATE, "the cache has no trace"))?;
        trace
            .finish()
            .map_err(|error| fail(EXUVIA_SYSTEM, format_args!("cannot write the trace: {error}")))
    }

    pub(crate) fn flush(&self) -> Result {
        self.gdb.iter().for_each(|gdb| gdb.flush());
        self.jitdump
            .iter()
            .try_for_each(|it| it.status())
            .map_err(|error| fail(EXUVIA_SYSTEM, error))
    }
}
