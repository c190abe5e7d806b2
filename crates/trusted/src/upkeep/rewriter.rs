//! Gathers chunks that are to move into frames and containers.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::mem;

use hashbrown::HashMap;
use sealstore_proto::{
    internal::{ContainerName, ObjectKind},
    v1::StoreTotals,
};

use crate::{
    ErrorCode, Result,
    container::{
        BLOCKS_FRAME_BYTES, Body, Draft, Encoding, Frame, FrameRecords, Lane, Record, Row, Tier,
        write_containers,
    },
    host::object_name,
    ids::{ChunkId, ObjectId},
    log::{Change, add_totals},
    store::Store,
};

/// Older snapshots are seldom read, so their frames are as large as compresses well.
const OLDER_FRAME_BYTES: usize = 1 << 20;
const CONTAINER_BYTES: usize = 4 << 20;
const CONTAINER_CHUNKS: usize = 4096;
/// What one log entry covers, about.
const BATCH_BYTES: usize = 16 << 20;
const BATCH_CHUNKS: usize = 16 << 10;
const BATCH_RETIRED: usize = 256;

/// Whole chunks, deltas and nodes each fill frames of their own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Whole,
    Delta,
    Node,
}

#[derive(Default)]
pub(super) struct Rewriter {
    filling: BTreeMap<(Lane, Kind), FrameRecords>,
    /// With their packed lengths.
    packed: Vec<(FrameRecords, usize)>,
    records: HashMap<ChunkId, Arc<Record>>,
    /// What the frames take in memory.
    bytes: usize,
    retired: Vec<ContainerName>,
    lost: StoreTotals,
}

impl Rewriter {
    pub(super) fn record(&self, id: ChunkId) -> Option<Arc<Record>> {
        self.records.get(&id).cloned()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES
            || self.records.len() >= BATCH_CHUNKS
            || self.retired.len() >= BATCH_RETIRED
    }

    /// What the frames take so far, with those that are still filling not yet compressed.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes as u64
    }

    pub(super) fn add(
        &mut self,
        store: &Store,
        lane: Lane,
        row: Row,
        encoded: &[u8],
    ) -> Result<()> {
        let kind = match row.encoding {
            Encoding::Whole => Kind::Whole,
            Encoding::Delta { .. } => Kind::Delta,
            Encoding::Node => Kind::Node,
        };
        let records = self.filling.entry((lane, kind)).or_default();
        let new_frame = || Frame::new(lane, Body::Filling(Vec::new()));
        let frame = records.first().map_or_else(new_frame, |first| first.frame.clone());
        let offset = frame.append(encoded)?;
        let row = Row { encoded_length: encoded.len() as u32, ..row };
        let record = Arc::new(Record { row, frame, offset: offset as u32 });
        self.records.insert(record.row.id, record.clone());
        records.push(record);
        self.bytes += encoded.len();

        let frame_bytes = match (lane.tier, kind) {
            (Tier::Blocks, _) => BLOCKS_FRAME_BYTES,
            (Tier::Fresh, _) | (_, Kind::Node) => store.settings.frame_bytes,
            (Tier::Newest, _) => OLDER_FRAME_BYTES.min(2 * store.settings.frame_bytes),
            (Tier::Older, _) => OLDER_FRAME_BYTES,
        };
        if offset + encoded.len() >= frame_bytes || records.len() >= CONTAINER_CHUNKS {
            let records = self.filling.remove(&(lane, kind)).unwrap_or_default();
            self.pack(store, records)?;
        }
        Ok(())
    }

    /// The container holds nothing once the chunks added so far have moved.
    pub(super) fn retire(&mut self, name: ContainerName, totals: &StoreTotals) {
        self.retired.push(name);
        add_totals(&mut self.lost, totals);
    }

    fn pack(&mut self, store: &Store, records: FrameRecords) -> Result<()> {
        let (last, settings) = (records.last().ok_or(ErrorCode::Internal)?, &store.settings);
        let is_fresh = matches!(last.frame.lane.tier, Tier::Fresh | Tier::Blocks);
        let level = if is_fresh { settings.zstd_level } else { settings.upkeep_zstd_level };
        last.frame.close();
        let length = last.frame.pack(store, level)?;
        self.bytes = self.bytes + length - (last.offset + last.row.encoded_length) as usize;
        self.packed.push((records, length));
        Ok(())
    }

    /// Stores all that it has gathered, and returns the entry that puts it in force.
    pub(super) fn write(&mut self, store: &Store) -> Result<Change> {
        for records in mem::take(&mut self.filling).into_values() {
            self.pack(store, records)?;
        }
        let Self { mut packed, retired, lost, .. } = mem::take(self);
        let tier = |(records, _): &(FrameRecords, _)| records.first().map(|it| it.frame.lane.tier);
        packed.sort_by_key(tier);
        let (mut drafts, mut room): (Vec<Draft>, _) = (Vec::new(), (None, 0, 0));
        for frame in packed {
            if room.0 != tier(&frame) || room.1 == 0 || room.2 == 0 {
                drafts.push(Draft { id: ObjectId(store.host.random()?), frames: Vec::new() });
                room = (tier(&frame), CONTAINER_BYTES, CONTAINER_CHUNKS);
            }
            (room.1, room.2) =
                (room.1.saturating_sub(frame.1), room.2.saturating_sub(frame.0.len()));
            drafts.last_mut().ok_or(ErrorCode::Internal)?.frames.push(frame.0);
        }
        let (keys, mut gained, mut moved) = (store.keys(), StoreTotals::default(), Vec::new());
        let remove_all = |_: &_| {
            let names = drafts.iter().map(|draft| object_name(ObjectKind::Container, draft.id));
            store.host.remove(names.collect()).ok();
        };
        for draft in drafts.chunks(1) {
            // What frees more than it takes may use the room that the host keeps back.
            let written = write_containers(&store.host, &keys, draft, !retired.is_empty());
            let written = written.inspect_err(remove_all)?;
            add_totals(&mut gained, &written.totals);
            moved.extend(written.placements);
        }
        Ok(Change { moved, retired, gained: Some(gained), lost: Some(lost), ..Default::default() })
    }
}
