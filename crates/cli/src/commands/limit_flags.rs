//! A tenant's quota and rates, as flags and as keys of the policy file.

use std::num::NonZeroU64;

use bytesize::ByteSize;
use clap::Args;
use sealstore_client::Limits;
use serde_json::{Value, json};

use crate::options::values::{RateLimit, SizeLimit, exact};

#[derive(Debug, Args)]
#[group(required = true)]
pub(crate) struct LimitFlags {
    /// The most logical bytes in its snapshots, such as 500GiB, or off. Forgotten ones count
    /// until gc purges them
    #[arg(long, value_name = "SIZE")]
    pub(super) quota: Option<SizeLimit>,
    /// What all its identities may send a second, such as 20MiB, or off
    #[arg(long, value_name = "RATE")]
    pub(super) upload_rate: Option<RateLimit>,
    /// What they may be sent a second, or off
    #[arg(long, value_name = "RATE")]
    pub(super) download_rate: Option<RateLimit>,
}

impl LimitFlags {
    /// The flags that would set `limits`.
    pub(super) fn of(limits: Limits) -> Self {
        let rate = |rate: Option<NonZeroU64>| rate.map(|rate| RateLimit(Some(rate)));
        Self {
            quota: limits.quota_bytes.map(|bytes| SizeLimit(Some(ByteSize(bytes)))),
            upload_rate: rate(limits.upload_rate),
            download_rate: rate(limits.download_rate),
        }
    }

    /// Returns `limits` with these flags applied.
    pub(super) fn over(&self, mut limits: Limits) -> Limits {
        let quota = self.quota.map(|quota| quota.0.map(|size| size.as_u64()));
        limits.quota_bytes = quota.unwrap_or(limits.quota_bytes);
        limits.upload_rate = self.upload_rate.map_or(limits.upload_rate, |rate| rate.0);
        limits.download_rate = self.download_rate.map_or(limits.download_rate, |rate| rate.0);
        limits
    }
}

/// Such as `quota 500GiB, upload 20MiB/s`, or `none`.
pub(super) fn describe(limits: Limits) -> String {
    let parts = [
        limits.quota_bytes.map(|bytes| format!("quota {}", exact(bytes))),
        limits.upload_rate.map(|rate| format!("upload {}/s", exact(rate.get()))),
        limits.download_rate.map(|rate| format!("download {}/s", exact(rate.get()))),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

/// Adds the limits to `object`, in bytes.
pub(super) fn with_limits(mut object: Value, limits: Limits) -> Value {
    object["quota_bytes"] = json!(limits.quota_bytes);
    object["upload_rate"] = json!(limits.upload_rate);
    object["download_rate"] = json!(limits.download_rate);
    object
}
