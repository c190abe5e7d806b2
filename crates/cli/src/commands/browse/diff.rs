//! The `diff` command.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use anyhow::Result;
use clap::Args;
use sealstore_agent::{Archive, Change, Error, FolderDiff, Patterns, TreePath, escape};
use sealstore_client::Client;
use serde_json::json;

use super::{Gaps, entry::spelled, entry_json, place, under};
use crate::{
    commands::{
        select::{SnapshotChoice, exists},
        shortfall, subfolder,
    },
    context::CommandContext,
    exit::{CommandOutcome, usage},
    output::{json, logging, shown},
};

/// So many shared names are proof that a folder is a certain part of a snapshot.
const ENOUGH_NAMES: usize = 1000;

#[derive(Debug, Args)]
pub(crate) struct DiffArgs {
    #[command(flatten)]
    older: SnapshotChoice,
    /// A newer snapshot, to which --before does not apply; or a folder, such as /etc or ./out
    #[arg(value_name = "SNAPSHOT_OR_FOLDER")]
    newer: PathBuf,
    /// The path that the folder has in the snapshot, or / for the target of a restore
    #[arg(long)]
    path: Option<PathBuf>,
    /// Do not compare what matches this pattern in the folder
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
}

impl DiffArgs {
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let exclude = Patterns::new(&self.exclude).map_err(usage)?;
        let client = context.client().await?;
        let (mut older, folder) = subfolder::open(&self.older, context, &client).await?;
        let given_path = under(folder, self.path.clone());
        let Some(newer) = self.newer_snapshot(&client).await? else {
            let path = match &given_path {
                Some(path) => older.resolve(path).await?,
                None => path_of_folder(&mut older, &self.newer).await?,
            };
            let part = if path.is_root() {
                "the whole snapshot".into()
            } else {
                format!("{path} of the snapshot")
            };
            logging::note(format!("Comparing {part} with the folder {}.", shown(&self.newer)));
            let lacking = shortfall::name_all("", &older.unsaved_at(&path).await?);
            let mut changes = FolderDiff::new(&mut older, path, self.newer, &exclude).await?;
            return Ok(print(context, async || changes.next().await).await?.and(lacking));
        };
        if given_path.is_some() || !exclude.is_empty() {
            return Err(usage(format!(
                "SNAPSHOT:FOLDER, --path and --exclude are for comparing with a folder, and '{}' is none; for a folder with a snapshot's name, put ./ before it",
                shown(&self.newer)
            )));
        }
        let mut newer = shortfall::open_with(&newer, context, &client).await?;
        let mut lacking = CommandOutcome::Done;
        for archive in [&mut older, &mut newer] {
            let place = place(archive.snapshot());
            lacking = lacking.and(shortfall::name_all(&place, &archive.unsaved_at("").await?));
        }
        let mut changes = older.diff(&mut newer);
        Ok(print(context, async || changes.next().await).await?.and(lacking))
    }

    /// The second argument as a snapshot, unless it is a folder and names no snapshot.
    async fn newer_snapshot(&self, client: &Client) -> Result<Option<SnapshotChoice>> {
        let Some(text) = self.newer.to_str() else { return Ok(None) };
        let choice = SnapshotChoice { snapshot: text.into(), before: None };
        let may_be_folder = self.newer.is_dir() || text.starts_with(['/', '.']);
        let is_folder = may_be_folder && !exists(client, text).await?;
        Ok((!is_folder).then_some(choice))
    }
}

/// Finds the part of the snapshot that `folder` stands for. It may be a source, which was given by
/// its whole path or by the end of that, or the target of a restore. The names in it tell which.
async fn path_of_folder(archive: &mut Archive, folder: &Path) -> Result<TreePath> {
    let absolute = path::absolute(folder).unwrap_or_else(|_| folder.into());
    let real = folder.canonicalize().unwrap_or_else(|_| absolute.clone());
    let mut ends: Vec<_> =
        real.ancestors().filter_map(|above| real.strip_prefix(above).ok()).collect();
    ends.reverse();
    let mut best = None;
    for candidate in [&absolute, folder].into_iter().chain(ends).map(TreePath::new) {
        let shared = shared_names(archive, &candidate, folder).await?;
        if shared > best.as_ref().map(|(most, _)| *most) {
            best = shared.map(|shared| (shared, candidate));
        }
    }
    Ok(best.map(|(_, path)| path).unwrap_or_default())
}

/// How many names in the snapshot's directory `path` are in `folder` too, if there is such a directory.
async fn shared_names(
    archive: &mut Archive,
    path: &TreePath,
    folder: &Path,
) -> Result<Option<usize>> {
    let mut children = match archive.children(path).await {
        Err(Error::NotFound(_)) => return Ok(None),
        children => children?,
    };
    let mut shared = 0;
    while shared < ENOUGH_NAMES
        && let Ok(Some(child)) = children.next().await
    {
        if child.path == *path {
            return Ok(None);
        }
        let name = OsStr::from_bytes(child.path.name());
        shared += usize::from(folder.join(name).symlink_metadata().is_ok());
    }
    Ok(Some(shared))
}

async fn print(
    context: &CommandContext,
    mut next: impl AsyncFnMut() -> Result<Option<Change>, Error>,
) -> Result<CommandOutcome> {
    let (mut listing, mut gaps) = (context.print.listing(), Gaps::default());
    while let Some(change) = gaps.pass("not compared: ", &mut next).await? {
        let (sign, kind, old, new) = match &change {
            Change::Added(new) => ('+', "added", None, Some(new)),
            Change::Removed(old) => ('-', "removed", Some(old), None),
            Change::Modified { old, new } => ('M', "modified", Some(old), Some(new)),
            Change::Metadata { old, new } => ('U', "metadata", Some(old), Some(new)),
            _ => ('?', "other", None, None),
        };
        let object = || {
            let (old, new) = (old.map(entry_json), new.map(entry_json));
            let mut object = json!({ "change": kind, "old": old, "new": new });
            json::set_bytes(&mut object, "path", spelled(change.path()));
            object
        };
        listing.item(object, || format!("{sign} {}", escape(spelled(change.path()))))?;
    }
    listing.finish().map(|()| gaps.outcome())
}
