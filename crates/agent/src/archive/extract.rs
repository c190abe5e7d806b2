//! Feeds chosen entries and their content to a thread that restores or exports them.

use tokio::sync::mpsc;

use super::chooser::Chooser;
use super::{Archive, Gap, Piece};
use crate::{Entry, Error, Patterns, Result, TreePath, worker};

/// The content of this many entries is asked for at once.
const ROUND_ENTRIES: usize = 16 << 10;
const ROUND_WEIGHT: usize = 16 << 20;
const BATCH_BYTES: usize = 1 << 20;
const BATCH_ITEMS: usize = 1024;
const QUEUED_BATCHES: usize = 4;

pub(crate) const ORPHAN: &str = "it lies under something that is not a directory";
pub(crate) const STAND_IN: &str = "this directory's mode, owner and time are lost";

/// What to take out of a snapshot. By default, everything.
#[derive(Clone, Debug, Default)]
pub struct Extract {
    pub(crate) include: Patterns,
}

impl Extract {
    /// Takes everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes only what `patterns` match, all under it, and the directories that lead there. A
    /// pattern with no leading `/` matches at any depth. No patterns take everything.
    pub fn include(mut self, patterns: Patterns) -> Self {
        self.include = patterns;
        self
    }
}

/// Entries come in the order of their paths, each after its directory.
pub(crate) enum Item {
    /// An entry, whose content follows.
    Entry(Box<Entry>),
    /// Another name for the entry that came with this path.
    Link(Box<Entry>, TreePath),
    /// An entry under something that is not a directory. No honest backup makes one.
    Orphan(TreePath),
    /// Entries that are lost.
    Gap(Box<Gap>),
    /// A directory whose own entry was in a gap.
    StandIn(TreePath),
    Piece(Piece),
    End,
}

/// The consuming thread's end.
pub(crate) struct Items {
    receiver: mpsc::Receiver<Vec<Item>>,
    batch: std::vec::IntoIter<Item>,
}

impl Items {
    /// Fails if the feeding task failed or was dropped.
    pub(crate) fn next(&mut self) -> Result<Item> {
        loop {
            if let Some(item) = self.batch.next() {
                return Ok(item);
            }
            self.batch = self.receiver.blocking_recv().ok_or(Error::WorkerLost)?.into_iter();
        }
    }

    /// Passes `take` each piece of the content of `entry`, which must have just come.
    pub(crate) fn content(
        &mut self,
        entry: &Entry,
        mut take: impl FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let mut left = entry.stored_len();
        while left > 0 {
            let Item::Piece(piece) = self.next()? else { return Err(Error::WorkerLost) };
            left = left.saturating_sub(piece.len());
            take(piece)?;
        }
        Ok(())
    }
}

impl Archive {
    /// Runs `consume` on a thread, and feeds it what `extract` selects.
    pub(crate) async fn extract<T: Send + 'static>(
        &mut self,
        extract: &Extract,
        consume: impl FnOnce(Items) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel(QUEUED_BATCHES);
        let consumed = worker::spawn(|| consume(Items { receiver, batch: Vec::new().into_iter() }));
        let fed = self.feed(&extract.include, Outbox { sender, batch: Vec::new(), bytes: 0 }).await;
        // When one side fails, the other merely finds it gone.
        match (fed, consumed.await) {
            (Ok(()) | Err(Error::WorkerLost), consumed) => consumed,
            (Err(error), _) => Err(error),
        }
    }

    async fn feed(&mut self, include: &Patterns, mut outbox: Outbox) -> Result<()> {
        let mut chooser = Chooser::new(include)?;
        let scope = include.scope();
        let mut ordinals = self.subtree(&scope).await?;
        let parents: Vec<_> = std::iter::successors(scope.parent(), TreePath::parent).collect();
        for parent in parents.into_iter().rev() {
            match self.lookup(&parent).await {
                Ok(found) => found.into_iter().for_each(|(_, entry)| chooser.offer(entry)),
                Err(Error::ListingLost(_)) => chooser.offer_stand_in(parent),
                Err(error) => return Err(error),
            }
        }
        loop {
            match self.take(&mut ordinals).await {
                Ok(Some(entry)) => chooser.offer(entry),
                Ok(None) => break,
                Err(Error::ListingLost(gap)) => chooser.offer_gap(gap),
                Err(error) => return Err(error),
            }
            if chooser.chosen.len() >= ROUND_ENTRIES || chooser.weight >= ROUND_WEIGHT {
                self.send_round(chooser.take(), &mut outbox).await?;
            }
        }
        if !chooser.has_chosen {
            return Err(Error::NothingMatched);
        }
        self.send_round(chooser.take(), &mut outbox).await?;
        outbox.push(Item::End).await?;
        outbox.flush().await
    }

    async fn send_round(&mut self, items: Vec<Item>, outbox: &mut Outbox) -> Result<()> {
        let stored =
            |item: &Item| if let Item::Entry(entry) = item { entry.stored() } else { 0..0 };
        self.fetcher.start(items.iter().map(stored));
        for item in items {
            let mut range = stored(&item);
            outbox.push(item).await?;
            while !range.is_empty() {
                let piece = self.fetcher.next_piece().await?;
                range.start += piece.len();
                outbox.push(Item::Piece(piece)).await?;
            }
        }
        Ok(())
    }
}

struct Outbox {
    sender: mpsc::Sender<Vec<Item>>,
    batch: Vec<Item>,
    bytes: usize,
}

impl Outbox {
    async fn push(&mut self, item: Item) -> Result<()> {
        if let Item::Piece(Piece::Content(bytes)) = &item {
            self.bytes += bytes.len();
        }
        self.batch.push(item);
        let is_full = self.bytes >= BATCH_BYTES || self.batch.len() >= BATCH_ITEMS;
        if is_full { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        self.sender.send(std::mem::take(&mut self.batch)).await.map_err(|_| Error::WorkerLost)
    }
}
