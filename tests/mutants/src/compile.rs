//! Builds the tests of a copy that has every mutant, dropping those that the compiler refuses.

use crate::flavour::Flavour;
use crate::journal::{Event, Journal};
use crate::mutant::{LIBRARIES, Mutant};
use crate::schemata::{self, Places, Schema};
use crate::tree::Tree;
use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A test binary.
pub(crate) struct Program {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) package: PathBuf,
    pub(crate) flavour: Flavour,
}

/// What Cargo prints.
#[derive(Deserialize)]
#[serde(tag = "reason")]
enum Message {
    #[serde(rename = "compiler-message")]
    Diagnostic { message: Diagnostic },
    #[serde(rename = "compiler-artifact")]
    Artifact { manifest_path: PathBuf, target: Target, executable: Option<PathBuf> },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Diagnostic {
    level: String,
    message: String,
    rendered: String,
    spans: Vec<Span>,
}

#[derive(Deserialize)]
struct Span {
    file_name: String,
    byte_start: usize,
    byte_end: usize,
    is_primary: bool,
    expansion: Option<Box<Expansion>>,
}

#[derive(Deserialize)]
struct Expansion {
    span: Span,
}

pub(crate) fn programs(
    flavour: Flavour,
    tree: &Tree,
    mutants: &[Mutant],
    journal: &Journal,
    folder: &Path,
) -> Result<Vec<Program>> {
    loop {
        let (switched, schemata) = switch(tree, mutants, journal)?;
        let refused = match build(flavour, flavour.cargo(), &switched, &folder.join("switched"))? {
            Ok(programs) => return Ok(programs),
            Err(refused) => refused,
        };
        eprintln!("dropping the mutants of {} errors, and building again", refused.len());
        for (number, event) in blame(&refused, &schemata)? {
            journal.record(&mutants[number], event)?;
        }
    }
}

/// Gives those of one library, or the compiler's reason to refuse it.
pub(crate) fn unit_tests(
    tree: &Tree,
    library: &str,
    folder: &Path,
) -> Result<Result<Program, String>> {
    let mut cargo = Command::new("cargo");
    cargo.args(["test", "--lib", &format!("--package=exuvia-{library}")]);
    Ok(match build(Flavour::Ordinary, cargo, tree, &folder.join("alone"))? {
        Ok(mut programs) => Ok(programs.remove(0)),
        Err(mut refused) => Err(refused.remove(0).message),
    })
}

fn build(
    flavour: Flavour,
    mut cargo: Command,
    tree: &Tree,
    copy: &Path,
) -> Result<Result<Vec<Program>, Vec<Diagnostic>>> {
    tree.write(copy)?;
    cargo.args(["--no-run", "--message-format=json", "--target-dir"]);
    cargo.arg(copy.with_file_name("build")).current_dir(copy);
    cargo.args(["--config", "profile.dev.debug = false"]);
    cargo.args(["--config", "profile.dev.package.exuvia-mutant-switch.opt-level = 3"]);
    let output = cargo.output()?;
    let (mut programs, mut refused) = (Vec::new(), Vec::new());
    for line in str::from_utf8(&output.stdout)?.lines() {
        match serde_json::from_str(line)? {
            Message::Diagnostic { message } if message.level == "error" => refused.push(message),
            Message::Artifact { mut manifest_path, target, executable: Some(path) } => {
                manifest_path.pop();
                let package = manifest_path.strip_prefix(copy)?.display();
                let name = format!("{}{package}/{}", flavour.prefix(), target.name);
                programs.push(Program { name, path, package: manifest_path, flavour });
            }
            _ => {}
        }
    }
    if output.status.success() {
        programs.sort_by(|a, b| a.name.cmp(&b.name));
        return Ok(Ok(programs));
    }
    ensure!(!refused.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(Err(refused))
}

/// Gives the project with a switch for each mutant that has not been refused, and the files that have changed.
fn switch<'a>(
    tree: &Tree,
    mutants: &'a [Mutant],
    journal: &Journal,
) -> Result<(Tree, HashMap<&'a str, Schema>)> {
    let (mut switched, mut schemata) = (tree.clone(), HashMap::new());
    for library in LIBRARIES {
        let (manifest, root) = (format!("{library}/Cargo.toml"), format!("{library}/src/lib.rs"));
        let dependency = "[dependencies.exuvia-mutant-switch]\npath = '../tests/mutants/switch'";
        switched.set(&manifest, format!("{}\n{dependency}\n", tree.text(&manifest)?));
        switched.set(&root, format!("#![allow(warnings)]\n{}", tree.text(&root)?));
    }
    for of_file in mutants.chunk_by(|a, b| a.file == b.file) {
        let file = of_file[0].file.as_str();
        let mut wanted = Vec::from_iter(of_file.iter().filter(|it| journal.of(it).has_switch()));
        for constant in wanted.extract_if(.., |it| it.function.is_none()) {
            journal.record(constant, Event::Unswitchable("it is in a constant".into()))?;
        }
        let schema = schemata::rewrite(tree.text(file)?, &wanted)?;
        for mutant in wanted {
            if let Some(&(_, why)) = schema.malformed.iter().find(|it| it.0 == mutant.number) {
                journal.record(mutant, Event::Unviable(why.into()))?;
            } else {
                let is_written = schema.switches.iter().any(|it| it.0 == mutant.number);
                ensure!(is_written, "no place was found for {}", mutant.name);
            }
        }
        switched.set(file, schema.text.clone());
        schemata.insert(file, schema);
    }
    Ok((switched, schemata))
}

/// A mutant is unviable if an error lies in its own code. Only when there are no such errors, which can cause others, is
/// the switch around an error blamed.
fn blame(errors: &[Diagnostic], schemata: &HashMap<&str, Schema>) -> Result<Vec<(usize, Event)>> {
    let within = |error: &Diagnostic, places: fn(&Schema) -> &Places| {
        let mut spans = Vec::from_iter(&error.spans);
        spans.sort_by_key(|it| !it.is_primary);
        spans.into_iter().find_map(|mut span| {
            while let Some(expansion) = &span.expansion {
                span = &expansion.span;
            }
            let mut places = places(schemata.get(span.file_name.as_str())?).iter();
            places
                .find(|(_, it)| it.start <= span.byte_start && span.byte_end <= it.end)
                .map(|it| it.0)
        })
    };
    let unviable = Vec::from_iter(errors.iter().filter_map(|error| {
        Some((within(error, |it| &it.mutations)?, Event::Unviable(error.message.clone())))
    }));
    let unswitchable = Vec::from_iter(errors.iter().filter_map(|error| {
        Some((within(error, |it| &it.switches)?, Event::Unswitchable(error.message.clone())))
    }));
    match [unviable, unswitchable].into_iter().find(|it| !it.is_empty()) {
        Some(blamed) => Ok(blamed),
        None => bail!("{}", String::from_iter(errors.iter().map(|it| it.rendered.as_str()))),
    }
}
