//! A small real store, from which valid inputs come.

use std::{
    fs,
    num::NonZeroU32,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, OnceLock},
};

use sealstore_client::{
    ConnectOptions, DiskOptions, EnclavePolicy, Encryption, Identity, Owner, OwnerKey, Part,
    Provers, Right, StoreSetup,
};
use sealstore_ecall::{InProcess, MachineKey};
use sealstore_proto::v1;
use sealstore_server::{Daemon, DaemonOptions};
use tempfile::TempDir;

use crate::input::text;

pub(crate) const MACHINE_KEY: [u8; 32] = [1; 32];
/// Its last block is short.
pub(crate) const VOLUME_BYTES: u64 = 40_000;
/// It was created, claimed, written and released.
pub(crate) const VOLUME_VERSION: u64 = 4;

static IS_CLIENT_ENCRYPTED: OnceLock<bool> = OnceLock::new();

pub(crate) static TEMPLATE: LazyLock<Template> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap().block_on(Template::make()));

/// It has two tenants, three snapshots called `s`, of which the first is forgotten, and a volume.
pub(crate) struct Template {
    pub(crate) owner: OwnerKey,
    pub(crate) identity: Identity,
    /// The volume comes last.
    pub(crate) snapshots: Vec<[u8; 16]>,
    pub(crate) tenants: Vec<v1::Tenant>,
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
}

impl Template {
    async fn make() -> Self {
        let (folder, key) = (TempDir::new().unwrap(), OwnerKey::generate().unwrap());
        let (store, owner) = (folder.path().join("store"), new_store(folder.path(), &key).await);
        let identity = owner.add_tenant("web", &Right::TENANT).await.unwrap();
        let (client, mut snapshots) = (owner.client().await.unwrap(), Vec::new());
        for version in 0..3 {
            let mut upload = client.upload().await.unwrap();
            for lines in [100, 200, 300] {
                upload.chunk(&text(lines, version)).await.unwrap();
            }
            snapshots.push(upload.commit("s").await.unwrap().id);
        }
        client.forget(&snapshots[..1]).await.unwrap();
        let parts = [Part::Shared(snapshots[2], 0..5000), Part::Zeros(VOLUME_BYTES - 5000)];
        let volume = client.create_volume("v", parts).await.unwrap();
        let disk = client.open_volume(&volume, DiskOptions::new("template")).await.unwrap();
        disk.write(8192, text(300, 5)).await.unwrap();
        disk.close().await.unwrap();
        snapshots.push(volume.id);
        let tenants = sealstore_client::fuzzing::tenants(owner.policy().await.unwrap());
        owner.close().await.unwrap();
        let snapshots = snapshots.iter().map(|id| id.to_bytes()).collect();
        Self { owner: key, identity, snapshots, tenants, files: read_all(&store) }
    }
}

/// Picks the mode of this process's stores, before any is made.
pub(crate) fn encrypt_at_clients() {
    assert!(IS_CLIENT_ENCRYPTED.get_or_init(|| true));
}

pub(crate) fn is_client_encrypted() -> bool {
    *IS_CLIENT_ENCRYPTED.get_or_init(|| false)
}

/// Sets up `store` in `folder`.
pub(crate) async fn new_store(folder: &Path, key: &OwnerKey) -> Owner {
    let options = DaemonOptions::new(folder.join("store"), folder.join("home"))
        .create(key.public_key())
        .backend(|host| Arc::new(InProcess::new(host, MachineKey::from_bytes(MACHINE_KEY))));
    let daemon = Daemon::open(options).unwrap();
    let owner = Owner::in_process(daemon, key.clone(), ConnectOptions::default()).await.unwrap();
    let mut setup = StoreSetup::default();
    if is_client_encrypted() {
        let mut encryption = Encryption::default();
        encryption.provers = Some(Provers::new(EnclavePolicy::new([[1; 32].into()]).unwrap()));
        encryption.uses_per_key = NonZeroU32::new(1000);
        setup = setup.client_encrypted(encryption);
    }
    owner.init(setup).await.unwrap();
    owner
}

/// A policy that follows the template's, less the template's own tenants.
pub(crate) fn sample_policy() -> v1::Policy {
    let retention = v1::Retention { last: 1, daily: 2, within_seconds: 60, ..Default::default() };
    let tenant = v1::Tenant {
        id: vec![1; 16].into(),
        name: "db".into(),
        sharing_group: "all".into(),
        retention: Some(retention),
        ..Default::default()
    };
    let identity = |key, tenant: &[u8], right: v1::Right| v1::Identity {
        key: vec![key; 65].into(),
        tenant: tenant.to_vec().into(),
        rights: vec![right.into()],
        // A client-encrypted store's core wants one, and does not look into it.
        credential: Some(v1::Signed::default()),
        ..Default::default()
    };
    let identities =
        vec![identity(1, &tenant.id, v1::Right::Write), identity(2, &[], v1::Right::Monitor)];
    v1::Policy { version: 2, tenants: vec![tenant], identities, ..Default::default() }
}

/// The files under `top`, by their paths from there.
pub(crate) fn read_all(top: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let (mut pending, mut files) = (vec![top.to_owned()], Vec::new());
    while let Some(path) = pending.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => files.push((path.strip_prefix(top).unwrap().into(), fs::read(path).unwrap())),
        }
    }
    files.sort();
    files
}
