//! The bounded queue between the task that fetches a snapshot and the thread that writes it out.

use std::ops::Range;

use tokio::sync::mpsc;

use crate::reader::fetcher::Fetched;
use crate::{Entry, Error, Gap, Result, TreePath};

const BATCH_BYTES: usize = 1 << 20;
const BATCH_ITEMS: usize = 1024;
const QUEUED_BATCHES: usize = 4;

pub(super) fn channel<I>() -> (ItemSender<I>, ItemReceiver<I>) {
    let (sender, receiver) = mpsc::channel(QUEUED_BATCHES);
    (
        ItemSender { sender, batch: Vec::new(), bytes: 0 },
        ItemReceiver { receiver, batch: Vec::new().into_iter() },
    )
}

/// What a queue carries: descriptions, and after each the pieces of the content that it wants.
pub(crate) trait Queued: Send + Sized + 'static {
    /// The range of the snapshot that follows this.
    fn wanted(&self) -> Range<u64>;
    fn from_piece(piece: Fetched) -> Self;
    fn into_piece(self) -> Option<Fetched>;
}

/// One item in the queue. Entries come in the order of their paths, each after its directory.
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
    Placeholder(TreePath),
    Piece(Fetched),
    End,
}

impl Queued for Item {
    fn wanted(&self) -> Range<u64> {
        if let Self::Entry(entry) = self { entry.stored() } else { 0..0 }
    }

    fn from_piece(piece: Fetched) -> Self {
        Self::Piece(piece)
    }

    fn into_piece(self) -> Option<Fetched> {
        if let Self::Piece(piece) = self { Some(piece) } else { None }
    }
}

/// The end of the queue that the consuming thread holds.
pub(crate) struct ItemReceiver<I = Item> {
    receiver: mpsc::Receiver<Vec<I>>,
    batch: std::vec::IntoIter<I>,
}

impl<I: Queued> ItemReceiver<I> {
    /// Waits for the next item. It fails if the fetching task has failed or was dropped.
    pub(crate) fn next(&mut self) -> Result<I> {
        loop {
            if let Some(item) = self.batch.next() {
                return Ok(item);
            }
            self.batch = self.receiver.blocking_recv().ok_or(Error::WorkerLost)?.into_iter();
        }
    }

    /// The pieces of the content of `entry`, which must have just come. Stop at the first error.
    pub(crate) fn content(
        &mut self,
        entry: &Entry,
    ) -> impl Iterator<Item = Result<Fetched>> + use<'_, I> {
        self.pieces(entry.stored_len())
    }

    /// The pieces of the next `left` bytes of content. Stop at the first error.
    pub(crate) fn pieces(
        &mut self,
        mut left: u64,
    ) -> impl Iterator<Item = Result<Fetched>> + use<'_, I> {
        std::iter::from_fn(move || {
            (left > 0).then(|| {
                let piece = self.next()?.into_piece().ok_or(Error::WorkerLost)?;
                left = left.saturating_sub(piece.len());
                Ok(piece)
            })
        })
    }
}

/// The end of the queue that the fetching task holds. It sends in batches, to wake the thread less.
pub(crate) struct ItemSender<I> {
    sender: mpsc::Sender<Vec<I>>,
    batch: Vec<I>,
    bytes: usize,
}

impl<I: Queued> ItemSender<I> {
    pub(super) async fn push_piece(&mut self, piece: Fetched) -> Result<()> {
        if let Fetched::Content(bytes) = &piece {
            self.bytes += bytes.len();
        }
        self.push(I::from_piece(piece)).await
    }

    pub(super) async fn push(&mut self, item: I) -> Result<()> {
        self.batch.push(item);
        let is_full = self.bytes >= BATCH_BYTES || self.batch.len() >= BATCH_ITEMS;
        if is_full { self.flush().await } else { Ok(()) }
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        self.sender.send(std::mem::take(&mut self.batch)).await.map_err(|_| Error::WorkerLost)
    }
}
