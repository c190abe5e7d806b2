//! The identity of a machine.

use std::fmt;
use std::str::FromStr;

use crate::PolicyError;

/// A machine's platform provisioning id (PPID), which Intel certifies in each of its quotes. As text
/// it is 32 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlatformId([u8; 16]);

impl PlatformId {
    /// Returns the id.
    pub fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }
}

impl From<[u8; 16]> for PlatformId {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl TryFrom<&[u8]> for PlatformId {
    type Error = PolicyError;

    fn try_from(bytes: &[u8]) -> Result<Self, PolicyError> {
        bytes.try_into().map(Self).map_err(|_| PolicyError::BadPlatform)
    }
}

impl FromStr for PlatformId {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| PolicyError::BadPlatform)
    }
}

impl fmt::Display for PlatformId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for PlatformId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlatformId({self})")
    }
}
