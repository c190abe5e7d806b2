//! See [`crate::fuzzing`].
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::{collections::BTreeMap, vec, vec::Vec};

use prost::Message;
use sealstore_authority::{Context, Digest, SigningKey};
use sealstore_proto::{
    internal::{Checkpoint, LogEntry, ShelfChange},
    v1,
};

use super::{Entry, Position, Shelved, entry, state::State};
use crate::{
    directory::{Places, for_each_move},
    fuzzing::{Opened, written},
    keys::Keys,
};

impl Opened {
    /// A checkpoint and then log entries, which get the right links and signatures.
    pub fn log(&self, owner: &SigningKey, pieces: &[&[u8]]) -> bool {
        let (keys, mut segments) = (self.0.keys(), BTreeMap::<_, Places>::new());
        let Some(Ok(mut first)) = pieces.first().map(|&it| Checkpoint::decode(it)) else {
            return false;
        };
        sign(&keys, owner, &mut first.policy);
        let sequence = u64::MAX.unbounded_shl(first.digests.len() as u32) ^ u64::MAX;
        let restore = |at, it| State::from_checkpoint(&keys, Position::origin(&keys), at, it);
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
            let moved = for_each_move(entry.placements(state.base), |segment, home, spans| {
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
        let mut state = State::new(&keys, Position::origin(&keys)).unwrap();
        let (mut whole, mut all) = (vec![Vec::new()], Vec::new());
        for entry in self.entries() {
            whole.push(entry.body.encode_to_vec());
            all.push(vec![state.checkpoint().encode_to_vec(), entry.body.encode_to_vec()]);
            state.apply(&keys, &entry).unwrap();
        }
        all.push(whole);
        all
    }

    /// Valid inputs for [`shelf_record`].
    pub fn shelf_records(&self) -> Vec<Vec<u8>> {
        self.entries().flat_map(|entry| entry.body.shelf_changes).map(Into::into).collect()
    }

    /// Valid inputs for [`segment_record`](crate::fuzzing::segment_record).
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
        (1..=self.0.log.head().sequence).map(read)
    }
}

/// A shelf record.
pub fn shelf_record(bytes: &[u8]) -> bool {
    let Ok(change) = ShelfChange::decode(bytes) else { return false };
    let Some(added) = change.added else { return true };
    let Ok(shelved) = Shelved::new(added) else { return false };
    let again = Shelved::new(shelved.restated().added.unwrap()).unwrap();
    assert!(again.id == shelved.id && again.root == shelved.root);
    assert_eq!(again.restated(), shelved.restated());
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
