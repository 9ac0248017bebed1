//! The header says what the source does. With `EXUVIA_WRITE_HEADER=1`, this makes it so.

use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use std::path::Path;
use std::{env, fs};

/// Each names only its own types and those of the ones before.
const SECTIONS: [&str; 14] = [
    "status",
    "api/bodies",
    "api/observers",
    "api/caches",
    "api/entries",
    "api/regions",
    "api/threads",
    "api/anchors",
    "api/stacks",
    "api/cycles",
    "api/patching",
    "api/invalidation",
    "api/roots",
    "api/inspection",
];

fn package() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn declarations(source: &str) -> String {
    let mut config = Config::default();
    (config.language, config.style, config.no_includes) = (Language::C, Style::Type, true);
    (config.documentation_style, config.line_length, config.tab_width) =
        (DocumentationStyle::C99, 120, 4);
    let types =
        source.lines().filter_map(|line| line.strip_prefix("pub ")?.split([' ', '(']).nth(1));
    config.export.include =
        types.filter(|name| name.starts_with("exuvia_")).map(Into::into).collect();

    // To cbindgen, a box is a pointer.
    let file = tempfile::Builder::new().suffix(".rs").tempfile().unwrap();
    fs::write(&file, source.replace("Handle<", "Box<").replace("Out<", "Box<")).unwrap();
    let mut text = Vec::new();
    Builder::new().with_config(config).with_src(&file).generate().unwrap().write(&mut text);
    String::from_utf8(text).unwrap()
}

fn section(name: &str) -> String {
    let source = fs::read_to_string(package().join(format!("src/{name}.rs"))).unwrap();
    let title = Vec::from_iter(source.lines().map_while(|line| line.strip_prefix("//! ")));
    format!("// ==== {}\n\n{}\n\n", title.join("\n// "), declarations(&source).trim())
}

#[test]
fn header_is_what_the_source_gives() {
    let template = include_str!("template.h").replace("\r\n", "\n");
    let made = template.replace("@SECTIONS@\n", &SECTIONS.map(section).concat());
    let path = package().join("include/exuvia.h");
    if env::var_os("EXUVIA_WRITE_HEADER").is_some() {
        fs::write(&path, &made).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap().lines().eq(made.lines());
    assert!(is_current, "exuvia.h is out of date: run this test with EXUVIA_WRITE_HEADER=1");
}

#[test]
fn header_has_every_section_and_the_version_of_the_package() {
    let files = fs::read_dir(package().join("src/api")).unwrap().count();
    // `status` stands for `mod.rs`.
    assert_eq!(SECTIONS.len(), files);
    let parts = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse::<u32>().unwrap());
    let version = parts.fold(0, |version, part| version * 1000 + part);
    assert!(section("status").contains(&format!("#define EXUVIA_VERSION {version}\n")));
}
