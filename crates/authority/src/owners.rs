//! The chain of owner keys, from the key that created a store to those that own it now.

use alloc::vec::Vec;

use prost::Message;
use sealstore_proto::v1;

use crate::{Context, Digest, Invalid, PublicKey, StoreId, require, verified_signers};

const MAX_LINKS: usize = 256;
const MAX_KEYS: usize = 16;

/// The public halves of one owner key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerPublicKey {
    /// Signs headers and policies, and authenticates the owner's sessions.
    pub signing: PublicKey,
    /// The X25519 key that the store's keys are escrowed to.
    pub escrow: [u8; 32],
}

impl TryFrom<&v1::OwnerKey> for OwnerPublicKey {
    type Error = Invalid;

    fn try_from(key: &v1::OwnerKey) -> Result<Self, Invalid> {
        Ok(Self {
            signing: PublicKey::try_from(&key.signing_key[..])?,
            escrow: key.escrow_key[..]
                .try_into()
                .map_err(|_| Invalid("an escrow key is 32 bytes"))?,
        })
    }
}

impl From<&OwnerPublicKey> for v1::OwnerKey {
    fn from(key: &OwnerPublicKey) -> Self {
        let signing_key = key.signing.as_bytes().to_vec().into();
        Self { signing_key, escrow_key: key.escrow.to_vec().into() }
    }
}

/// A verified chain of owners.
///
/// Each key signed the link that added it. So whoever finds their own key in a chain has vouched
/// for all of the chain before it, and needs no other pin to know that the store is theirs.
#[derive(Clone, Debug)]
pub struct OwnerChain {
    first: Digest,
    last: Digest,
    links: Vec<Digest>,
    keys: Vec<OwnerPublicKey>,
    former: Vec<PublicKey>,
}

impl OwnerChain {
    /// Checks every link.
    pub fn verify(links: &[v1::Signed]) -> Result<Self, Invalid> {
        require(links.len() <= MAX_LINKS, "the owners have changed too many times")?;
        let (mut digests, mut former) = (Vec::<Digest>::new(), Vec::new());
        let mut current = Vec::<OwnerPublicKey>::new();
        for link in links {
            let signers = verified_signers(Context::Owners, link)?;
            let owners = v1::Owners::decode(link.body.clone())
                .map_err(|_| Invalid("a list of owners is malformed"))?;
            require((1..=MAX_KEYS).contains(&owners.keys.len()), "a store has 1 to 16 owner keys")?;
            let keys: Vec<OwnerPublicKey> =
                owners.keys.iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
            if let Some(previous) = digests.last() {
                require(owners.previous == previous.as_bytes()[..], "the owner chain is broken")?;
                let authorised = current.iter().any(|key| signers.contains(&key.signing));
                require(authorised, "no owner signed a change of owners")?;
            }
            for key in keys.iter().filter(|key| !current.contains(key)) {
                require(signers.contains(&key.signing), "a new owner key did not sign its link")?;
            }
            former.extend(current.iter().filter(|key| !keys.contains(key)).map(|key| key.signing));
            digests.push(Digest::of(&[&link.body]));
            current = keys;
        }
        let (Some(&first), Some(&last)) = (digests.first(), digests.last()) else {
            return Err(Invalid("a store needs an owner"));
        };
        Ok(Self { first, last, links: digests, keys: current, former })
    }

    /// The store that this chain owns.
    pub fn store(&self) -> StoreId {
        StoreId(self.first.0)
    }

    /// The digest of the last link, which stands for the whole chain.
    pub fn digest(&self) -> Digest {
        self.last
    }

    /// Whether this chain is, or continues, the one with that digest.
    pub fn continues(&self, digest: &Digest) -> bool {
        self.links.contains(digest)
    }

    /// The keys that own the store now.
    pub fn keys(&self) -> &[OwnerPublicKey] {
        &self.keys
    }

    /// Whether `key` owns the store now.
    pub fn includes(&self, key: &PublicKey) -> bool {
        self.keys.iter().any(|owner| owner.signing == *key)
    }

    /// Whether a key that owns the store in `earlier` does not in this chain.
    pub fn lacks_any_of(&self, earlier: &Self) -> bool {
        earlier.keys.iter().any(|key| !self.keys.contains(key))
    }

    /// Whether `key` owns the store, or once did.
    pub fn ever_included(&self, key: &PublicKey) -> bool {
        self.includes(key) || self.former.contains(key)
    }

    /// Checks that `signed` is a policy for this store by a present or former owner. A former
    /// owner's stays in force until another replaces it.
    pub fn check_stored_policy(&self, signed: &v1::Signed) -> Result<v1::Policy, Invalid> {
        let signers = verified_signers(Context::Policy, signed)?;
        let by_owner = signers.iter().any(|key| self.ever_included(key));
        let policy = v1::Policy::decode(signed.body.clone()).ok();
        let policy =
            policy.filter(|policy| by_owner && policy.store == self.store().as_bytes()[..]);
        policy.ok_or(Invalid("the policy is not the owner's"))
    }

    /// Checks that a present owner signed `signed`.
    pub fn check_signed(&self, context: Context, signed: &v1::Signed) -> Result<(), Invalid> {
        let signers = verified_signers(context, signed)?;
        require(signers.iter().any(|key| self.includes(key)), "the owner did not sign it")
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;
    use crate::SigningKey;

    fn link(previous: Option<&v1::Signed>, keys: &[&SigningKey], by: &[&SigningKey]) -> v1::Signed {
        let previous = previous.map_or([7; 32], |link| Digest::of(&[&link.body]).0);
        let public =
            |key: &&SigningKey| (&OwnerPublicKey { signing: key.public(), escrow: [1; 32] }).into();
        let keys = keys.iter().map(public).collect();
        let body = v1::Owners { previous: previous.to_vec().into(), keys }.encode_to_vec();
        Context::Owners.sign(body, by).unwrap()
    }

    #[test]
    fn a_replaced_key_hands_over_and_keeps_the_store_id() {
        let [old, new] = [(); 2].map(|()| SigningKey::generate().unwrap());
        let first = link(None, &[&old], &[&old]);
        let second = link(Some(&first), &[&new], &[&old, &new]);
        let before = OwnerChain::verify(core::slice::from_ref(&first)).unwrap();
        let after = OwnerChain::verify(&[first, second]).unwrap();
        assert_eq!(before.store(), after.store());
        assert!(after.continues(&before.digest()) && !before.continues(&after.digest()));
        assert!(after.includes(&new.public()) && !after.includes(&old.public()));
        assert_eq!(after.former, [old.public()]);
    }

    #[test]
    fn a_stranger_can_neither_join_a_chain_nor_enlist_the_owner_in_its_own() {
        let [owner, host] = [(); 2].map(|()| SigningKey::generate().unwrap());
        let first = link(None, &[&owner], &[&owner]);
        let other = link(None, &[&host], &[&host]);
        let chains = [
            vec![],
            vec![link(None, &[&owner, &host], &[&host])],
            vec![first.clone(), link(Some(&first), &[&owner, &host], &[&host])],
            vec![other.clone(), link(Some(&other), &[&owner, &host], &[&host])],
            vec![first, link(Some(&other), &[&owner], &[&owner])],
        ];
        for chain in chains {
            assert!(OwnerChain::verify(&chain).is_err());
        }
    }
}
