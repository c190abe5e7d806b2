//! ECDSA P-256 keys. Every TLS library speaks that curve, so one key serves for TLS and signing.

use alloc::vec::Vec;
use core::{fmt, str::FromStr};

use bytes::Bytes;
use ring::{
    rand::SystemRandom,
    signature::{self, EcdsaKeyPair, KeyPair, UnparsedPublicKey},
};
use sealstore_proto::v1;
use zeroize::Zeroizing;

use crate::{Digest, Invalid, KeyId, hex_ids::hex_id, require};

const MAX_SIGNATURES: usize = 32;
const NO_RANDOMNESS: Invalid = Invalid("the system gave no randomness");

hex_id!(
    /// The public half of a signing key.
    PublicKey, 65, "a public key is 130 hex digits"
);

impl PublicKey {
    /// The key's short name.
    pub fn id(&self) -> KeyId {
        let [a, b, c, d, e, f, g, h, ..] = Digest::of(&[&self.0]).0;
        KeyId([a, b, c, d, e, f, g, h])
    }
}

/// What a signature is for, so that one kind of document cannot pass for another.
#[derive(Clone, Copy)]
pub enum Context {
    /// A link of the owner chain.
    Owners,
    /// A key header.
    KeyHeader,
    /// An access policy.
    Policy,
    /// A proof of ownership.
    Proof,
    /// A ready core's claims.
    Core,
    /// An identity's credential.
    Credential,
    /// What the writer of a snapshot vouches for.
    Statement,
}

impl Context {
    fn message(self, body: &[u8]) -> Vec<u8> {
        let context: &[u8] = match self {
            Self::Owners => b"sealstore owners v1",
            Self::KeyHeader => b"sealstore key header v1",
            Self::Policy => b"sealstore policy v1",
            Self::Proof => b"sealstore proof v1",
            Self::Core => b"sealstore core v1",
            Self::Credential => b"sealstore credential v1",
            Self::Statement => b"sealstore statement v1",
        };
        [context, body].concat()
    }

    /// Signs `body`, for a reader that knows it and the signer.
    pub fn signature(self, body: &[u8], key: &SigningKey) -> Result<Vec<u8>, Invalid> {
        key.sign(&self.message(body))
    }

    /// Checks what [`Context::signature`] made.
    pub fn verify(self, body: &[u8], signer: &[u8], signature: &[u8]) -> Result<(), Invalid> {
        UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_ASN1, signer)
            .verify(&self.message(body), signature)
            .map_err(|_| Invalid("a signature is wrong"))
    }

    /// Signs `body` with each of `keys`.
    pub fn sign(self, body: impl Into<Bytes>, keys: &[&SigningKey]) -> Result<v1::Signed, Invalid> {
        let body = body.into();
        let message = self.message(&body);
        let signature = |key: &&SigningKey| {
            let signer = key.public.0.to_vec().into();
            Ok(v1::Signature { signer, value: key.sign(&message)?.into() })
        };
        Ok(v1::Signed { body, signatures: keys.iter().map(signature).collect::<Result<_, _>>()? })
    }
}

/// The keys that signed `signed`. One bad signature refuses the whole document.
pub fn verified_signers(context: Context, signed: &v1::Signed) -> Result<Vec<PublicKey>, Invalid> {
    require(signed.signatures.len() <= MAX_SIGNATURES, "a document has too many signatures")?;
    let verify = |signature: &v1::Signature| {
        context.verify(&signed.body, &signature.signer, &signature.value)?;
        PublicKey::try_from(&signature.signer[..])
    };
    signed.signatures.iter().map(verify).collect()
}

/// A private signing key. It is wiped when dropped and never printed.
#[derive(Clone)]
pub struct SigningKey {
    // ring does not wipe a parsed key, so only the encoding is kept.
    pkcs8: Zeroizing<Vec<u8>>,
    public: PublicKey,
}

impl SigningKey {
    /// Makes a new random key.
    pub fn generate() -> Result<Self, Invalid> {
        let algorithm = &signature::ECDSA_P256_SHA256_ASN1_SIGNING;
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(algorithm, &SystemRandom::new());
        Self::from_pkcs8(pkcs8.map_err(|_| NO_RANDOMNESS)?.as_ref())
    }

    /// Reads a key in PKCS#8.
    pub fn from_pkcs8(pkcs8: &[u8]) -> Result<Self, Invalid> {
        let public = PublicKey::try_from(parse(pkcs8)?.public_key().as_ref())?;
        Ok(Self { pkcs8: Zeroizing::new(pkcs8.to_vec()), public })
    }

    /// The key in PKCS#8.
    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    /// The public half.
    pub fn public(&self) -> PublicKey {
        self.public
    }

    pub(crate) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Invalid> {
        let signature = parse(&self.pkcs8)?.sign(&SystemRandom::new(), message);
        Ok(signature.map_err(|_| NO_RANDOMNESS)?.as_ref().to_vec())
    }
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.public.id())
    }
}

fn parse(pkcs8: &[u8]) -> Result<EcdsaKeyPair, Invalid> {
    let algorithm = &signature::ECDSA_P256_SHA256_ASN1_SIGNING;
    EcdsaKeyPair::from_pkcs8(algorithm, pkcs8, &SystemRandom::new())
        .map_err(|_| Invalid("the private key is not P-256 in PKCS#8"))
}
