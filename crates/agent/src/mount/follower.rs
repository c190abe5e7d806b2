//! Decides when a mount asks the daemon for its snapshots again.
//!
//! It asks only while somebody looks at the directories that list them, so an idle mount costs
//! nothing.

use std::time::{Duration, Instant};

use sealstore_client::{Client, Snapshot};

use crate::Result;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A pause lasts this many times as long as the last listing took, so that a long list or a slow
/// daemon does not keep the mount from serving files.
const PAUSE_FACTOR: u32 = 10;

/// Picks the snapshots to show from a listing. It returns `None` to leave things as they are.
pub(super) type Chooser = Box<dyn FnMut(Result<Vec<Snapshot>>) -> Option<Vec<Snapshot>> + Send>;

pub(super) struct Follower {
    choose: Chooser,
    shown: Vec<Snapshot>,
    pub next_listing: Instant,
}

impl Follower {
    /// Also returns the snapshots to show at first.
    pub(super) async fn start(
        client: &Client,
        mut choose: Chooser,
    ) -> Result<(Self, Vec<Snapshot>)> {
        let started = Instant::now();
        let shown = choose(Ok(client.snapshots().await?)).unwrap_or_default();
        Ok((Self { choose, shown: shown.clone(), next_listing: after_pause(started) }, shown))
    }

    /// The snapshots to show, if it was time to ask and they have changed.
    pub(super) async fn changed(&mut self, client: &Client) -> Option<&[Snapshot]> {
        let started = Instant::now();
        if started < self.next_listing {
            return None;
        }
        let chosen = (self.choose)(client.snapshots().await.map_err(Into::into));
        self.next_listing = after_pause(started);
        self.shown = chosen.filter(|chosen| *chosen != self.shown)?;
        Some(&self.shown)
    }
}

fn after_pause(started: Instant) -> Instant {
    Instant::now() + (started.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}
