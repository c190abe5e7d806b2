//! Feeds chosen entries and their content to a thread that restores or exports them.

mod digest;
mod queue;
mod selection;

use crate::reader::manifest::ManifestReader;
use crate::{Error, Patterns, Result, TreePath, worker};
pub(crate) use digest::ContentCheck;
use queue::ItemSender;
pub(crate) use queue::{Item, ItemReceiver};
use selection::Selection;

/// The content of this many entries is asked for at once.
const ROUND_ENTRIES: usize = 16 << 10;
const ROUND_MEMORY_BYTES: usize = 16 << 20;
pub(crate) const ORPHAN: &str = "it lies under something that is not a directory";
pub(crate) const PLACEHOLDER: &str = "this directory's mode, owner and time are lost";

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

/// Runs `consume` on a thread, and feeds it the entries that `extract` selects, with their content.
pub(crate) async fn run<T: Send + 'static>(
    manifest: ManifestReader<'_>,
    extract: &Extract,
    consume: impl FnOnce(ItemReceiver) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, items) = queue::channel();
    let consumed = worker::spawn(|| consume(items));
    let fed = Feeder { manifest, sender }.feed(&extract.include).await;
    // When one side fails, the other only sees a closed queue. Return the error of the side that
    // failed first.
    match (fed, consumed.await) {
        (Ok(()) | Err(Error::WorkerLost), consumed) => consumed,
        (Err(error), _) => Err(error),
    }
}

/// Fetches the selected entries and their content, and sends them into the queue.
struct Feeder<'a> {
    manifest: ManifestReader<'a>,
    sender: ItemSender,
}

impl Feeder<'_> {
    /// Takes `self`, so that the queue closes when this returns and the thread cannot wait forever.
    async fn feed(mut self, include: &Patterns) -> Result<()> {
        let mut selection = Selection::new(include)?;
        let scope = include.scope();
        let mut ordinals = self.manifest.subtree(&scope).await?;
        let parents: Vec<_> = std::iter::successors(scope.parent(), TreePath::parent).collect();
        for parent in parents.into_iter().rev() {
            match self.manifest.lookup(&parent).await {
                Ok(found) => found.into_iter().for_each(|(_, entry)| selection.offer(entry)),
                Err(Error::ListingLost(_)) => selection.offer_placeholder(parent),
                Err(error) => return Err(error),
            }
        }
        loop {
            match self.manifest.take(&mut ordinals).await {
                Ok(Some(entry)) => selection.offer(entry),
                Ok(None) => break,
                Err(Error::ListingLost(gap)) => selection.offer_gap(gap),
                Err(error) => return Err(error),
            }
            if selection.selected.len() >= ROUND_ENTRIES
                || selection.memory_bytes >= ROUND_MEMORY_BYTES
            {
                self.send_round(selection.take()).await?;
            }
        }
        if !selection.has_selected {
            return Err(Error::NothingMatched);
        }
        self.send_round(selection.take()).await?;
        self.sender.push(Item::End).await?;
        self.sender.flush().await
    }

    async fn send_round(&mut self, items: Vec<Item>) -> Result<()> {
        let stored =
            |item: &Item| if let Item::Entry(entry) = item { entry.stored() } else { 0..0 };
        self.manifest.fetcher().start(items.iter().map(stored));
        for item in items {
            let mut range = stored(&item);
            self.sender.push(item).await?;
            while !range.is_empty() {
                let piece = self.manifest.fetcher().next_piece().await?;
                range.start += piece.len();
                self.sender.push(Item::Piece(piece)).await?;
            }
        }
        Ok(())
    }
}
