//! CPU profiles of guest programs.

mod flame;
mod pprof;
mod recorder;
mod samples;

use std::io::{self, Write};
use std::path::Path;

pub(crate) use recorder::Recorder;
pub use samples::Profile;

/// How a [`Profile`] is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProfileFormat {
    /// For `go tool pprof`: `.pb.gz`.
    Pprof,
    /// One stack a line, for flame graph tools: `.folded`.
    Folded,
    /// A flame graph: `.svg`.
    FlameGraph,
}

impl ProfileFormat {
    /// The format that a file's name asks for by its ending.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.as_os_str().as_encoded_bytes().to_ascii_lowercase();
        [(".pb.gz", Self::Pprof), (".folded", Self::Folded), (".svg", Self::FlameGraph)]
            .into_iter()
            .find_map(|(ending, format)| name.ends_with(ending.as_bytes()).then_some(format))
    }
}

impl Profile {
    /// Writes the profile, in many small pieces: give it a buffer.
    pub fn write(&self, format: ProfileFormat, out: impl Write) -> io::Result<()> {
        match format {
            ProfileFormat::Pprof => pprof::write(self, out),
            ProfileFormat::Folded => self.write_folded(out),
            ProfileFormat::FlameGraph => flame::write(self, out),
        }
    }
}
