//! The owner's rules for an enclave.

use std::collections::BTreeSet;

use sealstore_proto::v1;

use crate::{Advisory, Measurement, PlatformId, PolicyError, TcbStatus};

/// This leaves room for Intel's libraries, which cache collateral for a week, behind a service that
/// refreshes it daily.
const DEFAULT_COLLATERAL_AGE_DAYS: u32 = 14;

/// Which enclaves may hold the keys of a shielded store. A debug enclave never may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnclavePolicy {
    measurements: BTreeSet<Measurement>,
    min_security_version: u16,
    tcb_statuses: BTreeSet<TcbStatus>,
    max_collateral_age_days: u32,
    platforms: BTreeSet<PlatformId>,
    min_tcb_evaluation: u32,
    advisories: BTreeSet<Advisory>,
}

impl EnclavePolicy {
    /// Accepts these enclaves on an up-to-date machine, with collateral at most 14 days old.
    ///
    /// It names no platform and no TCB evaluation. A store that is given such a policy keeps those
    /// that it has, or else pins the ones that its owner sees then.
    pub fn new(measurements: impl IntoIterator<Item = Measurement>) -> Result<Self, PolicyError> {
        let defaults = Self {
            measurements: BTreeSet::new(),
            min_security_version: 0,
            tcb_statuses: [TcbStatus::UpToDate].into(),
            max_collateral_age_days: DEFAULT_COLLATERAL_AGE_DAYS,
            platforms: BTreeSet::new(),
            min_tcb_evaluation: 0,
            advisories: BTreeSet::new(),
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

    /// Replaces the accepted statuses. One that is added also covers every future advisory, so
    /// prefer [`with_advisories`](Self::with_advisories).
    pub fn with_tcb_statuses(
        self,
        statuses: impl IntoIterator<Item = TcbStatus>,
    ) -> Result<Self, PolicyError> {
        Ok(Self { tcb_statuses: some(statuses, PolicyError::NoTcbStatus)?, ..self })
    }

    /// Sets the greatest age of collateral. That is how long a host can hide a new verdict of
    /// Intel's, and also how long backups go on while it cannot reach Intel. Collateral expires
    /// after about 30 days whatever this says.
    pub fn with_max_collateral_age_days(self, days: u32) -> Result<Self, PolicyError> {
        match days {
            0 => Err(PolicyError::NoCollateralAge),
            _ => Ok(Self { max_collateral_age_days: days, ..self }),
        }
    }

    /// Replaces the accepted machines. Whoever has broken into one SGX machine can forge its quotes,
    /// so a policy that accepts any is only as strong as the weakest machine in the world.
    #[must_use]
    pub fn with_platforms(self, platforms: impl IntoIterator<Item = PlatformId>) -> Self {
        Self { platforms: platforms.into_iter().collect(), ..self }
    }

    /// Refuses collateral from an earlier one of Intel's TCB evaluations. The host picks the
    /// collateral, and an old evaluation calls a machine up to date that lacks later fixes.
    #[must_use]
    pub fn with_min_tcb_evaluation(self, min_tcb_evaluation: u32) -> Self {
        Self { min_tcb_evaluation, ..self }
    }

    /// Replaces the accepted advisories. A machine whose status is not accepted passes if all of its
    /// advisories are, unless it is out of date.
    #[must_use]
    pub fn with_advisories(self, advisories: impl IntoIterator<Item = Advisory>) -> Self {
        Self { advisories: advisories.into_iter().collect(), ..self }
    }

    /// Returns the accepted machines. If there is none, any is accepted.
    pub fn platforms(&self) -> &BTreeSet<PlatformId> {
        &self.platforms
    }

    /// Returns the number of the oldest accepted TCB evaluation.
    pub fn min_tcb_evaluation(&self) -> u32 {
        self.min_tcb_evaluation
    }

    /// Returns the accepted advisories.
    pub fn advisories(&self) -> &BTreeSet<Advisory> {
        &self.advisories
    }

    /// Whether the policy accepts a machine with this status and these advisories. A status that
    /// comes with no advisory must be accepted by name, since the owner cannot have reviewed its
    /// reason.
    pub(crate) fn accepts_tcb(&self, status: TcbStatus, advisories: &[String]) -> bool {
        let is_accepted = |id: &String| id.parse().is_ok_and(|id| self.advisories.contains(&id));
        // Accepted advisories never excuse an out-of-date machine. Intel uses the same advisory for
        // the risk that remains after a fix, and for microcode or a quoting enclave that lacks the
        // fix. The host can load an older quoting enclave at will.
        let is_patched =
            !matches!(status, TcbStatus::OutOfDate | TcbStatus::OutOfDateConfigurationNeeded);
        self.tcb_statuses.contains(&status)
            || (is_patched && !advisories.is_empty() && advisories.iter().all(is_accepted))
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
        let platforms = message.platforms.iter().map(|bytes| bytes[..].try_into());
        let advisories = message.advisories.iter().map(|id| id.parse());
        let version = message.min_security_version;
        let version = version.try_into().map_err(|_| PolicyError::BadSecurityVersion(version))?;
        Self::new(measurements.collect::<Result<Vec<_>, _>>()?)?
            .with_min_security_version(version)
            .with_platforms(platforms.collect::<Result<Vec<_>, _>>()?)
            .with_min_tcb_evaluation(message.min_tcb_evaluation)
            .with_advisories(advisories.collect::<Result<Vec<_>, _>>()?)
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
            platforms: policy.platforms.iter().map(|it| it.as_bytes().to_vec().into()).collect(),
            min_tcb_evaluation: policy.min_tcb_evaluation,
            advisories: policy.advisories.iter().map(Advisory::to_string).collect(),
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
            .with_platforms([[4; 16].into()])
            .with_min_tcb_evaluation(19)
            .with_advisories(["intel-sa-00615".parse().unwrap()])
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
        assert_eq!(refusal(|m| m.platforms[0].truncate(15)), BadPlatform);
        for bad in ["00615", "INTEL-SA-", "INTEL-SA-00615 ", "CVE-2022-21123", "OutOfDate"] {
            assert_eq!(bad.parse::<Advisory>(), Err(BadAdvisory(bad.into())));
        }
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
