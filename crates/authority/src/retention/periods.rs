//! Counts a rule's periods among snapshots whose clock may have been wrong.
//!
//! Periods should go back in time as the order of arrival does. The most that do so are taken for
//! the right ones, and only they use up a rule's count. A snapshot with another reading is kept for
//! as long as the right ones around it, since it may be the only one of the day that it was made on.

use alloc::{collections::BTreeSet, vec, vec::Vec};
use core::cmp::Reverse;

use super::{Arrival, CLOCK_SKEW, Placed};

/// The periods that a rule keeps.
pub(super) struct KeptPeriods<'a> {
    /// The snapshots of each, the newest first.
    pub(super) periods: Vec<&'a [Placed]>,
    /// Whether the rule would keep more.
    pub(super) has_room: bool,
}

impl<'a> KeptPeriods<'a> {
    /// The last `count` periods of `series`, which begins with the newest. A snapshot with no
    /// `period` is one of its own.
    pub(super) fn of(
        series: &'a [Placed],
        count: usize,
        now: i64,
        period: impl Fn(&Arrival) -> Option<i64>,
    ) -> Self {
        let share_period = |(_, one): &Placed, (_, other): &Placed| {
            period(one).is_some_and(|own| Some(own) == period(other))
        };
        // A rule that keeps one means the newest, whatever its clock said.
        let most = if count == 1 { 1 } else { usize::MAX };
        let runs: Vec<_> = series.chunk_by(share_period).take(most).collect();
        let numbers: Vec<_> = runs.iter().map(|run| period(&run.first()?.1)).collect();

        let latest = now.saturating_add(CLOCK_SKEW);
        let is_future = |run: &[Placed]| run.iter().all(|(_, it)| it.clock_time > latest);
        // If all are in the future, it is the judge's clock that is wrong.
        let doubts_now = runs.iter().all(|run| is_future(run));
        let possible = |(run, number): (&&[Placed], &Option<i64>)| {
            number.filter(|_| doubts_now || !is_future(run))
        };
        let in_order =
            longest_descent(&runs.iter().zip(&numbers).map(possible).collect::<Vec<_>>());

        let (mut periods, mut seen, mut left) = (Vec::new(), BTreeSet::new(), count);
        for (index, run) in runs.into_iter().enumerate() {
            if left == 0 {
                break;
            }
            let is_right = in_order[index] || numbers[index].is_none();
            if seen.insert(numbers[index]) || is_right {
                periods.push(run);
            }
            let newer = index.checked_sub(1).and_then(|newer| numbers[newer]);
            let splits_period = newer.is_some() && numbers.get(index + 1) == Some(&newer);
            left -= usize::from(is_right && !splits_period);
        }
        Self { periods, has_room: left > 0 }
    }
}

/// Marks as many of `numbers` as possible such that each is less than the one before. Where there is
/// a choice, it takes the greater number, and then the earlier place.
fn longest_descent(numbers: &[Option<i64>]) -> Vec<bool> {
    // Pile n has the numbers that begin a descent of n + 1, each with its place. Its last is its least.
    let mut piles: Vec<Vec<(i64, usize)>> = Vec::new();
    for (place, number) in numbers.iter().enumerate().rev() {
        let Some(number) = *number else { continue };
        let pile = piles.partition_point(|pile| pile.last().is_some_and(|it| it.0 < number));
        match piles.get_mut(pile) {
            Some(pile) => pile.push((number, place)),
            None => piles.push(vec![(number, place)]),
        }
    }
    let (mut marks, mut last) = (vec![false; numbers.len()], None::<(i64, usize)>);
    for pile in piles.into_iter().rev() {
        let follows = |it: &(i64, usize)| last.is_none_or(|last| it.0 < last.0 && it.1 > last.1);
        last = pile.into_iter().filter(follows).max_by_key(|&(it, place)| (it, Reverse(place)));
        last.into_iter().for_each(|(_, place)| marks[place] = true);
    }
    marks
}
