//! The `tenant retain` command.

use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use sealstore_agent::{Retention, escape};
use sealstore_client::{Error, Policy, Rule, Snapshot, Tenant};
use serde_json::{Value, json};

use super::{
    forget::warn_if_damage_waits,
    keep_flags::{KeepFlags, describe},
    snapshots::brief_row,
};
use crate::{
    context::CommandContext,
    exit::usage,
    output::{count, json, table},
};

const KEEPS_NOTHING: &str = "that would keep nothing; give a --keep-* rule above 0, or --all";

#[derive(Debug, Args)]
pub(crate) struct RetainArgs {
    /// The tenant
    name: String,
    #[command(flatten)]
    keep: KeepFlags,
    /// Drop the tenant's rules, and keep every snapshot
    #[arg(long, conflicts_with = "KeepFlags")]
    all: bool,
    /// Show what would change, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl RetainArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        if self.keep.rules().is_empty() && !self.all {
            return Err(usage(KEEPS_NOTHING));
        }
        let owner = context.owner().await?;
        let mut before = self.tenant(&owner.policy().await?)?;
        let mut rules = self.changed(&before.retention).map_err(usage)?;
        // This comes first, so that no rule is set whose effect could not be shown. Dropping all
        // rules has to work even if the snapshots cannot be listed.
        let mut snapshots = Vec::new();
        if !self.all {
            let client = context.client_of(&self.name).await?;
            warn_if_damage_waits(&client).await;
            snapshots = client.arrivals().await?;
        }
        if !self.dry_run {
            let edit = |policy: &mut Policy| {
                before = self.tenant(policy)?;
                rules =
                    self.changed(&before.retention).map_err(|it| Error::InvalidInput(it.into()))?;
                policy.set_retention(&self.name, &rules)
            };
            owner.edit_policy(edit).await?;
        }
        self.print(context, &before, &rules, &unkept(&rules, &snapshots))
    }

    fn tenant(&self, policy: &Policy) -> Result<Tenant, Error> {
        policy.tenants().into_iter().find(|it| it.name == self.name).ok_or(Error::UnknownTenant)
    }

    fn changed(&self, rules: &[Rule]) -> Result<Vec<Rule>, &'static str> {
        match self.keep.over(rules) {
            _ if self.all => Ok(Vec::new()),
            none if none.is_empty() => Err(KEEPS_NOTHING),
            changed => Ok(changed),
        }
    }

    fn print(
        &self,
        context: &CommandContext,
        before: &Tenant,
        rules: &[Rule],
        unkept: &[&Snapshot],
    ) -> Result<()> {
        let object = json!({
            "name": self.name,
            "dry_run": self.dry_run,
            "previous_retention": KeepFlags::of(&before.retention).given(),
            "retention": KeepFlags::of(rules).given(),
            "would_forget": unkept.iter().copied().map(json::snapshot).collect::<Value>(),
        });
        let effect = match unkept.len() as u64 {
            0 => "nothing.".into(),
            all => format!(
                "{}:\n{}",
                count(all, "snapshot"),
                table(unkept.iter().copied().map(brief_row))
            ),
        };
        let text = format!(
            "the tenant {} {} {}\nbefore, it kept {}\nThe {} would forget {effect}",
            escape(&self.name),
            if self.dry_run { "would keep" } else { "keeps" },
            describe(rules),
            describe(&before.retention),
            if before.frozen { "first gc after it is thawed" } else { "next gc" },
        );
        context.print.result(object, text)
    }
}

/// What gc forgets by `rules`. With no rule, it forgets nothing.
fn unkept<'a>(rules: &[Rule], snapshots: &'a [Snapshot]) -> Vec<&'a Snapshot> {
    let Ok(retention) = Retention::new(rules.iter().copied()) else { return Vec::new() };
    let decisions = retention.utc().apply(snapshots, SystemTime::now());
    decisions.into_iter().filter(|it| !it.keep()).map(|it| it.snapshot).collect()
}
