//! The names in a directory of the target, which the snapshot's entries claim one by one.
//!
//! Asking for a name would not tell whether the target has it: where case is ignored, `readme`
//! finds `README`. A listing has each name as it is spelled.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::RawDir;

use super::names;

/// The names that no entry has claimed yet.
pub(super) struct Listing {
    pub names: BTreeSet<Vec<u8>>,
    /// The names by their folded forms. It is made when it is first needed.
    by_fold: Option<HashMap<u64, Vec<u8>>>,
}

impl Listing {
    /// `dir` must not have been read before.
    pub(super) fn read(dir: BorrowedFd<'_>) -> io::Result<Self> {
        let (mut buffer, mut names) = (Vec::with_capacity(32 << 10), Vec::new());
        let mut entries = RawDir::new(dir, buffer.spare_capacity_mut());
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                names.push(name.to_vec());
            }
        }
        Ok(Self { names: names.into_iter().collect(), by_fold: None })
    }

    /// An unclaimed name that the file system may take for `name`.
    pub(super) fn similar(&mut self, name: &[u8]) -> Option<Vec<u8>> {
        let fold = || self.names.iter().map(|name| (names::folded(name), name.clone())).collect();
        let similar = self.by_fold.get_or_insert_with(fold).get(&names::folded(name))?;
        self.names.get(similar).cloned()
    }

    pub(super) fn starting_with<'a>(
        &'a self,
        prefix: &'a [u8],
    ) -> impl Iterator<Item = &'a Vec<u8>> {
        self.names.range(prefix.to_vec()..).take_while(move |name| name.starts_with(prefix))
    }

    /// Claims the temporary names that `is_taken` accepts.
    pub(super) fn take_temporary(&mut self, is_taken: impl Fn(&[u8]) -> bool) -> Vec<Vec<u8>> {
        let candidates = self.starting_with(names::TEMPORARY_PREFIX.as_bytes());
        let taken: Vec<_> = candidates
            .filter(|name| names::is_temporary(name) && is_taken(name))
            .cloned()
            .collect();
        for name in &taken {
            self.names.remove(name);
        }
        taken
    }
}
