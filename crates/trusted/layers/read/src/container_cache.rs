//! The container cache: what has been read from containers, decrypted and within a byte budget.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use sealstore_format::{LRU_ENTRY_BYTES, LruBudget, ObjectId, Result};
use sealstore_keys::Keys;
use sealstore_proto::internal::{Lookups, Part};

use crate::{
    frame::FrameSerial,
    loaded_table::{Table, read_table},
};

/// The size that is assumed for a container when the cache remembers having read from it.
const CONTAINER_BYTES: usize = 4 << 20;

/// The smallest useful cache. With less, the frames of one chunk would push each other out.
pub const MIN_CACHE_BYTES: usize = 8 << 20;

/// Tables, frames and decoded deltas, each within its share of one budget.
pub struct Cache {
    pub(crate) tables: LruBudget<ObjectId, Arc<Table>>,
    pub(crate) frames: LruBudget<FrameSerial, Bytes>,
    /// Decoded deltas, since neighbouring chunks share most of their bases. They go by frame and
    /// offset, which unlike an id no other table can claim.
    pub(crate) chunks: LruBudget<(FrameSerial, u32), Bytes>,
    /// The containers that frames were last read from.
    pub(crate) containers: LruBudget<ObjectId, ()>,
}

impl Cache {
    /// An empty cache. It leaves a 32nd of `bytes` for the directory's cache.
    pub fn new(bytes: usize) -> Self {
        Self {
            tables: LruBudget::new(bytes / 32 * 8),
            frames: LruBudget::new(bytes / 32 * 20),
            chunks: LruBudget::new(bytes / 32 * 3),
            containers: LruBudget::new(bytes / CONTAINER_BYTES * LRU_ENTRY_BYTES),
        }
    }

    /// Drops all that has been read.
    pub fn clear(&self) {
        self.tables.clear();
        self.frames.clear();
        self.chunks.clear();
    }

    /// The hits and misses of the tables, the frames and the chunks.
    pub fn lookups(&self) -> [Lookups; 3] {
        [self.tables.lookups(), self.frames.lookups(), self.chunks.lookups()]
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.tables.bytes() + self.frames.bytes() + self.chunks.bytes()
    }

    /// Memory to decompress a frame of `length` bytes into. In a full cache that is mostly the memory
    /// of the frame that has to go, which needs no clearing.
    pub(crate) fn frame_buffer(&self, length: usize) -> Vec<u8> {
        // Frames differ a little in length, so a few sizes of buffer serve for all.
        let step = (length.next_power_of_two() / 16).max(1);
        let capacity = length.next_multiple_of(step);
        let evicted = self.frames.evict_for(capacity).and_then(|it| it.try_into_mut().ok());
        let fitting = evicted.map(Vec::from).filter(|buffer| buffer.capacity() == capacity);
        fitting.unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    /// Decrypts the table in a container's `tail`, and keeps it.
    pub(crate) fn add_table(&self, keys: &Keys, id: ObjectId, tail: &Part) -> Result<Arc<Table>> {
        let table = Table::new(read_table(keys, id, tail)?, tail.payload.len());
        let bytes = table.bytes();
        Ok(self.tables.insert(id, Arc::new(table), bytes))
    }
}
