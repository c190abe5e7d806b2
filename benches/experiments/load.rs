//! Many clients back up and restore at once beside `gc`, against a daemon in a process of its own.

use std::{
    fs,
    io::{BufRead, BufReader},
    num::NonZeroU64,
    path::Path,
    process::{Child, Command, ExitCode, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rand::{Rng, RngCore, SeedableRng, rngs::StdRng};
use sealstore_client::{Client, ConnectOptions, Grant, Identity, Owner, Policy, Right, SnapshotId};
use sealstore_server::Settings;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use crate::store::Store;

const CLIENTS: usize = 250;
const TENANTS: usize = 50;
const MIB: usize = 1 << 20;
const MEMORY_LIMIT_MIB: u64 = 1024;
/// What every client has in common, as machines have their system's files.
const SHARED_BYTES: usize = MIB;
const KEPT_SNAPSHOTS: usize = 2;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

#[derive(Default)]
struct Tally {
    backups: AtomicU64,
    restores: AtomicU64,
    forgets: AtomicU64,
    bytes: AtomicU64,
    collections: AtomicU64,
    errors: AtomicU64,
    is_over: AtomicBool,
}

struct Daemon(Child);

struct Machine {
    client: Client,
    name: String,
    rng: StdRng,
    data: Vec<u8>,
    /// The oldest first, each with the digest of its content.
    snapshots: Vec<(SnapshotId, Vec<u8>)>,
}

pub(crate) fn minutes(words: &[&str]) -> Option<u64> {
    match words {
        [] => Some(10),
        [minutes] => minutes.parse().ok().map(NonZeroU64::get),
        _ => None,
    }
}

pub(crate) async fn run(binary: &Path, minutes: u64) -> ExitCode {
    let store = Store::new();
    let identities = enrol(&store).await;
    let (daemon, url) = Daemon::start(binary, &store);
    let options = || ConnectOptions::default().allow_unshielded(true);
    let (tally, mut tasks) = (Arc::new(Tally::default()), JoinSet::new());
    let mut machines = Vec::new();
    for (number, identity) in identities.iter().enumerate() {
        // Every other one sends as it would over a network.
        let options = options().compress_uploads(number % 2 == 0);
        machines
            .push(Machine::new(Client::connect(&url, identity, options).await.unwrap(), number));
    }
    let owner = Owner::connect(&url, store.owner_key(), options()).await.unwrap();
    let observer = owner.client().await.unwrap();
    tasks.spawn(collect(owner.client().await.unwrap(), tally.clone()));
    machines.into_iter().for_each(|machine| _ = tasks.spawn(machine.work(tally.clone())));

    println!(
        "| minute | backups | restores | forgets | MB moved | gc runs | errors | resident MiB, mean | most | stored MB |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    let (start, mut before) = (Instant::now(), tally.read());
    for minute in 1..=minutes {
        let mut resident = Vec::new();
        for second in 1..=60 {
            sleep_until(start + Duration::from_secs((minute - 1) * 60 + second)).await;
            resident.push(daemon.memory_mib("VmRSS"));
        }
        let (now, most) = (tally.read(), resident.iter().max().unwrap());
        let gained = now.iter().zip(before).map(|(now, before)| now - before);
        println!(
            "| {minute} | {} | {} | {most} | {} |",
            cells(gained),
            resident.iter().sum::<u64>() / 60,
            stored_bytes(&observer).await / 1_000_000
        );
        before = now;
    }
    tally.is_over.store(true, Relaxed);
    let fewest_rounds = tasks.join_all().await.into_iter().min().unwrap();
    let peak = daemon.memory_mib("VmHWM");
    println!("| all | {} | | {peak} | |", cells(tally.read().into_iter()));
    println!("\nEach client, and gc, finished at least {fewest_rounds} rounds.");

    let errors = tally.errors.load(Relaxed);
    if errors > 0 || peak >= MEMORY_LIMIT_MIB || fewest_rounds == 0 {
        eprintln!("FAILED, with {errors} errors and a peak of {peak} MiB");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// This grows for as long as `gc` does not keep up.
async fn stored_bytes(client: &Client) -> u64 {
    let totals = client.stats().await.unwrap().store.unwrap();
    totals.after_compression_bytes + totals.metadata_bytes
}

fn cells(numbers: impl Iterator<Item = u64>) -> String {
    numbers.map(|number| number.to_string()).collect::<Vec<_>>().join(" | ")
}

async fn enrol(store: &Store) -> Vec<Identity> {
    let open = store.open(Settings::default()).await;
    let names: Vec<_> = (0..CLIENTS).map(|number| format!("team{}", number % TENANTS)).collect();
    let tenants: Vec<_> =
        names.iter().map(|name| (Some(name.as_str()), &Right::TENANT[..])).collect();
    let identities = open.owner.new_identities(&tenants).await.unwrap();
    let add = |policy: &mut Policy| {
        names.iter().take(TENANTS).try_for_each(|name| policy.add_tenant(name))?;
        identities.iter().zip(&tenants).try_for_each(|(identity, &(tenant, rights))| {
            policy.grant(&Grant::new(identity.public_key(), tenant, rights, ""))
        })
    };
    open.owner.edit_policy(add).await.unwrap();
    open.close().await;
    identities
}

/// Returns how many runs succeeded.
async fn collect(client: Client, tally: Arc<Tally>) -> u64 {
    while !tally.is_over.load(Relaxed) {
        let collected = client.gc().now(true).await.map(drop).map_err(Into::into);
        tally.collections.fetch_add(tally.judge("gc", collected).await.into(), Relaxed);
    }
    tally.collections.load(Relaxed)
}

impl Tally {
    fn read(&self) -> [u64; 6] {
        let Self { backups, restores, forgets, bytes, collections, errors, .. } = self;
        let mut counts =
            [backups, restores, forgets, bytes, collections, errors].map(|it| it.load(Relaxed));
        counts[3] /= 1_000_000;
        counts
    }

    /// Nothing is tried again, so every failure counts.
    async fn judge(&self, who: &str, outcome: Outcome) -> bool {
        let Err(error) = outcome else { return true };
        eprintln!("{who}: {error}");
        self.errors.fetch_add(1, Relaxed);
        sleep(Duration::from_secs(1)).await;
        false
    }
}

impl Machine {
    fn new(client: Client, number: usize) -> Self {
        let mut rng = StdRng::seed_from_u64(number as u64);
        // One in 25 is large, so that short transfers compete with long ones.
        let own_bytes =
            if number.is_multiple_of(25) { 48 * MIB } else { rng.random_range(MIB..7 * MIB) };
        let shared = content(&mut StdRng::seed_from_u64(u64::MAX), SHARED_BYTES);
        let data = [shared, content(&mut rng, own_bytes)].concat();
        Self { client, name: format!("machine{number}"), rng, data, snapshots: Vec::new() }
    }

    /// Returns how many rounds succeeded.
    async fn work(mut self, tally: Arc<Tally>) -> u64 {
        let mut rounds = 0;
        while !tally.is_over.load(Relaxed) {
            let outcome = self.round(&tally).await;
            rounds += u64::from(tally.judge(&self.name, outcome).await);
        }
        rounds
    }

    async fn round(&mut self, tally: &Tally) -> Outcome {
        self.edit();
        let made = self.client.backup(self.name.as_str(), &self.data[..]).await?;
        self.snapshots.push((made.id, digest(&self.data)));
        tally.backups.fetch_add(1, Relaxed);
        tally.bytes.fetch_add(made.size, Relaxed);

        let (id, expected) = &self.snapshots[self.rng.random_range(0..self.snapshots.len())];
        let mut restored = Vec::new();
        self.client.restore(*id, &mut restored).await?;
        if digest(&restored) != *expected {
            return Err(format!("snapshot {id} came back different").into());
        }
        tally.restores.fetch_add(1, Relaxed);
        tally.bytes.fetch_add(restored.len() as u64, Relaxed);
        drop(restored);

        if self.snapshots.len() > KEPT_SNAPSHOTS {
            self.client.forget(&[self.snapshots.remove(0).0]).await?;
            tally.forgets.fetch_add(1, Relaxed);
        }
        let listed = self.client.snapshots().await?;
        let own = listed.iter().filter(|snapshot| snapshot.name == self.name).map(|it| it.id);
        let is_right = own.eq(self.snapshots.iter().map(|(id, _)| *id));
        if is_right { Ok(()) } else { Err("the listing is wrong".into()) }
    }

    /// Swaps a tenth of its own data for new, which shifts the rest, and changes a word every 256 KiB.
    fn edit(&mut self) {
        let (rng, length) = (&mut self.rng, self.data.len());
        let new = content(rng, (length - SHARED_BYTES) / 10);
        let [from, to] = [(); 2].map(|()| rng.random_range(SHARED_BYTES..length - new.len()));
        self.data.drain(from..from + new.len());
        self.data.splice(to..to, new);
        for _ in 0..length / (256 << 10) {
            let at = rng.random_range(SHARED_BYTES..length - 8);
            rng.fill_bytes(&mut self.data[at..at + 8]);
        }
    }
}

/// Stretches of noise between stretches of words; together they compress about twofold.
fn content(rng: &mut StdRng, length: usize) -> Vec<u8> {
    let (mut bytes, words) = (vec![0; length], rng.random::<[[u8; 16]; 256]>());
    rng.fill_bytes(&mut bytes);
    for stretch in bytes.chunks_mut(32 << 10).filter(|stretch| stretch[0] % 3 > 0) {
        for word in stretch.as_chunks_mut().0 {
            *word = words[usize::from(word[0])];
        }
    }
    bytes
}

fn digest(bytes: &[u8]) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().into()
}

impl Daemon {
    /// With the default settings. Returns its address too.
    fn start(binary: &Path, store: &Store) -> (Self, String) {
        // Cargo runs a benchmark in its package's folder.
        let binary = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(binary);
        let mut command = Command::new(binary);
        command.args(["serve", "--listen", "127.0.0.1:0", "--store"]).arg(store.path("store"));
        // A line for each session would bury the table.
        command.args(["--log-level", "warn"]);
        command.env("SEALSTORE_HOME", store.path("home")).stdout(Stdio::piped());
        let (mut daemon, mut line) = (Self(command.spawn().unwrap()), String::new());
        BufReader::new(daemon.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        (daemon, line.trim().strip_prefix("listening on ").unwrap().into())
    }

    /// A daemon that has died has no such line, which ends the run.
    fn memory_mib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
