//! The manual's links lead somewhere, and the README leads to every page.

use std::fs;
use std::path::{Path, PathBuf};

use crate::checkout::{CHECKOUT, files};

fn pages(start: &str) -> impl Iterator<Item = (PathBuf, String)> {
    files(start).into_iter().filter(|(path, _)| path.extension().is_some_and(|end| end == "md"))
}

/// What lies outside fenced blocks.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("\n```").step_by(2).flat_map(str::lines)
}

/// A heading's anchor, as GitHub makes it.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    Some(title.replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut broken, mut seen) = (Vec::new(), 0);
    for (path, page) in ["README.md", "docs", "examples"].into_iter().flat_map(pages) {
        let starts = prose(&page).flat_map(|line| line.split("](").skip(1));
        for link in starts.filter_map(|rest| Some(rest.split_once(')')?.0)) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let here = Path::new(CHECKOUT).join(&path);
            let target = if file.is_empty() { here } else { here.parent().unwrap().join(file) };
            let has_heading = |text: String| prose(&text).filter_map(anchor).any(|h| h == heading);
            let leads = match heading {
                _ if link.contains("://") => true,
                "" => target.exists(),
                _ => fs::read_to_string(target).is_ok_and(has_heading),
            };
            if !leads {
                broken.push(format!("{}: {link}", path.display()));
            }
            seen += 1;
        }
    }
    assert!(seen > 0, "the search finds nothing");
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_lists_every_page() {
    let readme = include_str!("../../README.md");
    let unlisted = pages("docs").map(|(path, _)| path.display().to_string());
    let unlisted: Vec<_> =
        unlisted.filter(|page| !readme.contains(&format!("]({page})"))).collect();
    assert_eq!(unlisted, [""; 0]);
}
