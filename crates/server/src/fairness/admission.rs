//! The proof that a stream has been let in.

use std::sync::Arc;

use super::{
    party::RemotePeer,
    pool::{Pool, Share},
};

/// Counts one stream against its tenant's limit until the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Admission {
    pub(crate) peer: RemotePeer,
    _share: Arc<Share>,
}

impl Admission {
    /// Returns `None` if the peer's tenant already has all the `streams` that it may have.
    pub(crate) fn take(streams: &Pool, peer: RemotePeer) -> Option<Self> {
        Some(Self { peer, _share: Arc::new(streams.take_one(peer.party)?) })
    }
}
