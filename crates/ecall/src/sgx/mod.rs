//! The core in an enclave, on hardware or in Intel's simulator.

mod cache;
mod collateral;
#[allow(unsafe_code)]
mod dcap;
#[allow(unsafe_code)]
mod exchange;
#[allow(unsafe_code)]
mod runtime;
mod slots;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sealstore_proto::v1::{Evidence, SimulatorEvidence, evidence::Kind};
use sgx_types::sgx_report_t;

use self::dcap::Quoter;
use self::runtime::{Enclave, Runtime};
use crate::{
    Backend, BackendKind, CallError, EnclaveInfo, EvidenceError, Host, LoadError, Role, Rope,
    check_size, image,
};

/// Runs the core in an enclave. A process may hold several.
pub struct Sgx {
    runtime: &'static Runtime,
    info: EnclaveInfo,
    /// Kept so that a lost enclave comes back as itself, even if an upgrade replaced the file.
    image: Vec<u8>,
    host: Arc<dyn Host>,
    /// Empty from a loss until the next call.
    enclave: Mutex<Option<Arc<Enclave>>>,
}

impl Sgx {
    /// Starts a signed enclave, never in debug mode.
    ///
    /// The file alone decides between hardware and the simulator; [`Backend::kind`] tells which.
    /// Hardware needs Intel's `libsgx_urts` installed, and the simulator needs `$SGX_SDK`.
    pub fn load(
        wanted: Role,
        signed_enclave: &Path,
        host: Arc<dyn Host>,
    ) -> Result<Self, LoadError> {
        let (info, image) = image::read(signed_enclave)?;
        if info.role != wanted {
            return Err(LoadError::WrongRole {
                path: signed_enclave.into(),
                found: info.role,
                wanted,
            });
        }
        let runtime = match info.kind {
            BackendKind::Simulator => Runtime::simulator()?,
            _ => Runtime::hardware()?,
        };
        let enclave = Mutex::new(Some(Arc::new(runtime.create(&image)?)));
        Ok(Self { runtime, info, image, host, enclave })
    }

    /// Returns the identity of the enclave that runs.
    pub fn info(&self) -> EnclaveInfo {
        self.info
    }

    fn current(&self) -> Result<Arc<Enclave>, LoadError> {
        let mut current = lock(&self.enclave);
        let enclave = match &mut *current {
            Some(enclave) => enclave,
            None => current.insert(Arc::new(self.runtime.create(&self.image)?)),
        };
        Ok(Arc::clone(enclave))
    }
}

impl Backend for Sgx {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        self.call_vectored(request.into()).map(Rope::into_vec)
    }

    fn call_vectored(&self, request: Rope) -> Result<Rope, CallError> {
        check_size(&request)?;
        let enclave = self.current().map_err(CallError::Restart)?;
        let reply = exchange::call(&enclave, &self.host, request);
        if matches!(reply, Err(CallError::Lost)) {
            // Another thread may have replaced it already.
            lock(&self.enclave).take_if(|current| Arc::ptr_eq(current, &enclave));
        }
        reply
    }

    fn kind(&self) -> BackendKind {
        self.info.kind
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        match self.info.kind {
            BackendKind::Hardware => Quoter::installed()?.target(),
            _ => Ok(Vec::new()),
        }
    }

    fn evidence(&self, report: Vec<u8>) -> Result<Evidence, EvidenceError> {
        let sized: &Report =
            report.as_slice().try_into().map_err(|_| EvidenceError::NotAReport(report.len()))?;
        let kind = match self.info.kind {
            BackendKind::Hardware => Kind::Dcap(Quoter::installed()?.evidence(sized)?),
            _ => Kind::Simulator(SimulatorEvidence { report: report.into() }),
        };
        Ok(Evidence { kind: Some(kind) })
    }
}

type Report = [u8; size_of::<sgx_report_t>()];

/// No lock in this module guards anything that a panic could leave half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
