//! Tells whether a local file has an entry's content, without fetching that.
//!
//! An entry's digest is a hash of the hashes of its chunks. So the local file is cut as a backup
//! would cut it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use sealstore_chunking::Chunker;

use crate::cache::key_of;
use crate::entry::ContentDigest;
use crate::{Entry, Kind};

/// A file is read in blocks of this size, which fit a processor's cache.
const BLOCK_BYTES: u64 = 512 << 10;

/// Compares local files with those of one snapshot. It is cheap to clone, for other threads.
#[derive(Clone)]
pub(crate) struct ContentCheck {
    /// The store's chunker, and the public one if that differs. An agent that does not know the
    /// store's secret cuts uses the latter.
    chunkers: Arc<[Chunker]>,
    /// Which of them cut this snapshot, once a file has shown that.
    proven: Arc<OnceLock<usize>>,
}

impl ContentCheck {
    pub(crate) fn new(chunker: Chunker) -> Self {
        let mut chunkers = vec![chunker, Chunker::default()];
        chunkers.dedup();
        Self { chunkers: chunkers.into(), proven: Arc::default() }
    }

    /// Whether the manifest says what the content of `entry` is. For a stream it does not.
    pub(crate) fn has_digest(entry: &Entry) -> bool {
        entry.content.digest != ContentDigest::default() || entry.stored_len() == 0
    }

    /// Whether reading the regular file `file` gives the content of `entry`. Its holes need not be
    /// in the same places. Returns `None` if only the content itself can tell, which is so for a
    /// stream of the same length. It moves the file's position.
    pub(crate) fn has_content(&self, file: &File, entry: &Entry) -> io::Result<Option<bool>> {
        if entry.kind != Kind::File || file.metadata()?.len() != entry.size {
            return Ok(Some(false));
        }
        self.has_content_while(file, entry, || true)
    }

    /// Like [`Self::has_content`], for a file that is known to have the right size. It fails as soon
    /// as `is_wanted` returns false.
    pub(crate) fn has_content_while(
        &self,
        file: &File,
        entry: &Entry,
        is_wanted: impl Fn() -> bool,
    ) -> io::Result<Option<bool>> {
        if !Self::has_digest(entry) {
            return Ok(None);
        }
        let read = |buffer: &mut [u8], offset| match is_wanted() {
            true => file.read_exact_at(buffer, offset),
            false => Err(io::ErrorKind::Interrupted.into()),
        };
        match self.compare(file, entry, &read) {
            // The file has shrunk meanwhile.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(Some(false)),
            compared => compared.map(Some),
        }
    }

    fn compare(&self, file: &File, entry: &Entry, read: &ReadAt<'_>) -> io::Result<bool> {
        for hole in &entry.content.holes {
            if !is_zeros(file, hole.clone(), read)? {
                return Ok(false);
            }
        }
        if entry.stored_len() == 0 {
            return Ok(true);
        }
        let candidates = self.proven.get().map_or(0..self.chunkers.len(), |&it| it..it + 1);
        for index in candidates {
            let chunker = &self.chunkers[index];
            let (digest, has_cut_by_content) = digest(entry, chunker, read)?;
            if digest == entry.content.digest {
                if has_cut_by_content {
                    self.proven.get_or_init(|| index);
                }
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Fills a buffer from an offset of the file.
type ReadAt<'a> = dyn Fn(&mut [u8], u64) -> io::Result<()> + 'a;

/// The digest of what the file has in the entry's extents. Also says whether any cut was one that
/// another chunker would hardly make.
fn digest(
    entry: &Entry,
    chunker: &Chunker,
    read: &ReadAt<'_>,
) -> io::Result<(ContentDigest, bool)> {
    let mut left = entry.stored_len();
    let mut buffer = vec![0; left.min(BLOCK_BYTES) as usize];
    let (mut keys, mut filled, mut own_cuts) = (blake3::Hasher::new(), 0, 0_u64);
    for mut extent in entry.extents() {
        while !extent.is_empty() {
            let len = (extent.end - extent.start).min((buffer.len() - filled) as u64);
            read(&mut buffer[filled..][..len as usize], extent.start)?;
            (extent.start, left, filled) = (extent.start + len, left - len, filled + len as usize);
            if filled == buffer.len() || left == 0 {
                let mut used = 0;
                for len in chunker.cuts(&buffer[..filled], left == 0) {
                    keys.update(&key_of(sealstore_blake3::hash(&buffer[used..][..len])));
                    own_cuts += u64::from(len < chunker.max_len());
                    used += len;
                }
                buffer.copy_within(used..filled, 0);
                filled -= used;
            }
        }
    }
    let hash = keys.finalize();
    // The end of the file is a cut for every chunker, and two may agree on one more by chance.
    Ok((std::array::from_fn(|index| hash.as_bytes()[index]), own_cuts > 3))
}

/// Whether `range` of the file reads as zeros. The file's own holes are not read.
fn is_zeros(file: &File, mut range: Range<u64>, read: &ReadAt<'_>) -> io::Result<bool> {
    let mut buffer = Vec::new();
    loop {
        range.start = match seek(file, SeekFrom::Data(range.start)) {
            Ok(data) => data.max(range.start),
            Err(Errno::NXIO) => range.end,
            Err(_) => range.start,
        };
        if range.is_empty() {
            return Ok(true);
        }
        buffer.resize((range.end - range.start).min(BLOCK_BYTES) as usize, 0);
        read(&mut buffer, range.start)?;
        if buffer.iter().fold(0, |any, byte| any | byte) != 0 {
            return Ok(false);
        }
        range.start += buffer.len() as u64;
    }
}
