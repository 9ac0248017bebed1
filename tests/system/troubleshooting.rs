//! `docs/troubleshooting.md` explains every error of the libraries, and quotes only what they say.

use std::fs;
use std::path::{Path, PathBuf};

const PAGE: &str = include_str!("../../docs/troubleshooting.md");
const LIBRARIES: [&str; 5] = [
    "stackwalk/src",
    "codecache/src",
    "codecache/capi/src",
    "codecache/capi/include",
    "continuations/src",
];

fn sources_under(path: PathBuf) -> String {
    match fs::read_dir(&path) {
        Ok(entries) => entries.map(|entry| sources_under(entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

fn sources() -> String {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    LIBRARIES.into_iter().map(|library| sources_under(root.join(library))).collect()
}

/// The variants of the public enums that stand for errors, in formatted `source`.
fn error_variants(source: &str) -> Vec<&str> {
    let enums = source.split("\npub enum ").skip(1).filter_map(|rest| {
        let (name, rest) = rest.split_once(" {")?;
        (name.ends_with("Error") || name == "exuvia_status").then_some(rest.split_once("\n}")?.0)
    });
    let lines = enums.flat_map(str::lines).filter_map(|line| line.strip_prefix("    "));
    let variants = lines.filter(|line| line.starts_with(char::is_uppercase));
    variants.filter_map(|line| line.split([' ', '(', ',']).next()).collect()
}

/// What the page has in curly quotes. An ellipsis stands for the part of a message that varies.
fn quotations(page: &str) -> Vec<String> {
    let quoted = page.split('“').skip(1).map(|rest| rest.split_once('”').expect("it is closed").0);
    let pieces = quoted.flat_map(|message| message.split('…'));
    pieces.map(on_one_line).filter(|piece| !piece.is_empty()).collect()
}

fn on_one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace().filter(|&word| word != "\\")).join(" ")
}

#[test]
fn page_names_every_error() {
    let source = sources();
    let mut variants = error_variants(&source);
    for known in ["Full", "NestedWalk", "PeriodTooShort", "HasWaiters", "EXUVIA_TIMED_OUT"] {
        assert!(variants.contains(&known), "the search has missed {known}");
    }
    variants.retain(|variant| !PAGE.contains(&format!("`{variant}`")));
    assert!(variants.is_empty(), "docs/troubleshooting.md lacks {variants:?}");
}

#[test]
fn page_quotes_every_message_with_which_stackwalk_aborts() {
    let (source, quotations) = (sources(), quotations(PAGE));
    let calls = source.split("corrupt(format_args!(").skip(1);
    let mut messages = Vec::from_iter(calls.filter_map(|call| {
        let literal = call.split('"').nth(1)?;
        // It may begin with a constant.
        let name = literal.strip_prefix('{').and_then(|rest| rest.split('}').next());
        let constant = name.and_then(|name| source.split_once(&format!("const {name}: &str")));
        constant.map_or(Some(literal), |(_, rest)| rest.split('"').nth(1))
    }));
    assert!(!messages.is_empty(), "the search has found nothing");
    messages.retain(|it| !quotations.iter().any(|quoted| quoted.len() > 8 && it.contains(quoted)));
    assert!(messages.is_empty(), "docs/troubleshooting.md lacks {messages:#?}");
}

#[test]
fn page_quotes_only_what_the_libraries_say() {
    let (source, mut quotations) = (on_one_line(&sources()), quotations(PAGE));
    assert!(!quotations.is_empty(), "the search has found nothing");
    quotations.retain(|quoted| !source.contains(quoted));
    assert!(quotations.is_empty(), "no library says {quotations:#?}");
}
