//! Answers the calls for what the host derives from the objects: the catalog, the tag index and
//! the stripes.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use sealstore_proto::internal as proto;

use super::wire;
use crate::{
    CatalogRecord, CatalogUpdate, ContainerTags, Error, Health, ObjectId, ObjectKind, ObjectName,
    Objects, SegmentId, SegmentRecord, SnapshotListId, Striping, access::Access, indexes::Indexes,
    redundancy::Redundancy, spreading::Spreading, tags::Existing,
};

pub(crate) struct IndexCalls {
    pub(crate) access: Arc<Access>,
    pub(crate) indexes: Arc<Indexes>,
    pub(crate) objects: Arc<Objects>,
    pub(crate) redundancy: Arc<Redundancy>,
    pub(crate) spreading: Arc<Spreading>,
}

impl IndexCalls {
    pub(super) fn cursors(&self) -> Result<proto::Cursors, Error> {
        Ok(proto::Cursors {
            catalog: self.indexes.catalog()?.cursor(),
            index: self.indexes.tags()?.cursor(),
        })
    }

    /// Each hit is its container's position in the reply, counted from 1. A miss is 0.
    pub(super) fn find_tags(&self, call: &proto::FindTags) -> Result<proto::TagHits, Error> {
        let mut containers = Vec::new();
        let mut positions = HashMap::new();
        // The index still names many deleted containers. With stripes, reading one would start a
        // slow search for its stripe, so such hits are left out.
        let has_stripes = self.objects.striping()? != Striping::Off;
        let is_gone = |id| matches!(self.objects.file_size(ObjectName::container(id)), Ok(None));
        let mut position_of = |container: ObjectId| {
            *positions.entry(container).or_insert_with(|| {
                if has_stripes && is_gone(container) {
                    return 0;
                }
                containers.push(wire::id_bytes(container));
                containers.len() as u32
            })
        };
        let found = self.indexes.tags()?.find(&wire::tags(&call.tags));
        let hits = found.into_iter().map(|hit| hit.map_or(0, &mut position_of)).collect();
        Ok(proto::TagHits { containers, hits })
    }

    pub(super) fn update_tags(&self, call: &proto::UpdateIndex) -> Result<(), Error> {
        let containers = wire::convert(&call.containers, |each| {
            Ok(ContainerTags {
                container: wire::id(&each.container)?,
                tags: wire::tags(&each.tags),
            })
        })?;
        let index = self.indexes.tags()?;
        if call.clear {
            index.clear()?;
        }
        index.add(&containers, &call.cursor)
    }

    pub(super) fn read_directory(
        &self,
        call: &proto::ReadDirectory,
    ) -> Result<proto::Directory, Error> {
        let segments =
            wire::convert(&call.segments, |segment| wire::array(segment).map(SegmentId))?;
        let (cursor, records) = self.indexes.catalog()?.directory(&segments)?;
        Ok(proto::Directory { cursor, records })
    }

    pub(super) fn list_segments(
        &self,
        call: &proto::ListSegments,
    ) -> Result<proto::ObjectIds, Error> {
        let after = (!call.after.is_empty()).then(|| wire::array(&call.after)).transpose()?;
        let ids = self.indexes.catalog()?.segments(after.map(SegmentId), call.limit as usize)?;
        Ok(proto::ObjectIds { ids })
    }

    pub(super) fn read_catalog(&self, call: &proto::ReadCatalog) -> Result<Vec<Bytes>, Error> {
        let list = SnapshotListId(wire::array(&call.list)?);
        self.indexes.catalog()?.records(list, call.first, call.limit as usize)
    }

    pub(super) fn update_catalog(&self, call: proto::UpdateCatalog) -> Result<(), Error> {
        let records = wire::convert(&call.records, |each| {
            Ok(CatalogRecord {
                list: SnapshotListId(wire::array(&each.list)?),
                position: each.place,
                record: each.record.clone(),
                is_first: each.is_first,
            })
        })?;
        let segments = wire::convert(&call.segments, |each| {
            let segment = SegmentId(wire::array(&each.segment)?);
            Ok(SegmentRecord { segment, record: each.record.clone() })
        })?;
        let update = CatalogUpdate { clear: call.clear, cursor: call.cursor, records, segments };
        self.indexes.catalog()?.update(&update)
    }

    /// See [`Store::inspect_caches`](crate::Store::inspect_caches).
    pub(crate) fn inspect(&self, mends: bool) -> Result<Health, Error> {
        if mends {
            self.redundancy.scan_stripes();
        }
        let (are_sound, has_marker) = (self.indexes.verify(mends)?, self.access.has_sound_marker());
        Ok(if are_sound && has_marker {
            Health::Sound
        } else if mends && (has_marker || self.access.mend_marker()) {
            Health::Mended
        } else {
            Health::Mendable
        })
    }

    /// Gives back the space of what upkeep has removed.
    pub(super) fn tidy(&self) -> Result<(), Error> {
        self.spreading.fan_out(true, &|| self.objects.stripes().backlog().is_hurried());
        self.redundancy.stripe_by_default();
        self.redundancy.catch_stripes_up();
        self.indexes.catalog()?.shrink()?;
        self.indexes.tags()?.prune_against(|| Ok(&*self.objects))
    }
}

impl Existing for &Objects {
    fn list(&self, below: Option<ObjectId>, limit: usize) -> Result<Vec<ObjectId>, Error> {
        Objects::list(self, ObjectKind::Container, below, limit)
    }

    fn has(&self, id: ObjectId) -> Result<bool, Error> {
        Ok(self.file_size(ObjectName::container(id))?.is_some())
    }
}
