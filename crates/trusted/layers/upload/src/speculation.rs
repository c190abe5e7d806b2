//! Makes deltas ahead of the serial stage, against chunks that the store already has.
//!
//! Such a speculative delta knows neither the upload's own latest chunks nor what came before its
//! request. So the reducer takes it only where those would have made little difference.

use alloc::{boxed::Box, sync::Arc, vec::Vec};

use sealstore_format::{ChunkId, FrameClass, MAX_FRAMES_NEEDED, Tier};
use sealstore_keys::Keys;
use sealstore_read::{Reader, Record};
use sealstore_write::{Base, BaseHint, BasePosition, BaseRules, DeltaMaker};

use crate::{
    context::UploadContext,
    locality::BaseScope,
    prepare::{Prepared, SpeculativeDelta},
};

/// For a smaller chunk, the records of its base could take more memory than its content.
const MIN_BYTES: usize = 2 << 10;

pub(crate) fn speculate(cx: &UploadContext, runs: &mut [Vec<Prepared>]) {
    let (keys, version) = (cx.log.keys(), cx.log.directory.version());
    let depth = cx.reduction.delta_depth;
    let (mut deltas, mut tried) = (DeltaMaker::default(), hashbrown::HashSet::new());
    for run in runs {
        deltas.hint = BaseHint::default();
        for chunk in run {
            if let Some(id) = chunk.stored_as {
                deltas.expect(BasePosition::After(id));
            } else if chunk.content.len() < MIN_BYTES || !tried.insert(chunk.label.fingerprint) {
                deltas.hint = BaseHint::default();
            } else if deltas.hint.leads_anywhere() || has_clear_favourite(chunk) {
                let (before, similar) = (deltas.hint, chunk.similar.into_iter().flatten());
                let base = encode(&mut deltas, cx.chunks.reader(), &keys, depth, chunk, similar);
                let delta = base.map(|base| (base, deltas.delta().to_vec()));
                let (generation, after) = (keys.newest(), deltas.hint);
                chunk.speculative =
                    Some(Box::new(SpeculativeDelta { version, generation, delta, before, after }));
            }
        }
    }
}

/// Whether two features name one chunk, which then outranks any that only position suggests.
fn has_clear_favourite(chunk: &Prepared) -> bool {
    let votes = |id| chunk.similar.iter().filter(|&&other| other == Some(id)).count();
    chunk.similar.into_iter().flatten().any(|id| votes(id) > 1)
}

/// Tries for a delta by an upload's rules.
pub(crate) fn encode(
    deltas: &mut DeltaMaker,
    reader: Reader<'_>,
    keys: &Keys,
    max_depth: u8,
    chunk: &Prepared,
    similar: impl Iterator<Item = ChunkId>,
) -> Option<Base> {
    if chunk.scope == BaseScope::Nothing {
        return None;
    }
    let (domain, tags) = (chunk.domain, chunk.label.tags);
    let rules = BaseRules {
        reader,
        keys,
        class: FrameClass { tier: Tier::Fresh, domain, tags, origin: keys.newest() },
        max_depth,
        max_frames: MAX_FRAMES_NEEDED,
        is_eligible: &|_| true,
        may_read: &|closure: &[Arc<Record>]| {
            chunk.scope == BaseScope::Any || reader.is_cached(closure)
        },
    };
    deltas.encode(rules, &chunk.content, similar)
}
