//! Whatever the host does to what it holds, the end is an error or the right bytes.

use std::{fs, path::Path};

use bytes::Bytes;
use rand::{
    Rng, SeedableRng,
    rngs::StdRng,
    seq::{IndexedMutRandom, IndexedRandom, SliceRandom},
};
use sealstore_client::{Client, Error, Identity, Owner, Snapshot};
use sealstore_containers::Store;
use sealstore_proto::internal::{HostFailure, Part, host_reply::Reply, host_request::Call};
use sealstore_server::Daemon;
use sealstore_tests::{
    Running, Site,
    boundary::{Tamper, Tap, edit_reply},
    data::{edited, random, text},
    restored,
};

/// A store with duplicates, chains of deltas, a forgotten snapshot and a revoked identity.
struct Fixture {
    site: Site,
    tap: Tap,
    snapshots: Vec<(Snapshot, Vec<u8>)>,
    revoked: Identity,
}

#[derive(Default, Debug)]
struct Tally {
    right: usize,
    refused: usize,
}

impl Tally {
    fn count<T>(&mut self, outcome: Result<T, Error>, is_right: impl FnOnce(T) -> bool) {
        match outcome {
            Ok(value) => {
                assert!(is_right(value), "a wrong answer");
                self.right += 1;
            }
            Err(_) => self.refused += 1,
        }
    }
}

impl Fixture {
    async fn new() -> Self {
        let (mut site, tap) = (Site::default(), Tap::default());
        site.settings.frame_size = sealstore_server::ByteSize::kib(128);
        let running = site.start_with(tap.install(site.options())).await;
        let (owner, revoked) = (running.owner().await, running.enrol("former").await);
        let client = owner.client().await.unwrap();
        let (mut data, mut snapshots) =
            ([text(1, 150_000), random(1, 50_000)].concat(), Vec::new());
        for seed in 0..4 {
            snapshots.push((client.backup("data", &data[..]).await.unwrap(), data.clone()));
            data = edited(seed, &data, 25_000);
        }
        client.forget(&[snapshots.pop().unwrap().0.id]).await.unwrap();
        owner.edit_policy(|policy| policy.revoke(revoked.public_key().id())).await.unwrap();
        snapshots.push((client.backup("other", &b"other"[..]).await.unwrap(), b"other".into()));
        running.stop().await;
        site.copy("store", &site.path("pristine"));
        Self { site, tap, snapshots, revoked }
    }

    fn reset(&self) {
        self.site.copy("pristine", &self.site.path("store"));
        self.tap.take_recording();
    }

    /// Uses the store as it now is, and checks every answer.
    async fn judge(&self, tally: &mut Tally) {
        match Daemon::open(self.tap.install(self.site.options())) {
            Ok(daemon) => {
                let owner = Owner::in_process(daemon, self.site.key.clone(), Running::options())
                    .await
                    .unwrap();
                tally.count(owner.policy().await, |policy| policy.grants().is_empty());
                if let Ok(client) = owner.client().await {
                    self.judge_client(&client, tally).await;
                }
                owner.close().await.unwrap();
            }
            Err(_) => tally.refused += 1,
        }
        assert!(!self.tap.has_panicked());
    }

    async fn judge_client(&self, client: &Client, tally: &mut Tally) {
        let expected: Vec<_> =
            self.snapshots.iter().map(|(snapshot, _)| snapshot.clone()).collect();
        tally.count(client.snapshots().await, |mut listed| {
            // A snapshot is rightly marked once the host has withheld its data.
            listed.iter_mut().for_each(|snapshot| snapshot.damaged = false);
            listed == expected
        });
        tally.count(restored(client, "data").await, |newest| newest == self.snapshots[2].1);
        for (snapshot, data) in &self.snapshots {
            // Also what came before a failure must be right.
            let mut content = Vec::new();
            let outcome = client.restore(snapshot.id, &mut content).await;
            assert!(data.starts_with(&content));
            tally.count(outcome, |_| content == *data);
        }
        let next = edited(9, &self.snapshots[2].1, 40_000);
        if let Ok(snapshot) = client.backup("next", &next[..]).await {
            tally.count(restored(client, snapshot.id).await, |content| content == next);
        }
    }
}

/// Does one wrong thing to about one reply in `rarity`, drawing on the replies seen before.
fn mischief(seed: u64, rarity: u32) -> Tamper {
    let (mut rng, mut earlier) = (StdRng::seed_from_u64(seed), Vec::<(_, Vec<u8>)>::new());
    Box::new(move |call, reply| {
        let kind = std::mem::discriminant(call);
        earlier.push((kind, reply.clone()));
        // Hiding the end of the log is a rollback, which takes a client's memory to notice.
        if matches!(call, Call::List(_) | Call::Pause(_)) || !rng.random_ratio(1, rarity) {
            return;
        }
        match rng.random_range(0..7) {
            0 => *reply.choose_mut(&mut rng).unwrap() ^= 1 << rng.random_range(0..8),
            1 => reply.truncate(rng.random_range(0..reply.len())),
            2 => edit_reply(reply, |reply| {
                *reply = Reply::Failure(rng.random_range(0..=HostFailure::NewerFormat as i32))
            }),
            3 => *reply = earlier.choose(&mut rng).unwrap().1.clone(),
            4 => {
                let alike: Vec<_> = earlier.iter().filter(|(other, _)| *other == kind).collect();
                *reply = alike.choose(&mut rng).unwrap().1.clone();
            }
            _ => edit_reply(reply, |reply| rearrange(reply, &mut rng)),
        }
    })
}

/// Keeps a reply well-formed, and makes it untrue.
fn rearrange(reply: &mut Reply, rng: &mut StdRng) {
    fn jumble<T: Clone>(items: &mut Vec<T>, rng: &mut StdRng) {
        match (rng.random_range(0..3), items.choose(rng).cloned()) {
            (0, _) => items.shuffle(rng),
            (1, Some(one)) => items.fill(one),
            _ => drop(items.pop()),
        }
    }
    let alter = |part: &mut Part, rng: &mut StdRng| match rng.random_range(0..3) {
        0 => part.key_generation = rng.random_range(0..3),
        1 => part.salt = random(rng.random(), 32).into(),
        _ => part.payload.truncate(rng.random_range(0..=part.payload.len())),
    };
    match reply {
        Reply::Parts(found) if rng.random() => jumble(&mut found.parts, rng),
        Reply::Parts(found) => found.parts.iter_mut().for_each(|part| alter(part, rng)),
        Reply::Hits(found) => found
            .hits
            .iter_mut()
            .for_each(|hit| *hit = rng.random_range(0..=found.containers.len() as u32 + 1)),
        Reply::Directory(found) if rng.random() => jumble(&mut found.records, rng),
        Reply::Directory(found) => found.cursor.clear(),
        Reply::Records(found) => jumble(&mut found.records, rng),
        Reply::Cursors(cursors) => {
            (cursors.catalog, cursors.index) = (cursors.index.clone(), Bytes::new())
        }
        Reply::Suspects(found) => (found.everything, found.records) = rng.random(),
        Reply::Failure(_) | Reply::Done(_) | Reply::Ids(_) | Reply::Inspection(_) => {}
    }
}

#[tokio::test]
async fn altered_swapped_truncated_replayed_and_withheld_replies() {
    let (fixture, mut tally) = (Fixture::new().await, Tally::default());
    for seed in 0..150 {
        fixture.reset();
        if seed % 3 == 0 {
            fs::remove_dir_all(fixture.site.path("store/index")).unwrap();
        }
        fixture.tap.tamper(Some(mischief(seed, [8, 25][seed as usize % 2])));
        fixture.judge(&mut tally).await;
    }
    assert!(tally.right > 200 && tally.refused > 100, "{tally:?}");
}

#[tokio::test]
async fn altered_swapped_truncated_and_withheld_files() {
    let (fixture, mut tally) = (Fixture::new().await, Tally::default());
    let (mut rng, files) = (StdRng::seed_from_u64(1), fixture.site.files("store"));
    let spares = fixture.site.path("store/spares");
    let last_entry = fixture.site.files("store/log").pop().unwrap();
    for file in files.iter().filter(|file| !file.starts_with(&spares)) {
        fixture.reset();
        let neighbour =
            files.iter().find(|other| *other != file && other.parent() == file.parent());
        let bytes = fs::read(file).unwrap();
        let mut flipped = bytes.clone();
        flipped.choose_mut(&mut rng).into_iter().for_each(|byte| *byte ^= 0x10);
        let swapped = fs::read(neighbour.unwrap_or(&files[0])).unwrap();
        for damaged in [Some(flipped), Some(bytes[..bytes.len() / 2].into()), Some(swapped), None] {
            fixture.reset();
            // Else the host would heal most of this before the core saw it.
            fs::remove_dir_all(&spares).unwrap();
            match damaged {
                Some(damaged) => replace(file, &damaged),
                // That is a rollback, and tested as one.
                None if *file == last_entry => continue,
                None => fs::remove_file(file).unwrap(),
            }
            let refused = tally.refused;
            fixture.judge(&mut tally).await;
            let is_cache = file.starts_with(fixture.site.path("store/index"));
            assert!(!is_cache || tally.refused == refused, "damage to {file:?} should be harmless");
        }
    }
    assert!(tally.right > 100 && tally.refused > 50, "{tally:?}");
}

fn replace(file: &Path, bytes: &[u8]) {
    fs::remove_file(file).unwrap();
    fs::write(file, bytes).unwrap();
}

#[tokio::test]
async fn the_policy_cannot_be_replaced_by_an_older_one() {
    let fixture = Fixture::new().await;
    // They would prove the policy without the entry that set it.
    for folder in ["store/checkpoints", "store/spares/checkpoints"] {
        fs::remove_dir_all(fixture.site.path(folder)).ok();
    }
    let (sender, entries) = std::sync::mpsc::channel();
    fixture.tap.tamper(Some(Box::new(move |call, reply| {
        if let Call::Read(_) = call {
            sender.send(reply.clone()).ok();
        }
    })));
    drop(Daemon::open(fixture.tap.install(fixture.site.options())).unwrap());
    // The header, the sealed keys, the last entry, and then the log: the enrolment first, the revocation seventh.
    let replies: Vec<_> = entries.try_iter().collect();
    let (enrolment, revocation) = (replies[3].clone(), replies[9].clone());
    fixture.tap.tamper(Some(Box::new(move |_, reply| {
        if *reply == revocation {
            reply.clone_from(&enrolment);
        }
    })));
    let running = fixture.site.start_with(fixture.tap.install(fixture.site.options())).await;
    let served = running.connect(&fixture.revoked).await.stats().await;
    assert!(matches!(served, Err(Error::LogDamaged)), "{served:?}");
    running.stop().await;

    fixture.tap.tamper(None);
    let running = fixture.site.start_with(fixture.tap.install(fixture.site.options())).await;
    let connected = Client::connect(&running.url, &fixture.revoked, Running::options()).await;
    assert!(matches!(connected, Err(Error::UnknownIdentity)));
    running.stop().await;
}

#[tokio::test]
async fn a_planted_key_header_gets_neither_the_keys_nor_the_owners_trust() {
    let (fixture, planted) = (Fixture::new().await, Site::default());
    planted.start().await.stop().await;
    let header = |site: &Site| {
        site.files("store/keys")
            .into_iter()
            .find(|file| file.to_string_lossy().contains("header"))
            .unwrap()
    };
    replace(&header(&fixture.site), &fs::read(header(&planted)).unwrap());
    assert!(Store::exists(&fixture.site.path("store")));

    let daemon = Daemon::open(fixture.tap.install(fixture.site.options())).unwrap();
    assert_eq!(daemon.readiness(), sealstore_server::Readiness::Locked);
    let owner = Owner::in_process(daemon.clone(), fixture.site.key.clone(), Running::options())
        .await
        .unwrap();
    assert!(matches!(owner.recover(None).await, Err(Error::WrongOwnerKey)));
    let impostor =
        Owner::in_process(daemon, planted.key.clone(), Running::options()).await.unwrap();
    assert!(matches!(impostor.recover(None).await, Err(Error::Damaged)));
    owner.close().await.unwrap();
}

#[test]
fn any_ecall_gets_an_answer() {
    use prost::Message;
    use sealstore_ecall::{Backend, Host, InProcess, MachineKey};
    use sealstore_proto::internal::{CoreReply, CoreRequest, core_reply, core_request};

    struct OnDisk(Store);
    impl Host for OnDisk {
        fn call(&self, request: Vec<u8>) -> Vec<u8> {
            self.0.serve(request)
        }
    }
    let fixture = tokio::runtime::Runtime::new().unwrap().block_on(Fixture::new());
    let is_ecall = |message: &Vec<u8>| {
        CoreRequest::decode(&message[..]).is_ok_and(|request| request.encode_to_vec() == *message)
    };
    let requests: Vec<_> = fixture.tap.take_recording().into_iter().filter(is_ecall).collect();
    let store = Store::open(&fixture.site.path("store"), &Default::default()).unwrap();
    let core = InProcess::new(std::sync::Arc::new(OnDisk(store)), MachineKey::from_bytes([1; 32]));
    let (mut rng, mut session, mut steps) = (StdRng::seed_from_u64(2), 0, 0);
    for (round, request) in requests.iter().cycle().take(4 * requests.len()).enumerate() {
        let mut request = CoreRequest::decode(&request[..]).unwrap();
        if let Some(core_request::Call::Step(step)) = &mut request.call {
            step.session = session;
        }
        let mut request = request.encode_to_vec();
        if round > 0 && rng.random_ratio(1, 4) {
            request.choose_mut(&mut rng).into_iter().for_each(|byte| *byte = rng.random());
        }
        match CoreReply::decode(&core.call(request).unwrap()[..]).unwrap().reply.unwrap() {
            core_reply::Reply::Session(begun) => session = begun,
            core_reply::Reply::Progress(_) => steps += 1,
            _ => {}
        }
    }
    assert!(steps > 100, "{steps}");
}
