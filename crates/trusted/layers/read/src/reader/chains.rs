//! Follows deltas down to whole chunks.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use sealstore_format::{ChunkId, ErrorCode, Fingerprint, MAX_DELTA_DEPTH, Result, Run, require};

use super::Reader;
use crate::frame::Record;

impl Reader<'_> {
    /// A chunk's bytes, checked against its fingerprint.
    pub fn verified(self, record: &Record) -> Result<Bytes> {
        let content = self.content(record, self.max_depth()).and_then(|content| {
            require(Fingerprint::of(&content) == record.row.fingerprint, ErrorCode::Damaged)?;
            Ok(content)
        });
        content.or_else(|error| self.heal(record, error))
    }

    /// Appends the bytes of all `records` to `out`, each checked against its fingerprint. That is
    /// quicker than [`Reader::verified`] for each, but it does not heal, or say which is damaged.
    /// After an error, `out` is as it was.
    pub(crate) fn append_verified(self, records: &[&Record], out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        let mut append = || {
            records.iter().try_for_each(|record| self.append(record, self.max_depth(), out))?;
            let mut rest = out.get(start..).unwrap_or_default();
            let chunks = records.iter().map(|record| rest.split_off(..record.row.length as usize));
            let chunks: Vec<_> = chunks.collect::<Option<_>>().ok_or(ErrorCode::Damaged)?;
            let expected = records.iter().map(|record| record.row.fingerprint);
            require(
                rest.is_empty() && expected.eq(Fingerprint::of_each(&chunks)),
                ErrorCode::Damaged,
            )
        };
        append().inspect_err(|_| out.truncate(start))
    }

    fn max_depth(self) -> u8 {
        // Upkeep does not count lost deltas, so they may lie on a chain that is full already.
        if self.heals { 2 * MAX_DELTA_DEPTH } else { MAX_DELTA_DEPTH }
    }

    /// The bytes of a chunk that failed with `error`, from a later backup that brought them again.
    fn heal(self, record: &Record, error: ErrorCode) -> Result<Bytes> {
        require(self.heals && error == ErrorCode::Damaged, error)?;
        let label = record.label();
        // A privacy scheme must count each look-up of such a chunk, and it would miss this one.
        require(!label.tags.hides_duplicates(), error)?;
        let duplicate = self.chunks.find_stored(&[label]).remove(&label);
        let duplicate = self.record(duplicate.filter(|&id| id != record.row.id).ok_or(error)?)?;
        require(duplicate.label() == label, error)?;
        Self { heals: false, ..self }.verified(&duplicate)
    }

    /// The present record of the chunk that `outdated` once described.
    pub fn again(self, outdated: &Record) -> Result<Arc<Record>> {
        let record = self.record(outdated.row.id)?;
        require(record.row.fingerprint == outdated.row.fingerprint, ErrorCode::Damaged)?;
        Ok(record)
    }

    /// A chunk's bytes, from authenticated frames. A decoded delta is kept for the next chunk that
    /// builds on it.
    pub fn base_content(self, record: &Record) -> Result<Bytes> {
        self.kept_content(record, MAX_DELTA_DEPTH)
    }

    fn kept_content(self, record: &Record, max_depth: u8) -> Result<Bytes> {
        let content = self.content(record, max_depth).or_else(|error| self.heal(record, error))?;
        if record.row.encoding.base().is_some() {
            let key = (record.frame.serial, record.offset);
            self.cache.chunks.insert(key, content.clone(), content.len());
        }
        Ok(content)
    }

    fn content(self, record: &Record, max_depth: u8) -> Result<Bytes> {
        let Some(base) = record.row.encoding.base() else { return self.encoded(record) };
        if let Some(content) = self.cache.chunks.get(&(record.frame.serial, record.offset)) {
            return Ok(content);
        }
        let mut content = Vec::with_capacity(record.row.length as usize);
        self.decode(record, base, max_depth, &mut content).map(|()| content.into())
    }

    /// Like [`Reader::content`], but decodes a delta straight into `out`.
    fn append(self, record: &Record, max_depth: u8, out: &mut Vec<u8>) -> Result<()> {
        let Some(base) = record.row.encoding.base() else {
            return self.encoded(record).map(|chunk| out.extend_from_slice(&chunk));
        };
        match self.cache.chunks.get(&(record.frame.serial, record.offset)) {
            Some(content) => out.extend_from_slice(&content),
            None => self.decode(record, base, max_depth, out)?,
        }
        Ok(())
    }

    fn decode(self, record: &Record, base: Run, max_depth: u8, out: &mut Vec<u8>) -> Result<()> {
        // This also ends any cycle.
        let below = max_depth.checked_sub(1).ok_or(ErrorCode::Damaged)?;
        let (keys, mut parts) = (self.chunks.log.keys(), Vec::new());
        for id in base.ids() {
            let part = self.record(id)?;
            let is_allowed = keys.may_build_on(record.frame.class.origin, part.frame.class.origin);
            require(is_allowed, ErrorCode::Damaged)?;
            parts.push(self.kept_content(&part, below)?);
        }
        let base: Vec<&[u8]> = parts.iter().map(Bytes::as_ref).collect();
        let length = record.row.length as usize;
        sealstore_delta::decode_from_parts(&base, &self.encoded(record)?, length, out)
            .map_err(|_| ErrorCode::Damaged)
    }

    /// `records` and all that they build on, fetching a level of tables at a time.
    pub fn with_bases(self, records: &[Arc<Record>]) -> Result<Vec<Arc<Record>>> {
        let mut seen: HashSet<ChunkId> = records.iter().map(|record| record.row.id).collect();
        let (mut all, mut level) = (Vec::new(), records.to_vec());
        for _ in 0..=MAX_DELTA_DEPTH {
            let runs: Vec<Run> =
                level.iter().filter_map(|record| record.row.encoding.base()).collect();
            all.append(&mut level);
            if runs.is_empty() {
                return Ok(all);
            }
            level = self.records(&runs)?;
            level.retain(|record| seen.insert(record.row.id));
        }
        Err(ErrorCode::Damaged)
    }
}

/// The chains beneath a few chunks, each followed once.
#[derive(Default)]
pub struct Chains(HashMap<ChunkId, (Arc<Record>, u8)>);

impl Chains {
    /// Forgets all chains.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The most deltas between `record` and whole chunks.
    pub fn depth(&mut self, reader: Reader<'_>, record: &Arc<Record>) -> Result<u8> {
        self.depth_within(reader, record, MAX_DELTA_DEPTH)
    }

    fn depth_within(&mut self, reader: Reader<'_>, record: &Arc<Record>, most: u8) -> Result<u8> {
        let mut depth = 0;
        for id in record.row.encoding.base().into_iter().flat_map(Run::ids) {
            let below = match (self.0.get(&id), most.checked_sub(1)) {
                (Some((_, known)), _) => *known,
                (None, Some(most)) => self.depth_within(reader, &reader.record(id)?, most)?,
                (None, None) => return Err(ErrorCode::Damaged),
            };
            depth = depth.max(below.saturating_add(1));
        }
        self.0.insert(record.row.id, (record.clone(), depth));
        Ok(depth)
    }

    /// `records`, whose depths have been asked for, and all that they build on.
    pub fn closure(&self, records: &[Arc<Record>]) -> Vec<Arc<Record>> {
        let (mut all, mut done) = (records.to_vec(), 0);
        while let Some(base) = all.get(done).map(|record| record.row.encoding.base()) {
            for (record, _) in base.into_iter().flat_map(Run::ids).filter_map(|id| self.0.get(&id))
            {
                if all.iter().all(|known| known.row.id != record.row.id) {
                    all.push(record.clone());
                }
            }
            done += 1;
        }
        all
    }
}
