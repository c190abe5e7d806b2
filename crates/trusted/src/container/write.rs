//! Turns packed frames into containers.

use alloc::{sync::Arc, vec::Vec};

use sealstore_proto::{
    internal::{ContainerName, NewObject, ObjectKind, Placement},
    v1::StoreTotals,
};

use super::{
    Body, Encoding, Frame, Place, Record, TABLE_PART,
    table::{self, FrameRows},
};
use crate::{
    ErrorCode, Result, directory,
    host::Host,
    ids::ObjectId,
    keys::{Keys, TAG_BYTES},
};

/// The chunks of one frame, in order.
pub(crate) type FrameRecords = Vec<Arc<Record>>;

/// A container that is still to be written.
pub(crate) struct Draft {
    pub(crate) id: ObjectId,
    pub(crate) frames: Vec<FrameRecords>,
}

/// Containers that are durable, as the log will record them.
#[derive(Default)]
pub(crate) struct Written {
    pub(crate) placements: Vec<Placement>,
    pub(crate) totals: StoreTotals,
}

/// Stores containers, whose frames must be packed, with one call.
pub(crate) fn write_containers(
    host: &Host,
    keys: &Keys,
    drafts: &[Draft],
    frees_space: bool,
) -> Result<Written> {
    let (mut written, mut objects, mut places) = (Written::default(), Vec::new(), Vec::new());
    for draft in drafts.iter().filter(|draft| !draft.frames.is_empty()) {
        objects.push(draft.seal(host, keys, &mut written.totals, &mut places)?);
        let container = ContainerName { id: draft.id.into(), key_generation: keys.newest().0 };
        let ids = draft.frames.iter().flatten().map(|record| record.row.id);
        written.placements.push(directory::placement(Some(container), ids.collect()));
    }
    objects.iter_mut().for_each(|object| object.spares_reserve = !frees_space);
    host.create(objects)?;
    for (frame, place) in places {
        *frame.body() = Body::Stored(place);
    }
    Ok(written)
}

impl Draft {
    fn seal(
        &self,
        host: &Host,
        keys: &Keys,
        totals: &mut StoreTotals,
        places: &mut Vec<(Arc<Frame>, Place)>,
    ) -> Result<NewObject> {
        let (container, generation) = (self.id, keys.newest());
        let (mut object, cipher) = keys.new_object(host, ObjectKind::Container, container)?;
        let salt = object.salt.as_ref().try_into().map_err(|_| ErrorCode::Internal)?;
        let (mut table, mut offset) = (Vec::new(), 0);
        for (part, records) in (0..).zip(&self.frames) {
            let frame = &records.first().ok_or(ErrorCode::Internal)?.frame;
            let Body::Packed { codec, packed, length, padding } = frame.body().clone() else {
                return Err(ErrorCode::Internal);
            };
            let mut bytes = Vec::with_capacity(packed.len() + padding as usize + TAG_BYTES);
            bytes.extend_from_slice(&packed);
            bytes.resize(packed.len() + padding as usize, 0);
            let sealed = cipher.seal(part, bytes)?;
            let stored_length = sealed.len() as u32;
            object.payload.push(sealed);
            let place = Place {
                container,
                generation,
                salt,
                part,
                offset,
                stored_length,
                padding,
                codec,
                length,
            };
            places.push((frame.clone(), place));
            offset += u64::from(stored_length);
            count_frame(records.iter().map(Arc::as_ref), stored_length, totals);
            let rows = records.iter().map(|record| record.row.clone()).collect();
            table.push(FrameRows { lane: frame.lane, codec, stored_length, padding, rows });
        }
        let table = cipher.seal(TABLE_PART, table::encode(&table))?;
        object.tail_length = table.len() as u32;
        totals.metadata_bytes += table.len() as u64;
        totals.containers += 1;
        object.payload.push(table);
        Ok(object)
    }
}

pub(crate) fn count_frame<'a>(
    records: impl Iterator<Item = &'a Record> + Clone,
    stored_length: u32,
    totals: &mut StoreTotals,
) {
    if records.clone().any(|record| record.row.encoding == Encoding::Node) {
        totals.metadata_bytes += u64::from(stored_length);
        return;
    }
    totals.after_compression_bytes += u64::from(stored_length);
    for Record { row, .. } in records {
        totals.chunks += 1;
        totals.delta_chunks += u64::from(row.encoding.base().is_some());
        totals.unique_bytes += u64::from(row.length);
        totals.after_delta_bytes += u64::from(row.encoded_length);
    }
}
