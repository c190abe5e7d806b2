//! Unlocks a repository, and reads its blobs: the pieces of files, and the trees that list them.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use ring::digest::{SHA256, digest};
use rustic_core::repofile::{BlobType, KeyFile};
use rustic_core::{
    Credentials, DataId, FileType, Id, IndexedFullStatus, OpenStatus, Repository,
    RepositoryBackends, RepositoryOptions, RusticError, TreeId,
};

use super::backend::{Backend, failure_in};
use super::snapshot::Snapshot;
use super::storage::{Failure, Location, path_of};
use crate::{Error, Result, escape};

/// What encryption adds to a blob: a nonce and a tag.
const OVERHEAD_BYTES: u32 = 32;
/// A key file is not authenticated, so what it asks of scrypt needs limits. restic's own keys ask
/// for some 64 MiB, and for at most a few dozen passes.
const MAX_SCRYPT_BYTES: u128 = 1 << 30;
const MAX_SCRYPT_WORK: u128 = 64 << 30;

/// A file of the repository that cannot be read. It displays as a line that says what follows from that.
#[derive(Clone, Debug)]
pub struct DamagedFile {
    kind: FileType,
    id: Id,
}

impl DamagedFile {
    /// Its path in the repository.
    pub fn path(&self) -> String {
        path_of(self.kind, &self.id)
    }

    /// The id of the snapshot that is lost with it, if it is a snapshot's file.
    pub fn snapshot(&self) -> Option<String> {
        (self.kind == FileType::Snapshot).then(|| self.id.to_hex().to_string())
    }
}

impl fmt::Display for DamagedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = match self.kind {
            FileType::Snapshot => "that snapshot cannot be imported",
            FileType::Index => "files may be missed: run `restic repair index`, and import again",
            _ => "its password cannot be used",
        };
        write!(f, "the repository's file {} is damaged, so {result}", self.path())
    }
}

pub(super) struct Reader {
    repository: Repository<IndexedFullStatus>,
    pub snapshots: Vec<Snapshot>,
    pub damaged_files: Vec<DamagedFile>,
}

impl Reader {
    pub(super) fn open(location: &Location, password: String) -> Result<Self> {
        let backend = Arc::new(Backend::new(location)?);
        let mut damaged_files = Vec::new();
        let repository = unlock(&backend, location, password, &mut damaged_files)?;
        let decrypted = |kind, id: Id| match repository.cat_file(kind, &id.to_hex()) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) => match failure_in(&error) {
                Some(failure @ Failure::Unreachable(_)) => Err(failure),
                _ => Ok(None),
            },
        };
        // restic writes a snapshot after its index. So in this order, a backup that is running
        // cannot add a snapshot of which the index here knows nothing.
        let mut snapshots = Vec::new();
        for id in backend.ids(FileType::Snapshot)? {
            match decrypted(FileType::Snapshot, id)?.and_then(|json| Snapshot::parse(id, &json)) {
                Some(snapshot) => snapshots.push(snapshot),
                None => damaged_files.push(DamagedFile { kind: FileType::Snapshot, id }),
            }
        }
        snapshots.sort_by(|a, b| (a.time, a.tree, &a.id).cmp(&(b.time, b.tree, &b.id)));
        for id in backend.ids(FileType::Index)? {
            if decrypted(FileType::Index, id)?.is_none() {
                backend.hide(id);
                damaged_files.push(DamagedFile { kind: FileType::Index, id });
            }
        }
        let repository = repository.to_indexed().map_err(|error| refusal("index", &error))?;
        Ok(Self { repository, snapshots, damaged_files })
    }

    /// The length of a piece of a file, by the index.
    pub(super) fn blob_len(&self, id: &Id) -> Result<u64, Failure> {
        self.find(id, BlobType::Data).map(|(_, _, len)| len.into())
    }

    /// A blob's bytes, which have been checked against its id.
    pub(super) fn blob(&self, id: &Id, kind: BlobType) -> Result<Bytes, Failure> {
        let (kind, pack, len) = self.find(id, kind)?;
        let damaged = || {
            let path = path_of(FileType::Pack, &pack);
            Failure::Lost(format!("the repository's file {path} is damaged"))
        };
        let read = self.repository.cat_blob(kind, &id.to_hex());
        let bytes = read.map_err(|error| failure_in(&error).unwrap_or_else(damaged))?;
        // `rustic_core` proves that the bytes belong to this repository, but not that they are this blob.
        let is_right = bytes.len() == len as usize && has_id(&bytes, id);
        if is_right { Ok(bytes) } else { Err(damaged()) }
    }

    /// The kind under which the index has a blob, its pack and its length.
    ///
    /// Early versions of restic put both kinds into one pack, and `rustic_core` takes all blobs of a
    /// pack for the kind of the first. An id is a hash, so either kind gives the same bytes.
    fn find(&self, id: &Id, likely: BlobType) -> Result<(BlobType, Id, u32), Failure> {
        let look_up = |kind| {
            let entry = match kind {
                BlobType::Data => self.repository.get_index_entry(&DataId::from(*id)),
                BlobType::Tree => self.repository.get_index_entry(&TreeId::from(*id)),
            };
            let (pack, place) = entry.map(|entry| (*entry.pack, entry.location)).ok()?;
            let stored = place.length.checked_sub(OVERHEAD_BYTES)?;
            Some((kind, pack, place.uncompressed_length.map_or(stored, u32::from)))
        };
        [likely, BlobType::Data, BlobType::Tree]
            .into_iter()
            .find_map(look_up)
            .ok_or_else(|| Failure::Lost(format!("the repository's index lacks the blob {id}")))
    }
}

fn unlock(
    backend: &Arc<Backend>,
    location: &Location,
    password: String,
    damaged_files: &mut Vec<DamagedFile>,
) -> Result<Repository<OpenStatus>> {
    let read = |kind, id| unless_lost(backend.storage.read(kind, &id, None));
    if read(FileType::Config, Id::default())?.is_none() {
        return Err(Error::Import(format!(
            "{location} is not a restic repository: it has no file called config"
        )));
    }
    let keys = backend.ids(FileType::Key)?;
    for &id in &keys {
        if !read(FileType::Key, id)?.is_some_and(|json| has_id(&json, &id) && is_usable_key(&json))
        {
            backend.hide(id);
            damaged_files.push(DamagedFile { kind: FileType::Key, id });
        }
    }
    if keys.len() == damaged_files.len() {
        return Err(Error::Import(format!("{location} has no intact file in its folder keys")));
    }
    let options = RepositoryOptions::default().no_cache(true);
    Repository::new(&options, &RepositoryBackends::new(backend.clone(), None))
        .and_then(|repository| repository.open(&Credentials::Password(password)))
        .map_err(|error| match damaged_files.first() {
            _ if !error.is_incorrect_password() => refusal("config", &error),
            None => Error::Import(format!("wrong password for the repository {location}")),
            Some(key) => Error::Import(format!("wrong password for {location}, or {key}")),
        })
}

fn is_usable_key(json: &[u8]) -> bool {
    serde_json::from_slice(json).is_ok_and(|KeyFile { n, r, p, .. }| {
        let [n, r, p] = [n, r, p].map(u128::from);
        n > 1 && 128 * r * n.max(p) <= MAX_SCRYPT_BYTES && 128 * r * n * p <= MAX_SCRYPT_WORK
    })
}

pub(super) fn id_of(bytes: &[u8]) -> Id {
    let hash = digest(&SHA256, bytes);
    Id::new(std::array::from_fn(|index| hash.as_ref()[index]))
}

fn has_id(bytes: &[u8], id: &Id) -> bool {
    id_of(bytes) == *id
}

fn unless_lost<T>(read: Result<T, Failure>) -> Result<Option<T>> {
    match read {
        Err(Failure::Lost(_)) => Ok(None),
        read => Ok(Some(read?)),
    }
}

fn refusal(part: &str, error: &RusticError) -> Error {
    failure_in(error).map(Error::from).unwrap_or_else(|| {
        let log = error.display_log();
        let reason = log.trim_start_matches("Error: ").split(" (kind:").next().unwrap_or_default();
        Error::Import(format!(
            "the repository's {part} is damaged or of an unknown form, so try `restic check`: {}",
            escape(reason)
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::is_usable_key;

    #[test]
    fn a_key_may_not_ask_for_unbounded_memory_or_time() {
        let key = |n: u32, r: u32, p: u32| {
            format!(r#"{{"kdf":"scrypt","N":{n},"r":{r},"p":{p},"salt":"","data":""}}"#)
        };
        assert!(is_usable_key(key(32768, 8, 12).as_bytes()));
        for (n, r, p) in [(0, 8, 1), (1 << 30, 8, 1), (32768, 8, 1 << 20), (2, 8, 1 << 24)] {
            assert!(!is_usable_key(key(n, r, p).as_bytes()), "{n} {r} {p}");
        }
    }
}
