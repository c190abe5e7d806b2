//! Who holds the store's keys: how the core comes by them, and how they change.

mod follow;

use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::{Context, KeyHeader, PublicKey};
use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, ObjectId, Reason, Result, require};
use sealstore_keys::{Keyring, Keys, ProposedHeader, newest_header, sealing};
use sealstore_log::{Change, Position, store_header};
use sealstore_proto::{
    internal::{HostView, KeyGroup, ObjectKind, OpenMode},
    v1::{self, StoreState},
};
use spin::Mutex;

use crate::{settings::Settings, store::Store};

#[derive(Clone)]
enum KeyState {
    /// Only the holder of this key may set the store up.
    Blank(Option<PublicKey>),
    /// This machine cannot unseal the keys of this header. The second part is its anchor.
    Locked(Arc<KeyHeader>, Bytes),
    Ready(Arc<Store>),
}

impl KeyState {
    fn read(host: &Host, settings: &Settings, expected_owner: Option<PublicKey>) -> Result<Self> {
        let mode = settings.log.mode;
        let Some((header, anchor)) = newest_header(host)? else {
            // A store that has lost its header must not be set up afresh over its data.
            require(host.newest(ObjectKind::LogEntry, 1)?.is_empty(), ErrorCode::Damaged)?;
            return Ok(Self::Blank(expected_owner.filter(|_| mode == OpenMode::Normal)));
        };
        let may_unseal = matches!(mode, OpenMode::Normal | OpenMode::ReadOnly);
        let unsealed = if may_unseal { sealing::unseal(host, &header)? } else { None };
        let Some(unsealed) = unsealed else { return Ok(Self::Locked(Arc::new(header), anchor)) };
        let store = Store::open(host, settings, unsealed.keys, &anchor)?;
        if unsealed.is_outdated && mode == OpenMode::Normal {
            // A full disk must not keep the store shut. The next start tries again.
            sealing::seal_again(host, &store.log.keys()).ok();
        }
        Ok(Self::Ready(store))
    }

    fn kind(&self) -> StoreState {
        match self {
            Self::Blank(_) => StoreState::Blank,
            Self::Locked(..) => StoreState::Locked,
            Self::Ready(_) => StoreState::Ready,
        }
    }
}

pub(crate) struct KeyManager {
    host: Host,
    settings: Settings,

    state: Mutex<KeyState>,
    /// Held while the keys change, which waits for the disk.
    changing: Mutex<()>,
    changes: AtomicU64,
}

impl KeyManager {
    pub(crate) fn open(host: Host, settings: Settings, owner: Option<PublicKey>) -> Result<Self> {
        let state = Mutex::new(KeyState::read(&host, &settings, owner)?);
        Ok(Self { host, settings, state, changing: Mutex::new(()), changes: AtomicU64::new(0) })
    }

    fn state(&self) -> KeyState {
        self.state.lock().clone()
    }

    pub(crate) fn store(&self) -> Result<Arc<Store>> {
        if let KeyState::Ready(store) = self.state() { Ok(store) } else { Err(ErrorCode::Locked) }
    }

    /// Adds the state of the store to `claims`, and if it is ready, proof that this core has its keys.
    pub(crate) fn describe(&self, mut claims: v1::Claims) -> Result<v1::Claims> {
        let state = self.state();
        claims.set_state(state.kind());
        match state {
            KeyState::Blank(_) => {}
            KeyState::Locked(header, _) => claims.key_header = header.encoded().clone(),
            KeyState::Ready(store) => {
                let keys = store.log.keys();
                claims.key_header = keys.header.encoded().clone();
                claims.emptied_generations = store.log.emptied_generations(&keys);
                if let Some(key) = keys.keyring.core_key() {
                    let signed =
                        Context::Core.signature(&keys.header.core_statement(&claims), &key);
                    claims.core_signature = signed.map_err(|_| ErrorCode::Internal)?.into();
                }
            }
        }
        Ok(claims)
    }

    fn owner_keys(&self) -> Vec<PublicKey> {
        let keys =
            |header: &KeyHeader| header.owners().keys().iter().map(|key| key.signing).collect();
        match self.state() {
            KeyState::Blank(expected) => expected.into_iter().collect(),
            KeyState::Locked(header, _) => keys(&header),
            KeyState::Ready(store) => keys(&store.log.keys().header),
        }
    }

    pub(crate) fn require_owner(&self, key: &PublicKey) -> Result<()> {
        require(self.owner_keys().contains(key), ErrorCode::MissingRight)
    }

    /// Grows whenever what the host needs for the outer TLS may have changed.
    pub(crate) fn view_version(&self) -> u64 {
        let policy_version = self.store().map_or(0, |store| store.log.policy().body.version);
        let serial = self.store().map_or(0, |store| store.log.keys().header.body().serial);
        policy_version.saturating_add(serial).saturating_add(self.changes.load(Ordering::SeqCst))
    }

    pub(crate) fn view(&self) -> HostView {
        let mut view = HostView {
            version: self.view_version(),
            state: self.state().kind().into(),
            ..Default::default()
        };
        let alone = |key: PublicKey| KeyGroup {
            keys: vec![Bytes::copy_from_slice(key.as_bytes())],
            is_owner: true,
            ..Default::default()
        };
        view.admitted.extend(self.owner_keys().into_iter().map(alone));
        if let Ok(store) = self.store() {
            let keys = store.log.keys();
            view.admitted.extend(store.log.policy().key_groups());
            view.certificate = keys.header.body().gate_certificate.clone();
            view.key = keys.keyring.outer_ca_key().clone();
            view.tls_key = keys.keyring.tls_key().clone();
            view.hosts = keys.header.body().hosts.clone();
            view.shielded = keys.header.is_shielded();
            view.client_encrypted = store.log.is_client_encrypted();
            view.provers = keys.provers().cloned();
        }
        view
    }

    /// Takes the keyring that an owner has brought from its escrow.
    pub(crate) fn unlock(&self, caller: &PublicKey, keyring: &[u8]) -> Result<()> {
        let _changing = self.host.wait_for(&self.changing);
        self.require_owner(caller)?;
        let KeyState::Locked(header, anchor) = self.state() else {
            return Err(ErrorCode::Conflict);
        };
        let keys = Keys::new(KeyHeader::clone(&header), Keyring::decode(keyring.to_vec())?)?;
        if matches!(self.settings.log.mode, OpenMode::Normal | OpenMode::Prepare) {
            sealing::seal(&self.host, &keys)?;
        }
        if self.settings.log.mode != OpenMode::Prepare {
            self.serve(keys, &anchor)?;
        }
        self.changes.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    /// Makes the next key header, for the owner to check and sign.
    pub(crate) fn propose(
        &self,
        caller: &PublicKey,
        proposal: v1::ProposeHeader,
    ) -> Result<ProposedHeader> {
        self.require_owner(caller)?;
        match self.state() {
            KeyState::Blank(_) => ProposedHeader::first(&self.host, caller, proposal),
            KeyState::Locked(..) => Err(ErrorCode::Locked),
            KeyState::Ready(store) if store.log.is_read_only() => Err(ErrorCode::ReadOnly),
            KeyState::Ready(store) => ProposedHeader::next(&self.host, &store.log.keys(), proposal),
        }
    }

    /// Puts a proposed header in force, now that the owner has signed it.
    pub(crate) fn adopt(
        &self,
        caller: &PublicKey,
        proposed: ProposedHeader,
        signed: &v1::Signed,
    ) -> Result<()> {
        let _changing = self.host.wait_for(&self.changing);
        self.require_owner(caller)?;
        require(signed.body == proposed.encoded, Reason::BadHeader)?;
        let header =
            KeyHeader::verify(signed.encode_to_vec().into()).map_err(|_| Reason::BadHeader)?;
        let keys = Keys::new(header, proposed.keyring)?;
        let adopted = match self.state() {
            KeyState::Blank(_) => self
                .store_keys(&keys, Position::origin(&keys))
                .and_then(|anchor| self.serve(keys, &anchor)),
            KeyState::Locked(..) => Err(ErrorCode::Locked),
            KeyState::Ready(store) => self.replace_keys(&store, Arc::new(keys)),
        };
        self.changes.fetch_add(1, Ordering::SeqCst);
        adopted
    }

    fn serve(&self, keys: Keys, anchor: &[u8]) -> Result<()> {
        let store = Store::open(&self.host, &self.settings, keys, anchor)?;
        *self.state.lock() = KeyState::Ready(store);
        Ok(())
    }

    fn replace_keys(&self, store: &Store, new: Arc<Keys>) -> Result<()> {
        let writer = store.log.writer();
        let (old, serial) = (store.log.keys(), new.header.body().serial);
        require(serial.checked_sub(1) == Some(old.header.body().serial), ErrorCode::Conflict)?;
        // All entries past the anchor must be under the new keys, so none may be overlooked.
        if let Err(error) = self.store_keys(&new, writer.settled_head()?) {
            // If the header landed all the same, an entry under the old keys would break the log.
            let stored = self.host.newest(ObjectKind::KeyHeader, 1);
            if stored != Ok(vec![ObjectId::numbered(old.header.body().serial)]) {
                writer.halt();
            }
            return Err(error);
        }
        writer.switch_keys(new.clone());
        // The header is in force from here on. The rest shortens the next start and tidies up.
        if writer.append(Change::default()).is_ok() && new.newest() != old.newest() {
            writer.checkpoint().ok();
            self.remove_superseded(serial).ok();
        }
        drop(writer);
        store.log.catch_caches_up_fully().ok();
        // New keys mean new tags. In a folder the rotation waits for them, so that the next backup
        // finds its duplicates.
        if !store.chunks.tables.is_remote {
            store.log.fill_index().ok();
        }
        Ok(())
    }

    /// Returns the header's anchor. The sealed keys go first, so that no crash leaves a header
    /// that needs its owner.
    fn store_keys(&self, keys: &Keys, log_end: Position) -> Result<Bytes> {
        sealing::seal(&self.host, keys)?;
        store_header(&self.host, keys, log_end)
    }

    /// Earlier headers and sealed keys give old generations to whoever has just lost trust.
    fn remove_superseded(&self, serial: u64) -> Result<()> {
        let current = ObjectId::numbered(serial);
        self.host.read_whole(ObjectKind::KeyHeader, current)?;
        let older =
            self.host.newest(ObjectKind::KeyHeader, 4096)?.into_iter().filter(|&id| id < current);
        self.host.remove(ObjectKind::KeyHeader, older)?;
        sealing::remove_before(&self.host, serial)
    }
}
