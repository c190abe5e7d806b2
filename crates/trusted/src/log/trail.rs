//! Proves that an old state belongs to this history, also once its entry has been deleted.

use alloc::vec::Vec;

use bytes::Bytes;
use sealstore_authority::Digest;

use super::entry::{Entry, Position};
use crate::{ErrorCode, Result, require, store::Store};

/// Only the core makes entries, so a host cannot search for one whose digest starts alike.
const PRINT_BYTES: usize = 6;
pub(crate) const PAGE_PRINTS: usize = 1 << 16;
pub(crate) const TRAIL_PAGE_BYTES: usize = PAGE_PRINTS * PRINT_BYTES;
/// Stands for the print of an entry that nothing proves.
pub(crate) const UNKNOWN_PRINT: Print = [0; PRINT_BYTES];

/// The start of an entry's digest.
pub(crate) type Print = [u8; PRINT_BYTES];

pub(crate) fn print_of(digest: &Digest) -> Print {
    *digest.as_bytes().first_chunk().unwrap_or(&UNKNOWN_PRINT)
}

impl Position {
    /// What the trail keeps of an entry.
    pub(crate) fn print(&self) -> Print {
        print_of(&self.digest)
    }
}

impl Entry {
    /// The numbers and prints of the entries just before this one.
    pub(crate) fn recent_prints(&self) -> impl Iterator<Item = (u64, Print)> {
        let prints = self.body.recent_prints.as_chunks().0.iter().copied();
        (1..self.position.sequence).rev().zip(prints)
    }
}

impl Store {
    /// The entries that hold the trail, which covers all before the base.
    pub(crate) fn trail(&self) -> Vec<Position> {
        self.log.state.lock().trail.clone()
    }

    pub(crate) fn trail_page(&self, at: Position) -> Result<Bytes> {
        let entry = self.entry(at.sequence)?;
        require(entry.position == at, ErrorCode::Damaged)?;
        Ok(entry.body.restatement.unwrap_or_default().trail_page)
    }

    pub(super) fn log_contains(&self, position: Position) -> Result<bool> {
        if let Some(digest) = self.log.remembered(position.sequence) {
            return Ok(digest == position.digest);
        }
        if let Some(print) = self.log.remembered_print(position.sequence) {
            return Ok(print == position.print());
        }
        let base = self.log.base();
        match self.look_back(position, base) {
            Err(_) if self.log.base() != base => self.look_back(position, self.log.base()),
            found => found,
        }
    }

    /// Whether the entries that are left around `position` agree with it, or there are none.
    pub(super) fn may_contain(&self, position: Position) -> Result<bool> {
        let own = self.surviving_entry(position.sequence)?.map(|entry| Ok(entry.position));
        let next = self.surviving_entry(position.sequence.saturating_add(1))?;
        let known = next.map(|entry| entry.previous()).or(own).transpose()?;
        Ok(known.is_none_or(|known| known == position))
    }

    /// Walks back from the head by skip links, so a fork's entry cannot pass for this log's.
    fn look_back(&self, position: Position, base: u64) -> Result<bool> {
        let (keys, mut at) = (self.keys(), self.log.head());
        let Some(place) = position.sequence.checked_sub(1).map(|place| place as usize) else {
            return Ok(position == Position::origin(&keys));
        };
        if position.sequence < base {
            let page = self.trail().get(place / PAGE_PRINTS).copied().ok_or(ErrorCode::Damaged)?;
            let page = self.trail_page(page)?;
            return Ok(page.as_chunks().0.get(place % PAGE_PRINTS) == Some(&position.print()));
        }
        while at.sequence > position.sequence {
            let entry = self.entry(at.sequence)?;
            require(entry.position == at, ErrorCode::Damaged)?;
            let skipped = entry.skipped()?;
            at = if skipped.sequence >= position.sequence { skipped } else { entry.previous()? };
        }
        Ok(at == position)
    }
}
