//! The proof-of-ownership enclave on this machine.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use prost::Message;
use sealstore_ecall::Backend;
use sealstore_proto::{
    internal::{self, CoreReply, CoreRequest, core_reply::Reply, core_request::Call},
    v1::{self, reply, request},
};

use crate::{Client, Error, Result, upload::Wire};

/// An enclave that proves to a daemon which chunks this machine has. Clones share it.
#[derive(Clone)]
pub struct ProofEnclave(Arc<dyn Backend>);

/// What an enclave keeps from the one time that it was attested.
struct Vouched {
    sealed_key: Bytes,
    warrant: v1::Warrant,
}

/// An enclave at work for one upload.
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

    /// Nothing, after a warning, if the daemon does not accept it.
    pub(crate) async fn begin(&self, client: &Client, wire: &mut Wire) -> Result<Option<Prover>> {
        let memory = &client.connection.memory;
        if let Some(known) = memory.prover().as_deref().and_then(Vouched::parse)
            && let Some(prover) = self.resume(known, wire).await?
        {
            return Ok(Some(prover));
        }
        match self.attest(client).await {
            Ok(vouched) => {
                memory.set_prover(
                    [&vouched.sealed_key, &vouched.warrant.token].map(hex::encode).join(" "),
                );
                self.resume(vouched, wire).await
            }
            Err(reason) => {
                tracing::warn!(
                    "the proof enclave is not accepted ({}), so what other tenants have stored is sent too",
                    reason.escape_debug()
                );
                Ok(None)
            }
        }
    }

    async fn resume(&self, vouched: Vouched, wire: &mut Wire) -> Result<Option<Prover>> {
        let reply::Kind::Challenge(challenge) =
            wire.call(request::Kind::BeginProofs(vouched.warrant)).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let prover = Prover { enclave: self.clone(), sealed_key: vouched.sealed_key, challenge };
        // It fails with no challenge, and with a key that another build or machine has sealed.
        let works = move || prover.prove(Vec::new()).map(|_| prover);
        tokio::task::spawn_blocking(works).await.map_err(Error::protocol)
    }

    async fn attest(&self, client: &Client) -> std::result::Result<Vouched, String> {
        let (enclave, store) = (self.clone(), client.store.as_bytes().to_vec().into());
        let attested = tokio::task::spawn_blocking(move || {
            let target = enclave.0.quoting_target().map_err(|error| error.to_string())?.into();
            let Some(Reply::AttestedProver(made)) =
                enclave.call(Call::AttestProver(internal::AttestProver { store, target }))
            else {
                return Err("it has failed".to_owned());
            };
            let internal::Attested { claims, report, .. } = made.attested.unwrap_or_default();
            let evidence = enclave.0.evidence(report.into()).map_err(|error| error.to_string())?;
            Ok((made.sealed_key, v1::AttestReply { claims, evidence: Some(evidence) }))
        });
        let (sealed_key, attested) = attested.await.map_err(|error| error.to_string())??;
        let warrant = client.connection.link.vouch(attested).await;
        Ok(Vouched { sealed_key, warrant: warrant.map_err(|status| status.message().to_owned())? })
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

impl Vouched {
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace().map(|word| hex::decode(word).ok().map(Bytes::from));
        Some(Self { sealed_key: words.next()??, warrant: v1::Warrant { token: words.next()?? } })
    }
}

impl Prover {
    /// It blocks. Without a proof the chunks are only sent, so a failure needs no more than that.
    pub(crate) fn prove(&self, chunks: Vec<Bytes>) -> Option<v1::Signed> {
        let (sealed_key, challenge) = (self.sealed_key.clone(), self.challenge.clone());
        match self.enclave.call(Call::Prove(internal::Prove { sealed_key, challenge, chunks }))? {
            Reply::Proof(proof) => Some(proof),
            _ => None,
        }
    }
}
