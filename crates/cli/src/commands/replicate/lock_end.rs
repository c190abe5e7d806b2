//! Remembers on this machine until when a copy is locked, where no thief of its credentials can
//! change that.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use sealstore_authority::Digest;
use sealstore_replication::Replica;

use crate::{missing_store::KeylessPlaces, output::logging};

/// A file that holds the time in seconds since 1970.
pub(super) struct LockEnd(Option<PathBuf>);

impl LockEnd {
    pub(super) fn of(known: &KeylessPlaces, copy: &str) -> Self {
        let name = hex::encode(Digest::of(&[copy.as_bytes()]).as_bytes());
        Self(known.folder.as_ref().map(|folder| folder.join("locks").join(name)))
    }

    /// Passes on what the last run has saved. A file that was cut short makes a renewal due.
    pub(super) fn tell(&self, replica: Replica) -> Replica {
        let Some(text) = self.0.as_ref().and_then(|file| fs::read_to_string(file).ok()) else {
            return replica;
        };
        let since = Duration::from_secs(text.parse().unwrap_or(0));
        let end = SystemTime::UNIX_EPOCH.checked_add(since);
        replica.last_lock_end(end.unwrap_or(SystemTime::UNIX_EPOCH))
    }

    pub(super) fn save(&self, replica: &Replica) {
        let Some((file, end)) = self.0.as_ref().zip(replica.lock_end()) else { return };
        let seconds = end.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let made = file.parent().map_or(Ok(()), fs::create_dir_all);
        if let Err(error) = made.and_then(|()| fs::write(file, seconds.to_string())) {
            logging::warning(format!("this machine cannot remember when the lock ends: {error}"));
        }
    }
}
