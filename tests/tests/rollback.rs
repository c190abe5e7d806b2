//! A store that is served in an older state, by a hostile host or after a real failover.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use sealstore_client::{Client, ConnectOptions, Error, Identity, Owner, OwnerKey};
use sealstore_tests::{Running, Site, restored};

/// A store that has had the backups "old" and "new", and a copy from between the two.
struct Failover {
    site: Site,
    identity: Identity,
}

impl Failover {
    /// `meanwhile` is done to the store after the copy was made, and before the second backup.
    async fn new(meanwhile: impl AsyncFnOnce(&Owner)) -> Self {
        let site = Site::default();
        let running = site.start().await;
        let failover = Self { identity: running.enrol("web").await, site };
        let back_up = async |running, content: &'static [u8]| {
            let client = failover.agent(running, |it| it).await.unwrap();
            client.backup("data", content).await.unwrap();
        };
        back_up(&running, b"old").await;
        running.stop().await;
        failover.site.copy("store", &failover.site.path("copy"));
        let running = failover.site.start().await;
        meanwhile(&running.owner().await).await;
        let client = failover.agent(&running, |it| it).await.unwrap();
        client.backup("data", &b"new"[..]).await.unwrap();
        running.stop().await;
        failover.site.copy("store", &failover.site.path("original"));
        failover
    }

    async fn serve(&self, folder: &str) -> Running {
        self.site.copy(folder, &self.site.path("store"));
        self.site.start().await
    }

    /// A new run of the same agent.
    async fn agent(
        &self,
        running: &Running,
        edit: impl FnOnce(ConnectOptions) -> ConnectOptions,
    ) -> Result<Client, Error> {
        let options = edit(Running::options().remember_in(self.site.path("seen")));
        Client::connect(&running.url, &self.identity, options).await
    }

    async fn read(&self, running: &Running) -> Result<Vec<u8>, Error> {
        restored(&self.agent(running, |it| it).await?, "data").await
    }

    async fn accept_for_all(&self, running: &Running) {
        let options = Running::options().accept_rollback(true);
        let owner = Owner::connect(&running.url, self.site.key.clone(), options).await.unwrap();
        assert!(owner.accept_rollback().await.unwrap().rollback_accepted_at.is_some());
    }
}

fn is_refused<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::RolledBack))
}

#[tokio::test]
async fn another_address_is_no_way_round_and_reading_a_copy_that_lags_forgets_nothing() {
    let failover = Failover::new(async |_| {}).await;
    let mut running = failover.serve("copy").await;
    assert!(is_refused(failover.read(&running).await));
    running.url = running.url.replace("127.0.0.1", "localhost");
    assert!(is_refused(failover.read(&running).await));

    let reader = failover.agent(&running, |it| it.allow_stale(true)).await.unwrap();
    assert_eq!(restored(&reader, "data").await.unwrap(), b"old");
    assert!(is_refused(reader.backup("data", &b"lost"[..]).await));
    assert!(is_refused(failover.read(&running).await));
    running.stop().await;

    let running = failover.serve("original").await;
    assert_eq!(failover.read(&running).await.unwrap(), b"new");
}

#[tokio::test]
async fn the_owner_accepts_one_rollback_for_every_client() {
    // The copy then lacks key headers too, so the one that accepts it has a lower serial.
    let rotate_twice = async |owner: &Owner| {
        owner.rotate_key().await.unwrap();
        owner.rotate_key().await.unwrap();
    };
    let failover = Failover::new(rotate_twice).await;
    let running = failover.site.start().await;
    let long_lived = failover.agent(&running, |it| it).await.unwrap();
    long_lived.snapshots().await.unwrap();
    running.stop().await;

    let running = failover.serve("copy").await;
    assert!(is_refused(failover.read(&running).await));
    // An owner that has seen the later keys does not give them up without saying so.
    let options = Running::options().remember_in(failover.site.path("seen"));
    assert!(is_refused(Owner::connect(&running.url, failover.site.key.clone(), options).await));
    failover.accept_for_all(&running).await;
    running.stop().await;
    failover.site.copy("store", &failover.site.path("accepted"));
    let running = failover.site.start().await;
    assert_eq!(failover.read(&running).await.unwrap(), b"old");
    long_lived.backup("data", &b"after"[..]).await.unwrap();
    assert_eq!(failover.read(&running).await.unwrap(), b"after");
    running.stop().await;

    // The host can neither use the owner's word twice, nor bring back what that gave up.
    for folder in ["accepted", "original", "copy"] {
        let running = failover.serve(folder).await;
        assert!(is_refused(failover.read(&running).await), "{folder}");
        running.stop().await;
    }
}

#[tokio::test]
async fn an_owner_forgets_its_witnesses_only_once_it_has_accepted_and_never_its_key_header() {
    let failover = Failover::new(async |_| {}).await;
    let connect = async |running: &Running, allows_unshielded| {
        let options = Running::options().remember_in(failover.site.path("seen"));
        let options = options.allow_unshielded(allows_unshielded);
        Owner::connect(&running.url, failover.site.key.clone(), options).await.unwrap()
    };
    let running = failover.serve("copy").await;
    let failed = connect(&running, false).await.accept_rollback().await;
    assert!(matches!(failed, Err(Error::Unshielded)));
    let owner = connect(&running, true).await;
    assert!(is_refused(owner.policy().await));
    owner.accept_rollback().await.unwrap();
    owner.policy().await.unwrap();
    connect(&running, true).await.policy().await.unwrap();
    running.stop().await;

    let _running = failover.serve("copy").await;
    assert!(is_refused(owner.accept_rollback().await));
}

#[tokio::test]
async fn an_acceptance_does_not_cover_what_a_client_saw_after_it() {
    let failover = Failover::new(async |_| {}).await;
    let running = failover.serve("copy").await;
    failover.accept_for_all(&running).await;
    // As if the host had kept the original going for this agent for another day.
    for file in failover.site.files("seen") {
        let later = SystemTime::now() + Duration::from_secs(24 * 3600);
        File::open(file).unwrap().set_modified(later).unwrap();
    }
    assert!(is_refused(failover.read(&running).await));
}

#[tokio::test]
async fn a_removed_owner_key_cannot_accept_a_rollback_to_when_it_owned_the_store() {
    let replace = async |owner: &Owner| {
        owner.replace_key(&OwnerKey::generate().unwrap()).await.unwrap();
    };
    let failover = Failover::new(replace).await;
    let running = failover.serve("copy").await;
    failover.accept_for_all(&running).await;
    assert!(is_refused(failover.read(&running).await));
}
