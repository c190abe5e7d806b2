//! What somebody who could once read gets of later backups, with the operator's help.

use prost::Message;
use sealstore_authority::{Context, SigningKey};
use sealstore_client::{Client, Error, Grant, Identity, Owner, OwnerKey, Right};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, reply, request::Kind},
};
use sealstore_tests::{
    Running, Site,
    data::{MIB, random},
    restored,
};

use super::raw::{Raw, key_of, owner_signing_key};

/// Sets policies without the care that the owner's client takes. An unshielded daemon can serve by
/// any policy that it likes, and an honest one does so only for the owner's signature.
struct Careless<'a> {
    running: &'a Running,
    key: SigningKey,
}

impl Careless<'_> {
    async fn call(&self, request: Kind) -> Result<reply::Kind, ErrorCode> {
        Raw::start(&self.running.daemon, &self.key, Rpc::Manage).await.call(request).await
    }

    async fn policy(&self) -> v1::Policy {
        let Ok(reply::Kind::Policy(signed)) = self.call(Kind::GetPolicy(v1::GetPolicy {})).await
        else {
            panic!()
        };
        v1::Policy::decode(signed.body).unwrap()
    }

    async fn set(&self, policy: v1::Policy) -> Result<(), ErrorCode> {
        let policy = v1::Policy { version: self.policy().await.version + 1, ..policy };
        let signed = Context::Policy.sign(policy.encode_to_vec(), &[&self.key]).unwrap();
        self.call(Kind::SetPolicy(signed)).await.map(drop)
    }
}

async fn add_identity(owner: &Owner, rights: &[Right]) -> Identity {
    let identity = owner.new_identities(&[(Some("web"), rights)]).await.unwrap().remove(0);
    let grant = Grant::new(identity.public_key(), Some("web"), rights, "");
    owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    identity
}

/// Whether the keys in `identity`'s file open the first chunk of the snapshot `name`.
async fn file_opens(running: &Running, reader: &Identity, identity: &Identity, name: &str) -> bool {
    use hpke::{
        Deserializable, Kem, OpModeR, aead::AesGcm256, kdf::HkdfSha256, kem::X25519HkdfSha256,
    };
    let mut raw = Raw::start(&running.daemon, &key_of(reader), Rpc::Download).await;
    raw.call(Kind::Select(v1::Select { snapshot: name.into(), ..Default::default() }))
        .await
        .unwrap();
    let first = v1::Read { ranges: vec![v1::Range { offset: 0, length: 1 }], min_version: 0 };
    let Ok(reply::Kind::Sealed(sealed)) = raw.call(Kind::Read(first)).await else { panic!() };
    let (encapsulated, ciphertext) = sealed.parts[0].envelope.split_at(32);
    let seed = super::raw::blocks_of(identity).pop().unwrap();
    hpke::single_shot_open::<AesGcm256, HkdfSha256, X25519HkdfSha256>(
        &OpModeR::Base,
        &X25519HkdfSha256::derive_keypair(seed.contents()).0,
        &Deserializable::from_bytes(encapsulated).unwrap(),
        b"sealstore key recipe v1",
        ciphertext,
        b"",
    )
    .is_ok()
}

async fn back_up(client: &Client, name: &str) {
    client.backup(name, name.as_bytes()).await.unwrap();
}

#[tokio::test]
async fn a_revoked_reader_opens_no_later_backup_and_no_other_file_is_reissued() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let (staying, owner) = (running.enrol("web").await, running.owner().await);
    let revoked = add_identity(&owner, &[Right::Read]).await;
    let writer = running.connect(&add_identity(&owner, &[Right::Write]).await).await;
    back_up(&writer, "before").await;
    let careless = Careless { running: &running, key: owner_signing_key(&site.key) };
    let earlier = careless.policy().await;

    owner.edit_policy(|policy| policy.revoke(revoked.public_key().id())).await.unwrap();
    back_up(&writer, "after").await;
    assert!(file_opens(&running, &staying, &revoked, "before").await);
    assert!(!file_opens(&running, &staying, &revoked, "after").await);

    careless.set(earlier).await.unwrap();
    // The daemon lets the reader back in, with the credential that it had.
    let let_in = running.connect(&revoked).await;
    assert_eq!(restored(&let_in, "before").await.unwrap(), b"before");
    assert!(matches!(restored(&let_in, "after").await, Err(Error::KeysOutdated)));
    // It keeps the new key from the writer, which would rather fail than use the old.
    assert!(matches!(writer.backup("more", &b"more"[..]).await, Err(Error::KeysOutdated)));
    // And it shows the owner the old policy, to have the reader given the new key.
    owner.renew_keys().await.unwrap();
    assert!(matches!(restored(&let_in, "after").await, Err(Error::UnknownIdentity)));
    back_up(&writer, "more").await;

    // The owner can change its mind.
    let again = Grant::new(revoked.public_key(), Some("web"), &[Right::Read], "");
    owner.edit_policy(|policy| policy.grant(&again)).await.unwrap();
    owner.rotate_key().await.unwrap();
    let newcomer = add_identity(&owner, &[Right::Read]).await;
    let as_owner = Owner::connect(&running.url, site.key.clone(), Running::options().tenant("web"));
    let as_owner = as_owner.await.unwrap().client().await.unwrap();
    for client in
        [running.connect(&staying).await, running.connect(&newcomer).await, let_in, as_owner]
    {
        for name in ["before", "after", "more"] {
            assert_eq!(restored(&client, name).await.unwrap(), name.as_bytes());
        }
    }
}

#[tokio::test]
async fn the_owner_builds_on_no_policy_from_before_the_last_revocations() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let (first, owner) = (running.enrol("web").await, running.owner().await);
    let second = add_identity(&owner, &[Right::Read]).await;
    let careless = Careless { running: &running, key: owner_signing_key(&site.key) };
    let mut earlier = careless.policy().await;
    for identity in [first, second] {
        owner.edit_policy(|policy| policy.revoke(identity.public_key().id())).await.unwrap();
    }
    careless.set(earlier.clone()).await.unwrap();
    assert!(matches!(owner.add_tenant("db", &Right::TENANT).await, Err(Error::RolledBack)));

    // A client from before credentials would drop them.
    earlier.identities.iter_mut().for_each(|identity| identity.credential = None);
    assert_eq!(careless.set(earlier).await, Err(ErrorCode::BadRequest));
}

#[tokio::test]
async fn a_replaced_owner_key_derives_no_later_read_key() {
    let mut site = Site::client_encrypted();
    let running = site.start().await;
    let identity = running.enrol("web").await;
    let client = running.connect(&identity).await;
    back_up(&client, "before").await;
    let root_secret_bytes = async || {
        let attested = running.daemon.attest(v1::AttestRequest { nonce: vec![0; 32].into() }).await;
        let header = v1::Claims::decode(attested.unwrap().claims).unwrap().key_header;
        let header = sealstore_authority::KeyHeader::verify(header).unwrap();
        header.client_encryption().unwrap().escrows[0].ciphertext.len() - 16
    };
    assert_eq!(root_secret_bytes().await, 32);
    site.key = OwnerKey::generate().unwrap();
    running.owner().await.replace_key(&site.key).await.unwrap();
    assert_eq!(root_secret_bytes().await, 64);
    back_up(&client, "after").await;
    assert!(!file_opens(&running, &identity, &identity, "after").await);

    let owner = Owner::connect(&running.url, site.key.clone(), Running::options().tenant("web"));
    let owner = owner.await.unwrap();
    owner.rotate_key().await.unwrap();
    back_up(&client, "last").await;
    for reader in [client, owner.client().await.unwrap()] {
        for name in ["before", "after", "last"] {
            assert_eq!(restored(&reader, name).await.unwrap(), name.as_bytes());
        }
    }
}

#[tokio::test]
async fn a_copy_of_one_byte_of_each_chunk_counts_as_the_chunks() {
    let site = Site::client_encrypted();
    let running = site.start().await;
    let (client, owner) = (running.tenant("web").await, running.owner().await);
    let mut limits = sealstore_client::Limits::default();
    limits.quota_bytes = Some(5 * MIB as u64 / 2);
    owner.edit_policy(|policy| policy.set_limits("web", limits)).await.unwrap();
    let upkeep = owner.client().await.unwrap();
    let kept = async || client.status().await.unwrap().tenants[0].quota_used_bytes;

    let mut upload = client.upload().await.unwrap();
    for chunk in random(1, MIB).chunks(2048) {
        upload.chunk(chunk).await.unwrap();
    }
    let mut source = upload.commit("whole").await.unwrap().id;
    assert_eq!(kept().await, MIB as u64);
    // The second time it copies the copy, whose subtrees are shared without a look at their chunks.
    for ranges in
        [(0..512).map(|it| it * 2048..it * 2048 + 1).collect(), Vec::from_iter(Some(0..512))]
    {
        let mut upload = client.upload().await.unwrap();
        for range in ranges {
            upload.copy(source, range).await.unwrap();
        }
        let thin = upload.commit("thin").await.unwrap();
        client.forget(&[std::mem::replace(&mut source, thin.id)]).await.unwrap();
        upkeep.gc().now(true).await.unwrap();
        assert_eq!((thin.size, kept().await), (512, MIB as u64));
    }
    assert!(matches!(client.backup("more", &random(2, 2 * MIB)[..]).await, Err(Error::OverQuota)));
}
