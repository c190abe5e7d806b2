//! What all jobs of one upload share.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU64;

use sealstore_format::Result;
use sealstore_log::{Log, Permissions};
use sealstore_proto::v1;
use sealstore_write::UploadPins;
use spin::{Mutex, MutexGuard, Once};

use crate::{kind::UploadKind, locality::Locality, quota, replace::Target, verify::Verified};

/// What an upload's proofs are checked against.
#[derive(Clone)]
pub(crate) struct ProofSession {
    pub(crate) warrant: v1::Warrant,
    /// It ties a proof to this session, so that one that leaks is of no use.
    pub(crate) challenge: [u8; 32],
}

/// Each job has a reference to it, so the upload's pins outlast its last job.
pub(crate) struct Shared {
    pub(crate) kind: UploadKind,
    pub(crate) pins: Arc<UploadPins>,
    pub(crate) locality: Locality,
    /// It is set when the first job begins.
    verified: Once<Mutex<Verified>>,
    pub(crate) proving: Mutex<Option<ProofSession>>,
    /// How many ids a session that signs has given to new snapshots and volumes.
    pub(crate) ids: AtomicU64,
    /// The snapshot whose place the upload's own is to take.
    pub(crate) replaces: Once<Target>,
}

impl Shared {
    pub(crate) fn new(kind: UploadKind) -> Self {
        let (pins, locality, verified, proving, ids, replaces) = Default::default();
        Self { kind, pins, locality, verified, proving, ids, replaces }
    }

    /// Checks that `length` bytes would fit in the tenant's quota.
    pub(crate) fn check_quota(&self, log: &Log, access: &Permissions, length: u64) -> Result<()> {
        match self.replaces.get() {
            Some(old) => quota::check_replacement(log, access, old.counted_bytes, length),
            None => self.kind.check_quota(log, access, length),
        }
    }

    pub(crate) fn verified(&self, log: &Log) -> MutexGuard<'_, Verified> {
        self.verified.call_once(|| Mutex::new(Verified::new(log))).lock()
    }
}
