//! Copies under Object Lock, and what their own credentials can do to them.

mod faults;
mod renewal;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::SystemTime,
};

use jiff::{SignedDuration, Timestamp};
use sealstore_containers::{
    LogSummary, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span, Storage,
    commit_marker::{RestorePoint, RestorePoints},
    storage::LocalStorage,
};
use sealstore_tests::s3::S3Server;

use super::{
    run_drill,
    servers::{judge_checksum, proxy},
};
use crate::harness::{Machine, noise, until};

const COPY: &str = "s3://locked/copy";

/// A store with a tenant, and a bucket with Object Lock.
struct Scene {
    server: S3Server,
    source: Machine,
    /// How many locks were extended.
    extended: Arc<AtomicUsize>,
}

fn between<'a>(text: &'a str, tag: &str) -> Vec<&'a str> {
    let (start, end) = (format!("<{tag}>"), format!("</{tag}>"));
    text.split(&start).skip(1).map(|rest| rest.split_once(&end).unwrap().0).collect()
}

impl Scene {
    fn new() -> Self {
        let (server, extended) = (S3Server::start(), Arc::new(AtomicUsize::new(0)));
        let headers = [("x-amz-bucket-object-lock-enabled", "true")];
        assert_eq!(server.request("PUT", "/locked", &headers, b"").0, 200);
        let count = extended.clone();
        let address = proxy(server.address(), move |head| {
            count
                .fetch_add((head.starts_with("PUT") && head.contains("?retention")).into(), SeqCst);
            judge_checksum(head)
        });
        let source = Machine::with_store().with_variables(S3Server::variables(address));
        source.ok("tenant add web1 --out web1.identity --store s");
        Self { server, source, extended }
    }

    fn back_up(&self, seed: u64) {
        self.source.write("etc/data", noise(seed, 100_000));
        self.source.ok("backup --name system etc --tenant web1 --store s");
    }

    fn replicate(&self, options: &str) -> serde_json::Value {
        self.source.json(&format!("replicate --store s {COPY} {options}"))
    }

    /// The key and the id of each version, apart from leases and notes.
    fn versions(&self) -> Vec<(String, String)> {
        let text = self.server.request("GET", "/locked?prefix=copy%2F&versions=", &[], b"").1;
        let text = String::from_utf8(text).unwrap();
        assert_eq!(between(&text, "IsTruncated"), ["false"]);
        let all = between(&text, "Version").into_iter();
        let all =
            all.map(|it| (between(it, "Key")[0].to_owned(), between(it, "VersionId")[0].into()));
        let is_passing =
            |key: &str| ["/claims/", "/runs/", "/copies/"].iter().any(|it| key.contains(it));
        all.filter(|(key, _)| !is_passing(key)).collect()
    }

    fn keys(&self) -> Vec<String> {
        let text = self.server.request("GET", "/locked?prefix=copy%2F&versions=", &[], b"").1;
        let text = String::from_utf8(text).unwrap();
        let mut keys = Vec::from_iter(between(&text, "Key").into_iter().map(String::from));
        keys.dedup();
        keys
    }

    fn lock_of(&self, (key, id): &(String, String)) -> Timestamp {
        let target = format!("/locked/{key}?retention=&versionId={id}");
        let text = String::from_utf8(self.server.request("GET", &target, &[], b"").1).unwrap();
        assert_eq!(between(&text, "Mode"), ["COMPLIANCE"], "{key}");
        between(&text, "RetainUntilDate")[0].parse().unwrap()
    }

    fn put(&self, key: &str, bytes: &[u8]) {
        assert_eq!(self.server.request("PUT", &format!("/locked/{key}"), &[], bytes).0, 200);
    }

    /// Deletes each version that can be, and then each key.
    fn delete_all(&self) {
        for (key, id) in self.versions() {
            self.server.request("DELETE", &format!("/locked/{key}?versionId={id}"), &[], b"");
        }
        for key in self.keys() {
            assert_eq!(self.server.request("DELETE", &format!("/locked/{key}"), &[], b"").0, 204);
        }
    }

    /// A thief's scratch store, in which to make well-formed objects.
    fn forge(&self) -> LocalStorage {
        std::fs::create_dir_all(self.source.path("forge")).unwrap();
        LocalStorage::new(&self.source.path("forge"))
    }

    fn upload(&self, name: ObjectName) {
        let (folder, slash) = match name.kind {
            ObjectKind::KeyHeader => ("keys/headers", None),
            ObjectKind::SealedKeys => ("keys/sealed", None),
            ObjectKind::LogEntry => ("log", Some(30)),
            ObjectKind::SpareKeyHeader => ("spares/headers", None),
            ObjectKind::SpareSealedKeys => ("spares/sealed", None),
            ObjectKind::SpareLogEntry => ("spares/log", Some(30)),
            ObjectKind::Checkpoint => ("checkpoints", None),
            ObjectKind::Container => ("containers", Some(2)),
            _ => ("replica", None),
        };
        let mut digits = format!("{:032x}", !name.id.0);
        slash.into_iter().for_each(|at| digits.insert(at, '/'));
        self.put(&format!("copy/{folder}/{digits}"), &self.forge().read(name, 0, 1 << 20).unwrap());
    }

    /// Puts an object with a sound envelope, and its spare.
    fn put_forged(&self, name: ObjectName, key_generation: u32, salt: [u8; 32], payload: &[u8]) {
        let objects = Objects::new(self.forge(), &Default::default());
        objects.remove_files(name).unwrap();
        objects
            .create(&NewObject { name, key_generation, salt, payload: &[payload], tail: 0 })
            .unwrap();
        [name].into_iter().chain(name.spare()).for_each(|file| self.upload(file));
    }

    /// Commits `state` as the point `number`.
    fn put_point(&self, state: RestorePoint, number: u64) {
        RestorePoints(&self.forge())
            .commit(&state.committed_as(number, SystemTime::now()))
            .unwrap();
        [0, number]
            .into_iter()
            .for_each(|id| self.upload(ObjectName::numbered(ObjectKind::Replica, id)));
    }

    /// Puts an entry that is linked to the last one as it should be, and gives the state with it.
    fn forge_entry_after(&self, genuine: RestorePoint) -> RestorePoint {
        self.back_up(2);
        let name = ObjectName::numbered(ObjectKind::LogEntry, genuine.head + 1);
        let source =
            Objects::new(LocalStorage::read_only(&self.source.path("s")), &Default::default());
        let mut entry = source.read(name, Span::Whole).unwrap();
        entry.salt[0] ^= 1;
        self.put_forged(name, entry.key_generation, entry.salt, &entry.payload);
        let mut forged = genuine;
        (forged.head, forged.head_digest) =
            (name.id.0 as u64, LogSummary::parse(name.id.0 as u64, &entry).unwrap().digest);
        forged
    }

    /// The versions of the keys that have `part` in them.
    fn versions_in(&self, part: &str) -> Vec<(String, String)> {
        self.versions().into_iter().filter(|(key, _)| key.contains(part)).collect()
    }

    /// Whether each version under these folders is locked for so many more hours.
    fn is_locked_for(&self, hours: i64, folders: &[&str]) -> bool {
        let least = Timestamp::now() + SignedDuration::from_hours(hours);
        folders.iter().flat_map(|it| self.versions_in(it)).all(|it| self.lock_of(&it) > least)
    }

    /// A machine for which the server fails the requests that `judge` picks, and the command with
    /// which it copies the source.
    fn failing(
        &self,
        judge: impl Fn(&str) -> Option<(u16, &'static str)> + Send + Sync + 'static,
    ) -> (Machine, String) {
        let address = proxy(self.server.address(), move |head| judge(head));
        let line = format!("replicate --store {} {COPY}", self.source.path("s").display());
        (Machine::new().with_variables(S3Server::variables(address)), line)
    }

    /// The copy must restore the backup of this seed as its last.
    fn assert_restores(&self, seed: u64) {
        let (standby, _) = self.standby(false);
        let way = format!("--store {COPY} --tenant web1 --owner-key key --open-unshielded");
        standby.ok(&format!("restore system out {way}"));
        assert!(standby.read("out/etc/data") == noise(seed, 100_000));
    }

    fn points(&self) -> Vec<RestorePoint> {
        RestorePoints(&*self.server.location(COPY).open_storage().unwrap()).all().unwrap()
    }

    /// A new machine that has the keys, and may only read the bucket unless it `may_write`.
    fn standby(&self, may_write: bool) -> (Machine, [(String, String); 3]) {
        let variables = S3Server::variables(proxy(self.server.address(), move |head| {
            let reads = head.starts_with("GET") || head.starts_with("HEAD");
            (!reads && !may_write).then_some((403, "AccessDenied"))
        }));
        let standby = Machine::new().with_variables(variables.clone());
        standby.write("key", self.source.read("home/owner.key"));
        self.source.copy("home/owner.key", &standby.path("the key"));
        self.source.copy("web1.identity", &standby.path("the identity"));
        (standby, variables)
    }

    /// The drill must bring back the backups of these seeds.
    fn drill(&self, copy: &str, seeds: &[u64]) {
        let (standby, variables) = self.standby(false);
        run_drill(&standby, copy, &variables);
        assert!(standby.read("a drill/served/etc/data") == noise(seeds[seeds.len() - 1], 100_000));
        std::fs::rename(standby.path("a drill/store"), standby.path("s")).unwrap();
        let way = "--store s --tenant web1 --owner-key key --open-unshielded";
        let ids = standby.column(&format!("snapshots {way}"), "id");
        assert_eq!(ids.len(), seeds.len() + 1, "the drill makes one backup of its own");
        for (id, &seed) in ids.iter().zip(seeds) {
            standby.ok(&format!("restore {id} {seed} {way}"));
            assert!(standby.read(format!("{seed}/etc/data")) == noise(seed, 100_000));
        }
    }
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn the_drill_restores_all_after_every_object_was_deleted() {
    let scene = Scene::new();
    for seed in [1, 2] {
        scene.back_up(seed);
        scene.replicate("--lock 1d");
    }
    let versions = scene.versions();
    scene.delete_all();
    assert_eq!(scene.versions(), versions);
    scene.drill(COPY, &[1, 2]);

    // The commands that come to mind work on the copy itself, but nothing writes to it.
    let (standby, _) = scene.standby(true);
    standby.ok(&format!("recover --store {COPY} --owner-key key --keep-key"));
    let checked = standby.ok(&format!("check --store {COPY}"));
    assert!(checked.stderr.contains("replace the bucket's credentials"), "{}", checked.stderr);
    let status = standby.run(&format!("status --strict --store {COPY}")).exited(1);
    assert!(status.text().contains("a note under copies/"), "{}", status.text());
    for line in ["snapshots", "replicate elsewhere"] {
        standby.run(&format!("{line} --store {COPY}@2020-01-01T00:00:00Z")).failed(1, "--list");
    }
    standby.ok(&format!("restore system out --tenant web1 --store {COPY}"));
    assert!(standby.read("out/etc/data") == noise(2, 100_000));
    let refused = standby.run(&format!("forget system --tenant web1 --store {COPY}")).exited(1);
    assert!(refused.stderr.contains("replicate --store COPY NEW_PLACE"), "{}", refused.stderr);

    scene.back_up(3);
    assert!(scene.replicate("--lock 1d")["copied_objects"].as_u64() < Some(6));
    scene.drill(COPY, &[1, 2, 3]);
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn the_drill_restores_all_after_every_object_was_overwritten_and_more_forged() {
    let scene = Scene::new();
    // This copy is locked only once it has a past.
    scene.back_up(1);
    scene.replicate("");
    scene.back_up(2);
    scene.replicate("--lock 1d");
    let (first, last) = (scene.points()[0], scene.points()[1]);
    scene.keys().iter().for_each(|key| scene.put(key, b"ransom"));
    let source = LocalStorage::read_only(&scene.source.path("s"));
    for &kind in ObjectKind::ALL.iter().filter(|kind| kind.original() == **kind) {
        for id in source.list(kind, None, 100).unwrap() {
            scene.put_forged(ObjectName { kind, id }, 1, [7; 32], b"sound, but not the real one");
        }
    }
    for kind in [ObjectKind::LogEntry, ObjectKind::KeyHeader, ObjectKind::Checkpoint] {
        for number in [last.head - 1, last.head + 1, 1 << 40] {
            scene.put_forged(ObjectName::numbered(kind, number), 1, [7; 32], b"later");
        }
    }
    scene.put_forged(ObjectName::container(ObjectId(77 << 100)), 1, [7; 32], b"junk");
    let sealed = ObjectId(u128::from(last.header) << 64 | 5);
    scene.put_forged(ObjectName { kind: ObjectKind::SealedKeys, id: sealed }, 1, [7; 32], b"junk");
    ["copy/README", "copy/log/0%01%26x", "copy/locked/span-x"]
        .iter()
        .for_each(|it| scene.put(it, b"pay"));
    // Later points lead back, lead to a forged entry, and say that a writer has opened the copy.
    let mut ahead = last;
    ahead.head += 1;
    for (state, number) in [(first, 3), (ahead, 4), (first, 5), (first, u64::MAX)] {
        scene.put_point(state, number);
    }
    scene.drill(COPY, &[1, 2]);

    // The name of the next log entry is taken by a forgery that can be deleted.
    scene.back_up(3);
    scene.replicate("--lock 1d");
    let way = format!("--store {COPY} --tenant web1 --owner-key key --open-unshielded");
    let (standby, _) = scene.standby(false);
    standby.ok(&format!("restore system out {way}"));
    assert!(standby.read("out/etc/data") == noise(3, 100_000));
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_forgery_that_only_the_key_shows_is_left_behind_by_naming_a_time() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 1d");
    let (genuine, time) = (scene.points()[0], Timestamp::now());
    scene.delete_all();
    scene.put_point(scene.forge_entry_after(genuine), 2);

    let (standby, _) = scene.standby(true);
    let way = format!("--store {COPY} --owner-key key");
    standby.ok(&format!("recover {way}"));
    for line in [
        format!("restore system out --tenant web1 {way} --open-unshielded"),
        format!("check {way}"),
        format!("replicate --store {COPY} new"),
    ] {
        let refused = standby.run(&line).exited(1);
        assert!(refused.stderr.contains(&format!("replicate {COPY} --list")), "{}", refused.stderr);
    }
    let address = standby.column(&format!("replicate {COPY} --list"), "store").remove(0);
    let rewinding = standby.run(&format!("replicate {COPY} --rewind {time}")).exited(1);
    assert!(rewinding.stderr.contains(&format!("--store {address}")), "{}", rewinding.stderr);
    scene.drill(&address, &[1]);
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_lock_is_renewed_for_all_that_is_needed_but_not_by_every_run() {
    let scene = Scene::new();
    (1..9).for_each(|seed| scene.back_up(seed));
    let is_locked_for = |hours| {
        let least = Timestamp::now() + SignedDuration::from_hours(hours);
        let is_past = |key: &str| key.contains("/replica/") || key.contains("/locked/span");
        let mut all = scene.versions().into_iter().filter(|(key, _)| !is_past(key));
        all.all(|version| scene.lock_of(&version) > least)
    };
    let first = scene.replicate("--lock 10h");
    assert!(is_locked_for(10) && !is_locked_for(16));

    // A run that forgets the option keeps the lock, and locks what it adds.
    scene.back_up(9);
    assert_eq!(scene.replicate("")["locked_until"], first["locked_until"]);
    assert!(is_locked_for(10));
    assert!(scene.extended.swap(0, SeqCst) <= 12, "the keys and the checkpoints");

    // To a longer span, the lock is as it is when most of it has passed. The source is not needed.
    std::fs::rename(scene.source.path("s"), scene.source.path("away")).unwrap();
    scene.source.run(&format!("replicate --store s {COPY} --lock 20h")).exited(1);
    assert!(is_locked_for(20));
    scene.source.ok(&format!("replicate {COPY} --lock 40h"));
    assert!(is_locked_for(40));
    std::fs::rename(scene.source.path("away"), scene.source.path("s")).unwrap();
    let refused = scene.source.run(&format!("replicate --store s {COPY}")).exited(1).stderr;
    assert!(refused.contains("40h") && refused.contains("add --lock SPAN"), "{refused}");
    scene.replicate("--lock 40h");
    assert!(scene.source.json("status --store s")["copies"][0]["locked_until"].is_string());

    scene.source.run("replicate --store s folder --lock 1d").failed(2, "folder cannot be locked");
    let plain = "replicate --store s s3://bucket/copy --lock 1d";
    scene.source.run(plain).failed(1, "Object Lock turned on");
    scene.source.run("snapshots --store s3://bucket/copy").failed(1, "is not a store");
    for span in ["0d", "11y"] {
        let refused = scene.source.run(&format!("replicate --store s {COPY} --lock {span}"));
        assert!(refused.exited(2).stderr.contains("from a second to ten years"));
    }
    assert!(!scene.source.has("folder"));
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn what_is_no_longer_needed_is_deleted_once_its_lock_has_ended() {
    let scene = Scene::new();
    scene.back_up(1);
    scene.replicate("--lock 20s");
    let old = scene.versions().into_iter().filter(|(key, _)| key.contains("/containers/"));
    let old = Vec::from_iter(old);
    scene.source.ok("forget system --tenant web1 --store s");
    scene.source.ok("gc --now --max-waste 0 --store s");
    scene.back_up(2);
    let run = scene.replicate("--delete-after 0h");
    let end = old.iter().map(|version| scene.lock_of(version)).max().unwrap();
    assert!(run["deleted_objects"] == 0 || end < Timestamp::now(), "{run}");
    until(|| Timestamp::now() > end);
    scene.replicate("--lock 1h --delete-after 0h");
    assert!(scene.versions().iter().all(|version| !old.contains(version)));
    scene.delete_all();
    scene.drill(COPY, &[2]);
}
