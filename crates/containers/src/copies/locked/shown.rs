//! Which restore point a locked copy shows.

use std::{cmp::Reverse, collections::BTreeSet, ops::ControlFlow};

use jiff::Timestamp;
use sealstore_authority::Digest;

use super::history::{Histories, History};
use crate::{
    Error, LogSummary, ObjectId, ObjectKind, ObjectName, Restored,
    commit_marker::{self, RestorePoint},
    storage::s3::versions::Version,
};

/// So many points are read at once in search of the usual one, which is nearly always the first.
const POINTS_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Shown {
    /// Its time is the server's, which no thief can set. Before the first point, it is the origin.
    pub(super) point: RestorePoint,
    time: Timestamp,
    /// Whether the bucket has log entries beyond it.
    pub(super) has_hidden_entries: bool,
}

impl Shown {
    /// Finds the point of `store` with the latest state whose key header and last entry are there.
    /// So a point that leads back counts for nothing, whatever its number. Of two with one state,
    /// the one that was written first counts.
    pub(super) fn find(histories: &Histories, store: Digest) -> Result<Self, Error> {
        let (head, header) =
            (newest(histories, ObjectKind::LogEntry)?, newest(histories, ObjectKind::KeyHeader)?);
        let (top, since) = ((head.0, header.0), head.1.max(header.1));
        let all = point_versions(histories)?;
        let read = |some: &[(ObjectName, Version)]| {
            let read = |(name, version): &(_, Version)| {
                Ok(point_in(histories, *name, version, store)?.map(|it| (it, version.time)))
            };
            histories.each(some, read).map(|points| points.into_iter().flatten())
        };
        let shown = |(point, time): (RestorePoint, _)| Self {
            point,
            time,
            has_hidden_entries: head.0 > point.head.into(),
        };
        // Unless a run is unfinished, a point ends at the newest entry, and none can be later.
        let recent = &all[all.partition_point(|(_, version)| version.time < since)..];
        for some in recent.chunks(POINTS_AT_ONCE) {
            for (point, time) in read(some)? {
                if (point.head.into(), point.header.into()) == top && is_proved(histories, &point)?
                {
                    return Ok(shown((point, time)));
                }
            }
        }
        let mut points = Vec::from_iter(read(&all)?);
        points.sort_by_key(|(point, _)| Reverse((point.head, point.header)));
        for (passed, (point, time)) in points.into_iter().enumerate() {
            if is_proved(histories, &point)? {
                if passed > 0 {
                    tracing::warn!(
                        "the locked copy has later restore points that are forged or damaged, so \
                         it shows that of {time}"
                    );
                }
                return Ok(shown((point, time)));
            }
        }
        Ok(shown((RestorePoint::origin(store), Timestamp::MAX)))
    }

    /// An earlier point, by the name of its file.
    pub(super) fn earlier(
        &self,
        histories: &Histories,
        name: ObjectName,
    ) -> Result<Option<RestorePoint>, Error> {
        let versions = histories.of(name)?.map(|history| history.versions).unwrap_or_default();
        for version in versions.iter().filter(|version| version.time <= self.time) {
            if let Some(point) = point_in(histories, name, version, self.point.store)?
                && point.head <= self.point.head
                && point.header <= self.point.header
            {
                return Ok(Some(point));
            }
        }
        Ok(None)
    }

    /// Whether a name was there when the point was made.
    pub(super) fn includes(&self, history: &History) -> bool {
        history.first_time() <= self.time
    }

    /// Whether the point may need a name, which then counts even if it was mended later.
    pub(super) fn needs(&self, name: ObjectName) -> bool {
        match name.kind.original() {
            ObjectKind::Container => true,
            ObjectKind::KeyHeader => name.id.0 == self.point.header.into(),
            ObjectKind::LogEntry => name.id.0 >= self.point.base.max(1).into(),
            _ => false,
        }
    }
}

/// Each version of each restore point, oldest first.
fn point_versions(histories: &Histories) -> Result<Vec<(ObjectName, Version)>, Error> {
    let mut all = Vec::new();
    let below = Some(ObjectId(u64::MAX.into()));
    histories.scan(ObjectKind::Replica, below, usize::MAX, |id, history| {
        let name = ObjectName { kind: ObjectKind::Replica, id };
        all.extend(history.versions.into_iter().filter(|_| id.0 > 0).map(|it| (name, it)));
        Ok(ControlFlow::Continue(()))
    })?;
    all.sort_by_key(|(name, version)| (version.time, name.id));
    Ok(all)
}

/// The first point of each state that the copy proves, oldest first.
pub(super) fn all_proved(histories: &Histories, store: Digest) -> Result<Vec<RestorePoint>, Error> {
    let proved = |(name, version): &(_, Version)| match point_in(histories, *name, version, store)?
    {
        Some(point) if is_proved(histories, &point)? => Ok(Some(point)),
        _ => Ok(None),
    };
    let points = histories.each(&point_versions(histories)?, proved)?.into_iter().flatten();
    let mut states = BTreeSet::new();
    Ok(points.filter(|point| states.insert((point.header, point.head))).collect())
}

/// The greatest id of a kind or of its spares, and when it was first written.
fn newest(histories: &Histories, kind: ObjectKind) -> Result<(u128, Timestamp), Error> {
    let newest = |&kind: &ObjectKind| {
        let mut found = (0, Timestamp::MIN);
        histories.scan(kind, None, 1, |id, history| {
            found = (id.0, history.first_time());
            Ok(ControlFlow::Break(()))
        })?;
        Ok(found)
    };
    let kinds = Vec::from_iter([kind].into_iter().chain(kind.spare()));
    let found = histories.each(&kinds, newest)?.into_iter();
    Ok(found.max_by_key(|&(id, time)| (id, Reverse(time))).unwrap_or((0, Timestamp::MIN)))
}

fn point_in(
    histories: &Histories,
    name: ObjectName,
    version: &Version,
    store: Digest,
) -> Result<Option<RestorePoint>, Error> {
    let point = commit_marker::point_in(name, &histories.read(version)?);
    let point = point.filter(|point| point.store == store && name.id.0 == point.number.into());
    let time = version.time.try_into().ok();
    Ok(point.zip(time).map(|(point, time)| point.committed_as(point.number, time)))
}

/// Whether the copy has the very key header and last entry that a point names.
fn is_proved(histories: &Histories, point: &RestorePoint) -> Result<bool, Error> {
    let has = |kind, number, is_meant: &dyn Fn(Restored) -> bool| {
        let name = ObjectName::numbered(kind, number);
        for file in [name].into_iter().chain(name.spare()) {
            if histories.load(file)?.is_some_and(is_meant) {
                return Ok(true);
            }
        }
        Ok::<_, Error>(false)
    };
    let is_header = |object: Restored| Digest::of(&[&object.payload]) == point.header_digest;
    let is_entry = |object: Restored| {
        let entry = LogSummary::parse(point.head, &object.part());
        entry.is_some_and(|entry| (entry.digest, entry.base()) == (point.head_digest, point.base))
    };
    Ok(has(ObjectKind::KeyHeader, point.header, &is_header)?
        && (point.head == 0 || has(ObjectKind::LogEntry, point.head, &is_entry)?))
}
