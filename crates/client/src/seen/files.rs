//! The files in which a client remembers what it has seen of its stores.
//!
//! Each witness is a file of its own, and each file is replaced whole, so processes that run side by
//! side need no lock.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use bytes::Bytes;
use sealstore_authority::{Digest, KeyHeader, StoreId};

use crate::clock::unix_seconds;

const HEADER_FILE: &str = "header";
/// How far a client's clock may be ahead of the owner's when the owner accepts a rollback.
const CLOCK_SLACK_SECONDS: i64 = 60;

/// What is kept of a key header.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SeenHeader {
    serial: u64,
    digest: Digest,
    owners: Digest,
    rollback_accepted_at: i64,
}

impl SeenHeader {
    pub(super) fn of(header: &KeyHeader) -> Self {
        Self {
            serial: header.body().serial,
            digest: header.digest(),
            owners: header.owners().digest(),
            rollback_accepted_at: header.body().rollback_accepted_at,
        }
    }

    pub(super) fn is_continued_by(&self, header: &KeyHeader) -> bool {
        let is_later = self.serial < header.body().serial
            && self.rollback_accepted_at <= header.body().rollback_accepted_at
            && header.owners().continues(&self.owners);
        is_later || self.digest == header.digest()
    }
}

/// The newest state of a store that is known.
#[derive(Default)]
pub(super) struct LatestState {
    pub(super) header: Option<SeenHeader>,
    pub(super) witnesses: BTreeSet<Bytes>,
    /// When the newest witness came, by this machine's clock.
    pub(super) last_seen: Option<SystemTime>,
}

impl LatestState {
    pub(super) fn add_witnesses(&mut self, other: Self) {
        self.witnesses.extend(other.witnesses);
        self.last_seen = self.last_seen.max(other.last_seen);
    }

    /// Whether the owner has said in `header` that this state may be lost.
    ///
    /// The header's owners must be those that were seen, or their successors, because a removed key
    /// could sign a header of its own. The state must also be older than the acceptance. A newer
    /// one means that the host kept the original store running for this client, and the owner
    /// cannot have meant to give that up.
    pub(super) fn is_given_up_by(&self, header: &KeyHeader) -> bool {
        let accepted_at = header.body().rollback_accepted_at;
        let last_seen = self.last_seen.map_or(0, unix_seconds);
        self.header.is_some_and(|seen| {
            seen.rollback_accepted_at < accepted_at
                && header.owners().continues(&seen.owners)
                && last_seen <= accepted_at.saturating_add(CLOCK_SLACK_SECONDS)
        })
    }
}

/// Holds one store's [`LatestState`], and a few other small files.
pub(super) struct StateFolder(PathBuf);

impl StateFolder {
    /// The folder for what remote daemons have shown of the store.
    pub(super) fn served(root: &Path, store: StoreId) -> Self {
        Self(root.join(format!("served-{store:.32}")))
    }

    /// The folder for what an embedded daemon has shown of the store, or of a copy of it.
    pub(super) fn opened(root: &Path, store: StoreId) -> Self {
        Self(root.join(format!("opened-{store:.32}")))
    }

    /// The folder in which the first release kept what it saw at one place. It is still read, so
    /// that an upgrade does not hide a rollback.
    pub(super) fn of_place(root: &Path, store: &[u8], place: &str) -> Self {
        Self(root.join(format!("{:.32}", Digest::of(&[store, place.as_bytes()]))))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn read(&self) -> LatestState {
        // A file that a crash has corrupted does not match its name. It is skipped, so that it is
        // not mistaken for a rollback.
        let read = |file: fs::DirEntry| {
            let witness = hex::decode(fs::read(file.path()).ok()?).ok()?;
            let time = file.metadata().and_then(|found| found.modified()).ok();
            (file.file_name() == *witness_file(&witness)).then(|| (Bytes::from(witness), time))
        };
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let (witnesses, times): (_, Vec<_>) = files.filter_map(read).unzip();
        LatestState {
            header: self.header(),
            witnesses,
            last_seen: times.into_iter().flatten().max(),
        }
    }

    pub(super) fn header(&self) -> Option<SeenHeader> {
        let text = self.text(HEADER_FILE)?;
        let mut words = text.split_whitespace();
        Some(SeenHeader {
            serial: words.next()?.parse().ok()?,
            digest: words.next()?.parse().ok()?,
            owners: words.next()?.parse().ok()?,
            rollback_accepted_at: words.next().map_or(Ok(0), str::parse).ok()?,
        })
    }

    pub(super) fn set_header(&self, header: SeenHeader) -> io::Result<()> {
        let SeenHeader { serial, digest, owners, rollback_accepted_at } = header;
        self.write(HEADER_FILE, &format!("{serial} {digest} {owners} {rollback_accepted_at}\n"))
    }

    pub(super) fn add(&self, witness: &[u8]) -> io::Result<()> {
        self.write(&witness_file(witness), &hex::encode(witness))
    }

    pub(super) fn remove<'a>(&self, witnesses: impl IntoIterator<Item = &'a Bytes>) {
        for witness in witnesses {
            fs::remove_file(self.0.join(witness_file(witness))).ok();
        }
    }

    /// Deletes the header last. After a crash halfway, it still shows that the remaining witnesses
    /// have been given up.
    pub(super) fn clear_state(&self) {
        self.remove(&self.read().witnesses);
        fs::remove_file(self.0.join(HEADER_FILE)).ok();
    }

    pub(super) fn clear(&self) {
        fs::remove_dir_all(&self.0).ok();
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join(name)).ok()
    }

    pub(super) fn write(&self, name: &str, text: &str) -> io::Result<()> {
        create_folder(&self.0)?;
        let mut new = tempfile::NamedTempFile::new_in(&self.0)?;
        new.write_all(text.as_bytes())?;
        new.persist(self.0.join(name))?;
        Ok(())
    }
}

/// The path of a file that exists if the store at `place` has been seen to be client-encrypted.
pub(super) fn mode_marker(root: &Path, place: &str) -> PathBuf {
    root.join(format!("client-encrypted-{:.32}", Digest::of(&[place.as_bytes()])))
}

/// Makes an empty file that outlasts a power cut, unless it exists.
pub(super) fn mark(marker: &Path) -> io::Result<()> {
    let Some(root) = marker.parent().filter(|_| !marker.exists()) else { return Ok(()) };
    create_folder(root)?;
    File::create(marker)?;
    File::open(root)?.sync_all()
}

/// Notes that a store has been reached at `place`, so that a later restore knows that the address
/// is not mistyped. A failure is ignored, because the caller has already warned if the folder
/// cannot be written.
pub(super) fn add_place(root: &Path, place: &str) {
    mark(&place_marker(root, place)).ok();
}

/// Whether `root` remembers a store at `place`. The first release named its folders by the store's
/// id, which is the digest of the first owners, so those are found only while the owners are the same.
#[cfg(feature = "embedded")]
pub(crate) fn has_place(root: &Path, place: &str) -> bool {
    let is_of_place = |folder: StateFolder| {
        let header = folder.header();
        header.is_some_and(|it| {
            StateFolder::of_place(root, it.owners.as_bytes(), place).0 == folder.0
        })
    };
    let mut entries = fs::read_dir(root).into_iter().flatten().flatten();
    place_marker(root, place).exists()
        || entries.any(|entry| is_of_place(StateFolder(entry.path())))
}

fn place_marker(root: &Path, place: &str) -> PathBuf {
    root.join(format!("reached-{:.32}", Digest::of(&[place.as_bytes()])))
}

fn witness_file(witness: &[u8]) -> String {
    format!("witness-{:.16}", Digest::of(&[witness]))
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
