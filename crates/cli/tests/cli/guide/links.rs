//! Every link between the Markdown files leads somewhere.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::repository;

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let pages = paths.flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] });
    pages.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// The text of a page, without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = prose(page).to_lowercase();
    let headings = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    let is_dropped = |it: char| !it.is_alphanumeric() && !" -_".contains(it);
    headings.map(|(_, heading)| heading.replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn no_link_is_broken() {
    let others =
        ["README", "CHANGELOG", "CONTRIBUTING", "benches/README", "examples/python/README"];
    let mut pages = pages_under(&repository().join("docs"));
    pages.extend(others.map(|name| repository().join(name).with_extension("md")));
    let mut broken = Vec::new();
    for page in &pages {
        let text = prose(page);
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(&anchor.into()))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
