//! `List`: a page of a tenant's snapshots, in the order of their times.
//!
//! The daemon lists snapshots from the latest arrival on, so each page asks it for those of a window
//! of time, and keeps the few that come next. If too few of them will do, it asks for a wider one.

use std::{
    collections::{BTreeMap, HashSet},
    mem,
    time::SystemTime,
};

use sealstore_agent::Timestamp;
use sealstore_client::{Client, Snapshot, SnapshotQuery, TimeWindow};
use tonic::Status;

use super::{
    paging::{Page, Tokens},
    snapshots,
};
use crate::{codes::IntoStatus, v1};

/// Each window is so many times as wide as the one before.
const WIDENING: u32 = 4;

/// Where a listing has got to. Nothing here depends on a snapshot still being there, so a caller may
/// forget what it has been shown and then ask for more.
#[derive(prost::Message)]
struct Position {
    /// The time by which the last snapshot that was shown is ranked.
    #[prost(sint64, tag = "1")]
    seconds: i64,
    /// The short ids of all with that time that were shown.
    #[prost(fixed64, repeated, tag = "2")]
    shown: Vec<u64>,
}

pub(super) async fn run(
    client: &Client,
    mut request: v1::ListRequest,
) -> Result<v1::ListResponse, Status> {
    let (token, mut page) =
        (mem::take(&mut request.page_token), Page::new(mem::take(&mut request.page_size)));
    let tokens = Tokens::new("List", &request);
    let start: Option<Position> = tokens.read(&token)?;
    let filter = Filter::new(&request)?;

    // One more than a page is kept, which shows whether another page follows.
    let listing =
        Listing { request: &request, filter, start: start.as_ref(), size: page.size() + 1 };
    let next = listing.next(client).await.map_err(IntoStatus::into_status)?;

    let (mut position, mut next_page_token) = (start.unwrap_or_default(), String::new());
    for (rank, snapshot) in next {
        if !page.add(snapshots::describe(&snapshot)) {
            next_page_token = tokens.write(&position);
            break;
        }
        if position.seconds != rank {
            position = Position { seconds: rank, shown: Vec::new() };
        }
        position.shown.push(short_id(&snapshot));
    }
    Ok(v1::ListResponse { snapshots: page.items, next_page_token })
}

struct Listing<'a> {
    request: &'a v1::ListRequest,
    filter: Filter<'a>,
    start: Option<&'a Position>,
    /// How many snapshots are wanted.
    size: usize,
}

/// A snapshot, after the time by which it is ranked.
type Ranked = (i64, Snapshot);

impl Listing<'_> {
    /// The snapshots that come next, in order.
    async fn next(&self, client: &Client) -> sealstore_client::Result<Vec<Ranked>> {
        let (goes_back, filter) = (self.request.newest_first, &self.filter);
        let bound = |time: Option<SystemTime>| time.map(|time| Timestamp::from(time).seconds);
        let first = match goes_back {
            true => bound(filter.before).unwrap_or(i64::MAX),
            false => bound(filter.since).unwrap_or(i64::MIN),
        };
        let shown = self.start.map_or(0, |start| start.shown.len());
        let mut window = TimeWindow {
            start: self.start.map_or(first, |start| start.seconds),
            goes_back,
            count: (self.size + shown).try_into().unwrap_or(u32::MAX),
        };
        let mut may_retry = true;
        loop {
            match self.within(client, window).await {
                Ok(Some(next)) => return Ok(next),
                Ok(None) => window.count = window.count.saturating_mul(WIDENING),
                Err(error) if error.is_transient() && mem::take(&mut may_retry) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The snapshots that come next, unless some may lie beyond the window.
    async fn within(
        &self,
        client: &Client,
        window: TimeWindow,
    ) -> sealstore_client::Result<Option<Vec<Ranked>>> {
        let Self { request, filter, start, size } = self;
        // Multiplying by this makes a number grow along the listing.
        let direction = if request.newest_first { -1 } else { 1 };
        let shown: HashSet<u64> = start.iter().flat_map(|it| it.shown.iter().copied()).collect();
        let is_ahead = |snapshot: &Snapshot, rank: i64| match start {
            Some(start) if start.seconds == rank => !shown.contains(&short_id(snapshot)),
            Some(start) => (rank < start.seconds) == request.newest_first,
            None => true,
        };
        let (mut next, mut arrival) = (BTreeMap::new(), 0_i64);
        // As everywhere, a snapshot that was not imported is newer than all that arrived before it,
        // even one with a date in the future. So none that is still to be read ranks later than this.
        let mut latest_rank = i64::MAX;
        let take = |snapshot: Snapshot| {
            arrival -= 1;
            let rank = seconds(&snapshot).min(latest_rank);
            if request.newest_first && !request.forgotten && !snapshot.imported {
                latest_rank = rank;
            }
            if filter.takes(&snapshot) && is_ahead(&snapshot, rank) {
                next.insert(
                    (rank.saturating_mul(direction), arrival * direction),
                    (rank, snapshot),
                );
                if next.len() > *size {
                    next.pop_last();
                }
            }
        };
        let query = SnapshotQuery::named(Some(filter.name).filter(|name| !name.is_empty()));
        let end = window.visit(client, &query.forgotten(request.forgotten), take).await?;
        let is_within = |end: i64| {
            next.len() == *size && next.keys().all(|key| key.0 <= end.saturating_mul(direction))
        };
        Ok(end.is_none_or(is_within).then(|| next.into_values().collect()))
    }
}

fn seconds(snapshot: &Snapshot) -> i64 {
    Timestamp::from(snapshot.time).seconds
}

/// Ids are random, so half of one tells apart the snapshots of one second.
fn short_id(snapshot: &Snapshot) -> u64 {
    u128::from_le_bytes(snapshot.id.to_bytes()) as u64
}

struct Filter<'a> {
    name: &'a str,
    tags: HashSet<&'a String>,
    since: Option<SystemTime>,
    before: Option<SystemTime>,
}

impl<'a> Filter<'a> {
    fn new(request: &'a v1::ListRequest) -> Result<Self, Status> {
        Ok(Self {
            name: &request.name,
            tags: request.tags.iter().collect(),
            since: snapshots::bound("since", request.since)?,
            before: snapshots::bound("before", request.before)?,
        })
    }

    fn takes(&self, snapshot: &Snapshot) -> bool {
        (self.name.is_empty() || snapshot.name == self.name)
            && self.tags.iter().all(|tag| snapshot.tags.contains(tag))
            && self.since.is_none_or(|since| snapshot.time >= since)
            && self.before.is_none_or(|before| snapshot.time < before)
    }
}
