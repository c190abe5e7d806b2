//! Collects what a user must be told about an archive that is being read.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::{Problem, ProblemKind};

/// The name under which a remark on the archive as a whole goes.
pub(super) const WHOLE: &[u8] = b"";

#[derive(Default)]
pub(super) struct Remarks {
    pub problems: Vec<Problem>,
    said: HashSet<String>,
}

impl Remarks {
    pub(super) fn add(&mut self, name: &[u8], kind: ProblemKind, reason: impl std::fmt::Display) {
        let name = if name.is_empty() { b"." } else { name };
        self.problems.push(Problem::new(OsStr::from_bytes(name), kind, reason));
    }

    /// Gives a notice for the first member that it applies to, since it may apply to them all.
    pub(super) fn notice_once(&mut self, name: &[u8], reason: String) {
        if self.said.insert(reason.clone()) {
            self.add(name, ProblemKind::Notice, reason);
        }
    }
}
