//! This layer's parsers, for the fuzz targets.
//!
//! Each function that takes bytes panics if a rule is broken, and returns whether they were valid.

#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::{collections::BTreeMap, vec, vec::Vec};

use prost::Message;
use sealstore_authority::{Context, Digest, KeyHeader, PublicKey, SigningKey};
use sealstore_format::{Places, for_each_move, fuzzing::written};
use sealstore_keys::{Keyring, Keys};
use sealstore_proto::{
    internal::{Checkpoint, ListRecord, LogEntry, StoredHeader},
    v1,
};

use crate::{
    access::Policy,
    directory::CacheCursor,
    entry::{self, Entry, Position},
    log::Log,
    snapshots::info::SnapshotInfo,
    state::LogState,
};

/// A real log, for its keys and for valid inputs.
pub struct RealLog<'a>(pub &'a Log);

impl RealLog<'_> {
    /// A checkpoint and then log entries, which get the right links and signatures.
    pub fn log(&self, owner: &SigningKey, pieces: &[&[u8]]) -> bool {
        let (keys, mut segments) = (self.0.keys(), BTreeMap::<_, Places>::new());
        let Some(Ok(mut first)) = pieces.first().map(|&it| Checkpoint::decode(it)) else {
            return false;
        };
        sign(&keys, owner, &mut first.policy);
        let sequence = u64::MAX.unbounded_shl(first.digests.len() as u32) ^ u64::MAX;
        let restore = |at, it| LogState::from_checkpoint(&keys, Position::origin(&keys), at, it);
        let Ok(mut state) = restore(sequence, first) else { return false };
        for &piece in pieces.iter().skip(1) {
            let Ok(mut body) = LogEntry::decode(piece) else { return false };
            sign(&keys, owner, &mut body.policy);
            body.previous = state.head().digest.as_bytes().to_vec().into();
            body.skip = state.next_skip().as_bytes().to_vec().into();
            let sequence = state.head().sequence + 1;
            let position = Position { sequence, digest: Digest::of(&[piece]) };
            let (entry, before) =
                (Entry { position, generation: keys.newest(), body }, state.checkpoint());
            if state.apply(&keys, &entry).is_err() {
                assert_eq!(state.checkpoint(), before);
                return false;
            }
            let moved =
                for_each_move(entry.placements(state.recorded.base), |segment, home, spans| {
                    segments.entry(segment).or_default().apply(home, spans).map(drop)
                });
            if moved.is_err() {
                return false;
            }
        }
        segments.values().for_each(|places| drop(written(places)));
        let again = restore(state.head().sequence, state.checkpoint()).unwrap();
        assert!(again.checkpoint() == state.checkpoint() && again.head() == state.head());
        true
    }

    /// Valid inputs for [`Self::log`]: the whole log, and each entry after a checkpoint.
    pub fn logs(&self) -> Vec<Vec<Vec<u8>>> {
        let keys = self.0.keys();
        let mut state = LogState::new(&keys, Position::origin(&keys)).unwrap();
        let (mut whole, mut all) = (vec![Vec::new()], Vec::new());
        for entry in self.entries() {
            whole.push(entry.body.encode_to_vec());
            all.push(vec![state.checkpoint().encode_to_vec(), entry.body.encode_to_vec()]);
            state.apply(&keys, &entry).unwrap();
        }
        all.push(whole);
        all
    }

    /// Valid inputs for [`list_record`].
    pub fn list_records(&self) -> Vec<Vec<u8>> {
        self.entries().flat_map(|entry| entry.body.list_records).map(Into::into).collect()
    }

    /// Valid inputs for the parser of segment records.
    pub fn segment_records(&self) -> Vec<Vec<u8>> {
        let mut segments = BTreeMap::<_, Places>::new();
        for entry in self.entries() {
            for_each_move(entry.placements(0), |segment, home, spans| {
                segments.entry(segment).or_default().apply(home, spans).map(drop)
            })
            .unwrap();
        }
        segments.values().map(written).collect()
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        let read = |sequence| entry::read(&self.0.host, &self.0.keys(), sequence).unwrap();
        (1..=self.0.head().sequence).map(read)
    }
}

/// A snapshot list record.
pub fn list_record(bytes: &[u8]) -> bool {
    let Ok(change) = ListRecord::decode(bytes) else { return false };
    let Some(added) = change.added else { return true };
    let Ok(info) = SnapshotInfo::new(added) else { return false };
    let again = SnapshotInfo::new(info.restated().added.unwrap()).unwrap();
    assert!(again.id == info.id && again.root == info.root);
    assert_eq!(again.restated(), info.restated());
    true
}

fn sign(keys: &Keys, owner: &SigningKey, signed: &mut Option<v1::Signed>) {
    if let Some(signed) = signed.as_mut().filter(|signed| !signed.body.is_empty())
        && let Ok(mut policy) = v1::Policy::decode(signed.body.clone())
    {
        policy.store = keys.header.store().as_bytes().to_vec().into();
        *signed = Context::Policy.sign(policy.encode_to_vec(), &[owner]).unwrap();
    }
}

/// A key header as it is stored, and its keyring.
pub fn stored_keys(header: &[u8], keyring: &[u8]) -> bool {
    CacheCursor::decode(header);
    let header = StoredHeader::decode(header).ok().and_then(|it| KeyHeader::verify(it.header).ok());
    let keyring = Keyring::decode(keyring.to_vec()).ok();
    header.zip(keyring).is_some_and(|(header, keyring)| Keys::new(header, keyring).is_ok())
}

/// The body of a policy. No identity in it may act for another's tenant.
pub fn policy(body: &[u8]) -> Option<v1::Policy> {
    let policy =
        Policy::parse(v1::Signed { body: body.to_vec().into(), signatures: vec![] }).ok()?;
    assert!(policy.check_follows(&policy).is_err());
    for identity in &policy.body.identities {
        let key = PublicKey::try_from(&identity.key[..]).unwrap();
        for tenant in &policy.body.tenants {
            let access = policy.identity_access(&key, &tenant.name);
            assert_eq!(access.is_ok(), identity.tenant == tenant.id);
        }
    }
    Some(policy.body)
}
