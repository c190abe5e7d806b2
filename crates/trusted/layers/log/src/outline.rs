//! The part of a log entry that is stored in the clear, so that a store can be copied with no key.

use alloc::vec::Vec;

use bytes::Bytes;
use prost::Message;
use sealstore_format::distinct;
use sealstore_proto::internal::{ContainerName, LogEntry, Outline, Placement};

pub(crate) fn outline(entry: &LogEntry) -> Bytes {
    let restatement = entry.restatement.as_ref();
    let (placed, restated) =
        (entry.added.iter().chain(&entry.moved), restatement.map_or(&[][..], |it| &it.placements));
    let is_lost = |each: &&Placement| each.is_lost;
    let outline = Outline {
        previous: entry.previous.clone(),
        base: entry.base,
        added: ids(placed.clone().filter(|each| !is_lost(each)).flat_map(|each| &each.container)),
        damaged: ids(placed.chain(restated).filter(is_lost).flat_map(|each| &each.container)),
        retired: ids(entry.retired.iter()),
        restated_base: restatement.map_or(0, |it| it.base),
        restated: ids(restated.iter().flat_map(|each| &each.container)),
        trail_page: restatement.map(|it| it.trail_page.clone()).unwrap_or_default(),
    };
    outline.encode_to_vec().into()
}

/// The containers' ids, sorted and each once, so that their order tells nothing.
fn ids<'a>(containers: impl Iterator<Item = &'a ContainerName>) -> Vec<Bytes> {
    distinct(containers.map(|name| name.id.clone()))
}
