//! Estimates how many bytes are in flight on a link, which is its bandwidth times its round trip.
//! The round trip is the shortest time that the client has taken to use new credit.

use std::time::Duration;

use tokio::time::Instant;

/// A longer wait is taken to be a pause of the client's, and not the link's delay.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(400);

pub(super) struct LinkEstimate {
    round_trip: Duration,
    /// When credit was granted, and how much earlier credit the client has left. The first byte
    /// beyond that shows that the grant has reached it.
    probe: Option<(Instant, usize)>,
    /// When the round trip that is being counted began, and the bytes since.
    window: (Instant, usize),
    in_flight: usize,
}

impl LinkEstimate {
    pub(super) fn new(now: Instant) -> Self {
        Self { round_trip: MAX_ROUND_TRIP, probe: None, window: (now, 0), in_flight: 0 }
    }

    /// The bytes that came in the last round trip.
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(super) fn granted(&mut self, now: Instant, earlier_credit: usize) {
        self.probe.get_or_insert((now, earlier_credit));
    }

    pub(super) fn received(&mut self, now: Instant, bytes: usize) {
        if let Some((since, credit)) = self.probe {
            self.probe = credit.checked_sub(bytes).map(|left| (since, left));
            if self.probe.is_none() {
                self.round_trip = self.round_trip.min(now - since);
            }
        }
        let (elapsed, counted) = (now - self.window.0, self.window.1.saturating_add(bytes));
        self.window.1 = counted;
        if elapsed > self.round_trip {
            let share = self.round_trip.div_duration_f64(elapsed);
            (self.in_flight, self.window) = ((counted as f64 * share) as usize, (now, 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_rate_times_the_round_trip() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        for round_trip in [2, 50] {
            let mut link = LinkEstimate::new(start);
            link.granted(start, 1000);
            link.received(at(1), 1000);
            (round_trip..1000).for_each(|now| link.received(at(now), 1000));
            assert!(link.in_flight().abs_diff(round_trip as usize * 1000) <= 1);
            link.received(at(60_000), 1000);
            assert!(link.in_flight() < 100);
        }
    }
}
