//! Public identifiers, written in hex.

use core::{fmt, str::FromStr};

use ring::digest;

use crate::Invalid;

macro_rules! hex_id {
    ($(#[$doc:meta])* $name:ident, $length:literal, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(crate) [u8; $length]);

        impl $name {
            /// The bytes of this value.
            pub fn as_bytes(&self) -> &[u8; $length] {
                &self.0
            }
        }

        impl TryFrom<&[u8]> for $name {
            type Error = Invalid;

            fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
                bytes.try_into().map(Self).map_err(|_| Invalid($rule))
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                Self::try_from(hex::decode(text).map_err(|_| Invalid($rule))?.as_slice())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}
pub(crate) use hex_id;

hex_id!(
    /// A SHA-256 digest.
    Digest, 32, "a digest is 64 hex digits"
);
hex_id!(
    /// Names a store. It is the digest of the store's first owners, so it cannot be borrowed.
    StoreId, 32, "a store id is 64 hex digits"
);
hex_id!(
    /// A short name for a public key, for people to compare and type.
    KeyId, 8, "a key id is 16 hex digits"
);

impl Digest {
    /// The digest of `parts`, joined.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut context = digest::Context::new(&digest::SHA256);
        parts.iter().for_each(|part| context.update(part));
        let mut bytes = [0; 32];
        bytes.copy_from_slice(context.finish().as_ref());
        Self(bytes)
    }

    /// Its first `N` bytes, for a key that may be shorter.
    pub fn prefix<const N: usize>(&self) -> [u8; N] {
        const { assert!(N <= 32) };
        core::array::from_fn(|at| self.0[at])
    }
}

impl From<[u8; 32]> for Digest {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}
