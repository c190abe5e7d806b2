//! The FUSE file system.

use std::fs;

use sealstore_agent::{Backup, Mount, Source, TreePath};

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
