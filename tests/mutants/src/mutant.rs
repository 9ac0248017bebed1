//! The mutants, as cargo-mutants lists them.

use crate::tree::{self, Tree};
use anyhow::{Context, Result};
use serde::Deserialize;
use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

/// Each is a folder of the project, and the end of a package's name.
pub(crate) const LIBRARIES: [&str; 3] = ["stackwalk", "codecache", "continuations"];

#[derive(Deserialize)]
pub(crate) struct Mutant {
    /// Its place in the list, and the number of its switch.
    #[serde(skip)]
    pub(crate) number: usize,
    /// Stays the same until its function is edited.
    #[serde(skip)]
    pub(crate) key: String,
    /// `file:line:column: description`.
    pub(crate) name: String,
    pub(crate) file: String,
    pub(crate) genre: Genre,
    pub(crate) span: Span,
    pub(crate) replacement: String,
    /// `None` in a constant.
    pub(crate) function: Option<Function>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub(crate) enum Genre {
    FnValue,
    BinaryOperator,
    UnaryOperator,
    MatchArm,
    MatchArmGuard,
    StructField,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub(crate) struct Function {
    span: Span,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub(crate) struct Span {
    pub(crate) start: Position,
    end: Position,
}

/// Both count from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub(crate) struct Position {
    pub(crate) line: usize,
    pub(crate) column: usize,
}

impl Mutant {
    pub(crate) fn library(&self) -> &str {
        self.file.split_once('/').map_or(&self.file, |(folder, _)| folder)
    }

    /// `source` is its file.
    pub(crate) fn applied_to(&self, source: &str) -> String {
        let offset = |Position { line, column }| {
            let start: usize = source.split_inclusive('\n').take(line - 1).map(str::len).sum();
            start + source[start..].chars().take(column - 1).map(char::len_utf8).sum::<usize>()
        };
        [&source[..offset(self.span.start)], &self.replacement, &source[offset(self.span.end)..]]
            .concat()
    }
}

pub(crate) fn list(tree: &Tree, folder: &Path) -> Result<Vec<Mutant>> {
    let mut mutants: Vec<Mutant> = serde_json::from_str(&listing(tree, folder)?)?;
    // cargo-mutants takes `cfg(all(test, ...))` for shipped code, and applies no filter to the deletion of a field.
    mutants.retain(|it| !it.name.contains(" tests::"));
    mutants.sort_by_key(|it| (it.file.clone(), it.span.start));
    let mut namesakes = HashMap::new();
    for (number, mutant) in mutants.iter_mut().enumerate() {
        let Span { start, end } = mutant.function.map_or(mutant.span, |it| it.span);
        let lines = tree.text(&mutant.file)?.lines().take(end.line).skip(start.line - 1);
        let code = Vec::from_iter(lines.map(str::trim).filter(|it| !it.starts_with("//")));
        let (_, description) = mutant.name.split_once(": ").context("a name has no place")?;
        let key = format!("{}: {description} {}", mutant.file, digest(code));
        let ordinal = namesakes.entry(key.clone()).and_modify(|it| *it += 1).or_insert(1);
        (mutant.number, mutant.key) = (number, format!("{key} {ordinal}"));
    }
    Ok(mutants)
}

/// Asks cargo-mutants, unless it has been asked about the same source before.
fn listing(tree: &Tree, folder: &Path) -> Result<String> {
    let is_source = |name: &&Path| {
        name.extension().is_some_and(|it| it == "rs")
            && LIBRARIES.iter().any(|library| name.starts_with(format!("{library}/src")))
    };
    let (mut disguised, mut inputs) = (tree.clone(), vec![tree.text(".cargo/mutants.toml")?]);
    for name in tree.names().filter(is_source) {
        let text = tree.text(name)?;
        // cargo-mutants passes over unsafe functions, and much of the protocol lies in them.
        let safe = text.replace("unsafe fn ", "       fn ");
        disguised.set(name, safe.replace("unsafe extern \"C\" fn ", "       extern \"C\" fn "));
        inputs.push(text);
    }
    let saved = folder.join(format!("list-{}.json", digest(inputs)));
    if !saved.exists() {
        let copy = folder.join("listed");
        disguised.write(&copy)?;
        let mut cargo = Command::new("cargo");
        cargo.args(["mutants", "--list", "--json"]).args(packages()).current_dir(copy);
        let listing =
            tree::output(&mut cargo).context("this needs `cargo install cargo-mutants`")?;
        fs::write(&saved, listing)?;
    }
    Ok(fs::read_to_string(saved)?)
}

/// The arguments that select the libraries.
pub(crate) fn packages() -> [String; 3] {
    LIBRARIES.map(|library| format!("--package=exuvia-{library}"))
}

pub(crate) fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
