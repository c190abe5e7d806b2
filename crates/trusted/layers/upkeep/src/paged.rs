//! A map with random keys that keeps within a budget, by leaving encrypted pages with the host.

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};

use lru::LruCache;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, Parser, Result, WireWriter, require};
use sealstore_keys::Token;
use sealstore_log::Log;

const ENTRIES_PER_PAGE: u64 = 16;
const MAX_PAGES: u32 = 1 << 24;
/// Each page costs a digest here, which may take an eighth of the budget.
const BUDGET_PER_PAGE: usize = 256;
/// Roughly what an entry takes besides its value, and a page besides its entries.
const ENTRY_BYTES: usize = 48;
const PAGE_BYTES: usize = 512;

pub(crate) type Key = [u8; 16];

pub(crate) trait Value: Sized {
    /// Roughly the memory that it takes.
    fn bytes(&self) -> usize;
    fn write(&self, out: &mut WireWriter);
    fn parse(parser: &mut Parser<'_>) -> Result<Self>;
}

pub(crate) struct Paged<V> {
    log: Arc<Log>,
    first_slot: u32,
    resident: LruCache<u32, BTreeMap<Key, V>>,
    /// The digest of each page as the host last got it, so that it cannot hand an older one back.
    digests: Vec<Option<Digest>>,
    bytes: usize,
    budget: usize,
}

impl<V: Value> Paged<V> {
    /// Maps that live at once need different `numbers`.
    pub(crate) fn new(log: Arc<Log>, number: u32, expected_entries: u64, budget: usize) -> Self {
        let affordable = (budget / BUDGET_PER_PAGE) as u64;
        let pages =
            (expected_entries / ENTRIES_PER_PAGE).min(affordable).clamp(16, MAX_PAGES.into());
        let (resident, digests) = (LruCache::unbounded(), vec![None; pages as usize]);
        Self { log, first_slot: number * MAX_PAGES, resident, digests, bytes: 0, budget }
    }

    pub(crate) fn pages(&self) -> u32 {
        self.digests.len() as u32
    }

    pub(crate) fn page(&mut self, number: u32) -> Result<&mut BTreeMap<Key, V>> {
        if !self.resident.contains(&number) {
            let page = self.fetch(number)?;
            self.bytes += page_bytes(&page);
            self.resident.put(number, page);
        }
        self.resident.promote(&number);
        while self.bytes > self.budget && self.resident.len() > 1 {
            self.evict()?;
        }
        self.resident.peek_mut(&number).ok_or(ErrorCode::Internal)
    }

    /// Lets `change` see or change the value of a key, if it has one.
    pub(crate) fn with<T>(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut V) -> T,
    ) -> Result<Option<T>> {
        let Some(value) = self.page(self.page_of(key))?.get_mut(&key) else { return Ok(None) };
        let before = value.bytes();
        let (result, after) = (change(value), value.bytes());
        self.bytes = (self.bytes + after).saturating_sub(before);
        Ok(Some(result))
    }

    /// Returns the value that the key had.
    pub(crate) fn replace(&mut self, key: Key, value: Option<V>) -> Result<Option<V>> {
        self.bytes += value.as_ref().map_or(0, entry_bytes);
        let page = self.page(self.page_of(key))?;
        let old = match value {
            Some(value) => page.insert(key, value),
            None => page.remove(&key),
        };
        self.bytes = self.bytes.saturating_sub(old.as_ref().map_or(0, entry_bytes));
        Ok(old)
    }

    fn page_of(&self, [a, b, c, d, ..]: Key) -> u32 {
        u32::from_le_bytes([a, b, c, d]) % self.pages()
    }

    fn fetch(&self, number: u32) -> Result<BTreeMap<Key, V>> {
        let Some(&Some(digest)) = self.digests.get(number as usize) else {
            return Ok(BTreeMap::new());
        };
        let encrypted = self.log.host.read_scratch(self.first_slot + number)?;
        let page = self.log.keys().decrypt_token(Token::ScratchPage, &encrypted)?;
        require(Digest::of(&[&page]) == digest, ErrorCode::Damaged)?;
        let mut parser = Parser::new(&page);
        (0..parser.number(usize::MAX)?)
            .map(|_| Ok((parser.bytes()?, V::parse(&mut parser)?)))
            .collect()
    }

    /// The page stays until the host has it, so that a failure loses nothing.
    fn evict(&mut self) -> Result<()> {
        let (&number, page) = self.resident.peek_lru().ok_or(ErrorCode::Internal)?;
        let mut out = WireWriter::default();
        out.count(page.len());
        for (key, value) in page {
            out.bytes(key);
            value.write(&mut out);
        }
        let (host, encoded) = (&self.log.host, out.finish());
        let digest = Some(Digest::of(&[&encoded]));
        if let Some(known) = self.digests.get_mut(number as usize).filter(|it| **it != digest) {
            let encrypted = self.log.keys().encrypt_token(host, Token::ScratchPage, &encoded)?;
            *known = None;
            host.write_scratch(self.first_slot + number, encrypted)?;
            *known = digest;
        }
        self.bytes = self.bytes.saturating_sub(page_bytes(page));
        self.resident.pop_lru();
        Ok(())
    }
}

fn entry_bytes<V: Value>(value: &V) -> usize {
    ENTRY_BYTES + value.bytes()
}

fn page_bytes<V: Value>(page: &BTreeMap<Key, V>) -> usize {
    PAGE_BYTES + page.values().map(entry_bytes).sum::<usize>()
}
