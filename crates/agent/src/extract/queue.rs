//! The bounded queue between the task that fetches a snapshot and the thread that writes it out.

use tokio::sync::mpsc;

use crate::reader::fetcher::Fetched;
use crate::{Entry, Error, Gap, Result, TreePath};

const BATCH_BYTES: usize = 1 << 20;
const BATCH_ITEMS: usize = 1024;
const QUEUED_BATCHES: usize = 4;

pub(super) fn channel() -> (ItemSender, ItemReceiver) {
    let (sender, receiver) = mpsc::channel(QUEUED_BATCHES);
    (
        ItemSender { sender, batch: Vec::new(), bytes: 0 },
        ItemReceiver { receiver, batch: Vec::new().into_iter() },
    )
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

/// The end of the queue that the consuming thread holds.
pub(crate) struct ItemReceiver {
    receiver: mpsc::Receiver<Vec<Item>>,
    batch: std::vec::IntoIter<Item>,
}

impl ItemReceiver {
    /// Waits for the next item. It fails if the fetching task has failed or was dropped.
    pub(crate) fn next(&mut self) -> Result<Item> {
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
    ) -> impl Iterator<Item = Result<Fetched>> + use<'_> {
        let mut left = entry.stored_len();
        std::iter::from_fn(move || {
            (left > 0).then(|| {
                let Item::Piece(piece) = self.next()? else { return Err(Error::WorkerLost) };
                left = left.saturating_sub(piece.len());
                Ok(piece)
            })
        })
    }
}

/// The end of the queue that the fetching task holds. It sends in batches, to wake the thread less.
pub(super) struct ItemSender {
    sender: mpsc::Sender<Vec<Item>>,
    batch: Vec<Item>,
    bytes: usize,
}

impl ItemSender {
    pub(super) async fn push(&mut self, item: Item) -> Result<()> {
        if let Item::Piece(Fetched::Content(bytes)) = &item {
            self.bytes += bytes.len();
        }
        self.batch.push(item);
        let is_full = self.bytes >= BATCH_BYTES || self.batch.len() >= BATCH_ITEMS;
        if is_full { self.flush().await } else { Ok(()) }
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        self.sender.send(std::mem::take(&mut self.batch)).await.map_err(|_| Error::WorkerLost)
    }
}
