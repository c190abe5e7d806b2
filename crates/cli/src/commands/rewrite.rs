//! The `rewrite` command.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Result, bail};
use clap::{ArgGroup, Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Archive, Error, Patterns, Rewrite, TreePath, escape};
use sealstore_client::{Client, Snapshot};
use serde_json::{Value, json};

use super::{
    all_tenants,
    browse::concerns_one_snapshot,
    select::{Picker, SnapshotFilter},
    snapshots::short_id,
};
use crate::{
    advice,
    context::CommandContext,
    exit::{CommandOutcome, usage},
    key_files,
    output::{count, json, local_time, logging, size},
};

/// The text names this many removed paths of each snapshot, and the JSON all that the plan lists.
const MAX_NAMED: usize = 10;

const NEXT_STEPS: [&str; 3] = [
    "The files stay in the store until those are purged. To purge now, the owner runs:",
    "  sealstore gc --now --max-waste 0",
    "Then bring each copy of the store up to date, and exclude the files from new backups.",
];

const REMOVED_TENANT: &str = "this tenant has been removed, so nothing can be written for it; \
    reinstate it with `removed = false` in `sealstore policy apply`, rewrite, and remove it again";

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("patterns").required(true).multiple(true)))]
pub(crate) struct RewriteArgs {
    /// Names, each meaning the newest of that name; or ids, of 8 or more digits
    #[arg(value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
    #[arg(required_unless_present = "all")]
    snapshots: Vec<String>,
    /// Rewrite all of the tenant's snapshots, or all that --name, --tag and --before select
    #[arg(long, conflicts_with = "snapshots")]
    all: bool,
    /// Remove this path from `ls`, or what matches this pattern, and all under it
    #[arg(long, value_name = "GLOB", group = "patterns")]
    exclude: Vec<String>,
    /// Read such patterns from this file
    #[arg(long, value_name = "FILE", group = "patterns")]
    exclude_file: Vec<PathBuf>,
    #[command(flatten)]
    which: SnapshotFilter,
    /// List what would be removed, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Forget the old snapshots. That is always done, but restic's users type it.
    #[arg(long, hide = true)]
    forget: bool,
}

/// What became of one snapshot that had something to remove.
struct Rewritten {
    /// None in a dry run.
    new: Option<Snapshot>,
    paths: Vec<TreePath>,
    files: u64,
    bytes: u64,
}

impl RewriteArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let mut rewrite = Rewrite::new(&self.patterns()?).map_err(usage)?;
        let client = context.client().await?;
        let chosen = self.choose(&client).await?;
        if self.all {
            all_tenants::mention_others(context, &client, "--tenant NAME for each").await;
        }
        for old in chosen.iter().filter(|_| chosen.len() > 1) {
            let surveyed = async { rewrite.survey(&mut open(context, &client, old).await?).await };
            // A snapshot that cannot be read is named below.
            surveyed.await.or_else(|error| if may_go_on(&error) { Ok(()) } else { Err(error) })?;
        }
        let mut has_leftovers = false;
        let (mut listing, mut done, mut left) = (context.print.listing(), 0, 0);
        for old in &chosen {
            let outcome = self.rewrite(context, &client, &mut rewrite, old).await;
            for leftover in rewrite.leftovers().iter().filter(|_| outcome.is_ok()) {
                logging::warning(format!("in the snapshot {}, {leftover}", short_id(old)));
                has_leftovers = true;
            }
            match outcome {
                Ok(None) => {}
                Ok(Some(it)) => {
                    listing.item(|| it.json(old), || it.text(old))?;
                    listing.flush()?;
                    done += 1;
                }
                Err(error) if may_go_on(&error) => {
                    logging::warning(format!(
                        "left the snapshot {} as it is: {}",
                        short_id(old),
                        advice::explain(&error)
                    ));
                    left += 1;
                }
                // That is the only case in which the owner lacks a right.
                Err(Error::Client(sealstore_client::Error::MissingRight))
                    if key_files::identity(&context.options)?.is_none() =>
                {
                    bail!(REMOVED_TENANT)
                }
                Err(error) => return Err(error.into()),
            }
        }
        let among = count(chosen.len() as u64, "snapshot");
        match (done, left) {
            (0, 0) => bail!(
                "nothing in {among} matches, so nothing was changed; `sealstore find` shows the paths"
            ),
            (0, _) => bail!("no snapshot could be rewritten"),
            _ => listing.finish()?,
        }
        for pattern in rewrite.unmatched() {
            logging::warning(format!("'{}' matches nothing in {among}", escape(pattern)));
        }
        if self.dry_run {
            logging::note(format!("Would rewrite {done} of {among}."));
        } else {
            logging::note(format!("Rewrote {done} of {among}, and forgot the old ones."));
            NEXT_STEPS.into_iter().for_each(logging::note);
        }
        let is_whole = left == 0 && !has_leftovers && rewrite.unmatched().next().is_none();
        Ok(if is_whole { CommandOutcome::Done } else { CommandOutcome::Partial })
    }

    fn patterns(&self) -> Result<Patterns> {
        let mut patterns = Patterns::default();
        self.exclude_file.iter().try_for_each(|file| patterns.add_file(file))?;
        self.exclude.iter().try_for_each(|pattern| patterns.add(pattern)).map_err(usage)?;
        Ok(patterns)
    }

    async fn choose(&self, client: &Client) -> Result<Vec<Snapshot>> {
        let mut listed = self.which.list_named(client, &self.snapshots).await?;
        if !self.all {
            let picker = Picker::new(&listed);
            let id = |text: &String| Ok(picker.pick(&self.which.one(text))?.id);
            let named = self.snapshots.iter().map(id).collect::<Result<HashSet<_>>>()?;
            listed.retain(|snapshot| named.contains(&snapshot.id));
        }
        Ok(listed)
    }

    async fn rewrite(
        &self,
        context: &CommandContext,
        client: &Client,
        rewrite: &mut Rewrite,
        old: &Snapshot,
    ) -> Result<Option<Rewritten>, Error> {
        let mut archive = open(context, client, old).await?;
        let Some(plan) = rewrite.plan(&mut archive).await? else { return Ok(None) };
        let (paths, files, bytes) = (plan.paths.clone(), plan.files, plan.bytes);
        let new = if self.dry_run { None } else { Some(plan.commit(client).await?) };
        Ok(Some(Rewritten { new, paths, files, bytes }))
    }
}

impl Rewritten {
    fn text(&self, old: &Snapshot) -> String {
        let (id, name, time) = (short_id(old), escape(&old.name), local_time(old.time));
        let action = match &self.new {
            Some(new) => format!("rewrote {id} as {}", short_id(new)),
            None => format!("would rewrite {id}"),
        };
        let (files, bytes) = (count(self.files, "file"), size(self.bytes));
        let mut lines = vec![format!("{action} ({name}, {time}) without {files}, {bytes}:")];
        lines.extend(self.paths.iter().take(MAX_NAMED).map(|path| format!("  {path}")));
        lines.extend((self.paths.len() > MAX_NAMED).then(|| "  and more".into()));
        lines.join("\n")
    }

    fn json(&self, old: &Snapshot) -> Value {
        let path = |path: &TreePath| {
            let mut object = json!({});
            json::set_bytes(&mut object, "path", path.as_bytes());
            object
        };
        json!({
            "old": json::snapshot(old),
            "new": self.new.as_ref().map(json::snapshot),
            "removed": self.paths.iter().map(path).collect::<Value>(),
            "files": self.files,
            "bytes": self.bytes,
        })
    }
}

async fn open(
    context: &CommandContext,
    client: &Client,
    snapshot: &Snapshot,
) -> Result<Archive, Error> {
    Archive::open_with(client, snapshot.id, context.retry(), |_| {}).await
}

fn may_go_on(error: &Error) -> bool {
    concerns_one_snapshot(error)
        || matches!(
            error,
            Error::Refused(_)
                | Error::ListingLost(_)
                | Error::Client(sealstore_client::Error::PinnedByOwner)
        )
}
