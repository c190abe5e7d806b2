//! The `forget` command.

mod choose;

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use backon::Retryable;
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Retention, Rule, escape};
use sealstore_client::{Client, Error, Journals, Snapshot};
use serde_json::{Value, json};

pub(super) use self::choose::{described, every, has_filter, named};
use super::{
    keep_flags::KeepFlags,
    select::SnapshotFilter,
    snapshots::{short_id, shortfall},
};
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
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
    /// Forget all that --name, --tag, --before or --tenant select
    #[arg(long, alias = "unsafe-allow-remove-all", conflicts_with_all = ["snapshots", "KeepFlags", "utc"])]
    all: bool,
    // A tenant that only the environment or the config file names is not enough for `--all`.
    #[arg(from_global, id = "tenant")]
    named_tenant: Option<String>,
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
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let retention = self.retention()?;
        let client = context.client().await?;
        let is_conflict =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Conflict));
        // The daemon finds a pin only if it was set after the listing, so the next listing shows it.
        let is_outdated = |error: &anyhow::Error| {
            is_conflict(error) || matches!(error.downcast_ref(), Some(Error::Pinned))
        };
        let is_whole_tenant = self.all && !has_filter(&self.which);
        let volumes = if is_whole_tenant { client.volumes().await? } else { Vec::new() };
        let mut journals = Journals::new(client.clone());
        let buckets = if is_whole_tenant { journals.list().await? } else { Vec::new() };
        let attempt = || self.attempt(context, &client, retention.as_ref());
        let delays = RETRY_SECONDS.into_iter().map(Duration::from_secs);
        let outcome = attempt.retry(delays).when(is_outdated).await;
        if outcome.as_ref().is_err_and(is_conflict) && has_unrepaired_damage(&client).await {
            bail!(
                "no rule forgets anything while damage waits for a repair; try again later, or run `sealstore repair`"
            );
        }
        for volume in &volumes {
            logging::warning(format!(
                "the volume '{}' stays; `sealstore volume delete` with its name and the same --tenant deletes it",
                escape(&volume.name)
            ));
        }
        for bucket in &buckets {
            logging::warning(format!(
                "the bucket '{}' stays; delete it with an S3 client, through `sealstore gateway --s3`",
                escape(&bucket.name)
            ));
        }
        let is_all = volumes.is_empty() && buckets.is_empty();
        outcome.map(|outcome| if is_all { outcome } else { CommandOutcome::Partial })
    }

    /// Lists the snapshots, and forgets those that are chosen or that no rule keeps.
    async fn attempt(
        &self,
        context: &CommandContext,
        client: &Client,
        retention: Option<&Retention>,
    ) -> Result<CommandOutcome> {
        if self.dry_run && retention.is_some() {
            warn_if_damage_waits(client).await;
        }
        let all = match retention {
            Some(_) => self.which.among(client.arrivals().await?),
            None => self.which.list_named(client, &self.snapshots).await?,
        };
        let verdicts = match retention {
            Some(retention) => self.by_rules(retention, &all)?,
            None => self.by_choice(&all)?,
        };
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
        let mut outcome = CommandOutcome::Done;
        for (pinned, _) in verdicts.iter().filter(|(snapshot, _)| self.all && snapshot.pinned) {
            logging::warning(pin_refusal(pinned));
            outcome = CommandOutcome::Partial;
        }
        Ok(outcome)
    }

    fn by_rules<'a>(
        &self,
        retention: &Retention,
        all: &'a [Snapshot],
    ) -> Result<Vec<ForgetDecision<'a>>> {
        if all.is_empty() {
            logging::warning("no snapshot matches, so the rules have nothing to judge");
            return Ok(Vec::new());
        }
        if let Some(tag) = self.keep.unused_tag(all) {
            let problem = format!("no snapshot that is judged has the tag '{}'", escape(&tag));
            // With no other rule, one mistyped letter would cost all but the newest.
            if self.keep.rules().iter().all(|rule| rule.keeps_nothing()) {
                bail!("{problem}; check it, or add a rule such as --keep-last");
            }
            logging::warning(problem);
        }
        let decisions = retention.apply(all, SystemTime::now());
        Ok(decisions.into_iter().map(|it| (it.snapshot, it.kept_by)).collect())
    }

    fn by_choice<'a>(&self, all: &'a [Snapshot]) -> Result<Vec<ForgetDecision<'a>>> {
        let chosen = match self.all {
            true => every(&self.which, all)?,
            false => named(&self.which, &self.snapshots, all)?,
        };
        if let Some(pinned) = chosen.iter().find(|it| it.pinned && !self.all) {
            bail!("nothing is forgotten, since {}", pin_refusal(pinned));
        }
        let verdict = |it: &'a Snapshot| (it, Vec::from_iter(it.pinned.then_some(Rule::Pin)));
        Ok(chosen.into_iter().map(verdict).collect())
    }

    fn retention(&self) -> Result<Option<Retention>> {
        if self.all && self.named_tenant.is_none() && !has_filter(&self.which) {
            return Err(usage(
                "--all needs --name, --tag or --before; for all of a tenant's snapshots, name it with --tenant",
            ));
        }
        match (self.snapshots.is_empty() && !self.all, self.keep.is_empty()) {
            (false, true) => Ok(None),
            (true, true) => {
                Err(usage("name the snapshots to forget, or give a --keep-* rule or --all"))
            }
            (false, false) => {
                Err(usage("give either snapshots or --keep-* rules; --name limits the rules"))
            }
            (true, false) => {
                let (mut rules, tags) = (self.keep.rules(), self.keep.tags());
                // No rule forgets the newest of a name, so neither do tags alone.
                if !tags.is_empty() && rules.iter().all(|rule| rule.keeps_nothing()) {
                    rules = vec![Rule::Last(1)];
                }
                let retention = Retention::new(rules).map_err(usage)?.keep_tags(tags);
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

fn pin_refusal(snapshot: &Snapshot) -> String {
    let (by, who) =
        if snapshot.pinned_by_owner { (" by the owner", "the owner's ") } else { ("", "") };
    let (shown, id) = (described(snapshot), short_id(snapshot));
    format!("{shown} is pinned{by}; {who}`sealstore unpin {id}` lets it be forgotten")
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
    client.status_without_jobs().await.is_ok_and(|status| status.has_unrepaired_damage)
}
