//! All that the core needs from its surroundings.

use alloc::vec::Vec;

use sealstore_format::Result;
use sealstore_proto::Rope;
use zeroize::Zeroizing;

/// The platform could not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlatformError;

/// A secret that only this code on this machine can obtain again.
pub struct SealingKey {
    /// At least 16 secret bytes.
    pub secret: Zeroizing<Vec<u8>>,
    /// What [`Platform::sealing_key`] needs to return the same secret. It is stored in the clear.
    pub request: Vec<u8>,
    /// The processor's security version has risen since the request was made, so microcode with
    /// known flaws can obtain this secret too.
    pub is_outdated: bool,
}

/// Randomness, sealing, evidence and the way out to the host.
pub trait Platform: Send + Sync {
    /// Fills `bytes` with randomness that the host cannot predict.
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError>;

    /// Returns a key for sealing now, or the one that an earlier `request` stands for.
    ///
    /// The request comes from the host and may be anything.
    fn sealing_key(&self, request: Option<&[u8]>) -> Result<SealingKey, PlatformError>;

    /// Returns an SGX report on `data` for the enclave that `target` describes, or nothing if the
    /// core is in no enclave. The target comes from the host, and is empty if nothing makes quotes.
    fn report(&self, target: &[u8], data: &[u8; 64]) -> Result<Vec<u8>, PlatformError>;

    /// Makes one OCall.
    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError>;
}
