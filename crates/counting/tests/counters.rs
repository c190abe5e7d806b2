//! No copy gets more references than its bound, and exact counts make no copy too many.

#![allow(clippy::unwrap_used)]

use std::{collections::HashMap, num::NonZeroU32};

use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_counting::{
    Access, Bound, ChunkKey, CopyId, Counter, Eviction, Method, Outside, Slot, Spent,
    probe::InMemory,
};

const T: NonZeroU32 = NonZeroU32::new(5).unwrap();

type References = HashMap<(ChunkKey, CopyId), u32>;

/// References to up to `distinct` chunks, of which a few get most.
fn skewed(distinct: usize, length: usize) -> Vec<ChunkKey> {
    let mut rng = StdRng::seed_from_u64(1);
    let chunks: Vec<_> = (0..distinct).map(|_| ChunkKey(rng.random())).collect();
    (0..length).map(|_| chunks[(distinct as f64).powf(rng.random()) as usize - 1]).collect()
}

fn twelve() -> impl Iterator<Item = Method> {
    use Eviction::*;
    [Access::Direct, Access::KAnonymous(3), Access::Bucket].into_iter().flat_map(|access| {
        [Random, LeastRecent, LeastFrequent, LeastExternal]
            .map(|eviction| Method::FrequencyHiding { max_references: T, access, eviction })
    })
}

/// Counts in batches of all sizes, and now and then goes on from a saved counter.
fn run(method: Method, capacity: usize, all: &[ChunkKey], out: &mut impl Outside) -> References {
    let (mut rng, mut rest) = (StdRng::seed_from_u64(2), all);
    let (mut counter, mut references) = (Counter::new(method, capacity), References::new());
    while !rest.is_empty() {
        let batch = rest.split_off(..rng.random_range(1..300).min(rest.len())).unwrap();
        for copy in batch.iter().copied().zip(counter.count(batch, out).unwrap()) {
            *references.entry(copy).or_default() += 1;
        }
        if rng.random_ratio(1, 20) {
            counter = Counter::load(method, capacity, &counter.save()).unwrap();
        }
    }
    references
}

fn fewest_copies(all: &[ChunkKey], most: u32) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    all.iter().for_each(|chunk| *counts.entry(chunk).or_default() += 1);
    counts.values().map(|count| count.div_ceil(most as usize)).sum()
}

#[test]
fn exact_counts_fill_each_copy_before_the_next() {
    let all = skewed(3000, 20_000);
    let bounded = (Method::Bounded { max_references: T }, 3000);
    for (method, capacity) in twelve().map(|method| (method, 100)).chain([bounded]) {
        let references = run(method, capacity, &all, &mut InMemory::default());
        assert_eq!(references.values().max(), Some(&T.get()), "{method:?}");
        assert_eq!(references.len(), fewest_copies(&all, T.get()), "{method:?}");
    }
}

#[test]
fn a_full_table_is_spent() {
    let mut counter = Counter::new(Method::Bounded { max_references: T }, 2);
    let mut count = |key| counter.count(&[ChunkKey(key)], &mut InMemory::default()).map(drop);
    assert_eq!([1, 2, 1, 2, 3].map(&mut count), [Ok(()), Ok(()), Ok(()), Ok(()), Err(Spent)]);
}

#[test]
fn a_crowded_sketch_costs_copies_and_keeps_the_bound() {
    let (all, method) = (skewed(3000, 20_000), Method::Estimated(Bound::References(T)));
    let [roomy, crowded] = [1 << 16, 64].map(|it| run(method, it, &all, &mut InMemory::default()));
    assert!(roomy.values().chain(crowded.values()).all(|&references| references <= T.get()));
    assert_eq!(roomy.len(), fewest_copies(&all, T.get()));
    assert!(crowded.len() > roomy.len());
}

#[test]
fn a_larger_budget_buys_a_lower_bound_and_is_kept() {
    let nightly: Vec<_> = skewed(3000, 3000).repeat(20);
    let zeros_first = [vec![ChunkKey(0); 5000], skewed(30_000, 50_000)].concat();
    for all in [skewed(3000, 50_000), nightly, zeros_first] {
        let distinct = fewest_copies(&all, u32::MAX);
        let last_hot = |percent: u32| {
            let method = Method::Estimated(Bound::BudgetPercent(percent.try_into().unwrap()));
            let mut references = run(method, 1 << 18, &all, &mut InMemory::default());
            let further = references.len() - distinct;
            assert!(further <= distinct * percent as usize / 100, "{further} for {percent}%");
            assert!(further >= distinct * percent as usize / 1000, "{further} for {percent}%");
            references.remove(&(ChunkKey(0), CopyId(0)));
            references.into_values().max().unwrap()
        };
        assert!(last_hot(200) < last_hot(10));
    }
}

#[test]
fn a_budget_gives_its_sketch_up_before_that_misleads_it() {
    let method = Method::Estimated(Bound::BudgetPercent(T));
    let (mut counter, mut rng) = (Counter::new(method, 1000), StdRng::seed_from_u64(4));
    let mut count = || counter.count(&[ChunkKey(rng.random())], &mut InMemory::default());
    let counted = (0..2000).take_while(|_| count().is_ok()).count();
    assert!((600..800).contains(&counted), "{counted}");
}

/// Says of one slot in three that it is empty.
#[derive(Default)]
struct Forgetful(InMemory);

impl Outside for Forgetful {
    fn read(&mut self, slots: &[Slot]) -> Result<Vec<Option<Vec<u8>>>, Spent> {
        assert!(slots.is_sorted_by(|before, after| before < after));
        let values = self.0.read(slots)?.into_iter();
        Ok(values
            .map(|value| value.filter(|_| !self.0.random().unwrap().is_multiple_of(3)))
            .collect())
    }

    fn write(&mut self, values: Vec<(Slot, Vec<u8>)>) -> Result<(), Spent> {
        assert!(values.is_sorted_by(|a, b| a.0 < b.0 && a.1.len() == b.1.len()));
        self.0.write(values)
    }

    fn random(&mut self) -> Result<u64, Spent> {
        self.0.random()
    }
}

#[test]
fn a_table_that_loses_counts_costs_copies_and_keeps_the_bound() {
    let all = skewed(3000, 20_000);
    for method in twelve() {
        let references = run(method, 100, &all, &mut Forgetful::default());
        assert_eq!(references.values().max(), Some(&T.get()), "{method:?}");
        assert!(references.len() > fewest_copies(&all, T.get()), "{method:?}");
    }
}

#[test]
fn each_eviction_picks_its_own_victim() {
    // When 3 comes, 1 is the longest unused.
    let evicted = |eviction| {
        let method =
            Method::FrequencyHiding { max_references: T, access: Access::Direct, eviction };
        let (mut counter, mut outside) = (Counter::new(method, 2), InMemory::default());
        for key in [2, 2, 2, 1, 1, 1, 1, 2, 3] {
            counter.count(&[ChunkKey(key)], &mut outside).unwrap();
        }
        outside.accesses().map(|(slot, _)| slot.0).collect::<Vec<_>>()
    };
    assert_eq!(evicted(Eviction::LeastRecent), [1]);
    assert_eq!(evicted(Eviction::LeastFrequent), [3]);
}

#[test]
fn evicting_the_least_accessed_evens_the_accesses_out() {
    let all = skewed(1000, 100_000);
    let busiest = |eviction| {
        let method =
            Method::FrequencyHiding { max_references: T, access: Access::Direct, eviction };
        let mut outside = InMemory::default();
        run(method, 100, &all, &mut outside);
        outside.accesses().map(|(_, accesses)| accesses).max().unwrap()
    };
    assert!(busiest(Eviction::LeastExternal) * 3 < busiest(Eviction::Random) * 2);
}

#[test]
fn any_bytes_give_a_counter_or_none() {
    let (mut rng, all) = (StdRng::seed_from_u64(3), skewed(300, 600));
    let others =
        [Method::Bounded { max_references: T }, Method::Estimated(Bound::BudgetPercent(T))];
    for method in twelve().chain(others) {
        let mut counter = Counter::new(method, 50);
        counter.count(&all, &mut InMemory::default()).unwrap();
        let saved = counter.save();
        assert!(Counter::load(method, 50, &saved[..saved.len() - 1]).is_none());
        for _ in 0..100 {
            let mut bytes = saved.clone();
            bytes[rng.random_range(0..300)] = rng.random();
            if let Some(mut counter) = Counter::load(method, 50, &bytes) {
                let copies = counter.count(&all, &mut InMemory::default());
                assert!(copies.is_err() || copies.unwrap().len() == all.len());
            }
        }
    }
}
