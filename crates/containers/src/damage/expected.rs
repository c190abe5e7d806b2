//! The list of the containers that the log named as of one entry. It saves the next inventory from
//! reading the whole log. It is read and written as a stream, since it may not fit in memory.
//!
//! The file is the entry's number (8) and digest (32), then from the greatest id down each
//! container's id (16) and its [`Presence`] (1), and then a checksum.

use std::{
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use sealstore_authority::Digest;

use crate::{
    LogSummary, ObjectId,
    encoding::CHECKSUM_BYTES,
    environment::{FileSystem, OpenMode, Sequential},
};

const FILE: &str = "roster";
/// The name is fixed, so that crashes cannot leave more than one such file.
const UNFINISHED_FILE: &str = "roster.new";
const HEAD_BYTES: u64 = 40;
const RECORD_BYTES: u64 = 17;

#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub(super) id: ObjectId,
    /// The state in which it has already been reported, so that it is not reported again.
    pub(super) presence: Presence,
}

/// How much of a container's file there is, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Whole = 0,
    Short = 1,
    Gone = 2,
}

pub(super) struct ExpectedList {
    pub(super) entry: u64,
    pub(super) digest: Digest,
    pub(super) count: u64,
    /// What [`ExpectedList::take`] will give.
    pub(super) next: Option<Expected>,
    rest: io::Take<BufReader<Sequential>>,
}

impl ExpectedList {
    /// Opens the list, unless its file is missing or damaged.
    pub(super) fn open(files: &dyn FileSystem, index: &Path) -> Option<Self> {
        let file = files.open(&index.join(FILE), OpenMode::Read).ok()?;
        let length = file.metadata().ok()?.length.checked_sub(CHECKSUM_BYTES as u64)?;
        let mut file = BufReader::new(Sequential::new(file));
        let mut hasher = crc32fast::Hasher::new();
        let mut content = file.by_ref().take(length);
        while let bytes @ [_, ..] = content.fill_buf().ok()? {
            hasher.update(bytes);
            let length = bytes.len();
            content.consume(length);
        }
        (read(&mut file).ok()? == hasher.finalize().to_le_bytes()).then_some(())?;
        let mut rest = BufReader::new(file.into_inner().rewound()).take(length);
        let mut list = Self {
            entry: u64::from_le_bytes(read(&mut rest).ok()?),
            digest: read::<32>(&mut rest).ok()?.into(),
            count: (length - HEAD_BYTES) / RECORD_BYTES,
            next: None,
            rest,
        };
        list.take().ok().map(|_| list)
    }

    pub(super) fn take(&mut self) -> io::Result<Option<Expected>> {
        let mut following = None;
        if self.rest.limit() > 0 {
            let [id @ .., presence] = read::<17>(&mut self.rest)?;
            let id = ObjectId(u128::from_be_bytes(id));
            let presence = match presence {
                0 => Presence::Whole,
                1 => Presence::Short,
                _ => Presence::Gone,
            };
            following = Some(Expected { id, presence });
        }
        Ok(std::mem::replace(&mut self.next, following))
    }
}

fn read<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

/// Writes a new list. Dropping it before it is finished leaves the old list in place.
pub(super) struct ExpectedWriter {
    files: Arc<dyn FileSystem>,
    file: BufWriter<Sequential>,
    hasher: crc32fast::Hasher,
    index: PathBuf,
    is_finished: bool,
}

impl ExpectedWriter {
    pub(super) fn new(
        files: Arc<dyn FileSystem>,
        index: &Path,
        last: &LogSummary,
    ) -> io::Result<Self> {
        let file = Sequential::new(files.open(&index.join(UNFINISHED_FILE), OpenMode::Truncate)?);
        let (file, hasher) = (BufWriter::new(file), crc32fast::Hasher::new());
        let mut writer = Self { files, file, hasher, index: index.into(), is_finished: false };
        writer.write(&last.number.to_le_bytes())?;
        writer.write(last.digest.as_bytes()).map(|()| writer)
    }

    pub(super) fn push(&mut self, container: Expected) -> io::Result<()> {
        self.write(&container.id.0.to_be_bytes())?;
        self.write(&[container.presence as u8])
    }

    /// Nothing is synced: a list that fails its checksum is made anew from the log.
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.file.write_all(&self.hasher.clone().finalize().to_le_bytes())?;
        self.file.flush()?;
        self.files.rename(&self.index.join(UNFINISHED_FILE), &self.index.join(FILE))?;
        self.is_finished = true;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }
}

impl Drop for ExpectedWriter {
    fn drop(&mut self) {
        if !self.is_finished {
            self.files.remove_file(&self.index.join(UNFINISHED_FILE)).ok();
        }
    }
}
