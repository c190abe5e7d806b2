//! What evidence showed.

use std::fmt;
use std::time::SystemTime;

use crate::display::{list, show_date};
use crate::{Measurement, PlatformId, TcbStatus};

/// Where evidence says that the core runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EvidenceKind {
    /// In the daemon's process.
    InProcess,
    /// In Intel's simulator.
    Simulator,
    /// On SGX hardware.
    Dcap,
    /// The evidence is missing, or of a kind that this version does not know.
    Unknown,
}

impl fmt::Display for EvidenceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InProcess => "in-process",
            Self::Simulator => "SGX simulator",
            Self::Dcap => "SGX DCAP quote",
            Self::Unknown => "unknown",
        })
    }
}

/// What evidence showed. Unless it [is shielded](Self::is_shielded), this is only the server's word.
///
/// It displays as a few lines for a person.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Proof {
    /// Where the core runs.
    pub kind: EvidenceKind,
    /// The enclave's code.
    pub measurement: Option<Measurement>,
    /// The enclave's security version (ISVSVN).
    pub security_version: Option<u16>,
    /// The machine, if shielded.
    pub platform: Option<PlatformId>,
    /// The number of Intel's TCB evaluation by which the machine was judged, if shielded.
    pub tcb_evaluation: Option<u32>,
    /// Intel's verdict on the machine, if shielded.
    pub tcb_status: Option<TcbStatus>,
    /// The ids of Intel's advisories that apply to the machine, if shielded.
    pub advisories: Vec<String>,
    /// When the oldest part of the collateral was issued, if shielded.
    pub collateral_date: Option<SystemTime>,
    pub(crate) shielded: bool,
}

impl Proof {
    /// Says whether hardware evidence passed every rule of a policy.
    pub fn is_shielded(&self) -> bool {
        self.shielded
    }

    pub(crate) fn claimed(kind: EvidenceKind, enclave: Option<(Measurement, u16)>) -> Self {
        let (measurement, security_version) = enclave.unzip();
        Self {
            kind,
            measurement,
            security_version,
            platform: None,
            tcb_evaluation: None,
            tcb_status: None,
            advisories: Vec::new(),
            collateral_date: None,
            shielded: false,
        }
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.shielded {
            true => "protection        shielded: the evidence meets the owner's policy",
            false => "protection        unshielded: nothing here is proved",
        })?;
        let rows = [
            ("evidence", Some(self.kind.to_string())),
            ("measurement", self.measurement.map(|value| value.to_string())),
            ("security version", self.security_version.map(|value| value.to_string())),
            ("platform", self.platform.map(|value| value.to_string())),
            ("TCB evaluation", self.tcb_evaluation.map(|value| value.to_string())),
            ("TCB status", self.tcb_status.map(|value| value.to_string())),
            ("advisories", self.shielded.then(|| list(&self.advisories))),
            ("collateral date", self.collateral_date.map(show_date)),
        ];
        rows.into_iter().try_for_each(|(name, value)| match value {
            Some(value) => write!(f, "\n{name:18}{value}"),
            None => Ok(()),
        })
    }
}
