//! A segment on its way to the host, as a base container and a delta container.

use alloc::{sync::Arc, vec::Vec};

use crate::{
    Result,
    container::{Body, Draft, Encoding, FrameRecords, Written, write_containers},
    host::Host,
    ids::{ObjectId, SegmentId},
    keys::Keys,
};

pub(super) struct SealedSegment {
    pub(super) id: SegmentId,
    pub(super) containers: [ObjectId; 2],
    /// The keys that its bases were chosen under.
    pub(super) keys: Arc<Keys>,
    pub(super) frames: Vec<FrameRecords>,
}

impl SealedSegment {
    pub(super) fn new(host: &Host, keys: Arc<Keys>) -> Result<Self> {
        let containers = [ObjectId(host.random()?), ObjectId(host.random()?)];
        Ok(Self { id: SegmentId(host.random()?), containers, keys, frames: Vec::new() })
    }

    pub(super) fn is_packed(&self) -> bool {
        let mut firsts = self.frames.iter().filter_map(|records| records.first());
        firsts.all(|first| matches!(*first.frame.body(), Body::Packed { .. }))
    }

    /// Stores the segment, whose frames must be packed.
    pub(super) fn write(self, host: &Host) -> Result<Written> {
        let encoding = |records: &FrameRecords| records.first().map(|first| first.row.encoding);
        let has_deltas = self.frames.iter().filter_map(encoding).any(|it| it.base().is_some());
        // Recipe nodes are no reason for a container of their own.
        let is_base = |records: &_| !has_deltas || encoding(records) == Some(Encoding::Whole);
        let ((bases, deltas), [first, second]) =
            (self.frames.into_iter().partition(is_base), self.containers);
        let drafts = [Draft { id: first, frames: bases }, Draft { id: second, frames: deltas }];
        write_containers(host, &self.keys, &drafts, false)
    }
}
