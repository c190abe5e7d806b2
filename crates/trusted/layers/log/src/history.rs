//! Reads earlier entries, and proves that a state which a client saw belongs to this log's history.
//!
//! A client keeps that state as a *witness*. Shortening the log deletes the entries before its
//! *base*, and the *trail* keeps the digest prefix of each one for such proofs.

use alloc::vec::Vec;

use bytes::Bytes;
use sealstore_format::{ErrorCode, Result, require, unless_damaged};
use sealstore_keys::Token;

use crate::{
    entry::{self, Entry, PAGE_PREFIXES, Position},
    log::Log,
};

/// The earlier entries of a log.
#[derive(Clone, Copy)]
pub struct History<'a>(pub &'a Log);

impl History<'_> {
    /// A token for the head of the log. It is opaque, so it tells a tenant nothing of the others.
    /// It is empty while nothing proves the head.
    pub fn witness(&self) -> Result<Bytes> {
        if self.0.is_broken() {
            return Ok(Bytes::new());
        }
        self.0.keys().encrypt_token(&self.0.host, Token::Witness, &self.0.head().encode())
    }

    /// Checks that the log still has the state that `witness` stands for. If a gap prevents the
    /// proof, it fails too, unless the session `repairs` the log: then it returns false.
    pub fn check_witness(&self, witness: &[u8], repairs: bool) -> Result<bool> {
        let position = self.0.keys().decrypt_token(Token::Witness, witness).ok();
        let position =
            position.and_then(|bytes| Position::decode(&bytes)).ok_or(ErrorCode::RolledBack)?;
        match self.contains(position) {
            Ok(true) => return Ok(true),
            Err(ErrorCode::Damaged) if !repairs => return Err(self.0.failure()),
            Err(ErrorCode::Damaged) if self.may_contain(position)? => return Ok(false),
            Ok(false) | Err(ErrorCode::Damaged) => {}
            Err(error) => return Err(error),
        }
        if !self.0.is_follower() || !self.0.is_behind_writer() {
            self.0.suspects.add_lost_end();
        }
        Err(ErrorCode::RolledBack)
    }

    /// An entry that the log must have. If it is lost, that is noted for a repair.
    pub(crate) fn entry(&self, sequence: u64) -> Result<Entry> {
        entry::read(&self.0.host, &self.0.keys(), sequence).inspect_err(|&error| {
            if error == ErrorCode::Damaged && sequence >= self.0.base() {
                self.0.suspects.add_records();
            }
        })
    }

    /// The position before the log's base. Nothing vouches for it but the entries that follow.
    pub fn start(&self) -> Result<Position> {
        match self.0.base() {
            0 => Ok(Position::origin(&self.0.keys())),
            base => self.entry(base)?.previous(),
        }
    }

    /// The entry after `position`. Only reaching a known position proves that it is this log's.
    pub fn entry_after(&self, position: Position) -> Result<Entry> {
        let entry = self.entry(position.sequence.saturating_add(1))?;
        require(entry.previous()? == position, ErrorCode::Damaged)?;
        Ok(entry)
    }

    /// An authentic entry with this number, unless it is lost.
    pub fn surviving_entry(&self, sequence: u64) -> Result<Option<Entry>> {
        unless_damaged(entry::read(&self.0.host, &self.0.keys(), sequence))
    }

    /// The entries that hold the trail, which covers all before the base.
    pub fn trail(&self) -> Vec<Position> {
        self.0.state.lock().trail.clone()
    }

    /// The page of the trail that the entry `at` holds.
    pub fn trail_page(&self, at: Position) -> Result<Bytes> {
        let entry = self.entry(at.sequence)?;
        require(entry.position == at, ErrorCode::Damaged)?;
        Ok(entry.body.restatement.unwrap_or_default().trail_page)
    }

    pub(crate) fn contains(&self, position: Position) -> Result<bool> {
        if let Some(digest) = self.0.remembered(position.sequence) {
            return Ok(digest == position.digest);
        }
        if let Some(prefix) = self.0.remembered_prefix(position.sequence) {
            return Ok(prefix == position.prefix());
        }
        let base = self.0.base();
        match self.find_by_links(position, base) {
            Err(_) if self.0.base() != base => self.find_by_links(position, self.0.base()),
            found => found,
        }
    }

    /// Whether the entries that are left around `position` agree with it, or there are none.
    fn may_contain(&self, position: Position) -> Result<bool> {
        let own = self.surviving_entry(position.sequence)?.map(|entry| Ok(entry.position));
        let next = self.surviving_entry(position.sequence.saturating_add(1))?;
        let known = next.map(|entry| entry.previous()).or(own).transpose()?;
        Ok(known.is_none_or(|known| known == position))
    }

    /// Walks back from the head by skip links, so a fork's entry cannot pass for this log's.
    fn find_by_links(&self, position: Position, base: u64) -> Result<bool> {
        let (keys, mut at) = (self.0.keys(), self.0.head());
        let Some(place) = position.sequence.checked_sub(1).map(|place| place as usize) else {
            return Ok(position == Position::origin(&keys));
        };
        if position.sequence < base {
            let page =
                self.trail().get(place / PAGE_PREFIXES).copied().ok_or(ErrorCode::Damaged)?;
            let page = self.trail_page(page)?;
            return Ok(page.as_chunks().0.get(place % PAGE_PREFIXES) == Some(&position.prefix()));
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
