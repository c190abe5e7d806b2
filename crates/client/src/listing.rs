//! The tenant's snapshots as a stream.

use std::{
    collections::HashSet,
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
    vec,
};

use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use sealstore_proto::{
    internal::Rpc,
    limits::{MAX_SHORT_REQUEST_BYTES, MIN_ID_DIGITS},
    v1::{self, reply, request},
};

use crate::{Client, Error, Result, Snapshot, SnapshotId, transport::session::Session};

/// Which of a tenant's snapshots to list. By default that is all that are not forgotten.
#[derive(Clone, Debug, Default)]
pub struct SnapshotQuery {
    words: HashSet<String>,
    /// The same words in lower case, as ids are written.
    id_prefixes: HashSet<String>,
    is_of_forgotten: bool,
}

impl SnapshotQuery {
    /// Only the snapshots that have one of `words` as their name, or as the first 8 or more digits
    /// of their id. With no words, it is all of them.
    pub fn named(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let words: HashSet<String> = words.into_iter().map(Into::into).collect();
        let id_prefixes = words.iter().map(|word| word.to_ascii_lowercase()).collect();
        Self { words, id_prefixes, is_of_forgotten: false }
    }

    /// Lists instead the forgotten snapshots that can still be brought back.
    pub fn forgotten(self, is_of_forgotten: bool) -> Self {
        Self { is_of_forgotten, ..self }
    }

    pub(crate) fn to_wire(&self) -> v1::ListSnapshots {
        // Words that do not fit in a request only cost the time of listing everything.
        let bytes: usize = self.words.iter().map(|word| word.len() + 4).sum();
        let fitting = self.words.iter().filter(|_| bytes <= MAX_SHORT_REQUEST_BYTES / 2);
        let (forgotten, mut words) = (self.is_of_forgotten, Vec::from_iter(fitting.cloned()));
        words.sort();
        v1::ListSnapshots { forgotten, words, ..Default::default() }
    }

    /// The daemon may list more than it was asked for.
    pub(crate) fn takes(&self, snapshot: &Snapshot) -> bool {
        self.words.is_empty() || self.words.contains(&snapshot.name) || {
            let id = snapshot.id.to_string();
            (MIN_ID_DIGITS..=id.len()).any(|digits| self.id_prefixes.contains(&id[..digits]))
        }
    }
}

/// About `count` snapshots: those whose times come first, from `start` on. It is for sealstore's
/// own plain gRPC service, which pages by time.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct TimeWindow {
    /// Seconds since 1970.
    pub start: i64,
    /// Whether it goes from `start` into the past.
    pub goes_back: bool,
    /// The daemon counts forgotten snapshots too, so there may be fewer.
    pub count: u32,
}

impl TimeWindow {
    /// Calls `visit` with the window's snapshots and perhaps others, the latest to arrive first.
    /// Returns the window's last second, if snapshots beyond that were left out.
    pub async fn visit(
        self,
        client: &Client,
        query: &SnapshotQuery,
        mut visit: impl FnMut(Snapshot),
    ) -> Result<Option<i64>> {
        let Self { start, goes_back, count } = self;
        let window = Some(v1::TimeWindow { start, goes_back, count });
        let mut session = client.connection.session(Rpc::List).await?;
        session
            .queue(request::Kind::ListSnapshots(v1::ListSnapshots { window, ..query.to_wire() }))?;
        loop {
            let reply::Kind::Snapshots(page) = session.receive().await? else {
                return Err(Error::unexpected_reply());
            };
            for snapshot in page.snapshots {
                let snapshot = Snapshot::from_wire(snapshot)?;
                if query.takes(&snapshot) {
                    visit(snapshot);
                }
            }
            if page.last {
                return Ok(page.window_end);
            }
        }
    }
}

/// The snapshots of a tenant; see [`Client::list_snapshots`]. It ends after an error.
#[must_use = "a stream does nothing until it is polled"]
pub struct Snapshots(BoxStream<'static, Result<Snapshot>>);

impl Snapshots {
    pub(crate) fn new(client: Client, query: SnapshotQuery) -> Self {
        let pages = Pages {
            client,
            query,
            session: None,
            page: Vec::new().into_iter(),
            is_last: false,
            returned: HashSet::new(),
        };
        let step = |mut pages: Pages| async { Ok(pages.next().await?.map(|it| (it, pages))) };
        Self(stream::try_unfold(pages, step).boxed())
    }
}

struct Pages {
    client: Client,
    query: SnapshotQuery,
    session: Option<Session>,
    page: vec::IntoIter<v1::Snapshot>,
    is_last: bool,
    returned: HashSet<SnapshotId>,
}

impl Pages {
    async fn next(&mut self) -> Result<Option<Snapshot>> {
        let mut may_retry = true;
        loop {
            for listed in &mut self.page {
                let snapshot = Snapshot::from_wire(listed)?;
                if self.query.takes(&snapshot) && self.returned.insert(snapshot.id) {
                    return Ok(Some(snapshot));
                }
            }
            if self.is_last {
                return Ok(None);
            }
            match self.receive().await {
                Ok(page) => (self.page, self.is_last) = (page.snapshots.into_iter(), page.last),
                Err(error) if error.is_transient() && mem::take(&mut may_retry) => {
                    self.session = None
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn receive(&mut self) -> Result<v1::SnapshotPage> {
        let session = match &mut self.session {
            Some(session) => session,
            none => {
                let session = none.insert(self.client.connection.session(Rpc::List).await?);
                session.queue(request::Kind::ListSnapshots(self.query.to_wire()))?;
                session
            }
        };
        match session.receive().await? {
            reply::Kind::Snapshots(page) => Ok(page),
            _ => Err(Error::unexpected_reply()),
        }
    }
}

impl Stream for Snapshots {
    type Item = Result<Snapshot>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Snapshots {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshots").finish_non_exhaustive()
    }
}
