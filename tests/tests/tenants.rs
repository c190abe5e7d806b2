//! Tenants stay apart, and identities do only what the policy grants.

use std::time::UNIX_EPOCH;

use sealstore_client::{
    Client, ConnectOptions, Description, Error, Grant, Identity, Owner, OwnerKey, Right,
};
use sealstore_tests::{Running, Site, data::random, restored};

async fn identity(running: &Running, tenant: Option<&str>, rights: &[Right]) -> Identity {
    let owner = running.owner().await;
    let identity = owner.new_identities(&[(tenant, rights)]).await.unwrap().remove(0);
    let grant = Grant::new(identity.public_key(), tenant, rights, "test");
    owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    identity
}

#[tokio::test]
async fn a_tenant_learns_nothing_of_another() {
    let site = Site::default();
    let running = site.start().await;
    let (alice, bob) = (running.tenant("alice").await, running.enrol("bob").await);
    let secret = alice.backup("secret", &random(1, 100_000)[..]).await.unwrap().id;

    let client = running.connect(&bob).await;
    assert_eq!(client.snapshots().await.unwrap(), []);
    let stats = client.stats().await.unwrap();
    assert_eq!((stats.snapshots, stats.logical_bytes, stats.store), (0, 0, None));
    assert!(matches!(restored(&client, "secret").await, Err(Error::SnapshotNotFound)));
    assert!(matches!(restored(&client, secret).await, Err(Error::SnapshotNotFound)));
    assert!(matches!(client.forget(&[secret]).await, Err(Error::SnapshotNotFound)));
    let mut upload = client.upload().await.unwrap();
    assert!(!upload.can_copy_from(secret).await.unwrap());
    upload.copy(secret, 0..10).await.unwrap();
    assert!(matches!(upload.commit("stolen").await, Err(Error::SnapshotNotFound)));
    for name in ["alice", "nobody"] {
        let posing =
            Client::connect(&running.url, &bob, Running::options().tenant(name)).await.unwrap();
        assert!(matches!(posing.snapshots().await, Err(Error::MissingRight)));
    }

    let owner = Owner::connect(&running.url, site.key.clone(), Running::options().tenant("alice"))
        .await
        .unwrap();
    assert_eq!(owner.client().await.unwrap().snapshots().await.unwrap()[0].id, secret);
    running.stop().await;
}

#[tokio::test]
async fn each_right_allows_only_its_own_operations() {
    let site = Site::default();
    let running = site.start().await;
    let full = running.tenant("web").await;
    for (right, expected) in [
        (Right::Write, [true, false, false, false]),
        (Right::Read, [false, true, true, false]),
        (Right::Delete, [false, false, true, true]),
        (Right::Monitor, [false; 4]),
        (Right::Maintain, [false; 4]),
    ] {
        let id = full.backup("data", &b"data"[..]).await.unwrap().id;
        let tenant = Right::TENANT.contains(&right).then_some("web");
        let client = running.connect(&identity(&running, tenant, &[right]).await).await;
        let outcomes = [
            client.backup("more", &b"more"[..]).await.map(drop),
            restored(&client, id).await.map(drop),
            client.snapshots().await.map(drop),
            client.forget(&[id]).await,
        ];
        assert!(
            outcomes.iter().all(|outcome| matches!(outcome, Ok(()) | Err(Error::MissingRight)))
        );
        assert_eq!(outcomes.map(|outcome| outcome.is_ok()), expected, "{right}");
        assert_eq!(client.stats().await.unwrap().store.is_some(), tenant.is_none());
    }
    let backdated = full.backup(Description::new("old").time(UNIX_EPOCH), &b""[..]).await;
    assert!(matches!(backdated, Err(Error::MissingRight)));
    running.stop().await;
}

#[tokio::test]
async fn a_revocation_also_ends_what_is_under_way() {
    let site = Site::default();
    let running = site.start().await;
    let (owner, identity) = (running.owner().await, running.enrol("web").await);
    let client = running.connect(&identity).await;
    client.backup("kept", &b"kept"[..]).await.unwrap();
    let mut upload = client.upload().await.unwrap();
    upload.chunk(b"late").await.unwrap();

    owner.edit_policy(|policy| policy.revoke(identity.public_key().id())).await.unwrap();
    assert!(matches!(upload.commit("late").await, Err(Error::UnknownIdentity)));
    assert!(matches!(client.snapshots().await, Err(Error::UnknownIdentity)));
    let again = Client::connect(&running.url, &identity, Running::options()).await;
    assert!(matches!(again, Err(Error::UnknownIdentity)), "{again:?}");

    // The machine that replaces it goes on with the same history.
    let successor =
        running.connect(&self::identity(&running, Some("web"), &Right::TENANT).await).await;
    assert_eq!(restored(&successor, "kept").await.unwrap(), b"kept");

    owner.edit_policy(|policy| policy.remove_tenant("web")).await.unwrap();
    assert!(matches!(successor.snapshots().await, Err(Error::UnknownIdentity)));
    let as_web = Owner::connect(&running.url, site.key.clone(), Running::options().tenant("web"))
        .await
        .unwrap();
    let as_web = as_web.client().await.unwrap();
    assert_eq!(restored(&as_web, "kept").await.unwrap(), b"kept");
    assert!(matches!(as_web.upload().await, Err(Error::MissingRight)));
    running.stop().await;
}

#[tokio::test]
async fn a_stale_policy_cannot_overwrite_a_newer_one() {
    let site = Site::default();
    let running = site.start().await;
    let owner = running.owner().await;
    let stale = owner.policy().await.unwrap();
    running.enrol("web").await;
    assert!(matches!(owner.set_policy(&stale).await, Err(Error::Conflict)));
    assert_eq!(owner.policy().await.unwrap().tenants().len(), 2);
    running.stop().await;
}

#[tokio::test]
async fn strangers_and_unshielded_servers_are_refused() {
    let (site, other) = (Site::default(), Site::default());
    let (running, elsewhere) = (site.start().await, other.start().await);
    let (own, foreign) = (running.enrol("web").await, elsewhere.enrol("web").await);
    let connect = async |identity, options| Client::connect(&running.url, identity, options).await;
    assert!(matches!(connect(&foreign, Running::options()).await, Err(Error::WrongStore)));
    assert!(matches!(connect(&own, ConnectOptions::default()).await, Err(Error::Unshielded)));
    let stranger =
        Owner::connect(&running.url, OwnerKey::generate().unwrap(), Running::options()).await;
    assert!(matches!(stranger, Err(Error::WrongOwnerKey)), "{stranger:?}");
    for url in [
        "127.0.0.1:1",
        "http://127.0.0.1:1",
        "https://127.0.0.1:99999",
        "https://127.0.0.1:1/path",
        "",
    ] {
        assert!(
            matches!(
                Client::connect(url, &own, Running::options()).await,
                Err(Error::InvalidInput(_))
            ),
            "{url}"
        );
    }
    running.stop().await;
    elsewhere.stop().await;
}
