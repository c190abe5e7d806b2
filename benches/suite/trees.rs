//! The agent with a tree of files, embedded and with syncs on.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use criterion::{Criterion, SamplingMode, Throughput};
use sealstore_agent::{Archive, Backup, Extract, Saved, Source};
use sealstore_client::{Client, StoreSetup};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    data::{self, MIB},
    scratch,
    site::{Route, Site},
};

const TREE_BYTES: usize = 32 * MIB;
/// The files take these lengths in turn. As in most trees, few files have most of the bytes.
const FILE_BYTES: [usize; 8] = [200, 700, 900, 3000, 5000, 9000, 20_000, 90_000];
const FOLDER_FILES: usize = 40;
/// An incremental backup finds one file in so many changed.
const CHANGE_EVERY: usize = 101;
const NAME: &str = "bench";

#[derive(Clone, Copy, PartialEq)]
enum Case {
    First,
    Unchanged,
    Incremental,
    Restore,
}

struct Tree {
    folder: TempDir,
    files: Vec<(PathBuf, Vec<u8>)>,
}

pub(crate) fn run(criterion: &mut Criterion) {
    let (runtime, mut tree) = (Runtime::new().unwrap(), None);
    let mut group = criterion.benchmark_group("tree");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.throughput(Throughput::Bytes(TREE_BYTES as u64));
    for (name, case) in [
        ("first", Case::First),
        ("unchanged", Case::Unchanged),
        ("incremental", Case::Incremental),
        ("restore", Case::Restore),
    ] {
        group.bench_function(name, |b| {
            let tree: &Tree = tree.get_or_insert_with(Tree::new);
            b.iter_custom(|count| (0..count).map(|_| runtime.block_on(tree.time(case))).sum());
        });
    }
    group.finish();
}

impl Tree {
    fn new() -> Self {
        let (text, folder, mut files) = (data::records(TREE_BYTES), scratch(), Vec::new());
        let mut rest = &text[..];
        for (number, length) in FILE_BYTES.into_iter().cycle().enumerate() {
            let content = rest.split_off(..length.min(rest.len())).unwrap();
            if content.is_empty() {
                break;
            }
            let path = folder.path().join(format!("{}/{number}", number / FOLDER_FILES));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, content).unwrap();
            files.push((path, content.to_vec()));
        }
        Self { folder, files }
    }

    /// Times one case in a new store, and checks that it did the work that its name says.
    async fn time(&self, case: Case) -> Duration {
        let (site, other) = (Site::create(StoreSetup::default()).await, scratch());
        let running = site.start(Route::Embedded).await;
        let (client, cache) = (&running.client, other.path().join("cache"));
        if case != Case::First {
            self.back_up(client, &cache).await;
        }
        if case == Case::Incremental {
            for (path, _) in self.files.iter().step_by(CHANGE_EVERY) {
                fs::write(path, data::edited(1, &fs::read(path).unwrap())).unwrap();
            }
        }
        let (target, start) = (other.path().join("target"), Instant::now());
        let mut read = 0;
        if case == Case::Restore {
            let mut archive = Archive::open(client, NAME).await.unwrap();
            archive.restore(&target, &Extract::new()).await.unwrap();
        } else {
            read = self.back_up(client, &cache).await.report.totals.bytes_read as usize;
        }
        let elapsed = start.elapsed();
        running.stop().await;
        let is_restored = |(path, content): &(PathBuf, Vec<u8>)| {
            fs::read(target.join(path.strip_prefix("/").unwrap())).unwrap() == *content
        };
        match case {
            Case::First => assert_eq!(read, TREE_BYTES),
            Case::Unchanged => assert_eq!(read, 0),
            Case::Incremental => {
                assert!((1..TREE_BYTES / 10).contains(&read), "{read}");
                for (path, content) in self.files.iter().step_by(CHANGE_EVERY) {
                    fs::write(path, content).unwrap();
                }
            }
            Case::Restore => assert!(self.files.iter().all(is_restored)),
        }
        elapsed
    }

    async fn back_up(&self, client: &Client, cache: &Path) -> Saved {
        let source = Source::paths([self.folder.path()]);
        Backup::new(NAME).cache_dir(cache).run(client, source).await.unwrap()
    }
}
