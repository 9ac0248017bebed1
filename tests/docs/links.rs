//! Each link leads to a file and a heading that exist. rustdoc checks its own links to items.

use crate::assert_none;
use crate::page::Page;
use crate::repository::{FILES, PAGES, read, root};
use std::path::Path;

/// `target` is a path from the folder of `page`, an anchor, or both.
fn follow(page: &str, target: &str) -> Result<(), String> {
    if target.is_empty() {
        return Err("a link has no target".into());
    }
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { page.into() } else { Path::new(page).with_file_name(file) };
    let path = root().join(path).canonicalize().map_err(|_| format!("there is no {file}"))?;
    let is_target = |it: &&Page| root().join(&it.path).canonicalize().unwrap() == path;
    let has_anchor = |page: &Page| page.anchors.iter().any(|it| it == anchor);
    if anchor.is_empty() || PAGES.iter().find(is_target).is_some_and(has_anchor) {
        Ok(())
    } else {
        Err(format!("there is no heading for {target}"))
    }
}

/// The words of `line` that name a page of `docs`, with their anchors.
fn pages_named_in(line: &str) -> impl Iterator<Item = &str> {
    let words = line.split(|it: char| !it.is_alphanumeric() && !"/.#-_".contains(it));
    let paths = words.filter_map(|word| Some(word[word.find("docs/")?..].trim_end_matches('.')));
    paths.filter(|it| it.ends_with(".md") || it.contains(".md#"))
}

#[test]
fn each_link_of_the_manual_leads_somewhere() {
    let mut faults = Vec::new();
    for page in PAGES.iter() {
        for link in page.links.iter().filter(|it| !it.target.contains("://")) {
            let fault = follow(&page.path, &link.target).err();
            faults.extend(fault.map(|it| format!("{}: {it}", link.place)));
        }
    }
    assert_none(faults);
}

#[test]
fn each_page_that_a_comment_or_a_message_names_exists() {
    let mut faults = Vec::new();
    for (path, text) in FILES.iter().filter(|(path, _)| !path.ends_with(".md")) {
        for (line, number) in text.lines().zip(1..).filter(|(it, _)| it.contains(".md")) {
            let missing = pages_named_in(line).filter_map(|it| follow("README.md", it).err());
            faults.extend(missing.map(|it| format!("{path}:{number}: {it}")));
        }
    }
    assert_none(faults);
}

#[test]
fn readme_leads_to_each_page() {
    let readme = PAGES.iter().find(|it| it.path == "README.md").unwrap();
    let is_listed = |page: &Page| readme.links.iter().any(|it| it.target == page.path);
    let pages = PAGES.iter().filter(|it| it.path.starts_with("docs/") && !is_listed(it));
    assert_none(pages.map(|it| format!("README.md does not list {}", it.path)).collect());
}

/// Two pages are also in the rustdoc of `codecache`, where no other page is at hand. The first definition of a label
/// counts, so the crate points each of them at an item.
#[test]
fn no_link_dangles_in_rustdoc() {
    let lib = read("codecache/src/lib.rs").unwrap();
    let included = PAGES.iter().filter(|it| lib.contains(&format!("(\"../{}\")", it.path)));
    let links = Vec::from_iter(included.flat_map(|it| &it.links));
    assert!(!links.is_empty());
    let dangling = links.iter().filter(|link| {
        !link.target.starts_with('#') && !lib.contains(&format!(" [{}]: ", link.label))
    });
    let fault = "the link needs a label that codecache/src/lib.rs defines too";
    assert_none(dangling.map(|it| format!("{}: {fault}", it.place)).collect());
}

#[test]
fn broken_link_is_refused() {
    let follow = |target: &str| follow("docs/tutorial.md", target).is_ok();
    assert!(follow("#your-duties") && follow("../README.md#limits") && follow("../vm"));
    assert!(!follow("#limits") && !follow("README.md") && !follow("../Cargo.toml#workspace"));
    assert!(!follow(&Page::parse("a.md", "[text][undefined]").links[0].target));

    let line = "(`docs/tutorial.md#your-duties`), docs/unload.svg and ../docs/choosing.md.";
    let named = Vec::from_iter(pages_named_in(line));
    assert_eq!(named, ["docs/tutorial.md#your-duties", "docs/choosing.md"]);
}
