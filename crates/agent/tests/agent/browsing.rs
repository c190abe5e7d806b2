//! Listing, finding, comparing and reading single files; and retention on real snapshots.

use std::fs;
use std::io::Cursor;
use std::time::{Duration, SystemTime};

use sealstore_agent::{
    Archive, Backup, Change, Error, Extract, Patterns, Retention, Rule, Saved, Source, escape,
};

use crate::support::*;

async fn changes(bench: &Bench, old: &Saved, new: &Saved) -> Vec<String> {
    let (mut old, mut new) = (bench.open(old).await, bench.open(new).await);
    let (mut diff, mut lines) = (old.diff(&mut new), Vec::new());
    while let Some(change) = diff.next().await.unwrap() {
        let sign = match &change {
            // Other tests change the directories above the source.
            Change::Metadata { new, .. } if new.kind == sealstore_agent::Kind::Directory => {
                continue;
            }
            Change::Added(_) => '+',
            Change::Removed(_) => '-',
            Change::Modified { .. } => 'M',
            _ => 'U',
        };
        lines.push(format!("{sign}{}", escape(change.path().name())));
    }
    lines
}

#[tokio::test]
async fn lists_finds_and_reads_in_a_tree_of_many_nodes() {
    let bench = Bench::new().await;
    for index in 0..3000 {
        bench.write(format!("d{}/{index:04}", index % 3), index.to_string());
    }
    bench.write("d0.txt", "");
    let saved = bench.save().await;
    let mut archive = bench.open(&saved).await;
    let children = archive.children(&bench.source).await.unwrap();
    assert_eq!(bench.relative(children).await, ["d0", "d0.txt", "d1", "d2"]);
    let subtree = archive.list(bench.source.join("d0")).await.unwrap();
    assert_eq!(bench.relative(subtree).await.len(), 1001);
    let found = archive.find(&Patterns::new(["299[78]", "*.txt"]).unwrap()).await.unwrap();
    assert_eq!(bench.relative(found).await, ["d0/2997", "d0.txt", "d1/2998"]);
    for index in (0..3000).step_by(97) {
        let entry = archive.entry(bench.source.join(format!("d{}/{index:04}", index % 3))).await;
        let bytes = archive.read(&entry.unwrap(), 0..u64::MAX).await.unwrap();
        assert_eq!(bytes, index.to_string().as_bytes());
    }
    assert!(matches!(archive.cat(None, Vec::new()).await, Err(Error::PathNeeded)));
    assert!(matches!(archive.cat(Some(&bench.source), Vec::new()).await, Err(Error::NotAFile(_))));
    assert!(matches!(archive.list("typo").await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn any_range_of_a_sparse_file_reads_right() {
    let bench = Bench::new().await;
    bench.fill();
    let (saved, path) = (bench.save().await, bench.source.join("sparse"));
    let bytes = fs::read(&path).unwrap();
    assert!(bench.cat(&saved, Some(&path)).await == bytes);
    let mut archive = bench.open(&saved).await;
    let entry = archive.entry(&path).await.unwrap();
    for start in (0..9 << 20).step_by(263_003) {
        let read = archive.read(&entry, start as u64..start as u64 + 140_000).await.unwrap();
        assert!(read == bytes[start.min(bytes.len())..(start + 140_000).min(bytes.len())]);
    }
}

#[tokio::test]
async fn a_diff_tells_content_from_metadata() {
    let bench = Bench::new().await;
    let [edited, chmodded, removed, _] =
        ["edited", "mode", "removed", "same"].map(|name| bench.write(name, "1"));
    set_mtime(&edited, 5, 0);
    let old = bench.save().await;
    fs::write(&edited, "2").unwrap();
    set_mtime(&edited, 5, 0);
    chmod(&chmodded, 0o600);
    fs::remove_file(removed).unwrap();
    bench.write("z", "");
    let new = bench.save().await;
    assert_eq!(changes(&bench, &old, &new).await, ["Medited", "Umode", "-removed", "+z"]);
    let (cached, reread) = (bench.save().await, bench.save_with(bench.backup().force(true)).await);
    assert_eq!(changes(&bench, &cached, &reread).await, [""; 0]);

    let stream = async |text| {
        Box::pin(bench.backup().run(&bench.client, Source::reader(Cursor::new(text))))
            .await
            .unwrap()
    };
    let streams = [stream("one").await, stream("one").await, stream("two").await];
    assert_eq!(changes(&bench, &streams[0], &streams[1]).await, [""; 0]);
    assert_eq!(changes(&bench, &streams[0], &streams[2]).await, ["Mtest"]);
}

#[tokio::test]
async fn retention_judges_each_name_by_time_and_then_by_arrival() {
    let bench = Bench::new().await;
    let mut ids = Vec::new();
    for (name, day, tag) in [("a", 2, "x"), ("a", 2, "x"), ("a", 1, "y"), ("b", 1, "x")] {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * day);
        let backup = Backup::new(name).time(time).tags(vec![tag.into()]);
        ids.push(backup.run(&bench.client, Source::reader(&b"1"[..])).await.unwrap().snapshot.id);
    }
    let snapshots = bench.client.snapshots().await.unwrap();
    let forgotten = |retention: Retention| -> Vec<_> {
        let decisions = retention.apply(&snapshots, SystemTime::now());
        decisions.iter().filter(|one| !one.keep()).map(|one| one.snapshot.id).collect()
    };
    let last = || Retention::new([Rule::Last(1)]).unwrap();
    assert_eq!(forgotten(last()), [ids[0], ids[2]]);
    assert_eq!(forgotten(last().tags(vec!["x".into()])), [ids[0]]);
    assert_eq!(forgotten(last().names(vec!["b".into()])), []);
}

#[tokio::test]
async fn reading_can_be_a_task_of_its_own() {
    let bench = Bench::new().await;
    bench.write("f", "f");
    let (saved, client, target) = (bench.save().await, bench.client.clone(), bench.path("target"));
    let task = tokio::spawn(async move {
        let mut archive = Archive::open(&client, saved.snapshot.id).await?;
        archive.restore(target, &Extract::new()).await?;
        archive.export_tar(std::io::sink(), &Extract::new()).await?;
        archive.cat(None, tokio::io::sink()).await?;
        archive.diff(&mut Archive::open(&client, "test").await?).next().await
    });
    assert_eq!(task.await.unwrap().unwrap(), None);
}
