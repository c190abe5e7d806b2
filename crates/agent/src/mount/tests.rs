//! The view of many snapshots, without the kernel.

use std::time::{Duration, Instant};

use sealstore_client::{Client, EmbeddedOptions, Owner, Snapshot, StoreSetup};

use super::follower::Chooser;
use super::inodes::TOP;
use super::view::InodeView;
use crate::{Backup, Kind, Source};

async fn store() -> (tempfile::TempDir, Client) {
    let dir = tempfile::tempdir().unwrap();
    let options = EmbeddedOptions::new(dir.path().join("store"), dir.path().join("home"));
    let owner = Owner::embedded(options.create(true)).await.unwrap();
    owner.init(StoreSetup::default()).await.unwrap();
    (dir, owner.client().await.unwrap())
}

async fn save(client: &Client, name: &str, tags: &[&str], content: &'static str) -> Snapshot {
    let backup = Backup::new(name).tags(tags.iter().map(|&tag| tag.into()).collect());
    backup.run(client, Source::reader(content.as_bytes())).await.unwrap().snapshot
}

async fn follow(client: &Client, choose: Chooser) -> InodeView {
    InodeView::following(client.clone(), choose).await.unwrap()
}

/// Finds the inode at `path` as the kernel would, following links.
async fn resolve(view: &mut InodeView, path: &str) -> Option<u64> {
    let mut names: Vec<String> = path.rsplit('/').map(String::from).collect();
    let mut inodes = vec![TOP];
    while let Some(name) = names.pop() {
        if name == ".." {
            inodes.pop();
            continue;
        }
        let inode = view.lookup(*inodes.last()?, name.as_bytes()).await.unwrap()?;
        match view.entry(inode).await.unwrap().kind {
            Kind::Symlink(to) => {
                names.extend(str::from_utf8(&to).unwrap().rsplit('/').map(String::from));
            }
            _ => inodes.push(inode),
        }
    }
    inodes.pop()
}

async fn read(view: &mut InodeView, path: &str) -> Option<String> {
    let inode = resolve(view, path).await?;
    Some(String::from_utf8(view.read(inode, 0, 100).await.unwrap().to_vec()).unwrap())
}

async fn names_from(view: &mut InodeView, directory: u64, start: u64) -> Vec<String> {
    let (mut positions, mut names) =
        (start..view.listing(directory).await.unwrap().end, Vec::new());
    while let Some(child) = view.take_child(directory, &mut positions).await.unwrap() {
        names.push(child.entry.path.to_string());
    }
    names
}

#[tokio::test]
async fn latest_follows_what_is_saved_and_forgotten() {
    let (_dir, client) = store().await;
    let mut view = follow(&client, Box::new(Result::ok)).await;
    assert_eq!(names_from(&mut view, TOP, 0).await, ["names", "tags"]);

    save(&client, "db", &["daily"], "one").await;
    view.list_again_at(Instant::now());
    let first = resolve(&mut view, "latest/db").await.unwrap();
    let link = view.lookup(TOP, b"latest").await.unwrap();

    let second = save(&client, "db", &[], "two").await;
    let web = save(&client, "web", &[], "three").await;
    view.list_again_at(Instant::now() + Duration::from_secs(3600));
    assert_eq!(read(&mut view, "latest/db").await.unwrap(), "one");
    view.list_again_at(Instant::now());
    assert_eq!(read(&mut view, "latest/web").await.unwrap(), "three");
    assert_ne!(view.lookup(TOP, b"latest").await.unwrap(), link);
    assert_eq!(read(&mut view, "names/db/latest/db").await.unwrap(), "two");
    assert_eq!(resolve(&mut view, "tags/daily/latest/db").await, Some(first));

    client.forget(&[second.id, web.id]).await.unwrap();
    view.list_again_at(Instant::now());
    assert_eq!(resolve(&mut view, "latest/db").await, Some(first));
    assert_eq!(resolve(&mut view, "names/web").await, None);
    assert_eq!(names_from(&mut view, TOP, 0).await.len(), 4);
}

#[tokio::test]
async fn a_listing_that_is_under_way_skips_and_repeats_nothing() {
    let (_dir, client) = store().await;
    let first = save(&client, "a", &[], "a").await;
    save(&client, "b", &[], "b").await;
    let mut view = follow(&client, Box::new(Result::ok)).await;
    let mut positions = view.listing(TOP).await.unwrap();
    for _ in ["latest", "names", "tags", "a"] {
        view.take_child(TOP, &mut positions).await.unwrap().unwrap();
    }
    client.forget(&[first.id]).await.unwrap();
    save(&client, "c", &[], "c").await;
    view.list_again_at(Instant::now());
    let rest = names_from(&mut view, TOP, positions.start).await;
    assert_eq!(Vec::from_iter(rest.iter().map(|name| &name[name.len() - 2..])), ["_b", "_c"]);
}

#[tokio::test]
async fn only_what_is_chosen_shows_and_like_names_stay_apart() {
    let (_dir, client) = store().await;
    let choose = |all: crate::Result<Vec<Snapshot>>| {
        Some(all.ok()?.into_iter().filter(|it| it.name != "hidden").collect())
    };
    let mut view = follow(&client, Box::new(choose)).await;
    for name in ["a_b", "a/b", "latest", "host:/etc", "hidden"] {
        save(&client, name, &[], name).await;
    }
    view.list_again_at(Instant::now());
    assert_eq!(read(&mut view, "latest/host:_etc").await.unwrap(), "host:/etc");
    let names = resolve(&mut view, "names").await.unwrap();
    let names = names_from(&mut view, names, 0).await;
    assert_eq!(names[1..], ["a_b", "host:_etc", "latest"]);
    assert_eq!(read(&mut view, "names/a_b/latest/a_b").await.unwrap(), "a_b");
    assert_eq!(read(&mut view, &format!("names/{}/latest/a_b", names[0])).await.unwrap(), "a/b");
}
