//! The headers say what the source does. With `EXUVIA_WRITE_HEADER=1`, this makes it so.

use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use std::path::Path;
use std::{env, fs};

/// Each names only its own types and those of the ones before.
const SECTIONS: &[&str] = &[
    "status",
    "api/bodies",
    "api/observers",
    "api/caches",
    "api/entries",
    "api/regions",
    "api/allocator",
    "api/calls",
    "api/memory",
    "api/threads",
    "api/anchors",
    "api/stacks",
    "api/cycles",
    "api/patching",
    "api/invalidation",
    "api/roots",
    "api/inspection",
];

/// The declarations that go in the short header instead, in its order.
const SHORT: [&str; 15] = [
    "} exuvia_status;",
    "exuvia_last_error(",
    "exuvia_check(",
    "struct exuvia_cache ",
    "exuvia_default(",
    "exuvia_cache_new(",
    "exuvia_cache_free(",
    "exuvia_add(",
    "struct exuvia_region ",
    "exuvia_allocate(",
    "exuvia_finish(",
    "exuvia_region_free(",
    "exuvia_free(",
    "exuvia_add_fiber_stack(",
    "exuvia_remove_fiber_stack(",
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

/// Its title, and then each declaration with its comment.
fn section(name: &str) -> Vec<String> {
    let source = fs::read_to_string(package().join(format!("src/{name}.rs"))).unwrap();
    let title = Vec::from_iter(source.lines().map_while(|line| line.strip_prefix("//! ")));
    let text = format!("// ==== {}\n\n{}", title.join("\n// "), declarations(&source).trim());
    // The short header has named this struct already.
    let declare = |item: &str| match item.strip_suffix("} exuvia_config;") {
        Some(start) => start.replace("typedef struct {", "struct exuvia_config {") + "};\n\n",
        None if item.ends_with("} exuvia_status;") => {
            item.replace("typedef enum", "EXUVIA_CHECKED_ENUM") + "\n\n"
        }
        None if item.contains("const void *memory") => {
            format!("{} EXUVIA_MEMORY_IS_NOT_READ;\n\n", item.trim_end_matches(';'))
        }
        None => format!("{item}\n\n"),
    };
    text.split("\n\n").map(declare).collect()
}

fn assert_is_current(name: &str, template: &str, declarations: &str) {
    let made = template.replace("\r\n", "\n").replace("@DECLARATIONS@\n", declarations);
    let path = package().join("include").join(name);
    if env::var_os("EXUVIA_WRITE_HEADER").is_some() {
        fs::write(&path, &made).unwrap();
    }
    let is_current = fs::read_to_string(path).unwrap().lines().eq(made.lines());
    assert!(is_current, "{name} is out of date: run this test with EXUVIA_WRITE_HEADER=1");
}

#[test]
fn headers_are_what_the_source_gives() {
    let mut sections = Vec::from_iter(SECTIONS.iter().map(|name| section(name)));
    let short = SHORT.map(|part| {
        let mut found =
            sections.iter_mut().flat_map(|it| it.extract_if(.., |item| item.contains(part)));
        found.next().unwrap_or_else(|| panic!("no declaration has `{part}`"))
    });
    sections.retain(|items| items.len() > 1);
    assert_is_current("exuvia_allocator.h", include_str!("allocator.h"), &short.concat());
    assert_is_current("exuvia.h", include_str!("template.h"), &sections.concat().concat());
}

#[test]
fn header_has_every_section_and_the_version_of_the_package() {
    let files = fs::read_dir(package().join("src/api")).unwrap().count();
    // `status` stands for `mod.rs`.
    assert_eq!(SECTIONS.len(), files);
    let parts = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse::<u32>().unwrap());
    let version = parts.fold(0, |version, part| version * 1000 + part);
    assert!(section("status").concat().contains(&format!("#define EXUVIA_VERSION {version}\n")));
}
