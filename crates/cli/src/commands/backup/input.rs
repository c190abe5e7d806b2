//! What `backup` was asked to read, checked before any store is touched.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process,
};

use anyhow::{Result, anyhow, bail};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use sealstore_agent::{Source, default_name};

use super::paths::{PathArgs, absolute, check_any_readable};
use crate::{exit::usage, output::shown, passphrase};

pub(super) enum BackupInput {
    Paths(PathArgs),
    Stdin,
    Command { program: PathBuf, arguments: Vec<PathBuf> },
    Tar(PathBuf),
}

impl BackupInput {
    pub(super) fn new(sources: &PathArgs, is_command: bool, tar: Option<&Path>) -> Result<Self> {
        Ok(match (tar, &sources.paths[..]) {
            (Some(tar), _) => Self::Tar(tar.into()),
            (None, [program, arguments @ ..]) if is_command => {
                Self::Command { program: program.clone(), arguments: arguments.into() }
            }
            _ if sources.is_stdin()? => Self::Stdin,
            _ => Self::Paths(sources.clone()),
        })
    }

    pub(super) fn is_stream(&self) -> bool {
        matches!(self, Self::Stdin | Self::Command { .. })
    }

    /// Whether the backup opens files itself.
    pub(super) fn is_on_disk(&self) -> bool {
        !self.is_stream() && !matches!(self, Self::Tar(path) if is_stdin(path))
    }

    /// The host's name and the absolute paths, so that `.` in two folders makes two histories.
    pub(super) fn default_name(&self) -> Result<String> {
        let paths = match self {
            Self::Paths(sources) => sources.name_parts(),
            Self::Tar(path) if !is_stdin(path) => vec![absolute(path)],
            _ => {
                return Err(usage("a stream has no name of its own; give it one with --name NAME"));
            }
        };
        Ok(default_name(&host_name(), paths))
    }

    /// The number of bytes to read, if that is known without walking a tree.
    pub(super) fn size(&self) -> Option<u64> {
        let status = matches!(self, Self::Stdin).then(|| fs::metadata("/dev/stdin").ok())??;
        status.is_file().then_some(status.len())
    }

    /// Fails if nothing could be saved.
    pub(super) fn open(self, allow_empty: bool) -> Result<Source> {
        Ok(match self {
            Self::Paths(sources) => {
                let paths = sources.read(allow_empty)?;
                check_any_readable(&paths)?;
                Source::list(paths)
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

pub(super) fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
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
