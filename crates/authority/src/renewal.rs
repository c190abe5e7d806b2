//! Renewable blinded keys, by the hash-chain key regression of "Accelerating Encrypted
//! Deduplication via SGX": a state gives all earlier ones, and no later one.
//!
//! A chain has 4,096 versions, so that finding a state stays cheap, and then another begins.

use alloc::vec::Vec;

use bytes::Bytes;
use sealstore_proto::v1;

use crate::{Digest, PublicKey, Secret};

/// The versions in one hash chain.
const CHAIN: u64 = 4096;
/// A key service renews this much later than the daemon, in case its clock is fast.
const MAX_LAG_SECONDS: u64 = 60;
const TICKET: &[u8] = b"sealstore ticket v1";

/// The version that a daemon gives out at `now`.
pub fn issued_version(renewal: &v1::Renewal, now: i64) -> u64 {
    let elapsed = u64::try_from(now.saturating_sub(renewal.began)).unwrap_or(0);
    renewal.first_version.saturating_add(elapsed.checked_div(renewal.period_seconds).unwrap_or(0))
}

/// The version that a key service takes at `now`.
pub fn accepted_version(renewal: &v1::Renewal, now: i64) -> u64 {
    let lag = (renewal.period_seconds / 4).min(MAX_LAG_SECONDS);
    issued_version(renewal, now.saturating_sub_unsigned(lag))
}

/// The secret that a daemon shares with its key service.
#[derive(Clone, Debug)]
pub struct RenewalSecret(pub Secret);

/// What admits clients to a key service, for one version.
#[derive(Clone, Debug)]
pub struct BlindedKey(Secret);

impl RenewalSecret {
    /// A pass for the holder of `client`, who belongs to `tenant`.
    pub fn pass(&self, version: u64, tenant: &[u8; 16], client: &PublicKey) -> v1::Pass {
        let earlier = (version - version % CHAIN).checked_sub(1).map(|last| self.state(last));
        let issued = version.to_be_bytes();
        let mac = self.0.derive(&[TICKET, tenant, &issued, client.as_bytes()]);
        let ticket: Vec<u8> = [&tenant[..], &issued, mac.as_bytes()].concat();
        v1::Pass {
            version,
            state: (&self.state(version)).into(),
            earlier_state: earlier.as_ref().map(Into::into).unwrap_or_default(),
            ticket: ticket.into(),
            now: 0,
        }
    }

    /// The tenant that `ticket` names, if it was made for `client` with `version` or a later one.
    pub fn tenant_of(&self, ticket: &[u8], client: &PublicKey, version: u64) -> Option<[u8; 16]> {
        let (tenant, rest) = ticket.split_first_chunk()?;
        let (issued, mac) = rest.split_first_chunk()?;
        let is_genuine = self.0.verifies(&[TICKET, tenant, issued, client.as_bytes()], mac);
        (is_genuine && u64::from_be_bytes(*issued) >= version).then_some(*tenant)
    }

    /// The secret that the daemon shares with `server`, or its own if it has no key server. So no key
    /// server can make passes for another, nor for itself once it is shielded.
    pub fn shared_with(self, server: Option<&v1::KeyServer>) -> Self {
        let Some(server) = server else { return self };
        let is_shielded = [server.enclave_policy.is_some().into()];
        Self(self.0.derive(&[b"sealstore key server v1", &is_shielded, &server.host_key]))
    }

    /// The blinded key of any version.
    pub fn blinded_key(&self, version: u64) -> BlindedKey {
        BlindedKey::of(&self.state(version))
    }

    fn state(&self, version: u64) -> Secret {
        let last = self.0.derive(&[b"sealstore chain v1", &(version / CHAIN).to_be_bytes()]);
        regress(last, CHAIN - 1 - version % CHAIN)
    }
}

impl BlindedKey {
    /// The key of `version`, unless that is later than `pass` or more than a chain before it.
    pub fn from_pass(pass: &v1::Pass, version: u64) -> Option<Self> {
        let (state, steps) = match (pass.version / CHAIN).checked_sub(version / CHAIN)? {
            0 => (&pass.state, pass.version.checked_sub(version)?),
            1 => (&pass.earlier_state, CHAIN - 1 - version % CHAIN),
            _ => return None,
        };
        Some(Self::of(&regress(state.as_ref().try_into().ok()?, steps)))
    }

    /// What shows that the holder of `client` has this key.
    pub fn mac(&self, client: &PublicKey) -> Bytes {
        (&self.0.derive(&[client.as_bytes()])).into()
    }

    /// Whether `mac` shows that the holder of `client` has this key.
    pub fn admits(&self, client: &PublicKey, mac: &[u8]) -> bool {
        self.0.verifies(&[client.as_bytes()], mac)
    }

    fn of(state: &Secret) -> Self {
        Self(Digest::of(&[state.as_bytes(), &[0]]).0.into())
    }
}

fn regress(state: Secret, steps: u64) -> Secret {
    (0..steps).fold(state, |state, _| Digest::of(&[state.as_bytes()]).0.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SigningKey;

    #[test]
    fn a_pass_gives_earlier_keys_and_no_later_one() {
        let secret = RenewalSecret([7; 32].into());
        let [client, other] = [(); 2].map(|()| SigningKey::generate().unwrap().public());
        let pass = secret.pass(CHAIN + 5, &[1; 16], &client);
        for version in [0, CHAIN - 1, CHAIN, CHAIN + 5] {
            let mac = BlindedKey::from_pass(&pass, version).unwrap().mac(&client);
            assert!(secret.blinded_key(version).admits(&client, &mac));
            assert!(!secret.blinded_key(version).admits(&other, &mac));
            assert!(!secret.blinded_key(version + 1).admits(&client, &mac));
        }
        for later in [CHAIN + 6, 2 * CHAIN, u64::MAX] {
            assert!(BlindedKey::from_pass(&pass, later).is_none());
        }
        assert_eq!(secret.tenant_of(&pass.ticket, &client, CHAIN + 5), Some([1; 16]));
        assert_eq!(secret.tenant_of(&pass.ticket, &client, CHAIN + 6), None);
        assert_eq!(secret.tenant_of(&pass.ticket, &other, 0), None);
    }

    #[test]
    fn a_key_service_renews_a_little_after_the_daemon() {
        let renewal = v1::Renewal { first_version: 7, began: 1000, period_seconds: 3600 };
        let versions = |now| (issued_version(&renewal, now), accepted_version(&renewal, now));
        assert_eq!([i64::MIN, 4599, 4600, 4660].map(versions), [(7, 7), (7, 7), (8, 7), (8, 8)]);
    }
}
