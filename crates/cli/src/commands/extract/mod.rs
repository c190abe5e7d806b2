//! The `cat`, `restore` and `export` commands.

mod cat;
mod changes;
mod export;
mod part;
mod restore;

use std::{io, os::fd::AsFd};

use anyhow::{Result, anyhow};
use rustix::{fs::FileType, io::Errno};
use sealstore_agent::Report;

pub(crate) use self::{cat::CatArgs, export::ExportArgs, restore::RestoreArgs};
use crate::output::{count, size};

/// Syncs the file or disk that standard output was redirected to, if it was.
fn sync_stdout() -> Result<()> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(io::stdout())?.st_mode);
    if matches!(kind, FileType::RegularFile | FileType::BlockDevice) {
        sync(io::stdout()).map_err(|error| anyhow!("cannot sync the output: {error}"))?;
    }
    Ok(())
}

/// Syncs `file`, and succeeds if its file system does not support that.
fn sync(file: impl AsFd) -> rustix::io::Result<()> {
    rustix::fs::fsync(file).or_else(|error| if error == Errno::INVAL { Ok(()) } else { Err(error) })
}

/// How much was taken out of a snapshot, and whether that is all that was asked for.
fn size_and_state(report: &Report) -> String {
    let totals = &report.totals;
    let text = format!("{}, {}", count(totals.files, "file"), size(totals.bytes));
    match totals.failures {
        0 => text,
        failures => format!("{text}, INCOMPLETE with {}", count(failures, "problem")),
    }
}
