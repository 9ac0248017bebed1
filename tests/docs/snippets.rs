//! Each snippet is an excerpt of a program that is built and run.

use crate::assert_none;
use crate::page::{Block, Page};
use crate::repository::{FILES, PAGES, read};
use std::path::Path;

const COMPILED: [&str; 4] = ["rust", "c", "cpp", "diff"];
const NOT_COMPILED: [&str; 5] = ["text", "console", "sh", "toml", "cmake"];

fn check(block: &Block) -> Result<(), String> {
    let language = block.language.as_str();
    let Some(path) = block.marker.strip_prefix("from ") else {
        return match language {
            _ if NOT_COMPILED.contains(&language) => Ok(()),
            _ if COMPILED.contains(&language) => Err("it needs `<!-- from PATH -->`".into()),
            _ => Err(format!("its language must be one of {COMPILED:?} or {NOT_COMPILED:?}")),
        };
    };
    let source = read(path).ok_or(format!("there is no {path}"))?;
    if COMPILED.contains(&language) && !is_built(path) {
        return Err(format!("no test or script builds {path}"));
    }
    let shown = block.text.lines().filter_map(|line| match language {
        "diff" if line.starts_with('-') => None,
        "diff" => line.get(1..),
        _ => Some(line),
    });
    find_excerpt(&significant(shown), &significant(source.lines()))
        .map_err(|line| format!("{path} does not go on with `{line}`"))
}

/// Cargo finds examples and tests for itself, but not their modules. Any other file must be named by what builds it.
fn is_built(path: &str) -> bool {
    let file = Path::new(path);
    let (folder, stem) = (file.parent().unwrap(), file.file_stem().unwrap().to_str().unwrap());
    if path.ends_with(".rs") {
        let is_root = |it: &Path| it.ends_with("examples") || it.ends_with("tests");
        let mut siblings = FILES.iter().filter(|(it, _)| Path::new(it).parent() == Some(folder));
        return is_root(folder)
            || ["main", "lib", "mod"].contains(&stem)
            || siblings.any(|(_, text)| text.contains(&format!("mod {stem};")));
    }
    let name = file.file_name().unwrap().to_str().unwrap();
    let builds =
        |it: &str| it.starts_with(".ci/") || it.ends_with(".rs") || it.ends_with("CMakeLists.txt");
    // Every program in these two folders is run, and a header is built with what includes it.
    folder.ends_with("tests/adapters")
        || folder.starts_with("examples")
        || FILES.iter().any(|(other, text)| {
            let includes = |line: &str| line.starts_with("#include") && line.contains(name);
            builds(other) && text.contains(name) || text.lines().any(includes)
        })
}

fn significant<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    lines.map(str::trim).filter(|it| !it.is_empty()).collect()
}

/// The error is the first line that could not be matched.
fn find_excerpt<'a>(excerpt: &[&'a str], mut source: &[&str]) -> Result<(), &'a str> {
    for run in excerpt.split(|it| it.starts_with("// ...")).filter(|it| !it.is_empty()) {
        let matching = |at| run.iter().zip(&source[at..]).take_while(|(a, b)| a == b).count();
        let Some(start) = (0..source.len()).find(|&at| matching(at) == run.len()) else {
            return Err(run[(0..source.len()).map(matching).max().unwrap_or(0)]);
        };
        source = &source[start + run.len()..];
    }
    Ok(())
}

#[test]
fn each_snippet_is_an_excerpt_of_a_tested_program() {
    let faults = PAGES
        .iter()
        .flat_map(|it| &it.blocks)
        .filter_map(|block| check(block).err().map(|fault| format!("{}: {fault}", block.place)));
    assert_none(faults.collect());
}

#[test]
fn excerpt_keeps_the_order_of_its_source_and_marks_its_gaps() {
    let find = |excerpt: &[&'static str]| find_excerpt(excerpt, &["a", "b", "c", "d"]);
    assert_eq!(find(&["b", "c"]), Ok(()));
    assert_eq!(find(&["a", "// ... more ...", "d"]), Ok(()));
    assert_eq!(find(&["a", "c"]), Err("c"));
    assert_eq!(find(&["c", "// ...", "a"]), Err("a"));
    assert_eq!(find(&["d", "e"]), Err("e"));
}

#[test]
fn snippet_that_nothing_tests_is_refused() {
    let fault = |text: &str| check(&Page::parse("a.md", text).blocks[0]).unwrap_err();
    let from = |path, block| fault(&format!("<!-- from {path} -->\n```{block}\n```"));
    assert!(fault("```rust\nf();\n```").contains("it needs"));
    assert!(fault("<!-- from Cargo.toml -->\n\nProse.\n\n```c\nf();\n```").contains("it needs"));
    assert!(fault("```rs\nf();\n```").contains("its language"));
    assert!(from("none.rs", "rust\nf();").contains("there is no"));
    assert!(from("tests/fuzz/front_end.rs", "rust\nf();").contains("no test or script"));
    assert!(from("codecache/examples/hello.rs", "diff\n-Ok(())\n+f();").ends_with("`f();`"));
}
