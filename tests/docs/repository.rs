//! The project's files, named by their paths from its root.

use crate::page::Page;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use walkdir::{DirEntry, WalkDir};

pub(crate) fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
}

pub(crate) fn read(path: &str) -> Option<String> {
    fs::read_to_string(root().join(path)).ok()
}

/// Each text file, with its contents. Symbolic links are left out, so that each comes once.
pub(crate) static FILES: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let is_ours = |it: &DirEntry| it.file_name() != "target" && it.file_name() != ".git";
    let entries = WalkDir::new(root()).min_depth(1).sort_by_file_name().into_iter();
    let files = entries.filter_entry(is_ours).flatten().filter(|it| it.file_type().is_file());
    let paths = files.filter_map(|it| Some(it.path().strip_prefix(root()).ok()?.to_str()?.into()));
    paths.filter_map(|path: String| read(&path).map(|text| (path, text))).collect()
});

/// The pages at the root, and those in `docs`.
pub(crate) static PAGES: LazyLock<Vec<Page>> = LazyLock::new(|| {
    let is_page =
        |path: &str| path.ends_with(".md") && !path.trim_start_matches("docs/").contains('/');
    let pages = FILES.iter().filter(|(path, _)| is_page(path));
    let pages = Vec::from_iter(pages.map(|(path, text)| Page::parse(path, text)));
    assert!(pages.iter().any(|it| it.path == "docs/tutorial.md"), "the manual was not found");
    pages
});
