//! Turns bytes into the steps of an upload: each chunk is copied if the cache knows it, and
//! otherwise sent. The cache only helps to find the cuts sooner, so equal data gives equal chunks anywhere.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use sealstore_chunking::Chunker;

use super::blocks::{self, Block};
use super::parents::ParentSnapshots;
use super::steps::StepSender;
use crate::cache::{
    CacheCandidate, CacheFolder, CacheKey, CacheWriter, PendingHeader, Record, RecordKind, key_of,
};
use crate::entry::ContentDigest;
use crate::event::Reporter;
use crate::{Entry, ProblemKind, Report, Result};

const TICK: Duration = Duration::from_millis(100);
const SHORTEST_CHECKPOINT_GAP: Duration = Duration::from_secs(3);
const LONGEST_CHECKPOINT_GAP: Duration = Duration::from_secs(300);
/// Fewer new bytes than this are cheaper to send again than to checkpoint.
const WORTH_A_CHECKPOINT: u64 = 256 << 10;

/// Appends bytes to the snapshot, and writes the cache file that describes them.
pub(crate) struct Packer {
    pub reporter: Reporter,
    pub dry_run: bool,
    /// The hashes of the places in which a walk found data, which go into the commit.
    pub source_hashes: Option<Vec<u64>>,
    /// Whether a walk has been able to tell which files are new and which have changed.
    pub(super) is_compared: bool,
    steps: StepSender,
    pub(super) chunker: Chunker,
    /// The block that the last input has left, which saves clearing a new one.
    spare_block: Option<Block>,
    pub(super) parents: ParentSnapshots,
    cache_writer: Option<CacheWriter>,
    /// The snapshot's length so far.
    position: u64,
    records: u64,
    started: Instant,
    last_tick: Instant,
    /// When the last checkpoint was, and the count of new bytes then.
    last_checkpoint: (Instant, u64),
    checkpoint_bytes: u64,
}

pub(super) struct Packed {
    pub report: Report,
    pub manifest_size: u64,
    pub source_hashes: Option<Vec<u64>>,
    pub is_compared: bool,
    pub pending_header: Option<PendingHeader>,
}

/// One file's content in the snapshot.
pub(super) struct Appended {
    offset: u64,
    pub len: u64,
    digest: ContentDigest,
    /// Why the reader stopped early. What came before is in the snapshot all the same.
    pub failure: Option<io::Error>,
}

impl Appended {
    /// Points `entry` at this content.
    pub(super) fn place(&self, mut entry: Entry) -> Entry {
        if entry.size > 0 {
            (entry.content.offset, entry.content.digest) = (self.offset, self.digest);
        }
        entry
    }
}

/// Marks the first cache record of a file, or of the small files that share a chunk.
#[derive(Clone, Copy)]
pub(super) struct RecordMark(u64);

impl Packer {
    pub(super) fn new(steps: StepSender, reporter: Reporter, checkpoint_bytes: u64) -> Self {
        let now = Instant::now();
        Self {
            reporter,
            dry_run: false,
            source_hashes: None,
            is_compared: false,
            steps,
            chunker: Chunker::default(),
            spare_block: None,
            parents: ParentSnapshots::new(Vec::new()),
            cache_writer: None,
            position: 0,
            records: 0,
            started: now,
            last_tick: now,
            last_checkpoint: (now, 0),
            checkpoint_bytes,
        }
    }

    pub(super) fn use_cache(&mut self, folder: &CacheFolder, parents: Vec<CacheCandidate>) {
        self.parents = ParentSnapshots::new(parents);
        match folder.start_writer() {
            Ok(cache_writer) => self.cache_writer = Some(cache_writer),
            Err(cause) => {
                self.reporter.problem(folder.path(), ProblemKind::Notice, uncached(&cause))
            }
        }
    }

    pub(super) fn run(mut self, produce: impl FnOnce(&mut Self) -> Result<u64>) -> Result<Packed> {
        let manifest_size = produce(&mut self)?;
        self.steps.flush()?;
        let pending_header = self.pending_header();
        let (report, source_hashes) = (self.reporter.finish(), self.source_hashes);
        Ok(Packed {
            report,
            manifest_size,
            source_hashes,
            is_compared: self.is_compared,
            pending_header,
        })
    }

    /// Appends all that `input` gives, cut by content.
    pub(super) fn append(&mut self, mut input: impl Read) -> Result<Appended> {
        self.append_blocks(|mut block| {
            block.fill(&mut input);
            Ok(block)
        })
    }

    /// Like [`Packer::append`], for an input that is long enough to be worth a thread that reads it.
    pub(super) fn append_long(&mut self, input: impl Read + Send) -> Result<Appended> {
        blocks::read_ahead(input, |swap| self.append_blocks(swap))
    }

    /// Appends a file that has been cut already, into chunks of these lengths and keys.
    pub(super) fn append_chunks(
        &mut self,
        mut content: &[u8],
        chunks: &[(usize, CacheKey)],
    ) -> Result<Appended> {
        let (offset, len, mut keys) = (self.position, content.len() as u64, blake3::Hasher::new());
        for (len, key) in chunks {
            self.chunk(content.split_off(..*len).unwrap_or_default(), *key)?;
            keys.update(key);
        }
        self.count_read(len);
        Ok(Appended { offset, len, digest: digest(&keys), failure: None })
    }

    /// Appends small files as one chunk. None may be empty.
    pub(super) fn append_together(&mut self, files: &[&[u8]]) -> Result<Vec<Appended>> {
        let mut offset = self.position;
        let mut appended = Vec::with_capacity(files.len());
        for file in files {
            let key = key_of(sealstore_blake3::hash(file));
            let record = Record { key, kind: RecordKind::Member, offset, len: file.len() as u32 };
            self.record(&record);
            appended.push(member(&record));
            offset += file.len() as u64;
        }
        if !files.is_empty() {
            self.count_read(offset - self.position);
            let chunk = files.concat();
            self.chunk(&chunk, key_of(sealstore_blake3::hash(&chunk)))?;
        }
        Ok(appended)
    }

    /// Appends a node of the manifest, which starts a chunk.
    pub(super) fn append_node(&mut self, node: &[u8]) -> Result<()> {
        self.cut(node, true, &mut blake3::Hasher::new())?;
        self.tick()
    }

    pub(super) fn mark(&self) -> RecordMark {
        RecordMark(self.records)
    }

    /// Notes that what was appended since `mark` is the content of the files with this identity.
    pub(super) fn remember(&mut self, identity: CacheKey, mark: RecordMark) {
        let offset = self.records - mark.0;
        self.record(&Record { key: identity, kind: RecordKind::Files, offset, len: 0 });
    }

    /// The `identity` of some files, if an earlier snapshot has them.
    pub(super) fn known(&mut self, identity: CacheKey) -> Option<CacheKey> {
        self.parents.find(&identity, RecordKind::Files).map(|_| identity)
    }

    /// Appends the content of the files with this identity from an earlier snapshot, if one has it.
    pub(super) fn reuse(&mut self, identity: CacheKey) -> Result<Option<Vec<Appended>>> {
        let found = self.parents.find_to_copy(&identity, RecordKind::Files, &mut self.steps)?;
        let Some((parent, end, files)) = found else { return Ok(None) };
        let (mark, offset, mut keys) = (self.mark(), self.position, blake3::Hasher::new());
        let (mut members, mut member_offset) = (Vec::new(), offset);
        for number in end.saturating_sub(files.offset)..end {
            // What was copied before a failure stays in the snapshot, unused.
            let Ok(record) = self.parents.get(parent).record(number) else { return Ok(None) };
            if record.kind == RecordKind::Member {
                let record = Record { offset: member_offset, ..record };
                self.record(&record);
                members.push(member(&record));
                member_offset += u64::from(record.len);
            } else {
                keys.update(&record.key);
                self.copy(parent, &record)?;
                self.reporter.report.totals.bytes += u64::from(record.len);
            }
            if number % 4096 == 0 {
                self.tick()?;
            }
        }
        self.remember(identity, mark);
        if members.is_empty() {
            let len = self.position - offset;
            members.push(Appended { offset, len, digest: digest(&keys), failure: None });
        }
        Ok(Some(members))
    }

    /// Reports progress, notices that the backup was given up, and makes checkpoints. Call it often.
    pub(super) fn tick(&mut self) -> Result<()> {
        let now = Instant::now();
        let new_bytes = self.reporter.report.totals.bytes_new;
        let (then, unsaved) = (self.last_checkpoint.0, new_bytes - self.last_checkpoint.1);
        let gap =
            ((then - self.started) / 4).clamp(SHORTEST_CHECKPOINT_GAP, LONGEST_CHECKPOINT_GAP);
        let is_time = now - then >= gap && unsaved >= WORTH_A_CHECKPOINT;
        if is_time || unsaved >= self.checkpoint_bytes.max(1) {
            if let Some(pending_header) = self.pending_header() {
                self.steps.checkpoint(pending_header)?;
            }
            self.last_checkpoint = (Instant::now(), new_bytes);
        }
        if now - self.last_tick >= TICK {
            self.last_tick = now;
            self.reporter.progress();
            self.steps.flush()?;
        }
        Ok(())
    }

    /// Appends the blocks that `swap` gives, each in exchange for a used one.
    fn append_blocks(&mut self, mut swap: impl FnMut(Block) -> Result<Block>) -> Result<Appended> {
        let mut block = self.spare_block.take().unwrap_or_else(Block::new);
        let (offset, mut keys, mut unfinished) = (self.position, blake3::Hasher::new(), Vec::new());
        let failure = loop {
            block = swap(block)?;
            self.parents.note_wait(block.longest_wait);
            let at_end = match block.end.take() {
                Some(Err(cause)) => break Some(cause),
                end => end.is_some(),
            };
            let data = block.after(&unfinished);
            let used = self.cut(data, at_end, &mut keys)?;
            data[used..].clone_into(&mut unfinished);
            self.count_read(used as u64);
            self.tick()?;
            if at_end {
                break None;
            }
        };
        self.spare_block = Some(block);
        Ok(Appended { offset, len: self.position - offset, digest: digest(&keys), failure })
    }

    /// Appends the chunks of `data` whose ends are certain, and returns their length.
    fn cut(&mut self, data: &[u8], at_end: bool, keys: &mut blake3::Hasher) -> Result<usize> {
        let (mut rest, mut last) = (data, None);
        loop {
            // A run of one chunk, such as zeros, needs neither a scan nor a hash.
            let repeats = |&(chunk, _): &(&[u8], _)| {
                rest.starts_with(chunk) && self.chunker.may_cut_at(rest, chunk.len())
            };
            last = last.filter(repeats).or_else(|| self.first_chunk(rest, at_end));
            let Some((chunk, key)) = last else { return Ok(data.len() - rest.len()) };
            self.chunk(chunk, key)?;
            keys.update(&key);
            rest = &rest[chunk.len()..];
        }
    }

    /// The first chunk of `data` and its key, if its end is certain.
    ///
    /// Unchanged data has the chunks that it had before. So the likely chunk is hashed first, and if
    /// it is the same, it needs no scan for a cut. That is the idea of "RapidCDC: Leveraging Duplicate
    /// Locality to Accelerate Chunking in CDC-based Deduplication Systems".
    fn first_chunk<'a>(&mut self, data: &'a [u8], at_end: bool) -> Option<(&'a [u8], CacheKey)> {
        let hashed = |len: usize| (&data[..len], key_of(sealstore_blake3::hash(&data[..len])));
        let expected = self.parents.expected_chunk();
        let expected = expected.filter(|it| self.chunker.may_cut_at(data, it.len as usize));
        let guess = expected.map(|it| hashed(it.len as usize));
        if guess.zip(expected).is_some_and(|((_, key), expected)| key == expected.key) {
            return guess;
        }
        // After an edit in place the cut is mostly the same, so the hash is seldom wasted.
        let len = self.chunker.cuts(data, at_end).next()?;
        Some(guess.filter(|(chunk, _)| chunk.len() == len).unwrap_or_else(|| hashed(len)))
    }

    fn chunk(&mut self, chunk: &[u8], key: CacheKey) -> Result<()> {
        match self.parents.find_to_copy(&key, RecordKind::Chunk, &mut self.steps)? {
            Some((parent, _, record)) => self.copy(parent, &record)?,
            None => {
                self.steps.chunk(chunk)?;
                self.reporter.report.totals.bytes_new += chunk.len() as u64;
                self.advance(key, chunk.len() as u32);
            }
        }
        Ok(())
    }

    fn copy(&mut self, parent: usize, chunk: &Record) -> Result<()> {
        self.advance(chunk.key, chunk.len);
        let range = chunk.offset..chunk.offset.saturating_add(chunk.len.into());
        self.steps.copy(self.parents.get(parent).snapshot, range)
    }

    fn advance(&mut self, key: CacheKey, len: u32) {
        self.record(&Record { key, kind: RecordKind::Chunk, offset: self.position, len });
        self.position += u64::from(len);
    }

    pub(super) fn record(&mut self, record: &Record) {
        self.records += 1;
        if let Some(cache_writer) = &mut self.cache_writer {
            cache_writer.push(record);
        }
    }

    fn count_read(&mut self, bytes: u64) {
        self.reporter.report.totals.bytes += bytes;
        self.reporter.report.totals.bytes_read += bytes;
    }

    fn pending_header(&mut self) -> Option<PendingHeader> {
        let cache_writer = self.cache_writer.as_mut()?;
        let reason = match cache_writer.pending_header() {
            Ok(pending_header) => return Some(pending_header),
            Err(cause) => uncached(cause),
        };
        self.reporter.problem(cache_writer.path(), ProblemKind::Notice, reason);
        self.cache_writer = None;
        None
    }
}

fn uncached(cause: &io::Error) -> String {
    format!("the cache cannot be written, so the next backup will send more: {cause}")
}

fn member(record: &Record) -> Appended {
    let digest = digest(blake3::Hasher::new().update(&record.key));
    Appended { offset: record.offset, len: record.len.into(), digest, failure: None }
}

fn digest(keys: &blake3::Hasher) -> ContentDigest {
    let hash = keys.finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}
