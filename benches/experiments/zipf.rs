//! Table 1 and figure 4 of "Deduplication vs Privacy Tradeoffs in Cloud Storage" (FH-Dedup), with
//! the counters that the core uses.

use std::{collections::HashMap, num::NonZeroU32};

use rand::{Rng, SeedableRng, distr::weighted::WeightedIndex, rngs::StdRng};
use sealstore_counting::{Access, ChunkKey, Counter, Eviction, Method, bucket_of, probe::InMemory};
use sealstore_leakage::{ChunkNumber, View};

const CHUNKS: usize = 10_000;
const REFERENCES: usize = 100_000_000;
/// For each of the twelve ways to use the table.
const FEWER_REFERENCES: usize = 5_000_000;
const T: NonZeroU32 = NonZeroU32::new(350).unwrap();
const CACHE_PERCENTS: [usize; 4] = [5, 50, 95, 100];
/// About what one message of an upload holds.
const BATCH: usize = 100;

pub(crate) fn run(exponent: f64) {
    let mut rng = StdRng::seed_from_u64(1);
    let keys: Vec<_> = (0..CHUNKS).map(|_| ChunkKey(rng.random())).collect();
    let zipf = WeightedIndex::new((1..=CHUNKS).map(|rank| (rank as f64).powf(-exponent))).unwrap();
    let trace: Vec<_> = rng.sample_iter(zipf).take(REFERENCES).map(|it| it as u16).collect();
    compare_savings(&keys, &trace);
    compare_tables(&keys, &trace[..FEWER_REFERENCES]);
}

fn hiding(access: Access, eviction: Eviction) -> Method {
    Method::FrequencyHiding { max_references: T, access, eviction }
}

fn compare_savings(keys: &[ChunkKey], trace: &[u16]) {
    println!("| cache | 5% | 50% | 95% | 100% |\n|---|---|---|---|---|");
    // As in the paper, a full table ends its epoch at that very reference, and not at a batch.
    for (name, method, batch) in [
        ("bounded", Method::Bounded { max_references: T }, 1),
        ("frequency-hiding", hiding(Access::Bucket, Eviction::LeastExternal), BATCH),
    ] {
        let cells = CACHE_PERCENTS.map(|percent| {
            let (copies, _) = replay(method, CHUNKS * percent / 100, batch, keys, trace);
            format!("{:.2}%", 100.0 - 100.0 * copies as f64 / trace.len() as f64)
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
}

fn compare_tables(keys: &[ChunkKey], trace: &[u16]) {
    println!("\n| access | eviction | KL | 1/α, δ = 5 | δ = 25 | δ = 250 | identified |");
    println!("|---|---|---|---|---|---|---|");
    let mut sent = vec![0; CHUNKS];
    trace.iter().for_each(|&chunk| sent[usize::from(chunk)] += 1);
    print_row("the data |", &View::new(sent.clone(), []).unprotected());
    for access in [Access::Direct, Access::KAnonymous(4), Access::Bucket] {
        use Eviction::*;
        for eviction in [Random, LeastRecent, LeastFrequent, LeastExternal] {
            let (_, table) = replay(hiding(access, eviction), CHUNKS / 20, BATCH, keys, trace);
            let accesses: HashMap<_, _> = table.accesses().map(|(slot, n)| (slot.0, n)).collect();
            let slot = |key: ChunkKey| match access {
                Access::Bucket => bucket_of(key, accesses.len() as u64).0,
                _ => key.0,
            };
            let seen = keys.iter().map(|&key| accesses.get(&slot(key)).copied().unwrap_or(0));
            let view = View::new(sent.clone(), (0..).map(ChunkNumber).zip(seen));
            print_row(&format!("{access:?} | {eviction:?}"), &view);
        }
    }
}

fn print_row(name: &str, view: &View) {
    let crowds = [5, 25, 250].map(|delta| view.crowd(delta).to_string()).join(" | ");
    println!("| {name} | {:.4} | {crowds} | {:.1} |", view.divergence(), view.identified());
}

/// Returns the number of stored copies, and the table outside.
fn replay(
    method: Method,
    capacity: usize,
    batch: usize,
    keys: &[ChunkKey],
    trace: &[u16],
) -> (u64, InMemory) {
    let (mut counter, mut table) = (Counter::new(method, capacity), InMemory::default());
    // A chunk never goes back to an earlier copy, so its last one is all that matters.
    let (mut last, mut epoch, mut stored) = (vec![None; CHUNKS], 0, 0);
    for chunks in trace.chunks(batch) {
        let batch: Vec<_> = chunks.iter().map(|&chunk| keys[usize::from(chunk)]).collect();
        let copies = counter.count(&batch, &mut table).unwrap_or_else(|_| {
            (counter, epoch) = (Counter::new(method, capacity), epoch + 1);
            counter.count(&batch, &mut table).unwrap()
        });
        for (&chunk, copy) in chunks.iter().zip(copies) {
            let before = last[usize::from(chunk)].replace((epoch, copy));
            stored += u64::from(before != Some((epoch, copy)));
        }
    }
    (stored, table)
}
