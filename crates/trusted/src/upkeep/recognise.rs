//! Heals what no twin can: chunks whose table is lost, and with it their fingerprints; and recipe
//! nodes, whose later versions name other chunks.
//!
//! The recipes still vouch for both. A leaf holds a digest of its chunks' fingerprints, so a later
//! leaf with the same digest has the same chunks in the same order. And a link holds the fingerprint
//! of its node, so a later node that has it, once the ids beneath are put back, is that node.
//!
//! The later snapshot may itself be marked as damaged. It may be so in another place, or it may have
//! been healed a moment ago.

use alloc::{collections::BTreeMap, vec::Vec};

use bytes::Bytes;
use sealstore_proto::internal::ShelfHead;

use super::{keeper::Keeper, ledger::Flag, pace::READ_EFFORT, renumber::Clues, walk::Snapshots};
use crate::{
    ErrorCode, Result,
    container::{Encoding, Row},
    ids::{ChunkId, Fingerprint, Run},
    read::unless_damaged,
    recipe::{Link, Node, read_node},
    require,
};

/// A run looks for so many nodes, and leaves the rest to the next.
const MAX_WANTED: usize = 1 << 14;
const LATEST_TRIED: usize = 32;

/// The parts of one tenant's damaged snapshots that a later one could make up for.
#[derive(Default)]
struct Wanted {
    /// The chunks of leaves, by their digests.
    leaves: BTreeMap<[u8; 32], Vec<Vec<Run>>>,
    /// The links to nodes that cannot be read, by level and length.
    nodes: BTreeMap<(u8, u64), Vec<Link>>,
    /// Those of them that are no leaves, each with its offset in its snapshot.
    inner: Vec<(u64, Link)>,
    count: usize,
    /// Read once a node is found that may be one of `nodes`.
    clues: Option<Clues>,
}

impl Keeper {
    /// Returns whether it has healed any. A node that is back may lead to more.
    pub(super) async fn heal_by_recipes(&mut self) -> Result<bool> {
        let shelves = self.store.log.moment().2;
        self.catch_up().await?;
        let mut has_healed = false;
        // Each tenant by itself, so that this shows the host no likeness between two.
        for shelf in shelves {
            let mut wanted = Wanted::default();
            self.walk(&shelf, true, |keeper, offset, link, node| {
                keeper.want(&mut wanted, offset, link, node)
            })
            .await?;
            if wanted.count > 0 {
                self.walk(&shelf, false, |keeper, _, link, node| {
                    let Some(node) = node else { return Ok(()) };
                    keeper.offer(&mut wanted, link, node).map(|healed| has_healed |= healed)
                })
                .await?;
                has_healed |= self.offer_ranges(&shelf, &mut wanted).await?;
                self.commit().await?;
            }
        }
        Ok(has_healed)
    }

    /// Shows `visit` each node, after its offset, of all snapshots or of only those marked as damaged.
    async fn walk(
        &mut self,
        shelf: &ShelfHead,
        only_damaged: bool,
        mut visit: impl FnMut(&mut Self, u64, Link, Option<&Node>) -> Result<()>,
    ) -> Result<()> {
        let (mut snapshots, mut has_flags) = (Snapshots::new(core::slice::from_ref(shelf)), false);
        while let Some((_, shelved)) = snapshots.next(&self.store)? {
            let is_meant = shelved.snapshot.damaged || !only_damaged;
            let mut unread =
                Vec::from_iter(shelved.root.filter(|_| is_meant).map(|root| (0, root)));
            while let Some((offset, link)) = unread.pop() {
                if self.ledger.with(link.id, |mark| mark.set(Flag::Searched))? == Some(true) {
                    has_flags = true;
                    let node = unless_damaged(read_node(self.reader(), &link))?;
                    if let Some(Node::Inner { children }) = &node {
                        let mut end = offset + link.length;
                        unread.extend(children.iter().rev().map(|&child| {
                            end -= child.length;
                            (end, child)
                        }));
                    }
                    visit(self, offset, link, node.as_ref())?;
                    self.commit_if_full().await?;
                    self.pace.spend(READ_EFFORT).await;
                }
            }
        }
        for page in (0..self.ledger.pages()).filter(|_| has_flags) {
            self.ledger.change_marks(page, |mark| mark.clear(Flag::Searched))?;
            self.pace.spend(READ_EFFORT / 8).await;
        }
        Ok(())
    }

    pub(super) fn is_unhealed(&self, id: ChunkId) -> Result<bool> {
        Ok(self.ledger.is_lost(id)? && self.rewriter.record(id).is_none())
    }

    /// Whether a chunk is lost, and no table says what it was.
    pub(super) fn is_nameless(&self, id: ChunkId) -> Result<bool> {
        let Some(home) = self.ledger.home(id)?.filter(|home| home.is_lost) else {
            return Ok(false);
        };
        let container = self.ledger.container(home.container)?;
        Ok(container.is_some_and(|it| it.is_tableless) && self.rewriter.record(id).is_none())
    }

    fn want(
        &self,
        wanted: &mut Wanted,
        offset: u64,
        link: Link,
        node: Option<&Node>,
    ) -> Result<()> {
        match node {
            _ if wanted.count >= MAX_WANTED => return Ok(()),
            None if self.is_unhealed(link.id)? => {
                wanted.inner.extend((link.level > 0).then_some((offset, link)));
                wanted.nodes.entry((link.level, link.length)).or_default().push(link)
            }
            Some(Node::Leaf { runs, digest, .. })
                if ids(runs).any(|id| self.is_nameless(id) == Ok(true)) =>
            {
                wanted.leaves.entry(*digest).or_default().push(runs.clone())
            }
            _ => return Ok(()),
        }
        wanted.count += 1;
        Ok(())
    }

    fn offer(&mut self, wanted: &mut Wanted, link: Link, node: &Node) -> Result<bool> {
        let mut has_healed = false;
        if let Node::Leaf { runs, digest, .. } = node {
            for old in wanted.leaves.get(digest).into_iter().flatten() {
                for (lost, twin) in ids(old).zip(ids(runs)) {
                    if self.is_nameless(lost)? && !self.is_nameless(twin)? {
                        has_healed |= unless_damaged(self.adopt(lost, twin, None))?.is_some();
                    }
                }
            }
        }
        for &lost in wanted.nodes.get(&(link.level, link.length)).into_iter().flatten() {
            has_healed |= self.try_node(&mut wanted.clues, lost, link, 0)?;
        }
        Ok(has_healed)
    }

    /// Looks for each lost inner node at its own offset in the latest snapshots.
    async fn offer_ranges(&mut self, shelf: &ShelfHead, wanted: &mut Wanted) -> Result<bool> {
        let mut snapshots = Snapshots::new(core::slice::from_ref(shelf));
        // Counted apart, so that many damaged ones do not hide a sound one behind them.
        let (mut sound, mut damaged, mut has_healed) = (0, 0, false);
        while sound < LATEST_TRIED
            && !wanted.inner.is_empty()
            && let Some((_, shelved)) = snapshots.next(&self.store)?
        {
            let tried = if shelved.snapshot.damaged { &mut damaged } else { &mut sound };
            let Some(root) = shelved.root.filter(|_| *tried < LATEST_TRIED) else { continue };
            *tried += 1;
            for &(offset, lost) in &wanted.inner {
                has_healed |= self.try_node(&mut wanted.clues, lost, root, offset)?;
                self.commit_if_full().await?;
                self.pace.spend(READ_EFFORT).await;
            }
        }
        Ok(has_healed)
    }

    fn try_node(
        &mut self,
        clues: &mut Option<Clues>,
        lost: Link,
        later: Link,
        offset: u64,
    ) -> Result<bool> {
        if !self.is_unhealed(lost.id)? {
            return Ok(false);
        }
        let clues = match clues {
            Some(clues) => clues,
            none => none.insert(self.gather_clues()?),
        };
        Ok(unless_damaged(self.put_ids_back(clues, lost, later, offset))?.is_some())
    }

    /// Stores the content of `twin`, or else this `node`, under the id `lost`.
    pub(super) fn adopt(
        &mut self,
        lost: ChunkId,
        twin: ChunkId,
        node: Option<Bytes>,
    ) -> Result<()> {
        let twin = self.reader().record(twin)?;
        let (encoding, content) = match node {
            Some(node) => (Encoding::Node, node),
            None => (Encoding::Whole, self.reader().verified(&twin)?),
        };
        let row = Row {
            id: lost,
            fingerprint: Fingerprint::of(&content),
            length: content.len() as u32,
            encoding,
            ..twin.row.clone()
        };
        // A privacy scheme has counted each copy that the host could find, and this is one more.
        let lane = twin.frame.lane;
        require(!lane.tags.hides_twins() || encoding == Encoding::Node, ErrorCode::Damaged)?;
        self.rewriter.add(&self.store, lane, row, &content)?;
        self.note_healed(lost)
    }
}

fn ids(runs: &[Run]) -> impl Iterator<Item = ChunkId> {
    runs.iter().flat_map(|run| run.ids())
}
