//! Snapshots that no honest backup makes.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use sealstore_client::{Client, Description, EmbeddedOptions};

use crate::entry::HardLink;
use crate::manifest::ManifestWriter;
use crate::{Archive, Entry, Error, Extract, Kind, Report, Result, TreePath};

/// A store, a target and, beside it, a directory with one file that must stay as it is.
struct Scene {
    dir: tempfile::TempDir,
    client: Client,
}

impl Scene {
    async fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let options = EmbeddedOptions::new(dir.path().join("store"), dir.path().join("home"));
        let client = Client::embedded(options.create(true)).await.unwrap();
        fs::create_dir(dir.path().join("outside")).unwrap();
        fs::write(dir.path().join("outside/f"), "precious").unwrap();
        Self { dir, client }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    async fn restore(&self, entries: &[Entry]) -> Result<Report> {
        let mut upload = self.client.upload().await.unwrap();
        upload.chunk(b"evil").await.unwrap();
        let mut manifest = ManifestWriter::new();
        entries.iter().for_each(|entry| manifest.push(entry).unwrap());
        for node in manifest.finish().unwrap() {
            upload.chunk(&node.unwrap()).await.unwrap();
        }
        let description = Description::new("crafted").manifest_size(upload.appended() - 4);
        let snapshot = upload.commit(description).await.unwrap();

        let look = || {
            let [dir, file] = ["outside", "outside/f"].map(|p| fs::metadata(self.path(p)).unwrap());
            let beside = fs::read_dir(self.dir.path()).unwrap().map(|e| e.unwrap().file_name());
            let others = beside.filter(|name| name != "target").count();
            (others, [dir, file].map(|m| (m.mode(), m.nlink(), m.len(), m.ctime(), m.ctime_nsec())))
        };
        let before = look();
        let mut archive = Archive::open(&self.client, snapshot.id).await.unwrap();
        let report = archive.restore(self.path("target"), &Extract::new()).await;
        assert_eq!(look(), before);
        assert_eq!(fs::read(self.path("outside/f")).unwrap(), b"precious");
        report
    }
}

fn entry(path: &str, kind: Kind) -> Entry {
    let size = if kind == Kind::File { 4 } else { 0 };
    let uid = rustix::process::geteuid().as_raw();
    let gid = rustix::process::getegid().as_raw();
    Entry { size, uid, gid, ..Entry::new(TreePath::unchecked(path.as_bytes()), kind, 0o777) }
}

fn linked(path: &str, kind: Kind, first: &str) -> Entry {
    let link = Some(HardLink { first: TreePath::unchecked(first.as_bytes()), names: 2 });
    Entry { link, ..entry(path, kind) }
}

fn symlink(target: &str) -> Kind {
    Kind::Symlink(target.into())
}

#[tokio::test]
async fn a_file_under_a_symlink_is_skipped() {
    let scene = Scene::new().await;
    let entries =
        [entry("d", symlink("../outside")), entry("d/f", Kind::File), entry("e", Kind::File)];
    let report = scene.restore(&entries).await.unwrap();
    assert_eq!((report.totals.failures, report.problems[0].path.to_str()), (1, Some("d/f")));
    assert_eq!(fs::read(scene.path("target/e")).unwrap(), b"evil");
}

#[tokio::test]
async fn climbing_absolute_and_repeated_names_are_refused() {
    let scene = Scene::new().await;
    let absolute = scene.path("outside/f");
    let cases = [
        vec![entry("../outside/f", Kind::File)],
        vec![entry("a", Kind::Directory), entry("a/../../outside/f", Kind::File)],
        vec![entry(absolute.to_str().unwrap(), Kind::File)],
        vec![entry("d", symlink("../outside")), entry("d", Kind::Directory)],
        vec![linked("f", Kind::File, "../outside/f")],
        vec![entry("", symlink("outside"))],
        vec![Entry { size: 5, ..entry("past-the-content", Kind::File) }],
    ];
    for entries in cases {
        assert!(matches!(scene.restore(&entries).await, Err(Error::Malformed)), "{entries:?}");
    }
}

#[tokio::test]
async fn a_hard_link_reaches_only_what_the_restore_made() {
    let scene = Scene::new().await;
    let entries = [
        entry("d", symlink("../outside")),
        linked("e", symlink("../outside/f"), "e"),
        linked("through-d", Kind::File, "d/f"),
        linked("to-e", Kind::File, "e"),
    ];
    scene.restore(&entries).await.unwrap();
    assert_eq!(fs::read(scene.path("target/through-d")).unwrap(), b"evil");
    assert!(scene.path("target/to-e").is_symlink());
}

#[tokio::test]
async fn a_file_whose_owner_cannot_be_set_is_not_setuid() {
    let scene = Scene::new().await;
    let program = Entry { uid: u32::MAX, gid: u32::MAX, mode: 0o6755, ..entry("x", Kind::File) };
    scene.restore(&[program]).await.unwrap();
    assert_eq!(fs::metadata(scene.path("target/x")).unwrap().mode() & 0o7777, 0o755);
}

#[tokio::test]
async fn a_target_in_use_keeps_its_own_mode() {
    let scene = Scene::new().await;
    fs::create_dir_all(scene.path("target/mine")).unwrap();
    fs::set_permissions(scene.path("target"), fs::Permissions::from_mode(0o700)).unwrap();
    scene.restore(&[entry("", Kind::Directory)]).await.unwrap();
    assert_eq!(fs::metadata(scene.path("target")).unwrap().mode() & 0o7777, 0o700);
}
