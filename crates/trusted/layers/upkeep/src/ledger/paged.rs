//! A map with random keys that keeps within a budget, by leaving encrypted pages with the host.
//!
//! It is a hash tree of three levels: the ledger's root holds the digest of each *block*, and a
//! block those of its pages. So a run reads only the pages that it needs, and proves each.

use alloc::{collections::BTreeMap, sync::Arc, vec, vec::Vec};

use lru::LruCache;
use sealstore_format::{ErrorCode, Parser, Result, WireWriter};

use super::page_file::{PageFile, PagePlace};

const ENTRIES_PER_PAGE: u64 = 16;
const PAGES_PER_BLOCK: u32 = 64;
const MIN_PAGES: u32 = 16;
const MAX_PAGES: u32 = 1 << 23;
/// Blocks may take one part in so many of the budget, besides what pages take.
const BLOCKS_SHARE: usize = 8;
const BLOCK_BYTES: usize = PAGES_PER_BLOCK as usize * size_of::<PagePlace>();
/// Roughly what an entry takes besides its value, and a page besides its entries.
const ENTRY_BYTES: usize = 48;
const PAGE_BYTES: usize = 512;

pub(crate) type Key = [u8; 16];

pub(crate) trait Value: Sized {
    /// Roughly the memory that it takes.
    fn bytes(&self) -> usize;
    fn write(&self, out: &mut WireWriter);
    fn parse(parser: &mut Parser<'_>) -> Result<Self>;
    /// Drops what held only for the run that wrote it.
    fn forget_run(&mut self) {}
}

struct Page<V> {
    entries: BTreeMap<Key, V>,
    /// The host may have other bytes for it.
    is_changed: bool,
}

struct Block {
    pages: Vec<PagePlace>,
    is_changed: bool,
}

impl Block {
    fn encode(&self) -> Vec<u8> {
        let mut out = WireWriter::default();
        self.pages.iter().for_each(|place| place.write(&mut out));
        out.finish()
    }
}

pub(crate) struct Paged<V> {
    file: Arc<PageFile>,
    first_slot: u32,
    pages: u32,
    block_places: Vec<PagePlace>,
    blocks: LruCache<u32, Block>,
    resident: LruCache<u32, Page<V>>,
    bytes: usize,
    budget: usize,
    /// A change of several entries may have been cut short by this, so nothing more is believed.
    failure: Option<ErrorCode>,
}

impl<V: Value> Paged<V> {
    /// An empty map. Those that live at once need different `numbers`.
    pub(super) fn new(file: &Arc<PageFile>, number: u32, expected: u64, budget: usize) -> Self {
        let pages = pages_for(expected);
        Self {
            file: file.clone(),
            // The slots of its blocks follow those of its pages.
            first_slot: number * 2 * MAX_PAGES,
            pages,
            block_places: vec![PagePlace::default(); pages.div_ceil(PAGES_PER_BLOCK) as usize],
            blocks: LruCache::unbounded(),
            resident: LruCache::unbounded(),
            bytes: 0,
            budget,
            failure: None,
        }
    }

    /// Makes this empty map the one that [`Paged::keep`] has described.
    pub(super) fn restore(&mut self, parser: &mut Parser<'_>) -> Result<()> {
        self.pages = parser.number(MAX_PAGES)?.max(MIN_PAGES);
        let places = (0..self.pages.div_ceil(PAGES_PER_BLOCK)).map(|_| PagePlace::parse(parser));
        self.block_places = places.collect::<Result<_>>()?;
        Ok(())
    }

    /// Writes all that has changed to the file, and describes the map in `root`.
    pub(super) fn keep(&mut self, root: &mut WireWriter) -> Result<()> {
        self.failure.map_or(Ok(()), Err)?;
        let changed = self.resident.iter().filter(|(_, page)| page.is_changed);
        for number in Vec::from_iter(changed.map(|(&number, _)| number)) {
            self.write(number, |file, place, page| file.keep(place, page))?;
        }
        for (&number, block) in self.blocks.iter_mut().filter(|(_, block)| block.is_changed) {
            let place = self.block_places.get_mut(number as usize).ok_or(ErrorCode::Internal)?;
            self.file.keep(place, block.encode())?;
            block.is_changed = false;
        }
        root.number(self.pages);
        self.block_places.iter().for_each(|place| place.write(root));
        Ok(())
    }

    pub(super) fn pages(&self) -> u32 {
        self.pages
    }

    /// How many pages are in memory, which is the most that a save has to write.
    pub(super) fn resident_pages(&self) -> usize {
        self.resident.len()
    }

    /// Whether so many entries would make its pages far longer than they are meant to be.
    pub(super) fn is_outgrown_by(&self, entries: u64) -> bool {
        pages_for(entries) / 4 > self.pages
    }

    /// Pages are in the order of their keys, so a listing of ids goes through them in turn.
    pub(super) fn page_of(&self, [a, b, c, d, ..]: Key) -> u32 {
        ((u64::from(u32::from_be_bytes([a, b, c, d])) * u64::from(self.pages)) >> 32) as u32
    }

    pub(super) fn page(&mut self, number: u32) -> Result<&BTreeMap<Key, V>> {
        Ok(&self.load(number)?.entries)
    }

    pub(super) fn get(&mut self, key: Key) -> Result<Option<&V>> {
        Ok(self.page(self.page_of(key))?.get(&key))
    }

    /// Lets `change` change the value of a key, if it has one.
    pub(super) fn with<T>(
        &mut self,
        key: Key,
        change: impl FnOnce(&mut V) -> T,
    ) -> Result<Option<T>> {
        let page = self.load(self.page_of(key))?;
        let Some(value) = page.entries.get_mut(&key) else { return Ok(None) };
        page.is_changed = true;
        let before = value.bytes();
        let (result, after) = (change(value), value.bytes());
        self.bytes = (self.bytes + after).saturating_sub(before);
        Ok(Some(result))
    }

    /// Returns the value that the key had.
    pub(super) fn replace(&mut self, key: Key, value: Option<V>) -> Result<Option<V>> {
        let (added, page) = (value.as_ref().map_or(0, entry_bytes), self.load(self.page_of(key))?);
        page.is_changed = true;
        let old = match value {
            Some(value) => page.entries.insert(key, value),
            None => page.entries.remove(&key),
        };
        self.bytes = (self.bytes + added).saturating_sub(old.as_ref().map_or(0, entry_bytes));
        Ok(old)
    }

    fn load(&mut self, number: u32) -> Result<&mut Page<V>> {
        self.failure.map_or(Ok(()), Err)?;
        self.make_resident(number).inspect_err(|&error| self.failure = Some(error))?;
        self.resident.peek_mut(&number).ok_or(ErrorCode::Internal)
    }

    fn make_resident(&mut self, number: u32) -> Result<()> {
        if !self.resident.promote(&number) {
            let page = self.fetch(number)?;
            self.bytes += page_bytes(&page);
            self.resident.put(number, page);
        }
        while self.bytes > self.budget && self.resident.len() > 1 {
            let (&oldest, page) = self.resident.peek_lru().ok_or(ErrorCode::Internal)?;
            let (slot, bytes) = (self.first_slot + oldest, page_bytes(page));
            if page.is_changed {
                self.write(oldest, |file, place, page| file.evict(slot, place, page))?;
            }
            self.bytes = self.bytes.saturating_sub(bytes);
            self.resident.pop_lru();
        }
        Ok(())
    }

    fn fetch(&mut self, number: u32) -> Result<Page<V>> {
        let place = *self.place(number)?.0;
        let mut entries = BTreeMap::new();
        if let Some(page) = self.file.read(self.first_slot + number, &place)? {
            let mut parser = Parser::new(&page);
            for _ in 0..parser.number(usize::MAX)? {
                entries.insert(parser.bytes()?, V::parse(&mut parser)?);
            }
        }
        if self.file.is_earlier(&place) {
            entries.values_mut().for_each(V::forget_run);
        }
        Ok(Page { entries, is_changed: false })
    }

    fn write(
        &mut self,
        number: u32,
        put: impl FnOnce(&PageFile, &mut PagePlace, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let page = self.resident.peek_mut(&number).ok_or(ErrorCode::Internal)?;
        let mut out = WireWriter::default();
        if !page.entries.is_empty() {
            out.count(page.entries.len());
        }
        for (key, value) in &page.entries {
            out.bytes(key);
            value.write(&mut out);
        }
        let file = self.file.clone();
        let (place, is_block_changed) = self.place(number)?;
        *is_block_changed = true;
        put(&file, place, out.finish())?;
        self.resident.peek_mut(&number).into_iter().for_each(|page| page.is_changed = false);
        Ok(())
    }

    /// The place of a page, and the flag that has to be set if that is changed.
    fn place(&mut self, page: u32) -> Result<(&mut PagePlace, &mut bool)> {
        let number = page / PAGES_PER_BLOCK;
        if !self.blocks.promote(&number) {
            self.fetch_block(number)?;
        }
        let block = self.blocks.peek_mut(&number).ok_or(ErrorCode::Internal)?;
        let place = block.pages.get_mut((page % PAGES_PER_BLOCK) as usize);
        Ok((place.ok_or(ErrorCode::Internal)?, &mut block.is_changed))
    }

    fn fetch_block(&mut self, number: u32) -> Result<()> {
        let first_slot = self.first_slot + MAX_PAGES;
        if self.blocks.len() * BLOCK_BYTES > self.budget / BLOCKS_SHARE
            && let Some((&oldest, block)) = self.blocks.peek_lru()
        {
            let place = self.block_places.get_mut(oldest as usize).ok_or(ErrorCode::Internal)?;
            if block.is_changed {
                self.file.evict(first_slot + oldest, place, block.encode())?;
            }
            self.blocks.pop_lru();
        }
        let place = self.block_places.get(number as usize).ok_or(ErrorCode::Internal)?;
        let mut pages = vec![PagePlace::default(); PAGES_PER_BLOCK as usize];
        if let Some(bytes) = self.file.read(first_slot + number, place)? {
            let mut parser = Parser::new(&bytes);
            for place in &mut pages {
                *place = PagePlace::parse(&mut parser)?;
            }
        }
        self.blocks.put(number, Block { pages, is_changed: false });
        Ok(())
    }
}

fn pages_for(entries: u64) -> u32 {
    (entries / ENTRIES_PER_PAGE).clamp(MIN_PAGES.into(), MAX_PAGES.into()) as u32
}

fn entry_bytes<V: Value>(value: &V) -> usize {
    ENTRY_BYTES + value.bytes()
}

fn page_bytes<V: Value>(page: &Page<V>) -> usize {
    PAGE_BYTES + page.entries.values().map(entry_bytes).sum::<usize>()
}
