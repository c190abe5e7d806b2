//! The ways in for the fuzz targets, which bring plaintext. It is in no other build.
//!
//! Each function that takes bytes panics if a rule is broken, and returns whether they were valid.
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::{sync::Arc, vec, vec::Vec};

use prost::Message;
use sealstore_authority::{KeyHeader, PublicKey};
use sealstore_proto::{
    internal::{ObjectKind, StoredHeader},
    v1,
};

use crate::{
    Core,
    access::Policy,
    directory::Places,
    keys::{Keys, keyring::Keyring},
    log::Cursor,
    store::Store,
    wire::{Parser, Writer},
};
pub use crate::{container::fuzzing::frame, log::fuzzing::shelf_record, recipe::fuzzing::node};

/// A real store, for its keys and for valid inputs.
pub struct Opened(pub(crate) Arc<Store>);

impl Opened {
    /// The store of an open core.
    pub fn of(core: &Core) -> Self {
        Self(core.instance.get().unwrap().custody.store().unwrap())
    }

    /// A valid input for [`stored_keys`].
    pub fn stored_keys(&self) -> Vec<Vec<u8>> {
        let id = self.0.host.newest(ObjectKind::KeyHeader, 1).unwrap().remove(0);
        let header = self.0.host.read_whole(ObjectKind::KeyHeader, id).unwrap().payload;
        vec![header.into(), self.0.keys().keyring.encoded().into()]
    }
}

/// A key header as it is stored, and its keyring.
pub fn stored_keys(header: &[u8], keyring: &[u8]) -> bool {
    Cursor::decode(header);
    let header = StoredHeader::decode(header).ok().and_then(|it| KeyHeader::verify(it.header).ok());
    let keyring = Keyring::decode(keyring.to_vec()).ok();
    header.zip(keyring).is_some_and(|(header, keyring)| Keys::new(header, keyring).is_ok())
}

/// The body of a policy. No identity in it may act for another's tenant.
pub fn policy(body: &[u8]) -> Option<v1::Policy> {
    let policy =
        Policy::parse(v1::Signed { body: body.to_vec().into(), signatures: vec![] }).ok()?;
    assert!(policy.check_follows(&policy).is_err());
    for identity in &policy.body.identities {
        let key = PublicKey::try_from(&identity.key[..]).unwrap();
        for tenant in &policy.body.tenants {
            let access = policy.identity_access(&key, &tenant.name);
            assert_eq!(access.is_ok(), identity.tenant == tenant.id);
        }
    }
    Some(policy.body)
}

/// A segment record, after the segment's id.
pub fn segment_record(bytes: &[u8]) -> bool {
    Places::parse(&mut Parser::new(bytes)).map(|places| written(&places)).is_ok()
}

/// Encodes `places`, which must read back.
pub(crate) fn written(places: &Places) -> Vec<u8> {
    let mut out = Writer::default();
    places.write(&mut out);
    let bytes = out.finish();
    assert_eq!(Places::parse(&mut Parser::new(&bytes)).as_ref(), Ok(places));
    bytes
}
