//! A tenant's keys in a client-encrypted store, in all their generations.
//!
//! Generation 0 is in identity files. The later ones lie on hash chains that run backwards, so one
//! state gives a reader all earlier keys of its chain and no later one.

use sealstore_authority::{Digest, Secret};
use sealstore_proto::v1;

use super::escrow_key::EscrowKey;
use crate::{Error, Result};

/// The number of generations on one chain. The owner hashes back from the chain's end to reach the
/// present one.
pub(crate) const CHAIN_LENGTH: u32 = 1024;

/// The key pair to which the keys of a tenant's chunks are encrypted. An owner can derive it.
#[derive(Clone)]
pub(crate) struct ReadKey {
    /// The X25519 public key. No server is told it, so no server can make a chunk that decrypts.
    pub(crate) public: Digest,
    /// The seed of the private key. An identity that may not read does not have it.
    pub(crate) seed: Option<Secret>,
}

/// The newest state of a chain, and the number of generations that it gives.
#[derive(Clone)]
pub(crate) struct ReadKeyChain {
    state: Secret,
    generations: u32,
}

/// All that one session has of its tenant's keys.
#[derive(Clone)]
pub(crate) struct TenantKeys {
    pub(crate) first: ReadKey,
    pub(crate) generation: u32,
    /// The public key of that generation.
    pub(crate) newest: Digest,
    /// The chains, oldest first. An identity that may not read has none.
    pub(crate) chains: Vec<ReadKeyChain>,
    pub(crate) chunking_seed: Option<Secret>,
    /// The credential that proves to readers that the owner lets this identity write.
    pub(crate) credential: Option<v1::Signed>,
}

impl ReadKey {
    pub(crate) fn from_seed(seed: Secret) -> Self {
        Self { public: EscrowKey::from_seed(seed.as_bytes()).public.into(), seed: Some(seed) }
    }

    pub(crate) fn public_half(self) -> Self {
        Self { seed: None, ..self }
    }
}

impl ReadKeyChain {
    /// The chain that ends in `last`, at the state in which its first `generations` keys are in
    /// use.
    pub(crate) fn ending_in(last: Secret, generations: u32) -> Self {
        Self { state: (generations..CHAIN_LENGTH).fold(last, |it, _| earlier(&it)), generations }
    }

    pub(crate) fn from_wire(wire: &v1::ReadKeyChain) -> Result<Self> {
        let state = Secret::try_from(&wire.state[..]).map_err(Error::protocol)?;
        Ok(Self { state, generations: wire.generations.min(CHAIN_LENGTH) })
    }

    pub(crate) fn to_wire(&self) -> v1::ReadKeyChain {
        v1::ReadKeyChain { state: (&self.state).into(), generations: self.generations }
    }

    /// The seeds of its read keys, newest first.
    pub(crate) fn seeds(&self) -> impl Iterator<Item = Secret> + use<> {
        let states = std::iter::successors(Some(self.state.clone()), |it| Some(earlier(it)));
        states.take(self.generations as usize).map(|it| it.derive(&[b"sealstore read key v2"]))
    }
}

impl TenantKeys {
    /// The keys of a session that has only generation 0.
    pub(crate) fn first(first: ReadKey) -> Self {
        let (newest, chains) = (first.public, Vec::new());
        Self { first, generation: 0, newest, chains, chunking_seed: None, credential: None }
    }

    /// The seeds of all its read keys, newest first.
    pub(crate) fn seeds(&self) -> Result<impl Iterator<Item = Secret> + Send + Sync + use<>> {
        let first = self.first.seed.clone().ok_or(Error::NoReadKey)?;
        Ok(self.chains.clone().into_iter().rev().flat_map(|chain| chain.seeds()).chain([first]))
    }
}

fn earlier(state: &Secret) -> Secret {
    state.derive(&[b"sealstore earlier read key v1"])
}
