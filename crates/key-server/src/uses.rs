//! How often a key server has given each key out. The counts outlast a clean stop and nothing else,
//! and without them a new epoch gives every chunk a new key.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use prost::Message;
use sealstore_authority::Digest;
use sealstore_boundary::Host;
use sealstore_counting::{ChunkKey, CopyId, Counter, Method, Outside, Slot, Spent};
use sealstore_format::{ErrorCode, Fingerprint, RealmId, Result};
use sealstore_proto::internal::{KeyUses, SealedFile};
use sealstore_sealed_secret as sealed_secret;

use crate::sealed_file;

const PURPOSE: &[u8] = b"sealstore sealed key uses v1";
/// With more distinct chunks than this, a new epoch begins.
const COUNTERS: usize = 1 << 21;
const EACH_USE: Method = Method::Bounded { max_references: NonZeroU32::MIN };

pub(crate) struct Uses(Option<UseCounts>);

struct UseCounts {
    /// It is secret, so that no client can make two chunks share a count.
    realm: RealmId,
    counter: Counter,
}

impl Uses {
    pub(crate) fn load(host: &Host) -> Result<Self> {
        let load = |sealed| {
            let saved = KeyUses::decode(sealed_secret::unseal(host, PURPOSE, sealed)?).ok()?;
            let counter = Counter::load(EACH_USE, COUNTERS, &saved.counts)?;
            Some(UseCounts { realm: RealmId::try_from(&saved.realm).ok()?, counter })
        };
        Ok(Self(sealed_file::read(host, SealedFile::Counts)?.and_then(load)))
    }

    pub(crate) fn save(&mut self, host: &Host) -> Result<()> {
        let Some(UseCounts { realm, counter }) = self.0.take() else { return Ok(()) };
        let counts = counter.save().into();
        let saved = KeyUses { realm: realm.into(), counts };
        sealed_file::write(
            host,
            SealedFile::Counts,
            sealed_secret::seal(host, PURPOSE, &saved.encode_to_vec())?,
        )
    }

    pub(crate) fn count(
        &mut self,
        host: &Host,
        requests: &[Fingerprint],
    ) -> Result<(RealmId, Vec<CopyId>)> {
        if let Some(Ok(counted)) = self.0.as_mut().map(|epoch| epoch.count(requests)) {
            return Ok(counted);
        }
        let epoch =
            UseCounts { realm: RealmId(host.random()?), counter: Counter::new(EACH_USE, COUNTERS) };
        self.0.insert(epoch).count(requests).map_err(|Spent| ErrorCode::Internal)
    }
}

impl UseCounts {
    fn count(&mut self, requests: &[Fingerprint]) -> Result<(RealmId, Vec<CopyId>), Spent> {
        let key = |request: &Fingerprint| {
            let digest = Digest::of(&[&self.realm.0, &request.0]);
            ChunkKey(u64::from_be_bytes(
                digest.as_bytes().first_chunk().copied().unwrap_or_default(),
            ))
        };
        let keys: Vec<_> = requests.iter().map(key).collect();
        Ok((self.realm, self.counter.count(&keys, &mut NoTable)?))
    }
}

/// A bounded counter keeps all its counts itself, so it never calls this.
struct NoTable;

impl Outside for NoTable {
    fn read(&mut self, _: &[Slot]) -> Result<Vec<Option<Vec<u8>>>, Spent> {
        Err(Spent)
    }

    fn write(&mut self, _: Vec<(Slot, Vec<u8>)>) -> Result<(), Spent> {
        Err(Spent)
    }

    fn random(&mut self) -> Result<u64, Spent> {
        Err(Spent)
    }
}
