//! A store to back up to, trees to back up, and a way to compare trees that does not use the agent.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::prelude::*;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::thread::CapabilitySet;
use sealstore_agent::{Archive, Backup, Entries, Extract, Report, Saved, Source, TreePath};
use sealstore_client::{Client, EmbeddedOptions, Owner, StoreSetup};

pub(crate) struct Bench {
    pub client: Client,
    /// An empty directory to fill and back up.
    pub source: PathBuf,
    dir: tempfile::TempDir,
}

impl Bench {
    pub(crate) async fn new() -> Self {
        Self::with_setup(StoreSetup::default()).await
    }

    pub(crate) async fn with_setup(setup: StoreSetup) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let options = EmbeddedOptions::new(dir.path().join("store"), dir.path().join("home"));
        let owner = Owner::embedded(options.create(true)).await.unwrap();
        owner.init(setup).await.unwrap();
        let client = owner.client().await.unwrap();
        let source = dir.path().join("source");
        fs::create_dir(&source).unwrap();
        Self { client, source, dir }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Writes a file under the source, with its parents.
    pub(crate) fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.source.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub(crate) fn backup(&self) -> Backup {
        Backup::new("test").cache_dir(self.path("cache"))
    }

    pub(crate) async fn save(&self) -> Saved {
        self.save_with(self.backup()).await
    }

    pub(crate) async fn save_with(&self, backup: Backup) -> Saved {
        // The cache does not trust a file that changed within the file system's last clock tick.
        tokio::time::sleep(Duration::from_millis(30)).await;
        Box::pin(backup.run(&self.client, Source::paths([&self.source]))).await.unwrap()
    }

    pub(crate) async fn open(&self, saved: &Saved) -> Archive {
        Archive::open(&self.client, saved.snapshot.id).await.unwrap()
    }

    /// Restores into `target`, and returns where the source then is.
    pub(crate) async fn restore(&self, saved: &Saved, extract: &Extract) -> (PathBuf, Report) {
        let report = self.open(saved).await.restore(self.path("target"), extract).await.unwrap();
        (self.restored(), report)
    }

    pub(crate) fn restored(&self) -> PathBuf {
        self.path("target").join(TreePath::new(&self.source))
    }

    pub(crate) async fn assert_restores(&self, saved: &Saved) {
        let (restored, report) = self.restore(saved, &Extract::new()).await;
        assert_eq!(report.problems, []);
        assert_same(&self.source, &restored);
    }

    /// The snapshot's paths under the source.
    pub(crate) async fn names(&self, saved: &Saved) -> Vec<String> {
        self.relative(self.open(saved).await.list(&self.source).await.unwrap()).await
    }

    pub(crate) async fn relative(&self, mut entries: Entries<'_>) -> Vec<String> {
        let (prefix, mut names) = (format!("{}/", TreePath::new(&self.source)), Vec::new());
        while let Some(entry) = entries.next().await.unwrap() {
            names.extend(entry.path.to_string().strip_prefix(&prefix).map(String::from));
        }
        names
    }

    pub(crate) async fn cat(&self, saved: &Saved, path: Option<&Path>) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.open(saved).await.cat(path, &mut bytes).await.unwrap();
        bytes
    }

    /// Fills the source with one of everything.
    pub(crate) fn fill(&self) {
        let at = |name: &str| self.source.join(name);
        for name in [&b"bad-\xff"[..], b"bad-\xfe", b"new\nline", b"\x1b[2J", b"-rf", &[b'n'; 255]]
        {
            self.write(OsStr::from_bytes(name), name);
        }
        for (index, len) in [0, 1, 1024, 1025, 65_536, 65_537, 700_000].into_iter().enumerate() {
            self.write(format!("sizes/{len}"), random(index as u64, len));
        }
        (0..150).for_each(|index| drop(self.write(format!("tiny/{index}"), random(index, 40))));
        fs::create_dir(at("empty")).unwrap();
        symlink(OsStr::from_bytes(b"../nowhere\xff\n"), at("dangling")).unwrap();
        symlink("x/".repeat(200), at("long-link")).unwrap();
        rustix::fs::mknodat(CWD, at("fifo"), FileType::Fifo, Mode::from(0o640), 0).unwrap();
        let first = self.write("a/first", random(9, 5000));
        fs::hard_link(&first, at("sizes/second")).unwrap();
        fs::hard_link(&first, at("third")).unwrap();
        fs::hard_link(at("dangling"), at("dangling-too")).unwrap();

        let sparse = File::create(at("sparse")).unwrap();
        for offset in 1..40 {
            sparse.write_all_at(&random(offset, 5000), offset << 17).unwrap();
        }
        sparse.set_len(8 << 20).unwrap();
        File::create(at("only-hole")).unwrap().set_len(1 << 20).unwrap();

        if is_root() {
            let device = rustix::fs::makedev(240, 70_000);
            for (name, kind) in
                [("char", FileType::CharacterDevice), ("block", FileType::BlockDevice)]
            {
                // A container may forbid device nodes even to root.
                let _ = rustix::fs::mknodat(CWD, at(name), kind, Mode::from(0o660), device);
            }
            for name in ["sizes/1", "dangling", "empty", "fifo"] {
                lchown(at(name), Some(1234), Some(60_000)).unwrap();
            }
        }
        set_xattr(&at("sizes/1025"), "user.binary=%", b"\0\n\xff");
        set_xattr(&at("sizes/1025"), "user.empty", b"");
        set_xattr(&at("tiny/7"), "user.long", &random(3, 600));
        set_xattr(&at("a"), "system.posix_acl_default", &acl());
        set_xattr(&at("sizes/65536"), "system.posix_acl_access", &acl());
        for (name, mode) in [("sizes/1", 0o6751), ("empty", 0o1777), ("sizes/1025", 0o400)] {
            chmod(&at(name), mode);
        }
        set_mtime(&at("sizes/0"), -86_400 * 365, 123_456_789);
        set_mtime(&at("sizes/1024"), 10_000_000_000, 999_999_999);
        set_mtime(&at("dangling"), 1, 1);
    }
}

pub(crate) fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Makes file permissions apply to this thread and those that it starts, even when run as root.
pub(crate) fn obey_permissions() {
    let mut sets = rustix::thread::capabilities(None).unwrap();
    sets.effective -= CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
    rustix::thread::set_capabilities(None, sets).unwrap();
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

pub(crate) fn mode(path: &Path) -> u32 {
    fs::symlink_metadata(path).unwrap().mode() & 0o7777
}

pub(crate) fn set_mtime(path: &Path, tv_sec: i64, tv_nsec: i64) {
    let time = Timespec { tv_sec, tv_nsec };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

/// Does nothing on a file system that has no such attributes.
pub(crate) fn set_xattr(path: &Path, name: &str, value: &[u8]) {
    let set = rustix::fs::lsetxattr(path, name, value, XattrFlags::empty());
    assert!(matches!(set, Ok(()) | Err(rustix::io::Errno::NOTSUP)), "{set:?}");
}

/// An ACL that lets user 10, whose number is a newline, read.
pub(crate) fn acl() -> Vec<u8> {
    let entries =
        [(1, 7, u32::MAX), (2, 4, 10), (4, 5, u32::MAX), (16, 5, u32::MAX), (32, 0, u32::MAX)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

pub(crate) fn assert_same(expected: &Path, actual: &Path) {
    let (expected, actual) = (describe(expected), describe(actual));
    assert_eq!(expected.keys().collect::<Vec<_>>(), actual.keys().collect::<Vec<_>>());
    for (path, description) in expected {
        assert_eq!(description, actual[&path], "{path:?}");
    }
}

/// All that a restore must reproduce, by relative path.
pub(crate) fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut first_names) = (BTreeMap::new(), HashMap::new());
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let m = fs::symlink_metadata(&path).unwrap();
        let relative = path.strip_prefix(top).unwrap().to_owned();
        let mut content = Vec::new();
        if m.is_dir() {
            let start = pending.len();
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            pending[start..].sort();
        } else if m.is_symlink() {
            content = fs::read_link(&path).unwrap().as_os_str().as_bytes().to_vec();
        } else if m.is_file() {
            content = fs::read(&path).unwrap();
        }
        let is_sparse = m.is_file() && m.len() > 4096 && m.blocks() * 512 < m.len() / 2;
        let first_name = first_names.entry(m.ino()).or_insert(relative.clone());
        let numbers = (m.mode(), m.uid(), m.gid(), m.rdev(), m.mtime(), m.mtime_nsec(), is_sparse);
        let description = (numbers, blake3::hash(&content), first_name, xattrs(&path));
        all.insert(relative, format!("{description:?}"));
    }
    all
}

fn xattrs(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut list = [0; 4096];
    let len = rustix::fs::llistxattr(path, &mut list).unwrap_or_default();
    let read = |name: &[u8]| {
        let mut value = [0; 4096];
        let len = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.to_vec(), value[..len].to_vec())
    };
    list[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}
