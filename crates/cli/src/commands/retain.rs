//! The `tenant retain` command.

use std::{collections::BTreeMap, time::SystemTime};

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Retention, escape};
use sealstore_client::{Error, NamedRetention, Policy, Rule, Snapshot, Tenant};
use serde_json::{Value, json};

use super::{
    forget::warn_if_damage_waits,
    keep_flags::{KeepFlags, describe_tenant, named_as_json, tag_list},
    snapshots::brief_row,
};
use crate::{
    context::CommandContext,
    exit::usage,
    output::{count, json, logging, table},
};

const KEEPS_NOTHING: &str = "that would keep nothing; give a --keep-* rule above 0, or --all";

#[derive(Debug, Args)]
pub(crate) struct RetainArgs {
    /// The tenant
    #[arg(value_name = "TENANT")]
    name: String,
    /// Set rules for the snapshots of this name, in the place of the tenant's
    #[arg(long = "name", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    snapshot_name: Option<String>,
    #[command(flatten)]
    keep: KeepFlags,
    /// Take back a --keep-tag
    #[arg(long, value_name = "TAGS")]
    drop_tag: Vec<String>,
    /// Drop the rules and keep every snapshot, or every one of --name
    #[arg(long, conflicts_with_all = ["KeepFlags", "drop_tag"])]
    all: bool,
    /// Let the tenant's rules judge --name again
    #[arg(long, requires = "snapshot_name", conflicts_with_all = ["KeepFlags", "drop_tag", "all"])]
    inherit: bool,
    /// Show what would change, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl RetainArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        if self.keep.is_empty() && self.drop_tag.is_empty() && !self.all && !self.inherit {
            return Err(usage(KEEPS_NOTHING));
        }
        let owner = context.owner().await?;
        let (mut before, mut after) = match self.change(&mut owner.policy().await?) {
            Err(Error::InvalidInput(problem)) => return Err(usage(problem)),
            changed => changed?,
        };
        // This comes first, so that no rule is set whose effect could not be shown. Dropping all
        // rules has to work even if the snapshots cannot be listed.
        let mut snapshots = Vec::new();
        if !self.all || self.snapshot_name.is_some() {
            let client = context.client_of(&self.name).await?;
            warn_if_damage_waits(&client).await;
            snapshots = client.arrivals().await?;
            self.warn_of_slips(&snapshots);
        }
        if !self.dry_run {
            let edit = |policy: &mut Policy| self.change(policy).map(|both| (before, after) = both);
            owner.edit_policy(edit).await?;
        }
        self.print(context, &before, &after, &unkept(&after, snapshots))
    }

    fn tenant(&self, policy: &Policy) -> Result<Tenant, Error> {
        policy.tenants().into_iter().find(|it| it.name == self.name).ok_or(Error::UnknownTenant)
    }

    /// Edits `policy`, and returns the tenant as it was and as it is now.
    fn change(&self, policy: &mut Policy) -> Result<(Tenant, Tenant), Error> {
        let before = self.tenant(policy)?;
        let mut named = before.named_retention.clone();
        if let Some(name) = &self.snapshot_name {
            let old = named.iter().position(|it| it.name == *name).map(|place| named.remove(place));
            if self.inherit && old.is_none() {
                let problem = format!("'{}' has no rules of its own", escape(name));
                return Err(Error::InvalidInput(problem + "; `sealstore tenant list` shows them"));
            }
            if !self.inherit {
                // A name that only gains a tag must go on being counted as it was.
                let counting =
                    if self.keep.rules().is_empty() { &before.retention[..] } else { &[] };
                let old = old.unwrap_or_else(|| NamedRetention::new(name, counting, &[]));
                let (rules, tags) = self.changed(&old.rules, &old.keep_tags)?;
                named.push(NamedRetention::new(name, &rules, &tags));
            }
        } else {
            let (rules, tags) = self.changed(&before.retention, &before.keep_tags)?;
            policy.set_retention(&self.name, &rules)?;
            policy.set_keep_tags(&self.name, &tags)?;
            named.retain(|_| !self.all);
        }
        policy.set_named_retention(&self.name, &named)?;
        Ok((before, self.tenant(policy)?))
    }

    /// What the flags make of one set of rules and of its tags.
    fn changed(&self, rules: &[Rule], tags: &[String]) -> Result<(Vec<Rule>, Vec<String>), Error> {
        if self.all {
            return Ok(Default::default());
        }
        let (rules, mut tags) = (self.keep.over(rules), tags.to_vec());
        if rules.is_empty() && !self.keep.rules().is_empty() {
            return Err(Error::InvalidInput(KEEPS_NOTHING.into()));
        }
        for dropped in self.drop_tag.iter().map(|list| tag_list(list)) {
            let Some(place) = tags.iter().position(|tag| *tag == dropped) else {
                let problem = format!("these rules do not keep the tag '{}'", escape(&dropped));
                return Err(Error::InvalidInput(problem + "; `sealstore tenant list` shows them"));
            };
            tags.remove(place);
        }
        let added: Vec<_> = self.keep.tags().into_iter().filter(|it| !tags.contains(it)).collect();
        Ok((rules, [tags, added].concat()))
    }

    /// Rules may come before the snapshots that they are for, so these are no errors.
    fn warn_of_slips(&self, snapshots: &[Snapshot]) {
        let is_unused = |name: &&String| snapshots.iter().all(|it| it.name != **name);
        if let Some(name) = self.snapshot_name.as_ref().filter(is_unused) {
            logging::warning(format!("no snapshot of this tenant has the name '{}'", escape(name)));
        }
        if let Some(tag) = self.keep.unused_tag(snapshots) {
            logging::warning(format!("no snapshot of this tenant has the tag '{}'", escape(&tag)));
        }
    }

    fn print(
        &self,
        context: &CommandContext,
        before: &Tenant,
        after: &Tenant,
        unkept: &[Snapshot],
    ) -> Result<()> {
        let object = json!({
            "name": self.name,
            "dry_run": self.dry_run,
            "previous_retention": KeepFlags::of(&before.retention, &before.keep_tags).given(),
            "previous_retention_for": named_as_json(before),
            "retention": KeepFlags::of(&after.retention, &after.keep_tags).given(),
            "retention_for": named_as_json(after),
            "would_forget": unkept.iter().map(json::snapshot).collect::<Value>(),
        });
        let effect = match unkept.len() as u64 {
            0 => "nothing.".into(),
            all => format!("{}:\n{}", count(all, "snapshot"), table(unkept.iter().map(brief_row))),
        };
        let text = format!(
            "the tenant {} {} {}\nbefore, it kept {}\nThe {} would forget {effect}",
            escape(&self.name),
            if self.dry_run { "would keep" } else { "keeps" },
            describe_tenant(after),
            describe_tenant(before),
            if before.frozen { "first gc after it is thawed" } else { "next gc" },
        );
        context.print.result(object, text)
    }
}

/// What gc forgets by the tenant's rules. Of a name with no rule that counts, it forgets nothing.
fn unkept(tenant: &Tenant, snapshots: Vec<Snapshot>) -> Vec<Snapshot> {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for mut snapshot in snapshots {
        // The listing goes by the rules as they were.
        snapshot.has_kept_tag = false;
        series.entry(snapshot.name.clone()).or_default().push(snapshot);
    }
    let mut unkept = Vec::new();
    for (name, snapshots) in series {
        let named = tenant.named_retention.iter().find(|it| it.name == name);
        let rules = named.map_or(&tenant.retention, |it| &it.rules);
        let Ok(retention) = Retention::new(rules.iter().copied()) else { continue };
        let tags = [&tenant.keep_tags[..], named.map_or(&[], |it| &it.keep_tags)].concat();
        let decisions = retention.keep_tags(tags).utc().apply(&snapshots, SystemTime::now());
        unkept.extend(decisions.iter().filter(|it| !it.keep()).map(|it| it.snapshot.clone()));
    }
    unkept
}
