//! An identity: a private key, and what it pins of its store.

use std::{fmt, path::Path};

use rustls::pki_types::CertificateDer;
use sealstore_authority::{Digest, KeyHeader, PublicKey, SigningKey, StoreId, certificate};
use zeroize::Zeroizing;

use crate::{
    Result,
    key_file::{self, Existing, KeyFile},
};

const EXPECTED: &str = "a sealstore identity";

/// What an identity knows of its store without asking the server.
#[derive(Clone)]
pub(crate) struct Pin {
    pub(crate) store: StoreId,
    pub(crate) owners: Digest,
    pub(crate) header_serial: u64,
    pub(crate) shielded: bool,
    pub(crate) tenant: String,
}

/// The credentials of a tenant's machine, or of upkeep. Its rights are in the store's policy.
#[derive(Clone)]
pub struct Identity {
    pub(crate) key: SigningKey,
    pub(crate) pin: Pin,
    pub(crate) gate: CertificateDer<'static>,
}

impl Identity {
    pub(crate) fn generate(header: &KeyHeader, tenant: &str) -> Result<Self> {
        let pin = Pin {
            store: header.store(),
            owners: header.owners().digest(),
            header_serial: header.body().serial,
            shielded: header.is_shielded(),
            tenant: tenant.into(),
        };
        let gate = header.body().gate_certificate.to_vec().into();
        Ok(Self { key: SigningKey::generate()?, pin, gate })
    }

    /// Reads an identity file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file(&KeyFile::read(path.as_ref(), EXPECTED)?)
    }

    /// Reads the text of an identity file, as a secret store might hand it over.
    pub fn from_text(text: &str) -> Result<Self> {
        Self::from_file(&KeyFile::parse("identity".as_ref(), text, EXPECTED))
    }

    /// Writes an identity file that only its user can read. It never replaces a file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let Pin { store, owners, header_serial, shielded, tenant } = &self.pin;
        let mut text = Zeroizing::new(format!(
            "# A sealstore identity. Keep it secret.\n\
             id = {}\ntenant = {tenant}\nstore = {store}\nowners = {owners}\n\
             header = {header_serial}\nshielded = {shielded}\n",
            self.public_key().id(),
        ));
        text.push_str(&key_file::block("PRIVATE KEY", self.key.pkcs8()));
        // In this order the file serves other TLS clients as key, certificate and authority.
        text.push_str(&key_file::block("CERTIFICATE", &certificate::client(&self.key)?));
        text.push_str(&key_file::block("CERTIFICATE", &self.gate));
        key_file::write(path.as_ref(), &text, Existing::Refuse)
    }

    /// The key by which the policy knows this identity.
    pub fn public_key(&self) -> PublicKey {
        self.key.public()
    }

    /// The store that it belongs to.
    pub fn store(&self) -> StoreId {
        self.pin.store
    }

    fn from_file(file: &KeyFile) -> Result<Self> {
        let pin = Pin {
            store: file.field("store")?,
            owners: file.field("owners")?,
            header_serial: file.field("header")?,
            shielded: file.field("shielded")?,
            tenant: file.field("tenant")?,
        };
        let key = SigningKey::from_pkcs8(&file.block("PRIVATE KEY")?)
            .map_err(|flaw| file.malformed(flaw.0))?;
        match &file.blocks("CERTIFICATE")[..] {
            [_own, gate] => Ok(Self { key, pin, gate: gate.to_vec().into() }),
            _ => Err(file.malformed("it should hold two certificates")),
        }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identity({})", self.public_key().id())
    }
}
