//! The parallel stage of an upload: fingerprints, both phases of deduplication, and sketches.

use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::Ordering;

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use sealstore_proto::{
    limits::{MAX_CHUNK_BYTES, MAX_CHUNKS_BYTES, MAX_CHUNKS_COUNT},
    v1,
};
use sealstore_similarity::Sketch;

use crate::{
    ErrorCode, Result,
    container::Record,
    ids::{ChunkId, DomainId, Fingerprint, SegmentId},
    keys::Tag,
    read::{Reader, Segment},
    require,
    store::Store,
};

/// A chunk, with all that can be learned of it without knowing the chunks before it.
pub(super) struct Prepared {
    pub(super) content: Bytes,
    pub(super) fingerprint: Fingerprint,
    pub(super) stored_as: Option<ChunkId>,
    pub(super) sketch: Option<Sketch>,
    /// For each feature of the sketch, the last stored chunk that has it.
    pub(super) similar: [Option<Arc<Record>>; Sketch::FEATURES],
}

pub(super) fn split(message: v1::Chunks) -> Result<Vec<Bytes>> {
    let lengths = message.lengths.iter().map(|&length| length as usize);
    let total: usize = lengths.clone().sum();
    let is_valid = message.lengths.len() <= MAX_CHUNKS_COUNT
        && lengths.clone().all(|length| (1..=MAX_CHUNK_BYTES).contains(&length))
        && total <= MAX_CHUNKS_BYTES;
    require(is_valid, ErrorCode::BadRequest)?;
    let mut content = message.content.clone();
    if message.lz4 {
        let mut unpacked = vec![0; total];
        let length = lz4_flex::block::decompress_into(&content, &mut unpacked)
            .map_err(|_| ErrorCode::BadRequest)?;
        unpacked.truncate(length);
        content = unpacked.into();
    }
    require(content.len() == total, ErrorCode::BadRequest)?;
    Ok(lengths.map(|length| content.split_to(length)).collect())
}

pub(super) fn prepare(store: &Store, domain: DomainId, chunks: Vec<Bytes>) -> Vec<Prepared> {
    let start = |content: Bytes| Prepared {
        fingerprint: Fingerprint::of(&content),
        content,
        stored_as: None,
        sketch: None,
        similar: Default::default(),
    };
    let mut batch: Vec<Prepared> = chunks.into_iter().map(start).collect();
    find_duplicates(store, &mut batch);
    if store.settings.delta_depth > 0 {
        find_similar(store, domain, &mut batch);
    }
    batch
}

/// The ids of those of these chunks that the host's index leads to.
pub(super) fn find_stored(
    store: &Store,
    fingerprints: &[Fingerprint],
) -> HashMap<Fingerprint, ChunkId> {
    let (keys, mut found) = (store.keys(), HashMap::new());
    let tag = |fingerprint: &Fingerprint| keys.fingerprint_tag(fingerprint);
    look_up(store, fingerprints, tag, |fingerprint, segment| {
        found.extend(segment.find(fingerprint).map(|record| (*fingerprint, record.row.id)));
    });
    found
}

fn find_duplicates(store: &Store, batch: &mut [Prepared]) {
    let mut frequent = store.host.wait_for(&store.frequent);
    batch.iter_mut().for_each(|chunk| chunk.stored_as = frequent.observe(&chunk.fingerprint));
    drop(frequent);

    let rest: Vec<_> = batch
        .iter()
        .filter(|chunk| chunk.stored_as.is_none())
        .map(|chunk| chunk.fingerprint)
        .collect();
    let found = find_stored(store, &rest);
    let mut frequent = store.host.wait_for(&store.frequent);
    found.iter().for_each(|(&fingerprint, &id)| frequent.offer(fingerprint, id));
    drop(frequent);
    for chunk in batch.iter_mut().filter(|chunk| chunk.stored_as.is_none()) {
        chunk.stored_as = found.get(&chunk.fingerprint).copied();
    }

    let second_phase = rest.iter().filter(|fingerprint| found.contains_key(*fingerprint)).count();
    let counters = &store.counters;
    counters.chunks.fetch_add(batch.len() as u64, Ordering::Relaxed);
    counters.first_phase_duplicates.fetch_add((batch.len() - rest.len()) as u64, Ordering::Relaxed);
    counters.second_phase_duplicates.fetch_add(second_phase as u64, Ordering::Relaxed);
}

fn find_similar(store: &Store, domain: DomainId, batch: &mut [Prepared]) {
    let mut seen = HashSet::new();
    // A repeat within the batch will be found as a duplicate of its first occurrence.
    for chunk in
        batch.iter_mut().filter(|chunk| chunk.stored_as.is_none() && seen.insert(chunk.fingerprint))
    {
        chunk.sketch = store.settings.sketch.sketch(&chunk.content);
    }
    let features: Vec<_> = batch
        .iter()
        .filter_map(|chunk| chunk.sketch)
        .flat_map(|sketch| sketch.features())
        .collect();
    let (keys, mut found) = (store.keys(), HashMap::new());
    look_up(
        store,
        &features,
        |&feature| keys.feature_tag(domain, feature),
        |&feature, segment| {
            let similar =
                segment.find_similar(feature).filter(|record| record.frame.domain == domain);
            found.extend(similar.map(|record| (feature, record.clone())));
        },
    );
    for chunk in batch {
        if let Some(sketch) = chunk.sketch {
            chunk.similar = sketch.features().map(|feature| found.get(&feature).cloned());
        }
    }
    // Decoding frames here keeps that work out of the serial stage, which reports any failure.
    let (reader, candidates) = (Reader::new(store), found.into_values().collect::<Vec<_>>());
    reader.with_bases(&candidates).and_then(|needed| reader.prefetch(&needed)).ok();
}

/// Asks the host's index about `keys` in one call, and lets `confirm` check each hit against the
/// segment's own table. An index that fails costs space, not the backup.
fn look_up<K>(
    store: &Store,
    keys: &[K],
    tag: impl Fn(&K) -> Tag,
    mut confirm: impl FnMut(&K, &Segment),
) {
    // Sorted and each once, so that the host sees neither their order nor their repeats.
    let mut tagged: Vec<(Tag, &K)> = keys.iter().map(|key| (tag(key), key)).collect();
    tagged.sort_unstable_by_key(|(tag, _)| u64::from(*tag));
    tagged.dedup_by_key(|(tag, _)| u64::from(*tag));
    let hits =
        store.host.find_tags(tagged.iter().map(|(tag, _)| *tag).collect()).unwrap_or_default();
    let mut by_segment: HashMap<SegmentId, Vec<&K>> = HashMap::new();
    for ((_, key), hit) in tagged.into_iter().zip(hits) {
        if let Some(segment) = hit {
            by_segment.entry(segment).or_default().push(key);
        }
    }
    let visit = |id, segment: &Arc<Segment>| {
        by_segment.get(&id).into_iter().flatten().for_each(|key| confirm(key, segment))
    };
    Reader::new(store).visit_segments(by_segment.keys().copied(), visit).ok();
}
