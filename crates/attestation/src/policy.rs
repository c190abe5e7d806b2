//! The owner's rules for an enclave.

use std::collections::BTreeSet;

use sealstore_proto::v1;

use crate::{Measurement, PolicyError, TcbStatus};

/// Intel's libraries keep collateral for a week, behind a service that refreshes it daily.
const DEFAULT_COLLATERAL_AGE_DAYS: u32 = 14;

/// Which enclaves may hold the keys of a shielded store. A debug enclave never may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnclavePolicy {
    measurements: BTreeSet<Measurement>,
    min_security_version: u16,
    tcb_statuses: BTreeSet<TcbStatus>,
    max_collateral_age_days: u32,
}

impl EnclavePolicy {
    /// Accepts these enclaves on an up-to-date machine, with collateral at most 14 days old.
    pub fn new(measurements: impl IntoIterator<Item = Measurement>) -> Result<Self, PolicyError> {
        let defaults = Self {
            measurements: BTreeSet::new(),
            min_security_version: 0,
            tcb_statuses: [TcbStatus::UpToDate].into(),
            max_collateral_age_days: DEFAULT_COLLATERAL_AGE_DAYS,
        };
        defaults.with_measurements(measurements)
    }

    /// Replaces the accepted enclaves. List both the old and the new one during an upgrade.
    pub fn with_measurements(
        self,
        measurements: impl IntoIterator<Item = Measurement>,
    ) -> Result<Self, PolicyError> {
        Ok(Self { measurements: some(measurements, PolicyError::NoMeasurement)?, ..self })
    }

    /// Refuses enclaves of a lower security version, even if they are listed.
    #[must_use]
    pub fn with_min_security_version(self, min_security_version: u16) -> Self {
        Self { min_security_version, ..self }
    }

    /// Replaces the accepted statuses. Add one only after reading the advisories behind it.
    pub fn with_tcb_statuses(
        self,
        statuses: impl IntoIterator<Item = TcbStatus>,
    ) -> Result<Self, PolicyError> {
        Ok(Self { tcb_statuses: some(statuses, PolicyError::NoTcbStatus)?, ..self })
    }

    /// Sets how long a host can hide news from Intel, which is also how long backups go on while
    /// it cannot reach Intel. Collateral expires after about 30 days whatever this says.
    pub fn with_max_collateral_age_days(self, days: u32) -> Result<Self, PolicyError> {
        match days {
            0 => Err(PolicyError::NoCollateralAge),
            _ => Ok(Self { max_collateral_age_days: days, ..self }),
        }
    }

    /// Returns the accepted enclaves.
    pub fn measurements(&self) -> &BTreeSet<Measurement> {
        &self.measurements
    }

    /// Returns the lowest accepted security version.
    pub fn min_security_version(&self) -> u16 {
        self.min_security_version
    }

    /// Returns the accepted statuses.
    pub fn tcb_statuses(&self) -> &BTreeSet<TcbStatus> {
        &self.tcb_statuses
    }

    /// Returns the greatest accepted age of collateral.
    pub fn max_collateral_age_days(&self) -> u32 {
        self.max_collateral_age_days
    }
}

fn some<T: Ord>(
    items: impl IntoIterator<Item = T>,
    if_none: PolicyError,
) -> Result<BTreeSet<T>, PolicyError> {
    Some(BTreeSet::from_iter(items)).filter(|set| !set.is_empty()).ok_or(if_none)
}

impl TryFrom<&v1::EnclavePolicy> for EnclavePolicy {
    type Error = PolicyError;

    fn try_from(message: &v1::EnclavePolicy) -> Result<Self, PolicyError> {
        let measurements = message.measurements.iter().map(|bytes| bytes[..].try_into());
        let statuses = message.tcb_statuses.iter().map(|name| name.parse());
        let version = message.min_security_version;
        let version = version.try_into().map_err(|_| PolicyError::BadSecurityVersion(version))?;
        Self::new(measurements.collect::<Result<Vec<_>, _>>()?)?
            .with_min_security_version(version)
            .with_tcb_statuses(statuses.collect::<Result<Vec<_>, _>>()?)?
            .with_max_collateral_age_days(message.max_collateral_age_days)
    }
}

impl From<&EnclavePolicy> for v1::EnclavePolicy {
    fn from(policy: &EnclavePolicy) -> Self {
        Self {
            measurements: policy
                .measurements
                .iter()
                .map(|one| one.as_bytes().to_vec().into())
                .collect(),
            min_security_version: policy.min_security_version.into(),
            tcb_statuses: policy.tcb_statuses.iter().map(TcbStatus::to_string).collect(),
            max_collateral_age_days: policy.max_collateral_age_days,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy() -> EnclavePolicy {
        EnclavePolicy::new([[1; 32].into(), [2; 32].into()])
            .and_then(|p| p.with_tcb_statuses([TcbStatus::UpToDate, TcbStatus::SwHardeningNeeded]))
            .and_then(|p| p.with_min_security_version(3).with_max_collateral_age_days(5))
            .unwrap()
    }

    #[test]
    fn survives_the_protocol() {
        let message = v1::EnclavePolicy::from(&policy());
        assert_eq!(message.tcb_statuses, ["UpToDate", "SWHardeningNeeded"]);
        assert_eq!(EnclavePolicy::try_from(&message), Ok(policy()));
    }

    #[test]
    fn refuses_each_bad_field() {
        use PolicyError::*;
        let refusal = |spoil: fn(&mut v1::EnclavePolicy)| {
            let mut message = (&policy()).into();
            spoil(&mut message);
            EnclavePolicy::try_from(&message).unwrap_err()
        };
        assert_eq!(refusal(|m| m.measurements.clear()), NoMeasurement);
        assert_eq!(refusal(|m| m.measurements[1].truncate(31)), BadMeasurement);
        assert_eq!(refusal(|m| m.min_security_version = 65536), BadSecurityVersion(65536));
        assert_eq!(refusal(|m| m.tcb_statuses.clear()), NoTcbStatus);
        let revoked = refusal(|m| m.tcb_statuses.push("Revoked".into()));
        assert_eq!(revoked, UnknownTcbStatus("Revoked".into()));
        assert_eq!(refusal(|m| m.max_collateral_age_days = 0), NoCollateralAge);
    }

    #[test]
    fn a_measurement_is_64_hex_digits() {
        let text = "0f".repeat(32);
        assert_eq!(text.to_uppercase().parse::<Measurement>().unwrap().to_string(), text);
        for bad in [&text[2..], &"zz".repeat(32), &"é".repeat(32)] {
            assert_eq!(bad.parse::<Measurement>(), Err(PolicyError::BadMeasurement));
        }
    }
}
