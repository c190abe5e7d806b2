//! A small real store, from which valid inputs come.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use sealstore_client::{ConnectOptions, Identity, Owner, OwnerKey, Right, StoreSetup};
use sealstore_ecall::{InProcess, MachineKey};
use sealstore_proto::v1;
use sealstore_server::{Daemon, DaemonOptions};
use tempfile::TempDir;

use crate::input::text;

pub(crate) const MACHINE_KEY: [u8; 32] = [1; 32];

pub(crate) static TEMPLATE: LazyLock<Template> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap().block_on(Template::make()));

/// It has two tenants, and three snapshots called `s`, of which the first is forgotten.
pub(crate) struct Template {
    pub(crate) owner: OwnerKey,
    pub(crate) identity: Identity,
    pub(crate) snapshots: Vec<[u8; 16]>,
    pub(crate) tenants: Vec<v1::Tenant>,
    pub(crate) files: Vec<(PathBuf, Vec<u8>)>,
}

impl Template {
    async fn make() -> Self {
        let (folder, key) = (TempDir::new().unwrap(), OwnerKey::generate().unwrap());
        let store = folder.path().join("store");
        let options = DaemonOptions::new(&store, folder.path().join("home"))
            .create(key.public_key())
            .backend(|host| Arc::new(InProcess::new(host, MachineKey::from_bytes(MACHINE_KEY))));
        let daemon = Daemon::open(options).unwrap();
        let owner = Owner::in_process(daemon, key.clone(), ConnectOptions::default()).await.unwrap();
        owner.init(StoreSetup::default()).await.unwrap();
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
        let tenants = sealstore_client::fuzzing::tenants(owner.policy().await.unwrap());
        owner.close().await.unwrap();
        let snapshots = snapshots.iter().map(|id| id.to_bytes()).collect();
        Self { owner: key, identity, snapshots, tenants, files: read_all(&store) }
    }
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
