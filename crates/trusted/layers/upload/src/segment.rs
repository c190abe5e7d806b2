//! A segment on its way to the host, as a base container and a delta container.

use alloc::{sync::Arc, vec::Vec};

use sealstore_boundary::Host;
use sealstore_format::{Encoding, ObjectId, Result, SegmentId};
use sealstore_keys::Keys;
use sealstore_read::Body;
use sealstore_write::{FrameRecords, PendingContainer, Written, write_containers};

pub(crate) struct Segment {
    pub(crate) id: SegmentId,
    pub(crate) containers: [ObjectId; 2],
    /// The keys that its bases were chosen under.
    pub(crate) keys: Arc<Keys>,
    pub(crate) frames: Vec<FrameRecords>,
}

impl Segment {
    pub(crate) fn new(host: &Host, keys: Arc<Keys>) -> Result<Self> {
        let containers = [ObjectId(host.random()?), ObjectId(host.random()?)];
        Ok(Self { id: SegmentId(host.random()?), containers, keys, frames: Vec::new() })
    }

    pub(crate) fn is_packed(&self) -> bool {
        let mut firsts = self.frames.iter().filter_map(|records| records.first());
        firsts.all(|first| matches!(*first.frame.body(), Body::Packed { .. }))
    }

    /// Stores the segment, whose frames must be packed.
    pub(crate) fn write(self, host: &Host) -> Result<Written> {
        let encoding = |records: &FrameRecords| records.first().map(|first| first.row.encoding);
        let has_deltas = self.frames.iter().filter_map(encoding).any(|it| it.base().is_some());
        // Recipe nodes are no reason for a container of their own.
        let is_base = |records: &_| !has_deltas || encoding(records) == Some(Encoding::Whole);
        let (bases, deltas) = self.frames.into_iter().partition(is_base);
        let [first, second] = self.containers;
        let containers =
            [(first, bases), (second, deltas)].map(|(id, frames)| PendingContainer { id, frames });
        write_containers(host, &self.keys, &containers, false)
    }
}
