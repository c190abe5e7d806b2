//! Reads the selected entries from the manifest, as many at a time as fit in memory.

use std::ops::Range;

use super::selection::Selection;
use super::{Filter, Item, ItemSender, Queued, Unmatched};
use crate::reader::manifest::ManifestReader;
use crate::{Error, Result, TreePath};

/// The content of this many entries is asked for at once.
const ROUND_ENTRIES: usize = 16 << 10;
const ROUND_MEMORY_BYTES: usize = 16 << 20;

/// The selected items, without content. The last is [`Item::End`].
pub(crate) struct Rounds<'a> {
    manifest: ManifestReader<'a>,
    selection: Selection<'a>,
    /// What is left to read. It is `None` after the last round.
    ordinals: Option<Range<u64>>,
}

impl<'a> Rounds<'a> {
    pub(crate) async fn start(
        mut manifest: ManifestReader<'a>,
        filter: &'a Filter,
        unmatched: &'a mut Unmatched,
    ) -> Result<Self> {
        let mut selection = Selection::new(filter, unmatched);
        let common = filter.scopes().into_iter().reduce(|a, b| a.common_part(&b));
        let scope = match filter.top == filter.base {
            true => filter.base.join_path(&common.unwrap_or_default()),
            false => filter.top.clone(),
        };
        let ordinals = Some(manifest.subtree(&scope).await?);
        let parents = std::iter::successors(scope.parent(), TreePath::parent);
        let parents: Vec<_> = parents.take_while(|it| it.starts_with(&filter.top)).collect();
        for parent in parents.into_iter().rev() {
            match manifest.lookup(&parent).await {
                Ok(found) => found.into_iter().for_each(|(_, entry)| selection.offer(entry)),
                Err(Error::ListingLost(_)) => selection.offer_placeholder(parent),
                Err(error) => return Err(error),
            }
        }
        Ok(Self { manifest, selection, ordinals })
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Vec<Item>>> {
        let Self { manifest, selection, ordinals: Some(ordinals) } = self else { return Ok(None) };
        while selection.selected.len() < ROUND_ENTRIES
            && selection.memory_bytes < ROUND_MEMORY_BYTES
        {
            match manifest.take(ordinals).await {
                Ok(Some(entry)) => selection.offer(entry),
                Ok(None) if !selection.has_selected => return Err(Error::NothingMatched),
                Ok(None) => {
                    selection.selected.push(Item::End);
                    self.ordinals = None;
                    break;
                }
                Err(Error::ListingLost(gap)) => selection.offer_gap(gap),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(selection.take()))
    }

    /// Sends `items`, each followed by the content that it wants.
    pub(crate) async fn send<I: Queued>(
        &mut self,
        items: Vec<I>,
        sender: &mut ItemSender<I>,
    ) -> Result<()> {
        self.manifest.fetcher().start(items.iter().map(I::wanted));
        for item in items {
            let mut range = item.wanted();
            sender.push(item).await?;
            while !range.is_empty() {
                let piece = self.manifest.fetcher().next_piece().await?;
                range.start += piece.len();
                sender.push_piece(piece).await?;
            }
        }
        sender.flush().await
    }

    /// Sends every item with all its content.
    pub(crate) async fn send_all(mut self, mut sender: ItemSender<Item>) -> Result<()> {
        while let Some(items) = self.next().await? {
            self.send(items, &mut sender).await?;
        }
        Ok(())
    }
}
