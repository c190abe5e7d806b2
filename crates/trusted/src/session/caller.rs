//! Who is at the far end of a session.

use alloc::{string::String, sync::Arc, vec::Vec};
use core::cell::RefCell;

use bytes::Bytes;
use sealstore_authority::{Digest, PublicKey, snapshot_id};
use sealstore_format::{ErrorCode, Result, require};
use sealstore_log::{Access, History, Tenant};
use sealstore_proto::{
    internal::AuditEvent,
    v1::{Right, Welcome},
};

use crate::{events, instance::Instance, store::Store};

/// What a session's Hello settled.
pub(crate) struct Peer {
    pub(crate) key: PublicKey,
    pub(crate) tenant_name: String,
    pub(crate) tenant: Option<Tenant>,
    pub(crate) witnesses: Vec<Bytes>,
    /// The client's nonce and the core's salt, if the session signs and checks snapshots.
    pub(crate) signing: Option<([u8; 32], [u8; 32])>,
    /// A gap in the log hides whether this is the history that its witnesses stand for. So it may
    /// only check and repair, and gets no new witness: the old ones settle that after the repair.
    pub(crate) is_in_doubt: bool,
}

/// A peer at the moment of one job.
pub(crate) struct Caller<'a> {
    pub(crate) instance: &'a Instance,
    /// By the host's clock.
    pub(crate) now: i64,
    pub(crate) peer: &'a Peer,
    pub(crate) events: &'a RefCell<Vec<AuditEvent>>,
    /// Its kind of session is the one for checking and repairing.
    pub(crate) repairs_log: bool,
}

impl Caller<'_> {
    pub(crate) fn key(&self) -> &PublicKey {
        &self.peer.key
    }

    /// Tells the host what this peer has done. The host has it before the peer has its answer.
    pub(crate) fn record(&self, events: impl IntoIterator<Item = AuditEvent>) {
        for event in events {
            // Only an owner changes the keys, though it may have given its own up by that.
            let by_owner =
                event.by_owner || self.instance.key_manager.require_owner(self.key()).is_ok();
            let actor = events::key_id(self.key());
            self.events.borrow_mut().push(AuditEvent { actor, by_owner, ..event });
        }
    }

    /// Checks that the log has not gone back from what this client saw. A locked store cannot
    /// tell, so it must be asked again once it is unlocked. Returns whether that is certain.
    pub(crate) fn check_witnesses(&self) -> Result<bool> {
        let Ok(store) = self.instance.key_manager.store() else { return Ok(true) };
        let repairs =
            self.repairs_log && self.instance.key_manager.require_owner(self.key()).is_ok();
        let check = |so_far, witness: &Bytes| {
            Ok(History(&store.log).check_witness(witness, repairs)? && so_far)
        };
        self.peer.witnesses.iter().try_fold(true, check)
    }

    /// What the ids of its commits come from, if the session signs.
    pub(crate) fn id_seed(&self) -> Option<Digest> {
        self.peer.signing.map(|(nonce, salt)| snapshot_id::seed(&nonce, &salt))
    }

    pub(crate) fn signs(&self) -> bool {
        self.peer.signing.is_some()
    }

    /// What it is told at the start of a session. A store that is not ready has only the time.
    pub(crate) fn welcome(&self) -> Welcome {
        let mut welcome = Welcome { now: Some(self.now), ..Default::default() };
        let Ok((store, access)) = self.access() else { return welcome };
        let policy = store.log.policy();
        if access.has(Right::Write) {
            welcome.chunking_seed = store.log.keys().keyring.chunking_seed().clone();
            welcome.pads_frames = policy.privacy.frame_padding.is_some();
        }
        if let Some((_, salt)) = &self.peer.signing {
            let own = policy.body.identities.iter().find(|it| it.key == self.key().as_bytes()[..]);
            welcome.credential = own.and_then(|own| own.credential.clone());
            welcome.id_salt = Bytes::copy_from_slice(salt);
        }
        welcome
    }

    /// Every job asks afresh, so a revocation also ends the sessions that are under way.
    pub(crate) fn access(&self) -> Result<(Arc<Store>, Access)> {
        let store = self.instance.key_manager.store()?;
        store.log.set_time(self.now);
        let access = store.log.access(&self.peer.key, &self.peer.tenant_name)?;
        let may_repair = self.repairs_log && access.is_owner;
        require(may_repair || !store.log.is_broken(), ErrorCode::LogDamaged)?;
        require(access.tenant == self.peer.tenant, ErrorCode::Conflict)?;
        Ok((store, access))
    }
}
