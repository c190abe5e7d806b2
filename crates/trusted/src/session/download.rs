//! Reads ranges of a snapshot. One job at a time plans the next pieces and fetches their frames,
//! while the pieces before are rebuilt in parallel. They are sent in order.

use alloc::{boxed::Box, collections::VecDeque, vec, vec::Vec};

use bytes::Bytes;
use sealstore_format::{ErrorCode, Result, SnapshotId, require};
use sealstore_log::{SnapshotInfo, SnapshotList};
use sealstore_proto::{
    internal::Action,
    v1::{self, Right, reply, request},
};
use sealstore_read::{HashTree, Piece, Planner, Ranges, parse_ranges};

use super::{caller::Caller, work::Work};

const MAX_PIECES: usize = 6;
/// The next pieces are planned once no more than this many wait.
const PLAN_AT: usize = 3;
const MAX_READS: usize = 2;

#[derive(Default)]
enum Selection {
    #[default]
    None,
    Asked(v1::Select),
    Finding,
    Made {
        source: Source,
        length: u64,
    },
}

#[derive(Clone)]
pub(crate) struct Source {
    id: SnapshotId,
    /// For a volume: what the client has seen of it.
    volume: Option<v1::VolumeState>,
}

#[derive(Default)]
pub(crate) struct Download {
    selection: Selection,
    /// Absent while a job has it, and for an empty snapshot.
    planner: Option<Box<Planner>>,
    /// What is left of each `Read`. A piece never spans two.
    reads: VecDeque<Ranges>,
    planned: VecDeque<Piece>,
    /// The pieces after those that were sent; `None` while a job rebuilds one.
    pieces: VecDeque<Option<Vec<reply::Kind>>>,
    pieces_sent: u64,
    skips_damage: bool,
}

pub(crate) enum Job {
    Select(v1::Select),
    Plan { source: Source, planner: Box<Planner>, ranges: Ranges },
    Rebuild { source: Source, number: u64, piece: Piece, skips_damage: bool },
}

pub(crate) enum Done {
    Selected(Box<SnapshotInfo>, Source, Option<Box<v1::Authentication>>),
    Planned { planner: Box<Planner>, rest: Ranges, pieces: Vec<Piece> },
    Rebuilt { number: u64, replies: Vec<reply::Kind> },
}

impl Download {
    fn can_plan(&self) -> bool {
        self.planner.is_some() && !self.reads.is_empty() && self.planned.len() <= PLAN_AT
    }
}

impl Work for Download {
    type Job = Job;
    type Done = Done;

    fn admit(caller: &Caller<'_>) -> Result<Self> {
        caller.tenant_with(&[Right::Read]).map(|_| Self::default())
    }

    fn has_room(&self) -> bool {
        matches!(self.selection, Selection::None | Selection::Made { .. })
            && self.reads.len() < MAX_READS
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        match (request, &mut self.selection) {
            (request::Kind::Select(select), Selection::None) => {
                (self.skips_damage, self.selection) =
                    (select.skips_damage, Selection::Asked(select))
            }
            (request::Kind::Read(read), Selection::Made { source, length }) => {
                source
                    .volume
                    .iter_mut()
                    .for_each(|seen| seen.version = read.min_version.max(seen.version));
                let ranges = parse_ranges(&read.ranges)?;
                require(ranges.iter().all(|range| range.end <= *length), ErrorCode::OutOfRange)?;
                self.reads.extend((!ranges.is_empty()).then_some(ranges));
            }
            _ => return Err(ErrorCode::BadRequest),
        }
        Ok(())
    }

    fn runnable(&self) -> usize {
        self.planned.len().min(MAX_PIECES - self.pieces.len())
            + usize::from(self.can_plan() || matches!(self.selection, Selection::Asked(_)))
    }

    fn take_job(&mut self) -> Option<Job> {
        match self.selection {
            Selection::Asked(ref select) => {
                let job = Job::Select(select.clone());
                self.selection = Selection::Finding;
                Some(job)
            }
            Selection::Made { ref source, .. } if self.can_plan() => Some(Job::Plan {
                source: source.clone(),
                planner: self.planner.take()?,
                ranges: self.reads.pop_front()?,
            }),
            Selection::Made { ref source, .. } if self.pieces.len() < MAX_PIECES => {
                let (piece, number) =
                    (self.planned.pop_front()?, self.pieces_sent + self.pieces.len() as u64);
                self.pieces.push_back(None);
                Some(Job::Rebuild {
                    source: source.clone(),
                    number,
                    piece,
                    skips_damage: self.skips_damage,
                })
            }
            _ => None,
        }
    }

    fn run(job: Job, caller: &Caller<'_>) -> Result<Done> {
        let (store, tenant) = caller.tenant_with(&[Right::Read])?;
        // A snapshot that was forgotten and collected meanwhile is not damaged.
        let is_gone =
            |id: SnapshotId| matches!(SnapshotList::of(&store.log, tenant).find(&id.0), Ok(None));
        let root_now = |source: &Source| match &source.volume {
            Some(seen) => {
                SnapshotList::of(&store.log, tenant).volume_root(&source.id.0, seen).map(Some)
            }
            None => Ok(None),
        };
        let (source, done) = match job {
            Job::Select(select) => {
                let found = SnapshotList::of(&store.log, tenant).select(&select)?;
                caller.record([SnapshotList::of(&store.log, tenant)
                    .event(Action::Restore, [&found.snapshot.id])]);
                let writer = Bytes::copy_from_slice(&select.writer);
                let volume =
                    found.is_volume().then(|| v1::VolumeState { writer, ..Default::default() });
                let source = Source { id: found.id, volume };
                let introduce =
                    || HashTree::introduce(&store.chunks, found.root, found.snapshot.length);
                let evidence = caller.signs().then(introduce).transpose()?;
                return Ok(Done::Selected(found.into(), source, evidence.map(Box::new)));
            }
            Job::Plan { source, mut planner, ranges } => {
                let plan = || {
                    root_now(&source)?
                        .into_iter()
                        .for_each(|(root, length)| planner.follow(root, length));
                    planner.plan(&store.chunks, ranges.clone())
                };
                let planned = store
                    .chunks
                    .retrying_past_damage(plan, |(pieces, _)| pieces.iter().any(Piece::has_gaps));
                (source, planned.map(|(pieces, rest)| Done::Planned { planner, rest, pieces }))
            }
            Job::Rebuild { source, number, piece, skips_damage } => {
                let has_gaps =
                    |all: &Vec<_>| all.iter().any(|it| matches!(it, reply::Kind::Lost(_)));
                let replies =
                    store.chunks.retrying_past_damage(|| piece.rebuild(&store.chunks), has_gaps);
                let done = replies.and_then(|replies| {
                    // A volume's block that was overwritten and collected meanwhile is not damaged.
                    if has_gaps(&replies) && root_now(&source)?.is_some_and(|it| it.0 != piece.root)
                    {
                        return Err(ErrorCode::Conflict);
                    }
                    let is_fit = !has_gaps(&replies) || (skips_damage && !is_gone(source.id));
                    require(is_fit, ErrorCode::Damaged).map(|()| Done::Rebuilt { number, replies })
                });
                (source, done)
            }
        };
        done.map_err(|error| {
            if source.volume.is_none() && is_gone(source.id) {
                ErrorCode::SnapshotNotFound
            } else {
                error
            }
        })
    }

    fn holds_memory(&self) -> bool {
        self.planned.iter().any(Piece::has_read_ahead)
    }

    fn park(&mut self) {
        self.planned.iter_mut().for_each(Piece::drop_read_ahead);
    }

    fn finish(&mut self, done: Done) -> Vec<reply::Kind> {
        match done {
            Done::Selected(info, source, evidence) => {
                let length = info.snapshot.length;
                self.selection = Selection::Made { source, length };
                let signed_length = evidence.is_some().then_some(length);
                let planner = |root| Box::new(Planner::new(root, info.is_volume(), signed_length));
                self.planner = info.root.map(planner);
                let mut replies = vec![reply::Kind::Snapshot(info.snapshot)];
                replies.extend(evidence.map(|it| reply::Kind::Authentication(*it)));
                replies
            }
            Done::Planned { planner, rest, pieces } => {
                self.planner = Some(planner);
                self.planned.extend(pieces);
                if !rest.is_empty() {
                    self.reads.push_front(rest);
                }
                Vec::new()
            }
            Done::Rebuilt { number, replies } => {
                if let Some(piece) = number
                    .checked_sub(self.pieces_sent)
                    .and_then(|place| self.pieces.get_mut(place as usize))
                {
                    *piece = Some(replies);
                }
                let ready =
                    core::iter::from_fn(|| self.pieces.pop_front_if(|piece| piece.is_some())?);
                ready.inspect(|_| self.pieces_sent += 1).flatten().collect()
            }
        }
    }
}
