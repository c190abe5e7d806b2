//! One request of the transmission phase, and what it does.

use bytes::{Buf, Bytes};
use sealstore_client::{Disk, Error, Extent};

use crate::{MAX_PAYLOAD_BYTES, Negotiated};

pub(crate) const REQUEST_BYTES: usize = 28;
const REQUEST_MAGIC: u32 = 0x2560_9513;

const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;

const FUA: u16 = 1;
/// This flag is accepted and ignored, because a deduplicating store reserves no room for any block.
const NO_HOLE: u16 = 1 << 1;
const DONT_FRAGMENT: u16 = 1 << 2;
const ONE_EXTENT: u16 = 1 << 3;
const FAST_ZERO: u16 = 1 << 4;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    flags: u16,
    command: u16,
    pub(crate) cookie: u64,
    pub(crate) offset: u64,
    length: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Errno {
    NotPermitted = 1,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
}

pub(crate) enum Outcome {
    Done,
    Content(Vec<Bytes>),
    Extents(Vec<Extent>),
}

impl Request {
    pub(crate) fn parse(mut bytes: &[u8]) -> Option<Self> {
        bytes.try_get_u32().ok().filter(|&magic| magic == REQUEST_MAGIC)?;
        Some(Self {
            flags: bytes.try_get_u16().ok()?,
            command: bytes.try_get_u16().ok()?,
            cookie: bytes.try_get_u64().ok()?,
            offset: bytes.try_get_u64().ok()?,
            length: bytes.try_get_u32().ok()?,
        })
    }

    pub(crate) fn is_disconnect(self) -> bool {
        self.command == DISCONNECT
    }

    /// The number of bytes that follow the request's header.
    pub(crate) fn payload_bytes(self) -> u32 {
        if self.command == WRITE { self.length } else { 0 }
    }

    /// The memory that it or its answer takes, once it has passed its check.
    pub(crate) fn memory_bytes(self) -> u32 {
        if matches!(self.command, READ | WRITE) { self.length } else { 0 }
    }

    pub(crate) fn check(self, disk: &Disk, negotiated: Negotiated) -> Result<(), Errno> {
        let allowed = match self.command {
            READ if negotiated.is_structured => DONT_FRAGMENT,
            READ | WRITE | FLUSH | TRIM => 0,
            WRITE_ZEROES => NO_HOLE | FAST_ZERO,
            BLOCK_STATUS if negotiated.has_context && self.length > 0 => ONE_EXTENT,
            _ => return Err(Errno::Invalid),
        };
        let end = self.offset.checked_add(self.length.into());
        let is_within = self.command == FLUSH || end.is_some_and(|end| end <= disk.volume().size);
        match self.command {
            _ if self.flags & !(allowed | FUA) != 0 => Err(Errno::Invalid),
            _ if self.memory_bytes() > MAX_PAYLOAD_BYTES => Err(Errno::Invalid),
            WRITE | TRIM | WRITE_ZEROES if disk.volume().damaged => Err(Errno::NotPermitted),
            WRITE | WRITE_ZEROES if !is_within => Err(Errno::NoSpace),
            _ if !is_within => Err(Errno::Invalid),
            _ => Ok(()),
        }
    }

    /// Carries out the request, which must have passed its check.
    pub(crate) async fn run(self, disk: &Disk, payload: Bytes) -> Result<Outcome, Error> {
        let range = self.offset..self.offset.saturating_add(self.length.into());
        match self.command {
            READ => return disk.read_parts(range).await.map(Outcome::Content),
            BLOCK_STATUS => {
                let mut extents = disk.extents(range).await?;
                extents.truncate(if self.flags & ONE_EXTENT == 0 { usize::MAX } else { 1 });
                return Ok(Outcome::Extents(extents));
            }
            WRITE => disk.write(self.offset, payload).await?,
            TRIM | WRITE_ZEROES => disk.discard(range).await?,
            _ => {}
        }
        if self.command == FLUSH || self.flags & FUA != 0 {
            disk.flush().await?;
        }
        Ok(Outcome::Done)
    }
}

impl From<&Error> for Errno {
    fn from(error: &Error) -> Self {
        match error {
            Error::DiskFull | Error::OverQuota => Self::NoSpace,
            _ => Self::Io,
        }
    }
}
