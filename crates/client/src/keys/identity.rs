//! An identity: a private key, and what it pins of its store.

use std::{fmt, path::Path};

use rustls::pki_types::CertificateDer;
use sealstore_authority::{Digest, KeyHeader, PublicKey, SigningKey, StoreId};
use sealstore_common::certificate;
use zeroize::Zeroizing;

use super::{
    key_file::{self, Existing, KeyFile},
    read_keys::ReadKey,
};
use crate::Result;

const EXPECTED: &str = "a sealstore identity";
const READ_KEY: &str = "SEALSTORE READ KEY";

/// What an identity knows of its store without asking the server.
#[derive(Clone)]
pub(crate) struct PinnedStore {
    pub(crate) store: StoreId,
    pub(crate) owners: Digest,
    pub(crate) header_serial: u64,
    pub(crate) shielded: bool,
    pub(crate) tenant: String,
    /// The tenant's first read key, in a client-encrypted store.
    pub(crate) read_key: Option<ReadKey>,
}

/// The credentials of a tenant's machine, or of upkeep. Its rights are in the store's policy.
#[derive(Clone)]
pub struct Identity {
    pub(crate) key: SigningKey,
    pub(crate) pin: PinnedStore,
    /// The CA certificate that the daemon's outer TLS must chain to.
    pub(crate) outer_ca: CertificateDer<'static>,
}

impl Identity {
    pub(crate) fn generate(
        header: &KeyHeader,
        tenant: &str,
        read_key: Option<ReadKey>,
    ) -> Result<Self> {
        let pin = PinnedStore {
            store: header.store(),
            owners: header.owners().digest(),
            header_serial: header.body().serial,
            shielded: header.is_shielded(),
            tenant: tenant.into(),
            read_key,
        };
        let outer_ca = header.body().gate_certificate.to_vec().into();
        Ok(Self { key: SigningKey::generate()?, pin, outer_ca })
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
        let PinnedStore { store, owners, header_serial, shielded, tenant, read_key } = &self.pin;
        let mut text = Zeroizing::new(format!(
            "# A sealstore identity. Keep it secret.\n\
             id = {}\ntenant = {tenant}\nstore = {store}\nowners = {owners}\n\
             header = {header_serial}\nshielded = {shielded}\n",
            self.public_key().id(),
        ));
        if let Some(ReadKey { public, .. }) = read_key {
            text.push_str(&format!(
                "encrypt-to = {public}\ncheck = {}\n",
                check_value(store, tenant, public)
            ));
        }
        text.push_str(&key_file::block("PRIVATE KEY", self.key.pkcs8()));
        // This order lets other TLS clients use the same file as their key, certificate and CA.
        text.push_str(&key_file::block("CERTIFICATE", &certificate::client(&self.key)?));
        text.push_str(&key_file::block("CERTIFICATE", &self.outer_ca));
        if let Some(seed) = read_key.as_ref().and_then(|key| key.seed.as_ref()) {
            text.push_str(&key_file::block(READ_KEY, seed.as_bytes()));
        }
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
        let pin = PinnedStore {
            store: file.field("store")?,
            owners: file.field("owners")?,
            header_serial: file.field("header")?,
            shielded: file.field("shielded")?,
            tenant: file.field("tenant")?,
            read_key: read_key(file)?,
        };
        let key = SigningKey::from_pkcs8(&file.block("PRIVATE KEY")?)
            .map_err(|flaw| file.malformed(flaw.0))?;
        match &file.blocks("CERTIFICATE")[..] {
            [_own, outer_ca] => Ok(Self { key, pin, outer_ca: outer_ca.to_vec().into() }),
            _ => Err(file.malformed("it should hold two certificates")),
        }
    }
}

/// Reads the file's read key, if it has one. Backups that were encrypted to a corrupt key could
/// never be read, so the key must match its check value.
fn read_key(file: &KeyFile) -> Result<Option<ReadKey>> {
    let seed = file.blocks(READ_KEY).pop();
    if seed.is_none() && file.field::<String>("encrypt-to").is_err() {
        return Ok(None);
    }
    let (public, tenant): (Digest, String) = (file.field("encrypt-to")?, file.field("tenant")?);
    let key = match seed {
        Some(seed) => seed.as_slice().try_into().ok().map(ReadKey::from_seed),
        None => Some(ReadKey { public, seed: None }),
    };
    let is_checked =
        file.field::<String>("check")? == check_value(&file.field("store")?, &tenant, &public);
    let key = key.filter(|key| is_checked && key.public == public);
    key.map(Some).ok_or_else(|| file.malformed("its read key is damaged"))
}

fn check_value(store: &StoreId, tenant: &str, public: &Digest) -> String {
    format!("{:.16}", Digest::of(&[store.as_bytes(), public.as_bytes(), tenant.as_bytes()]))
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Identity({})", self.public_key().id())
    }
}
