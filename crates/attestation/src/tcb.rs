//! Intel's verdict on a machine's microcode and firmware.

use std::fmt;
use std::str::FromStr;

use crate::PolicyError;

/// How current a machine's trusted computing base is. A revoked one never verifies at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum TcbStatus {
    /// Intel knows of no open flaw.
    UpToDate,
    /// Patched, but an advisory needs mitigations in the enclave's own code.
    SwHardeningNeeded,
    /// Patched, but an advisory needs a firmware setting, such as hyper-threading off.
    ConfigurationNeeded,
    /// Both of the above.
    ConfigurationAndSwHardeningNeeded,
    /// Security patches are missing.
    OutOfDate,
    /// Security patches and a firmware setting are missing.
    OutOfDateConfigurationNeeded,
}

impl TcbStatus {
    const ALL: [Self; 6] = [
        Self::UpToDate,
        Self::SwHardeningNeeded,
        Self::ConfigurationNeeded,
        Self::ConfigurationAndSwHardeningNeeded,
        Self::OutOfDate,
        Self::OutOfDateConfigurationNeeded,
    ];

    /// Returns the status as Intel spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::UpToDate => "UpToDate",
            Self::SwHardeningNeeded => "SWHardeningNeeded",
            Self::ConfigurationNeeded => "ConfigurationNeeded",
            Self::ConfigurationAndSwHardeningNeeded => "ConfigurationAndSWHardeningNeeded",
            Self::OutOfDate => "OutOfDate",
            Self::OutOfDateConfigurationNeeded => "OutOfDateConfigurationNeeded",
        }
    }

    pub(crate) fn names() -> String {
        Self::ALL.map(Self::as_str).join(", ")
    }
}

impl FromStr for TcbStatus {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let known = Self::ALL.into_iter().find(|status| status.as_str() == text);
        known.ok_or_else(|| PolicyError::UnknownTcbStatus(text.to_owned()))
    }
}

impl fmt::Display for TcbStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The id of one of Intel's security advisories, such as `INTEL-SA-00615`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Advisory(String);

impl FromStr for Advisory {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let id = text.to_ascii_uppercase();
        let parts: Vec<_> = id.split('-').collect();
        let is_of = |part: &str, class: fn(&u8) -> bool| {
            (2..=8).contains(&part.len()) && part.as_bytes().iter().all(class)
        };
        let is_sound = matches!(parts[..], ["INTEL", series, number]
            if is_of(series, u8::is_ascii_uppercase) && is_of(number, u8::is_ascii_digit));
        is_sound.then_some(Self(id)).ok_or_else(|| PolicyError::BadAdvisory(text.to_owned()))
    }
}

impl fmt::Display for Advisory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
