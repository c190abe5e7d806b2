//! Identity files and owner key files, and the keys and certificates in them.

use std::fs;

use sealstore_authority::{SigningKey, certificate};
use sealstore_client::{Identity, OwnerKey, fuzzing};
use tempfile::{NamedTempFile, TempDir};

use crate::{
    Parser,
    input::{Seed, piece},
    site::TEMPLATE,
};

const OWNER_KEY: &str = "SEALSTORE OWNER KEY";

/// Each kind of file as text, and as its lines and the bytes that its PEM blocks encode.
pub const PARSERS: &[Parser] = &[
    Parser { run: |it| identity(it[0]), seeds: || vec![vec![identity_file(&TEMPLATE.identity)]] },
    Parser { run: |it| owner_key(it[0]), seeds: || vec![vec![owner_file(&TEMPLATE.owner)]] },
    Parser { run: identity_blocks, seeds: || taken_apart(identity_file(&TEMPLATE.identity)) },
    Parser {
        run: |it| owner_key(&put_together(it, &[OWNER_KEY])),
        seeds: || taken_apart(owner_file(&TEMPLATE.owner)),
    },
];

fn identity(file: &[u8]) -> bool {
    let Ok(identity) = Identity::load(stored(file)) else { return false };
    let again = Identity::load(stored(&identity_file(&identity))).unwrap();
    assert!(fuzzing::pins(&again) == fuzzing::pins(&identity));
    true
}

fn identity_blocks(pieces: &[&[u8]]) -> bool {
    let key = SigningKey::from_pkcs8(piece(pieces, 1)).map(|key| key.public());
    // This is how the core reads a stranger's certificate.
    let certified = certificate::public_key(&piece(pieces, 2).into());
    let file = put_together(pieces, &["PRIVATE KEY", "CERTIFICATE", "CERTIFICATE"]);
    identity(&file) && key == certified
}

/// With no passphrase, since each try of one would take most of a second.
fn owner_key(file: &[u8]) -> bool {
    let Ok(key) = OwnerKey::load(stored(file), None) else { return false };
    let again = OwnerKey::load(stored(&owner_file(&key)), None).unwrap();
    assert!(again.public_key() == key.public_key());
    true
}

fn stored(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn identity_file(identity: &Identity) -> Vec<u8> {
    let folder = TempDir::new().unwrap();
    identity.save(folder.path().join("file")).unwrap();
    fs::read(folder.path().join("file")).unwrap()
}

fn owner_file(key: &OwnerKey) -> Vec<u8> {
    let folder = TempDir::new().unwrap();
    key.save(folder.path().join("file"), None).unwrap();
    fs::read(folder.path().join("file")).unwrap()
}

fn taken_apart(file: Vec<u8>) -> Vec<Seed> {
    let lines = str::from_utf8(&file).unwrap().split("-----").next().unwrap().into();
    let blocks = pem::parse_many(&file).unwrap().into_iter().map(pem::Pem::into_contents);
    vec![[lines].into_iter().chain(blocks).collect()]
}

fn put_together(pieces: &[&[u8]], labels: &[&str]) -> Vec<u8> {
    let blocks = labels.iter().zip(&pieces[1..]).map(|(label, bytes)| pem::Pem::new(label, *bytes));
    [pieces[0], pem::encode_many(&blocks.collect::<Vec<_>>()).as_bytes()].concat()
}
