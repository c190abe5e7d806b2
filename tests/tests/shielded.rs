//! The life of a shielded store, with quotes from a mock authority in the place of hardware.

use std::{sync::Arc, time::SystemTime};

use sealstore_attestation::{AttestationError, testing::MockAuthority};
use sealstore_client::{
    Client, ConnectOptions, EmbeddedOptions, EnclavePolicy, Error, Exposure, Identity, Owner,
    Right, StoreSetup,
};
use sealstore_server::{Daemon, Mode, Monitor, Readiness};
use sealstore_tests::{
    Running, Site,
    boundary::{PretendEnclave, Tap},
    data::{edited, random},
    restored,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

pub(crate) struct Shielded {
    pub(crate) site: Site,
    pub(crate) authority: Arc<MockAuthority>,
    pub(crate) tap: Tap,
}

pub(crate) fn policy(seeds: &[u8]) -> EnclavePolicy {
    EnclavePolicy::new(seeds.iter().map(|&seed| [seed; 32].into())).unwrap()
}

pub(crate) fn refusal<T>(outcome: Result<T, Error>) -> Arc<AttestationError> {
    match outcome {
        Err(Error::Attestation(refusal)) => refusal,
        other => panic!("{:?}", other.err()),
    }
}

impl Shielded {
    pub(crate) fn new() -> Self {
        Self {
            site: Site::default(),
            authority: Arc::new(MockAuthority::new(SystemTime::now())),
            tap: Tap::default(),
        }
    }

    pub(crate) fn options(&self) -> ConnectOptions {
        ConnectOptions::default().verifier(self.authority.verifier())
    }

    pub(crate) async fn run(&self, enclave: u8, mode: Mode) -> (Running, Owner) {
        let options = PretendEnclave::install(
            self.site.options().mode(mode),
            &self.authority,
            enclave,
            &self.tap,
        );
        let running = self.site.serve(Daemon::open(options).unwrap()).await;
        let owner =
            Owner::connect(&running.url, self.site.key.clone(), self.options()).await.unwrap();
        (running, owner)
    }

    pub(crate) async fn connect(
        &self,
        running: &Running,
        identity: &Identity,
    ) -> Result<Client, Error> {
        Client::connect(&running.url, identity, self.options()).await
    }

    /// A store under enclave 1 with one snapshot.
    pub(crate) async fn set_up(&self) -> (Running, Owner, Identity) {
        let (running, owner) = self.run(1, Mode::Normal).await;
        let wrong = owner.init(StoreSetup::default().shielded(policy(&[2]))).await;
        assert!(matches!(*refusal(wrong), AttestationError::UnknownMeasurement(_)));
        owner.init(StoreSetup::default().shielded(policy(&[1]))).await.unwrap();
        let identity = owner.add_tenant("web", &Right::TENANT).await.unwrap();
        self.connect(&running, &identity)
            .await
            .unwrap()
            .backup("data", &b"data"[..])
            .await
            .unwrap();
        (running, owner, identity)
    }
}

#[tokio::test]
async fn an_upgrade_is_prepared_ahead_and_touches_no_identity() {
    let shielded = Shielded::new();
    let (old, owner, identity) = shielded.set_up().await;
    let attested = shielded.connect(&old, &identity).await.unwrap().attest().await.unwrap();
    assert!(attested.proof.is_shielded() && attested.store.generations[0].exposures.is_empty());

    let (new, its_owner) = shielded.run(2, Mode::Prepare).await;
    assert!(matches!(
        *refusal(its_owner.recover(None).await),
        AttestationError::UnknownMeasurement(_)
    ));
    new.stop().await;
    assert_eq!(owner.set_enclave_policy(&policy(&[1, 2])).await.unwrap().generations.len(), 1);
    let (new, its_owner) = shielded.run(2, Mode::Prepare).await;
    its_owner.recover(None).await.unwrap();
    new.daemon.unlocked().await;
    new.stop().await;
    // The enclave that runs cannot be the one that is dropped: the new key would be born in it.
    refusal(owner.set_enclave_policy(&policy(&[2])).await);
    old.stop().await;

    let (new, owner) = shielded.run(2, Mode::Normal).await;
    assert_eq!(new.daemon.readiness(), Readiness::Ready { shielded: true });
    let generations = owner.set_enclave_policy(&policy(&[2])).await.unwrap().generations;
    let exposures: Vec<_> =
        generations.into_iter().map(|generation| generation.exposures).collect();
    assert_eq!(exposures, [vec![Exposure::DroppedMeasurement], vec![]]);
    assert_eq!(
        restored(&shielded.connect(&new, &identity).await.unwrap(), "data").await.unwrap(),
        b"data"
    );
    new.stop().await;

    let (dropped, owner) = shielded.run(1, Mode::Normal).await;
    assert_eq!(dropped.daemon.readiness(), Readiness::Locked);
    refusal(owner.recover(None).await);
    dropped.stop().await;
}

#[tokio::test]
async fn no_flag_downgrades_a_shielded_store() {
    let shielded = Shielded::new();
    let (running, _, identity) = shielded.set_up().await;
    // Intel's root does not vouch for the mock.
    let connected = Client::connect(&running.url, &identity, Running::options()).await;
    assert!(matches!(*refusal(connected), AttestationError::Untrusted(_)));
    running.stop().await;

    let running = shielded.site.start().await;
    assert!(matches!(
        *refusal(running.owner().await.recover(None).await),
        AttestationError::Unshielded(_)
    ));
    assert_eq!(running.daemon.readiness(), Readiness::Locked);
    running.stop().await;
}

#[tokio::test]
async fn the_owner_restores_with_no_enclave_and_changes_nothing() {
    let shielded = Shielded::new();
    shielded.set_up().await.0.stop().await;
    let site = &shielded.site;
    let contents = || {
        site.files("store")
            .into_iter()
            .map(|file| (std::fs::read(&file).unwrap(), file))
            .collect::<Vec<_>>()
    };
    let options = |unshielded| {
        let options = EmbeddedOptions::new(site.path("store"), site.path("elsewhere"))
            .owner_key(site.key.clone());
        options.connect(ConnectOptions::default().tenant("web")).open_unshielded(unshielded)
    };
    assert!(matches!(Client::embedded(options(false)).await, Err(Error::Locked)));

    let before = contents();
    let client = Client::embedded(options(true)).await.unwrap();
    assert_eq!(restored(&client, "data").await.unwrap(), b"data");
    assert!(matches!(client.backup("more", &b""[..]).await, Err(Error::ReadOnly)));
    assert!(matches!(
        client.forget(&[client.snapshots().await.unwrap()[0].id]).await,
        Err(Error::ReadOnly)
    ));
    client.close().await.unwrap();
    assert!(contents() == before);
}

#[tokio::test]
async fn leaving_unshielded_mode_starts_a_generation_that_builds_on_no_exposed_base() {
    let (shielded, data) = (Shielded::new(), random(1, 1 << 20));
    let site = &shielded.site;
    let running = site.start().await;
    let identity = running.enrol("web").await;
    running.connect(&identity).await.backup("old", &data[..]).await.unwrap();
    running.stop().await;
    site.copy("store", &site.path("unshielded"));

    let (running, owner) = shielded.run(1, Mode::Normal).await;
    let generations = owner.recover(Some(policy(&[1]))).await.unwrap().generations;
    assert!(
        generations[0].exposures == [Exposure::Unshielded] && generations[1].exposures.is_empty()
    );
    let (client, before) =
        (shielded.connect(&running, &identity).await.unwrap(), site.bytes_in("store/containers"));
    client.backup("new", &edited(1, &data, 4000)[..]).await.unwrap();
    assert!(site.bytes_in("store/containers") - before > data.len() * 9 / 10);
    assert!(restored(&client, "old").await.unwrap() == data);
    // A key that the policy of the earlier state lists too, now pinned as shielded.
    let pinned = site.path("pinned");
    identity.save(&pinned).unwrap();
    let pinned = Identity::from_text(
        &std::fs::read_to_string(pinned).unwrap().replace("shielded = false", "shielded = true"),
    );
    running.stop().await;

    site.copy("unshielded", &site.path("store"));
    let running = site.start().await;
    let connected = Client::connect(&running.url, &pinned.unwrap(), Running::options()).await;
    assert!(matches!(connected, Err(Error::Downgraded)));
    running.stop().await;
}

#[tokio::test]
async fn a_lost_enclave_costs_only_the_sessions_in_it() {
    let shielded = Shielded::new();
    let (running, _, identity) = shielded.set_up().await;
    let client = shielded.connect(&running, &identity).await.unwrap();
    let mut upload = client.upload().await.unwrap();
    shielded.tap.lose_core();
    upload.chunk(b"lost").await.unwrap();
    assert!(upload.commit("lost").await.unwrap_err().is_transient());
    assert_eq!(restored(&client, "data").await.unwrap(), b"data");
    assert_eq!(client.snapshots().await.unwrap().len(), 1);
    running.stop().await;
}

#[tokio::test]
async fn the_operator_sees_aliases_and_rounded_sizes_unless_the_owner_reveals_names() {
    let mut shielded = Shielded::new();
    shielded.site.settings.audit_log = Some(shielded.site.path("audit"));
    let (monitor, listener) = (Monitor::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = listener.local_addr().unwrap();
    tokio::spawn(monitor.clone().serve(listener));
    let get = async |path: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.map(|_| reply).unwrap()
    };
    assert!(
        get("/readyz").await.ends_with("starting\n") && get("/healthz").await.contains("200 OK")
    );
    let (running, owner, identity) = shielded.set_up().await;
    monitor.watch(&running.daemon);
    let client = shielded.connect(&running, &identity).await.unwrap();
    client.backup("more", &random(1, 1_500_000)[..]).await.unwrap();

    let alias = client.status().await.unwrap().tenants.remove(0).alias.unwrap();
    let (metrics, audit) =
        (get("/metrics").await, std::fs::read_to_string(shielded.site.path("audit")).unwrap());
    assert!(metrics.contains(&format!("tenant_logical_bytes{{tenant=\"{alias}\"}} 1048576\n")));
    assert!(metrics.contains("stored_bytes{stage=\"deduplicated\"} 1048576\n"), "{metrics}");
    assert!(audit.contains(&alias) && !audit.contains("web") && !metrics.contains("web"));

    let mut policy = owner.policy().await.unwrap();
    policy.set_reveals_tenant_names(Some(true));
    owner.set_policy(&policy).await.unwrap();
    assert!(get("/metrics").await.contains("tenant_snapshots{tenant=\"web\"} 2\n"));
}

#[tokio::test]
async fn an_upkeep_identity_sees_sizes_no_better_than_the_host() {
    let shielded = Shielded::new();
    let (running, owner, identity) = shielded.set_up().await;
    let client = shielded.connect(&running, &identity).await.unwrap();
    client.backup("more", &random(1, 1_500_000)[..]).await.unwrap();
    let sizes = async |client: &Client| {
        let (stats, web) = (client.stats().await.unwrap(), client.status().await.unwrap().tenants);
        let totals = stats.store.unwrap();
        [stats.logical_bytes, totals.unique_bytes, web[0].logical_bytes, web[0].quota_used_bytes]
    };
    assert_eq!(sizes(&owner.client().await.unwrap()).await, [1_500_004; 4]);
    for right in [Right::Monitor, Right::Maintain] {
        let upkeep = owner.new_identities(&[(None, &[right])]).await.unwrap().remove(0);
        let grant = sealstore_client::Grant::new(upkeep.public_key(), None, &[right], "");
        owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
        assert_eq!(sizes(&shielded.connect(&running, &upkeep).await.unwrap()).await, [1 << 20; 4]);
    }
}
