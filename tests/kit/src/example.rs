//! The guest programs in `examples`.

use std::fs;
use std::path::Path;

/// A guest program, with what its header says.
pub struct Example {
    /// The name of its file, without the extension.
    pub name: String,
    /// The whole file.
    pub source: String,
    /// Its `// args:` line.
    pub args: String,
    /// Its `// expect:` lines.
    pub expected: String,
}

impl Example {
    /// The one of this name, whether or not it is a stress program.
    pub fn named(name: &str) -> Self {
        let mut all = Self::plain().into_iter().chain(Self::stress());
        all.find(|example| example.name == name).expect("no such example")
    }

    /// Those directly in `examples`, in order of name.
    pub fn plain() -> Vec<Self> {
        Self::all_in("examples")
    }

    /// Those in `examples/stress`, in order of name.
    pub fn stress() -> Vec<Self> {
        Self::all_in("examples/stress")
    }

    fn all_in(folder: &str) -> Vec<Self> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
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
