//! A copy is never moved to a history that lacks something which it holds.

use std::{fs, sync::Arc, time::SystemTime};

use prost::Message;
use sealstore_authority::Digest;
use sealstore_containers::{
    NewObject, ObjectId, ObjectKind, ObjectName, Objects, OpenError, Part, Span, Storage,
    storage::LocalStorage,
};
use sealstore_proto::internal::{Outline, StoredEntry};
use sealstore_replication::{Replica, ReplicaError};
use sealstore_server::Daemon;

use super::{Source, connect};

impl Source {
    /// The error of a run that must change nothing.
    fn refusal(&self, storage: Arc<dyn Storage>) -> ReplicaError {
        let before = self.copy_files();
        let error = self.replica().update(storage, &|_| {}).unwrap_err();
        assert!(self.copy_files() == before, "{error}");
        error
    }
}

#[tokio::test]
async fn a_source_that_was_wiped_replaced_rolled_back_or_forked_is_refused() {
    let mut source = Source::new().await;
    source.back_up(1).await;
    source.save("older");
    source.replicate().unwrap();
    let between = SystemTime::now();
    source.back_up(2).await;
    source.replicate().unwrap();

    let nothing = Arc::new(LocalStorage::read_only(&source.site.path("wiped")));
    assert!(matches!(source.refusal(nothing), ReplicaError::EmptySource));
    let mut other = Source::new().await;
    other.back_up(1).await;
    assert!(matches!(source.refusal(other.storage()), ReplicaError::OtherStore));

    source.roll_back("older").await;
    assert!(matches!(source.refusal(source.storage()), ReplicaError::RolledBack));
    // At the copy's entry, past it, and with that entry deleted.
    for seed in [3, 4] {
        source.back_up(seed).await;
        assert!(matches!(source.refusal(source.storage()), ReplicaError::Forked));
    }
    for seed in [5, 6] {
        source.upheave(seed).await;
        assert!(matches!(source.refusal(source.storage()), ReplicaError::Forked));
    }

    source.replica().rewind(between).unwrap();
    assert!(matches!(source.replicate(), Err(ReplicaError::Rewound)));
    source.replica().discard_later().unwrap();
    source.replicate().unwrap();
    assert!(source.read_copy().await == source.history);
}

#[tokio::test]
async fn a_source_cannot_move_its_base_back_over_earlier_points() {
    let mut source = Source::new().await;
    source.back_up(1).await;
    source.upheave(2).await;
    let head = source.replicate().unwrap().point.log_entry();
    source.daemon.close().await.unwrap();

    let objects = Objects::new(LocalStorage::new(&source.site.path("store")), &Default::default());
    let name = |number: u64| ObjectName { kind: ObjectKind::LogEntry, id: ObjectId(number.into()) };
    let Part { key_generation, salt, payload, .. } = objects.read(name(head), Span::Whole).unwrap();
    let digest = Digest::of(&[&head.to_be_bytes(), &key_generation.to_be_bytes(), &salt, &payload]);
    let previous = digest.as_bytes().to_vec().into();
    let outline = Outline { previous, base: 1, ..Default::default() }.encode_to_vec().into();
    let payload = &[&StoredEntry { outline, ..Default::default() }.encode_to_vec()[..]];
    let entry = NewObject { name: name(head + 1), key_generation, salt, payload, tail: 0 };
    objects.create(&entry).unwrap();
    assert!(matches!(source.refusal(source.storage()), ReplicaError::Forked));
}

#[tokio::test]
async fn a_copy_may_be_opened_but_not_written_to() {
    let mut source = Source::new().await;
    source.back_up(1).await;
    source.replicate().unwrap();
    let marker = source.site.files("copy/replica").remove(0);
    let old_marker = fs::read(&marker).unwrap();
    source.read(source.copy_options()).await.unwrap();
    source.upheave(2).await;
    source.replicate().unwrap();

    let promoted = Daemon::open(source.copy_options()).unwrap();
    let busy = Replica::open(&source.site.path("copy").into());
    assert!(matches!(busy, Err(OpenError::InUse(_))));
    let client = connect(&source.site, &promoted).await.client().await.unwrap();
    client.backup("promoted", &b"new"[..]).await.unwrap();
    promoted.close().await.unwrap();
    assert!(matches!(source.refusal(source.storage()), ReplicaError::Promoted));
    assert_eq!(source.replica().delete_replaced(SystemTime::now()).unwrap(), 0);

    // A marker that someone puts back does not take the later work with it.
    fs::write(marker, old_marker).unwrap();
    let later = source.read(source.copy_options()).await.unwrap();
    assert_eq!(later.len(), source.history.len() + 1);

    // The former source was not written to since, so it can become the copy.
    source.daemon.close().await.unwrap();
    let back = Replica::open(&source.site.path("store").into()).unwrap();
    back.update(Arc::new(LocalStorage::read_only(&source.site.path("copy"))), &|_| {}).unwrap();
    drop(back);
    assert!(source.read(source.site.options()).await.unwrap() == later);
}
