//! Interleaves all that can happen to a store by a seed, and compares it with a list of snapshots.

use std::{env, fs};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sealstore_client::{Client, Snapshot, Upload};
use sealstore_proto::v1::{self, upkeep::Task};
use sealstore_server::{ByteSize, Deltas};
use sealstore_tests::{
    Running, Site,
    boundary::Tap,
    data::{edited, random, text},
    privacy::schemes,
    restored,
};

use super::{MUCH_LATER, OPTIMIZE, append, wait_for_core};

const TENANTS: [&str; 3] = ["a", "b", "c"];

struct Stored {
    tenant: usize,
    snapshot: Snapshot,
    data: Vec<u8>,
}

struct Open {
    tenant: usize,
    upload: Upload,
    data: Vec<u8>,
}

struct World {
    rng: StdRng,
    tap: Tap,
    clients: Vec<Client>,
    owner: Client,
    live: Vec<Stored>,
    forgotten: Vec<Stored>,
    open: Vec<Open>,
    /// Every piece ever sent, so that uploads repeat what is dead or dying.
    pieces: Vec<Vec<u8>>,
    is_in_upkeep: bool,
    finished_runs: usize,
}

impl World {
    fn piece(&mut self) -> Vec<u8> {
        let (rng, seed) = (&mut self.rng, self.pieces.len() as u64);
        let recent = &self.pieces[self.pieces.len().saturating_sub(4)..];
        let piece = match (rng.random_range(0..10), self.pieces.choose(rng), recent.choose(rng)) {
            (0..3, Some(old), _) => return old.clone(),
            (3..5, Some(old), _) | (5..9, _, Some(old)) => {
                edited(seed, old, *[300, 500, 5_000, 40_000].choose(rng).unwrap())
            }
            _ => [text(seed, 100_000), random(seed, 60_000)].concat(),
        };
        self.pieces.push(piece.clone());
        piece
    }

    async fn upload_more(&mut self) {
        if self.open.len() < 3 {
            let tenant = self.rng.random_range(0..TENANTS.len());
            let upload = self.clients[tenant].upload().await.unwrap();
            self.open.push(Open { tenant, upload, data: Vec::new() });
        }
        let (piece, place) = (self.piece(), self.rng.random_range(0..self.open.len()));
        let Open { tenant, upload, data } = &mut self.open[place];
        let sources: Vec<_> = self.live.iter().filter(|it| it.tenant == *tenant).collect();
        match (self.rng.random_range(0..10), sources.choose(&mut self.rng)) {
            (0..2, Some(source)) => {
                let start = self.rng.random_range(0..=source.data.len() / 2);
                let end = source.data.len().min(start + 400_000);
                upload.copy(source.snapshot.id, start as u64..end as u64).await.unwrap();
                data.extend(&source.data[start..end]);
                wait_for_core(upload).await;
            }
            (2, _) => drop(upload.checkpoint().await.unwrap()),
            _ => {
                append(upload, &piece).await;
                data.extend(piece);
            }
        }
    }

    async fn end_upload(&mut self) {
        let Some(Open { tenant, upload, data }) = take(&mut self.open, &mut self.rng) else {
            return;
        };
        if self.rng.random_ratio(5, 6) {
            let snapshot = upload.commit(*["x", "y"].choose(&mut self.rng).unwrap()).await.unwrap();
            self.live.push(Stored { tenant, snapshot, data });
        }
    }

    async fn forget(&mut self) {
        let Some(stored) = take(&mut self.live, &mut self.rng) else { return };
        self.clients[stored.tenant].forget(&[stored.snapshot.id]).await.unwrap();
        self.forgotten.push(stored);
    }

    /// It may have been purged. If not, it must be whole.
    async fn unforget(&mut self) {
        let Some(stored) = self.forgotten.pop() else { return };
        match self.clients[stored.tenant].unforget(&[stored.snapshot.id]).await {
            Err(sealstore_client::Error::SnapshotNotFound) => {}
            outcome => self.live.push(outcome.map(|()| stored).unwrap()),
        }
    }

    fn step_upkeep(&mut self) {
        for _ in 0..self.rng.random_range(1..4) {
            let max_waste_percent = Some(*[0, 10, 60].choose(&mut self.rng).unwrap());
            let tasks = [
                Task::Collect(v1::Collect { now: false, max_waste_percent, gives_up_lost: false }),
                OPTIMIZE,
            ];
            // Starting anew stops the run before, wherever it is.
            let starts = !self.is_in_upkeep || self.rng.random_ratio(1, 40);
            let start = starts.then(|| *tasks.choose(&mut self.rng).unwrap());
            let days = if self.rng.random_ratio(3, 4) { MUCH_LATER } else { 0 };
            self.is_in_upkeep = !self.tap.step_upkeep(start, days).unwrap();
            self.finished_runs += usize::from(!self.is_in_upkeep);
        }
    }

    async fn assert_restores(&self, Stored { tenant, snapshot, data }: &Stored) {
        assert!(restored(&self.clients[*tenant], snapshot.id).await.unwrap() == *data);
    }

    /// Returns the longest chain. A cycle would fail the run.
    async fn check_all(&mut self) -> u32 {
        for stored in &self.live {
            self.assert_restores(stored).await;
        }
        if std::mem::take(&mut self.is_in_upkeep) {
            self.tap.tend_to_the_end().unwrap();
        }
        let deepest = self.owner.gc().dry_run(true).await.unwrap().deepest_chain;
        assert!(deepest <= 8, "{deepest}");
        deepest
    }
}

fn take<T>(items: &mut Vec<T>, rng: &mut StdRng) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(rng.random_range(0..items.len())))
}

async fn connect(running: &Running, identities: &[sealstore_client::Identity]) -> Vec<Client> {
    futures_util::future::join_all(identities.iter().map(|it| running.connect(it))).await
}

async fn run(seed: u64, mut site: Site) -> (usize, u32) {
    let (tap, mut rng) = (Tap::deaf(), StdRng::seed_from_u64(seed));
    site.settings.delta_depth = *[3, 8].choose(&mut rng).unwrap();
    site.settings.deltas =
        *[Deltas::Adaptive, Deltas::Adaptive, Deltas::Threshold].choose(&mut rng).unwrap();
    site.settings.upkeep_memory = ByteSize::kib(*[4, 4096].choose(&mut rng).unwrap());
    site.settings.upkeep_zstd_level = 1;
    site.settings.cache_size = ByteSize::mib(8);
    let mut running = site.start_with(tap.install(site.options())).await;
    let mut identities = Vec::new();
    for tenant in TENANTS {
        identities.push(running.enrol(tenant).await);
    }
    let owner = running.owner().await;
    let group = |policy: &mut sealstore_client::Policy| {
        TENANTS[..2].iter().try_for_each(|name| policy.set_sharing_group(name, Some("team")))
    };
    owner.edit_policy(group).await.unwrap();
    let (live, forgotten, open, pieces) = Default::default();
    let (clients, owner) = (connect(&running, &identities).await, owner.client().await.unwrap());
    let mut world = World {
        rng,
        tap,
        clients,
        owner,
        live,
        forgotten,
        open,
        pieces,
        is_in_upkeep: false,
        finished_runs: 0,
    };

    let mut deepest = 0;
    for round in 0..4 {
        for _ in 0..150 {
            match world.rng.random_range(0..100) {
                0..36 => world.upload_more().await,
                36..52 => world.end_upload().await,
                52..62 => world.forget().await,
                62..64 => world.unforget().await,
                64..90 => world.step_upkeep(),
                _ => {
                    if let Some(stored) = world.live.choose(&mut world.rng) {
                        world.assert_restores(stored).await;
                    }
                }
            }
        }
        deepest = deepest.max(world.check_all().await);
        match round {
            0 => {}
            1 => drop(running.owner().await.rotate_key().await.unwrap()),
            _ => {
                world.open.clear();
                running.stop().await;
                fs::remove_dir_all(site.path("store/index")).unwrap();
                if round == 3 {
                    fs::remove_dir_all(site.path("store/checkpoints")).unwrap();
                }
                running = site.start_with(world.tap.install(site.options())).await;
                world.clients = connect(&running, &identities).await;
                world.owner = running.owner().await.client().await.unwrap();
            }
        }
    }
    world.owner.gc().now(true).await.unwrap();
    world.check_all().await;
    while !world.live.is_empty() {
        world.forget().await;
    }
    world.owner.gc().now(true).await.unwrap();
    let totals = world.owner.stats().await.unwrap().store.unwrap();
    let left = (totals.containers, totals.chunks, totals.metadata_bytes, totals.received_bytes);
    assert_eq!((left, site.files("store/containers").len()), ((0, 0, 0, 0), 0));
    running.stop().await;
    (world.finished_runs, deepest)
}

/// `SEALSTORE_SEEDS=200` runs more.
#[tokio::test(flavor = "multi_thread")]
async fn every_live_snapshot_always_restores() {
    let seeds = env::var("SEALSTORE_SEEDS").map_or(6, |seeds| seeds.parse().unwrap());
    let mut deepest = 0;
    for seed in 0..seeds {
        println!("seed {seed}");
        let (finished_runs, its_deepest) = run(seed, Site::default()).await;
        assert!(finished_runs >= 10, "{finished_runs}");
        deepest = deepest.max(its_deepest);
    }
    assert!(deepest >= 5, "the chains were too short to test their limit: {deepest}");
}

#[tokio::test(flavor = "multi_thread")]
async fn so_it_does_under_every_privacy_scheme_and_when_clients_encrypt() {
    let seeds = env::var("SEALSTORE_SEEDS").map_or(1, |seeds| seeds.parse::<u64>().unwrap());
    for seed in 0..seeds.div_ceil(5) {
        for privacy in schemes(seed) {
            println!("seed {seed}, {privacy:?}");
            let mut site = Site::default();
            site.privacy = privacy;
            assert!(run(seed, site).await.0 >= 10);
        }
        assert!(run(seed, Site::client_encrypted()).await.0 >= 10);
    }
}
