//! Turns packed frames into containers.

use alloc::{sync::Arc, vec::Vec};

use sealstore_boundary::Host;
use sealstore_format::{
    Encoding, ErrorCode, FrameRows, ObjectId, Result, TABLE_PART, TAG_BYTES, encode_table,
    placement,
};
use sealstore_keys::Keys;
use sealstore_proto::{
    internal::{ContainerName, NewObject, ObjectKind, Placement},
    v1::StoreTotals,
};
use sealstore_read::{Body, Frame, FrameLocation, Record, count_frame, locate_frames};

/// The chunks of one frame, in order.
pub type FrameRecords = Vec<Arc<Record>>;

/// A container that is still to be written.
pub struct PendingContainer {
    /// The name that it will have.
    pub id: ObjectId,
    /// Its frames, in order.
    pub frames: Vec<FrameRecords>,
}

/// Containers that are durable, as the log will record them.
#[derive(Default)]
pub struct Written {
    /// Which chunks each container holds.
    pub placements: Vec<Placement>,
    /// What they add to the store's totals.
    pub totals: StoreTotals,
}

/// Stores containers, whose frames must be packed, with one call.
pub fn write_containers(
    host: &Host,
    keys: &Keys,
    containers: &[PendingContainer],
    frees_space: bool,
) -> Result<Written> {
    let (mut written, mut objects, mut places) = (Written::default(), Vec::new(), Vec::new());
    for pending in containers.iter().filter(|pending| !pending.frames.is_empty()) {
        objects.push(pending.encrypt(host, keys, &mut written.totals, &mut places)?);
        let container = ContainerName { id: pending.id.into(), key_generation: keys.newest().0 };
        let ids = pending.frames.iter().flatten().map(|record| record.row.id);
        written.placements.push(placement(Some(container), ids.collect()));
    }
    objects.iter_mut().for_each(|object| object.leaves_reserve = !frees_space);
    host.create(objects)?;
    for (frame, place) in places {
        *frame.body() = Body::Stored(place);
    }
    Ok(written)
}

impl PendingContainer {
    fn encrypt(
        &self,
        host: &Host,
        keys: &Keys,
        totals: &mut StoreTotals,
        places: &mut Vec<(Arc<Frame>, FrameLocation)>,
    ) -> Result<NewObject> {
        let (mut object, cipher) = keys.new_object(host, ObjectKind::Container, self.id)?;
        let salt = object.salt.as_ref().try_into().map_err(|_| ErrorCode::Internal)?;
        let (mut table, mut frames) = (Vec::new(), Vec::new());
        for (part, records) in (0..).zip(&self.frames) {
            let frame = &records.first().ok_or(ErrorCode::Internal)?.frame;
            let Body::Packed { codec, packed, padding, .. } = frame.body().clone() else {
                return Err(ErrorCode::Internal);
            };
            let mut bytes = Vec::with_capacity(packed.len() + padding as usize + TAG_BYTES);
            bytes.extend_from_slice(&packed);
            bytes.resize(packed.len() + padding as usize, 0);
            let encrypted = cipher.encrypt(part, bytes)?;
            let stored_length = encrypted.len() as u32;
            object.payload.push(encrypted);
            frames.push(frame.clone());
            count_frame(records.iter().map(Arc::as_ref), stored_length, totals);
            let rows = records.iter().map(|record| record.row.clone()).collect();
            table.push(FrameRows { class: frame.class, codec, stored_length, padding, rows });
        }
        places.extend(frames.into_iter().zip(locate_frames(self.id, keys.newest(), salt, &table)));
        let table = cipher.encrypt(TABLE_PART, encode_table(&table))?;
        object.tail_length = table.len() as u32;
        totals.metadata_bytes += table.len() as u64;
        totals.containers += 1;
        object.payload.push(table);
        Ok(object)
    }
}

/// Whole chunks, deltas and nodes each fill frames of their own, so that reading a base or a recipe
/// decodes nothing else. This says in which of the three *lanes* a chunk belongs.
pub fn lane_of(encoding: Encoding) -> usize {
    match encoding {
        Encoding::Whole => 0,
        Encoding::Delta { .. } => 1,
        Encoding::Node => 2,
    }
}
