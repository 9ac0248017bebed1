//! What the tests need of a Markdown page.

use pulldown_cmark::{BrokenLink, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd};

pub(crate) struct Page {
    pub(crate) path: String,
    pub(crate) anchors: Vec<String>,
    pub(crate) links: Vec<Link>,
    pub(crate) blocks: Vec<Block>,
}

/// A link or a picture.
pub(crate) struct Link {
    /// The page and the line.
    pub(crate) place: String,
    /// Empty for a reference that nothing defines.
    pub(crate) target: String,
    /// The name of its definition, if it has one.
    pub(crate) label: String,
}

pub(crate) struct Block {
    /// The page and the line.
    pub(crate) place: String,
    pub(crate) language: String,
    /// The text of the comment just before it.
    pub(crate) marker: String,
    pub(crate) text: String,
}

impl Page {
    pub(crate) fn parse(path: &str, text: &str) -> Self {
        let (mut anchors, mut links, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        // Brackets alone may be prose.
        let undefined = |link: BrokenLink<'_>| {
            (link.link_type != LinkType::Shortcut).then(|| ("".into(), "".into()))
        };
        let parser =
            Parser::new_with_broken_link_callback(text, Options::ENABLE_TABLES, Some(undefined));
        let (mut words, mut marker) = (String::new(), String::new());
        for (event, range) in parser.into_offset_iter() {
            let place = || format!("{path}:{}", text[..range.start].matches('\n').count() + 1);
            match event {
                Event::Html(html) => {
                    marker = html
                        .trim()
                        .trim_start_matches("<!--")
                        .trim_end_matches("-->")
                        .trim()
                        .into();
                }
                Event::Text(more) | Event::Code(more) => words += &more,
                Event::Start(Tag::Link { dest_url, id, .. } | Tag::Image { dest_url, id, .. }) => {
                    links.push(Link {
                        place: place(),
                        target: dest_url.to_string(),
                        label: id.to_string(),
                    });
                }
                Event::Start(Tag::CodeBlock(kind)) => {
                    let language = match kind {
                        CodeBlockKind::Fenced(language) => language.to_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                    let marker = std::mem::take(&mut marker);
                    blocks.push(Block { place: place(), language, marker, text: String::new() });
                    words.clear();
                }
                Event::End(TagEnd::CodeBlock) => blocks.last_mut().unwrap().text = words.clone(),
                Event::Start(Tag::Heading { .. } | Tag::Paragraph) => {
                    words.clear();
                    marker.clear();
                }
                Event::End(TagEnd::Heading(_)) => anchors.push(anchor(&words, &anchors)),
                _ => {}
            }
        }
        Self { path: path.into(), anchors, links, blocks }
    }
}

/// As GitHub makes it: a repeated one gets a number.
fn anchor(heading: &str, earlier: &[String]) -> String {
    let is_kept = |it: &char| it.is_alphanumeric() || "-_".contains(*it);
    let plain: String = heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect();
    let numbered = (1..).map(|count| format!("{plain}-{count}"));
    std::iter::once(plain.clone()).chain(numbered).find(|it| !earlier.contains(it)).unwrap()
}

#[test]
fn anchors_are_those_of_github() {
    let page =
        Page::parse("a.md", "# After `fork`\n## C++, and why?\n```sh\n# no\n```\n## After fork\n");
    assert_eq!(page.anchors, ["after-fork", "c-and-why", "after-fork-1"]);
}
