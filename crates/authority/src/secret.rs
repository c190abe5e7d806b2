//! 32 secret bytes, and what is derived from them.

use core::fmt;

use ring::hmac;
use zeroize::Zeroizing;

use crate::Invalid;

/// A uniformly random key. It is wiped when dropped and never printed.
#[derive(Clone)]
pub struct Secret(Zeroizing<[u8; 32]>);

impl Secret {
    /// The bytes of the key.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// HMAC-SHA256 of `parts`, joined. The first names the purpose, and only the last may vary in length.
    pub fn derive(&self, parts: &[&[u8]]) -> Self {
        let mut context = hmac::Context::with_key(&self.mac_key());
        parts.iter().for_each(|part| context.update(part));
        let mut derived = Zeroizing::new([0; 32]);
        derived.copy_from_slice(context.sign().as_ref());
        Self(derived)
    }

    /// Whether `mac` is what [`Secret::derive`] makes of `parts`, compared in constant time.
    pub fn verifies(&self, parts: &[&[u8]], mac: &[u8]) -> bool {
        hmac::verify(&self.mac_key(), &parts.concat(), mac).is_ok()
    }

    /// The key, ready for many MACs.
    pub fn mac_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &*self.0)
    }
}

impl From<[u8; 32]> for Secret {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes.into())
    }
}

impl From<&Secret> for bytes::Bytes {
    fn from(secret: &Secret) -> Self {
        Self::from_owner(secret.0.clone())
    }
}

impl TryFrom<&[u8]> for Secret {
    type Error = Invalid;

    fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
        <[u8; 32]>::try_from(bytes).map(Self::from).map_err(|_| Invalid("a secret is 32 bytes"))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
