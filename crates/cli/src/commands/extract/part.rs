//! How `restore` and `export` are told which part of a snapshot to take.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::Args;
use sealstore_agent::{Archive, Error, Extract, Patterns};
use sealstore_client::Snapshot;

use crate::{
    commands::{select::SnapshotChoice, shortfall},
    context::CommandContext,
    exit::usage,
    output::shown,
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
    /// Opens the snapshot, which `which` may name together with a folder.
    pub(super) async fn open(
        &self,
        which: &SnapshotChoice,
        context: &CommandContext,
    ) -> Result<(Archive, Extract)> {
        let extract = self.extract()?;
        let client = context.client_for_restore().await?;
        let error = match shortfall::open_with(which, context, &client).await {
            Ok(archive) => return Ok((archive, extract)),
            Err(error) => error,
        };
        let may_name_folder = self.path.is_none() && which.snapshot.contains(':');
        if !may_name_folder || error.downcast_ref().is_some_and(Error::is_transient) {
            return Err(error);
        }
        let Some((snapshot, folder)) = split(&which.snapshot, &client.snapshots().await?) else {
            return Err(error);
        };
        let which = SnapshotChoice { snapshot: snapshot.into(), before: which.before };
        Ok((shortfall::open_with(&which, context, &client).await?, extract.subfolder(folder)))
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

/// Splits `SNAPSHOT:FOLDER`. Names such as `host:/etc` have colons too, so the longest one wins.
fn split<'a>(text: &'a str, all: &[Snapshot]) -> Option<(&'a str, &'a str)> {
    let exists = |name: &str| {
        !matches!(SnapshotChoice { snapshot: name.into(), before: None }.find(all), Ok(None))
    };
    let mut splits = text.rmatch_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
    splits.find(|(name, _)| !name.is_empty() && exists(name)).filter(|_| !exists(text))
}

/// A pattern is only known to be wrong once the snapshot has shown that it is no path.
pub(super) fn explain(error: Error) -> anyhow::Error {
    if matches!(error, Error::Pattern { .. }) { usage(error) } else { error.into() }
}

/// How many bytes `extract` takes, if that is known in advance.
pub(super) fn size(archive: &Archive, extract: &Extract) -> Option<u64> {
    extract.is_everything().then_some(archive.snapshot().size)
}
