//! Leaves encrypted pages with the host, and takes back only the very bytes that it left.
//!
//! A page that is to outlast the run has two extents in the host's file, and goes to the one that
//! the last saved root does not lead to. So a crash leaves that root and all its pages as they were.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, Parser, Result, WireWriter, require};
use sealstore_keys::Token;
use sealstore_log::Log;
use sealstore_proto::internal::PayloadRange;

/// The error for a ledger that is not what the core left, or that does not fit the log.
pub(crate) const STALE: ErrorCode = ErrorCode::StaleCatalog;
/// The error for a count that would fall below zero, which only a fault of the core can cause.
pub(crate) const WRONG: ErrorCode = ErrorCode::Internal;

/// Pages are padded to a multiple of this, so that their lengths tell the host less.
const PADDED_TO: usize = 256;

#[derive(Clone, Copy, Default)]
struct Extent {
    offset: u64,
    capacity: u32,
}

/// Where the host has a page, and what must be in it.
#[derive(Clone, Copy, Default)]
pub(super) struct PagePlace {
    digest: [u8; 32],
    /// Its encrypted length; 0 if it is empty.
    length: u32,
    extent: Extent,
    other_extent: Extent,
    /// The number of the save that will first lead to `extent`.
    save: u32,
    /// The run that has left it last, by the number of that run's first save.
    run: u32,
    is_in_scratch: bool,
}

impl PagePlace {
    pub(super) fn write(&self, out: &mut WireWriter) {
        out.number(self.length);
        if self.length > 0 {
            out.bytes(&self.digest);
        }
        for extent in [self.extent, self.other_extent] {
            out.number(extent.offset);
            out.number(extent.capacity);
        }
        out.number(self.save);
        out.number(self.run);
        out.number(self.is_in_scratch);
    }

    pub(super) fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let length = parser.number(u32::MAX)?;
        let digest = if length > 0 { parser.bytes()? } else { [0; 32] };
        let mut next = || {
            Ok::<_, ErrorCode>(Extent {
                offset: parser.number(u64::MAX)?,
                capacity: parser.number(u32::MAX)?,
            })
        };
        let (extent, other_extent) = (next()?, next()?);
        let (save, run) = (parser.number(u32::MAX)?, parser.number(u32::MAX)?);
        Ok(Self { digest, length, extent, other_extent, save, run, is_in_scratch: parser.flag()? })
    }
}

/// Reads a page or the root. A read that fails is tried once more, and then the ledger is given up.
pub(super) fn read_ledger(log: &Log, page: Option<PayloadRange>) -> Result<Bytes> {
    log.host.read_ledger(page).or_else(|_| log.host.read_ledger(page)).or(Err(STALE))
}

/// The host's room for the pages of one ledger.
pub(crate) struct PageFile {
    log: Arc<Log>,
    /// Pages go to the file that outlasts the run, and not to the host's scratch space.
    keeps: AtomicBool,
    /// Where the next new extent begins.
    end: AtomicU64,
    /// The bytes of the pages that the file has.
    used: AtomicU64,
    /// The numbers of this run's first save and of its next.
    run: AtomicU32,
    next_save: AtomicU32,
}

impl PageFile {
    pub(super) fn new(log: &Arc<Log>, keeps: bool) -> Arc<Self> {
        let (log, keeps, end, used) = (log.clone(), keeps.into(), 0.into(), 0.into());
        Arc::new(Self { log, keeps, end, used, run: 1.into(), next_save: 1.into() })
    }

    /// Takes up the file that [`PageFile::describe`] has described.
    pub(super) fn restore(&self, root: &mut Parser<'_>) -> Result<()> {
        self.end.store(root.number(u64::MAX)?, SeqCst);
        self.used.store(root.number(u64::MAX)?, SeqCst);
        let next_save = root.number(u32::MAX - 1)? + 1;
        self.run.store(next_save, SeqCst);
        self.next_save.store(next_save, SeqCst);
        Ok(())
    }

    pub(super) fn describe(&self, root: &mut WireWriter) {
        root.number(self.end.load(SeqCst));
        root.number(self.used.load(SeqCst));
        root.number(self.next_save.load(SeqCst));
    }

    /// The bytes of the pages that the file has.
    pub(super) fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    /// Whether an earlier run has left the page at `place`.
    pub(super) fn is_earlier(&self, place: &PagePlace) -> bool {
        place.run != self.run.load(SeqCst)
    }

    pub(super) fn keeps(&self) -> bool {
        self.keeps.load(SeqCst)
    }

    pub(super) fn stop_keeping(&self) {
        self.keeps.store(false, SeqCst);
    }

    /// The page at `place`, unless it is empty.
    pub(super) fn read(&self, slot: u32, place: &PagePlace) -> Result<Option<Bytes>> {
        let range = PayloadRange { offset: place.extent.offset, length: place.length.into() };
        let encrypted = match (place.length, place.is_in_scratch) {
            (0, _) => return Ok(None),
            (_, true) => self.log.host.read_scratch(slot)?,
            (_, false) => read_ledger(&self.log, Some(range))?,
        };
        let error = if place.is_in_scratch { ErrorCode::Damaged } else { STALE };
        let page = self.log.keys().decrypt_token(Token::ScratchPage, &encrypted).or(Err(error))?;
        require(*Digest::of(&[&page]).as_bytes() == place.digest, error).map(|()| Some(page))
    }

    /// Leaves a page with the host, in its scratch space if the file will not take it.
    pub(super) fn evict(&self, slot: u32, place: &mut PagePlace, page: Vec<u8>) -> Result<()> {
        let Some((digest, encrypted)) = self.encrypt_if_changed(place, page)? else {
            return Ok(());
        };
        if self.keeps() && self.write(place, digest, encrypted.clone()).is_ok() {
            return Ok(());
        }
        self.stop_keeping();
        let length = encrypted.len() as u32;
        if length > 0 {
            self.log.host.write_scratch(slot, encrypted)?;
        }
        *place = PagePlace { digest, length, is_in_scratch: true, ..*place };
        Ok(())
    }

    /// Writes a page to the file, for the next save.
    pub(super) fn keep(&self, place: &mut PagePlace, page: Vec<u8>) -> Result<()> {
        let changed = self.encrypt_if_changed(place, page)?;
        changed.map_or(Ok(()), |(digest, encrypted)| self.write(place, digest, encrypted))
    }

    /// Has `root` take the place of the last one. All pages that it leads to must have been kept.
    pub(super) fn save(&self, root: &[u8]) -> Result<()> {
        let encrypted = self.log.keys().encrypt_token(&self.log.host, Token::LedgerRoot, root)?;
        self.log.host.save_ledger(encrypted)?;
        self.next_save.fetch_add(1, SeqCst);
        Ok(())
    }

    fn encrypt_if_changed(
        &self,
        place: &mut PagePlace,
        mut page: Vec<u8>,
    ) -> Result<Option<([u8; 32], Bytes)>> {
        place.run = self.run.load(SeqCst);
        if page.is_empty() {
            return Ok((place.length > 0).then(Default::default));
        }
        page.resize(page.len().next_multiple_of(PADDED_TO), 0);
        let digest = *Digest::of(&[&page]).as_bytes();
        let encrypt = || self.log.keys().encrypt_token(&self.log.host, Token::ScratchPage, &page);
        (digest != place.digest).then(|| Ok((digest, encrypt()?))).transpose()
    }

    fn write(&self, place: &mut PagePlace, digest: [u8; 32], encrypted: Bytes) -> Result<()> {
        let (save, length) = (self.next_save.load(SeqCst), encrypted.len() as u32);
        let (mut extent, other_extent) = match place.save == save {
            true => (place.extent, place.other_extent),
            false => (place.other_extent, place.extent),
        };
        if extent.capacity < length {
            // A page that grows leaves its old extent unused. Room to grow bounds that waste.
            let capacity = length.saturating_add(length / 2);
            extent = Extent { offset: self.end.fetch_add(capacity.into(), SeqCst), capacity };
        }
        // If this fails halfway, the same page must not pass for written already.
        place.digest = if place.save == save { [0; 32] } else { place.digest };
        if length > 0 {
            self.log.host.write_ledger(extent.offset, encrypted)?;
        }
        self.used.fetch_add(length.into(), SeqCst);
        self.used.fetch_sub(place.length.into(), SeqCst);
        *place = PagePlace {
            digest,
            length,
            extent,
            other_extent,
            save,
            is_in_scratch: false,
            ..*place
        };
        Ok(())
    }
}
