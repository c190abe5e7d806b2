//! The layout of a cache file: a header, then records of one size.

use sealstore_client::SnapshotId;

pub(super) const HEADER_BYTES: usize = 72;
pub(super) const RECORD_BYTES: usize = 32;
const MAGIC: [u8; 8] = *b"sealrng1";

/// The first 160 bits of a BLAKE3 hash.
pub(crate) type CacheKey = [u8; 20];

pub(crate) fn key_of(hash: blake3::Hash) -> CacheKey {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecordKind {
    /// A chunk: `key` hashes its bytes, and `offset` and `len` place it.
    Chunk,
    /// Likewise for a small file within the chunk of the next [`RecordKind::Chunk`] record.
    Member,
    /// `key` hashes the identity of one file, or of the small files that share a chunk. Their
    /// content is in the `offset` records that precede this one.
    Files,
    /// `key` hashes a file's path, `offset` its identity and content, and `len` holds its flags.
    Version,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub key: CacheKey,
    pub kind: RecordKind,
    pub offset: u64,
    /// The length, which must be under 2^24 because its top byte stores the kind.
    pub len: u32,
}

impl Record {
    pub(super) fn encode(&self) -> [u8; RECORD_BYTES] {
        let mut bytes = [0; RECORD_BYTES];
        bytes[..20].copy_from_slice(&self.key);
        bytes[20..28].copy_from_slice(&self.offset.to_le_bytes());
        bytes[28..].copy_from_slice(&self.len.to_le_bytes());
        bytes[31] = self.kind as u8;
        bytes
    }

    pub(super) fn decode(bytes: &[u8; RECORD_BYTES]) -> Self {
        Self {
            key: std::array::from_fn(|index| bytes[index]),
            offset: u64::from_le_bytes(std::array::from_fn(|index| bytes[20 + index])),
            len: u32::from_le_bytes([bytes[28], bytes[29], bytes[30], 0]),
            kind: match bytes[31] {
                0 => RecordKind::Chunk,
                1 => RecordKind::Member,
                2 => RecordKind::Files,
                _ => RecordKind::Version,
            },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct CacheHeader {
    pub snapshot: SnapshotId,
    pub records: u64,
    /// Whether the snapshot was committed, and is not just a checkpoint.
    pub complete: bool,
    pub checksum: [u8; 32],
}

impl CacheHeader {
    /// The checksum of this header's other fields and of the records that `hasher` has seen.
    pub(super) fn expected_checksum(&self, mut hasher: blake3::Hasher) -> [u8; 32] {
        hasher.update(&self.encode()[..HEADER_BYTES - 32]).finalize().into()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let records = self.records.to_le_bytes();
        let complete = u64::from(self.complete).to_le_bytes();
        [&MAGIC[..], &self.snapshot.to_bytes(), &records, &complete, &self.checksum].concat()
    }

    pub(super) fn decode(bytes: &[u8; HEADER_BYTES]) -> Option<Self> {
        let (snapshot, rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (records, rest) = rest.split_first_chunk()?;
        let (complete, checksum) = rest.split_first_chunk()?;
        Some(Self {
            snapshot: SnapshotId::from_bytes(*snapshot),
            records: u64::from_le_bytes(*records),
            complete: u64::from_le_bytes(*complete) != 0,
            checksum: checksum.try_into().ok()?,
        })
    }
}
