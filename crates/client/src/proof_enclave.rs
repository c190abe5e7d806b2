//! The proof-of-ownership enclave on this machine.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::StoreId;
use sealstore_ecall::Backend;
use sealstore_proto::{
    internal::{self, CoreReply, CoreRequest, core_reply::Reply, core_request::Call},
    v1,
};

#[cfg(feature = "sgx")]
use crate::{Error, Result};

/// An enclave that proves to a daemon which chunks this machine has. Clones share it.
#[derive(Clone)]
pub struct ProofEnclave(Arc<dyn Backend>);

/// Makes the proofs of one upload, each of which answers that upload's challenge.
#[derive(Clone)]
pub(crate) struct Prover {
    enclave: ProofEnclave,
    sealed_key: Bytes,
    challenge: Bytes,
}

impl ProofEnclave {
    /// Starts the signed enclave that `enclave/build --role prover` has made.
    #[cfg(feature = "sgx")]
    pub fn load(signed_enclave: impl AsRef<std::path::Path>) -> Result<Self> {
        struct NoHost;

        impl sealstore_ecall::Host for NoHost {
            fn call(&self, _: Vec<u8>) -> Vec<u8> {
                Vec::new()
            }
        }

        let role = sealstore_ecall::Role::Prover;
        let enclave = sealstore_ecall::Sgx::load(role, signed_enclave.as_ref(), Arc::new(NoHost));
        Ok(Self(Arc::new(enclave.map_err(|error| Error::ProofEnclave(Arc::new(error)))?)))
    }

    /// Lets sealstore's own tests stand in for an enclave.
    #[doc(hidden)]
    pub fn from_backend(backend: Arc<dyn Backend>) -> Self {
        Self(backend)
    }

    /// Has the enclave make a signing key for `store`. Returns that key, sealed to the enclave, and
    /// the evidence to show the daemon. This blocks.
    pub(crate) fn attest(
        &self,
        store: StoreId,
    ) -> std::result::Result<(Bytes, v1::AttestReply), String> {
        let store = store.as_bytes().to_vec().into();
        let target = self.0.quoting_target().map_err(|error| error.to_string())?.into();
        let Some(Reply::AttestedProver(made)) =
            self.call(Call::AttestProver(internal::AttestProver { store, target }))
        else {
            return Err("it has failed".to_owned());
        };
        let internal::Attested { claims, report, .. } = made.attested.unwrap_or_default();
        let evidence = self.0.evidence(report.into()).map_err(|error| error.to_string())?;
        Ok((made.sealed_key, v1::AttestReply { claims, evidence: Some(evidence) }))
    }

    fn call(&self, call: Call) -> Option<Reply> {
        let reply = self.0.call(CoreRequest { call: Some(call) }.encode_to_vec()).ok()?;
        CoreReply::decode(Bytes::from(reply)).ok()?.reply
    }
}

impl fmt::Debug for ProofEnclave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProofEnclave({})", self.0.kind())
    }
}

impl Prover {
    pub(crate) fn new(enclave: ProofEnclave, sealed_key: Bytes, challenge: Bytes) -> Self {
        Self { enclave, sealed_key, challenge }
    }

    /// Proves that this machine has `chunks`. This blocks. A failure needs no reason, because
    /// without a proof the chunks are simply sent.
    pub(crate) fn prove(&self, chunks: Vec<Bytes>) -> Option<v1::Signed> {
        let (sealed_key, challenge) = (self.sealed_key.clone(), self.challenge.clone());
        match self.enclave.call(Call::Prove(internal::Prove { sealed_key, challenge, chunks }))? {
            Reply::Proof(proof) => Some(proof),
            _ => None,
        }
    }
}
