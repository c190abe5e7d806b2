//! Which records change which snapshots, according to the blocks that a search has passed.

use alloc::vec::Vec;
use core::iter;

use hashbrown::HashMap;
use sealstore_format::Result;

use crate::list_block::{Address, BLOCK_RECORDS, Block, SearchKey};

/// A snapshot that no record changes takes no memory here.
pub(super) struct Changes {
    /// Absent once it has outgrown `max_bytes`.
    table: Option<Table>,
    max_bytes: usize,
}

#[derive(Default)]
struct Table {
    keys: HashMap<SearchKey, Changed>,
    mentions: Vec<Mention>,
    records: Vec<Address>,
}

struct Changed {
    /// The last of its mentions to be added. Each leads to the one before.
    mention: u32,
    /// How many snapshots with this key were passed since its first mention.
    passed: u8,
}

struct Mention {
    record: u32,
    next: u32,
}

/// No table has this many mentions or records.
const END: u32 = u32::MAX;

impl Changes {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { table: Some(Table::default()), max_bytes: max_bytes.min(END as usize) }
    }

    /// Takes in the next block, whose first record is at `start`.
    pub(super) fn add(&mut self, start: u64, block: &Block) -> Result<()> {
        let most_added = block.mentions.len() * size_of::<(SearchKey, Changed, Mention)>();
        self.table.take_if(|table| table.bytes() + most_added > self.max_bytes);
        let Some(Table { keys, mentions, records }) = &mut self.table else { return Ok(()) };
        let mut numbers = [END; BLOCK_RECORDS as usize];
        for &(key, offset) in &block.mentions {
            let Some(number) = numbers.get_mut(usize::from(offset)) else { continue };
            if *number == END {
                *number = records.len() as u32;
                records.push(block.address(start, offset)?);
            }
            let changed = keys.entry(key).or_insert(Changed { mention: END, passed: 0 });
            mentions.push(Mention { record: *number, next: changed.mention });
            changed.mention = mentions.len() as u32 - 1;
        }
        Ok(())
    }

    /// Notes that the search has come to a snapshot with this key.
    pub(super) fn pass(&mut self, key: SearchKey) {
        if let Some(changed) = self.table.as_mut().and_then(|table| table.keys.get_mut(&key)) {
            changed.passed = changed.passed.saturating_add(1);
        }
    }

    /// The records that may change the snapshot which was added at `place`, the latest first. The
    /// search must have passed it. It is `None` if the table cannot tell.
    pub(super) fn of(&self, key: SearchKey, place: u64) -> Option<Vec<Address>> {
        let Table { keys, mentions, records } = self.table.as_ref()?;
        let Some(changed) = keys.get(&key) else { return Some(Vec::new()) };
        // Two snapshots may have even the same id, and then each change is meant for only one.
        if changed.passed > 1 {
            return None;
        }
        let mention = |number: u32| mentions.get(number as usize);
        let all = iter::successors(mention(changed.mention), |it| mention(it.next));
        let addresses = all.filter_map(|it| records.get(it.record as usize).copied());
        let mut later: Vec<_> = addresses.filter(|it| it.place > place).collect();
        later.sort_unstable_by_key(|it| !it.place);
        Some(later)
    }
}

impl Table {
    fn bytes(&self) -> usize {
        self.keys.allocation_size()
            + self.mentions.capacity() * size_of::<Mention>()
            + self.records.capacity() * size_of::<Address>()
    }
}
