//! Makes a store of very many tiny containers and snapshots, for `benches/growth`.
//!
//! A client cannot ask for tiny containers, so this drives the trusted core's layers itself. They
//! write what they would for an upload, and the result passes `check`.

mod machine;

use std::{path::Path, sync::Arc, thread, time::SystemTime};

use rand::{RngCore, SeedableRng, rngs::StdRng};
use sealstore_boundary::Host;
use sealstore_client::{OwnerKey, Policy};
use sealstore_containers::StoreOptions;
use sealstore_format::{
    ChunkId, Codec, Codecs, Encoding, Fingerprint, FrameClass, NodeSink, ObjectId, RecipeBuilder,
    Row, SegmentId, TagDomain, Tier,
};
use sealstore_keys::{newest_header, sealing};
use sealstore_log::{Change, Log, LogOptions, Tenant};
use sealstore_proto::{
    internal::{ListRecord, OpenMode, StoredSnapshot},
    v1,
};
use sealstore_read::{Body, Cache, Frame, Record, TableLoader};
use sealstore_server::Settings;
use sealstore_write::{PendingContainer, write_containers};

use self::machine::{Machine, UnsyncedDisk};
use crate::store::Store;

const CHUNK_BYTES: usize = 200;
const THREADS: usize = 2;

/// Makes `target`, with the store in `store` and its keys in `home`.
pub(crate) async fn run(target: &Path, containers: usize, snapshots: usize, tenants: usize) {
    assert!((1..=containers).contains(&snapshots), "each snapshot needs a container");
    let store = Store::within(target.parent().unwrap());
    let open = store.open(Settings::default()).await;
    let enrol =
        |policy: &mut Policy| (0..tenants).try_for_each(|it| policy.add_tenant(&it.to_string()));
    open.owner.edit_policy(enrol).await.unwrap();
    open.close().await;
    store.owner_key().save(store.path("home").join(OwnerKey::FILE_NAME), None).unwrap();

    let mut options = StoreOptions::default();
    options.parity_percent = 0;
    options.object_disk = Some(Arc::new(UnsyncedDisk));
    let files =
        Arc::new(sealstore_containers::Store::open(&store.path("store"), &options).unwrap());
    let log = &open_log(&Host::new(Box::new(Machine::new(files.clone(), &store.path("home")))));
    let policy = log.policy();
    let is_enrolled = |tenant: &Tenant| Some(tenant.id) != policy.tenant_for_orphans();
    let tenants = &Vec::from_iter(policy.all_tenants().filter(is_enrolled));
    let share = |number: usize| containers * number / snapshots;
    let files_ref = &files;
    thread::scope(|scope| {
        for first in 0..THREADS {
            scope.spawn(move || {
                for number in (first..snapshots).step_by(THREADS) {
                    let count = share(number + 1) - share(number);
                    add_snapshot(log, tenants[number % tenants.len()], number, count);
                    // This is what a daemon does every few seconds.
                    if number % 1024 == 0 {
                        files_ref.tend_stripes().unwrap();
                    }
                }
            });
        }
    });
    println!("{} containers, {} snapshots", log.totals().containers, log.snapshot_totals().0);
    files.close().unwrap();
    std::fs::rename(store.path(""), target).unwrap();
}

fn open_log(host: &Host) -> Log {
    let (header, anchor) = newest_header(host).unwrap().unwrap();
    let keys = sealing::unseal(host, &header).unwrap().unwrap().keys;
    let cache = Arc::new(Cache::new(8 << 20));
    let tables = TableLoader { host: host.clone(), is_remote: false, cache };
    let options = LogOptions {
        mode: OpenMode::Normal,
        takes_over: false,
        indexes_later: false,
        directory_bytes: 1 << 20,
    };
    Log::open(host, keys, &anchor, options, Arc::new(tables)).unwrap()
}

/// Adds a stream of `count` random chunks, each in a segment and a container of its own.
fn add_snapshot(log: &Log, tenant: Tenant, number: usize, count: usize) {
    let mut segments = Segments { log, tenant, containers: Vec::new(), next: None };
    let (mut recipe, mut rng) = (RecipeBuilder::default(), StdRng::seed_from_u64(number as u64));
    for _ in 0..count {
        let mut chunk = [0; CHUNK_BYTES];
        rng.fill_bytes(&mut chunk);
        segments.begin();
        let fingerprint = Fingerprint::of(&chunk);
        let id = segments.add(&chunk, fingerprint, Encoding::Whole);
        recipe.push_chunk(id, fingerprint, CHUNK_BYTES as u32, &mut segments).unwrap();
    }
    let length = recipe.length();
    let root = recipe.finish(&mut segments).unwrap().unwrap();
    let written = write_containers(&log.host, &log.keys(), &segments.containers, true).unwrap();

    let id = log.host.random::<16>().unwrap().to_vec().into();
    let snapshot = Some(v1::Snapshot { id, name: "data".into(), length, ..Default::default() });
    let mut stored = StoredSnapshot { snapshot, root: root.encode().into(), ..Default::default() };
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let writer = log.writer();
    log.set_time(now);
    log.date(&mut stored, now);
    let change = Change {
        added: written.placements,
        gained: Some(v1::StoreTotals { received_bytes: length, ..written.totals }),
        list: Some((tenant.id, vec![ListRecord { added: Some(stored), ..Default::default() }])),
        ..Default::default()
    };
    writer.append(change).unwrap();
}

/// The containers of one snapshot. Each chunk and each node of its recipe has a frame to itself.
struct Segments<'a> {
    log: &'a Log,
    tenant: Tenant,
    containers: Vec<PendingContainer>,
    next: Option<ChunkId>,
}

impl Segments<'_> {
    fn begin(&mut self) {
        let random = || self.log.host.random().unwrap();
        self.containers.push(PendingContainer { id: ObjectId(random()), frames: Vec::new() });
        self.next = Some(ChunkId { segment: SegmentId(random()), ordinal: 0 });
    }

    fn add(&mut self, bytes: &[u8], fingerprint: Fingerprint, encoding: Encoding) -> ChunkId {
        let (id, length) = (self.next.unwrap(), bytes.len() as u32);
        let (domain, origin) = (self.tenant.domain, self.log.keys().newest());
        let class = FrameClass { tier: Tier::Fresh, domain, tags: TagDomain::Store, origin };
        let frame = Frame::new(class, Body::Full(bytes.to_vec().into()));
        frame.pack(&Codecs::default(), Codec::None, 0, 1).unwrap();
        let (copy, sketch) = Default::default();
        let row = Row { id, fingerprint, copy, length, encoding, encoded_length: length, sketch };
        let record = Arc::new(Record { row, frame, offset: 0 });
        self.containers.last_mut().unwrap().frames.push(vec![record]);
        self.next = Some(id.next());
        id
    }
}

impl NodeSink for Segments<'_> {
    fn store_node(
        &mut self,
        node: &[u8],
        fingerprint: Fingerprint,
    ) -> sealstore_format::Result<ChunkId> {
        Ok(self.add(node, fingerprint, Encoding::Node))
    }
}
