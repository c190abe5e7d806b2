//! Turns a finished segment into a base container and a delta container.

use alloc::{sync::Arc, vec::Vec};

use sealstore_proto::{
    internal::{NewObject, ObjectKind, SegmentPlace},
    v1::StoreTotals,
};

use super::{
    Body, Encoding, Frame, Place, Record, TABLE_PART,
    table::{self, FrameRows},
};
use crate::{
    ErrorCode, Result,
    host::Host,
    ids::{ObjectId, SegmentId},
    keys::Keys,
};

/// A segment that takes no more chunks.
pub(crate) struct SealedSegment {
    pub(crate) id: SegmentId,
    /// The keys that its bases were chosen under.
    pub(crate) keys: Arc<Keys>,
    /// The records of each frame.
    pub(crate) frames: Vec<Vec<Arc<Record>>>,
}

/// A segment whose containers are durable, as the log will record it.
pub(crate) struct Written {
    pub(crate) place: SegmentPlace,
    pub(crate) totals: StoreTotals,
}

/// A container on its way to the host.
struct Draft {
    id: ObjectId,
    object: NewObject,
    places: Vec<(Arc<Frame>, Place)>,
}

impl SealedSegment {
    pub(crate) fn is_packed(&self) -> bool {
        let mut firsts = self.frames.iter().filter_map(|records| records.first());
        firsts.all(|first| matches!(*first.frame.body(), Body::Packed { .. }))
    }

    /// Stores the segment, whose frames must be packed.
    pub(crate) fn write(&self, host: &Host) -> Result<Written> {
        let holds = |records: &[Arc<Record>], test: fn(Encoding) -> bool| {
            records.iter().any(|record| test(record.row.encoding))
        };
        let has_deltas =
            self.frames.iter().any(|records| holds(records, |encoding| encoding.depth() > 0));
        // Recipe nodes are no reason for a container of their own.
        let (bases, deltas): (Vec<_>, Vec<_>) = self.frames.iter().partition(|records| {
            !has_deltas || holds(records, |encoding| encoding == Encoding::Whole)
        });

        let mut totals = StoreTotals::default();
        let (mut objects, mut containers, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for frames in [bases, deltas].iter().filter(|frames| !frames.is_empty()) {
            let draft = self.draft(host, frames, &mut totals)?;
            objects.push(draft.object);
            containers.push(draft.id.into());
            places.extend(draft.places);
        }
        host.create(objects)?;
        for (frame, place) in places {
            *frame.body() = Body::Stored(place);
        }
        Ok(Written { place: SegmentPlace { segment: self.id.into(), containers }, totals })
    }

    fn draft(
        &self,
        host: &Host,
        frames: &[&Vec<Arc<Record>>],
        totals: &mut StoreTotals,
    ) -> Result<Draft> {
        let container = ObjectId(host.random()?);
        let (mut object, cipher) = self.keys.new_object(host, ObjectKind::Container, container)?;
        let salt = object.salt.as_ref().try_into().map_err(|_| ErrorCode::Internal)?;
        let (mut table, mut places, mut offset) = (Vec::new(), Vec::new(), 0);
        for (part, records) in (0..).zip(frames) {
            let frame = &records.first().ok_or(ErrorCode::Internal)?.frame;
            let Body::Packed { codec, packed, length } = frame.body().clone() else {
                return Err(ErrorCode::Internal);
            };
            let mut bytes = Vec::with_capacity(packed.len() + crate::keys::TAG_BYTES);
            bytes.extend_from_slice(&packed);
            let sealed = cipher.seal(part, bytes)?;
            let stored_length = sealed.len() as u32;
            object.payload.push(sealed);
            places.push((
                frame.clone(),
                Place { container, salt, part, offset, stored_length, codec, length },
            ));
            offset += u64::from(stored_length);
            let rows = records.iter().map(|record| record.row.clone()).collect();
            let rows =
                FrameRows { segment: self.id, domain: frame.domain, codec, stored_length, rows };
            count(&rows, totals);
            table.push(rows);
        }
        let table = cipher.seal(TABLE_PART, table::encode(&table))?;
        object.tail_length = table.len() as u32;
        totals.metadata_bytes += table.len() as u64;
        totals.containers += 1;
        object.payload.push(table);
        Ok(Draft { id: container, object, places })
    }
}

fn count(frame: &FrameRows, totals: &mut StoreTotals) {
    if frame.rows.iter().any(|row| row.encoding == Encoding::Node) {
        totals.metadata_bytes += u64::from(frame.stored_length);
        return;
    }
    totals.after_compression_bytes += u64::from(frame.stored_length);
    for row in &frame.rows {
        totals.chunks += 1;
        totals.delta_chunks += u64::from(row.encoding.depth() > 0);
        totals.unique_bytes += u64::from(row.length);
        totals.after_delta_bytes += u64::from(row.encoded_length);
    }
}
