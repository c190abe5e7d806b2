//! Starts the trusted core, in an enclave or in this process.

use std::{path::Path, sync::Arc};

use sealstore_ecall::{Backend, Host, InProcess, Role};

use crate::{error::DaemonError, home};

/// A test's replacement for [`start_backend`].
pub(crate) type MakeBackend = Box<dyn FnOnce(Arc<dyn Host>) -> Arc<dyn Backend> + Send>;

/// Starts the core in `enclave`. Without one it runs in this process, with its sealing key in
/// `home`.
pub(crate) fn start_backend(
    role: Role,
    enclave: Option<&Path>,
    home: &Path,
    host: Arc<dyn Host>,
) -> Result<Arc<dyn Backend>, DaemonError> {
    Ok(match enclave {
        #[cfg(feature = "sgx")]
        Some(enclave) => Arc::new(sealstore_ecall::Sgx::load(role, enclave, host)?),
        #[cfg(not(feature = "sgx"))]
        Some(_) => return Err(DaemonError::NoSgx),
        None => Arc::new(InProcess::in_role(role, host, home::machine_key(home)?)),
    })
}
