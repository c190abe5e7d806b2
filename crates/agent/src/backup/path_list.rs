//! The paths to back up: those that the user has named, and those in lists.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::globbing;
use crate::escape::shown;
use crate::patterns::{home_of, lines, read_limited};
use crate::{Error, Problem, ProblemKind, Result};

const MAX_LIST_MIB: u64 = 256;
const MAX_PATHS: usize = 5_000_000;
/// A longer list is taken to be a program's output, in which no single file has been picked.
const MAX_HANDPICKED: usize = 100;

/// How a list of paths is written. A list that has a NUL is always read as [`ListFormat::Raw`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ListFormat {
    /// A path or a glob on each line, with comments. A line that is exactly the path of something
    /// means that. Any other is trimmed, and its `~` is expanded.
    Globs,
    /// An exact path on each line.
    Verbatim,
    /// Exact paths, each followed by a NUL.
    Raw,
}

/// Files and directories to back up, some of which may come from lists.
#[derive(Clone, Debug, Default)]
pub struct PathList {
    /// Where relative paths start. It is empty for the working directory.
    pub(super) directory: PathBuf,
    pub(super) named: Vec<PathBuf>,
    pub(super) listed: Vec<PathBuf>,
    /// The globs that match nothing, and the directories that they could not search.
    pub(super) problems: Vec<Problem>,
}

impl PathList {
    /// Paths that are saved even if an exclude matches them.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { named: paths.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Like [`PathList::new`], but all paths are relative to `directory`, and are kept without it.
    /// That gives the mount of a file system snapshot the paths of its original.
    pub fn in_directory(
        directory: impl Into<PathBuf>,
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
    ) -> Result<Self> {
        let list = Self { directory: directory.into(), ..Self::new(paths) };
        list.named.iter().try_for_each(|path| list.check_relative(path))?;
        Ok(list)
    }

    /// Adds what the list in `reader` names, and returns how many paths and globs it has. `name`
    /// stands for it in errors. A list may have at most 256 MiB, and all of them 5 million paths.
    ///
    /// The excludes apply to listed paths, and to the directories above them.
    pub fn read(&mut self, name: &Path, reader: impl Read, format: ListFormat) -> Result<usize> {
        let failed = |cause| Error::local("read the list of paths in", name, cause);
        let text = read_limited(reader, MAX_LIST_MIB).map_err(failed)?;
        let format = if text.contains(&0) { ListFormat::Raw } else { format };
        let items: Box<dyn Iterator<Item = &[u8]>> = match format {
            ListFormat::Raw => Box::new(split_at_nuls(&text).map_err(failed)?),
            _ => Box::new(lines(&text)),
        };
        let too_many = || failed(io::Error::other("it is over the limit of 5 million paths"));
        let items: Vec<_> = items.filter(|item| !item.is_empty()).take(MAX_PATHS + 1).collect();
        if items.len() > MAX_PATHS {
            return Err(too_many());
        }
        let mut count = 0;
        for item in items {
            count += usize::from(match format {
                ListFormat::Raw => self.add(as_path(item))?,
                ListFormat::Verbatim => self.add_verbatim(item)?,
                ListFormat::Globs => self.add_line(item)?,
            });
            if self.listed.len() > MAX_PATHS {
                return Err(too_many());
            }
        }
        Ok(count)
    }

    /// Where each path is on disk.
    pub fn locations(&self) -> impl Iterator<Item = PathBuf> {
        self.named.iter().chain(&self.listed).map(|path| self.locate(path))
    }

    /// The lines of the lists that lead to no path.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    pub(super) fn locate(&self, path: &Path) -> PathBuf {
        // An empty path names nothing, in any directory.
        if path.as_os_str().is_empty() { PathBuf::new() } else { self.directory.join(path) }
    }

    /// Whether each listed file deserves the checks that a named one gets.
    pub(super) fn is_handpicked(&self) -> bool {
        self.listed.len() <= MAX_HANDPICKED
    }

    pub(super) fn handpicked(&self) -> impl Iterator<Item = &PathBuf> {
        self.named.iter().chain(self.listed.iter().filter(|_| self.is_handpicked()))
    }

    /// This and the two methods after it return whether there was anything to add.
    fn add(&mut self, path: &Path) -> Result<bool> {
        self.check_relative(path)?;
        self.listed.push(path.into());
        Ok(true)
    }

    fn add_verbatim(&mut self, line: &[u8]) -> Result<bool> {
        let bare = line.strip_suffix(b"\r").filter(|_| !self.exists(line)).unwrap_or(line);
        let is_blank = bare.trim_ascii().is_empty() && !self.exists(bare);
        if is_blank { Ok(false) } else { self.add(as_path(bare)) }
    }

    fn add_line(&mut self, line: &[u8]) -> Result<bool> {
        let trimmed = str::from_utf8(line).map_or(line.trim_ascii(), |text| text.trim().as_bytes());
        let is_comment = trimmed.is_empty() || trimmed.starts_with(b"#");
        let spellings = [line, line.strip_suffix(b"\r").unwrap_or(line), trimmed];
        let (start, rest) = split_home(trimmed);
        let expanded = start.join(rest);
        let spellings = spellings.into_iter().chain([expanded.as_os_str().as_bytes()]);
        let exact = spellings.into_iter().find(|spelling| self.exists(spelling));
        if let Some(exact) = exact {
            self.add(as_path(exact))?;
            // One file that is called `*` must not hide all the others that the line matches.
            if !line.contains(&b'*') {
                return Ok(true);
            }
        }
        if is_comment {
            return Ok(exact.is_some());
        } else if !globbing::is_glob(rest) {
            return self.add(&expanded);
        }
        self.check_relative(&expanded)?;
        let (paths, problems) = globbing::search(&self.directory, start, rest);
        if paths.is_empty() && problems.is_empty() && exact.is_none() {
            let reason = "nothing matches this line of the list";
            self.problems.push(Problem::new(expanded, ProblemKind::Unmatched, reason));
        }
        self.listed.extend(paths);
        self.problems.extend(problems);
        Ok(true)
    }

    fn exists(&self, path: &[u8]) -> bool {
        self.locate(as_path(path)).symlink_metadata().is_ok()
    }

    /// Some users would expect an absolute path to be taken from the directory, and others not.
    fn check_relative(&self, path: &Path) -> Result<()> {
        if path.is_relative() || self.directory.as_os_str().is_empty() {
            return Ok(());
        }
        let (path, directory) = (shown(path), shown(&self.directory));
        Err(Error::Refused(format!("{path} is absolute: give it relative to {directory}")))
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The home folder that `line` begins with, if any, and the rest of it.
fn split_home(line: &[u8]) -> (PathBuf, &Path) {
    let (first, rest) = line.split_at(line.iter().take_while(|&&byte| byte != b'/').count());
    match first.strip_prefix(b"~").and_then(|user| home_of(str::from_utf8(user).ok()?)) {
        Some(home) => (home, as_path(&rest[rest.iter().take_while(|&&it| it == b'/').count()..])),
        None => (PathBuf::new(), as_path(line)),
    }
}

/// Other files have NULs too, and one that was taken for a list might well name `/`.
fn split_at_nuls(text: &[u8]) -> io::Result<impl Iterator<Item = &[u8]>> {
    let text = text.strip_suffix(b"\0\n").or(text.strip_suffix(b"\0")).unwrap_or(text);
    let paths = text.split(|&byte| byte == 0);
    if !text.is_empty() && paths.clone().any(<[u8]>::is_empty) {
        return Err(io::Error::other("it has an empty path, or is not UTF-8 text: check the file"));
    }
    let letters = paths.clone().filter(|path| path.len() == 1).count();
    let has_separator = paths.clone().any(|path| matches!(path, b"/" | b"\n"));
    if has_separator && letters > 1 && 2 * letters > paths.clone().count() {
        return Err(io::Error::other("it is UTF-16 with no byte order mark: save it as UTF-8"));
    }
    Ok(paths)
}
