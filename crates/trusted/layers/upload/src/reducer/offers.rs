//! Tells a client which chunks it need not send, once its proof enclave has shown that it has them.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use sealstore_authority::{Context, verified_signers};
use sealstore_format::{ErrorCode, Fingerprint, Result, require};
use sealstore_proto::{limits::MAX_KEY_BATCH, v1};

use super::Reducer;
use crate::{prepare, shared::ProofSession};

impl Reducer {
    /// Returns the challenge; none if the warrant does not hold.
    pub(crate) fn begin_proofs(&self, warrant: &v1::Warrant) -> Result<Bytes> {
        if self.cx.log.keys().warranted(warrant).is_none() {
            return Ok(Bytes::new());
        }
        let warrant = v1::Warrant { token: Bytes::copy_from_slice(&warrant.token) };
        let challenge = self.cx.log.host.random()?;
        *self.shared.proving.lock() = Some(ProofSession { warrant, challenge });
        Ok(Bytes::copy_from_slice(&challenge))
    }

    /// Pins the chunks that are stored, until the next offer, and says which those are.
    pub(crate) fn offer(&mut self, proof: &v1::Signed, now: i64) -> Result<Bytes> {
        let proving = self.shared.proving.lock().clone().ok_or(ErrorCode::BadProof)?;
        let listed = proof.body.strip_prefix(&proving.challenge).ok_or(ErrorCode::BadProof)?;
        let (listed, rest) = listed.as_chunks();
        let is_sound =
            rest.is_empty() && listed.len() <= MAX_KEY_BATCH && proof.signatures.len() == 1;
        require(is_sound, ErrorCode::BadProof)?;
        self.offered.clear();
        // The owner has changed the policy meanwhile, which need not fail a backup.
        let Some(prover) = self.cx.log.keys().warranted(&proving.warrant) else {
            return Ok(vec![0; listed.len()].into());
        };
        require(verified_signers(Context::Proof, proof) == Ok(vec![prover]), ErrorCode::BadProof)?;

        let fingerprints: Vec<_> = listed.iter().copied().map(Fingerprint).collect();
        let mut stored = Vec::new();
        for chunk in prepare::look_up(&self.cx, self.tenant, &fingerprints, now)? {
            let id = self.packer.pin_duplicate(chunk.stored_as, &chunk.label);
            let reader = self.cx.chunks.reader().with(&self.packer.recent);
            let record = id.and_then(|id| self.cx.chunks.retrying(|| reader.record(id)).ok());
            stored.push(record.is_some().into());
            let fingerprint = chunk.label.fingerprint;
            self.offered.extend(record.map(|it| (it.row.id, fingerprint, it.row.length)));
        }
        Ok(stored.into())
    }
}
