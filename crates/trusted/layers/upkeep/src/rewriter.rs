//! Gathers chunks that are to move into frames and containers.

use alloc::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    vec::Vec,
};
use core::mem;

use hashbrown::HashMap;
use sealstore_boundary::Host;
use sealstore_format::{
    BLOCKS_FRAME_BYTES, ChunkId, Encoding, ErrorCode, FrameClass, ObjectId, Result, Row, Tier,
    add_totals,
};
use sealstore_log::Change;
use sealstore_proto::{
    internal::{ContainerName, ObjectKind},
    v1::StoreTotals,
};
use sealstore_read::{Body, Frame, Record};
use sealstore_write::{FrameRecords, PendingContainer, lane_of, write_containers};

use crate::{context::UpkeepContext, side_work::SideTask};

/// Older snapshots are seldom read, so their frames are as large as compresses well.
const OLDER_FRAME_BYTES: usize = 1 << 20;
const CONTAINER_BYTES: usize = 4 << 20;
const CONTAINER_CHUNKS: usize = 4096;
/// What one log entry covers, about.
const BATCH_BYTES: usize = 16 << 20;
const BATCH_CHUNKS: usize = 16 << 10;
const BATCH_RETIRED: usize = 256;
/// So many frames are left for other threads to compress.
const PACKED_ASIDE: usize = 8;

/// A frame's records, and its compressed length.
type PackedFrame = (FrameRecords, usize);

/// The chunks that a run has yet to commit.
#[derive(Default)]
pub(crate) struct Rewriter {
    filling: BTreeMap<(FrameClass, usize), FrameRecords>,
    packing: VecDeque<(FrameRecords, SideTask<usize>)>,
    packed: Vec<PackedFrame>,
    records: HashMap<ChunkId, Arc<Record>>,
    /// What the frames take in memory.
    bytes: usize,
    retired: Vec<ContainerName>,
    lost: StoreTotals,
}

impl Rewriter {
    pub(crate) fn record(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.records.get(&id).cloned()
    }

    /// The chunks that it has been given.
    pub(crate) fn ids(&self) -> Vec<ChunkId> {
        sealstore_format::distinct(self.records.keys().copied())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.retired.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
            || self.records.len() >= BATCH_CHUNKS
            || self.retired.len() >= BATCH_RETIRED
    }

    /// What the frames take so far, with the latest ones not yet compressed.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes as u64
    }

    pub(crate) fn add(
        &mut self,
        cx: &UpkeepContext,
        class: FrameClass,
        row: Row,
        encoded: &[u8],
    ) -> Result<()> {
        let encoding = row.encoding;
        let lane = (class, lane_of(encoding));
        let records = self.filling.entry(lane).or_default();
        let new_frame = || Frame::new(class, Body::Filling(Vec::new()));
        let frame = records.first().map_or_else(new_frame, |first| first.frame.clone());
        let offset = frame.append(encoded)?;
        let row = Row { encoded_length: encoded.len() as u32, ..row };
        let record = Arc::new(Record { row, frame, offset: offset as u32 });
        self.records.insert(record.row.id, record.clone());
        records.push(record);
        self.bytes += encoded.len();

        let frame_bytes = match (class.tier, encoding) {
            (Tier::Blocks, _) => BLOCKS_FRAME_BYTES,
            (Tier::Fresh, _) | (_, Encoding::Node) => cx.reduction.frame_bytes,
            (Tier::Newest, _) => OLDER_FRAME_BYTES.min(2 * cx.reduction.frame_bytes),
            (Tier::Older, _) => OLDER_FRAME_BYTES,
        };
        if offset + encoded.len() >= frame_bytes || records.len() >= CONTAINER_CHUNKS {
            let records = self.filling.remove(&lane).unwrap_or_default();
            self.pack(cx, records)?;
        }
        Ok(())
    }

    /// Notes that a container holds nothing once the chunks added so far have moved.
    pub(crate) fn retire(&mut self, name: ContainerName, totals: &StoreTotals) {
        self.retired.push(name);
        add_totals(&mut self.lost, totals);
    }

    fn pack(&mut self, cx: &UpkeepContext, records: FrameRecords) -> Result<()> {
        let last = records.last().ok_or(ErrorCode::Internal)?;
        let is_fresh = matches!(last.frame.class.tier, Tier::Fresh | Tier::Blocks);
        let level = if is_fresh { cx.reduction.zstd_level } else { cx.zstd_level };
        last.frame.close();
        let (reduction, chunks, frame) = (cx.reduction, cx.chunks.clone(), last.frame.clone());
        let task = cx.side_work.add(move || reduction.pack(&chunks, &frame, level));
        self.packing.push_back((records, task));
        self.finish_packing(cx, PACKED_ASIDE)
    }

    /// Waits for the oldest frames, until only so many are `left`.
    fn finish_packing(&mut self, cx: &UpkeepContext, left: usize) -> Result<()> {
        while self.packing.len() > left
            && let Some((records, task)) = self.packing.pop_front()
        {
            let length = cx.side_work.finish(&cx.log.host, task)?;
            let last = records.last().ok_or(ErrorCode::Internal)?;
            self.bytes = self.bytes + length - (last.offset + last.row.encoded_length) as usize;
            self.packed.push((records, length));
        }
        Ok(())
    }

    /// Stores all that it has gathered, and returns the entry that puts it in force. It still has
    /// the records afterwards, so that what they have changed can be undone if that entry fails.
    pub(crate) fn write(&mut self, cx: &UpkeepContext) -> Result<Change> {
        for records in mem::take(&mut self.filling).into_values() {
            self.pack(cx, records)?;
        }
        self.finish_packing(cx, 0)?;
        let (retired, lost) = (mem::take(&mut self.retired), mem::take(&mut self.lost));
        let containers = fill_containers(&cx.log.host, mem::take(&mut self.packed))?;
        let (keys, mut gained, mut moved) = (cx.log.keys(), StoreTotals::default(), Vec::new());
        let remove_all = |_: &_| {
            cx.log.host.remove(ObjectKind::Container, containers.iter().map(|it| it.id)).ok();
        };
        for pending in containers.chunks(1) {
            // What frees more than it takes may use the room that the host keeps back.
            let written = write_containers(&cx.log.host, &keys, pending, !retired.is_empty());
            let written = written.inspect_err(remove_all)?;
            add_totals(&mut gained, &written.totals);
            moved.extend(written.placements);
        }
        Ok(Change { moved, retired, gained: Some(gained), lost: Some(lost), ..Default::default() })
    }
}

/// Deals frames out to containers, each of which holds one tier.
fn fill_containers(host: &Host, mut packed: Vec<PackedFrame>) -> Result<Vec<PendingContainer>> {
    let tier = |records: &FrameRecords| records.first().map(|it| it.frame.class.tier);
    packed.sort_by_key(|(records, _)| tier(records));
    let (mut containers, mut last_tier) = (Vec::new(), None);
    let (mut bytes, mut chunks) = (0, 0);
    for (records, length) in packed {
        if last_tier != tier(&records) || bytes >= CONTAINER_BYTES || chunks >= CONTAINER_CHUNKS {
            containers.push(PendingContainer { id: ObjectId(host.random()?), frames: Vec::new() });
            (last_tier, bytes, chunks) = (tier(&records), 0, 0);
        }
        bytes += length;
        chunks += records.len();
        containers.last_mut().ok_or(ErrorCode::Internal)?.frames.push(records);
    }
    Ok(containers)
}
