//! What to take out of a snapshot, and how to restore it.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use crate::Patterns;

/// What to take out of a snapshot. By default, everything.
#[derive(Clone, Debug, Default)]
pub struct Extract {
    pub(super) include: Vec<OsString>,
    pub(super) exclude: Vec<OsString>,
    pub(super) subfolder: PathBuf,
}

impl Extract {
    /// Takes everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only what `patterns` match, all under it, and the directories that lead there. A
    /// pattern with no leading `/` matches at any depth, unless it is exactly a path of the
    /// snapshot, as a listing shows it. No patterns take everything.
    ///
    /// Each pattern that matches nothing is a problem in the report.
    pub fn include(self, patterns: Patterns) -> Self {
        Self { include: patterns.texts().map(OsString::from).collect(), ..self }
    }

    /// Adds to what [`include`](Self::include) takes. `text` need only be a valid pattern if it is
    /// not a path of the snapshot.
    pub fn also_include(mut self, text: impl AsRef<OsStr>) -> Self {
        self.include.push(text.as_ref().to_owned());
        self
    }

    /// Leaves out what `patterns` match and all under it, even if it is included. They match as
    /// those of [`include`](Self::include) do, but a bare name always matches at any depth. A
    /// pattern may also start with `~` or a variable. In a restore it also matches a path by its
    /// place on disk, as it would in a backup of the target.
    pub fn exclude(self, patterns: Patterns) -> Self {
        Self { exclude: patterns.texts().map(OsString::from).collect(), ..self }
    }

    /// Adds to what [`exclude`](Self::exclude) leaves out. `text` need only be a valid pattern if
    /// it is not a path of the snapshot.
    pub fn also_exclude(mut self, text: impl AsRef<OsStr>) -> Self {
        self.exclude.push(text.as_ref().to_owned());
        self
    }

    /// Takes what is in the directory `path` as if that were the whole snapshot, so without the
    /// directories above. Patterns then start there. Anything but a directory is taken alone.
    pub fn subfolder(self, path: impl Into<PathBuf>) -> Self {
        Self { subfolder: path.into(), ..self }
    }

    /// Whether this takes the whole snapshot.
    pub fn is_everything(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty() && self.subfolder.as_os_str().is_empty()
    }
}

/// Which of the things that the target already has a restore may change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overwrite {
    /// Whatever differs from the snapshot. Each file of the right size is read to find that out.
    #[default]
    Always,
    /// Likewise, but a file with the right size and modification time is not read.
    IfChanged,
    /// Only what has an earlier modification time than in the snapshot.
    IfNewer,
    /// Nothing.
    Never,
}

/// How to restore. By default, whatever differs from the snapshot is mended, and nothing is deleted.
#[derive(Clone, Debug, Default)]
pub struct RestoreOptions {
    pub(crate) overwrite: Overwrite,
    pub(crate) delete: bool,
    pub(crate) protected: Vec<PathBuf>,
    pub(crate) dry_run: bool,
    pub(crate) verify: bool,
    pub(crate) numeric_owner: bool,
}

impl RestoreOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets which of the things that the target already has may be changed.
    pub fn overwrite(self, overwrite: Overwrite) -> Self {
        Self { overwrite, ..self }
    }

    /// Deletes from the restored directories what the snapshot lacks.
    ///
    /// That spares what the patterns leave out, what lies in a directory that only leads to a
    /// source, what the backup failed to save, what a gap in the manifest may hide, and mounts. With
    /// includes, it looks only in directories that are included or lead to an included entry.
    pub fn delete(self, delete: bool) -> Self {
        Self { delete, ..self }
    }

    /// Never deletes `path` or anything under it, by whatever path it is reached.
    pub fn protect(mut self, path: impl Into<PathBuf>) -> Self {
        self.protected.push(path.into());
        self
    }

    /// Changes nothing and fetches no content, but reports what a restore would do.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Afterwards, reads each file back from the disk and compares it with the snapshot.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Gives files the recorded numbers of their owners and groups. Otherwise a recorded name that
    /// this machine knows decides.
    pub fn numeric_owner(self, numeric_owner: bool) -> Self {
        Self { numeric_owner, ..self }
    }
}
