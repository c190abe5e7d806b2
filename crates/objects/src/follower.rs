//! Keeps a bucket's index up to date with its journal, whoever writes that.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use sealstore_client::{Journal, SnapshotId};
use tokio::sync::MutexGuard;

use crate::{
    Error, Result,
    chain::{Block, Chain, Link},
    index::Index,
    store::Store,
};

/// A bucket as of one commit. Its index moves on with later commits to the same journal.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) journal: Journal,
    pub(crate) index: Arc<Index>,
    /// As in its [`Chain`].
    pub(crate) changed_since: Option<u64>,
}

pub(crate) struct Position {
    pub(crate) view: View,
    pub(crate) chain: Chain,
}

pub(crate) struct Follower {
    pub(crate) store: Arc<Store>,
    pub(crate) name: String,
    /// A copy of the position's view, so that a read need not wait for a commit that is under way.
    latest: Mutex<Option<View>>,
    position: tokio::sync::Mutex<Option<Position>>,
    /// The journals that have held the bucket. None of the former ones can come back.
    followed: Mutex<HashSet<SnapshotId>>,
}

impl View {
    /// The bytes of the journal that are in no object or part. That includes its records, and the
    /// content of puts that have failed.
    pub(crate) fn waste(&self) -> u64 {
        self.journal.size.saturating_sub(self.index.usage().content_bytes)
    }

    /// Whether it has all that `journal` has.
    pub(crate) fn covers(&self, journal: &Journal) -> bool {
        self.journal.id == journal.id
            && self.journal.size >= journal.size
            && !self.index.has_failed()
    }
}

impl Follower {
    pub(crate) fn new(store: Arc<Store>, name: String) -> Arc<Self> {
        let (latest, position, followed) = Default::default();
        Arc::new(Self { store, name, latest, position, followed })
    }

    /// The last view, which another writer may have outdated.
    pub(crate) fn latest(&self) -> Option<View> {
        self.latest.lock().clone()
    }

    /// A view that has every commit that was made before this call.
    pub(crate) async fn refresh(self: &Arc<Self>) -> Result<View> {
        let before = self.latest();
        self.follow(before, self.store.journal(&self.name).await?).await
    }

    /// A view that has all that `listed` has, or else is of a later journal. `before` was the latest
    /// view when that listing began.
    pub(crate) async fn follow(
        self: &Arc<Self>,
        before: Option<View>,
        listed: Journal,
    ) -> Result<View> {
        if before.is_some_and(|it| it.journal.id == listed.id && it.journal.size > listed.size) {
            return Err(Error::WentBack);
        }
        if let Some(view) = self.latest.lock().as_mut().filter(|view| view.covers(&listed)) {
            // A repair marks a journal without a commit.
            view.journal.damaged = listed.damaged;
            return Ok(view.clone());
        }
        // A task of its own outlasts a client that gives up, so a long first read is done only once.
        let follower = self.clone();
        tokio::spawn(async move { follower.catch_up(listed).await }).await?
    }

    async fn catch_up(&self, mut listed: Journal) -> Result<View> {
        let mut position = self.position.lock().await;
        let followed = self.latest().map(|it| it.journal.id);
        if followed.is_some_and(|id| id != listed.id) {
            // The listing may be the older of the two, and only a new one can tell.
            listed = self.store.journal(&self.name).await?;
        }
        if followed != Some(listed.id) {
            if self.followed.lock().contains(&listed.id) {
                return Err(Error::WentBack);
            }
            self.store.verify(&listed).await?;
        }
        position.take_if(|it| it.view.index.has_failed());
        let known = position.as_ref().filter(|it| it.view.journal.id == listed.id);
        if let Some(known) = known.filter(|it| it.view.covers(&listed)) {
            return Ok(known.view.clone());
        }
        let end = known.map_or(0, |it| it.chain.end);
        let links = Link::walk(&self.store, listed.id, end, listed.size).await?;
        // If what follows fails halfway, the next call starts afresh.
        let (index, mut chain) = match position.take().filter(|_| end > 0) {
            Some(Position { view, chain }) => (view.index, chain),
            None => (self.store.index_file.index().await?, Chain::new()),
        };
        for link in links {
            index.apply(chain.push(link.block(&self.store, listed.id).await?)?).await?;
        }
        let view = View { journal: listed, index, changed_since: chain.changed_since };
        self.publish(&mut position, Position { view: view.clone(), chain });
        Ok(view)
    }

    /// Keeps the index from moving on, so that a commit can be judged against it.
    pub(crate) async fn hold(&self) -> MutexGuard<'_, Option<Position>> {
        self.position.lock().await
    }

    /// Takes in a commit that was made while the position was held, which saves reading it back.
    pub(crate) async fn advance(
        &self,
        position: &mut Option<Position>,
        journal: Journal,
        block: Block,
    ) -> Result<()> {
        let Some(Position { view, mut chain }) = position.take() else { return Ok(()) };
        view.index.apply(chain.push(block)?).await?;
        let view = View { journal, index: view.index, changed_since: chain.changed_since };
        self.publish(position, Position { view, chain });
        Ok(())
    }

    /// Takes in the journal that has replaced the bucket's while the position was held.
    pub(crate) fn succeed(
        &self,
        position: &mut Option<Position>,
        journal: Journal,
        index: Arc<Index>,
        chain: Chain,
    ) {
        let view = View { journal, index, changed_since: chain.changed_since };
        self.publish(position, Position { view, chain });
    }

    fn publish(&self, position: &mut Option<Position>, new: Position) {
        self.followed.lock().insert(new.view.journal.id);
        *self.latest.lock() = Some(new.view.clone());
        *position = Some(new);
    }
}
