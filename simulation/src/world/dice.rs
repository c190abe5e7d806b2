//! The one source of a run's choices.

use std::cell::RefCell;

use rand::{
    Rng, SeedableRng,
    distr::uniform::{SampleRange, SampleUniform},
    rngs::SmallRng,
};

thread_local! {
    static DICE: RefCell<SmallRng> = RefCell::new(SmallRng::seed_from_u64(0));
}

pub(crate) fn seed(seed: u64) {
    DICE.set(SmallRng::seed_from_u64(seed));
}

/// A generator for a part that draws much, or whose number of draws must not shift the others'.
pub(crate) fn fork() -> SmallRng {
    DICE.with_borrow_mut(SmallRng::from_rng)
}

pub(crate) fn chance(probability: f64) -> bool {
    DICE.with_borrow_mut(|dice| dice.random_bool(probability))
}

pub(crate) fn range<T: SampleUniform>(range: impl SampleRange<T>) -> T {
    DICE.with_borrow_mut(|dice| dice.random_range(range))
}

pub(crate) fn one_of<T: Copy, const N: usize>(choices: [T; N]) -> T {
    choices[range(0..N)]
}

pub(crate) fn pick<T>(choices: &[T]) -> Option<&T> {
    (!choices.is_empty()).then(|| &choices[range(0..choices.len())])
}
