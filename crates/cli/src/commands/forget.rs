//! The `forget` command.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use backon::Retryable;
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Retention, Rule, escape};
use sealstore_client::{Client, Error, Snapshot};
use serde_json::{Value, json};

use super::{
    keep_flags::KeepFlags,
    select::SnapshotFilter,
    snapshots::{short_id, shortfall},
};
use crate::{
    context::CommandContext,
    exit::usage,
    output::{count, joined, json, local_time, logging, table},
};

/// The seconds to wait before each retry, which give a daemon time to repair damage that it has
/// just found.
const RETRY_SECONDS: [u64; 4] = [1, 1, 2, 4];

#[derive(Debug, Args)]
pub(crate) struct ForgetArgs {
    /// Names, each meaning the newest of that name; or ids, of 8 or more digits
    #[arg(value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
    snapshots: Vec<String>,
    #[command(flatten)]
    which: SnapshotFilter,
    #[command(flatten)]
    keep: KeepFlags,
    /// Count hours, days and so on in UTC, not in local time
    #[arg(long)]
    utc: bool,
    /// Show what would be forgotten, and forget nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

/// A snapshot and the rules that keep it. With none, it is forgotten.
type ForgetDecision<'a> = (&'a Snapshot, Vec<Rule>);

impl ForgetArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<crate::exit::CommandOutcome> {
        self.forget(context).await.map(|()| crate::exit::CommandOutcome::Done)
    }

    async fn forget(self, context: &CommandContext) -> Result<()> {
        let retention = self.retention()?;
        let client = context.client().await?;
        let is_conflict =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Conflict));
        let attempt = || self.attempt(context, &client, retention.as_ref());
        let delays = RETRY_SECONDS.into_iter().map(Duration::from_secs);
        let outcome = attempt.retry(delays).when(is_conflict).await;
        if outcome.as_ref().is_err_and(is_conflict) && has_unrepaired_damage(&client).await {
            bail!(
                "no rule forgets anything while damage waits for a repair; try again later, or run `sealstore repair`"
            );
        }
        outcome
    }

    /// Lists the snapshots, and forgets those that are named or that no rule keeps.
    async fn attempt(
        &self,
        context: &CommandContext,
        client: &Client,
        retention: Option<&Retention>,
    ) -> Result<()> {
        if self.dry_run && retention.is_some() {
            warn_if_damage_waits(client).await;
        }
        let all = match retention {
            Some(_) => self.which.among(client.arrivals().await?),
            None => self.which.list(client).await?,
        };
        if all.is_empty() && retention.is_some() {
            logging::warning("no snapshot matches, so the rules have nothing to judge");
        }
        let mut verdicts: Vec<ForgetDecision> = Vec::new();
        if let Some(retention) = retention {
            let decisions = retention.apply(&all, SystemTime::now());
            verdicts.extend(decisions.into_iter().map(|it| (it.snapshot, it.kept_by)));
        }
        for text in &self.snapshots {
            let snapshot = self.which.one(text).among(&all)?;
            if verdicts.iter().all(|(known, _)| known.id != snapshot.id) {
                verdicts.push((snapshot, Vec::new()));
            }
        }
        let forgotten = verdicts.iter().filter(|(_, rules)| rules.is_empty());
        let ids: Vec<_> = forgotten.map(|(snapshot, _)| snapshot.id).collect();
        if !self.dry_run && !ids.is_empty() {
            match retention {
                Some(_) => client.expire(&ids).await?,
                None => client.forget(&ids).await?,
            }
        }
        self.print(context, &verdicts)?;
        let done = if self.dry_run { "Would forget" } else { "Forgot" };
        logging::note(format!("{done} {}.", count(ids.len() as u64, "snapshot")));
        if !self.dry_run && !ids.is_empty() {
            logging::note(
                "`unforget` undoes that, until `gc` frees the space after the undo period.",
            );
        }
        Ok(())
    }

    fn retention(&self) -> Result<Option<Retention>> {
        let rules = self.keep.rules();
        match (self.snapshots.is_empty(), rules.is_empty()) {
            (false, true) => Ok(None),
            (true, true) => Err(usage("name the snapshots to forget, or give a --keep-* rule")),
            (false, false) => {
                Err(usage("give either snapshots or --keep-* rules; --name limits the rules"))
            }
            (true, false) => {
                let retention = Retention::new(rules).map_err(usage)?;
                Ok(Some(if self.utc { retention.utc() } else { retention }))
            }
        }
    }

    fn print(&self, context: &CommandContext, verdicts: &[ForgetDecision]) -> Result<()> {
        let objects = |are_kept: bool| -> Value {
            let chosen = verdicts.iter().filter(|(_, rules)| rules.is_empty() != are_kept);
            let object = |(snapshot, rules): &ForgetDecision| {
                let mut object = json::snapshot(snapshot);
                object["kept_by"] = json::strings(rules).into();
                object
            };
            chosen.map(object).collect()
        };
        let row = |(snapshot, rules): &ForgetDecision| {
            [
                if rules.is_empty() { "forget" } else { "keep" }.into(),
                short_id(snapshot),
                local_time(snapshot.time),
                escape(&snapshot.name).to_string(),
                joined(rules),
                shortfall(snapshot),
            ]
        };
        let all =
            json!({ "dry_run": self.dry_run, "keep": objects(true), "forget": objects(false) });
        context.print.result(all, table(verdicts.iter().map(row)))
    }
}

/// Warns a command that previews retention rules that nothing is forgotten until damage is
/// repaired.
pub(super) async fn warn_if_damage_waits(client: &Client) {
    if has_unrepaired_damage(client).await {
        logging::warning(
            "damage waits for a repair, which may mark snapshots as damaged; the rules will then keep others than these",
        );
    }
}

/// The answer only improves a message, so a failure to ask counts as no.
async fn has_unrepaired_damage(client: &Client) -> bool {
    client.status().await.is_ok_and(|status| status.has_unrepaired_damage)
}
