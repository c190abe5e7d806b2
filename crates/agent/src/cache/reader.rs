//! Looks keys up in one cache file, in bounded memory.
//!
//! A hash table holds every key of a small file, and a sample of a large one's. A hit loads the
//! records around it, because the data after a match usually matches the records after it. The idea
//! is from "Sparse Indexing: Large Scale, Inline Deduplication Using Sampling and Locality".

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use sealstore_client::SnapshotId;

use super::record::{CacheHeader, CacheKey, HEADER_BYTES, RECORD_BYTES, Record, RecordKind};

const PAGE_RECORDS: u64 = 256;
/// The pages in memory are dropped when there are this many.
const MAX_PAGES: usize = 256;
const MAX_PROBES: usize = 64;
/// A file of this many chunks is in the table whether or not it is sampled.
const LARGE_FILE_RECORDS: u64 = 64;
/// A slot holds a record's number plus one in these bits, and part of its key in the rest.
const NUMBER_BITS: u64 = (1 << 40) - 1;

/// The verified cache file of one earlier snapshot.
pub(crate) struct CacheReader {
    pub snapshot: SnapshotId,
    /// It is of a committed snapshot, and has the versions of that snapshot's files.
    pub has_versions: bool,
    file: File,
    records: u64,
    table: Vec<u64>,
    /// A key is sampled if it has none of these bits.
    sample_mask: u32,
    pages: HashMap<u64, Vec<Record>>,
    /// The keys of `pages`, when the table is only a sample.
    nearby: HashMap<CacheKey, u64>,
    /// The record after the last hit.
    expected: u64,
}

impl CacheReader {
    /// This is enough for every chunk of 32 GiB, in a table of at most 32 MiB.
    pub(super) const MAX_SAMPLES: u64 = 1 << 21;

    /// Reads the file once, to verify and to index it.
    pub(super) fn load(file: File, header: CacheHeader, max_samples: u64) -> Option<Self> {
        let records = header.records;
        if records >= NUMBER_BITS || file.metadata().ok()?.len() < position(records) {
            return None;
        }
        let mut reader = Self {
            snapshot: header.snapshot,
            has_versions: false,
            file,
            records,
            table: vec![0; (2 * records.clamp(1, max_samples)).next_power_of_two() as usize],
            sample_mask: (records.div_ceil(max_samples).next_power_of_two() - 1) as u32,
            pages: HashMap::new(),
            nearby: HashMap::new(),
            expected: 0,
        };
        let mut hasher = blake3::Hasher::new();
        for first in (0..records).step_by(1 << 13) {
            let bytes = reader.read(first, 1 << 13).ok()?;
            hasher.update(&bytes);
            for (number, bytes) in (first..).zip(bytes.as_chunks().0) {
                let record = Record::decode(bytes);
                reader.has_versions |= header.complete && record.kind == RecordKind::Version;
                reader.index(number, &record);
            }
        }
        (header.expected_checksum(hasher) == header.checksum).then_some(reader)
    }

    /// The record with this key and role, and its number.
    pub(crate) fn find(&mut self, key: &CacheKey, kind: RecordKind) -> Option<(u64, Record)> {
        let check = |this: &mut Self, number: u64| {
            let record = this.record(number).ok()?;
            (record.key == *key && record.kind == kind).then_some((number, record))
        };
        // Trying the expected record first keeps a run of equal chunks one range.
        let found = check(self, self.expected)
            .or_else(|| self.nearby.get(key).copied().and_then(|number| check(self, number)))
            .or_else(|| self.look_up(key).and_then(|number| check(self, number)))?;
        self.expected = found.0 + 1;
        if self.sample_mask != 0 {
            let _ = self.record(self.expected + PAGE_RECORDS);
        }
        Some(found)
    }

    /// The record after the last one that was found, if that is a chunk's.
    pub(crate) fn expected_chunk(&mut self) -> Option<Record> {
        self.record(self.expected).ok().filter(|record| record.kind == RecordKind::Chunk)
    }

    pub(crate) fn record(&mut self, number: u64) -> io::Result<Record> {
        let page = number / PAGE_RECORDS;
        if number < self.records && !self.pages.contains_key(&page) {
            self.load_page(page)?;
        }
        let record =
            self.pages.get(&page).and_then(|page| page.get((number % PAGE_RECORDS) as usize));
        record.copied().ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    fn load_page(&mut self, page: u64) -> io::Result<()> {
        if self.pages.len() == MAX_PAGES {
            self.pages.clear();
            self.nearby.clear();
        }
        let first = page * PAGE_RECORDS;
        let bytes = self.read(first, PAGE_RECORDS)?;
        let records: Vec<Record> = bytes.as_chunks().0.iter().map(Record::decode).collect();
        if self.sample_mask != 0 {
            let numbered = records.iter().zip(first..);
            let findable = numbered.filter(|(record, _)| record.kind != RecordKind::Member);
            self.nearby.extend(findable.map(|(record, number)| (record.key, number)));
        }
        self.pages.insert(page, records);
        Ok(())
    }

    fn read(&self, first: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.records - first) as usize * RECORD_BYTES];
        self.file.read_exact_at(&mut bytes, position(first))?;
        Ok(bytes)
    }

    fn index(&mut self, number: u64, record: &Record) {
        let sample = u32::from_le_bytes(std::array::from_fn(|index| record.key[16 + index]));
        let wanted = match record.kind {
            RecordKind::Member => false,
            RecordKind::Files if record.offset >= LARGE_FILE_RECORDS => true,
            _ => sample & self.sample_mask == 0,
        };
        if let Some((slot, tag)) = wanted.then(|| self.slot(&record.key)).flatten()
            && self.table[slot] == 0
        {
            self.table[slot] = tag | (number + 1);
        }
    }

    fn look_up(&self, key: &CacheKey) -> Option<u64> {
        (self.table[self.slot(key)?.0] & NUMBER_BITS).checked_sub(1)
    }

    /// The slot that has the key or is free for it, and the key's tag.
    fn slot(&self, key: &CacheKey) -> Option<(usize, u64)> {
        let hash = u64::from_le_bytes(std::array::from_fn(|index| key[index]));
        let tag = hash & !NUMBER_BITS;
        let slots = (0..MAX_PROBES).map(|probe| (hash as usize).wrapping_add(probe));
        slots
            .map(|slot| slot & (self.table.len() - 1))
            .find(|&slot| self.table[slot] == 0 || self.table[slot] & !NUMBER_BITS == tag)
            .map(|slot| (slot, tag))
    }
}

fn position(record: u64) -> u64 {
    HEADER_BYTES as u64 + record * RECORD_BYTES as u64
}
