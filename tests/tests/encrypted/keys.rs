//! The key service, in the daemon and on a key server.

use std::{
    collections::HashSet,
    fs,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use sealstore_attestation::testing::MockAuthority;
use sealstore_authority::{SigningKey, masks::Masks, renewal::BlindedKey};
use sealstore_client::{Client, Digest, EnclavePolicy, Error, KeySource, OwnerKey};
use sealstore_ecall::Role;
use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, keys_reply::Kind as Answer, reply, request::Kind},
};
use sealstore_server::Readiness;
use sealstore_tests::{
    Running, Site,
    boundary::{PretendEnclave, Tap},
    data::random,
    key_server::RunningKeys,
    restored,
};

use super::{
    change,
    raw::{Raw, key_of},
    unique_bytes,
};

async fn key(source: &mut KeySource) -> Result<Bytes, Error> {
    source.derive(&[Digest::from([1; 32])]).await
}

async fn with_key_server(site: &Site) -> (Running, RunningKeys) {
    let (running, keys) =
        (site.start().await, RunningKeys::start(site.key_server("keys"), None).await);
    change(&running, |it| it.key_server = Some(keys.named.clone())).await;
    (running, keys)
}

#[tokio::test]
async fn a_revoked_client_gets_no_keys_after_a_renewal() {
    let site = Site::client_encrypted();
    let (running, keys) = with_key_server(&site).await;
    let (mut sources, owner) = (Vec::new(), running.owner().await);
    for (tenant, speculative) in
        [("gone", false), ("left", true), ("stays", false), ("remains", true)]
    {
        let options = Running::options().speculative_keys(speculative);
        let client =
            Client::connect(&running.url, &running.enrol(tenant).await, options).await.unwrap();
        sources.push(client.key_source().unwrap());
    }
    let first = key(&mut sources[0]).await.unwrap();
    for source in &mut sources {
        assert_eq!(key(source).await.unwrap(), first);
    }
    owner
        .edit_policy(|policy| policy.revoke_all("gone").and_then(|()| policy.revoke_all("left")))
        .await
        .unwrap();
    // The key server has no list of clients.
    for source in &mut sources {
        assert_eq!(key(source).await.unwrap(), first);
    }
    owner.renew_keys().await.unwrap();
    for source in &mut sources[..2] {
        assert!(matches!(key(source).await, Err(Error::UnknownIdentity)));
    }
    for source in &mut sources[2..] {
        assert_eq!(key(source).await.unwrap(), first);
    }
    keys.stop().await;
    running.stop().await;
}

#[tokio::test]
async fn a_key_server_hears_of_new_owners_and_an_upload_outlasts_its_restart() {
    let site = Site::client_encrypted();
    let (running, keys) = with_key_server(&site).await;
    let mut source = running.tenant("web").await.key_source().unwrap();
    let (first, before) =
        (key(&mut source).await.unwrap(), fs::read(site.path("keys/secrets.sealed")).unwrap());
    running.owner().await.replace_key(&OwnerKey::generate().unwrap()).await.unwrap();
    assert!(fs::read(site.path("keys/secrets.sealed")).unwrap().len() > before.len());

    let named = keys.stop().await;
    let restart = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        RunningKeys::start(site.key_server("keys"), Some(&named)).await
    };
    let (again, keys) = tokio::join!(key(&mut source), restart);
    assert_eq!(again.unwrap(), first);
    keys.stop().await;
    running.stop().await;
}

#[tokio::test]
async fn a_key_server_that_missed_a_new_owner_is_blamed_and_not_the_identity() {
    let site = Site::client_encrypted();
    let (running, keys) = with_key_server(&site).await;
    let (client, named) = (running.tenant("web").await, keys.stop().await);
    let successor = OwnerKey::generate().unwrap();
    running.owner().await.replace_key(&successor).await.unwrap();
    let keys = RunningKeys::start(site.key_server("keys"), Some(&named)).await;
    assert!(matches!(client.backup("data", &b"data"[..]).await, Err(Error::KeyServerUnready)));

    let owner = sealstore_client::Owner::connect(&running.url, successor, Running::options());
    owner.await.unwrap().renew_keys().await.unwrap();
    client.backup("data", &b"data"[..]).await.unwrap();
    keys.stop().await;
    running.stop().await;
}

#[tokio::test]
async fn restores_need_no_key_server_and_a_new_one_costs_only_space() {
    let (site, data) = (Site::client_encrypted(), random(1, 300_000));
    let (running, keys) = with_key_server(&site).await;
    let client = running.tenant("web").await;
    client.backup("first", &data[..]).await.unwrap();
    let (once, named) = (unique_bytes(&running).await, keys.stop().await);
    assert!(restored(&client, "first").await.unwrap() == data);
    let refused = client.backup("second", &data[..]).await.unwrap_err();
    assert!(matches!(refused, Error::KeyServerUnreachable(_)) && refused.is_transient());

    // It misses a renewal, so clients are ahead of it.
    assert!(matches!(running.owner().await.renew_keys().await, Err(Error::Unprovisioned(_))));
    let keys = RunningKeys::start(site.key_server("keys"), Some(&named)).await;
    client.backup("second", &data[..]).await.unwrap();
    keys.stop().await;

    // As after an upgrade: it cannot unseal, but has its sub-secret.
    fs::remove_file(site.path("keys/machine.key")).unwrap();
    let keys = RunningKeys::start(site.key_server("keys"), Some(&named)).await;
    assert_eq!(keys.server.readiness(), Readiness::Blank);
    assert!(matches!(client.backup("third", &data[..]).await, Err(Error::KeyServerUnready)));
    running.owner().await.renew_keys().await.unwrap();
    client.backup("third", &data[..]).await.unwrap();
    assert_eq!(unique_bytes(&running).await, once);
    keys.stop().await;

    // The owner's sub-secret alone does not make the keys.
    ["sub-secret", "secrets.sealed"]
        .into_iter()
        .for_each(|it| fs::remove_file(site.path("keys").join(it)).unwrap());
    let keys = RunningKeys::start(site.key_server("keys"), Some(&named)).await;
    running.owner().await.renew_keys().await.unwrap();
    client.backup("fourth", &data[..]).await.unwrap();
    assert_eq!(unique_bytes(&running).await, 2 * once);
    keys.stop().await;
    for name in ["first", "second", "third", "fourth"] {
        assert!(restored(&client, name).await.unwrap() == data);
    }
    running.stop().await;
}

#[tokio::test]
async fn secrets_go_only_to_the_key_server_that_the_owner_means() {
    let (site, authority) =
        (Site::client_encrypted(), Arc::new(MockAuthority::new(SystemTime::now())));
    let running = site.start().await;
    let options = Running::options().verifier(authority.verifier());
    let owner = sealstore_client::Owner::connect(&running.url, site.key.clone(), options.clone())
        .await
        .unwrap();
    let pretend =
        move |host| Arc::new(PretendEnclave::new(Role::Keys, host, authority, 7, Tap::deaf())) as _;
    let keys = RunningKeys::start(site.key_server("keys").backend(pretend), None).await;
    let set = async |named: &sealstore_client::KeyServer, host_key, measurement: u8| {
        let mut server = sealstore_client::KeyServer::new(&named.url, host_key);
        server.enclave_policy =
            EnclavePolicy::new([[measurement; 32].into()]).ok().filter(|_| measurement > 0);
        let mut encryption = sealstore_client::Encryption::default();
        encryption.key_server = Some(server);
        owner.set_encryption(&encryption).await
    };
    let host_key = keys.named.host_key;
    assert!(matches!(set(&keys.named, [0; 32].into(), 7).await, Err(Error::InvalidInput(_))));
    assert!(matches!(set(&keys.named, host_key, 8).await, Err(Error::KeyServerAttestation(_))));
    assert_eq!(keys.server.readiness(), Readiness::Blank);
    assert_eq!(owner.attest().await.unwrap().store.header_serial, 1);

    let stranger = OwnerKey::generate().unwrap().public_key();
    let others = RunningKeys::start(site.key_server("others").owner(stranger), None).await;
    assert!(matches!(
        set(&others.named, others.named.host_key, 0).await,
        Err(Error::Unprovisioned(_))
    ));
    others.stop().await;

    set(&keys.named, host_key, 7).await.unwrap();
    assert_eq!(keys.server.readiness(), Readiness::Ready { shielded: true });
    let identity = running.enrol("web").await;
    let trusting = Client::connect(&running.url, &identity, options).await.unwrap();
    trusting.backup("data", &b"data"[..]).await.unwrap();
    let doubting = running.connect(&identity).await.backup("data", &b"data"[..]).await;
    assert!(matches!(doubting, Err(Error::KeyServerAttestation(_))));

    // A build that is refused from now on has the old secrets, so chunks must get other keys.
    let first = key(&mut trusting.key_source().unwrap()).await.unwrap();
    let mut encryption = owner.attest().await.unwrap().store.encryption.unwrap();
    let policy = encryption.key_server.as_mut().and_then(|it| it.enclave_policy.as_mut()).unwrap();
    assert_eq!(policy.platforms().len(), 1);
    *policy = policy.clone().with_min_security_version(policy.min_security_version() + 1);
    owner.set_encryption(&encryption).await.unwrap();
    let second = key(&mut trusting.key_source().unwrap()).await.unwrap();
    assert_ne!(second, first);
    // Nor do the old secrets come back with a key server that was out of use for a while.
    owner.set_encryption(&sealstore_client::Encryption::default()).await.unwrap();
    owner.set_encryption(&encryption).await.unwrap();
    assert!(![first, second].contains(&key(&mut trusting.key_source().unwrap()).await.unwrap()));
    assert_eq!(restored(&trusting, "data").await.unwrap(), b"data");
    keys.stop().await;
    running.stop().await;
}

#[tokio::test]
async fn a_chunk_gets_another_key_every_t_uses_also_across_a_clean_stop() {
    for has_key_server in [false, true] {
        let site = Site::client_encrypted();
        let (mut running, mut keys) = with_key_server(&site).await;
        change(&running, |it| {
            it.uses_per_key = NonZeroU32::new(3);
            it.key_server.take_if(|_| !has_key_server);
        })
        .await;
        let (identity, mut given) = (running.enrol("web").await, Vec::new());
        for _ in 0..2 {
            let mut source = running.connect(&identity).await.key_source().unwrap();
            let four = source.derive(&[Digest::from([1; 32]); 4]).await.unwrap();
            given.extend(four.chunks(32).map(<[u8]>::to_vec));
            drop(source);
            running.stop().await;
            let named = keys.stop().await;
            (running, keys) = (
                site.start().await,
                RunningKeys::start(site.key_server("keys"), Some(&named)).await,
            );
        }
        let runs: Vec<_> = given.chunk_by(PartialEq::eq).map(<[_]>::len).collect();
        assert!([&[3, 3, 2][..], &[2, 3, 3], &[1, 3, 3, 1]].contains(&&runs[..]), "{runs:?}");
        assert_eq!(HashSet::<_>::from_iter(given).len(), runs.len());
        // When a key first changes must not tell whether others have used it.
        let mut source = running.connect(&identity).await.key_source().unwrap();
        let pairs: Vec<_> = (2..100).flat_map(|chunk| [Digest::from([chunk; 32]); 2]).collect();
        let pairs = source.derive(&pairs).await.unwrap();
        let changed = pairs.chunks(64).filter(|pair| pair[..32] != pair[32..]).count();
        assert!((1..70).contains(&changed), "{changed}");
        drop(source);
        keys.stop().await;
        running.stop().await;
    }
}

struct Asker {
    key: SigningKey,
    session: Raw,
    admission: v1::Admission,
}

impl Asker {
    async fn new(running: &Running, key: SigningKey) -> Self {
        let mut manage = Raw::start(&running.daemon, &key, Rpc::Manage).await;
        let Ok(reply::Kind::Pass(pass)) = manage.call(Kind::GetPass(v1::GetPass {})).await else {
            panic!()
        };
        let mac = BlindedKey::from_pass(&pass, pass.version).unwrap().mac(&key.public());
        let admission = v1::Admission { ticket: pass.ticket, version: pass.version, mac };
        Self { session: Raw::start(&running.daemon, &key, Rpc::Keys).await, key, admission }
    }

    async fn ask(&mut self, request: Kind) -> Result<Answer, ErrorCode> {
        let reply::Kind::Keys(reply) = self.session.call(request).await? else { panic!() };
        Ok(reply.kind.unwrap())
    }

    async fn derive(&mut self, count: usize) -> Result<Answer, ErrorCode> {
        let (admission, requests) = (Some(self.admission.clone()), vec![1; 32 * count].into());
        self.ask(Kind::DeriveKeys(v1::DeriveKeys { admission, requests })).await
    }

    async fn open(&mut self, nonce: u8, counter: u64) -> Option<Bytes> {
        let (admission, nonce) = (Some(self.admission.clone()), vec![nonce; 12].into());
        match self
            .ask(Kind::OpenChannel(v1::OpenChannel { admission, nonce, counter }))
            .await
            .unwrap()
        {
            Answer::ChannelKey(key) => Some(key),
            Answer::IsNonceTaken(_) => None,
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn the_core_itself_refuses_old_blinded_keys_borrowed_passes_and_greed() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let (web, db) = (key_of(&running.enrol("web").await), key_of(&running.enrol("db").await));
    let mut stale = Asker::new(&running, web.clone()).await;
    assert!(matches!(stale.derive(1).await, Ok(Answer::Keys(_))));
    change(&running, |it| it.keys_per_second = NonZeroU32::MIN).await;
    assert_eq!(stale.derive(1).await, Ok(Answer::Version(stale.admission.version + 1)));
    stale.admission.version += 1;
    assert_eq!(stale.derive(1).await, Err(ErrorCode::UnknownIdentity));

    let (mut web, mut borrower) =
        (Asker::new(&running, web).await, Asker::new(&running, db.clone()).await);
    borrower.admission.ticket = web.admission.ticket.clone();
    assert_eq!(borrower.derive(1).await, Err(ErrorCode::UnknownIdentity));
    assert!(matches!(web.derive(1024).await, Ok(Answer::Keys(_))));
    // Another session of the tenant shares its debt, and another tenant does not.
    let mut again = Asker::new(&running, web.key.clone()).await;
    assert!(matches!(again.derive(1).await, Ok(Answer::RetrySeconds(500..))));
    let mut db = Asker::new(&running, db).await;
    assert!(matches!(db.derive(1).await, Ok(Answer::Keys(_))));
    assert_eq!(db.derive(1025).await, Err(ErrorCode::BadRequest));

    // The daemon has the policy, so it waits for no renewal.
    running.owner().await.edit_policy(|policy| policy.revoke_all("web")).await.unwrap();
    assert_eq!(web.derive(1).await, Err(ErrorCode::UnknownIdentity));
    running.stop().await;
}

#[tokio::test]
async fn the_nonce_index_has_three_cases_and_no_mask_serves_twice() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let (web, db) = (key_of(&running.enrol("web").await), key_of(&running.enrol("db").await));
    let (mut asker, mut other) =
        (Asker::new(&running, web.clone()).await, Asker::new(&running, db).await);
    let key = asker.open(1, 0).await.unwrap();
    assert_eq!(
        (asker.open(1, 0).await, other.open(1, 0).await, other.open(1, 9).await),
        (None, None, None)
    );
    assert_ne!(other.open(2, 0).await.unwrap(), key);

    let (mut masks, mut last) =
        (Masks::new(&key[..].try_into().unwrap(), [1; 12], 0).unwrap(), Default::default());
    let answer = async |running: &Running, request| {
        running.daemon.masked_keys(request).await.unwrap().kind.unwrap()
    };
    // The later rounds find masks made ahead.
    for count in [1, 1024, 200] {
        let (counter, masked) = (masks.counter(), masks.mask(&vec![1; 32 * count]).unwrap().into());
        last = v1::MaskedRequest { nonce: vec![1; 12].into(), counter, masked };
        let Answer::Keys(masked) = answer(&running, last.clone()).await else { panic!() };
        let keys = masks.unmask(masks.counter(), &masked).unwrap().to_vec();
        assert_eq!(asker.derive(count).await, Ok(Answer::Keys(keys.into())));
        assert_eq!(answer(&running, last.clone()).await, Answer::IsClosed(true));
    }
    assert_eq!(asker.open(1, masks.counter() - 1).await, None);
    assert_eq!(asker.open(1, masks.counter()).await, Some(key.clone()));
    drop((asker, other));
    running.stop().await;

    let running = site.start().await;
    assert_eq!(answer(&running, last.clone()).await, Answer::IsClosed(true));
    assert_ne!(Asker::new(&running, web).await.open(1, 0).await.unwrap(), key);
    assert_eq!(answer(&running, last).await, Answer::IsClosed(true));
    running.stop().await;
}
