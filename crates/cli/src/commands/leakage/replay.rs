//! Backs the user's data up into a scratch store, and records what its host sees.

use std::{fs::File, path::PathBuf};

use anyhow::{Result, anyhow, bail};
use sealstore_agent::{Backup, Source};
use sealstore_client::{ConnectOptions, Owner, OwnerKey, Privacy, StoreSetup};
use sealstore_ecall::MachineKey;
use sealstore_leakage::{Recorder, Recording};
use sealstore_server::{Daemon, DaemonOptions};

use crate::{
    context::CommandContext,
    output::{progress::ProgressDisplay, shown},
};

/// This is the smallest setting. It makes the core ask the host most often, which leaks the most.
const FREQUENT_CHUNKS: u32 = 1024;

pub(super) struct Replayed {
    pub saving: f64,
    pub recording: Recording,
}

pub(super) async fn replay(
    context: &CommandContext,
    paths: &[PathBuf],
    tenants: usize,
    privacy: Privacy,
) -> Result<Replayed> {
    let folder = tempfile::tempdir()
        .map_err(|error| anyhow!("cannot make a scratch store: {error}; set $TMPDIR"))?;
    let mut settings = context.options.settings.clone();
    (settings.frequent_chunks, settings.enclave, settings.audit_log) =
        (FREQUENT_CHUNKS, None, None);
    let (key, recorder) = (OwnerKey::generate()?, Recorder::default());
    let (watcher, mut secret) = (recorder.clone(), [0; 32]);
    rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
    let options = DaemonOptions::new(folder.path().join("store"), folder.path().join("home"))
        .settings(settings)
        .create(key.public_key())
        .backend(move |host| watcher.backend(host, MachineKey::from_bytes(secret)));
    let daemon = tokio::task::spawn_blocking(|| Daemon::open(options)).await??;
    let connect = |options| Owner::in_process(daemon.clone(), key.clone(), options);

    let saving = async {
        let owner = connect(ConnectOptions::default()).await?;
        // Secret chunk boundaries would give other figures for the same data in each run.
        owner.init(StoreSetup::default().privacy(privacy).public_cuts()).await?;
        for (number, path) in paths.iter().enumerate() {
            let tenant = format!("tenant-{}", number % tenants);
            if number < tenants {
                owner.edit_policy(|policy| policy.add_tenant(&tenant)).await?;
            }
            let client = connect(ConnectOptions::default().tenant(tenant)).await?.client().await?;
            let source = match path.is_dir() {
                true => Source::paths([path.canonicalize()?]),
                false => Source::reader(File::open(path).map_err(|error| {
                    anyhow!("cannot read {}: {error}; check its permissions", shown(path))
                })?),
            };
            let progress = ProgressDisplay::start("replaying", None);
            let backup = Backup::new("replay").allow_empty(true).skip_store(folder.path());
            backup.on_event(progress.observer()).run(&client, source).await?;
        }
        let stats = owner.client().await?.stats().await?;
        let Some(totals) = stats.store.filter(|totals| totals.received_bytes > 0) else {
            bail!("there is no data to replay; name files that are not empty");
        };
        let stored = totals.after_compression_bytes + totals.metadata_bytes;
        Ok(1.0 - stored as f64 / totals.received_bytes as f64)
    }
    .await;
    daemon.close().await?;
    Ok(Replayed { saving: saving?, recording: recorder.take() })
}
