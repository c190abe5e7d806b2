//! Tags, pins and the policy's rules for them.

use std::fs;

use sealstore_client::{Client, Description, Error, NamedRetention, Policy, Right, Rule, TagEdit};
use sealstore_tests::{Site, restored};

use super::{as_owner, back_up, both_modes, listed, purge, tags, with_rights};

#[tokio::test]
async fn edited_tags_and_pins_outlast_a_shorter_log_and_a_lost_catalog() {
    for site in both_modes() {
        let running = site.start().await;
        let identity = running.enrol("web").await;
        let client = running.connect(&identity).await;
        let (one, two) = (back_up(&client, "db", "a b").await, back_up(&client, "db", "c").await);
        let edit = TagEdit::default().adding(tags("c d")).removing(tags("a"));
        client.edit_tags(&[one.id, two.id], &edit).await.unwrap();
        client.edit_tags(&[two.id], &TagEdit::set(tags("e"))).await.unwrap();
        client.pin(&[one.id]).await.unwrap();
        let expected = client.snapshots().await.unwrap();
        let shown: Vec<_> = expected.iter().map(|it| (it.id, it.tags.clone(), it.pinned)).collect();
        assert_eq!(shown, [(one.id, tags("b c d"), true), (two.id, tags("e"), false)]);
        assert_eq!(restored(&client, one.id).await.unwrap(), b"content");

        client.forget(&[back_up(&client, "junk", "").await.id]).await.unwrap();
        purge(&running).await;
        running.stop().await;
        fs::remove_dir_all(site.path("store/index")).unwrap();
        let running = site.start().await;
        let client = running.connect(&identity).await;
        assert_eq!(client.snapshots().await.unwrap(), expected);
        client.edit_tags(&[two.id], &TagEdit::set(Vec::new())).await.unwrap();
        assert_eq!(restored(&client, two.id).await.unwrap(), b"content");
        running.stop().await;
    }
}

#[tokio::test]
async fn an_edit_that_cannot_be_granted_in_full_changes_nothing() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, other) = (running.tenant("web").await, running.tenant("other").await);
    let full = Description::new("db").tags((0..64).map(|it| it.to_string()).collect());
    let full = client.backup(full, &b"content"[..]).await.unwrap().id;
    let (plain, gone) = (back_up(&client, "db", "").await.id, back_up(&client, "db", "").await.id);
    client.forget(&[gone]).await.unwrap();
    let (before, edit) = (client.snapshots().await.unwrap(), TagEdit::default().adding(tags("x")));

    assert!(matches!(client.edit_tags(&[plain, full], &edit).await, Err(Error::TooManyTags)));
    assert!(matches!(client.edit_tags(&[plain, gone], &edit).await, Err(Error::SnapshotNotFound)));
    assert!(matches!(client.pin(&[plain, gone]).await, Err(Error::SnapshotNotFound)));
    assert!(matches!(other.pin(&[plain]).await, Err(Error::SnapshotNotFound)));
    let appender = with_rights(&running, &[Right::Write, Right::Read]).await;
    assert!(matches!(appender.edit_tags(&[plain], &edit).await, Err(Error::MissingRight)));
    assert!(matches!(appender.pin(&[plain]).await, Err(Error::MissingRight)));
    assert!(matches!(appender.unpin(&[plain]).await, Err(Error::MissingRight)));
    assert_eq!(client.snapshots().await.unwrap(), before);
    running.stop().await;
}

#[tokio::test]
async fn nothing_forgets_a_pinned_snapshot_and_only_the_owner_lifts_its_own_pin() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, mut ids) = (running.tenant("web").await, Vec::new());
    for _ in 0..4 {
        ids.push(back_up(&client, "db", "").await.id);
    }
    let owner = as_owner(&site, &running).await;
    owner.pin(&ids[..1]).await.unwrap();
    client.pin(&ids[..2]).await.unwrap();
    assert!(matches!(client.forget(&ids[1..]).await, Err(Error::Pinned)));
    assert!(matches!(client.expire(&ids[1..3]).await, Err(Error::Pinned)));
    assert!(matches!(owner.forget(&ids[..1]).await, Err(Error::Pinned)));
    assert!(matches!(client.unpin(&ids[..2]).await, Err(Error::PinnedByOwner)));
    assert_eq!(listed(&client).await, ids);

    let edit = |policy: &mut Policy| {
        policy.set_retention("web", &[Rule::Last(1)])?;
        policy.remove_tenant("web")
    };
    running.owner().await.edit_policy(edit).await.unwrap();
    purge(&running).await;
    assert_eq!(listed(&owner).await, [ids[0], ids[1], ids[3]]);
    owner.unpin(&ids[..2]).await.unwrap();
    purge(&running).await;
    assert_eq!(listed(&owner).await, [ids[3]]);
    running.stop().await;
}

#[tokio::test]
async fn gc_judges_a_name_by_its_own_rules_and_keeps_tags_under_any() {
    let site = Site::in_memory();
    let running = site.start().await;
    let (client, mut kept) = (running.tenant("web").await, Vec::new());
    let edit = |policy: &mut Policy| policy.set_keep_tags("web", &tags("legal a,b"));
    running.owner().await.edit_policy(edit).await.unwrap();
    for (name, words, is_kept) in [
        ("etc", "legal", true),
        ("etc", "a release", false),
        ("etc", "b a", true),
        ("etc", "", true),
        ("db", "legal", true),
        ("db", "release", true),
        ("db", "", false),
        ("db", "", true),
        ("db", "", true),
        ("mail", "", true),
        ("mail", "", true),
    ] {
        kept.extend(Some(back_up(&client, name, words).await.id).filter(|_| is_kept));
    }
    purge(&running).await;
    assert_eq!(listed(&client).await.len(), 11, "tags alone forget nothing");
    assert!(matches!(client.expire(&kept[..1]).await, Err(Error::Conflict)));

    let db = NamedRetention::new("db", &[Rule::Last(2)], &tags("release"));
    let named = [db, NamedRetention::new("mail", &[], &[])];
    let edit = |policy: &mut Policy| {
        policy.set_retention("web", &[Rule::Last(1)])?;
        policy.set_named_retention("web", &named)
    };
    running.owner().await.edit_policy(edit).await.unwrap();
    purge(&running).await;
    assert_eq!(listed(&client).await, kept);
    running.stop().await;
}

#[tokio::test]
async fn a_list_takes_only_so_many_edits_until_gc_has_restated_it() {
    let site = Site::in_memory();
    let running = site.start().await;
    let long = |number| (0..63).map(|it| format!("{number:3}{it:252}")).collect();
    let with_long_tags = async |client: &Client, count| {
        let mut ids = Vec::new();
        for number in 0..count {
            let description = Description::new("db").tags(long(number));
            ids.push(client.backup(description, &b"content"[..]).await.unwrap().id);
        }
        ids
    };
    // Another tenant's list, which is too long to be restated, must not stand in the way.
    let other = running.owner().await.client().await.unwrap();
    let many = with_long_tags(&other, 800).await;
    other.edit_tags(&many, &TagEdit::set(long(800))).await.unwrap();
    let client = running.tenant("web").await;
    let ids = with_long_tags(&client, 100).await;
    let edits = [TagEdit::default().adding(tags("x")), TagEdit::default().removing(tags("x"))];
    let mut granted = 0;
    while client.edit_tags(&ids, &edits[granted % 2]).await.is_ok() {
        granted += 1;
        assert!(granted <= 10, "16 MiB is the limit");
    }
    assert!(matches!(client.edit_tags(&ids, &edits[granted % 2]).await, Err(Error::TooManyEdits)));
    let before = client.snapshots().await.unwrap();
    running.owner().await.client().await.unwrap().gc().await.unwrap();
    assert_eq!(client.snapshots().await.unwrap(), before);
    client.edit_tags(&ids, &edits[granted % 2]).await.unwrap();
    running.stop().await;
}
