//! A key service on a host of its own.

use std::{
    fmt,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use prost::Message;
use sealstore_attestation::Verifier;
use sealstore_authority::{Digest, PublicKey, SigningKey};
use sealstore_ecall::{Backend, BackendKind, Host, Role};
use sealstore_proto::internal::{
    self, HostFailure, HostReply, HostRequest, OpenKeyServer, SealedFile, core_request,
    host_reply::Reply, host_request::Call,
};
use tokio::net::TcpListener;

use crate::{
    DaemonError, Readiness, Settings,
    audit::AuditLog,
    core::Core,
    gate::Front,
    home,
    options::{MakeBackend, start_backend},
    shared::Shared,
};

const HOST_KEY_FILE: &str = "host.key";
const SUB_SECRET_FILE: &str = "sub-secret";

/// Where a key server keeps its files, and how it runs.
#[must_use]
pub struct KeyServerOptions {
    folder: PathBuf,
    owner: Option<PublicKey>,
    settings: Settings,
    backend: Option<MakeBackend>,
}

impl KeyServerOptions {
    /// The folder is made if it is missing. It serves one store.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), owner: None, settings: Settings::default(), backend: None }
    }

    /// Lets the holder of this owner key bring the secrets, while the key server has none.
    pub fn owner(mut self, owner: PublicKey) -> Self {
        self.owner = Some(owner);
        self
    }

    /// Of these, only the enclave, the threads, the sessions and the two timeouts count.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Lets sealstore's own tests stand on both sides of the boundary.
    #[doc(hidden)]
    pub fn backend(
        mut self,
        make: impl FnOnce(Arc<dyn Host>) -> Arc<dyn Backend> + Send + 'static,
    ) -> Self {
        self.backend = Some(Box::new(make));
        self
    }
}

/// Derives the keys of chunks for the clients of a client-encrypted store. Clones share it.
#[derive(Clone)]
pub struct KeyServer {
    shared: Arc<Shared>,
    host_key: Digest,
    /// The folder, locked.
    lock: Arc<File>,
}

impl KeyServer {
    /// Starts the core, which unseals its secrets if it has any. This blocks.
    pub fn open(options: KeyServerOptions) -> Result<Self, DaemonError> {
        let KeyServerOptions { folder, owner, settings, backend } = options;
        settings.check()?;
        home::create_home(&folder).map_err(|error| match error {
            DaemonError::Home { path, error } => DaemonError::KeyServerFile { path, error },
            other => other,
        })?;
        let lock = own_file(&folder, "", |path| {
            let file = File::open(path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    Err(io::Error::other("another key server uses it"))
                }
                locked => Ok(locked.map(|()| Arc::new(file))?),
            }
        })?;
        let key = own_file(&folder, HOST_KEY_FILE, |path| {
            let generate =
                || Ok(SigningKey::generate().map_err(io::Error::other)?.pkcs8().to_vec().into());
            SigningKey::from_pkcs8(&home::read_or_create(path, generate)?).map_err(io::Error::other)
        })?;
        let host = Arc::new(SealedFiles(folder.clone()));
        let backend = match backend {
            Some(make) => make(host),
            None => start_backend(Role::Keys, &settings, &folder, host)?,
        };
        let open = OpenKeyServer {
            expected_owner: owner
                .map(|key| Bytes::copy_from_slice(key.as_bytes()))
                .unwrap_or_default(),
            sub_secret: Bytes::from_owner(own_file(&folder, SUB_SECRET_FILE, home::secret_in)?),
            max_sessions: settings.for_core().max_sessions,
            machine_key: home::added_key(backend.kind(), &folder)?,
        };
        let (audit, host_key) =
            (Arc::new(AuditLog::open(None)?), Digest::of(&[key.public().as_bytes()]));
        let core = Core::open(
            backend,
            core_request::Call::OpenKeyServer(open),
            Front::KeyServer(key),
            audit.clone(),
        );
        let core = core.map_err(DaemonError::from_code)?;
        Ok(Self {
            shared: Shared::new(core, &settings, audit, Verifier::default())?,
            host_key,
            lock,
        })
    }

    /// What the owner names this key server by. It stays the same from start to start.
    pub fn host_key(&self) -> Digest {
        self.host_key
    }

    /// Where the core runs.
    pub fn backend(&self) -> BackendKind {
        self.shared.core.kind()
    }

    /// Whether it has a store's secrets. It is never [`Readiness::Locked`].
    pub fn readiness(&self) -> Readiness {
        self.shared.readiness()
    }

    /// Serves until `stop` resolves, and then ends all sessions. Clients connect again by themselves.
    pub async fn serve(
        &self,
        listener: TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<(), DaemonError> {
        let stop = async {
            stop.await;
            self.shared.stop_now();
        };
        let served = self.shared.listen(listener, None, stop).await;
        self.shared.close().await;
        self.lock.unlock()?;
        Ok(served?)
    }
}

impl fmt::Debug for KeyServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyServer").field("host_key", &self.host_key).finish_non_exhaustive()
    }
}

fn own_file<T>(
    folder: &Path,
    name: &str,
    read: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T, DaemonError> {
    let path = folder.join(name);
    read(&path).map_err(|error| DaemonError::KeyServerFile { path, error })
}

/// Answers the key enclave's OCalls from a folder.
struct SealedFiles(PathBuf);

impl Host for SealedFiles {
    fn call(&self, request: Vec<u8>) -> Vec<u8> {
        let done = |()| Reply::Done(internal::Done {});
        let reply = match HostRequest::decode(Bytes::from(request)).ok().and_then(|it| it.call) {
            Some(Call::KeepSealed(keep)) => self.keep(keep.file(), &keep.sealed).map(done),
            Some(Call::ReadSealed(file)) => self.read(file.try_into().unwrap_or_default()),
            Some(Call::Pause(_)) => {
                std::thread::sleep(std::time::Duration::from_micros(50));
                Ok(done(()))
            }
            _ => Ok(Reply::Failure(HostFailure::BadRequest.into())),
        };
        let reply = reply.unwrap_or_else(|error| {
            tracing::error!("cannot use the files in {:?}: {error}", self.0);
            Reply::Failure(HostFailure::Io.into())
        });
        HostReply { reply: Some(reply) }.encode_to_vec()
    }
}

impl SealedFiles {
    fn path(&self, file: SealedFile) -> PathBuf {
        self.0.join(match file {
            SealedFile::Secrets => "secrets.sealed",
            SealedFile::Counts => "counts.sealed",
        })
    }

    fn keep(&self, file: SealedFile, sealed: &[u8]) -> io::Result<()> {
        let mut new = tempfile::NamedTempFile::new_in(&self.0)?;
        new.write_all(sealed)?;
        new.as_file().sync_all()?;
        new.persist(self.path(file))?;
        File::open(&self.0)?.sync_all()
    }

    fn read(&self, file: SealedFile) -> io::Result<Reply> {
        let records = match fs::read(self.path(file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => vec![read?.into()],
        };
        if file == SealedFile::Counts && !records.is_empty() {
            fs::remove_file(self.path(file))?;
            File::open(&self.0)?.sync_all()?;
        }
        Ok(Reply::Records(internal::CatalogRecords { records }))
    }
}
