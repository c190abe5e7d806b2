//! Finds the snapshots that earlier imports have made, from what the store holds.
//!
//! Different snapshots can have the same name and second, even in different repositories. So the
//! content of an import begins with the id of restic's tree, which no file refers to. A rewrite on
//! either side breaks that tie, and only then are the lists of files compared.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use sealstore_client::{Client, Snapshot as Stored, SnapshotState};

use super::reader::Reader;
use super::walk::{Found, Walk};
use crate::worker::spawn;
use crate::{Archive, Entry, Error, Result, Timestamp};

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
    for (mut open, stored) in groups.into_values() {
        let (whole, short): (Vec<_>, Vec<_>) =
            stored.into_iter().partition(|stored| stored.state() == SnapshotState::Complete);
        // An incomplete import counts only for a snapshot that has no whole one.
        for stored in [whole, short] {
            let mut others = Vec::new();
            for stored in stored {
                match take_by_tree(reader, client, &mut open, &stored).await? {
                    Some(index) => found[index] = Some(stored),
                    None => others.push(stored),
                }
            }
            for stored in others {
                if let Some(index) = take_by_listing(reader, client, &mut open, &stored).await? {
                    found[index] = Some(stored);
                }
            }
        }
    }
    Ok(found)
}

/// Takes from the `open` snapshots one whose tree `stored` names. One with its tags comes first.
async fn take_by_tree(
    reader: &Reader,
    client: &Client,
    open: &mut Vec<usize>,
    stored: &Stored,
) -> Result<Option<usize>> {
    let Some(&first) = open.first() else { return Ok(None) };
    let len = reader.snapshots[first].tree_mark().len() as u64;
    let mark = unless_damaged(start_of(client, stored, len).await)?.unwrap_or_default();
    open.sort_by_key(|&index| reader.snapshots[index].split_tags().0 != stored.tags);
    let place = open.iter().position(|&index| reader.snapshots[index].tree_mark() == mark);
    Ok(place.map(|place| open.remove(place)))
}

/// Takes from the `open` snapshots one that differs from `stored` only by what a rewrite or damage
/// may have removed.
async fn take_by_listing(
    reader: &Arc<Reader>,
    client: &Client,
    open: &mut Vec<usize>,
    stored: &Stored,
) -> Result<Option<usize>> {
    let is_altered = stored.rewritten.is_some() || stored.damaged;
    let mut candidates = open.clone();
    candidates.retain(|&index| is_altered || reader.snapshots[index].is_altered);
    if candidates.is_empty() {
        return Ok(None);
    }
    let copy = unless_damaged(listing_of_copy(client, stored).await)?;
    let copy = copy.unwrap_or(Listing { may_lack: true, ..Listing::default() });
    let mut fitting = Vec::new();
    for index in candidates {
        let shared = reader.clone();
        let source = spawn(move || listing_of_source(&shared, index)).await?;
        if source.fits_in(&copy) && copy.fits_in(&source) {
            let has_other_tags = reader.snapshots[index].split_tags().0 != stored.tags;
            fitting.push((
                source.entries.len().abs_diff(copy.entries.len()),
                has_other_tags,
                index,
            ));
        }
    }
    let closest = fitting.into_iter().min().map(|(.., index)| index);
    open.retain(|&index| Some(index) != closest);
    Ok(closest)
}

#[derive(Default)]
struct Listing {
    /// A hash of each entry's metadata, by a hash of its path.
    entries: HashMap<u64, u64>,
    /// A rewrite or damage may have removed some.
    may_lack: bool,
}

impl Listing {
    fn add(&mut self, entry: &Entry) {
        let hash = |bytes: &[u8]| {
            let hash = blake3::hash(bytes);
            u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
        };
        if !entry.path.is_root() {
            let metadata = format!("{} {} {}", entry.size, entry.mtime.as_nanos(), entry.mode);
            self.entries.insert(hash(entry.path.as_bytes()), hash(metadata.as_bytes()));
        }
    }

    /// Whether each entry is the same in `other`, or may have been removed from that.
    fn fits_in(&self, other: &Self) -> bool {
        let fits = |(path, own)| other.entries.get(path).map_or(other.may_lack, |it| it == own);
        self.entries.iter().all(fits)
    }
}

fn listing_of_source(reader: &Reader, index: usize) -> Result<Listing> {
    let snapshot = &reader.snapshots[index];
    let mut listing = Listing { may_lack: snapshot.is_altered, ..Listing::default() };
    let mut walk = Walk::new(reader, snapshot)?;
    while let Some(found) = walk.next()? {
        match found {
            Found::File(file) => listing.add(&file.entry),
            Found::Other(entry) | Found::Unlisted(entry) => listing.add(&entry),
            Found::Problem(problem) => listing.may_lack |= problem.kind.is_failure(),
        }
    }
    Ok(listing)
}

async fn listing_of_copy(client: &Client, stored: &Stored) -> Result<Listing> {
    let may_lack = stored.rewritten.is_some() || stored.incomplete;
    let mut listing = Listing { may_lack, ..Listing::default() };
    let mut archive = Archive::open(client, stored.id).await?;
    let mut entries = archive.list("").await?;
    while let Some(entry) = entries.next().await? {
        listing.add(&entry);
    }
    Ok(listing)
}

/// The first `len` bytes of a snapshot's content, or all if it has fewer.
async fn start_of(client: &Client, stored: &Stored, len: u64) -> Result<Vec<u8>> {
    let (mut download, mut bytes) = (client.download(stored.id).await?, Vec::new());
    download.request(std::iter::once(0..len.min(stored.size)));
    while let Some(piece) = download.next().await? {
        bytes.extend(piece);
    }
    Ok(bytes)
}

fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::ListingLost(_) | Error::Client(sealstore_client::Error::Damaged)) => Ok(None),
        other => other.map(Some),
    }
}
