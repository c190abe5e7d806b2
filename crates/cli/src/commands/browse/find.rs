//! The `find` command.

use std::slice;

use anyhow::Result;
use clap::Args;
use sealstore_agent::{Archive, Error, Patterns, escape};
use sealstore_client::{Client, Snapshot};

use super::{Gaps, entry_json, line, place};
use crate::{
    advice,
    commands::{
        all_tenants::{self, TenantScope},
        select::SnapshotFilter,
        shortfall,
        snapshots::short_id,
    },
    context::CommandContext,
    exit::{CommandOutcome, usage},
    output::{ListPrinter, count, json, local_time, logging},
};

#[derive(Debug, Args)]
pub(crate) struct FindArgs {
    /// Patterns in gitignore syntax; one with no leading `/` matches at any depth
    #[arg(value_name = "GLOB", required = true)]
    patterns: Vec<String>,
    /// Search only this snapshot
    #[arg(long, conflicts_with = "all_tenants")]
    snapshot: Option<String>,
    #[command(flatten)]
    which: SnapshotFilter,
    #[command(flatten)]
    tenants: TenantScope,
    /// Also show mode, owner, size, time and link targets
    #[arg(long, short)]
    long: bool,
}

impl FindArgs {
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let patterns = Patterns::new(&self.patterns).map_err(usage)?;
        let (mut listing, mut outcome, mut searched) =
            (context.print.listing(), CommandOutcome::Done, 0);
        for tenant in self.tenants.names(context).await? {
            let client = all_tenants::client(context, tenant.as_deref()).await?;
            for snapshot in &self.snapshots(&client).await? {
                let place = (&client, tenant.as_deref(), snapshot);
                match self.search(context, place, &patterns, &mut listing).await {
                    Err(error) if error.downcast_ref().is_some_and(concerns_one_snapshot) => {
                        let error = advice::explain(&*error);
                        logging::warning(format!("skipped the snapshot {}: {error}", snapshot.id));
                        outcome = CommandOutcome::Partial;
                    }
                    other => outcome = outcome.and(other?),
                }
                searched += 1;
            }
            self.tenants.mention_others(context, &client).await;
        }
        if listing.is_empty() && !context.print.is_json {
            logging::note(format!("Nothing matches in {}.", count(searched, "snapshot")));
        }
        listing.finish().map(|()| outcome)
    }

    /// The snapshots to search. This warns of those that fall short.
    async fn snapshots(&self, client: &Client) -> Result<Vec<Snapshot>> {
        let mut all = self.which.list_named(client, self.snapshot.as_slice()).await?;
        let Some(text) = &self.snapshot else {
            shortfall::warn(&all, &all);
            return Ok(all);
        };
        let chosen = self.which.one(text).among(&all)?.clone();
        if chosen.incomplete || chosen.damaged {
            all = self.which.list_named(client, slice::from_ref(&chosen.name)).await?;
        }
        shortfall::warn([&chosen], &all);
        Ok(vec![chosen])
    }

    async fn search(
        &self,
        context: &CommandContext,
        (client, tenant, snapshot): (&Client, Option<&str>, &Snapshot),
        patterns: &Patterns,
        listing: &mut ListPrinter,
    ) -> Result<CommandOutcome> {
        let mut archive = Archive::open_with(client, snapshot.id, context.retry(), |_| {}).await?;
        let (mut gaps, place) = (Gaps::default(), place(snapshot));
        let mut unsaved = archive.unsaved_matching(patterns).await?;
        // A job whose snapshots are always incomplete would otherwise bury the matches under
        // warnings.
        if self.snapshot.is_none() {
            unsaved.truncate(1);
        }
        let lacking = shortfall::name_all(&place, &unsaved);
        let mut entries = archive.find(patterns).await?;
        let column = tenant.map(|name| format!("{}  ", escape(name))).unwrap_or_default();
        let lead = format!("{column}{}  {}", short_id(snapshot), local_time(snapshot.time));
        while let Some(entry) = gaps.pass(&place, async || entries.next().await).await? {
            let object = || {
                let mut object = entry_json(&entry);
                object["snapshot"] = all_tenants::with_tenant(json::snapshot(snapshot), tenant);
                object
            };
            listing.item(object, || format!("{lead}  {}", line(&entry, self.long)))?;
        }
        Ok(gaps.outcome().and(lacking))
    }
}

/// Whether a command that goes through many snapshots can go on after this error.
pub(crate) fn concerns_one_snapshot(error: &Error) -> bool {
    use sealstore_client::Error::{Damaged, SnapshotNotFound};
    matches!(
        error,
        Error::Malformed | Error::NewerFormat | Error::Client(Damaged | SnapshotNotFound)
    )
}
