//! Who is at the far end of a session.

use alloc::{string::String, sync::Arc};

use sealstore_authority::PublicKey;

use crate::{
    ErrorCode, Result,
    access::{Access, Tenant},
    instance::Instance,
    require,
    store::Store,
};

/// What a session's Hello settled.
pub(super) struct Peer {
    pub(super) key: PublicKey,
    pub(super) tenant_name: String,
    pub(super) tenant: Option<Tenant>,
}

/// A peer at the moment of one job.
pub(crate) struct Caller<'a> {
    pub(crate) instance: &'a Instance,
    /// By the host's clock.
    pub(crate) now: i64,
    pub(super) peer: &'a Peer,
}

impl Caller<'_> {
    pub(crate) fn key(&self) -> &PublicKey {
        &self.peer.key
    }

    /// Every job asks afresh, so a revocation also ends the sessions that are under way.
    pub(crate) fn access(&self) -> Result<(Arc<Store>, Access)> {
        let store = self.instance.custody.store()?;
        let access = store.access(&self.peer.key, &self.peer.tenant_name)?;
        require(access.tenant == self.peer.tenant, ErrorCode::Conflict)?;
        Ok((store, access))
    }
}
