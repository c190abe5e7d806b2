//! The FUSE file system.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use sealstore_agent::{Backup, Mount, Source, TreePath};

use crate::damage::{IMAGE, LOST, gaps, with_lost_content, with_lost_entries};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs /dev/fuse and the right to mount"]
async fn a_mounted_snapshot_is_the_tree_and_read_only() {
    let bench = Bench::new().await;
    bench.fill();
    (0..2000).for_each(|index| drop(bench.write(format!("wide/{}/{index}", index % 400), "x")));
    let (saved, dir) = (bench.save().await, bench.path("mnt"));
    fs::create_dir(&dir).unwrap();
    let mount = bench.open(&saved).await.mount(&dir).await.unwrap();
    assert_same(&bench.source, &dir.join(TreePath::new(&bench.source)));
    let refused = fs::write(dir.join("new"), "").unwrap_err();
    assert_eq!(refused.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    mount.unmount().unwrap();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs /dev/fuse and the right to mount"]
async fn all_snapshots_appear_side_by_side() {
    let bench = Bench::new().await;
    for seed in 0..6 {
        let source = Source::reader(std::io::Cursor::new(random(seed, 3 << 20)));
        Backup::new(format!("db/{seed}")).run(&bench.client, source).await.unwrap();
    }
    let snapshots = bench.client.snapshots().await.unwrap();
    let _mount = Mount::all(&bench.client, snapshots, &bench.source).await.unwrap();
    let folders: Vec<_> = fs::read_dir(&bench.source).unwrap().map(|e| e.unwrap().path()).collect();
    assert_eq!(folders.len(), 6);
    for (folder, seed) in folders.iter().zip(0..) {
        assert!(fs::read(folder.join(format!("db_{seed}"))).unwrap() == random(seed, 3 << 20));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs /dev/fuse and the right to mount"]
async fn the_kernel_keeps_nothing_stale_as_snapshots_come_and_go() {
    let bench = Bench::new().await;
    let save = async |text: &'static str| {
        let saved = Backup::new("db").run(&bench.client, Source::reader(text.as_bytes())).await;
        saved.unwrap().snapshot.id
    };
    let (latest, by_name) = (bench.source.join("latest"), bench.source.join("names/db/latest"));
    let shows = |text: &str| fs::read_to_string(latest.join("db")).is_ok_and(|read| read == text);
    let _mount = Mount::follow(&bench.client, &bench.source, Result::ok).await.unwrap();
    assert!(!latest.exists());
    save("one").await;
    until(|| shows("one")).await;
    let inode = fs::metadata(&latest).unwrap().ino();
    let second = save("second").await;
    until(|| shows("second")).await;
    assert_eq!(fs::read(by_name.join("db")).unwrap(), b"second");
    let folder = fs::canonicalize(&latest).unwrap();
    bench.client.forget(&[second]).await.unwrap();
    until(|| !folder.exists()).await;
    assert!(shows("one") && fs::metadata(&by_name).unwrap().ino() == inode);
}

/// The limit only turns a hang into a failure.
async fn until(is_so: impl Fn() -> bool) {
    for _ in 0..6000 {
        if is_so() {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("it hangs");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs /dev/fuse and the right to mount"]
async fn only_what_is_lost_reads_as_an_error() {
    let eio = Some(rustix::io::Errno::IO.raw_os_error());
    let mount = async |bench: &Bench, saved| {
        fs::create_dir(bench.path("mnt")).unwrap();
        let mount = bench.open(saved).await.mount(bench.path("mnt")).await.unwrap();
        (mount, bench.path("mnt").join(TreePath::new(&bench.source)))
    };
    let (bench, saved) = with_lost_content().await;
    let (_mount, top) = mount(&bench, &saved).await;
    let (image, right) = (fs::File::open(top.join("image")).unwrap(), random(1, IMAGE));
    let failed = right.chunks(4096).zip((0..).step_by(4096)).filter(|(page, offset)| {
        let mut read = vec![0; page.len()];
        let result = image.read_exact_at(&mut read, *offset as u64);
        match &result {
            Ok(()) => assert!(read == *page),
            Err(error) => assert!(error.raw_os_error() == eio && LOST.contains(offset)),
        }
        result.is_err()
    });
    assert!(failed.count() > 30);

    let (bench, [_, saved]) = with_lost_entries().await;
    let (_mount, top) = mount(&bench, &saved).await;
    let mut listed: Vec<_> = fs::read_dir(&top).unwrap().collect();
    assert_eq!(listed.pop().unwrap().unwrap_err().raw_os_error(), eio);
    assert_eq!(listed.pop().unwrap().unwrap().file_name(), "last");
    assert_eq!(fs::read(top.join("05/deep/200")).unwrap_err().raw_os_error(), eio);
    // The first file after the gap has lost the directories above it.
    let after = gaps(&bench, &saved).await[0].before().unwrap().clone();
    let mounted = bench.path("mnt").join(&after);
    assert_eq!(fs::read(&mounted).unwrap(), fs::read(format!("/{after}")).unwrap());
    let mut above = fs::read_dir(mounted.ancestors().nth(2).unwrap()).unwrap();
    assert_eq!(above.next().unwrap().unwrap().file_name(), "deep");
    assert_eq!(fs::read(top.join("11/deep/200")).unwrap(), b"11/deep/200");
    assert_eq!(fs::read_dir(top.join("00/deep")).unwrap().map(Result::unwrap).count(), 400);
}
