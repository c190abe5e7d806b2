//! The privacy settings, as flags and as keys of the policy file.

use std::num::NonZeroU32;

use anyhow::{Result, anyhow, bail};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use sealstore_client::{Access, Bound, Eviction, Method, Privacy, Scheme};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::options::values::{SizeLimit, TimeSpan};

const MAX_REFERENCES: NonZeroU32 = NonZeroU32::new(15).unwrap();
const EPOCH: TimeSpan = TimeSpan(std::time::Duration::from_secs(7 * 24 * 3600));
const COUNTERS: u32 = 1 << 20;
/// Frequency hiding has fewer counters by default, because each is larger and none is lost when the
/// table is full.
const HIDING_COUNTERS: u32 = 1 << 18;
const ANONYMITY: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum SchemeName {
    Exact,
    PerTenant,
    Epoch,
    Bounded,
    Estimated,
    FrequencyHiding,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
enum AccessName {
    Bucket,
    Direct,
    KAnonymous,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
enum EvictionName {
    LeastExternal,
    LeastFrequent,
    LeastRecent,
    Random,
}

const EVICTIONS: [(EvictionName, Eviction); 4] = [
    (EvictionName::LeastExternal, Eviction::LeastExternal),
    (EvictionName::LeastFrequent, Eviction::LeastFrequent),
    (EvictionName::LeastRecent, Eviction::LeastRecent),
    (EvictionName::Random, Eviction::Random),
];

#[derive(Clone, Debug, Default, Args, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[command(next_help_heading = "Privacy")]
pub(crate) struct PrivacyFlags {
    /// Which equal chunks may share a stored copy
    #[arg(long = "privacy", value_name = "SCHEME")]
    pub(super) scheme: Option<SchemeName>,
    /// For bounded, estimated and frequency-hiding: the most references to a copy; 15 by default
    #[arg(long, value_name = "T")]
    max_references: Option<NonZeroU32>,
    /// For estimated, in place of that: the further copies allowed for 100 distinct chunks
    #[arg(long, value_name = "N")]
    budget_percent: Option<NonZeroU32>,
    /// For those three: the counts that the core holds, 256 to 4194304
    #[arg(long, value_name = "N")]
    counters: Option<u32>,
    /// For epoch: begin a new one after this many chunks
    #[arg(long, value_name = "N")]
    pub(super) epoch_chunks: Option<u64>,
    /// For epoch: begin a new one after this long; 7d if neither is given
    #[arg(long, value_name = "SPAN")]
    pub(super) epoch_time: Option<TimeSpan>,
    /// For frequency-hiding: how the table outside is accessed; bucket by default
    #[arg(long, value_name = "WAY")]
    access: Option<AccessName>,
    /// For k-anonymous access: its k, 2 to 32; 4 by default
    #[arg(long, value_name = "K")]
    anonymity: Option<u8>,
    /// For frequency-hiding: which count makes way; least-external by default
    #[arg(long, value_name = "WHICH")]
    eviction: Option<EvictionName>,
    /// Pad each frame to a multiple of this size, 1KiB to 256KiB, or off
    #[arg(long, value_name = "SIZE")]
    pad_frames: Option<SizeLimit>,
}

impl PrivacyFlags {
    /// The settings. One that the scheme would ignore is refused, since it suggests a mistake.
    pub(super) fn resolve(&self) -> Result<Privacy> {
        let privacy = self.under(self.scheme.unwrap_or(SchemeName::Exact))?;
        match self.stray(&[privacy]) {
            Some(key) => bail!(
                "{key} does nothing under the settings `{}`; leave it out, or choose a scheme that uses it",
                Self::of(privacy).describe()
            ),
            None => Ok(privacy),
        }
    }

    /// Names a setting that was given but that none of the schemes in `all` uses.
    pub(super) fn stray(&self, all: &[Privacy]) -> Option<String> {
        let used: Vec<_> = all.iter().flat_map(|&privacy| Self::of(privacy).given()).collect();
        let mut given = self.given().into_iter().map(|(key, _)| key);
        given.find(|key| key != "pad-frames" && used.iter().all(|(used, _)| used != key))
    }

    /// The scheme `name`, with those of the settings that it uses.
    pub(super) fn under(&self, name: SchemeName) -> Result<Privacy> {
        let max_references = self.max_references.unwrap_or(MAX_REFERENCES);
        let counted =
            |method, usual| Scheme::Counted { method, counters: self.counters.unwrap_or(usual) };
        let mut privacy = Privacy::from(match name {
            SchemeName::Exact => Scheme::Exact,
            SchemeName::PerTenant => Scheme::PerTenant,
            SchemeName::Epoch => {
                let time = self.epoch_time.or(self.epoch_chunks.is_none().then_some(EPOCH));
                Scheme::Epoch { chunks: self.epoch_chunks, time: time.map(|span| span.0) }
            }
            SchemeName::Bounded => counted(Method::Bounded { max_references }, COUNTERS),
            SchemeName::Estimated => {
                let budget = self.budget_percent.map(Bound::BudgetPercent);
                let bound = budget.unwrap_or(Bound::References(max_references));
                counted(Method::Estimated(bound), COUNTERS)
            }
            SchemeName::FrequencyHiding => {
                let access = match self.access {
                    None | Some(AccessName::Bucket) => Access::Bucket,
                    Some(AccessName::Direct) => Access::Direct,
                    Some(AccessName::KAnonymous) => {
                        Access::KAnonymous(self.anonymity.unwrap_or(ANONYMITY))
                    }
                };
                let eviction = EVICTIONS.iter().find(|row| Some(row.0) == self.eviction);
                let eviction = eviction.map_or(Eviction::LeastExternal, |row| row.1);
                counted(
                    Method::FrequencyHiding { max_references, access, eviction },
                    HIDING_COUNTERS,
                )
            }
        });
        let padding = self.pad_frames.and_then(|size| size.0);
        privacy.frame_padding =
            padding.and_then(|size| NonZeroU32::new(size.as_u64().try_into().unwrap_or(u32::MAX)));
        privacy.check().map_err(|rule| anyhow!("{rule}; change the privacy settings"))?;
        Ok(privacy)
    }

    /// All that `privacy` says, with no default left out.
    pub(super) fn of(privacy: Privacy) -> Self {
        let padding =
            privacy.frame_padding.map(|bytes| SizeLimit(Some(ByteSize(bytes.get().into()))));
        let mut flags = Self { pad_frames: padding, ..Self::default() };
        flags.scheme = match privacy.scheme {
            Scheme::Exact => Some(SchemeName::Exact),
            Scheme::PerTenant => Some(SchemeName::PerTenant),
            Scheme::Epoch { chunks, time } => {
                (flags.epoch_chunks, flags.epoch_time) = (chunks, time.map(TimeSpan));
                Some(SchemeName::Epoch)
            }
            Scheme::Counted { method, counters } => {
                flags.counters = Some(counters);
                Some(flags.set_method(method))
            }
            _ => None,
        };
        flags
    }

    fn set_method(&mut self, method: Method) -> SchemeName {
        match method {
            Method::Bounded { max_references } => {
                self.max_references = Some(max_references);
                SchemeName::Bounded
            }
            Method::Estimated(bound) => {
                match bound {
                    Bound::References(most) => self.max_references = Some(most),
                    Bound::BudgetPercent(percent) => self.budget_percent = Some(percent),
                }
                SchemeName::Estimated
            }
            Method::FrequencyHiding { max_references, access, eviction } => {
                self.max_references = Some(max_references);
                self.eviction = EVICTIONS.iter().find(|row| row.1 == eviction).map(|row| row.0);
                (self.access, self.anonymity) = match access {
                    Access::Bucket => (Some(AccessName::Bucket), None),
                    Access::Direct => (Some(AccessName::Direct), None),
                    Access::KAnonymous(k) => (Some(AccessName::KAnonymous), Some(k)),
                };
                SchemeName::FrequencyHiding
            }
        }
    }

    /// The keys that are set and their values, the scheme first.
    pub(super) fn given(&self) -> Vec<(String, Value)> {
        let Ok(Value::Object(all)) = serde_json::to_value(self) else { return Vec::new() };
        let mut given: Vec<_> = all.into_iter().filter(|(_, value)| !value.is_null()).collect();
        given.sort_by_key(|(key, _)| key != "scheme");
        given
    }

    /// Such as `bounded, counters 256, max-references 15`.
    pub(super) fn describe(&self) -> String {
        let part = |(key, value): (String, Value)| {
            let value = value.as_str().map_or_else(|| value.to_string(), Into::into);
            if key == "scheme" { value } else { format!("{key} {value}") }
        };
        self.given().into_iter().map(part).collect::<Vec<_>>().join(", ")
    }
}

impl SchemeName {
    pub(super) fn text(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
}
