//! Mixes backups with lost and damaged files, clock jumps and retention, by a seed. Nobody repairs
//! until the end.
//!
//! Each backup that is acknowledged after the store knew of the damage must restore, and no rule may
//! forget the last good snapshot of a job.

use std::{
    collections::BTreeMap,
    env, fs,
    time::{Duration, SystemTime},
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sealstore_agent::Retention;
use sealstore_client::{Client, Description, Error, Rule, Snapshot, SnapshotId, SnapshotState};
use sealstore_server::ByteSize;
use sealstore_tests::{
    Running, Site,
    boundary::Tap,
    data::{edited, random, text},
    restored,
};

use super::{super::append, destroy, gaps::lose, lost_ranges, until};

const JOBS: [&str; 2] = ["db", "web"];
const HOUR: i64 = 3600;
const JUMPS: [i64; 7] =
    [2 * HOUR, -2 * HOUR, 25 * HOUR, 25 * HOUR, 240 * HOUR, 9600 * HOUR, -9600 * HOUR];
const RULES: [Rule; 4] =
    [Rule::Last(1), Rule::Daily(2), Rule::Hourly(1), Rule::Within(Duration::from_secs(3600))];

/// How often the things happened that the promises are about.
#[derive(Debug, Default)]
struct Tally {
    backups_after_damage: usize,
    copies: usize,
    forgotten_by_rule: usize,
    /// Rules ran while the last good snapshot of a job was not its newest.
    good_behind_bad: usize,
}

struct World {
    seed: u64,
    rng: StdRng,
    site: Site,
    tap: Tap,
    running: Option<Running>,
    client: Client,
    clock: i64,
    has_damage: bool,
    contents: BTreeMap<SnapshotId, Vec<u8>>,
    /// Of each job.
    latest: BTreeMap<&'static str, SnapshotId>,
}

impl World {
    async fn new(seed: u64) -> Self {
        let (mut site, tap) = (Site::in_memory(), Tap::deaf());
        site.settings.frame_size = ByteSize::kib(128);
        site.settings.shutdown_grace = Duration::ZERO;
        // Half of the stores have only their notes to go by, as between a read and the repair.
        site.settings.repairs_itself = seed.is_multiple_of(2);
        site.encryption = (seed % 5 == 4).then(Default::default);
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        let (clock, has_damage, contents, latest) = Default::default();
        let (rng, running) = (StdRng::seed_from_u64(seed), Some(running));
        Self { seed, rng, site, tap, running, client, clock, has_damage, contents, latest }
    }

    /// So that no cache has what the disk has lost.
    async fn restart(&mut self) {
        self.running.take().unwrap().stop().await;
        let running = self.site.start_with(self.tap.install(self.site.options())).await;
        self.client = running.owner().await.client().await.unwrap();
        self.running = Some(running);
    }

    /// As an agent does it: the start of the data is copied, if the store lets it.
    async fn back_up(&mut self, tally: &mut Tally) {
        let job = *JOBS.choose(&mut self.rng).unwrap();
        let earlier = self.latest.get(job).copied();
        let old = earlier.map_or_else(
            || [text(self.seed, 300_000), random(job.len() as u64, 200_000)].concat(),
            |id| self.contents[&id].clone(),
        );
        let same = *[0, old.len() / 2, old.len()].choose(&mut self.rng).unwrap();
        let mut data = old[..same].to_vec();
        if same < old.len() {
            data.extend(edited(self.rng.random(), &old[same..], 40_000));
        }
        let description = Description::new(job).incomplete(self.rng.random_ratio(1, 4));
        let mut upload = self.client.upload().await.unwrap();
        let mut copied = 0;
        if let Some(earlier) = earlier
            && upload.can_copy_from(earlier).await.unwrap()
        {
            upload.copy(earlier, 0..same as u64).await.unwrap();
            copied = same;
            tally.copies += usize::from(self.has_damage && same > 0);
        }
        append(&mut upload, &data[copied..]).await;
        let made = upload.commit(description).await.unwrap();
        self.restart().await;
        let content = restored(&self.client, made.id).await;
        assert!(content.as_ref().ok() == Some(&data), "seed {}: {:?}", self.seed, content.err());
        tally.backups_after_damage += usize::from(self.has_damage);
        self.contents.insert(made.id, data);
        self.latest.insert(job, made.id);
    }

    async fn lost_bytes(&self, snapshot: &Snapshot) -> u64 {
        let lost = lost_ranges(&self.client, snapshot, &self.contents[&snapshot.id]).await;
        lost.iter().map(|range| range.end - range.start).sum()
    }

    async fn all_lost_bytes(&self) -> u64 {
        let mut bytes = 0;
        for snapshot in self.client.snapshots().await.unwrap() {
            bytes += self.lost_bytes(&snapshot).await;
        }
        bytes
    }

    /// Spoils a container, and has the store meet that in one of the ways that it can.
    async fn damage(&mut self) {
        let before = self.all_lost_bytes().await;
        self.running.take().unwrap().stop().await;
        let file = self.site.files("store/containers").choose(&mut self.rng).cloned();
        let (is_deleted, start) = (self.rng.random_ratio(1, 3), self.rng.random_range(0..70));
        match &file {
            Some(file) if is_deleted => fs::remove_file(file).unwrap(),
            Some(file) => destroy(file, start..start + 30),
            None => {}
        }
        self.running = Some(self.site.start_with(self.tap.install(self.site.options())).await);
        self.restart().await;
        self.has_damage |= file.is_some();
        // Nothing needs to meet a missing file.
        let is_known = is_deleted || (self.rng.random() && self.all_lost_bytes().await > before);
        if !is_known {
            self.client.check().await.unwrap();
        }
    }

    async fn lose_an_entry(&mut self) {
        if self.site.settings.repairs_itself {
            // Upkeep that is under way may be shortening the log.
            self.client.check().share(0.0).await.unwrap();
            let Some(entry) = self.site.files("store/log").choose(&mut self.rng).cloned() else {
                return;
            };
            lose(&self.site, &entry);
            until(async || self.client.upload().await.is_ok()).await;
        }
    }

    /// Has the core or a client apply a rule.
    async fn apply_rule(&mut self, tally: &mut Tally) {
        let (rule, is_at_server) = (*RULES.choose(&mut self.rng).unwrap(), self.rng.random());
        let before = self.client.arrivals().await.unwrap();
        if is_at_server {
            let owner = self.running.as_ref().unwrap().owner().await;
            owner.edit_policy(|policy| policy.set_retention("local", &[rule])).await.unwrap();
            self.client.gc().await.unwrap();
            owner.edit_policy(|policy| policy.set_retention("local", &[])).await.unwrap();
        } else {
            let decisions = Retention::new(vec![rule]).unwrap().apply(&before, SystemTime::now());
            let unkept = decisions.iter().filter(|it| it.kept_by.is_empty());
            let unkept: Vec<_> = unkept.map(|it| it.snapshot.id).collect();
            if !unkept.is_empty() {
                let expired = self.client.expire(&unkept).await;
                assert!(matches!(expired, Ok(()) | Err(Error::Conflict)), "{expired:?}");
            }
        }
        let after = self.client.snapshots().await.unwrap();
        let forgotten = self.client.forgotten_snapshots().await.unwrap();
        tally.forgotten_by_rule += before.len() - after.len();
        for job in JOBS {
            let newest_first = before.iter().rev().filter(|it| it.name == job).map(|it| it.id);
            let latest = self.latest.get(job);
            assert!(
                latest.is_none_or(|id| after.iter().any(|it| it.id == *id)),
                "seed {}",
                self.seed
            );
            for (place, id) in newest_first.enumerate() {
                let Some(snapshot) = after.iter().find(|it| it.id == id) else {
                    // Each has its undo period, whatever the clock says.
                    let gone = forgotten.iter().find(|it| it.id == id).unwrap();
                    let is_good = gone.state() == SnapshotState::Complete;
                    assert!(!is_good, "seed {}, {is_at_server}: {before:?} {after:?}", self.seed);
                    continue;
                };
                if !snapshot.incomplete && self.lost_bytes(snapshot).await == 0 {
                    tally.good_behind_bad += usize::from(place > 0);
                    break;
                }
            }
        }
    }

    async fn step(&mut self, tally: &mut Tally) {
        match self.rng.random_range(0..20) {
            0..8 => self.back_up(tally).await,
            8..11 => self.damage().await,
            11 => self.lose_an_entry().await,
            12..14 => {
                self.clock += JUMPS.choose(&mut self.rng).unwrap();
                self.tap.set_clock(self.clock);
            }
            14 => drop(self.client.optimize().await.unwrap()),
            15 => drop(self.client.gc().now(true).max_waste_percent(0).await.unwrap()),
            _ => self.apply_rule(tally).await,
        }
    }
}

#[tokio::test]
async fn backups_after_known_damage_restore_and_no_rule_forgets_the_last_good_snapshot() {
    let seeds = env::var("SEALSTORE_SEEDS").map_or(6, |it| it.parse().unwrap());
    let mut tally = Tally::default();
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed).await;
        for _ in 0..40 {
            world.step(&mut tally).await;
        }
        // A rule would have judged whatever one repair leaves for the next to heal.
        world.client.repair().await.unwrap();
        assert_eq!(world.client.repair().await.unwrap().healed_chunks, 0, "seed {seed}");
        world.running.take().unwrap().stop().await;
    }
    println!("{tally:?}");
    let Tally { backups_after_damage, copies, forgotten_by_rule, good_behind_bad } = tally;
    assert!(![backups_after_damage, copies, forgotten_by_rule, good_behind_bad].contains(&0));
}
