//! A stack that keeps within one page of memory, by leaving the others with the host, encrypted.

use alloc::{sync::Arc, vec::Vec};
use core::mem;

use bytes::Bytes;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, Result, require};
use sealstore_keys::Token;
use sealstore_log::Log;

const PAGE_BYTES: usize = 1 << 20;
const MAX_PAGES: u32 = 1 << 24;

/// What a stack is for. Each has scratch slots of its own, above those of the paged maps.
#[derive(Clone, Copy)]
pub(crate) enum StackUse {
    Snapshots = 255,
    LaterRecords = 254,
    /// Each pass over the orphans takes them from one of these, and puts them on the other.
    Orphans = 253,
    SeenOrphans = 252,
}

/// A stack of byte strings.
pub(crate) struct Stack {
    log: Arc<Log>,
    first_slot: u32,
    /// The items on top, each followed by its length.
    top: Vec<u8>,
    /// The digest of each page that the host has, so that it cannot hand another back.
    digests: Vec<Digest>,
}

impl Stack {
    pub(crate) fn new(log: &Arc<Log>, purpose: StackUse) -> Self {
        let first_slot = purpose as u32 * MAX_PAGES;
        Self { log: log.clone(), first_slot, top: Vec::new(), digests: Vec::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.top.is_empty() && self.digests.is_empty()
    }

    pub(crate) fn push(&mut self, item: &[u8]) -> Result<()> {
        if self.top.len() >= PAGE_BYTES {
            require(self.digests.len() < MAX_PAGES as usize, ErrorCode::Internal)?;
            let (host, page) = (&self.log.host, mem::take(&mut self.top));
            let encrypted = self.log.keys().encrypt_token(host, Token::ScratchPage, &page)?;
            host.write_scratch(self.next_slot(), encrypted)?;
            self.digests.push(Digest::of(&[&page]));
        }
        self.top.extend_from_slice(item);
        self.top.extend_from_slice(&item.len().to_le_bytes());
        Ok(())
    }

    pub(crate) fn pop(&mut self) -> Result<Option<Bytes>> {
        if self.top.is_empty() {
            let Some(digest) = self.digests.pop() else { return Ok(None) };
            let encrypted = self.log.host.read_scratch(self.next_slot())?;
            let page = self.log.keys().decrypt_token(Token::ScratchPage, &encrypted)?;
            require(Digest::of(&[&page]) == digest, ErrorCode::Damaged)?;
            self.top = page.into();
        }
        let (rest, length) = self.top.split_last_chunk().ok_or(ErrorCode::Internal)?;
        let start = rest.len().saturating_sub(usize::from_le_bytes(*length));
        let item = Bytes::copy_from_slice(rest.get(start..).unwrap_or_default());
        self.top.truncate(start);
        Ok(Some(item))
    }

    fn next_slot(&self) -> u32 {
        self.first_slot + self.digests.len() as u32
    }
}
