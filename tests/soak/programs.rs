//! The programs in `examples/stress`, with what their headers say.

use std::fs;
use std::path::Path;

pub(crate) struct StressProgram {
    pub(crate) name: String,
    pub(crate) source: String,
    pub(crate) args: String,
    pub(crate) expected: String,
}

impl StressProgram {
    pub(crate) fn named(name: &str) -> Self {
        Self::all().into_iter().find(|program| program.name == name).expect("no such program")
    }

    /// In order of name.
    pub(crate) fn all() -> Vec<Self> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/stress");
        let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|f| f.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "exu"));
        paths.sort();
        paths.iter().map(|path| Self::read(path)).collect()
    }

    fn read(path: &Path) -> Self {
        let source = fs::read_to_string(path).unwrap();
        let header = |key| -> String {
            source.split_inclusive('\n').filter_map(|line| line.strip_prefix(key)).collect()
        };
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        Self { name, args: header("// args: "), expected: header("// expect: "), source }
    }
}
