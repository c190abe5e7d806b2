//! What `backup` was asked to read, checked before any store is touched.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
    process,
};

use anyhow::{Result, anyhow, bail};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use sealstore_agent::Source;
use sealstore_client::Digest;

use crate::{exit::usage, output::shown, passphrase};

/// Longer default names are cut here, to stay readable in a listing.
const MAX_NAME_BYTES: usize = 200;

pub(super) enum BackupInput {
    Paths(Vec<PathBuf>),
    Stdin,
    Command { program: PathBuf, arguments: Vec<PathBuf> },
    Tar(PathBuf),
}

impl BackupInput {
    pub(super) fn new(words: Vec<PathBuf>, is_command: bool, tar: Option<PathBuf>) -> Result<Self> {
        Ok(match (tar, &words[..]) {
            (Some(tar), _) => Self::Tar(tar),
            (None, [program, arguments @ ..]) if is_command => {
                Self::Command { program: program.clone(), arguments: arguments.into() }
            }
            (None, [only]) if is_stdin(only) => Self::Stdin,
            _ if words.iter().any(|word| is_stdin(word)) => {
                return Err(usage("back up either standard input or paths, not both"));
            }
            _ => Self::Paths(words),
        })
    }

    /// The host's name and the absolute paths, so that `.` in two folders makes two histories.
    pub(super) fn default_name(&self) -> Result<String> {
        let paths = match self {
            Self::Paths(paths) => &paths[..],
            Self::Tar(path) if !is_stdin(path) => std::slice::from_ref(path),
            _ => {
                return Err(usage("a stream has no name of its own; give it one with --name NAME"));
            }
        };
        let absolute = |path: &PathBuf| {
            let path = path::absolute(path).unwrap_or_else(|_| path.clone());
            shown(&path.components().collect::<PathBuf>()).to_string()
        };
        let mut paths: Vec<_> = paths.iter().map(absolute).collect();
        paths.sort();
        paths.dedup();
        let mut name = format!("{}:{}", host_name(), paths.join(","));
        if name.len() > MAX_NAME_BYTES {
            let digest = Digest::of(&[name.as_bytes()]);
            name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
            name = format!("{name}...{digest:.16}");
        }
        Ok(name)
    }

    /// The number of bytes to read, if that is known without walking a tree.
    pub(super) fn size(&self) -> Option<u64> {
        let length = |status: io::Result<fs::Metadata>| {
            status.ok().filter(|status| status.is_file()).map(|status| status.len())
        };
        match self {
            Self::Paths(paths) => paths
                .iter()
                .try_fold(0, |sum: u64, path| sum.checked_add(length(path.symlink_metadata())?)),
            Self::Stdin => length(fs::metadata("/dev/stdin")),
            Self::Command { .. } | Self::Tar(_) => None,
        }
    }

    /// Fails if nothing could be saved.
    pub(super) fn open(self) -> Result<Source> {
        Ok(match self {
            Self::Paths(paths) => {
                check_any_readable(&paths)?;
                Source::paths(paths)
            }
            Self::Stdin => Source::stdin(),
            Self::Tar(path) if is_stdin(&path) => Source::tar(io::stdin()),
            Self::Tar(path) => Source::tar(File::open(&path).map_err(|error| {
                anyhow!("cannot read {}: {error}; check the path", shown(&path))
            })?),
            Self::Command { program, arguments } => {
                if !can_run(&program) {
                    bail!("cannot run {}; check its name, its mode and $PATH", shown(&program));
                }
                let mut command = process::Command::new(program);
                command.args(arguments).env_remove(passphrase::VARIABLE);
                Source::command(command)
            }
        })
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn check_any_readable(paths: &[PathBuf]) -> Result<()> {
    let mut problems = Vec::new();
    for path in paths {
        // Only opening a path shows whether this process may read it, since capabilities count too.
        // That is only done where opening has no side effects.
        let readable = path.symlink_metadata().and_then(|status| {
            if status.is_file() || status.is_dir() { File::open(path).map(drop) } else { Ok(()) }
        });
        match readable {
            Ok(()) => return Ok(()),
            Err(error) => problems.push(format!("{}: {error}", shown(path))),
        }
    }
    bail!("nothing was saved: {}; check the path and its permissions", problems.join(", "))
}

fn can_run(program: &Path) -> bool {
    let runs = |file: &Path| {
        file.is_file() && accessat(CWD, file, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
    };
    match env::var_os("PATH") {
        _ if program.as_os_str().as_bytes().contains(&b'/') => runs(program),
        Some(folders) => env::split_paths(&folders).any(|folder| runs(&folder.join(program))),
        None => true,
    }
}
