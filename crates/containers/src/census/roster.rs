//! The roster: the containers that were in force at one log entry. It is a cache, and is read and
//! written as a stream, since a large store's does not fit in memory.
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
    ObjectId,
    encoding::CHECKSUM_BYTES,
    environment::{FileSystem, OpenMode, Sequential},
    outline::Link,
};

const FILE: &str = "roster";
/// It has one name, so that a crash leaves no more than one.
const UNFINISHED_FILE: &str = "roster.new";
const HEAD_BYTES: u64 = 40;
const MEMBER_BYTES: u64 = 17;

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) id: ObjectId,
    /// What has been noted of it, and so need not be again.
    pub(super) presence: Presence,
}

/// How much of a container's file there is, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Whole = 0,
    Short = 1,
    Gone = 2,
}

pub(super) struct Roster {
    pub(super) entry: u64,
    pub(super) digest: Digest,
    pub(super) members: u64,
    /// What [`Roster::take`] will give.
    pub(super) next: Option<Member>,
    rest: io::Take<BufReader<Sequential>>,
}

impl Roster {
    /// Nothing, unless the file is there and sound.
    pub(super) fn open(files: &dyn FileSystem, index: &Path) -> Option<Self> {
        let file = files.open(&index.join(FILE), OpenMode::Read).ok()?;
        let length = file.metadata().ok()?.length.checked_sub(CHECKSUM_BYTES as u64)?;
        let mut file = BufReader::new(Sequential::new(file));
        let mut hasher = crc32fast::Hasher::new();
        let mut content = file.by_ref().take(length);
        while let bytes @ [_, ..] = content.fill_buf().ok()? {
            hasher.update(bytes);
            let count = bytes.len();
            content.consume(count);
        }
        (read(&mut file).ok()? == hasher.finalize().to_le_bytes()).then_some(())?;
        let mut rest = BufReader::new(file.into_inner().rewound()).take(length);
        let mut roster = Self {
            entry: u64::from_le_bytes(read(&mut rest).ok()?),
            digest: read::<32>(&mut rest).ok()?.into(),
            members: (length - HEAD_BYTES) / MEMBER_BYTES,
            next: None,
            rest,
        };
        roster.take().ok().map(|_| roster)
    }

    pub(super) fn take(&mut self) -> io::Result<Option<Member>> {
        let mut following = None;
        if self.rest.limit() > 0 {
            let [id @ .., presence] = read::<17>(&mut self.rest)?;
            let id = ObjectId(u128::from_be_bytes(id));
            let presence = match presence {
                0 => Presence::Whole,
                1 => Presence::Short,
                _ => Presence::Gone,
            };
            following = Some(Member { id, presence });
        }
        Ok(std::mem::replace(&mut self.next, following))
    }
}

fn read<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).map(|()| bytes)
}

/// Dropping it leaves the roster as it was.
pub(super) struct RosterWriter {
    files: Arc<dyn FileSystem>,
    file: BufWriter<Sequential>,
    hasher: crc32fast::Hasher,
    index: PathBuf,
    is_finished: bool,
}

impl RosterWriter {
    pub(super) fn new(files: Arc<dyn FileSystem>, index: &Path, last: &Link) -> io::Result<Self> {
        let file = Sequential::new(files.open(&index.join(UNFINISHED_FILE), OpenMode::Truncate)?);
        let (file, hasher) = (BufWriter::new(file), crc32fast::Hasher::new());
        let mut writer = Self { files, file, hasher, index: index.into(), is_finished: false };
        writer.write(&last.number.to_le_bytes())?;
        writer.write(last.digest.as_bytes()).map(|()| writer)
    }

    pub(super) fn push(&mut self, member: Member) -> io::Result<()> {
        self.write(&member.id.0.to_be_bytes())?;
        self.write(&[member.presence as u8])
    }

    /// Nothing is synced: a roster that fails its checksum is made anew from the log.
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

impl Drop for RosterWriter {
    fn drop(&mut self) {
        if !self.is_finished {
            self.files.remove_file(&self.index.join(UNFINISHED_FILE)).ok();
        }
    }
}
