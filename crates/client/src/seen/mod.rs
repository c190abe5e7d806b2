//! The newest state of a store that this client has seen, which exposes a rollback.
//!
//! It is kept for each store, whatever the address, since the host chooses what answers where.
//!
//! Witnesses are opaque, so the newer of two cannot be told. Each is kept until a session that
//! presented it has been given another, which then vouches for it.

mod files;

use std::{
    io, mem,
    path::PathBuf,
    sync::{Mutex, MutexGuard, Once, PoisonError},
    time::SystemTime,
};

use bytes::Bytes;
use sealstore_authority::{KeyHeader, StoreId};
use sealstore_proto::limits::MAX_WITNESSES;

#[cfg(feature = "embedded")]
pub(crate) use self::files::has_place;
use self::files::{LatestState, SeenHeader, StateFolder};

const PROVER_FILE: &str = "prover";
const TCB_EVALUATION_FILE: &str = "tcb-evaluation";

#[derive(Default)]
struct Known {
    store: Option<StoreId>,
    state: LatestState,
    prover: Option<String>,
    tcb_evaluation: u32,
    /// The store is behind what the files say, and is used all the same. They are left alone.
    ignores_saved: bool,
    /// The same for the files of daemons across the network, which an embedded one only reads.
    ignores_served: bool,
}

#[derive(Default)]
pub(crate) struct SeenState {
    root: Option<PathBuf>,
    place: String,
    /// A copy that is opened in a drill may be written to. What is seen there is kept apart, so that
    /// it never makes the real daemon look rolled back.
    is_embedded: bool,
    start_afresh: bool,
    seen: Mutex<Known>,
}

impl SeenState {
    pub(crate) fn new(
        root: Option<PathBuf>,
        place: String,
        is_embedded: bool,
        start_afresh: bool,
    ) -> Self {
        Self { root, place, is_embedded, start_afresh, seen: Mutex::default() }
    }

    /// Records `header`, or returns false if it does not continue what was seen before.
    pub(crate) fn advance_to(&self, header: &KeyHeader) -> bool {
        let mut seen = self.lock();
        let is_first = seen.store.replace(header.store()).is_none();
        let (own, served) = (self.own_folders(&seen), self.served_folder(&seen));
        if is_first && self.start_afresh {
            own.iter().chain(&served).for_each(StateFolder::clear);
        }
        let mut has_gone_back = seen.state.is_given_up_by(header);
        if has_gone_back {
            seen.state = LatestState::default();
        }
        let loads_witnesses = is_first || has_gone_back;
        let mut headers = Vec::from_iter(seen.state.header);
        for folder in own.iter().chain(&served) {
            let stored = folder.read();
            if stored.is_given_up_by(header) {
                has_gone_back = true;
                folder.clear_state();
                continue;
            }
            headers.extend(stored.header);
            if loads_witnesses {
                seen.state.add_witnesses(stored);
            }
        }
        if has_gone_back {
            tracing::warn!(
                "the owner has accepted that the store went back to an older state, so the last backups before that may be gone; `sealstore snapshots` lists what is left"
            );
        }
        if !headers.iter().all(|old| old.is_continued_by(header)) {
            return false;
        }
        let new = SeenHeader::of(header);
        seen.state.header = Some(new);
        if let Some(folder) = own.first().filter(|folder| folder.header() != Some(new)) {
            warn_if_unwritten(folder, folder.set_header(new));
        }
        if is_first && let Some(root) = &self.root {
            files::add_place(root, &self.place);
        }
        true
    }

    /// What the next session should present.
    pub(crate) fn witnesses(&self) -> Vec<Bytes> {
        self.lock().state.witnesses.iter().take(MAX_WITNESSES).cloned().collect()
    }

    /// Keeps `witness` in the place of those that its session has vouched for.
    pub(crate) fn replace(&self, vouched_for: &[Bytes], witness: &Bytes) {
        let mut seen = self.lock();
        seen.state.witnesses.retain(|old| !vouched_for.contains(old));
        seen.state.witnesses.insert(witness.clone());
        seen.state.last_seen = Some(SystemTime::now());
        let own = self.own_folders(&seen);
        if own.first().is_some_and(|folder| warn_if_unwritten(folder, folder.add(witness))) {
            own.iter().for_each(|folder| folder.remove(vouched_for));
        }
    }

    /// The latest of Intel's TCB evaluations that the store's host is known to have had.
    pub(crate) fn tcb_evaluation(&self) -> u32 {
        let seen = self.lock();
        let stored = self.read(&seen, TCB_EVALUATION_FILE).and_then(|text| text.parse().ok());
        seen.tcb_evaluation.max(stored.unwrap_or(0))
    }

    pub(crate) fn raise_tcb_evaluation(&self, number: u32) {
        if number > self.tcb_evaluation() {
            let mut seen = self.lock();
            seen.tcb_evaluation = seen.tcb_evaluation.max(number);
            self.write(&seen, TCB_EVALUATION_FILE, &seen.tcb_evaluation.to_string());
        }
    }

    /// Whether the store at this place has been seen to be client-encrypted. An owner's key pins no
    /// store, so a host could put another of that owner's there.
    pub(crate) fn was_client_encrypted(&self) -> bool {
        let marker = self.root.as_ref().map(|root| files::mode_marker(root, &self.place));
        marker.is_some_and(|marker| match self.start_afresh {
            true => {
                std::fs::remove_file(marker).is_err_and(|it| it.kind() != io::ErrorKind::NotFound)
            }
            false => marker.exists(),
        })
    }

    /// Records that it is. The error names the folder.
    pub(crate) fn set_client_encrypted(&self) -> Result<(), (PathBuf, io::Error)> {
        let Some(root) = &self.root else { return Ok(()) };
        files::mark(&files::mode_marker(root, &self.place)).map_err(|error| (root.clone(), error))
    }

    /// What a proof enclave was given when it was attested.
    pub(crate) fn prover(&self) -> Option<String> {
        let seen = self.lock();
        seen.prover.clone().or_else(|| self.read(&seen, PROVER_FILE))
    }

    pub(crate) fn set_prover(&self, text: String) {
        let mut seen = self.lock();
        self.write(&seen, PROVER_FILE, &text);
        seen.prover = Some(text);
    }

    /// Takes the store as it is from now on, in this run and in later ones.
    pub(crate) fn forget(&self) {
        let mut seen = self.lock();
        self.own_folders(&seen).iter().for_each(StateFolder::clear_state);
        *seen = Known { store: seen.store, ignores_served: true, ..Known::default() };
    }

    /// Presents no witness of the past while `accept` runs, and forgets those once it has succeeded.
    /// The key header that was seen still has to be continued.
    pub(crate) async fn giving_up_witnesses<T, E>(
        &self,
        accept: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let old = Vec::from_iter(mem::take(&mut self.lock().state.witnesses));
        let outcome = accept.await;
        let mut seen = self.lock();
        match outcome {
            Ok(_) => self.own_folders(&seen).iter().for_each(|folder| folder.remove(&old)),
            Err(_) => seen.state.witnesses.extend(old),
        }
        outcome
    }

    /// Takes the store as it is for this run only. Returns false if that was so already.
    pub(crate) fn ignore_saved(&self) -> bool {
        let mut seen = self.lock();
        let ignored_saved = seen.ignores_saved;
        *seen = Known { store: seen.store, ignores_saved: true, ..Known::default() };
        !ignored_saved
    }

    pub(crate) fn ignores_saved(&self) -> bool {
        self.lock().ignores_saved
    }

    fn read(&self, seen: &Known, name: &str) -> Option<String> {
        self.own_folders(seen).iter().find_map(|folder| folder.text(name))
    }

    fn write(&self, seen: &Known, name: &str, text: &str) {
        if let Some(folder) = self.own_folders(seen).first() {
            warn_if_unwritten(folder, folder.write(name, text));
        }
    }

    /// The folder that is written to, and then the one in which the first release kept this place.
    fn own_folders(&self, seen: &Known) -> Vec<StateFolder> {
        let Some((root, store)) = self.root.as_ref().zip(seen.store) else { return Vec::new() };
        let current = if self.is_embedded { StateFolder::opened } else { StateFolder::served };
        let folders =
            [current(root, store), StateFolder::of_place(root, store.as_bytes(), &self.place)];
        folders.into_iter().filter(|_| !seen.ignores_saved).collect()
    }

    fn served_folder(&self, seen: &Known) -> Option<StateFolder> {
        let is_read = self.is_embedded && !seen.ignores_saved && !seen.ignores_served;
        Some(StateFolder::served(self.root.as_ref()?, seen.store?)).filter(|_| is_read)
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns whether it was written. A restore must work with a home folder that cannot be.
fn warn_if_unwritten(folder: &StateFolder, written: io::Result<()>) -> bool {
    // A command may make several connections.
    static WARNING: Once = Once::new();
    let warn = |error: &_| {
        let path = folder.path();
        WARNING.call_once(|| {
            tracing::warn!(
                "cannot write to {path:?} ({error}), so a rollback of the store would go unnoticed"
            )
        });
    };
    written.inspect_err(warn).is_ok()
}
