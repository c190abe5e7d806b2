//! A copy of the template's store, and cores that are opened on it.

use std::{
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use prost::Message;
use sealstore_containers::{Store, StoreOptions};
use sealstore_proto::Rope;
use sealstore_proto::internal::{
    CoreReply, CoreRequest, HostRequest, Open, Settings, core_reply::Reply, core_request::Call,
    host_request,
};
use sealstore_trusted::{Core, Platform, PlatformError, SealingKey};
use tempfile::TempDir;

use crate::site::{MACHINE_KEY, TEMPLATE};

pub(crate) struct Host {
    store: Store,
    is_changed: AtomicBool,
    _folder: TempDir,
}

/// Sees each OCall, and may change its reply.
pub(crate) type Tap = Box<dyn Fn(&[u8], &mut Vec<u8>) + Send + Sync>;

impl Host {
    /// Lends `work` the template's store. Copying is slow, so a copy serves until it is changed.
    pub(crate) fn with<T>(work: impl FnOnce(&Arc<Self>) -> T) -> T {
        static UNCHANGED: Mutex<Option<Arc<Host>>> = Mutex::new(None);
        let host = UNCHANGED.lock().unwrap().take().unwrap_or_else(Self::copy);
        let result = work(&host);
        *UNCHANGED.lock().unwrap() = Some(host).filter(|host| !host.is_changed());
        result
    }

    fn copy() -> Arc<Self> {
        let folder = TempDir::new().unwrap();
        for (path, bytes) in &TEMPLATE.files {
            fs::create_dir_all(folder.path().join(path).parent().unwrap()).unwrap();
            fs::write(folder.path().join(path), bytes).unwrap();
        }
        let store = Store::open(folder.path(), &StoreOptions::default()).unwrap();
        let host = Arc::new(Self { store, is_changed: false.into(), _folder: folder });
        // The first core brings the caches up to date.
        host.opened_core();
        host.is_changed.store(false, Ordering::SeqCst);
        host
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.is_changed.load(Ordering::SeqCst)
    }

    pub(crate) fn serve(&self, request: &[u8]) -> Vec<u8> {
        use host_request::Call::*;
        let call = HostRequest::decode(request).ok().and_then(|request| request.call);
        let only_reads = call.is_none_or(|call| {
            matches!(call, Read(_) | List(_) | FindTags(_) | GetCursors(_) | Pause(_))
                || matches!(call, ReadTables(_) | ReadCatalog(_) | ReadDirectory(_) | ReadCounts(_))
        });
        self.is_changed.fetch_or(!only_reads, Ordering::SeqCst);
        self.store.serve(request.to_vec())
    }

    /// A core that is not open yet.
    pub(crate) fn core(self: &Arc<Self>, tap: Option<Tap>) -> Core {
        Core::new(Box::new(Machine { host: self.clone(), tap }))
    }

    pub(crate) fn opened_core(self: &Arc<Self>) -> Core {
        let core = self.core(None);
        let Reply::HostView(view) = call(&core, open()) else { panic!("the store does not open") };
        assert!(!view.certificate.is_empty(), "the store is locked");
        core
    }
}

pub(crate) fn open() -> Call {
    let settings = Settings {
        zstd_level: 1,
        frame_bytes: 128 << 10,
        delta_depth: 4,
        cache_bytes: 8 << 20,
        frequent_chunks: 1024,
        max_sessions: 16,
        upkeep_zstd_level: 1,
        upkeep_bytes: 4096,
        ..Default::default()
    };
    Call::Open(Open { settings: Some(settings), ..Default::default() })
}

pub(crate) fn encoded(call: Call) -> Vec<u8> {
    CoreRequest { call: Some(call) }.encode_to_vec()
}

pub(crate) fn call(core: &Core, call: Call) -> Reply {
    call_with(core, encoded(call))
}

/// Any bytes must get a reply.
pub(crate) fn call_with(core: &Core, request: Vec<u8>) -> Reply {
    CoreReply::decode(core.call(request.into())).unwrap().reply.unwrap()
}

struct Machine {
    host: Arc<Host>,
    tap: Option<Tap>,
}

impl Platform for Machine {
    /// It counts, since ids must differ and need not be secret here.
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError> {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        for word in bytes.chunks_mut(8) {
            let count = COUNT.fetch_add(1, Ordering::SeqCst).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            word.copy_from_slice(&count.to_le_bytes()[..word.len()]);
        }
        Ok(())
    }

    fn sealing_key(&self, _: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
        Ok(SealingKey {
            secret: MACHINE_KEY.to_vec().into(),
            request: Vec::new(),
            is_outdated: false,
        })
    }

    fn report(&self, _: &[u8], _: &[u8; 64]) -> Result<Vec<u8>, PlatformError> {
        Ok(Vec::new())
    }

    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError> {
        let request = request.into_vec();
        let mut reply = self.host.serve(&request);
        self.tap.iter().for_each(|tap| tap(&request, &mut reply));
        Ok(reply.into())
    }
}
