//! Listing and forgetting snapshots.

use std::time::{Duration, UNIX_EPOCH};

use prost_types::Timestamp;
use sealstore_backups::v1::{ListRequest, ListResponse};
use sealstore_client::Description;
use tonic::Code;

use crate::support::*;

async fn import(site: &Site, name: &str, seconds: u64, tags: &[&str]) -> String {
    let description = Description::new(name).time(UNIX_EPOCH + Duration::from_secs(seconds));
    let description = description.tags(tags.iter().map(|&tag| tag.into()).collect());
    site.client.backup(description, &b"content"[..]).await.unwrap().id.to_string()
}

fn ids(page: &ListResponse) -> Vec<String> {
    page.snapshots.iter().map(|snapshot| snapshot.id.clone()).collect()
}

/// Snapshots that arrive out of order, several to a second. Returns their ids, oldest first.
async fn history(site: &Site) -> Vec<String> {
    for seconds in [5, 5, 9, 1, 5, 5, 9, 5, 2, 5, 9] {
        import(site, "db", seconds, &[]).await;
    }
    site.client.snapshots().await.unwrap().iter().map(|it| it.id.to_string()).collect()
}

#[tokio::test]
async fn pages_of_any_size_give_each_snapshot_once_and_in_order() {
    let site = Site::new().await;
    let (stub, mut expected) = (site.stub().await, history(&site).await);
    for newest_first in [false, true] {
        for page_size in [0, 1, 2, 4, 11, u32::MAX] {
            let (mut request, mut seen) =
                (ListRequest { newest_first, page_size, ..Default::default() }, Vec::new());
            while seen.len() < expected.len() {
                let page = list(&stub, request.clone()).await.unwrap();
                assert!(!page.snapshots.is_empty());
                seen.extend(ids(&page));
                request.page_token = page.next_page_token;
            }
            assert_eq!((&seen, &*request.page_token), (&expected, ""), "{page_size}");
        }
        expected.reverse();
    }
}

#[tokio::test]
async fn newest_first_misses_no_import_between_backups_whatever_its_date() {
    let site = Site::new().await;
    let stub = site.stub().await;
    for seconds in [7, 4_000_000_000, 3] {
        import(&site, "db", seconds, &[]).await;
        upload(&stub, "db", b"first").await;
        upload(&stub, "db", b"second").await;
    }
    import(&site, "db", 5, &[]).await;
    // A rewritten snapshot arrives last, but keeps the place of its original.
    for rewritten in [&[][..], &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], &[9, 7, 5, 3]] {
        let snapshots = site.client.snapshots().await.unwrap();
        for &place in rewritten {
            let description = Description::replacing(snapshots[place].id);
            site.client.backup(description, &b"less"[..]).await.unwrap();
        }
        let snapshots = site.client.snapshots().await.unwrap();
        let expected = Vec::from_iter(snapshots.iter().rev().map(|it| it.id.to_string()));
        for page_size in 1..5 {
            let mut request = ListRequest { newest_first: true, page_size, ..Default::default() };
            for expected in expected.chunks(page_size as usize) {
                let page = list(&stub, request.clone()).await.unwrap();
                assert_eq!(ids(&page), expected, "{page_size} after rewriting {rewritten:?}");
                request.page_token = page.next_page_token;
            }
            assert_eq!(request.page_token, "");
        }
    }
}

#[tokio::test]
async fn paging_goes_on_while_snapshots_come_and_go() {
    let site = Site::new().await;
    let mut expected = history(&site).await;
    let (mut request, mut seen) = (ListRequest { page_size: 3, ..Default::default() }, Vec::new());
    for round in 0.. {
        // A token needs nothing of the service that gave it.
        let stub = site.stub().await;
        let page = list(&stub, request.clone()).await.unwrap();
        seen.extend(ids(&page));
        forget(&stub, ids(&page)).await.unwrap();
        if round == 0 {
            forget(&stub, vec![expected.remove(3)]).await.unwrap();
            expected.push(upload(&stub, "new", b"content").await.snapshot.unwrap().id);
        }
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    assert_eq!(seen, expected);
}

#[tokio::test]
async fn a_page_of_long_descriptions_fits_in_a_message() {
    let site = Site::new().await;
    let tags: Vec<_> = (0..64).map(|index| format!("{index:255}")).collect();
    for _ in 0..120 {
        let description = Description::new("n".repeat(4096)).tags(tags.clone());
        site.client.backup(description, &b"content"[..]).await.unwrap();
    }
    let stub = site.stub().await;
    let first = list(&stub, ListRequest::default()).await.unwrap();
    let second = ListRequest { page_token: first.next_page_token, ..Default::default() };
    let counts = (first.snapshots.len(), list(&stub, second).await.unwrap().snapshots.len());
    assert!(counts.0 < 120 && counts.0 + counts.1 == 120, "{counts:?}");
}

#[tokio::test]
async fn filters_narrow_a_listing_and_are_tied_to_its_tokens() {
    let site = Site::new().await;
    let stub = site.stub().await;
    let a = import(&site, "db", 10, &["daily"]).await;
    let b = import(&site, "db", 20, &["daily", "weekly"]).await;
    let c = import(&site, "db2", 30, &["weekly"]).await;
    let (all, at) = (ListRequest::default, |seconds| Some(Timestamp { seconds, nanos: 0 }));
    for (request, expected) in [
        (ListRequest { name: "db".into(), ..all() }, vec![&*a, &*b]),
        (ListRequest { name: "d".into(), ..all() }, vec![]),
        (ListRequest { tags: vec!["weekly".into(), "daily".into()], ..all() }, vec![&*b]),
        (ListRequest { since: at(20), ..all() }, vec![&*b, &*c]),
        (ListRequest { before: at(20), ..all() }, vec![&*a]),
    ] {
        assert_eq!(ids(&list(&stub, request).await.unwrap()), expected);
    }
    let token = list(&stub, ListRequest { page_size: 1, ..all() }).await.unwrap().next_page_token;
    let with = |token: &str| ListRequest { page_token: token.into(), ..all() };
    assert_eq!(ids(&list(&stub, with(&token)).await.unwrap()), [b, c]);
    for request in [
        with("nonsense"),
        with("aéééééééééééé"),
        with(&token[..token.len() - 2]),
        ListRequest { name: "db".into(), ..with(&token) },
        ListRequest { newest_first: true, ..with(&token) },
    ] {
        assert_fails(list(&stub, request).await, Code::InvalidArgument, "page_token");
    }
}

#[tokio::test]
async fn forget_takes_all_of_its_ids_or_none() {
    let site = Site::new().await;
    let stub = site.stub().await;
    let (plain, pinned) = (import(&site, "db", 1, &[]).await, import(&site, "db", 2, &[]).await);
    site.client.pin(&[pinned.parse().unwrap()]).await.unwrap();
    for (other, code, advice) in [
        (
            pinned.clone(),
            Code::FailedPrecondition,
            &*format!("none was forgotten: these are pinned: {pinned};"),
        ),
        ("0".repeat(32), Code::NotFound, &format!("already: {:032};", 0)),
        ("db".into(), Code::InvalidArgument, "'db' is no id"),
        ("\x1b".repeat(100_000), Code::InvalidArgument, "32 hex digits"),
    ] {
        assert_fails(forget(&stub, vec![plain.clone(), other]).await, code, advice);
    }
    for count in [0, 4097] {
        assert_fails(
            forget(&stub, vec![plain.clone(); count]).await,
            Code::InvalidArgument,
            "4,096",
        );
    }
    forget(&stub, vec![plain.clone(); 4096]).await.unwrap();
    let again = forget(&stub, vec![plain.clone(); 2]).await;
    assert_fails(again, Code::NotFound, &format!("already: {plain};"));
    let unknown = forget(&stub, (0..4096).map(|id| format!("{id:032}")).collect()).await;
    assert_fails(unknown, Code::NotFound, "09, and 4086 more;");
    let listed = list(&stub, ListRequest::default()).await.unwrap();
    assert!(ids(&listed) == [pinned] && listed.snapshots[0].pinned);
    let forgotten =
        list(&stub, ListRequest { forgotten: true, ..Default::default() }).await.unwrap();
    assert!(ids(&forgotten) == [plain] && forgotten.snapshots[0].undo_until.is_some());
}
