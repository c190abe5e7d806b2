//! Reads ranges of a snapshot: pieces are rebuilt in parallel and sent in order.

use alloc::{collections::VecDeque, sync::Arc, vec, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use sealstore_proto::v1::{self, Right, reply, request};

use super::{Caller, Work};
use crate::{
    ErrorCode, Result,
    container::Record,
    log::Shelved,
    read::Reader,
    recipe::{Cursor, Link, overlap, parse_ranges},
    require,
};

const PIECE_BYTES: u64 = 1 << 20;
/// Tiny ranges still cost a chunk each.
const PIECE_RANGES: usize = 256;
/// A piece of tiny chunks is rebuilt in batches, since their records outweigh them.
const BATCH_CHUNKS: usize = 1024;
const MAX_PIECES: usize = 6;
const MAX_READS: usize = 2;

#[derive(Default)]
enum Selection {
    #[default]
    None,
    Asked(v1::Select),
    Finding,
    /// An empty snapshot has no root.
    Made(Option<Link>),
}

#[derive(Default)]
pub(super) struct Download {
    selection: Selection,
    /// What is left of each `Read`. A piece never spans two.
    reads: VecDeque<VecDeque<Range<u64>>>,
    /// The pieces after those that were sent; `None` while a job rebuilds one.
    pieces: VecDeque<Option<Bytes>>,
    pieces_sent: u64,
    cursors: Vec<Cursor>,
}

pub(super) enum Job {
    Select(v1::Select),
    Rebuild { number: u64, ranges: Vec<Range<u64>>, cursor: Cursor },
}

pub(super) enum Done {
    Selected(Shelved),
    Rebuilt { number: u64, content: Bytes, cursor: Cursor },
}

impl Download {
    fn take_ranges(&mut self) -> Option<Vec<Range<u64>>> {
        let (read, mut ranges, mut room) = (self.reads.front_mut()?, Vec::new(), PIECE_BYTES);
        while room > 0
            && ranges.len() < PIECE_RANGES
            && let Some(range) = read.front_mut()
        {
            let taken = room.min(range.end - range.start);
            ranges.push(range.start..range.start + taken);
            (range.start, room) = (range.start + taken, room - taken);
            read.pop_front_if(|range| range.is_empty());
        }
        self.reads.pop_front_if(|read| read.is_empty());
        Some(ranges)
    }
}

impl Work for Download {
    type Job = Job;
    type Done = Done;

    fn admit(caller: &Caller<'_>) -> Result<()> {
        caller.access()?.1.tenant_with(&[Right::Read]).map(drop)
    }

    fn has_room(&self) -> bool {
        matches!(self.selection, Selection::None | Selection::Made(_))
            && self.reads.len() < MAX_READS
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        match (request, &self.selection) {
            (request::Kind::Select(select), Selection::None) => {
                self.selection = Selection::Asked(select)
            }
            (request::Kind::Read(read), Selection::Made(root)) => {
                let (ranges, length) =
                    (parse_ranges(&read.ranges)?, root.map_or(0, |root| root.length));
                require(ranges.iter().all(|range| range.end <= length), ErrorCode::OutOfRange)?;
                self.reads.extend((!ranges.is_empty()).then_some(ranges));
            }
            _ => return Err(ErrorCode::BadRequest),
        }
        Ok(())
    }

    fn runnable(&self) -> usize {
        let free = MAX_PIECES - self.pieces.len();
        let ranges = self.reads.iter().flatten().take(free * PIECE_RANGES);
        let cost = |range: &Range<u64>| {
            (range.end - range.start).clamp(PIECE_BYTES / PIECE_RANGES as u64, PIECE_BYTES << 4)
        };
        let pieces = ranges.map(cost).sum::<u64>().div_ceil(PIECE_BYTES);
        free.min(pieces as usize) + usize::from(matches!(self.selection, Selection::Asked(_)))
    }

    fn take_job(&mut self) -> Option<Job> {
        match &self.selection {
            Selection::Asked(select) => {
                let job = Job::Select(select.clone());
                self.selection = Selection::Finding;
                Some(job)
            }
            &Selection::Made(Some(root)) if self.pieces.len() < MAX_PIECES => {
                let (ranges, number) =
                    (self.take_ranges()?, self.pieces_sent + self.pieces.len() as u64);
                self.pieces.push_back(None);
                Some(Job::Rebuild {
                    number,
                    ranges,
                    cursor: self.cursors.pop().unwrap_or_else(|| Cursor::new(root)),
                })
            }
            _ => None,
        }
    }

    fn run(job: Job, caller: &Caller<'_>) -> Result<Done> {
        let (store, access) = caller.access()?;
        let tenant = access.tenant_with(&[Right::Read])?;
        match job {
            Job::Select(select) => store.select_snapshot(tenant.id, &select).map(Done::Selected),
            Job::Rebuild { number, ranges, mut cursor } => {
                let content = rebuild(Reader::new(&store), &mut cursor, ranges)?;
                Ok(Done::Rebuilt { number, content, cursor })
            }
        }
    }

    fn finish(&mut self, done: Done) -> Vec<reply::Kind> {
        match done {
            Done::Selected(shelved) => {
                self.selection = Selection::Made(shelved.root);
                vec![reply::Kind::Snapshot(shelved.snapshot)]
            }
            Done::Rebuilt { number, content, cursor } => {
                self.cursors.push(cursor);
                if let Some(piece) = number
                    .checked_sub(self.pieces_sent)
                    .and_then(|place| self.pieces.get_mut(place as usize))
                {
                    *piece = Some(content);
                }
                let ready =
                    core::iter::from_fn(|| self.pieces.pop_front_if(|piece| piece.is_some())?);
                let replies: Vec<_> =
                    ready.map(|content| reply::Kind::Content(v1::Content { content })).collect();
                self.pieces_sent += replies.len() as u64;
                replies
            }
        }
    }
}

fn rebuild(reader: Reader<'_>, cursor: &mut Cursor, ranges: Vec<Range<u64>>) -> Result<Bytes> {
    let mut content =
        Vec::with_capacity(ranges.iter().map(|range| (range.end - range.start) as usize).sum());
    let mut batch = Vec::new();
    for mut range in ranges {
        while !range.is_empty() {
            let before = range.start;
            for (start, record) in cursor.chunks(reader, &range.clone())? {
                let part = overlap(*start, record, &range);
                range.start += part.len() as u64;
                batch.push((record.clone(), part));
            }
            require(range.start > before, ErrorCode::Damaged)?;
            if batch.len() >= BATCH_CHUNKS {
                append(reader, core::mem::take(&mut batch), &mut content)?;
            }
        }
    }
    append(reader, batch, &mut content)?;
    Ok(content.into())
}

fn append(
    reader: Reader<'_>,
    parts: Vec<(Arc<Record>, Range<usize>)>,
    content: &mut Vec<u8>,
) -> Result<()> {
    let records: Vec<_> = parts.iter().map(|(record, _)| record.clone()).collect();
    reader.prefetch(&reader.with_bases(&records)?)?;
    let mut last = None;
    for (record, part) in parts {
        // Runs of one chunk, such as zeros, are rebuilt and checked once.
        let chunk = match last.take() {
            Some((fingerprint, chunk)) if fingerprint == record.row.fingerprint => chunk,
            _ => reader.verified(&record)?,
        };
        content.extend_from_slice(chunk.get(part).ok_or(ErrorCode::Damaged)?);
        last = Some((record.row.fingerprint, chunk));
    }
    Ok(())
}
