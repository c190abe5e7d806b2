//! How much of the campaign is run.

use std::{
    env,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    thread,
};

use sealstore_client::Privacy;
use sealstore_tests::{disk::Operation, privacy::schemes};

use super::campaign::Campaign;

/// Runs workloads until `goal` power cuts have been tried, and prints the counts. Of the power
/// cuts, kills and failures that each offers, it takes one in so many.
fn run(
    goal: usize,
    [cuts, kills, failures]: [usize; 3],
    privacy: impl Fn(u64) -> Option<Privacy> + Sync,
) {
    let first = env::var("SEALSTORE_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (seeds, planned) = (AtomicU64::new(first), AtomicUsize::new(0));
    let work = async || {
        let mut counts = Vec::new();
        while planned.load(SeqCst) < goal {
            let seed = seeds.fetch_add(1, SeqCst);
            let mut campaign = Campaign::record(seed, privacy(seed), None).await.unwrap();
            planned.fetch_add(campaign.moments() / cuts, SeqCst);
            let failed = campaign.failures(failures).await.unwrap();
            let killed = campaign.kills(kills).await.unwrap();
            let cut = campaign.power_cuts(cuts).await.unwrap();
            println!("seed {seed}: {cut} power cuts, {killed} kills, {failed} failures");
            counts.push([cut, killed, failed]);
        }
        counts
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let counts = thread::scope(|scope| {
        let threads = [(); 2].map(|()| scope.spawn(|| runtime().block_on(work())));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    let [cuts, kills, failures] = [0, 1, 2].map(|at| counts.iter().map(|it| it[at]).sum::<usize>());
    assert!(cuts >= goal && kills > 0 && failures > 0);
    println!(
        "{cuts} power cuts, and {} more after {kills} kills and {failures} failed operations; \
         nothing lost",
        kills + failures
    );
}

#[test]
fn a_share_of_all_crash_points_loses_nothing() {
    run(150, [9, 41, 23], |_| None);
}

#[tokio::test]
async fn a_share_of_them_loses_nothing_under_any_privacy_scheme() {
    for (seed, privacy) in (0..).zip(schemes(0)) {
        let mut campaign = Campaign::record(seed, Some(privacy), None).await.unwrap();
        let failed = campaign.failures(131).await.unwrap();
        let (killed, cut) = (campaign.kills(211).await, campaign.power_cuts(61).await);
        assert!(killed.unwrap() > 0 && cut.unwrap() > 0, "{privacy:?}, {failed} failures");
    }
}

#[test]
#[ignore = "takes minutes; tests/crash-campaign runs it"]
fn the_whole_campaign_loses_nothing() {
    run(5000, [1, 17, 11], |_| None);
    run(2000, [3, 17, 11], |seed| Some(schemes(seed / 5)[seed as usize % 5]));
}

#[tokio::test]
async fn the_campaign_finds_a_disk_that_ignores_syncs() {
    for sync in [Operation::SyncFile, Operation::SyncFolder] {
        let mut campaign = Campaign::record(0, None, Some(sync)).await.unwrap();
        let loss = campaign.power_cuts(1).await.unwrap_err();
        println!("without {sync:?}: {loss}");
    }
}
