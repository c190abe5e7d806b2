//! Retention rules, as flags and as a table of the policy file.

use clap::Args;
use sealstore_client::Rule;
use serde::{Deserialize, Serialize};

use crate::options::values::RetentionSpan;

#[derive(Debug, Default, Args, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct KeepFlags {
    /// Keep the newest N of each name
    #[arg(long, value_name = "N")]
    keep_last: Option<u32>,
    /// Keep the newest of each of the last N hours that have one
    #[arg(long, value_name = "N")]
    keep_hourly: Option<u32>,
    /// The same for days
    #[arg(long, value_name = "N")]
    keep_daily: Option<u32>,
    /// The same for weeks
    #[arg(long, value_name = "N")]
    keep_weekly: Option<u32>,
    /// The same for months
    #[arg(long, value_name = "N")]
    keep_monthly: Option<u32>,
    /// The same for years
    #[arg(long, value_name = "N")]
    keep_yearly: Option<u32>,
    /// Keep all that are at most this much older than the newest, such as 30d or 1y6mo
    #[arg(long, value_name = "SPAN")]
    keep_within: Option<RetentionSpan>,
}

impl KeepFlags {
    pub(super) fn of(rules: &[Rule]) -> Self {
        let mut keep = Self::default();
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

    /// Returns `rules` with these flags applied. A count of 0 drops a rule.
    pub(super) fn over(&self, rules: &[Rule]) -> Vec<Rule> {
        let mut changed = Self::of(&[rules, &self.rules()].concat()).rules();
        changed.retain(|rule| !rule.keeps_nothing());
        changed
    }

    /// The rules that are given, by their names as flags.
    pub(super) fn given(&self) -> serde_json::Map<String, serde_json::Value> {
        let all = serde_json::to_value(self).ok().and_then(|all| all.as_object().cloned());
        all.into_iter().flatten().filter(|(_, value)| !value.is_null()).collect()
    }
}

/// Such as `daily 7, within 30d`, or `all`.
pub(super) fn describe(rules: &[Rule]) -> String {
    let one = |rule: &Rule| {
        let value = KeepFlags::of(&[*rule]).given().into_values().next().unwrap_or_default();
        format!("{rule} {}", value.to_string().trim_matches('"'))
    };
    if rules.is_empty() {
        "all".into()
    } else {
        rules.iter().map(one).collect::<Vec<_>>().join(", ")
    }
}
