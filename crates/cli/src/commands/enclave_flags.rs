//! The options that say which enclaves are trusted.

use std::num::NonZeroU32;

use anyhow::Result;
use clap::Args;
use sealstore_attestation::TcbStatus;
use sealstore_client::{Advisory, EnclavePolicy, Measurement, PlatformId};

use crate::exit::usage;

#[derive(Debug, Default, PartialEq, Args)]
pub(super) struct EnclaveFlags {
    /// Accept only hardware enclaves with these measurements
    #[arg(long, value_name = "HEX", value_delimiter = ',')]
    pub measurement: Vec<Measurement>,
    /// Refuse enclaves of a lower security version
    #[arg(long, value_name = "N")]
    pub min_security_version: Option<u16>,
    /// Accept the machines with these ids, which `attest` shows; at first the one that is seen
    #[arg(long, value_name = "HEX", value_delimiter = ',')]
    pub platform: Vec<PlatformId>,
    /// Refuse collateral from an earlier TCB evaluation of Intel's; at first the one that is seen
    #[arg(long, value_name = "N")]
    pub min_tcb_evaluation: Option<NonZeroU32>,
    /// Accept a patched machine that has only these advisories, such as INTEL-SA-00615
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub advisory: Vec<Advisory>,
    /// Accept machines that Intel rates so, for any reason; at first only UpToDate
    #[arg(long, value_name = "STATUS", value_delimiter = ',')]
    pub tcb_status: Vec<TcbStatus>,
    /// Refuse evidence with older collateral; at first 14
    #[arg(long, value_name = "DAYS")]
    pub max_collateral_age_days: Option<u32>,
}

impl EnclaveFlags {
    /// Returns `base` with these flags applied, or `None` if no flag was given.
    pub(super) fn over(self, base: Option<EnclavePolicy>) -> Result<Option<EnclavePolicy>> {
        if self == Self::default() {
            return Ok(None);
        }
        let mut policy = match base {
            Some(base) if self.measurement.is_empty() => Ok(base),
            Some(base) => base.with_measurements(self.measurement),
            None if self.measurement.is_empty() => {
                return Err(usage(
                    "--platform, --advisory and the other rules for enclaves need a shielded store; add --measurement to make this one, or leave them out",
                ));
            }
            None => EnclavePolicy::new(self.measurement),
        };
        if let Some(version) = self.min_security_version {
            policy = policy.map(|policy| policy.with_min_security_version(version));
        }
        if !self.platform.is_empty() {
            policy = policy.map(|policy| policy.with_platforms(self.platform));
        }
        if let Some(number) = self.min_tcb_evaluation {
            policy = policy.map(|policy| policy.with_min_tcb_evaluation(number.get()));
        }
        if !self.advisory.is_empty() {
            policy = policy.map(|policy| policy.with_advisories(self.advisory));
        }
        if !self.tcb_status.is_empty() {
            policy = policy.and_then(|policy| policy.with_tcb_statuses(self.tcb_status));
        }
        if let Some(days) = self.max_collateral_age_days {
            policy = policy.and_then(|policy| policy.with_max_collateral_age_days(days));
        }
        policy.map(Some).map_err(usage)
    }
}
