//! The ways in for the fuzz targets, which bring plaintext. It is in no other build.
//!
//! Each function that takes bytes panics if a rule is broken, and returns whether they were valid.
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::{sync::Arc, vec, vec::Vec};

use prost::Message;
use sealstore_format::{
    Codec, Generation, Link, Node, ObjectId, TABLE_PART, decode_table, encode_table,
};
use sealstore_proto::internal::{ListRecord, ObjectKind, Part};
use sealstore_read::{read_node, read_table};

use crate::{dispatch::Core, store::Store};

/// A real store, for its keys and for valid inputs.
pub struct Opened(pub(crate) Arc<Store>);

impl Opened {
    /// The store of an open core.
    pub fn of(core: &Core) -> Self {
        Self(core.opened.get().unwrap().0.key_manager.store().unwrap())
    }

    /// A valid input for the parser of stored keys.
    pub fn stored_keys(&self) -> Vec<Vec<u8>> {
        let id = self.0.log.host.newest(ObjectKind::KeyHeader, 1).unwrap().remove(0);
        let header = self.0.log.host.read_whole(ObjectKind::KeyHeader, id).unwrap().payload;
        vec![header.into(), self.0.log.keys().keyring.encoded().into()]
    }

    /// A chunk table. Each chunk must lie within its frame.
    pub fn table(&self, bytes: &[u8]) -> bool {
        let Ok(frames) = decode_table(bytes) else { return false };
        assert_eq!(decode_table(&encode_table(&frames)), Ok(frames));
        let (keys, id, salt) = (self.0.log.keys(), ObjectId([0; 16]), vec![0; 32]);
        let cipher = keys.cipher(ObjectKind::Container, id, keys.newest(), &salt).unwrap();
        let payload = cipher.encrypt(TABLE_PART, bytes.to_vec()).unwrap();
        let key_generation = keys.newest().0;
        let tail = Part { key_generation, salt: salt.into(), payload, ..Default::default() };
        let Ok(records) = read_table(&keys, id, &tail) else { return false };
        for record in records {
            let frame = record.frame.place().unwrap();
            assert!(record.offset + record.row.encoded_length <= frame.length);
        }
        true
    }

    /// Valid chunk tables.
    pub fn tables(&self) -> Vec<Vec<u8>> {
        let ids = self.0.log.host.newest(ObjectKind::Container, 16).unwrap();
        let open = |(tail, id): (Part, &ObjectId)| {
            let (keys, generation) = (self.0.log.keys(), Generation(tail.key_generation));
            let cipher = keys.cipher(ObjectKind::Container, *id, generation, &tail.salt).unwrap();
            cipher.decrypt(TABLE_PART, &tail.payload).unwrap().into()
        };
        self.0.log.host.read_tables(&ids).unwrap().into_iter().zip(&ids).map(open).collect()
    }

    /// `plain` as a valid frame under each codec: its codec, its bytes and its length.
    pub fn frames(&self, plain: &[u8]) -> Vec<Vec<Vec<u8>>> {
        let pack = |codec| {
            let (codec, packed) =
                self.0.chunks.codecs.compress(codec, 1, plain.to_vec().into()).unwrap();
            vec![vec![codec as u8], packed.into(), (plain.len() as u16).to_le_bytes().into()]
        };
        [Codec::None, Codec::Lz4, Codec::Zstd].map(pack).into()
    }

    /// Valid nodes, each with its level.
    pub fn nodes(&self) -> Vec<Vec<Vec<u8>>> {
        let added = |record: Vec<u8>| ListRecord::decode(&record[..]).unwrap().added;
        let added = self.log().list_records().into_iter().filter_map(added);
        let children: Vec<_> = added.map(|added| Link::decode(&added.root).unwrap()).collect();
        let root = children.last().unwrap();
        let leaf =
            vec![read_node(self.0.chunks.reader(), root).unwrap().encode(), vec![root.level]];
        vec![leaf, vec![Node::Inner { children }.encode(), vec![1]]]
    }

    /// Its log.
    pub fn log(&self) -> sealstore_log::fuzzing::RealLog<'_> {
        sealstore_log::fuzzing::RealLog(&self.0.log)
    }
}
