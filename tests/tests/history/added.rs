//! The bytes that a snapshot adds for its tenant.

use sealstore_client::{Client, Privacy, Right, Scheme};
use sealstore_tests::{
    Site,
    data::{MIB, edited, random},
};

use super::{both_modes, with_rights};

async fn added(client: &Client, name: &str, content: &[u8]) -> u64 {
    client.backup(name, content).await.unwrap().added.unwrap()
}

#[tokio::test]
async fn it_goes_by_the_tenants_own_data_alone() {
    for site in both_modes() {
        let running = site.start().await;
        let first = random(1, 4 * MIB);
        let (second, twice) = (edited(1, &first, MIB), random(2, MIB).repeat(2));
        let mut figures = Vec::new();
        // The second tenant sends nothing that the store does not have.
        for client in [running.tenant("one").await, running.tenant("two").await] {
            let mut own = Vec::new();
            let history =
                [("a", &first), ("a", &first), ("a", &second), ("b", &twice), ("c", &first)];
            for (name, content) in history {
                own.push(added(&client, name, content).await);
            }
            let listing = client.snapshots().await.unwrap();
            assert_eq!(listing.iter().flat_map(|it| it.added).collect::<Vec<_>>(), own);
            figures.push(own);
        }
        assert_eq!(figures[0], figures[1]);
        let [new, same, changed, repeated, renamed] = figures[0][..] else { panic!() };
        assert_eq!((new, same, renamed), (4 * MIB as u64, 0, 0));
        assert!((1..MIB as u64 / 2).contains(&changed), "{changed}");
        assert!((MIB as u64..MIB as u64 * 5 / 4).contains(&repeated), "{repeated}");
        running.stop().await;
    }
}

/// Reading an earlier snapshot to compare with would show the host that the two belong together.
#[tokio::test]
async fn under_a_privacy_scheme_it_is_what_was_sent() {
    let mut site = Site::in_memory();
    site.privacy = Privacy::from(Scheme::PerTenant);
    let running = site.start().await;
    let (client, content) = (running.tenant("web").await, random(1, MIB));
    for _ in 0..2 {
        assert_eq!(added(&client, "a", &content).await, MIB as u64);
    }
    running.stop().await;
}

#[tokio::test]
async fn a_copy_adds_nothing_unless_it_resumes_a_backup() {
    let site = Site::in_memory();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let mut interrupted = client.upload().await.unwrap();
    interrupted.chunk(&random(1, 5000)).await.unwrap();
    let mut source = (interrupted.checkpoint().await.unwrap(), 5000);
    for (seed, expected) in [(2, 5300), (3, 300)] {
        let mut upload = client.upload().await.unwrap();
        upload.copy(source.0, 0..source.1).await.unwrap();
        upload.chunk(&random(seed, 300)).await.unwrap();
        let made = upload.commit("db").await.unwrap();
        assert_eq!(made.added, Some(expected));
        source = (made.id, made.size);
    }
    running.stop().await;
}

#[tokio::test]
async fn an_identity_that_may_not_read_cannot_test_guesses_with_it() {
    let site = Site::in_memory();
    let running = site.start().await;
    let reader = running.tenant("web").await;
    let blind = with_rights(&running, &[Right::Write, Right::Delete]).await;
    assert_eq!(blind.backup("db", &b"guess"[..]).await.unwrap().added, None);
    assert_eq!(blind.snapshots().await.unwrap()[0].added, None);
    assert_eq!(reader.snapshots().await.unwrap()[0].added, Some(5));
    running.stop().await;
}

#[tokio::test]
async fn a_small_backup_is_compared_with_many_chunks() {
    let site = Site::in_memory();
    let running = site.start().await;
    let client = running.tenant("web").await;
    for (seeds, expected) in [(0..3000, 300_000), (2999..3000, 0)] {
        let mut upload = client.upload().await.unwrap();
        for seed in seeds {
            upload.chunk(&random(seed, 100)).await.unwrap();
        }
        assert_eq!(upload.commit("db").await.unwrap().added, Some(expected));
    }
    running.stop().await;
}
