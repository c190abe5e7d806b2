//! Gets a daemon to accept this machine's proof enclave for one upload.

use std::sync::Arc;

use bytes::Bytes;
use sealstore_proto::v1::{self, reply, request};

use super::sender::RequestSender;
use crate::{
    Error, ProofEnclave, Result, StoreId, proof_enclave::Prover, seen::SeenState,
    transport::link::Link,
};

/// A proof enclave that the daemon has not been asked to accept yet.
pub(super) struct ProofSetup {
    pub(super) enclave: ProofEnclave,
    pub(super) store: StoreId,
    pub(super) link: Link,
    pub(super) seen_state: Arc<SeenState>,
}

/// The result of attesting the enclave. It is saved, so that later uploads need no attestation.
struct Enrollment {
    sealed_key: Bytes,
    warrant: v1::Warrant,
}

impl ProofSetup {
    /// Warns and returns `None` if the daemon does not accept the enclave.
    pub(super) async fn begin(self, sender: &mut RequestSender) -> Result<Option<Prover>> {
        if let Some(saved) = self.seen_state.prover().as_deref().and_then(Enrollment::parse)
            && let Some(prover) = self.resume(saved, sender).await?
        {
            return Ok(Some(prover));
        }
        match self.enroll().await {
            Ok(enrollment) => {
                self.seen_state.set_prover(enrollment.to_text());
                self.resume(enrollment, sender).await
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

    async fn resume(
        &self,
        enrollment: Enrollment,
        sender: &mut RequestSender,
    ) -> Result<Option<Prover>> {
        let reply::Kind::Challenge(challenge) =
            sender.call(request::Kind::BeginProofs(enrollment.warrant)).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let prover = Prover::new(self.enclave.clone(), enrollment.sealed_key, challenge);
        // A proof of no chunks tests the enrollment. It fails if the daemon gave no challenge, or
        // if another build or machine has sealed the key.
        let works = move || prover.prove(Vec::new()).map(|_| prover);
        tokio::task::spawn_blocking(works).await.map_err(Error::protocol)
    }

    async fn enroll(&self) -> std::result::Result<Enrollment, String> {
        let (enclave, store) = (self.enclave.clone(), self.store);
        let attested = tokio::task::spawn_blocking(move || enclave.attest(store));
        let (sealed_key, attested) = attested.await.map_err(|error| error.to_string())??;
        let warrant =
            self.link.vouch(attested).await.map_err(|status| status.message().to_owned())?;
        Ok(Enrollment { sealed_key, warrant })
    }
}

impl Enrollment {
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace().map(|word| hex::decode(word).ok().map(Bytes::from));
        Some(Self { sealed_key: words.next()??, warrant: v1::Warrant { token: words.next()?? } })
    }

    fn to_text(&self) -> String {
        [&self.sealed_key, &self.warrant.token].map(hex::encode).join(" ")
    }
}
