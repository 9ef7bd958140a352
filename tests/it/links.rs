//! Every relative link in the manual leads to a file, and to a heading in it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

fn relative_links(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let targets = Parser::new_ext(&text, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url.into_string()),
        _ => None,
    });
    targets.filter(|target| !target.contains("://")).collect()
}

/// The anchor of each heading, as GitHub makes it.
fn anchors(page: &Path) -> Vec<String> {
    let (mut anchors, mut title) = (Vec::new(), String::new());
    for event in Parser::new(&fs::read_to_string(page).unwrap()) {
        match event {
            Event::Start(Tag::Heading { .. }) => title.clear(),
            Event::Text(text) | Event::Code(text) => title += &text,
            Event::End(TagEnd::Heading(_)) => {
                title.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                anchors.push(title.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn broken_links(page: &Path) -> Vec<String> {
    let resolves = |link: &str| {
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { page.to_owned() } else { page.parent().unwrap().join(file) };
        target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|found| found == anchor))
    };
    relative_links(page).into_iter().filter(|link| !resolves(link)).collect()
}

#[test]
fn every_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages().into_iter().chain([Path::new(ROOT).join("README.md")]) {
        broken.extend(broken_links(&page).iter().map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn the_readme_links_to_every_page() {
    let links = relative_links(&Path::new(ROOT).join("README.md"));
    let mut unlisted = pages();
    unlisted.retain(|page| !links.iter().any(|link| Path::new(ROOT).join(link) == *page));
    assert!(unlisted.is_empty(), "add these to the README's table: {unlisted:?}");
}

#[test]
fn a_missing_file_or_heading_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("a.md");
    let text = "# 1. A host's `ID`\n\n```sh\n# comment\n```\n\n\
        [good](#1-a-hosts-id) [good](a.md#1-a-hosts-id) [bad](a.md#comment) ![bad](b.svg)\n\n|a|\n|-|\n|[bad](#b)|\n";
    fs::write(&page, text).unwrap();
    assert_eq!(broken_links(&page), ["a.md#comment", "b.svg", "#b"]);
}
