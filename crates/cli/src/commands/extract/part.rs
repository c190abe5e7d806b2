//! How `restore` and `export` are told which part of a snapshot to take.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::Args;
use sealstore_agent::{Archive, Error, Extract, Patterns, escape};

use crate::{
    commands::{select::SnapshotChoice, shortfall, subfolder},
    context::CommandContext,
    exit::usage,
    output::{logging, shown},
};

#[derive(Debug, Args)]
pub(super) struct PartFlags {
    /// Take only what is in this folder, without its parents; the same as SNAPSHOT:FOLDER
    #[arg(long, value_name = "FOLDER")]
    path: Option<PathBuf>,
    /// Take only this path from `ls`, or what matches this pattern, and all under it
    #[arg(long, short, value_name = "GLOB")]
    include: Vec<OsString>,
    /// Leave out this path from `ls`, or what matches this pattern, and all under it
    #[arg(long, short, value_name = "GLOB")]
    exclude: Vec<OsString>,
    /// Read one --include from each line of this file
    #[arg(long, value_name = "FILE")]
    include_file: Vec<PathBuf>,
    /// Read one --exclude from each line of this file
    #[arg(long, value_name = "FILE")]
    exclude_file: Vec<PathBuf>,
}

impl PartFlags {
    /// Opens the snapshot, which `which` may name together with a folder. A command that `deletes`
    /// refuses a text that can be read in two ways, and any other warns of it.
    pub(super) async fn open(
        &self,
        which: &SnapshotChoice,
        context: &CommandContext,
        deletes: bool,
    ) -> Result<(Archive, Extract)> {
        let extract = self.extract()?;
        let client = context.client_for_restore().await?;
        if self.path.is_some() {
            return Ok((shortfall::open_with(which, context, &client).await?, extract));
        }
        let (archive, folder) = subfolder::open(which, context, &client).await?;
        if folder.is_none() && which.snapshot.contains(':') {
            let split = subfolder::split(&client, &which.snapshot).await;
            if let Some((name, folder)) = split.unwrap_or_default() {
                let (whole, id) = (escape(&which.snapshot), archive.snapshot().id);
                let (name, folder) = (escape(name), escape(folder));
                let advice = format!("for that folder of {name}, write `{name} --path {folder}`");
                if deletes {
                    return Err(usage(format!(
                        "'{whole}' can mean two things; for the snapshot of that name, write {id}; {advice}"
                    )));
                }
                logging::warning(format!("taking the snapshot that is named '{whole}'; {advice}"));
            }
        }
        Ok((archive, folder.into_iter().fold(extract, Extract::subfolder)))
    }

    fn extract(&self) -> Result<Extract> {
        let include = read(&self.include_file)?;
        // With no include at all, everything would be taken.
        if let Some(file) = self.include_file.first()
            && include.is_empty()
            && self.include.is_empty()
        {
            return Err(usage(format!("{} lists nothing to include", shown(file))));
        }
        let extract = Extract::new().include(include).exclude(read(&self.exclude_file)?);
        let extract = self.include.iter().fold(extract, Extract::also_include);
        let extract = self.exclude.iter().fold(extract, Extract::also_exclude);
        Ok(self.path.iter().fold(extract, Extract::subfolder))
    }
}

fn read(files: &[PathBuf]) -> Result<Patterns> {
    let mut patterns = Patterns::default();
    files.iter().try_for_each(|file| patterns.add_file(file)).map_err(explain)?;
    Ok(patterns)
}

/// A pattern is only known to be wrong once the snapshot has shown that it is no path.
pub(super) fn explain(error: Error) -> anyhow::Error {
    if matches!(error, Error::Pattern { .. }) { usage(error) } else { error.into() }
}

/// How many bytes `extract` takes, if that is known in advance.
pub(super) fn size(archive: &Archive, extract: &Extract) -> Option<u64> {
    extract.is_everything().then_some(archive.snapshot().size)
}
