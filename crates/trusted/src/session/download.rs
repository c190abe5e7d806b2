//! Reads ranges of a snapshot. One job at a time plans the next pieces and fetches their frames,
//! while the pieces before are rebuilt in parallel. They are sent in order.

use alloc::{boxed::Box, collections::VecDeque, vec, vec::Vec};

use sealstore_proto::{
    internal::Action,
    v1::{self, Right, reply, request},
};

use super::{
    Caller, Work,
    pieces::{Piece, Planner, Ranges},
};
use crate::{ErrorCode, Result, ids::SnapshotId, log::Shelved, recipe::parse_ranges, require};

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
        id: SnapshotId,
        length: u64,
    },
}

#[derive(Default)]
pub(super) struct Download {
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

pub(super) enum Job {
    Select(v1::Select),
    Plan { id: SnapshotId, planner: Box<Planner>, ranges: Ranges },
    Rebuild { id: SnapshotId, number: u64, piece: Piece, skips_damage: bool },
}

pub(super) enum Done {
    Selected(Box<Shelved>),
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

    fn admit(caller: &Caller<'_>) -> Result<()> {
        caller.access()?.1.tenant_with(&[Right::Read]).map(drop)
    }

    fn has_room(&self) -> bool {
        matches!(self.selection, Selection::None | Selection::Made { .. })
            && self.reads.len() < MAX_READS
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        match (request, &self.selection) {
            (request::Kind::Select(select), Selection::None) => {
                (self.skips_damage, self.selection) =
                    (select.skips_damage, Selection::Asked(select))
            }
            (request::Kind::Read(read), &Selection::Made { length, .. }) => {
                let ranges = parse_ranges(&read.ranges)?;
                require(ranges.iter().all(|range| range.end <= length), ErrorCode::OutOfRange)?;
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
            Selection::Made { id, .. } if self.can_plan() => Some(Job::Plan {
                id,
                planner: self.planner.take()?,
                ranges: self.reads.pop_front()?,
            }),
            Selection::Made { id, .. } if self.pieces.len() < MAX_PIECES => {
                let (piece, number) =
                    (self.planned.pop_front()?, self.pieces_sent + self.pieces.len() as u64);
                self.pieces.push_back(None);
                Some(Job::Rebuild { id, number, piece, skips_damage: self.skips_damage })
            }
            _ => None,
        }
    }

    fn run(job: Job, caller: &Caller<'_>) -> Result<Done> {
        let (store, access) = caller.access()?;
        let tenant = access.tenant_with(&[Right::Read])?.id;
        // A snapshot that was forgotten and collected meanwhile is not damaged.
        let is_gone = |id: SnapshotId| matches!(store.find_snapshot(tenant, &id.0), Ok(None));
        let (id, done) = match job {
            Job::Select(select) => {
                let found = store.select_snapshot(tenant, &select)?;
                caller.record([store.snapshot_event(
                    Action::Restore,
                    tenant,
                    [&found.snapshot.id],
                )]);
                return Ok(Done::Selected(found.into()));
            }
            Job::Plan { id, mut planner, ranges } => {
                let planned = store.steadily_past_damage(
                    || planner.plan(&store, ranges.clone()),
                    |(pieces, _)| pieces.iter().any(Piece::has_gaps),
                );
                (id, planned.map(|(pieces, rest)| Done::Planned { planner, rest, pieces }))
            }
            Job::Rebuild { id, number, piece, skips_damage } => {
                let has_gaps =
                    |all: &Vec<_>| all.iter().any(|it| matches!(it, reply::Kind::Lost(_)));
                let replies = store.steadily_past_damage(|| piece.rebuild(&store), has_gaps);
                let done = replies.and_then(|replies| {
                    let is_fit = !has_gaps(&replies) || (skips_damage && !is_gone(id));
                    require(is_fit, ErrorCode::Damaged).map(|()| Done::Rebuilt { number, replies })
                });
                (id, done)
            }
        };
        done.map_err(|error| if is_gone(id) { ErrorCode::SnapshotNotFound } else { error })
    }

    fn holds_memory(&self) -> bool {
        self.planned.iter().any(Piece::has_read_ahead)
    }

    fn park(&mut self) {
        self.planned.iter_mut().for_each(Piece::drop_read_ahead);
    }

    fn finish(&mut self, done: Done) -> Vec<reply::Kind> {
        match done {
            Done::Selected(shelved) => {
                self.selection =
                    Selection::Made { id: shelved.id, length: shelved.snapshot.length };
                self.planner = shelved.root.map(|root| Box::new(Planner::new(root)));
                vec![reply::Kind::Snapshot(shelved.snapshot)]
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
