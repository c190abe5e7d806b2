//! How often a key server has given each key out. The counts outlast a clean stop and nothing else,
//! and without them a new epoch gives every chunk a new key.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use prost::Message;
use sealstore_authority::Digest;
use sealstore_boundary::Host;
use sealstore_counting::{ChunkKey, CopyId, Counter, InMemory, Method, Spent};
use sealstore_format::{ErrorCode, Fingerprint, RealmId, Result};
use sealstore_keys::sealing;
use sealstore_proto::internal::{KeyUses, SealedFile};

const PURPOSE: &[u8] = b"sealstore sealed key uses v1";
/// With more distinct chunks than this, a new epoch begins.
const COUNTERS: usize = 1 << 21;
const EACH_USE: Method = Method::Bounded { max_references: NonZeroU32::MIN };

pub(crate) struct Uses(Option<Epoch>);

struct Epoch {
    /// It is secret, so that no client can make two chunks share a count.
    realm: RealmId,
    counter: Counter,
}

impl Uses {
    pub(crate) fn load(host: &Host) -> Result<Self> {
        let load = |sealed| {
            let saved = KeyUses::decode(sealing::unseal_for(host, PURPOSE, sealed)?).ok()?;
            let counter = Counter::load(EACH_USE, COUNTERS, &saved.counts)?;
            Some(Epoch { realm: RealmId::try_from(&saved.realm).ok()?, counter })
        };
        Ok(Self(host.read_sealed(SealedFile::Counts)?.and_then(load)))
    }

    pub(crate) fn save(&mut self, host: &Host) -> Result<()> {
        let Some(Epoch { realm, counter }) = self.0.take() else { return Ok(()) };
        let counts = counter.save().into();
        let saved = KeyUses { realm: realm.into(), counts };
        host.keep_sealed(
            SealedFile::Counts,
            sealing::seal_for(host, PURPOSE, &saved.encode_to_vec())?,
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
            Epoch { realm: RealmId(host.random()?), counter: Counter::new(EACH_USE, COUNTERS) };
        self.0.insert(epoch).count(requests).map_err(|Spent| ErrorCode::Internal)
    }
}

impl Epoch {
    fn count(&mut self, requests: &[Fingerprint]) -> Result<(RealmId, Vec<CopyId>), Spent> {
        let key = |request: &Fingerprint| {
            let digest = Digest::of(&[&self.realm.0, &request.0]);
            ChunkKey(u64::from_be_bytes(
                digest.as_bytes().first_chunk().copied().unwrap_or_default(),
            ))
        };
        let keys: Vec<_> = requests.iter().map(key).collect();
        Ok((self.realm, self.counter.count(&keys, &mut InMemory::default())?))
    }
}
