//! The top-level modules of each crate import one way, as the map in `docs/architecture.md` says, and only `sys` knows
//! the operating system.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::TokenTree::{Group, Ident, Punct};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

const SYSTEM_CRATES: [&str; 3] = ["libc", "memmap2", "windows_sys"];
const PLATFORM_CONDITIONS: [&str; 5] =
    ["windows", "unix", "target_os", "target_env", "target_family"];
/// Planted bugs reach into everything, and everything into them.
const EXEMPT: &str = "planted";

/// The names of a module and of those around it, outermost first. Empty for the root.
type Module = Vec<String>;
/// For each top-level module, those that it imports, each with a file that does so.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Path>>;

struct Mention {
    file: PathBuf,
    module: Module,
    name: String,
}

#[derive(Default)]
struct Crate {
    top_level: BTreeSet<String>,
    folders: BTreeSet<String>,
    macros: BTreeSet<String>,
    test_modules: Vec<Module>,
    /// The first name after the root, of each path that passes through it.
    imports: Vec<Mention>,
    system_calls: Vec<Mention>,
}

impl Crate {
    fn read_folder(&mut self, src: &Path, folder: &Path) {
        for entry in fs::read_dir(src.join(folder)).unwrap() {
            let path = folder.join(entry.unwrap().file_name());
            if folder == Path::new("") && src.join(&path).is_dir() {
                self.folders.insert(path.display().to_string());
            }
            if path.extension().is_some_and(|extension| extension == "rs") {
                self.read(&path, &fs::read_to_string(src.join(&path)).unwrap());
            } else if src.join(&path).is_dir() && path != Path::new("bin") {
                self.read_folder(src, &path);
            }
        }
    }

    /// `file` is relative to `src`.
    fn read(&mut self, file: &Path, source: &str) {
        let stem = file.with_extension("");
        let mut module: Module = stem.iter().map(|name| name.display().to_string()).collect();
        if module == ["lib"] || module.ends_with(&["mod".to_owned()]) {
            module.pop();
        }
        self.top_level.extend(module.first().cloned());
        self.scan(file, &module, source.parse().unwrap());
    }

    /// Works on tokens and not on syntax, so that it sees the paths in a macro's arguments too.
    fn scan(&mut self, file: &Path, module: &Module, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mention = |name| Mention { file: file.to_owned(), module: module.clone(), name };
        let mut is_for_tests = false;
        let mut rest = &tokens[..];
        while !rest.is_empty() {
            let mut taken = 1;
            match rest {
                [Punct(hash), Punct(bang), Group(attribute), ..]
                    if hash.as_char() == '#' && bang.as_char() == '!' && is_cfg_test(attribute) =>
                {
                    self.test_modules.push(module.clone());
                }
                [Punct(hash), Group(attribute), ..] if hash.as_char() == '#' => {
                    is_for_tests |= is_cfg_test(attribute);
                }
                [Ident(keyword), Ident(name), body, ..] if keyword == "mod" => {
                    let inner = [&module[..], &[name.to_string()]].concat();
                    if let Group(body) = body {
                        self.scan(file, &inner, body.stream());
                    }
                    self.test_modules.extend(std::mem::take(&mut is_for_tests).then_some(inner));
                    taken = 3;
                }
                [Ident(keyword), Punct(_), Ident(name), ..] if keyword == "macro_rules" => {
                    self.macros.insert(name.to_string());
                }
                [Ident(keyword), Group(condition), ..]
                | [Ident(keyword), Punct(_), Group(condition), ..]
                    if (keyword == "cfg" || keyword == "cfg_attr")
                        && names_a_platform(condition) =>
                {
                    self.system_calls.push(mention("a platform's cfg".to_owned()));
                }
                // An exported macro expands in another crate, which sees only the root.
                [Punct(dollar), Ident(name), ..] if dollar.as_char() == '$' && name == "crate" => {
                    taken = 2
                }
                [Ident(first), tail @ ..] if after_separator(tail).is_some() => {
                    if first == "crate" || first == "super" {
                        self.imports.extend(from_root(module.len(), rest).into_iter().map(mention));
                    } else if SYSTEM_CRATES.iter().any(|name| first == name) {
                        self.system_calls.push(mention(first.to_string()));
                    }
                }
                [Group(group), ..] => {
                    is_for_tests &= group.delimiter() != Delimiter::Brace;
                    self.scan(file, module, group.stream());
                }
                [Punct(end), ..] if end.as_char() == ';' => is_for_tests = false,
                _ => {}
            }
            rest = &rest[taken..];
        }
    }

    fn is_outside_tests(&self, mention: &Mention) -> bool {
        !self.test_modules.iter().any(|tests| mention.module.starts_with(tests))
    }

    /// `listed` has the names in this crate's rows of the map, in order. A file need not be among them.
    fn faults_of_map(&self, listed: &[&str]) -> BTreeSet<String> {
        let rank = |name: &str| listed.iter().position(|it| it.trim_end_matches(".rs") == name);
        let exists = |it: &&str| match it.strip_suffix(".rs") {
            Some(file) => self.top_level.contains(file) && !self.folders.contains(file),
            None => self.folders.contains(*it),
        };
        let unlisted = self.folders.iter().filter(|it| rank(it).is_none());
        let mut faults = BTreeSet::from_iter(unlisted.map(|it| format!("the map lacks {it}")));
        let gone = listed.iter().filter(|it| !exists(it));
        faults.extend(gone.map(|it| format!("the map lists {it}, which is not there")));
        for Mention { module, name, .. } in
            self.imports.iter().filter(|it| self.is_outside_tests(it))
        {
            if let Some(from) = module.first().filter(|from| *from != EXEMPT && name != EXEMPT)
                && rank(from).zip(rank(name)).is_some_and(|(from, to)| from < to)
            {
                faults.insert(format!("{from} imports {name}, which the map lists after it"));
            }
        }
        faults
    }

    fn faults(&self) -> BTreeSet<String> {
        let counts = |mention: &&Mention| self.is_outside_tests(mention);
        let mut faults = BTreeSet::new();
        for Mention { file, module, name } in self.system_calls.iter().filter(counts) {
            if !module.iter().any(|name| name == "sys") {
                faults.insert(format!("{} uses {name} outside sys", file.display()));
            }
        }
        let mut graph = Graph::new();
        for Mention { file, module, name } in self.imports.iter().filter(counts) {
            let Some(from) = module.first() else { continue };
            if from == name || from == EXEMPT || name == EXEMPT {
                continue;
            }
            if self.top_level.contains(name) {
                graph.entry(from).or_default().insert(name, file);
            } else if !self.macros.contains(name) {
                faults.insert(format!("{} imports {name} through the root", file.display()));
            }
        }
        faults.extend(graph.keys().filter_map(|start| cycle_from(start, &graph)));
        faults
    }
}

fn is_cfg_test(attribute: &proc_macro2::Group) -> bool {
    let text = attribute.stream().to_string().replace(' ', "");
    text == "cfg(test)" || text.starts_with("cfg(all(test,")
}

fn names_a_platform(condition: &proc_macro2::Group) -> bool {
    condition.stream().into_iter().any(|token| match token {
        Ident(name) => PLATFORM_CONDITIONS.iter().any(|it| name == it),
        Group(inner) => names_a_platform(&inner),
        _ => false,
    })
}

/// For each crate of the map, the names in its second column.
fn map_in(page: &str) -> BTreeMap<&str, Vec<&str>> {
    fn quoted(cell: &str) -> impl Iterator<Item = &str> {
        cell.split('`').skip(1).step_by(2)
    }
    let rows = page.lines().skip_while(|line| !line.starts_with("| crate,")).skip(2);
    let (mut map, mut name) = (BTreeMap::<_, Vec<_>>::new(), "");
    for row in rows.take_while(|line| line.starts_with('|')) {
        let cells = Vec::from_iter(row.split('|'));
        name = quoted(cells[1]).next().unwrap_or(name);
        map.entry(name).or_default().extend(quoted(cells[2]));
    }
    map
}

/// What follows a leading `::`.
fn after_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [Punct(a), Punct(b), rest @ ..] if a.as_char() == ':' && b.as_char() == ':' => Some(rest),
        _ => None,
    }
}

/// The names that `path` takes from the root, if it starts `depth` modules below it.
fn from_root(depth: usize, path: &[TokenTree]) -> Vec<String> {
    let onwards = |depth| after_separator(&path[1..]).map_or(vec![], |rest| from_root(depth, rest));
    match path {
        [Ident(name), ..] if name == "crate" => onwards(0),
        [Ident(name), ..] if name == "super" => onwards(depth.saturating_sub(1)),
        [Group(group), ..] => {
            let members: Vec<_> = group.stream().into_iter().collect();
            let members = members.split(|token| token.to_string() == ",");
            members.flat_map(|member| from_root(depth, member)).collect()
        }
        [name, ..] if depth == 0 => vec![name.to_string()],
        _ => vec![],
    }
}

/// The shortest cycle in which `start` is the least name, so that no cycle is reported twice.
fn cycle_from(start: &str, graph: &Graph<'_>) -> Option<String> {
    let mut seen = BTreeSet::new();
    let mut routes = VecDeque::from([(start, format!("cycle: {start}"))]);
    while let Some((from, route)) = routes.pop_front() {
        for (&to, file) in graph.get(from).into_iter().flatten() {
            let route = format!("{route} -> {to} (in {})", file.display());
            if to == start {
                return Some(route);
            } else if to > start && seen.insert(to) {
                routes.push_back((to, route));
            }
        }
    }
    None
}

const CRATES: [&str; 5] = ["stackwalk", "codecache", "codecache/capi", "continuations", "vm"];

fn assert_no_crate_has(faults_of: impl Fn(&str, &Crate) -> BTreeSet<String>) {
    let mut faults = Vec::new();
    for name in CRATES {
        let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src");
        let mut found = Crate::default();
        found.read_folder(&src, Path::new(""));
        assert!(!found.imports.is_empty(), "no imports were found in {name}");
        faults.extend(faults_of(name, &found).iter().map(|fault| format!("{name}: {fault}")));
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn folders_import_one_way_and_only_sys_knows_the_system() {
    // The C API's files follow the sections of its header.
    assert_no_crate_has(
        |name, found| if name == "codecache/capi" { BTreeSet::new() } else { found.faults() },
    );
}

#[test]
fn map_lists_every_folder_in_the_order_of_their_imports() {
    let map = map_in(include_str!("../../docs/architecture.md"));
    assert_no_crate_has(|name, found| found.faults_of_map(&map[name]));
}

#[test]
fn folder_that_the_map_lacks_invents_or_misplaces_is_found() {
    let page = "| crate, and | folder | job |\n| --- |\n| `x`: `y` | `a`, `b.rs` | `c` |\n| | `gone` | |\n\n| | `c` | |";
    let mut found = Crate { folders: ["a", "c"].map(String::from).into(), ..Crate::default() };
    for (file, source) in [("a/mod.rs", "use crate::b::X;"), ("b.rs", ""), ("c/mod.rs", "")] {
        found.read(Path::new(file), source);
    }
    let expected = [
        "a imports b, which the map lists after it",
        "the map lacks c",
        "the map lists gone, which is not there",
    ];
    assert_eq!(Vec::from_iter(found.faults_of_map(&map_in(page)["x"])), expected);
}

#[test]
fn platform_condition_outside_sys_is_found() {
    let faults = faults_in(&[
        ("a.rs", "#[cfg(not(windows))] fn f() {}"),
        ("b.rs", "const N: bool = cfg!(target_os = \"linux\");"),
        ("c.rs", "#[cfg(target_arch = \"x86_64\")] fn f() {}"),
        ("sys/mod.rs", "#[cfg_attr(unix, path = \"linux.rs\")] mod native;"),
    ]);
    assert_eq!(
        faults,
        ["a.rs", "b.rs"].map(|file| format!("{file} uses a platform's cfg outside sys"))
    );
}

fn faults_in(files: &[(&str, &str)]) -> Vec<String> {
    let mut found = Crate::default();
    for (file, source) in files {
        found.read(Path::new(file), source);
    }
    found.faults().into_iter().collect()
}

#[test]
fn planted_cycle_is_found_through_each_form_of_path() {
    let faults = faults_in(&[
        ("a/mod.rs", "#[cfg(test)] fn helper() {} mod inner { use crate::{e::X, b::{Y, Z}}; }"),
        ("b.rs", "use super::c::X;"),
        ("c/deep.rs", "use super::super::d::X;"),
        ("d.rs", "fn f() { assert!(crate::a::holds()); }"),
        ("e.rs", ""),
    ]);
    let cycle = "cycle: a -> b (in a/mod.rs) -> c (in b.rs) -> d (in c/deep.rs) -> a (in d.rs)";
    assert_eq!(faults, [cycle]);
}

#[test]
fn imports_through_the_root_and_system_calls_outside_sys_are_found() {
    let faults = faults_in(&[("a.rs", "use crate::Error; use super::*; use libc::getpid;")]);
    let expected = [
        "a.rs imports * through the root",
        "a.rs imports Error through the root",
        "a.rs uses libc outside sys",
    ];
    assert_eq!(faults, expected);
}

#[test]
fn comments_tests_macros_and_planted_bugs_make_no_edge() {
    let faults = faults_in(&[
        ("lib.rs", "pub use crate::a::X;"),
        ("a.rs", "use crate::{b::X, plant, planted::step};"),
        ("b/mod.rs", "/// [`crate::a`]\n#[cfg(test)] mod tests; // crate::a"),
        ("b/tests.rs", "use crate::a::X; use libc::getpid;"),
        ("b/part.rs", "use super::a; #[cfg(all(test, not(loom)))] mod tests { use crate::X; }"),
        ("b/fixtures.rs", "#![cfg(test)] use crate::a::X;"),
        ("planted/mod.rs", "use crate::a::X; macro_rules! plant { () => {} }"),
        ("c.rs", "macro_rules! exported { () => { $crate::X } }"),
        ("sys/linux.rs", "use memmap2::MmapMut;"),
    ]);
    assert_eq!(faults, [""; 0]);
}
