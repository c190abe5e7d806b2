//! The receiving half of HPKE (RFC 9180) in base mode, with X25519, HKDF-SHA256 and AES-256-GCM.

use hpke::{
    Deserializable, Kem, OpModeR, Serializable, aead::AesGcm256, kdf::HkdfSha256,
    kem::X25519HkdfSha256,
};
use sealstore_proto::v1;
use zeroize::Zeroizing;

pub(crate) struct EscrowKey {
    private: <X25519HkdfSha256 as Kem>::PrivateKey,
    pub(crate) public: [u8; 32],
}

impl EscrowKey {
    pub(crate) fn from_seed(seed: &[u8; 32]) -> Self {
        let (private, public) = X25519HkdfSha256::derive_keypair(seed);
        Self { private, public: public.to_bytes().into() }
    }

    pub(crate) fn open(&self, escrow: &v1::Escrow, info: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let opened = hpke::single_shot_open::<AesGcm256, HkdfSha256, X25519HkdfSha256>(
            &OpModeR::Base,
            &self.private,
            &Deserializable::from_bytes(&escrow.encapsulated_key).ok()?,
            info,
            &escrow.ciphertext,
            b"",
        );
        opened.ok().map(Zeroizing::new)
    }
}
