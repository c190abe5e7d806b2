//! The settings of a new store.

use crate::{EnclavePolicy, Encryption, Privacy};

/// What a new store starts with.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StoreSetup {
    pub(super) hosts: Vec<String>,
    pub(super) enclave_policy: Option<EnclavePolicy>,
    pub(super) privacy: Privacy,
    pub(super) encryption: Option<Encryption>,
    pub(super) has_public_cuts: bool,
}

impl StoreSetup {
    /// The names and addresses under which clients reach the daemon, besides loopback.
    pub fn hosts(mut self, hosts: Vec<String>) -> Self {
        self.hosts = hosts;
        self
    }

    /// How much the host may learn from deduplication.
    pub fn privacy(mut self, privacy: impl Into<Privacy>) -> Self {
        self.privacy = privacy.into();
        self
    }

    /// Permanently cuts data as [`Chunker::default`](crate::Chunker) does, instead of by a secret
    /// of the store's. Chunk sizes are then the same in every store, which suits a measurement, but
    /// lets the host recognise a file that it has a copy of.
    pub fn public_cuts(mut self) -> Self {
        self.has_public_cuts = true;
        self
    }

    /// Makes the store client-encrypted, so that its daemon is never sent plaintext. This cannot be
    /// changed later.
    pub fn client_encrypted(mut self, encryption: Encryption) -> Self {
        self.encryption = Some(encryption);
        self
    }

    /// Makes the store shielded: only the enclaves that `policy` accepts ever hold its keys.
    /// If it names no platform or no TCB evaluation, those of the daemon are pinned.
    pub fn shielded(mut self, policy: EnclavePolicy) -> Self {
        self.enclave_policy = Some(policy);
        self
    }
}
