//! The real enclave, in Intel's simulator. These tests run when `SGX_SDK` is set.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use sealstore_attestation::EvidenceKind;
use sealstore_client::{
    Client, ConnectOptions, EnclavePolicy, Error, ProofEnclave, Provers, StoreSetup,
};
use sealstore_server::{BackendKind, ByteSize, Daemon, Readiness};
use sealstore_tests::{
    Running, Site,
    data::{MIB, edited, random, text},
    key_server::RunningKeys,
    restored,
};

use crate::encrypted::{change, sent};

/// Another security version gives another measurement, as any rebuild with a change would.
fn build(site: &Site, security_version: u16, heap_mib: u32) -> PathBuf {
    build_role("store", site, security_version, heap_mib)
}

fn build_role(role: &str, site: &Site, security_version: u16, heap_mib: u32) -> PathBuf {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _building = BUILDING.lock().unwrap();
    let enclave = site.path(&format!("{role}-{security_version}.so"));
    let built = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../enclave/build"))
        .args(["simulator", "--role", role, "--threads", "3", "--heap-mib", &heap_mib.to_string()])
        .args(["--security-version", &security_version.to_string(), "--out"])
        .arg(&enclave)
        .output()
        .unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    enclave
}

fn small_site() -> Site {
    let mut site = Site::default();
    (site.settings.cache_size, site.settings.transfer_memory) =
        (ByteSize::mib(32), ByteSize::mib(96));
    site.settings.enclave = Some(build(&site, 1, 192));
    site
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
async fn tenants_back_up_at_once_and_a_restart_unseals() {
    let site = small_site();
    let running = site.start().await;
    assert_eq!(running.daemon.backend(), BackendKind::Simulator);
    let common = [text(1, 6 * MIB), random(1, 20 * MIB)].concat();
    let mut tasks = tokio::task::JoinSet::new();
    for seed in 0..6 {
        let (identity, first) = (running.enrol(&format!("host{seed}")).await, common.clone());
        let client = running.connect(&identity).await;
        tasks.spawn(async move {
            let versions = [edited(seed, &first, 20_000), first];
            for (name, version) in ["new", "old"].iter().zip(&versions).rev() {
                client.backup(*name, &version[..]).await.unwrap();
            }
            (identity, versions)
        });
    }
    let tenants = tasks.join_all().await;
    let owner = running.owner().await.client().await.unwrap();
    assert!(owner.optimize().await.unwrap().rewritten_chunks > 0);
    running.stop().await;
    // The simulator's own sealing key is public, so a stolen store must need this one too.
    fs::rename(site.path("home"), site.path("kept")).unwrap();
    let stolen = site.start().await;
    assert_eq!(stolen.daemon.readiness(), Readiness::Locked);
    stolen.stop().await;
    site.copy("kept", &site.path("home"));

    let running = site.start().await;
    for (identity, [new, old]) in &tenants {
        let client = running.connect(identity).await;
        assert!(
            restored(&client, "new").await.unwrap() == *new
                && restored(&client, "old").await.unwrap() == *old
        );
        let proof = client.attest().await.unwrap().proof;
        assert!(proof.kind == EvidenceKind::Simulator && !proof.is_shielded());
    }
    let refused = Client::connect(&running.url, &tenants[0].0, ConnectOptions::default()).await;
    assert!(matches!(refused, Err(Error::Unshielded)));
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
async fn a_rebuilt_enclave_cannot_unseal_until_the_owner_recovers() {
    let (mut site, data) = (small_site(), text(2, 2 * MIB));
    let running = site.start().await;
    let identity = running.enrol("web").await;
    running.connect(&identity).await.backup("data", &data[..]).await.unwrap();
    running.owner().await.rotate_key().await.unwrap();
    running.stop().await;

    site.settings.enclave = Some(build(&site, 2, 192));
    let running = site.start().await;
    assert_eq!(running.daemon.readiness(), Readiness::Locked);
    assert!(matches!(
        Client::connect(&running.url, &identity, Running::options()).await,
        Err(Error::Locked)
    ));
    running.owner().await.recover(None).await.unwrap();
    running.stop().await;

    let running = site.start().await;
    assert!(restored(&running.connect(&identity).await, "data").await.unwrap() == data);
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
async fn the_simulator_cannot_hold_a_shielded_store() {
    let site = small_site();
    let measured = sealstore_ecall::measure(site.settings.enclave.as_ref().unwrap()).unwrap();
    let setup =
        StoreSetup::default().shielded(EnclavePolicy::new([measured.measurement.into()]).unwrap());
    let running = site.serve(Daemon::open(site.options()).unwrap()).await;
    assert!(matches!(running.owner().await.init(setup).await, Err(Error::Attestation(_))));
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(all(sgx_sdk, corpus)), ignore = "needs SGX_SDK and SEALSTORE_CORPUS")]
async fn the_source_series_comes_back_from_a_fraction_of_its_size() {
    let mut site = Site::default();
    site.settings.enclave = Some(build(&site, 1, 1280));
    let series =
        fs::read_dir(Path::new(&env::var_os("SEALSTORE_CORPUS").unwrap()).join("source")).unwrap();
    let mut files: Vec<_> = series.map(|file| file.unwrap().path()).collect();
    files.sort();
    let running = site.start().await;
    let (client, mut snapshots) = (running.tenant("web").await, Vec::new());
    for file in &files {
        snapshots.push(client.backup("source", &fs::read(file).unwrap()[..]).await.unwrap());
    }
    running.stop().await;
    let ratio = snapshots.iter().map(|snapshot| snapshot.size).sum::<u64>() as f64
        / site.bytes_in("store") as f64;
    assert!(ratio >= 28.0, "{ratio}");

    let running = site.start().await;
    let owner = running.owner().await.client().await.unwrap();
    let before = site.bytes_in("store/containers");
    owner.optimize().await.unwrap();
    assert!(site.bytes_in("store/containers") < before / 10 * 9);
    client.forget(&[snapshots.remove(5).id]).await.unwrap();
    files.remove(5);
    assert!(owner.gc().now(true).await.unwrap().dropped_chunks > 0);
    for (file, snapshot) in files.iter().zip(snapshots) {
        assert!(restored(&client, snapshot.id).await.unwrap() == fs::read(file).unwrap());
    }
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
async fn all_three_roles_serve_a_client_encrypted_store() {
    let (mut site, data) = (small_site(), random(3, 20 * MIB));
    site.encryption = Some(Default::default());
    let mut settings = site.settings.clone();
    let (prover, keys) = (build_role("prover", &site, 1, 96), build_role("keys", &site, 1, 64));
    assert!(ProofEnclave::load(&keys).unwrap_err().to_string().contains("--role prover"));
    settings.enclave = Some(keys);
    let options = || site.key_server("keys").settings(settings.clone());
    let (running, keys) = (site.start().await, RunningKeys::start(options(), None).await);
    let measurement = sealstore_ecall::measure(&prover).unwrap().measurement.into();
    let provers = Provers::new(EnclavePolicy::new([measurement]).unwrap());
    change(&running, |it| (it.key_server, it.provers) = (Some(keys.named.clone()), Some(provers)))
        .await;
    running.tenant("web").await.backup("data", &data[..]).await.unwrap();

    let keys = RunningKeys::start(options(), Some(&keys.stop().await)).await;
    assert_eq!(keys.server.backend(), BackendKind::Simulator);
    let options = Running::options()
        .speculative_keys(true)
        .proof_enclave(ProofEnclave::load(&prover).unwrap());
    let client = Client::connect(&running.url, &running.enrol("db").await, options).await.unwrap();
    assert!(sent(&client, "data", &data).await > data.len());
    change(&running, |it| it.provers.as_mut().unwrap().allows_simulator = true).await;
    assert!(sent(&client, "data", &data).await < data.len() / 50);
    keys.stop().await;
    assert!(restored(&client, "data").await.unwrap() == data);
    running.stop().await;
}
