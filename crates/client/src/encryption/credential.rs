//! A credential is one identity's part of the policy. The owner signs each separately, so that no
//! tenant has to be shown another's.
//!
//! It brings the identity its tenant's later keys, and shows readers that it may write. Both go through
//! the daemon, so no identity file is ever reissued.

use hpke::{
    Deserializable, OpModeR, OpModeS, Serializable, aead::AesGcm256, kdf::HkdfSha256,
    kem::DhP256HkdfSha256,
};
use p256::pkcs8::DecodePrivateKey;
use prost::Message;
use sealstore_authority::{
    Context, Digest, KeyHeader, PublicKey, Secret, SigningKey, StoreId, verified_signers,
};
use sealstore_proto::v1;
use zeroize::Zeroizing;

use crate::{
    Error, Result,
    keys::read_keys::{ReadKey, ReadKeyChain, TenantKeys},
};

/// Whom a credential is for.
pub(crate) struct Subject(Digest);

/// A credential that an owner has signed for its subject.
pub(crate) struct Credential {
    pub(crate) body: v1::Credential,
    /// Whether a current owner key has signed it. A removed key may have leaked, so its credentials
    /// are accepted for reading old snapshots, but not for writing new ones.
    pub(crate) is_by_present_owner: bool,
}

impl Subject {
    pub(crate) fn new(store: StoreId, tenant: &str, key: &PublicKey) -> Self {
        let purpose = b"sealstore credential subject v1";
        Self(Digest::of(&[purpose, store.as_bytes(), key.as_bytes(), tenant.as_bytes()]))
    }
}

/// What the policy lets one identity do with its tenant's snapshots.
#[derive(Clone, Copy)]
pub(crate) struct CredentialRights {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
}

/// Makes a credential that holds `keys`, encrypted to the identity's public `key`.
pub(crate) fn issue(
    owner: &SigningKey,
    (subject, key): (&Subject, &PublicKey),
    allowed: CredentialRights,
    keys: &TenantKeys,
) -> Result<v1::Signed> {
    let secrets = v1::CredentialKeys {
        newest: keys.newest.as_bytes().to_vec().into(),
        chunking_seed: keys.chunking_seed.as_ref().map(Into::into).unwrap_or_default(),
        chains: keys.chains.iter().filter(|_| allowed.reads).map(ReadKeyChain::to_wire).collect(),
    };
    let unusable = |_| Error::invalid(format!("the key of the identity {} is unusable", key.id()));
    let (encapsulated, ciphertext) =
        hpke::single_shot_seal::<AesGcm256, HkdfSha256, DhP256HkdfSha256>(
            &OpModeS::Base,
            &Deserializable::from_bytes(key.as_bytes()).map_err(unusable)?,
            subject.0.as_bytes(),
            &Zeroizing::new(secrets.encode_to_vec()),
            b"",
        )
        .map_err(unusable)?;
    let body = v1::Credential {
        subject: subject.0.as_bytes().to_vec().into(),
        may_read: allowed.reads,
        may_write: allowed.writes,
        read_key_generation: keys.generation,
        keys: Some(v1::Escrow {
            encapsulated_key: encapsulated.to_bytes().to_vec().into(),
            ciphertext: ciphertext.into(),
        }),
    };
    Ok(Context::Credential.sign(body.encode_to_vec(), &[owner])?)
}

impl Credential {
    /// Returns `None` unless a present or former owner of the store has signed it for `subject`.
    pub(crate) fn verify(
        signed: &v1::Signed,
        header: &KeyHeader,
        subject: &Subject,
    ) -> Option<Self> {
        let signers = verified_signers(Context::Credential, signed).ok()?;
        let (owners, body) = (header.owners(), v1::Credential::decode(signed.body.clone()).ok()?);
        let is_by_present_owner = signers.iter().any(|key| owners.includes(key));
        (body.subject == subject.0.as_bytes()[..]
            && signers.iter().any(|key| owners.ever_included(key)))
        .then_some(Self { body, is_by_present_owner })
    }

    /// Decrypts the tenant's keys with the identity's `key`. `first` is the read key in the
    /// identity's file.
    pub(crate) fn open(&self, key: &SigningKey, first: ReadKey) -> Result<TenantKeys> {
        let decrypt = || {
            let private = p256::SecretKey::from_pkcs8_der(key.pkcs8()).ok()?;
            let escrow = self.body.keys.as_ref()?;
            let opened = hpke::single_shot_open::<AesGcm256, HkdfSha256, DhP256HkdfSha256>(
                &OpModeR::Base,
                &Deserializable::from_bytes(&Zeroizing::new(private.to_bytes())).ok()?,
                &Deserializable::from_bytes(&escrow.encapsulated_key).ok()?,
                &self.body.subject,
                &escrow.ciphertext,
                b"",
            );
            v1::CredentialKeys::decode(bytes::Bytes::from_owner(Zeroizing::new(opened.ok()?))).ok()
        };
        let keys = decrypt().ok_or_else(|| Error::protocol("a credential does not open"))?;
        Ok(TenantKeys {
            generation: self.body.read_key_generation,
            newest: keys.newest[..].try_into().map_err(Error::protocol)?,
            chains: keys.chains.iter().map(ReadKeyChain::from_wire).collect::<Result<_>>()?,
            chunking_seed: Secret::try_from(&keys.chunking_seed[..]).ok(),
            ..TenantKeys::first(first)
        })
    }
}
