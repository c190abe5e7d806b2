//! A store's keys: the keyring, all that is derived from it, sealing it to the machine, its escrow
//! in the key header, and the key service of a client-encrypted store.
//!
//! It never reads the log or a chunk, and never hands a key to the host, except the two keys of the
//! outer TLS. Read `sealstore-log` next.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod cipher;
mod keyring;
mod keys;
mod proposal;
pub mod sealing;
mod service;
mod service_secrets;
mod stored_header;
mod warrants;

pub use self::{
    cipher::Cipher,
    keyring::Keyring,
    keys::{Keys, Token},
    proposal::ProposedHeader,
    service::{KeyService, SecretHolder, session::KeySession},
    service_secrets::{ServiceSecrets, global_secret, renewal_secret},
    stored_header::newest_header,
};
