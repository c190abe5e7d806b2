//! What the host has the core do every few seconds.

use alloc::sync::Arc;
use core::sync::atomic::Ordering;

use sealstore_format::{ErrorCode, Result};
use sealstore_keys::{newest_header, sealing};
use sealstore_proto::internal::{Followed, OpenMode};

use super::{KeyManager, KeyState};

impl KeyManager {
    pub(crate) fn follow(&self) -> Result<Followed> {
        let mut is_behind = false;
        match self.store() {
            Ok(store) if store.log.is_follower() => match store.log.writer().refresh() {
                Err(ErrorCode::Locked) => self.lock()?,
                refreshed => refreshed?,
            },
            Ok(store) if store.log.directory.caches_lag() => {
                is_behind = store.log.writer().follow()?
            }
            Ok(_) => {}
            Err(_) => self.unseal_again()?,
        }
        Ok(Followed { is_behind, view_version: self.view_version() })
    }

    /// The owner may have sealed the keys to this machine meanwhile, in another process.
    fn unseal_again(&self) -> Result<()> {
        let _changing = self.host.wait_for(&self.changing);
        if self.settings.log.mode == OpenMode::ReadOnly
            && let KeyState::Locked(known, _) = self.state()
            && let Some((header, anchor)) = newest_header(&self.host)?
            && header.store() == known.store()
            && let Some(unsealed) = sealing::unseal(&self.host, &header)?
        {
            self.serve(unsealed.keys, &anchor)?;
            self.changes.fetch_add(1, Ordering::SeqCst);
        }
        Ok(())
    }

    /// The writer has changed to keys that were never sealed to this machine.
    fn lock(&self) -> Result<()> {
        let _changing = self.host.wait_for(&self.changing);
        let (header, anchor) = newest_header(&self.host)?.ok_or(ErrorCode::Damaged)?;
        self.changes.store(self.view_version().saturating_add(1), Ordering::SeqCst);
        *self.state.lock() = KeyState::Locked(Arc::new(header), anchor);
        Ok(())
    }
}
