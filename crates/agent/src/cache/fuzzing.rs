//! See [`crate::fuzzing`].
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use std::io::Write;

use sealstore_client::SnapshotId;

use super::record::{CacheHeader, RECORD_BYTES};
use super::{CacheReader, Record, RecordKind, key_of};

/// Reads a cache file, after correcting its checksum so that the fuzzer gets past that.
pub fn cache_file(bytes: &[u8]) -> bool {
    let Some((header, body)) = bytes.split_first_chunk() else { return false };
    let Some(mut header) = CacheHeader::decode(header) else { return false };
    let records = body.as_chunks::<RECORD_BYTES>().0;
    let records = &records[..header.records.min(records.len() as u64) as usize];
    let mut hasher = blake3::Hasher::new();
    hasher.update(records.as_flattened());
    header.checksum = header.expected_checksum(hasher);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[&header.encode(), body].concat()).unwrap();
    // Allow so few samples that even a small file is sampled.
    let Some(mut reader) = CacheReader::load(file, header, 8) else { return false };
    for wanted in records.iter().rev().map(Record::decode) {
        assert_eq!(Record::decode(&wanted.encode()), wanted);
        if let Some((number, found)) = reader.find(&wanted.key, wanted.kind) {
            assert_eq!((found.key, found.kind), (wanted.key, wanted.kind));
            assert_eq!(found, Record::decode(&records[number as usize]));
        }
    }
    assert!(reader.record(header.records).is_err());
    true
}

/// A valid cache file.
pub fn sample_cache_file() -> Vec<u8> {
    let snapshot = SnapshotId::from_bytes([1; 16]);
    let header = CacheHeader { snapshot, records: 12, complete: true, checksum: [0; 32] };
    let record = |number: u8| {
        let kind =
            [RecordKind::Member, RecordKind::Chunk, RecordKind::Files][usize::from(number % 3)];
        Record { key: key_of(blake3::hash(&[number])), kind, offset: 2, len: 100 }.encode()
    };
    header.encode().into_iter().chain((0..12).flat_map(record)).collect()
}
