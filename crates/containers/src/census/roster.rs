//! The roster: the containers that were in force at one log entry. It is a cache, and is read and
//! written as a stream, since a large store's does not fit in memory.
//!
//! The file is the entry's number (8) and digest (32), then from the greatest id down each
//! container's id (16) and its [`Presence`] (1), and then a checksum.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write},
    path::{Path, PathBuf},
};

use sealstore_authority::Digest;
use tempfile::NamedTempFile;

use crate::{ObjectId, encoding::CHECKSUM_BYTES, outline::Link};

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
    rest: io::Take<BufReader<File>>,
}

impl Roster {
    /// Nothing, unless the file is there and sound.
    pub(super) fn open(index: &Path) -> Option<Self> {
        let file = File::open(index.join(FILE)).ok()?;
        let length = file.metadata().ok()?.len().checked_sub(CHECKSUM_BYTES as u64)?;
        let mut file = BufReader::new(file);
        let mut hasher = crc32fast::Hasher::new();
        let mut content = file.by_ref().take(length);
        while let bytes @ [_, ..] = content.fill_buf().ok()? {
            hasher.update(bytes);
            let count = bytes.len();
            content.consume(count);
        }
        (read(&mut file).ok()? == hasher.finalize().to_le_bytes()).then_some(())?;
        file.rewind().ok()?;
        let mut rest = file.take(length);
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
    file: BufWriter<NamedTempFile>,
    hasher: crc32fast::Hasher,
    path: PathBuf,
}

impl RosterWriter {
    pub(super) fn new(index: &Path, last: &Link) -> io::Result<Self> {
        let file = tempfile::Builder::new()
            .prefix(UNFINISHED_FILE)
            .rand_bytes(0)
            .make_in(index, |path| File::create(path))?;
        let (file, hasher) = (BufWriter::new(file), crc32fast::Hasher::new());
        let mut writer = Self { file, hasher, path: index.join(FILE) };
        writer.write(&last.number.to_le_bytes())?;
        writer.write(last.digest.as_bytes()).map(|()| writer)
    }

    pub(super) fn push(&mut self, member: Member) -> io::Result<()> {
        self.write(&member.id.0.to_be_bytes())?;
        self.write(&[member.presence as u8])
    }

    /// Nothing is synced: a roster that fails its checksum is made anew from the log.
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.file.write_all(&self.hasher.finalize().to_le_bytes())?;
        self.file.into_inner()?.persist(self.path)?;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }
}
