//! Finds the snapshots that earlier imports have made, from what the store holds.
//!
//! A store keeps times in whole seconds, so several of restic's snapshots can have the same name and
//! time there. If it has only some of those, their lists of files and their tags tell which.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use sealstore_client::{Client, Snapshot as Stored, SnapshotState};

use super::reader::Reader;
use super::walk::{Found, Walk};
use crate::worker::spawn;
use crate::{Archive, Entry, Error, Result, Timestamp};

/// What is compared besides the name and the time.
struct Features {
    /// A hash of the list of files, if that can be read.
    listing: Option<blake3::Hash>,
    tags: Vec<String>,
}

/// For each of the repository's snapshots, the one in the store that was made of it.
pub(super) async fn find(reader: &Arc<Reader>, client: &Client) -> Result<Vec<Option<Stored>>> {
    let key = |name: String, time: SystemTime| (name, Timestamp::from(time).seconds);
    let mut groups = HashMap::<_, (Vec<usize>, Vec<Stored>)>::new();
    for (index, snapshot) in reader.snapshots.iter().enumerate() {
        groups.entry(key(snapshot.name(), snapshot.time)).or_default().0.push(index);
    }
    for stored in client.snapshots().await?.into_iter().filter(|stored| stored.imported) {
        if let Some((_, group)) = groups.get_mut(&key(stored.name.clone(), stored.time)) {
            group.push(stored);
        }
    }
    let mut found = vec![None; reader.snapshots.len()];
    for (indexes, stored) in groups.into_values() {
        let (whole, short): (Vec<_>, Vec<_>) =
            stored.into_iter().partition(|stored| stored.state() == SnapshotState::Complete);
        // An incomplete import counts only for a snapshot that has no whole one.
        for stored in [whole, short] {
            let open: Vec<_> = indexes.iter().copied().filter(|&it| found[it].is_none()).collect();
            for (index, stored) in pair(reader, client, open, stored).await? {
                found[index] = Some(stored);
            }
        }
    }
    Ok(found)
}

/// Pairs each of the `stored` snapshots with one of the repository's that are still `open`.
async fn pair(
    reader: &Arc<Reader>,
    client: &Client,
    open: Vec<usize>,
    stored: Vec<Stored>,
) -> Result<Vec<(usize, Stored)>> {
    if stored.is_empty() || stored.len() >= open.len() {
        return Ok(open.into_iter().zip(stored).collect());
    }
    let (mut sources, mut copies, mut pairs) = (Vec::new(), Vec::new(), Vec::new());
    for index in open {
        let reader = reader.clone();
        sources.push((index, spawn(move || features_of_source(&reader, index)).await?));
    }
    for stored in stored {
        let listing = match listing_of_copy(client, &stored).await {
            Err(Error::ListingLost(_) | Error::Client(sealstore_client::Error::Damaged)) => None,
            listing => Some(listing?),
        };
        copies.push((Features { listing, tags: stored.tags.clone() }, stored));
    }
    // The surest pairs come first. `rewrite` changes the list of files, and `tag` the tags.
    for (by_listing, by_tags) in [(true, true), (true, false), (false, true), (false, false)] {
        copies.retain(|(copy, stored)| {
            let is_alike = |(_, source): &(usize, Features)| {
                (!by_listing || source.listing == copy.listing)
                    && (!by_tags || source.tags == copy.tags)
            };
            let place = sources.iter().position(is_alike);
            pairs.extend(place.map(|place| (sources.remove(place).0, stored.clone())));
            place.is_none()
        });
    }
    Ok(pairs)
}

fn features_of_source(reader: &Reader, index: usize) -> Result<Features> {
    let snapshot = &reader.snapshots[index];
    let (mut walk, mut hasher) = (Walk::new(reader, snapshot)?, blake3::Hasher::new());
    while let Some(found) = walk.next()? {
        match found {
            Found::File(file) => add(&mut hasher, &file.entry),
            Found::Other(entry) | Found::Unlisted(entry) => add(&mut hasher, &entry),
            Found::Problem(_) => {}
        }
    }
    Ok(Features { listing: Some(hasher.finalize()), tags: snapshot.split_tags().0 })
}

async fn listing_of_copy(client: &Client, stored: &Stored) -> Result<blake3::Hash> {
    let (mut archive, mut hasher) =
        (Archive::open(client, stored.id).await?, blake3::Hasher::new());
    let mut entries = archive.list("").await?;
    while let Some(entry) = entries.next().await? {
        add(&mut hasher, &entry);
    }
    Ok(hasher.finalize())
}

fn add(hasher: &mut blake3::Hasher, entry: &Entry) {
    if !entry.path.is_root() {
        hasher.update(entry.path.as_bytes()).update(&[0]).update(&entry.size.to_le_bytes());
        hasher.update(&entry.mtime.as_nanos().to_le_bytes()).update(&entry.mode.to_le_bytes());
    }
}
