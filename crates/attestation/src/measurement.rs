//! The identity of an enclave's code.

use std::fmt;
use std::str::FromStr;

use crate::PolicyError;

/// MRENCLAVE: the hash of an enclave's code and layout. As text it is 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Measurement([u8; 32]);

impl Measurement {
    /// Returns the hash.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl From<[u8; 32]> for Measurement {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl TryFrom<&[u8]> for Measurement {
    type Error = PolicyError;

    fn try_from(bytes: &[u8]) -> Result<Self, PolicyError> {
        bytes.try_into().map(Self).map_err(|_| PolicyError::BadMeasurement)
    }
}

impl FromStr for Measurement {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| PolicyError::BadMeasurement)?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Measurement({self})")
    }
}
