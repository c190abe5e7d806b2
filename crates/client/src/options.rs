//! How to connect, and what a transfer reports.

use std::{num::NonZeroU64, path::PathBuf};

use sealstore_attestation::Verifier;
use sealstore_authority::Digest;

use crate::ProofEnclave;

/// How to connect to a daemon.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) allow_unshielded: bool,
    pub(crate) tenant: String,
    pub(crate) state_folder: Option<PathBuf>,
    pub(crate) accept_rollback: bool,
    pub(crate) allow_stale: bool,
    pub(crate) upload_limit: Option<NonZeroU64>,
    pub(crate) compress_uploads: Option<bool>,
    pub(crate) daemon_key: Option<Digest>,
    pub(crate) verifier: Verifier,
    pub(crate) proof_enclave: Option<ProofEnclave>,
    pub(crate) speculative_keys: bool,
}

impl ConnectOptions {
    /// Accepts a daemon or key server that runs in no hardware enclave. Its operator can read
    /// everything, or in a client-encrypted store test guesses at it.
    /// It has no effect on a store that is pinned as shielded.
    pub fn allow_unshielded(mut self, allow: bool) -> Self {
        self.allow_unshielded = allow;
        self
    }

    /// The tenant that the owner acts for; `local` by default.
    pub fn tenant(mut self, name: impl Into<String>) -> Self {
        self.tenant = name.into();
        self
    }

    /// Remembers the newest state of the store in this folder, so that a rollback shows across
    /// runs. Without it, the state is remembered only while the client lives.
    pub fn remember_in(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state_folder = Some(folder.into());
        self
    }

    /// Forgets the remembered state, for a store that its owner has put back from a copy.
    /// [`Owner::accept_rollback`](crate::Owner::accept_rollback) does that for all clients.
    pub fn accept_rollback(mut self, accept: bool) -> Self {
        self.accept_rollback = accept;
        self
    }

    /// Reads a copy of the store that lags behind the remembered state, with a warning. The state
    /// stays remembered, and no backup is sent to such a copy.
    pub fn allow_stale(mut self, allow: bool) -> Self {
        self.allow_stale = allow;
        self
    }

    /// Sends at most this many bytes a second in each upload.
    pub fn limit_upload(mut self, bytes_per_second: NonZeroU64) -> Self {
        self.upload_limit = Some(bytes_per_second);
        self
    }

    /// Whether to compress uploads with LZ4 on the wire. By default that is done unless the
    /// daemon is on this machine and there is no upload limit, where it would only cost time.
    /// It is never done for a client-encrypted store, or one whose policy pads its frames.
    pub fn compress_uploads(mut self, compress: bool) -> Self {
        self.compress_uploads = Some(compress);
        self
    }

    /// The key that a blank or locked daemon printed at start. The owner needs it to set up or
    /// recover an unshielded store remotely, since no evidence then proves who the daemon is.
    pub fn daemon_key(mut self, key: Digest) -> Self {
        self.daemon_key = Some(key);
        self
    }

    /// In a client-encrypted store, sends no chunk that any tenant has stored, by proving that it
    /// has it. If the owner does not accept the enclave, uploads warn and go on without it.
    pub fn proof_enclave(mut self, enclave: ProofEnclave) -> Self {
        self.proof_enclave = Some(enclave);
        self
    }

    /// In a client-encrypted store, asks for keys on the speculative channel instead of in TLS.
    pub fn speculative_keys(mut self, speculative: bool) -> Self {
        self.speculative_keys = speculative;
        self
    }

    /// Judges evidence against another root than Intel's.
    pub fn verifier(mut self, verifier: Verifier) -> Self {
        self.verifier = verifier;
        self
    }
}

/// How far a backup or a restore has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes read or written so far.
    pub bytes: u64,
    /// The bytes in all, where that is known.
    pub total: Option<u64>,
}

pub(crate) type ProgressCallback<'a> = Box<dyn FnMut(Progress) + Send + 'a>;
