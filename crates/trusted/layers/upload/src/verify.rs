//! Makes sure that a recipe builds on nothing that the store knows to be damaged.
//!
//! An upload avoids the damage that is known when it makes each choice, so it has to go through a
//! recipe only where that is not enough: before it copies from a snapshot that no repair has judged
//! yet, and before it commits if more damage was found while it ran.

use alloc::{sync::Arc, vec::Vec};

use sealstore_format::{ChunkId, Link, LruBudget, Node, Result, Run, unless_damaged};
use sealstore_log::{DamageVersion, Log, Suspicion};
use sealstore_read::{
    Cache, ChunkStore, MIN_CACHE_BYTES, Reader, RecipeCheck, RecipeChecker, Sample, read_node,
};
use sealstore_write::UploadPins;

const NODES_A_JOB: usize = 16;
const CHECKED_BYTES: usize = 2 << 20;
const CHECKER_BYTES: usize = 64 << 10;

/// What an upload has made sure of. Each part holds for the damage that was known then.
pub(crate) struct Verified {
    /// The bases of its deltas can be read.
    pub(crate) bases: DamageVersion,
    /// All of its recipe can be read. Absent once it has copied what may be damaged.
    pub(crate) recipe: Option<DamageVersion>,
    /// It has published chunks, which may be the duplicates of lost ones.
    pub(crate) has_stored: bool,
    /// It has copied from an earlier snapshot.
    pub(crate) has_copied: bool,
    /// It was told that it may not copy from an earlier snapshot.
    pub(crate) was_refused: bool,
}

impl Verified {
    pub(crate) fn new(log: &Log) -> Self {
        let known = log.known_damage();
        let (has_stored, has_copied, was_refused) = Default::default();
        Self { bases: known, recipe: Some(known), has_stored, has_copied, was_refused }
    }
}

/// A walk through one recipe.
pub(crate) struct Verifier {
    /// What was known when the walk began.
    pub(crate) known: DamageVersion,
    suspicion: Arc<Suspicion>,
    check: RecipeCheck,
    checker: RecipeChecker,
    checked: LruBudget<ChunkId, ()>,
    /// The store's own cache may hold what the disk no longer does.
    cache: Cache,
}

impl Verifier {
    pub(crate) fn new(log: &Log, root: Option<Link>) -> Self {
        Self {
            known: log.known_damage(),
            suspicion: log.suspects.current(),
            check: RecipeCheck::new(root),
            checker: RecipeChecker::new(Sample::default(), CHECKER_BYTES),
            checked: LruBudget::new(CHECKED_BYTES),
            cache: Cache::new(MIN_CACHE_BYTES),
        }
    }

    /// Goes some way. At the end it says whether all of the recipe can be read.
    pub(crate) fn step(&mut self, chunks: &ChunkStore) -> Result<Option<bool>> {
        let reader = chunks.reader().through(&self.cache);
        let is_suspect =
            |id| Ok(reader.home(id)?.is_some_and(|it| self.suspicion.covers(it.container)));
        for _ in 0..NODES_A_JOB {
            let read = self.checker.step(reader, &mut self.check, &self.checked, &is_suspect)?;
            if read.is_none() || !self.check.lost.is_empty() {
                return Ok(Some(self.check.lost.is_empty()));
            }
        }
        Ok(None)
    }
}

/// A walk through only the nodes of a recipe, which is most of what a copy from it reads.
pub(crate) struct NodeWalk {
    unread: Vec<Link>,
    /// A subtree may recur all but endlessly.
    seen: LruBudget<ChunkId, ()>,
}

impl NodeWalk {
    pub(crate) fn new(root: Option<Link>) -> Self {
        Self { unread: Vec::from_iter(root), seen: LruBudget::new(CHECKED_BYTES) }
    }

    /// Goes some way, and returns whether it has ended. A node that cannot be read ends it, and
    /// becomes known as damage.
    pub(crate) fn step(&mut self, chunks: &ChunkStore) -> Result<bool> {
        for _ in 0..NODES_A_JOB {
            let Some(link) = self.unread.pop() else { break };
            if self.seen.get(&link.id).is_none() {
                self.seen.insert(link.id, (), 0);
                match unless_damaged(chunks.retrying(|| read_node(chunks.reader(), &link)))? {
                    Some(Node::Inner { children }) => self.unread.extend(children.iter().rev()),
                    Some(Node::Leaf { .. }) => {}
                    None => self.unread.clear(),
                }
            }
        }
        Ok(self.unread.is_empty())
    }
}

/// Whether `id`, and all that it builds on, is neither lost nor in a suspect.
pub(crate) fn is_clear(reader: Reader<'_>, suspicion: &Suspicion, id: ChunkId) -> Result<bool> {
    let chain = reader.record(id).and_then(|record| reader.with_bases(&[record]));
    let Some(chain) = unless_damaged(chain)? else { return Ok(false) };
    let is_unsuspected = !chain.iter().any(|record| record.is_in(suspicion));
    chain.iter().try_fold(is_unsuspected, |so_far, it| Ok(so_far && reader.is_sound(it.row.id)?))
}

/// Whether the deltas that an upload is about to publish can all be read. Once they are in the log
/// other uploads deduplicate against them, and a repair that is past would never flag them.
pub(crate) fn are_bases_readable(chunks: &ChunkStore, pins: &UploadPins) -> Result<bool> {
    let (suspicion, cache) = (chunks.log.suspects.current(), Cache::new(MIN_CACHE_BYTES));
    let reader = chunks.reader().through(&cache);
    let is_readable = |id| {
        // One that has no place yet is this upload's own, and its base is pinned as well.
        if reader.home(id)?.is_none() || is_clear(reader, &suspicion, id)? {
            return Ok(true);
        }
        // Most of a suspect is usually sound.
        let read = || reader.verified(&*reader.record(id)?);
        Ok(is_clear(reader, &Suspicion::default(), id)? && unless_damaged(read())?.is_some())
    };
    for id in pins.bases().into_iter().flat_map(Run::ids) {
        if !chunks.retrying_past_damage(|| is_readable(id), |is_readable| !is_readable)? {
            return Ok(false);
        }
    }
    Ok(true)
}
