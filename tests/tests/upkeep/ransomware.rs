//! A stolen identity, or the host, cannot make good snapshots go away.

use std::time::{Duration, SystemTime};

use sealstore_client::{Client, Description, Error, Grant, Owner, Right, Rule};
use sealstore_proto::v1::{self, ErrorCode, upkeep::Task};
use sealstore_tests::{Site, boundary::Tap, data::random};

use super::{COLLECT, History, MUCH_LATER, assert_restores, container_bytes, history, ids};

const DAY: Duration = Duration::from_secs(24 * 3600);

fn collect(tap: &Tap, days: i64) {
    assert!(!tap.step_upkeep(Some(COLLECT), days).unwrap());
    tap.tend_to_the_end().unwrap();
}

/// The owner, acting for a tenant.
async fn acting_for(site: &Site, url: &str, tenant: &str) -> Client {
    let options = sealstore_tests::Running::options().tenant(tenant);
    Owner::connect(url, site.key.clone(), options).await.unwrap().client().await.unwrap()
}

async fn a_week_of_backups(client: &Client) -> History {
    let mut week = Vec::new();
    for days in (1..=7).rev() {
        let (data, time) = (random(days.into(), 50_000), SystemTime::now() - DAY * days);
        week.push((
            client.backup(Description::new("data").time(time), &data[..]).await.unwrap(),
            data,
        ));
    }
    week
}

#[tokio::test]
async fn a_forget_can_be_undone_for_fourteen_days() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.tenant("web").await;
    let all = history(&client, 3, 200_000, 20_000).await;
    client.forget(&ids(&all)).await.unwrap();
    let forgotten = client.forgotten_snapshots().await.unwrap();
    let left = forgotten[0].undo_until.unwrap().duration_since(all[0].0.time).unwrap();
    assert!(forgotten.len() == 3 && (DAY * 14..DAY * 15).contains(&left));
    assert!(matches!(client.download("data").await, Err(Error::SnapshotNotFound)));

    for (now, gives_up_lost) in [(true, false), (false, true)] {
        let task = Task::Collect(v1::Collect { now, gives_up_lost, max_waste_percent: None });
        assert_eq!(tap.step_upkeep(Some(task), 0), Err(ErrorCode::MissingRight));
    }
    let owner = running.owner().await;
    let cron = owner.new_identities(&[(None, &[Right::Maintain])]).await.unwrap().remove(0);
    let grant = Grant::new(cron.public_key(), None, &[Right::Maintain], "");
    owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    let cron = running.connect(&cron).await;
    assert!(matches!(cron.gc().now(true).await, Err(Error::MissingRight)));
    assert!(matches!(cron.gc().give_up_lost(true).await, Err(Error::MissingRight)));
    assert_eq!(cron.gc().await.unwrap().held_snapshots, 3);
    cron.optimize().await.unwrap();
    collect(&tap, 13);

    client.unforget(&ids(&all[1..])).await.unwrap();
    assert!(matches!(client.unforget(&ids(&all)).await, Err(Error::SnapshotNotFound)));
    assert_eq!(client.stats().await.unwrap().snapshots, 2);
    collect(&tap, MUCH_LATER);
    assert!(matches!(client.unforget(&ids(&all[..1])).await, Err(Error::SnapshotNotFound)));
    assert_restores(&client, &all[1..]).await;
    running.stop().await;
}

#[tokio::test]
async fn a_flood_of_junk_pushes_out_no_earlier_day() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let owner = running.owner().await;
    let agent = running.connect(&owner.add_tenant("web", &[Right::Write]).await.unwrap()).await;
    let web = acting_for(&site, &running.url, "web").await;
    let week = a_week_of_backups(&web).await;
    owner.edit_policy(|policy| policy.set_retention("web", &[Rule::Daily(9)])).await.unwrap();

    assert!(matches!(agent.forget(&ids(&week)).await, Err(Error::MissingRight)));
    let backdated = Description::new("data").time(week[0].0.time);
    assert!(matches!(agent.backup(backdated, &b"junk"[..]).await, Err(Error::MissingRight)));
    for seed in 0..200 {
        agent.backup("data", &random(seed + 100, 5000)[..]).await.unwrap();
    }
    let rehearsed = web.gc().now(true).dry_run(true).await.unwrap();
    let report = web.gc().now(true).await.unwrap();
    // Midnight may have come in between, which keeps one more.
    assert!((198..200).contains(&report.forgotten_snapshots), "{report:?}");
    assert_eq!(
        (rehearsed.purged_snapshots, rehearsed.dropped_chunks),
        (report.purged_snapshots, report.dropped_chunks)
    );
    assert_restores(&web, &week).await;
    assert!(container_bytes(&site) < 7 * (50_000 + 16_000) + 30_000);
    running.stop().await;
}

#[tokio::test]
async fn freezing_saves_what_a_flood_has_pushed_out() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let (owner, agent) = (running.owner().await, running.tenant("web").await);
    let web = acting_for(&site, &running.url, "web").await;
    let week = a_week_of_backups(&web).await;
    owner.edit_policy(|policy| policy.set_retention("web", &[Rule::Last(7)])).await.unwrap();
    for seed in 0..50 {
        agent.backup("data", &random(seed + 100, 5000)[..]).await.unwrap();
    }
    collect(&tap, 0);
    assert_eq!(web.forgotten_snapshots().await.unwrap().len(), 50);

    let freeze = |policy: &mut sealstore_client::Policy| {
        policy.set_frozen("web", true).and_then(|()| policy.revoke_all("web"))
    };
    owner.edit_policy(freeze).await.unwrap();
    assert!(matches!(agent.backup("data", &b"junk"[..]).await, Err(Error::UnknownIdentity)));
    collect(&tap, 400);
    assert_eq!(web.gc().now(true).await.unwrap().held_snapshots, 50);
    web.unforget(&ids(&week)).await.unwrap();
    collect(&tap, 400);
    assert_restores(&web, &week).await;

    owner.edit_policy(|policy| policy.set_frozen("web", false)).await.unwrap();
    assert_eq!(web.gc().await.unwrap().forgotten_snapshots, 7);
    running.stop().await;
}
