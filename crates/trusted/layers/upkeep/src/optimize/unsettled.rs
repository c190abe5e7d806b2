//! Goes through the parts of a recipe that `optimize` has not dealt with yet.

use alloc::{vec, vec::Vec};

use sealstore_format::{ChunkId, ErrorCode, Link, Node, Result, Run, Tier};
use sealstore_read::read_node;

use crate::{
    ledger::{Flag, Mark},
    run::RunState,
};

/// Where a newest snapshot has changed, so much around the change is judged with it.
const STRETCH_BYTES: u64 = 16 << 20;

/// What a walk comes to.
pub(super) enum Step {
    /// The chunks of the next leaf.
    Chunks(Vec<ChunkId>),
    /// All beneath this node has been given.
    Finished(ChunkId),
    /// What comes next does not follow what came before.
    Gap,
}

enum Unread {
    Node(Link),
    Step(Step),
}

pub(super) struct UnsettledWalk {
    tier: Tier,
    unread: Vec<Unread>,
}

impl UnsettledWalk {
    /// For the newest tier it goes through a newest snapshot, and else through what none has.
    pub(super) fn new(run: &RunState, root: Link, tier: Tier) -> Result<Self> {
        let mut walk = Self { tier, unread: vec![] };
        walk.unread.extend(walk.is_unsettled(run, root)?.then_some(Unread::Node(root)));
        Ok(walk)
    }

    pub(super) fn next(&mut self, run: &RunState) -> Result<Option<Step>> {
        while let Some(next) = self.unread.pop() {
            let link = match next {
                Unread::Node(link) if run.ledger.try_set(link.id, Flag::Reached)? => link,
                Unread::Node(_) => continue,
                Unread::Step(step) => return Ok(Some(step)),
            };
            self.unread.push(Unread::Step(Step::Finished(link.id)));
            match read_node(run.reader().healing(), &link) {
                Ok(Node::Inner { children }) => self.enter(run, &children)?,
                Ok(Node::Leaf { runs, .. }) => {
                    return Ok(Some(Step::Chunks(runs.into_iter().flat_map(Run::ids).collect())));
                }
                Err(ErrorCode::Damaged) if run.ledger.is_lost(link.id)? => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn enter(&mut self, run: &RunState, children: &[Link]) -> Result<()> {
        let (mut wanted, mut bytes) = (Vec::new(), 0u64);
        let stretches = children.chunk_by(|before, _| {
            bytes = bytes.saturating_add(before.length);
            let goes_on = self.tier == Tier::Newest && before.level == 0 && bytes < STRETCH_BYTES;
            bytes = if goes_on { bytes } else { 0 };
            goes_on
        });
        for stretch in stretches {
            let mut has_news = false;
            for &child in stretch {
                has_news |= self.is_unsettled(run, child)?;
            }
            for &child in stretch {
                let is_wanted = has_news
                    && !run.ledger.find(child.id)?.is_some_and(Mark::is_laid_out_for_another);
                wanted.push(if is_wanted { Unread::Node(child) } else { Unread::Step(Step::Gap) });
            }
        }
        self.unread.extend(wanted.into_iter().rev());
        Ok(())
    }

    fn is_unsettled(&self, run: &RunState, link: Link) -> Result<bool> {
        Ok(run.ledger.find(link.id)?.is_some_and(|mark| match self.tier {
            Tier::Newest => !mark.has(Flag::Settled),
            _ => mark.is_outdated(),
        }))
    }
}
