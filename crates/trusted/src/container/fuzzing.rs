//! See [`crate::fuzzing`].
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::{vec, vec::Vec};

use sealstore_proto::internal::{ObjectKind, Part};

use super::{Codec, Codecs, TABLE_PART, read_table, table};
use crate::{fuzzing::Opened, ids::ObjectId, keys::Generation};

impl Opened {
    /// A chunk table. Each chunk must lie within its frame.
    pub fn table(&self, bytes: &[u8]) -> bool {
        let Ok(frames) = table::decode(bytes) else { return false };
        assert_eq!(table::decode(&table::encode(&frames)), Ok(frames));
        let (keys, id, salt) = (self.0.keys(), ObjectId([0; 16]), vec![0; 32]);
        let cipher = keys.cipher(ObjectKind::Container, id, keys.newest(), &salt).unwrap();
        let payload = cipher.seal(TABLE_PART, bytes.to_vec()).unwrap();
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
        let ids = self.0.host.newest(ObjectKind::Container, 16).unwrap();
        let open = |(tail, id): (Part, &ObjectId)| {
            let (keys, generation) = (self.0.keys(), Generation(tail.key_generation));
            let cipher = keys.cipher(ObjectKind::Container, *id, generation, &tail.salt).unwrap();
            cipher.open(TABLE_PART, &tail.payload).unwrap().into()
        };
        self.0.host.read_tables(&ids).unwrap().into_iter().zip(&ids).map(open).collect()
    }

    /// `plain` as a valid frame under each codec: its codec, its bytes and its length.
    pub fn frames(&self, plain: &[u8]) -> Vec<Vec<Vec<u8>>> {
        let pack = |codec| {
            let (codec, packed) = self.0.codecs.compress(codec, 1, plain.to_vec().into()).unwrap();
            vec![vec![codec as u8], packed.into(), (plain.len() as u16).to_le_bytes().into()]
        };
        [Codec::None, Codec::Lz4, Codec::Zstd].map(pack).into()
    }
}

/// A frame that should hold `length` bytes.
pub fn frame(codec: u8, packed: &[u8], length: u16) -> bool {
    static CODECS: spin::Once<Codecs> = spin::Once::new();
    let (codecs, length) = (CODECS.call_once(Codecs::default), usize::from(length));
    let Ok(codec) = Codec::from_number(codec) else { return false };
    let Ok(plain) = codecs.decompress(codec, packed.to_vec().into(), length) else { return false };
    assert_eq!(plain.len(), length);
    let (codec, packed) = codecs.compress(codec, 1, plain.clone()).unwrap();
    assert_eq!(codecs.decompress(codec, packed, length), Ok(plain));
    true
}
