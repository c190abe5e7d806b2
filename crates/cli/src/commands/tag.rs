//! The `tag` command.

use anyhow::{Result, anyhow};
use clap::{ArgGroup, Args, builder::NonEmptyStringValueParser};
use sealstore_agent::escape;
use sealstore_authority::tags::parts;
use sealstore_client::{Snapshot, TagEdit};

use super::{
    forget::{described, every, has_filter, named},
    select::SnapshotFilter,
    snapshots::short_id,
};
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    output::{count, joined, json, local_time, logging, table},
};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("edit").args(["add", "remove", "set"]).required(true).multiple(true))]
pub(crate) struct TagArgs {
    /// Names, each meaning the newest of that name; or ids, of 8 or more digits
    #[arg(value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
    snapshots: Vec<String>,
    /// Add these tags, such as a,b
    #[arg(long, value_name = "TAGS")]
    add: Vec<String>,
    /// Remove these tags
    #[arg(long, value_name = "TAGS")]
    remove: Vec<String>,
    /// Replace all tags by these; '' leaves none
    #[arg(long, value_name = "TAGS", conflicts_with_all = ["add", "remove"])]
    set: Vec<String>,
    /// Change every snapshot of the tenant
    #[arg(long, conflicts_with = "snapshots")]
    all: bool,
    #[command(flatten)]
    which: SnapshotFilter,
    /// Show what would change, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl TagArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        if self.snapshots.is_empty() && !self.all && !has_filter(&self.which) {
            return Err(usage(
                "name the snapshots, select them with --name, --tag or --before, or pass --all",
            ));
        }
        let (edit, client) = (self.edit()?, context.client().await?);
        let all = self.which.list_named(&client, &self.snapshots).await?;
        let chosen = match self.snapshots.is_empty() {
            true => every(&self.which, &all)?,
            false => named(&self.which, &self.snapshots, &all)?,
        };
        let mut changes = Vec::new();
        for &old in &chosen {
            let tags =
                edit.applied_to(&old.tags).map_err(|it| anyhow!("{}: {it}", described(old)))?;
            if tags != old.tags {
                let mut new = old.clone();
                new.tags = tags;
                changes.push((old, new));
            }
        }
        if !self.dry_run && !changes.is_empty() {
            let ids: Vec<_> = changes.iter().map(|(old, _)| old.id).collect();
            client.edit_tags(&ids, &edit).await?;
        }
        print(context, &changes)?;
        let done = if self.dry_run { "Would change" } else { "Changed" };
        let of = count(chosen.len() as u64, "snapshot");
        logging::note(format!("{done} the tags of {} of {of}.", changes.len()));
        Ok(CommandOutcome::Done)
    }

    fn edit(&self) -> Result<TagEdit> {
        if self.add.iter().chain(&self.remove).any(|list| parts(list).next().is_none()) {
            return Err(usage("--add and --remove need a tag; --set '' removes all"));
        }
        let split =
            |lists: &[String]| lists.iter().flat_map(|list| parts(list)).map(Into::into).collect();
        let edit = match self.set.is_empty() {
            true => TagEdit::default().adding(split(&self.add)).removing(split(&self.remove)),
            false => TagEdit::set(split(&self.set)),
        };
        edit.check().map_err(usage)?;
        Ok(edit)
    }
}

fn print(context: &CommandContext, changes: &[(&Snapshot, Snapshot)]) -> Result<()> {
    let object = |(old, new): &(&Snapshot, Snapshot)| {
        let mut object = json::snapshot(new);
        object["previous_tags"] = old.tags.clone().into();
        object
    };
    let shown = |snapshot: &Snapshot| match snapshot.tags.is_empty() {
        true => "(none)".into(),
        false => joined(snapshot.tags.iter().map(escape)),
    };
    let row = |(old, new): &(&Snapshot, Snapshot)| {
        let change = format!("{} -> {}", shown(old), shown(new));
        [short_id(new), local_time(new.time), escape(&new.name).to_string(), change]
    };
    context.print.result(changes.iter().map(object).collect(), table(changes.iter().map(row)))
}
