//! Retention rules, as flags and as a table of the policy file.

use std::collections::HashSet;

use clap::Args;
use sealstore_agent::escape;
use sealstore_authority::tags::{has, parts};
use sealstore_client::{NamedRetention, Rule, Snapshot, Tenant};
use serde::{Deserialize, Serialize};

use crate::options::values::RetentionSpan;

#[derive(Debug, Default, Args, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct KeepFlags {
    /// Keep the newest N of each name
    #[arg(long, short = 'l', value_name = "N", value_parser = count)]
    keep_last: Option<u32>,
    /// Keep the newest of each of the last N hours that have one
    #[arg(long, short = 'H', value_name = "N", value_parser = count)]
    keep_hourly: Option<u32>,
    /// The same for days
    #[arg(long, short = 'd', value_name = "N", value_parser = count)]
    keep_daily: Option<u32>,
    /// The same for weeks
    #[arg(long, short = 'w', value_name = "N", value_parser = count)]
    keep_weekly: Option<u32>,
    /// The same for months
    #[arg(long, short = 'm', value_name = "N", value_parser = count)]
    keep_monthly: Option<u32>,
    /// The same for years
    #[arg(long, short = 'y', value_name = "N", value_parser = count)]
    keep_yearly: Option<u32>,
    /// Keep all that are at most this much older than the newest, such as 30d or 1y6mo
    #[arg(long, value_name = "SPAN")]
    keep_within: Option<RetentionSpan>,
    /// Keep all that have this tag; a,b means both
    #[arg(long, value_name = "TAGS", value_parser = keep_tag)]
    keep_tag: Option<Vec<String>>,
}

impl KeepFlags {
    pub(super) fn of(rules: &[Rule], tags: &[String]) -> Self {
        let mut keep =
            Self { keep_tag: (!tags.is_empty()).then(|| tags.into()), ..Self::default() };
        for rule in rules {
            match *rule {
                Rule::Last(count) => keep.keep_last = Some(count),
                Rule::Hourly(count) => keep.keep_hourly = Some(count),
                Rule::Daily(count) => keep.keep_daily = Some(count),
                Rule::Weekly(count) => keep.keep_weekly = Some(count),
                Rule::Monthly(count) => keep.keep_monthly = Some(count),
                Rule::Yearly(count) => keep.keep_yearly = Some(count),
                Rule::Within(span) => keep.keep_within = Some(RetentionSpan(span)),
                Rule::Latest | Rule::Tag | Rule::Pin => {}
            }
        }
        keep
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let rules = [
            self.keep_last.map(Rule::Last),
            self.keep_hourly.map(Rule::Hourly),
            self.keep_daily.map(Rule::Daily),
            self.keep_weekly.map(Rule::Weekly),
            self.keep_monthly.map(Rule::Monthly),
            self.keep_yearly.map(Rule::Yearly),
            self.keep_within.map(|span| Rule::Within(span.0)),
        ];
        rules.into_iter().flatten().collect()
    }

    /// The tags to keep, each once, and with no spaces around the commas of a list.
    pub(super) fn tags(&self) -> Vec<String> {
        let mut seen = HashSet::new();
        let tags = self.keep_tag.iter().flatten().map(|list| tag_list(list));
        tags.filter(|list| seen.insert(list.clone())).collect()
    }

    /// A tag to keep that none of `snapshots` has.
    pub(super) fn unused_tag(&self, snapshots: &[Snapshot]) -> Option<String> {
        let is_used = |tag: &String| snapshots.iter().any(|it| has(&it.tags, tag));
        self.tags().into_iter().find(|tag| !is_used(tag))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rules().is_empty() && self.tags().is_empty()
    }

    /// Returns `rules` with these flags applied. A count of 0 drops a rule.
    pub(super) fn over(&self, rules: &[Rule]) -> Vec<Rule> {
        let mut changed = Self::of(&[rules, &self.rules()].concat(), &[]).rules();
        changed.retain(|rule| !rule.keeps_nothing());
        changed
    }

    /// The rules that are given, by their names as flags.
    pub(super) fn given(&self) -> serde_json::Map<String, serde_json::Value> {
        let all = serde_json::to_value(self).ok().and_then(|all| all.as_object().cloned());
        all.into_iter().flatten().filter(|(_, value)| !value.is_null()).collect()
    }
}

fn count(text: &str) -> Result<u32, &'static str> {
    match text {
        "unlimited" => Ok(u32::MAX),
        number => number.parse().map_err(|_| "write a count, such as 7, or unlimited"),
    }
}

fn keep_tag(text: &str) -> Result<String, &'static str> {
    Some(tag_list(text)).filter(|list| !list.is_empty()).ok_or("name a tag")
}

/// A list of tags in the form in which a policy holds it.
pub(super) fn tag_list(text: &str) -> String {
    parts(text).collect::<Vec<_>>().join(",")
}

/// Such as `daily 7, within 30d, tag legal`, or `all`.
pub(super) fn describe(rules: &[Rule], tags: &[String]) -> String {
    let one = |rule: &Rule| {
        let value = KeepFlags::of(&[*rule], &[]).given().into_values().next().unwrap_or_default();
        format!("{rule} {}", value.to_string().trim_matches('"'))
    };
    let counting = rules.iter().map(one).chain(rules.is_empty().then(|| "all".into()));
    let tags = tags.iter().map(|tag| format!("tag {}", escape(tag)));
    counting.chain(tags).collect::<Vec<_>>().join(", ")
}

/// Such as `daily 7; of db: hourly 24`.
pub(super) fn describe_tenant(tenant: &Tenant) -> String {
    let mut text = describe(&tenant.retention, &tenant.keep_tags);
    for named in &tenant.named_retention {
        text +=
            &format!("; of {}: {}", escape(&named.name), describe(&named.rules, &named.keep_tags));
    }
    text
}

/// The rules of each name that has its own, by that name.
pub(super) fn named_as_json(tenant: &Tenant) -> serde_json::Value {
    let rules =
        |it: &NamedRetention| (it.name.clone(), KeepFlags::of(&it.rules, &it.keep_tags).given());
    tenant.named_retention.iter().map(rules).collect()
}
