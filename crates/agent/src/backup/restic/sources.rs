//! Tells the directories that were backed up from those that only lead to them.
//!
//! restic does not record that. It records each source's absolute path, but keeps its files under the
//! path as it was given: after `restic backup b/c` in `/a`, the source `/a/b/c` is at `b/c`. So any
//! tail of a source's path may be its place in the snapshot.

use std::collections::HashSet;

use crate::TreePath;

/// More names than this before a source are not looked at, which keeps the work linear.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct Sources {
    /// The places of the sources that were given as absolute paths.
    absolute: HashSet<String>,
    /// Each place where a source may be, and all that lies above it.
    ways: HashSet<String>,
}

impl Sources {
    pub(super) fn new<'a>(paths: &[String], top_names: impl Iterator<Item = &'a [u8]>) -> Self {
        let top_names: HashSet<_> = top_names.map(as_recorded).collect();
        let mut sources = Self::default();
        for path in paths {
            // Windows has `C:\Users` at `C/Users`.
            let separators = if path.starts_with('/') { &['/'][..] } else { &['/', '\\', ':'] };
            let names = path.split(separators).filter(|name| !name.is_empty());
            let names: Vec<_> = names.take(MAX_DEPTH).collect();
            sources.absolute.insert(names.join("/"));
            for start in (0..names.len()).filter(|&start| top_names.contains(names[start])) {
                sources.ways.extend((start..names.len()).map(|end| names[start..=end].join("/")));
            }
        }
        sources
    }

    /// Whether the snapshot's root, which has these names, is a source, as after `restic backup .`.
    pub(super) fn has_root<'a>(&self, names: impl ExactSizeIterator<Item = &'a [u8]>) -> bool {
        !self.only_leads_on(&TreePath::default(), names)
    }

    /// Whether the directory is no source, and holds only sources and what leads to them.
    pub(super) fn only_leads_on<'a>(
        &self,
        directory: &TreePath,
        mut names: impl ExactSizeIterator<Item = &'a [u8]>,
    ) -> bool {
        names.len() > 0
            && names.all(|name| self.ways.contains(&as_recorded(directory.join(name).as_bytes())))
            && !self.absolute.contains(&as_recorded(directory.as_bytes()))
    }
}

/// The paths of a snapshot are JSON, in which Go replaces each byte that is not UTF-8.
fn as_recorded(path: &[u8]) -> String {
    let pieces = path.utf8_chunks();
    pieces.map(|it| it.valid().to_owned() + &"\u{fffd}".repeat(it.invalid().len())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_directories_above_a_source_lead_on() {
        for (paths, directory, names, expected) in [
            ("/srv/www", "srv", "www", true),
            ("/srv/www", "srv/www", "index", false),
            ("/srv/www", "srv/www", "www", false),
            ("/srv/www /srv/mail", "srv", "mail www", true),
            ("/srv /srv/www", "srv", "www", false),
            ("/data/data", "data", "data", true),
            ("/home/ann/src/app", "src", "app", true),
            ("/home/ann/src/app", "src", "app other", false),
            (r"C:\Users\ann", "C/Users", "ann", true),
        ] {
            let paths: Vec<_> = paths.split(' ').map(String::from).collect();
            let directory = TreePath::new(directory);
            let sources = Sources::new(&paths, directory.names().take(1));
            let names: Vec<_> = names.split(' ').map(str::as_bytes).collect();
            let found = sources.only_leads_on(&directory, names.into_iter());
            assert_eq!(found, expected, "{directory} in {paths:?}");
        }
    }
}
