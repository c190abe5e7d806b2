//! The options that say which enclaves are trusted.

use anyhow::Result;
use clap::Args;
use sealstore_attestation::TcbStatus;
use sealstore_client::{EnclavePolicy, Measurement};

use crate::exit::usage;

#[derive(Debug, Default, PartialEq, Args)]
pub(super) struct Shield {
    /// Accept only hardware enclaves with these measurements
    #[arg(long, value_name = "HEX", value_delimiter = ',')]
    pub measurement: Vec<Measurement>,
    /// Refuse enclaves of a lower security version
    #[arg(long, value_name = "N")]
    pub min_security_version: Option<u16>,
    /// Accept machines that Intel rates so; at first only UpToDate
    #[arg(long, value_name = "STATUS", value_delimiter = ',')]
    pub tcb_status: Vec<TcbStatus>,
    /// Refuse evidence with older collateral; at first 14
    #[arg(long, value_name = "DAYS")]
    pub max_collateral_age_days: Option<u32>,
}

impl Shield {
    /// `base` with what the options change, or none if they change nothing.
    pub(super) fn over(self, base: Option<EnclavePolicy>) -> Result<Option<EnclavePolicy>> {
        if self == Self::default() {
            return Ok(None);
        }
        let mut policy = match base {
            Some(base) if self.measurement.is_empty() => Ok(base),
            Some(base) => base.with_measurements(self.measurement),
            None => EnclavePolicy::new(self.measurement),
        };
        if let Some(version) = self.min_security_version {
            policy = policy.map(|policy| policy.with_min_security_version(version));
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
