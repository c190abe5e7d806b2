//! An unshielded daemon's operator alters snapshots. It has no key of the tenant's, and a session in
//! which the test says what it likes gives the same power over the store.

use std::ops::Range;

use bytes::Bytes;
use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_authority::SigningKey;
use sealstore_client::{
    Client, Description, DiskOptions, Error, Part, Right, Selector, SnapshotId, Volume,
};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, reply, request::Kind},
};
use sealstore_tests::{
    Running, Site,
    data::{MIB, random},
    restored,
};

use super::raw::{Raw, key_of};

const BLOCK: u64 = 4096;

struct Operator {
    running: Running,
    key: SigningKey,
    client: Client,
}

fn wire(id: SnapshotId) -> Bytes {
    id.to_bytes().to_vec().into()
}

fn copy(id: SnapshotId, Range { start, end }: Range<u64>, of_tree: bool) -> Kind {
    let ranges = vec![v1::Range { offset: start, length: end - start }];
    Kind::Copy(v1::Copy { snapshot: wire(id), ranges, of_tree, version: 0 })
}

impl Operator {
    async fn of(site: &Site) -> Self {
        let running = site.start().await;
        let identity = running.enrol("web").await;
        Self { key: key_of(&identity), client: running.connect(&identity).await, running }
    }

    /// Starts an upload that has the hash tree of `id`, and returns what ends that as its writer did.
    async fn with_tree_of(&self, id: SnapshotId) -> (Raw, Option<v1::TreeEnd>) {
        let mut raw = Raw::signing(&self.running.daemon, &self.key, Rpc::Upload).await;
        let paths = Kind::GetPaths(v1::GetPaths { snapshot: wire(id), offsets: Vec::new() });
        let Ok(reply::Kind::Authentication(found)) = raw.call(paths).await else { panic!() };
        let signed: v1::SignedStatement = prost::Message::decode(found.statement.clone()).unwrap();
        let statement: v1::Statement = prost::Message::decode(signed.signed.unwrap().body).unwrap();
        raw.send(copy(id, 0..statement.root.unwrap().stored_bytes, true));
        (raw, Some(v1::TreeEnd { pages: Vec::new(), statement: found.statement }))
    }

    /// Gives a volume other content under its id, its statement and its tree.
    async fn rewrite(&self, volume: &Volume, content: impl IntoIterator<Item = Kind>) {
        let (mut raw, tree_end) = self.with_tree_of(volume.id).await;
        content.into_iter().for_each(|request| raw.send(request));
        let mut manage = Raw::start(&self.running.daemon, &self.key, Rpc::Manage).await;
        let Ok(reply::Kind::Snapshots(listed)) =
            manage.call(Kind::ListVolumes(v1::ListVolumes {})).await
        else {
            panic!()
        };
        let own = listed.snapshots.into_iter().find(|it| it.id == wire(volume.id)).unwrap();
        let version = own.volume.unwrap().version;
        let commit = v1::CommitVolume { id: own.id, version, tree_end, ..Default::default() };
        raw.call(Kind::CommitVolume(commit)).await.unwrap();
    }

    /// A volume with `data`, and a snapshot that keeps its blocks for the operator to use.
    async fn volume(&self, name: &str, data: &[u8]) -> (Volume, SnapshotId) {
        let mut upload = self.client.upload().await.unwrap();
        for block in data.chunks(BLOCK as usize) {
            upload.chunk(block).await.unwrap();
        }
        let blocks = upload.commit(name).await.unwrap();
        let parts = [Part::Shared(blocks.id, 0..blocks.size)];
        (self.client.create_volume(name, parts).await.unwrap(), blocks.id)
    }
}

async fn read(client: &Client, id: SnapshotId, range: Range<u64>) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    client.restore(id, &mut content).range(range).await.map(|_| content)
}

#[tokio::test]
async fn chunks_that_are_moved_swapped_or_zeroed_are_refused_also_in_a_short_read() {
    let (site, data) = (Site::client_encrypted(), random(1, 2000 * BLOCK as usize));
    let (operator, size) = (Operator::of(&site).await, data.len() as u64);
    let (_, other) = operator.volume("other", &random(2, data.len())).await;
    let (volume, own) = operator.volume("disk", &data).await;
    let at = 1000 * BLOCK;
    let forgeries = [
        (copy(own, at..at + BLOCK, false), true),
        (copy(own, 0..BLOCK, false), false),
        (copy(own, at + 1..at + BLOCK + 1, false), false),
        (copy(other, at..at + BLOCK, false), false),
        (Kind::Zeros(BLOCK), false),
    ];
    for (block, is_genuine) in forgeries {
        let content = [copy(own, 0..at, false), block, copy(own, at + BLOCK..size, false)];
        operator.rewrite(&volume, content).await;
        for range in [0..size, at + 10..at + 20] {
            match read(&operator.client, volume.id, range.clone()).await {
                Ok(read) => {
                    assert!(is_genuine && read == data[range.start as usize..range.end as usize])
                }
                Err(error) => assert!(!is_genuine && matches!(error, Error::Damaged), "{error}"),
            }
        }
        assert!(read(&operator.client, volume.id, 0..at).await.unwrap() == data[..at as usize]);
    }

    // The daemon now calls that block a hole, and a program that copies the disk would skip it.
    let volume = operator.client.volume("disk").await.unwrap();
    let disk = operator.client.open_volume(&volume, DiskOptions::new("test")).await.unwrap();
    assert!(disk.extents(at..at + BLOCK).await.unwrap().iter().all(|extent| !extent.is_hole));
    // A writer that builds on the forgery vouches for what it was before, and so passes nothing on.
    disk.write(0, vec![1; BLOCK as usize]).await.unwrap();
    disk.close().await.unwrap();
    assert!(matches!(read(&operator.client, volume.id, 0..size).await, Err(Error::Damaged)));
}

#[tokio::test]
async fn a_snapshot_cannot_be_cut_short_renamed_or_shown_in_the_place_of_another() {
    let (site, data) = (Site::client_encrypted(), random(1, MIB));
    let operator = Operator::of(&site).await;
    let (volume, own) = operator.volume("disk", &data).await;
    operator.rewrite(&volume, [copy(own, 0..BLOCK, false)]).await;
    assert!(matches!(restored(&operator.client, volume.id).await, Err(Error::Forged(_))));
    let (client, short) = (&operator.client, operator.client.volume("disk").await.unwrap());
    assert!(matches!(client.snapshot_volume(&short, "image").await, Err(Error::Conflict)));
    assert!(client.open_volume(&short, DiskOptions::new("test")).await.is_err());

    // As if the daemon listed one volume under another's name.
    let (mut listed, _) = operator.volume("other", &data).await;
    listed.name = "payroll".into();
    assert!(matches!(client.snapshot_volume(&listed, "image").await, Err(Error::Forged(_))));
    assert!(matches!(client.resize_volume(&listed, BLOCK).await, Err(Error::Forged(_))));

    for name in ["disk", "payroll"] {
        let (mut raw, tree_end) = operator.with_tree_of(own).await;
        raw.send(copy(own, 0..data.len() as u64, false));
        let commit = v1::Commit { name: name.into(), tree_end, ..Default::default() };
        raw.call(Kind::Commit(commit)).await.unwrap();
        let shown = restored(&operator.client, Selector::named(name)).await;
        assert!(matches!(shown, Err(Error::Forged(_))), "{name}");
    }
    assert!(restored(&operator.client, own).await.unwrap() == data);
}

#[tokio::test]
async fn a_volume_whose_statement_is_withheld_is_not_opened() {
    let site = Site::client_encrypted();
    let operator = Operator::of(&site).await;
    let mut raw = Raw::start(&operator.running.daemon, &operator.key, Rpc::Upload).await;
    raw.send(Kind::BeginVolume(Default::default()));
    raw.send(Kind::Zeros(BLOCK));
    let commit = v1::CommitVolume { name: "disk".into(), ..Default::default() };
    raw.call(Kind::CommitVolume(commit)).await.unwrap();
    let listed = operator.client.volume("disk").await.unwrap();
    let opened = operator.client.open_volume(&listed, DiskOptions::new("test")).await;
    assert!(matches!(opened, Err(Error::Forged(_))));
}

#[tokio::test]
async fn a_new_snapshot_cannot_be_passed_off_as_one_from_before_signatures() {
    let site = Site::client_encrypted();
    let operator = Operator::of(&site).await;
    let made = operator.client.backup("data", &random(1, 5000)[..]).await.unwrap();
    let daemon = &operator.running.daemon;
    let mut reading = Raw::start(daemon, &operator.key, Rpc::Download).await;
    let select = v1::Select { snapshot: "data".into(), ..Default::default() };
    reading.call(Kind::Select(select)).await.unwrap();
    let all = v1::Read { ranges: vec![v1::Range { offset: 0, length: 5000 }], min_version: 0 };
    let Ok(reply::Kind::Sealed(sealed)) = reading.call(Kind::Read(all)).await else { panic!() };
    let part = &sealed.parts[0];

    let stripped = |key: Vec<u8>| {
        let locks =
            v1::Locks { envelope: part.envelope.clone(), lengths: vec![5000], keys: key.into() };
        let (content, lengths) = (part.ciphertext.clone(), vec![part.ciphertext.len() as u32]);
        Kind::Chunks(v1::Chunks { content, lengths, lz4: false, locks: Some(locks) })
    };
    let mut unmarked = part.key.to_vec();
    unmarked[0] &= 0x7f;
    let commit = || Kind::Commit(v1::Commit { name: "data".into(), ..Default::default() });
    for content in
        [stripped(part.key.to_vec()), stripped(unmarked), Kind::Zeros(5000), Kind::Zeros(0)]
    {
        let mut raw = Raw::start(daemon, &operator.key, Rpc::Upload).await;
        raw.send(content);
        raw.call(commit()).await.unwrap();
        assert!(matches!(restored(&operator.client, "data").await, Err(Error::Forged(_))));
    }

    // An older agent is kept from making such a snapshot by mistake.
    let mut raw = Raw::start(daemon, &operator.key, Rpc::Upload).await;
    assert_eq!(raw.call(Kind::Probe(wire(made.id))).await, Ok(reply::Kind::Exists(false)));
    raw.send(copy(made.id, 0..5000, false));
    assert_eq!(raw.call(commit()).await, Err(ErrorCode::SnapshotNotFound));
}

#[tokio::test]
async fn a_writer_that_may_not_read_signs_any_mix_of_copies_and_outlives_its_revocation() {
    let (site, mut random_source) = (Site::client_encrypted(), StdRng::seed_from_u64(1));
    let running = site.start().await;
    let (reader, owner) = (running.tenant("web").await, running.owner().await);
    let identity = owner.new_identities(&[(Some("web"), &[Right::Write])]).await.unwrap().remove(0);
    let grant =
        sealstore_client::Grant::new(identity.public_key(), Some("web"), &[Right::Write], "");
    owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    let writer = running.connect(&identity).await;

    // Tiny chunks make a tree of several levels out of little data.
    let mut made = Vec::<(SnapshotId, Vec<u8>)>::new();
    for round in 0..12 {
        let (mut upload, mut expected) = (writer.upload().await.unwrap(), Vec::new());
        for step in 0..40 {
            let source = made.get(random_source.random_range(0..made.len().max(1)));
            match (random_source.random_range(0..8), source) {
                (0, _) => {
                    let length = random_source.random_range(0..300);
                    upload.zeros(length).await.unwrap();
                    expected.resize(expected.len() + length as usize, 0);
                }
                (1, _) => made.push((upload.checkpoint().await.unwrap(), expected.clone())),
                (2..6, Some((id, content))) if !content.is_empty() && expected.len() < 300_000 => {
                    let start = random_source.random_range(0..content.len());
                    let end = random_source.random_range(start..=content.len());
                    upload.copy(*id, start as u64..end as u64).await.unwrap();
                    expected.extend(&content[start..end]);
                }
                _ => {
                    let length = random_source.random_range(0..3000);
                    for chunk in random(round * 100 + step, length).chunks(10) {
                        upload.chunk(chunk).await.unwrap();
                        expected.extend(chunk);
                    }
                }
            }
        }
        let description =
            Description::new("data").tags(vec!["tag".into()]).incomplete(round % 2 == 0);
        made.push((upload.commit(description).await.unwrap().id, expected));
    }
    owner.edit_policy(|policy| policy.revoke(identity.public_key().id())).await.unwrap();
    let upkeep = owner.client().await.unwrap();
    upkeep.optimize().await.unwrap();
    upkeep.gc().now(true).await.unwrap();

    let listed = reader.snapshots().await.unwrap();
    assert_eq!(listed.len(), 12);
    for snapshot in listed {
        let (expected, mut content) =
            (&made.iter().find(|it| it.0 == snapshot.id).unwrap().1, Vec::new());
        assert!(
            reader.restore(snapshot.id, &mut content).await.unwrap().signed && content == *expected
        );
        let start = random_source.random_range(0..expected.len());
        let end = expected.len().min(start + 25);
        assert_eq!(
            read(&reader, snapshot.id, start as u64..end as u64).await.unwrap(),
            expected[start..end]
        );
    }
}
