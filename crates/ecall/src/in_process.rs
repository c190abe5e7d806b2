//! The core in the daemon's own process.

use std::fmt;
use std::sync::Arc;

use ring::rand::{SecureRandom, SystemRandom};
use sealstore_key_server::KeyCore;
use sealstore_proto::v1::{Evidence, InProcessEvidence, evidence};
use sealstore_prover::Prover;
use sealstore_trusted::{Core, Platform, PlatformError, SealingKey};
use zeroize::Zeroizing;

use crate::{Backend, BackendKind, CallError, EvidenceError, Host, Role, Rope, check_size};

/// The secret under which an in-process core seals its keys. It is wiped when dropped.
pub struct MachineKey(Zeroizing<[u8; 32]>);

impl MachineKey {
    /// Takes 32 random bytes, which the caller keeps outside the store.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

impl fmt::Debug for MachineKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MachineKey(..)")
    }
}

/// Runs the core unshielded: whoever controls this process can read everything.
pub struct InProcess(Program);

enum Program {
    Store(Box<Core>),
    Keys(Box<KeyCore>),
    Prover(Prover),
}

impl InProcess {
    /// Starts a core that stores through `host` and seals under `key`.
    pub fn new(host: Arc<dyn Host>, key: MachineKey) -> Self {
        Self::in_role(Role::Store, host, key)
    }

    /// Starts the program of any role, in the same way.
    pub fn in_role(role: Role, host: Arc<dyn Host>, key: MachineKey) -> Self {
        let process = Box::new(Process { host, key });
        Self(match role {
            Role::Store => Program::Store(Core::new(process).into()),
            Role::Keys => Program::Keys(KeyCore::new(process).into()),
            Role::Prover => Program::Prover(Prover::new(process)),
        })
    }

    /// Starts a store's core that tells `listener` which chunk is behind all that the host sees. It
    /// is for measuring leakage on a scratch store.
    #[cfg(feature = "probe")]
    pub fn probed(
        host: Arc<dyn Host>,
        key: MachineKey,
        listener: sealstore_trusted::probe::Listener,
    ) -> Self {
        Self(Program::Store(Core::new(Box::new(Process { host, key })).probed(listener).into()))
    }
}

impl Backend for InProcess {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        self.call_vectored(request.into()).map(Rope::into_vec)
    }

    fn call_vectored(&self, request: Rope) -> Result<Rope, CallError> {
        check_size(&request)?;
        let reply = match &self.0 {
            Program::Store(core) => core.call(request),
            Program::Keys(core) => core.call(request),
            Program::Prover(prover) => prover.call(request),
        };
        check_size(&reply)?;
        Ok(reply)
    }

    fn kind(&self) -> BackendKind {
        BackendKind::InProcess
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        Ok(Vec::new())
    }

    fn evidence(&self, _report: Vec<u8>) -> Result<Evidence, EvidenceError> {
        Ok(Evidence { kind: Some(evidence::Kind::InProcess(InProcessEvidence {})) })
    }
}

struct Process {
    host: Arc<dyn Host>,
    key: MachineKey,
}

impl Platform for Process {
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError> {
        SystemRandom::new().fill(bytes).map_err(|_| PlatformError)
    }

    fn sealing_key(&self, request: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
        // There is one key, so its request is empty. Any other was made by an enclave.
        if request.is_some_and(|request| !request.is_empty()) {
            return Err(PlatformError);
        }
        Ok(SealingKey {
            secret: Zeroizing::new(self.key.0.to_vec()),
            request: Vec::new(),
            is_outdated: false,
        })
    }

    fn report(&self, _target: &[u8], _data: &[u8; 64]) -> Result<Vec<u8>, PlatformError> {
        Ok(Vec::new())
    }

    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError> {
        check_size(&request).map_err(|_| PlatformError)?;
        let reply = self.host.call_vectored(request);
        check_size(&reply).map_err(|_| PlatformError)?;
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_MESSAGE_BYTES;

    struct Doubler;

    impl Host for Doubler {
        fn call(&self, request: Vec<u8>) -> Vec<u8> {
            request.repeat(2)
        }
    }

    fn process() -> Process {
        Process { host: Arc::new(Doubler), key: MachineKey::from_bytes([171; 32]) }
    }

    #[test]
    fn a_sealing_key_comes_back_for_its_own_request_only() {
        let first = process().sealing_key(None).unwrap();
        assert_eq!(process().sealing_key(Some(&first.request)).unwrap().secret, first.secret);
        assert!(process().sealing_key(Some(&[0; 48])).is_err());
    }

    #[test]
    fn the_key_is_not_printed() {
        assert_eq!(format!("{:?}", process().key), "MachineKey(..)");
    }

    #[test]
    fn the_enclaves_size_limit_holds_here_too() {
        let call = |request: Vec<u8>| process().call_host(request.into()).map(Rope::into_vec);
        assert_eq!(call(vec![1]), Ok(vec![1, 1]));
        assert_eq!(call(vec![0; MAX_MESSAGE_BYTES / 2 + 1]), Err(PlatformError));
        let core = InProcess::new(process().host, process().key);
        let refused = core.call(vec![0; MAX_MESSAGE_BYTES + 1]);
        assert!(matches!(refused, Err(CallError::TooLarge { .. })));
    }
}
