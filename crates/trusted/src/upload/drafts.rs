//! Makes deltas ahead of the serial stage, against chunks that the store already has.
//!
//! A draft knows neither the upload's own latest chunks nor what came before its run. So the
//! reducer takes it only where those would have made little difference.

use alloc::{boxed::Box, sync::Arc, vec::Vec};

use super::{locality::Reach, prepare::Prepared};
use crate::{
    bases::{Base, DeltaMaker, Position, Sources, Trail},
    container::{Lane, MAX_FRAMES_NEEDED, Record, Tier},
    directory::Version,
    ids::ChunkId,
    keys::{Generation, Keys},
    read::Reader,
    store::Store,
};

/// For a smaller chunk, the records of a draft could take more memory than its content.
const MIN_BYTES: usize = 2 << 10;

pub(super) struct Draft {
    /// Of the directory and the keys, when the base was chosen.
    pub(super) version: Version,
    pub(super) generation: Generation,
    /// Absent if no base was good enough.
    pub(super) delta: Option<(Base, Vec<u8>)>,
    pub(super) before: Trail,
    pub(super) after: Trail,
}

pub(super) fn draft(store: &Store, runs: &mut [Vec<Prepared>]) {
    if store.settings.delta_depth == 0 {
        return;
    }
    let (keys, version) = (store.keys(), store.directory.version());
    let (mut deltas, mut drafted) = (DeltaMaker::default(), hashbrown::HashSet::new());
    for run in runs {
        deltas.trail = Trail::default();
        for chunk in run {
            if let Some(id) = chunk.stored_as {
                deltas.expect(Position::After(id));
            } else if chunk.content.len() < MIN_BYTES || !drafted.insert(chunk.label.fingerprint) {
                deltas.trail = Trail::default();
            } else if deltas.trail.leads_anywhere() || has_clear_favourite(chunk) {
                let (before, similar) = (deltas.trail, chunk.similar.into_iter().flatten());
                let base = encode(&mut deltas, Reader::new(store), &keys, chunk, similar);
                let delta = base.map(|base| (base, deltas.delta().to_vec()));
                let (generation, after) = (keys.newest(), deltas.trail);
                chunk.draft = Some(Box::new(Draft { version, generation, delta, before, after }));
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
pub(super) fn encode(
    deltas: &mut DeltaMaker,
    reader: Reader<'_>,
    keys: &Keys,
    chunk: &Prepared,
    similar: impl Iterator<Item = ChunkId>,
) -> Option<Base> {
    if chunk.reach == Reach::Nothing {
        return None;
    }
    let sources = Sources {
        reader,
        keys,
        lane: Lane {
            tier: Tier::Fresh,
            domain: chunk.domain,
            tags: chunk.label.tags,
            origin: keys.newest(),
        },
        max_depth: reader.store().settings.delta_depth,
        max_frames: MAX_FRAMES_NEEDED,
        is_eligible: &|_| true,
        may_read: &|closure: &[Arc<Record>]| chunk.reach == Reach::Any || reader.is_cached(closure),
    };
    deltas.encode(sources, &chunk.content, similar)
}
