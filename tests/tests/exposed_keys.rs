//! What a host can do with a key generation that it once knew.
//!
//! The forgeries follow docs/internals/format.md, and each is first shown to pass with the right key, so
//! these tests also hold the format to its description.

use std::{fs, sync::mpsc, time::SystemTime};

use hpke::{Deserializable, Kem, OpModeR, aead::AesGcm256, kdf::HkdfSha256, kem::X25519HkdfSha256};
use prost::{Message, encoding::encode_varint};
use ring::{aead, hkdf};
use sealstore_attestation::testing::MockAuthority;
use sealstore_authority::{Context, Digest, KeyHeader, SigningKey, policy};
use sealstore_client::{Client, ConnectOptions, EnclavePolicy, Error, Owner};
use sealstore_proto::{
    internal::{self, Keyring, ObjectKind, Part, Parts, host_reply::Reply, host_request::Call},
    v1,
};
use sealstore_server::{Daemon, DaemonError};
use sealstore_tests::{
    Site,
    boundary::{PretendEnclave, Tap, edit_reply},
    data::random,
    restored,
};

const SALT: [u8; 32] = [5; 32];
const LEDGER_ROOT: &[u8] = b"sealstore ledger root v1";

/// The owner's secrets: the escrow seed, and then the signing key.
fn owner_secret(site: &Site) -> Vec<u8> {
    let file = site.path("owner.key");
    site.key.save(&file, None).ok();
    pem::parse(fs::read(file).unwrap()).unwrap().into_contents()
}

async fn keys(site: &Site, daemon: &Daemon) -> (KeyHeader, Keyring) {
    let attested = daemon.attest(v1::AttestRequest { nonce: vec![0; 32].into() }).await.unwrap();
    let header =
        KeyHeader::verify(v1::Claims::decode(attested.claims).unwrap().key_header).unwrap();
    let escrow = &header.body().escrows[0];
    let keyring = hpke::single_shot_open::<AesGcm256, HkdfSha256, X25519HkdfSha256>(
        &OpModeR::Base,
        &X25519HkdfSha256::derive_keypair(&owner_secret(site)[..32]).0,
        &Deserializable::from_bytes(&escrow.encapsulated_key).unwrap(),
        &[&b"sealstore escrow v1"[..], header.owners().digest().as_bytes()].concat(),
        &escrow.ciphertext,
        b"",
    );
    (header, Keyring::decode(&keyring.unwrap()[..]).unwrap())
}

fn seal(key: &[u8], info: &[&[u8]], part: u32, mut bytes: Vec<u8>) -> Vec<u8> {
    let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, &SALT).extract(key);
    let key = aead::LessSafeKey::new(secret.expand(info, &aead::AES_256_GCM).unwrap().into());
    let nonce =
        aead::Nonce::try_assume_unique_for_key(&u128::from(part).to_be_bytes()[4..]).unwrap();
    key.seal_in_place_append_tag(nonce, aead::Aad::empty(), &mut bytes).unwrap();
    bytes
}

fn forge(
    keyring: &Keyring,
    generation: u32,
    kind: ObjectKind,
    id: u128,
    part: u32,
    bytes: Vec<u8>,
) -> Part {
    let (id, kind) = (id.to_be_bytes(), [kind as u8]);
    let info = [&b"sealstore object v1"[..], &kind, &id];
    let bytes = seal(&keyring.generations[generation as usize - 1], &info, part, bytes);
    Part {
        id: id.to_vec().into(),
        key_generation: generation,
        salt: SALT.to_vec().into(),
        payload: bytes.into(),
    }
}

fn numbers(numbers: &[usize]) -> Vec<u8> {
    let mut bytes = Vec::new();
    numbers.iter().for_each(|&number| encode_varint(number as u64, &mut bytes));
    bytes
}

/// A table with one frame, of one delta against the first chunk of `victim`.
fn table(
    segment: [u8; 16],
    origin: usize,
    victim: &[u8],
    content: &[u8],
    length: usize,
) -> Vec<u8> {
    let frame = [&numbers(&[0, 1, 0])[..], &segment, &numbers(&[origin, 0, 0, length + 16, 1])];
    let row =
        [&numbers(&[0, 0, 0, 1, content.len()])[..], Digest::of(&[content]).as_bytes()].concat();
    [&frame.concat()[..], &row, &numbers(&[length, 1]), victim, &numbers(&[0, 1])].concat()
}

/// A record of the directory that puts the segment's first chunk in `container`.
fn places(keyring: &Keyring, segment: [u8; 16], container: &[u8]) -> Vec<u8> {
    let places = [&segment[..], &[1], container, &[0, 1, 1]].concat();
    let sealed = seal(&keyring.generations[0], &[b"sealstore segment record v1"], 0, places);
    [&1u32.to_be_bytes()[..], &SALT, &sealed].concat()
}

#[tokio::test]
async fn a_forged_delta_cannot_copy_from_newer_data() {
    let (site, tap) = (Site::default(), Tap::default());
    let authority = MockAuthority::new(SystemTime::now()).into();
    let running = site.start().await;
    let identities = [running.enrol("victim").await, running.enrol("accomplice").await];
    running.stop().await;
    let options = PretendEnclave::install(site.options(), &authority, 1, &tap);
    let running = site.serve(Daemon::open(options).unwrap()).await;
    let options = ConnectOptions::default().verifier(authority.verifier());
    let owner = Owner::connect(&running.url, site.key.clone(), options.clone()).await.unwrap();
    owner.recover(Some(EnclavePolicy::new([[1; 32].into()]).unwrap())).await.unwrap();
    let connect = async |who: usize| {
        Client::connect(&running.url, &identities[who], options.clone()).await.unwrap()
    };

    let (secret, (sender, segments)) = (random(1, 5000), mpsc::channel());
    tap.tamper(Some(Box::new(move |call, _| {
        if let Call::UpdateCatalog(update) = call {
            update.segments.iter().for_each(|place| sender.send(place.segment.clone()).unwrap());
        }
    })));
    connect(0).await.backup("secret", &secret[..]).await.unwrap();
    let (victim, (_, keyring)) = (segments.recv().unwrap(), keys(&site, &running.daemon).await);

    // The last claims a secret origin, which its key cannot vouch for.
    for (id, generation, origin, is_confirmed) in
        [(1, 2, 2, true), (2, 1, 1, false), (3, 1, 2, false)]
    {
        let (guess, mut delta) = (secret[..100 * id as usize].to_vec(), Vec::new());
        sealstore_delta::Encoder::new().encode(&secret, &guess, 50).unwrap().write(0, &mut delta);
        let (segment, kind) = ([id as u8; 16], ObjectKind::Container);
        let table = table(segment, origin, &victim, &guess, delta.len());
        let tail = forge(&keyring, generation, kind, id, u32::MAX, table);
        let frame = forge(&keyring, generation, kind, id, 0, delta);
        let places = places(&keyring, segment, &tail.id);
        tap.tamper(Some(Box::new(move |call, reply| {
            edit_reply(reply, |reply| match (call, &mut *reply) {
                (Call::FindTags(_), Reply::Hits(found)) => {
                    found.containers = vec![tail.id.clone()];
                    found.hits.fill(1);
                }
                (Call::ReadDirectory(read), Reply::Directory(found))
                    if read.segments[0] == segment[..] =>
                {
                    found.records[0] = places.clone().into();
                }
                (Call::ReadTables(read), Reply::Parts(found)) if read.containers[0] == tail.id => {
                    found.parts[0] = tail.clone();
                }
                (Call::Read(read), Reply::Failure(_)) if read.reads.len() == 1 => {
                    *reply = Reply::Parts(Parts { parts: vec![frame.clone()] });
                }
                _ => {}
            });
        })));
        // The victim's frame is now in the cache, so the forged one is asked for alone.
        restored(&connect(0).await, "secret").await.unwrap();
        let accomplice = connect(1).await;
        let chunks =
            async || owner.client().await.unwrap().stats().await.unwrap().store.unwrap().chunks;
        let before = chunks().await;
        accomplice.backup("guess", &guess[..]).await.unwrap();
        let is_deduplicated = chunks().await == before;
        match restored(&accomplice, "guess").await {
            Ok(content) => assert!(is_confirmed == is_deduplicated && content == guess),
            Err(error) => assert!(!is_confirmed && matches!(error, Error::Damaged), "{error}"),
        }
    }
    running.stop().await;
}

#[tokio::test]
async fn the_key_of_the_log_does_not_make_a_policy() {
    let (site, tap) = (Site::default(), Tap::default());
    let running = site.start_with(tap.install(site.options())).await;
    let (header, keyring) = keys(&site, &running.daemon).await;
    running.stop().await;
    let (owner, host) = (
        SigningKey::from_pkcs8(&owner_secret(&site)[32..]).unwrap(),
        SigningKey::generate().unwrap(),
    );

    for (signer, version, is_accepted) in [(&host, 1, false), (&owner, 2, false), (&owner, 1, true)]
    {
        let store = bytes::Bytes::copy_from_slice(header.store().as_bytes());
        let policy = v1::Policy { store: store.clone(), version, ..policy::initial() };
        let policy = Some(Context::Policy.sign(policy.encode_to_vec(), &[signer]).unwrap());
        let entry = internal::LogEntry {
            previous: store.clone(),
            skip: store,
            policy,
            ..Default::default()
        };
        let outline = internal::Outline { previous: entry.previous.clone(), ..Default::default() };
        let mut entry = forge(&keyring, 1, ObjectKind::LogEntry, 1, 0, entry.encode_to_vec());
        let (outline, ciphertext) = (outline.encode_to_vec().into(), entry.payload);
        entry.payload = internal::StoredEntry { outline, ciphertext }.encode_to_vec().into();
        tap.tamper(Some(Box::new(move |call, reply| {
            edit_reply(reply, |reply| match (call, &mut *reply) {
                (Call::List(list), Reply::Ids(found)) if list.kind() == ObjectKind::LogEntry => {
                    found.ids = vec![entry.id.clone()]
                }
                (Call::Read(_), Reply::Failure(_)) => {
                    *reply = Reply::Parts(Parts { parts: vec![entry.clone()] })
                }
                _ => {}
            });
        })));
        match Daemon::open(tap.install(site.options())) {
            Ok(_) => assert!(is_accepted),
            Err(error) => assert!(!is_accepted && matches!(error, DaemonError::Damaged), "{error}"),
        }
    }
}

/// Splits the root of a ledger into the entry that it stands at, and the rest.
fn open_root(keyring: &Keyring, root: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (generation, salt, mut bytes) = (root[3] as usize, &root[4..36], root[36..].to_vec());
    let secret =
        hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(&keyring.generations[generation - 1]);
    let key =
        aead::LessSafeKey::new(secret.expand(&[LEDGER_ROOT], &aead::AES_256_GCM).unwrap().into());
    let nonce = aead::Nonce::assume_unique_for_key([0; 12]);
    let plain = key.open_in_place(nonce, aead::Aad::empty(), &mut bytes).unwrap();
    // The entry's number takes one byte in so short a log.
    (plain[..33].to_vec(), plain[33..].to_vec())
}

#[tokio::test]
async fn only_the_newest_key_makes_a_ledger_and_a_full_pass_finds_one_that_is_wrong() {
    let site = Site::default();
    let running = site.start().await;
    let owner = running.owner().await;
    owner.rotate_key().await.unwrap();
    let (client, keyring) = (owner.client().await.unwrap(), keys(&site, &running.daemon).await.1);
    let files = ["root", "pages"].map(|name| site.path(&format!("store/index/ledger.{name}")));
    let (data, mut ledgers) = ([1, 2].map(|seed| random(seed, 50_000)), Vec::new());
    for data in &data {
        client.backup("data", &data[..]).await.unwrap();
        client.gc().await.unwrap();
        ledgers.push(files.each_ref().map(|file| fs::read(file).unwrap()));
    }

    // This ledger claims to stand at the head, and knows nothing of the second backup.
    let [(_, counts), (head, _)] = [0, 1].map(|it| open_root(&keyring, &ledgers[it][0]));
    for (generation, full) in [(1u32, false), (2, true)] {
        let key = &keyring.generations[generation as usize - 1];
        let root = seal(key, &[LEDGER_ROOT], 0, [&head[..], &counts].concat());
        fs::write(&files[0], [&generation.to_be_bytes()[..], &SALT, &root].concat()).unwrap();
        fs::write(&files[1], &ledgers[0][1]).unwrap();
        let report = client.gc().full(full).await.unwrap();
        assert_eq!((report.was_full_pass, report.ledger_was_wrong), (true, full));
        assert_eq!((report.dropped_chunks, report.removed_containers), (0, 0));
        assert!(restored(&client, "data").await.unwrap() == data[1]);
    }
    assert!(!client.gc().full(true).await.unwrap().ledger_was_wrong);
}
