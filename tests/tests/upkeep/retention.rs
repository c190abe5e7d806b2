//! What the core itself sees to, whatever a client asks and whatever the clock says.

use sealstore_client::{Description, Error, JobState, Rule, Selector, UpkeepTask};
use sealstore_proto::internal::{HostFailure, HostReply, host_reply::Reply, host_request::Call};
use sealstore_tests::{Site, boundary::Tap, restored};

const DAY: i64 = 24 * 3600;

#[tokio::test]
async fn rules_that_judged_an_old_listing_cannot_take_the_last_good_snapshot() {
    let site = Site::default();
    let running = site.start().await;
    let (client, mut ids) = (running.tenant("web").await, Vec::new());
    for is_incomplete in [false, false, true, true] {
        let description = Description::new("db").incomplete(is_incomplete);
        ids.push(client.backup(description, &b"content"[..]).await.unwrap().id);
    }
    for doomed in [&ids[1..2], &ids[..3], &ids[3..]] {
        assert!(matches!(client.expire(doomed).await, Err(Error::Conflict)));
    }
    client.expire(&[ids[0], ids[2]]).await.unwrap();
    // A person may still forget any.
    client.forget(&[ids[1], ids[3]]).await.unwrap();
    assert_eq!(client.snapshots().await.unwrap(), []);
    running.stop().await;
}

#[tokio::test]
async fn the_order_of_arrival_outlasts_a_store_that_gives_up_its_time() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let (owner, client, mut made) =
        (running.owner().await, running.tenant("web").await, Vec::new());
    for day in [400, 0, 2, 3] {
        tap.set_clock(day * DAY);
        made.push(client.backup("db", &b"content"[..]).await.unwrap());
    }
    assert!(made[3].time < made[0].time);
    assert_eq!(client.snapshots().await.unwrap(), made);
    let status = client.status().await.unwrap();
    assert_eq!(status.tenants[0].health.state, JobState::Ok);
    assert!(status.clock_skew.is_some_and(|skew| skew.is_ahead));

    owner.edit_policy(|policy| policy.set_retention("web", &[Rule::Daily(2)])).await.unwrap();
    owner.client().await.unwrap().gc().await.unwrap();
    assert_eq!(client.snapshots().await.unwrap(), made[2..]);
    running.stop().await;
}

#[tokio::test]
async fn a_program_can_say_whether_it_means_a_name_or_an_id() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let first = client.backup("first", &b"first"[..]).await.unwrap();
    let word = first.id.to_string();
    let shadow = client.backup(&*word, &b"shadow"[..]).await.unwrap();
    assert!(matches!(restored(&client, &*word).await, Err(Error::AmbiguousSnapshot)));
    assert!(matches!(restored(&client, &word[..7]).await, Err(Error::SnapshotNotFound)));
    assert_eq!(restored(&client, first.id).await.unwrap(), b"first");
    assert_eq!(restored(&client, Selector::named(&word)).await.unwrap(), b"shadow");
    let listed = client.snapshots().await.unwrap();
    assert_eq!(Selector::from(first.id).among(&listed).unwrap(), &first);
    assert_eq!(Selector::named(&word).among(&listed).unwrap(), &shadow);
    running.stop().await;
}

#[tokio::test]
async fn failed_upkeep_outlasts_a_restart_until_it_is_made_good() {
    let (site, tap) = (Site::default(), Tap::deaf());
    let running = site.start_with(tap.install(site.options())).await;
    let client = running.owner().await.client().await.unwrap();
    client.backup("db", &b"content"[..]).await.unwrap();
    tap.tamper(Some(Box::new(|call, reply| {
        if matches!(call, Call::List(_)) {
            let failure = HostFailure::Io.into();
            *reply =
                prost::Message::encode_to_vec(&HostReply { reply: Some(Reply::Failure(failure)) });
        }
    })));
    assert!(client.gc().await.is_err());
    tap.tamper(None);
    running.stop().await;

    for expected in [vec![(UpkeepTask::Gc, true)], vec![]] {
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        let runs = client.status().await.unwrap().upkeep;
        assert_eq!(Vec::from_iter(runs.iter().map(|it| (it.task, it.error.is_some()))), expected);
        client.gc().await.unwrap();
        running.stop().await;
    }
}
