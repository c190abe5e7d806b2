//! Interleaves all that can happen to a volume by a seed, and compares it with a plain file.

use std::{env, fs::File, ops::Range, os::unix::fs::FileExt};

use futures_util::future::join_all;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sealstore_client::{Client, Disk, Identity, Part, SnapshotId};
use sealstore_proto::v1::{self, upkeep::Task};
use sealstore_tests::{
    Running, Site,
    boundary::Tap,
    data::{random, text},
    privacy::schemes,
    restored,
};

use super::{BLOCK, all_of, open, site};

/// Several leaves of a recipe, and a last block that is short.
const SIZE: usize = 1100 * BLOCK + 700;
const STEPS: usize = 100;

struct World {
    rng: StdRng,
    site: Site,
    tap: Tap,
    running: Option<Running>,
    identity: Identity,
    client: Client,
    disk: Disk,
    file: File,
    flushed: Vec<u8>,
    /// The writes since then, in order.
    unflushed: Vec<(usize, Vec<u8>)>,
    snapshots: Vec<(SnapshotId, Vec<u8>)>,
    is_in_upkeep: bool,
}

impl World {
    /// The volume starts as a clone of a backup, whose chunks are no blocks, and a hole.
    async fn new(seed: u64) -> Self {
        let (mut site, tap) = (site(), Tap::deaf());
        site.privacy = schemes(seed).get(seed as usize % 7).copied().unwrap_or_default();
        site.encryption = (seed % 7 == 6).then(Default::default);
        site.settings.upkeep_zstd_level = 3;
        let running = site.start_with(tap.install(site.options())).await;
        let identity = running.enrol("vm").await;
        let (client, mut flushed) = (running.connect(&identity).await, text(seed, SIZE / 3));
        let image = client.backup("image", &flushed[..]).await.unwrap();
        let snapshots = vec![(image.id, flushed.clone())];
        let parts = [Part::Shared(image.id, 0..image.size), Part::Zeros(SIZE as u64 - image.size)];
        client.create_volume("v", parts).await.unwrap();
        flushed.resize(SIZE, 0);
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&flushed, 0).unwrap();
        Self {
            rng: StdRng::seed_from_u64(seed),
            disk: open(&client, "v").await,
            running: Some(running),
            unflushed: Vec::new(),
            is_in_upkeep: false,
            site,
            tap,
            identity,
            client,
            file,
            flushed,
            snapshots,
        }
    }

    fn expected(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, range.start as u64).unwrap();
        bytes
    }

    fn range(&mut self) -> Range<usize> {
        let most = *[600, 3 * BLOCK, 40 * BLOCK, 400 * BLOCK].choose(&mut self.rng).unwrap();
        let unit = *[1, 512, BLOCK].choose(&mut self.rng).unwrap();
        let start = self.rng.random_range(0..SIZE) / unit * unit;
        start..SIZE.min(start + self.rng.random_range(1..most).next_multiple_of(unit))
    }

    fn note(&mut self, start: usize, bytes: Vec<u8>) {
        self.file.write_all_at(&bytes, start as u64).unwrap();
        self.unflushed.push((start, bytes));
    }

    async fn write(&mut self) {
        let (range, seed) = (self.range(), self.rng.random_range(0..20));
        let bytes = match seed {
            0 => vec![0; range.len()],
            1..3 => vec![0xff; range.len()],
            3..9 => text(seed, range.len()),
            _ => random(seed, range.len()),
        };
        self.disk.write(range.start as u64, bytes.clone()).await.unwrap();
        self.note(range.start, bytes);
    }

    /// Neighbours within one block, beside a flush.
    async fn write_sectors_at_once(&mut self) {
        let start = self.rng.random_range(0..SIZE - 2 * BLOCK);
        let bytes = random(self.rng.random(), 2 * BLOCK);
        let write =
            |(n, sector): (_, &[u8])| self.disk.write((start + 512 * n) as u64, sector.to_vec());
        let (written, flushed) =
            tokio::join!(join_all(bytes.chunks(512).enumerate().map(write)), self.disk.flush());
        written.into_iter().chain([flushed]).for_each(Result::unwrap);
        self.note(start, bytes);
        self.flush().await;
    }

    async fn trim(&mut self) {
        let range = self.range();
        self.disk.discard(range.start as u64..range.end as u64).await.unwrap();
        self.note(range.start, vec![0; range.len()]);
    }

    async fn read(&mut self) {
        let ranges = [(); 4].map(|()| self.range());
        let reads = ranges.iter().map(|range| self.disk.read(range.start as u64..range.end as u64));
        for (read, range) in join_all(reads).await.into_iter().zip(ranges) {
            assert!(read.unwrap() == self.expected(range.clone()), "{range:?}");
        }
    }

    async fn flush(&mut self) {
        self.disk.flush().await.unwrap();
        (self.flushed, self.unflushed) = (self.expected(0..SIZE), Vec::new());
    }

    async fn map(&mut self) {
        self.flush().await;
        let Range { mut start, end } = self.range();
        for extent in self.disk.extents(start as u64..end as u64).await.unwrap() {
            let bytes = &self.flushed[start..][..extent.length as usize];
            assert!(!extent.is_hole || bytes.iter().all(|&byte| byte == 0));
            start += bytes.len();
        }
        assert_eq!(start, end);
    }

    async fn snapshot(&mut self) {
        self.flush().await;
        let made = self.client.snapshot_volume(self.disk.volume(), "v").await.unwrap();
        self.snapshots.push((made.id, self.flushed.clone()));
        if self.snapshots.len() > 2 {
            let (id, content) = self.snapshots.remove(self.rng.random_range(0..2));
            assert!(restored(&self.client, id).await.unwrap() == content);
            self.client.forget(&[id]).await.unwrap();
        }
    }

    fn step_upkeep(&mut self) {
        let collect = Task::Collect(v1::Collect {
            now: false,
            max_waste_percent: Some(0),
            gives_up_lost: false,
        });
        let tasks = [collect, collect, Task::Optimize(v1::Optimize::default())];
        let start = (!self.is_in_upkeep).then(|| *tasks.choose(&mut self.rng).unwrap());
        self.is_in_upkeep = !self.tap.step_upkeep(start, 30).unwrap();
        if self.is_in_upkeep && self.rng.random_ratio(1, 4) {
            self.is_in_upkeep = self.tap.tend_to_the_end().map(|()| false).unwrap();
        }
    }

    /// All that was flushed is there, and after it the later writes up to some point.
    async fn crash_the_client(&mut self) {
        self.client = self.running.as_ref().unwrap().connect(&self.identity).await;
        self.disk = open(&self.client, "v").await;
        let (found, mut later) = (all_of(&self.disk).await, self.unflushed.drain(..));
        while self.flushed != found {
            assert!(later.len() > 0, "it is in no state that it ever had");
            let (start, bytes) = later.next().unwrap();
            self.flushed[start..][..bytes.len()].copy_from_slice(&bytes);
        }
        self.file.write_all_at(&found, 0).unwrap();
    }

    /// The disk stays open, and loses nothing.
    async fn crash_the_daemon(&mut self) {
        // Or its cache might be written back between the copy and the stop.
        self.flush().await;
        self.site.copy("store", &self.site.path("crashed"));
        self.running.take().unwrap().stop().await;
        self.site.copy("crashed", &self.site.path("store"));
        let range = self.range().start / BLOCK * BLOCK;
        if range + BLOCK <= SIZE {
            self.disk.write(range as u64, vec![7; BLOCK]).await.unwrap();
            self.note(range, vec![7; BLOCK]);
        }
        self.running = Some(self.site.start_with(self.tap.install(self.site.options())).await);
        self.is_in_upkeep = false;
        self.read().await;
    }

    async fn finish(mut self) {
        self.flush().await;
        if self.is_in_upkeep {
            self.tap.tend_to_the_end().unwrap();
        }
        let running = self.running.take().unwrap();
        let owner = running.owner().await.client().await.unwrap();
        owner.gc().now(true).max_waste_percent(0).await.unwrap();
        assert!(all_of(&self.disk).await == self.flushed);
        for (id, content) in &self.snapshots {
            assert!(restored(&self.client, *id).await.unwrap() == *content);
        }
        let report = owner.check().await.unwrap();
        assert!(report.is_clean() && report.checked_snapshots == 1 + self.snapshots.len() as u64);
        assert!(!self.tap.has_panicked());
        running.stop().await;
    }
}

#[tokio::test]
async fn a_volume_matches_a_plain_file() {
    let seeds = env::var("SEALSTORE_SEEDS").map_or(7, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut world = World::new(seed).await;
        for _ in 0..STEPS {
            match world.rng.random_range(0..100) {
                0..35 => world.write().await,
                35..39 => world.write_sectors_at_once().await,
                39..48 => world.trim().await,
                48..60 => world.read().await,
                60..72 => world.flush().await,
                72..76 => world.map().await,
                76..80 => world.snapshot().await,
                80..95 => world.step_upkeep(),
                95..98 => world.crash_the_client().await,
                _ => world.crash_the_daemon().await,
            }
        }
        world.finish().await;
    }
}
