//! Restores over an earlier one, which change only what differs.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use sealstore_agent::{
    Action, Event, Extract, Overwrite, Patterns, ProblemKind, Report, RestoreOptions, Saved, Source,
};
use sealstore_client::StoreSetup;

use crate::support::*;

impl Bench {
    async fn update(&self, saved: &Saved, options: RestoreOptions) -> Report {
        self.update_part(saved, &Extract::new(), options).await
    }

    async fn update_part(
        &self,
        saved: &Saved,
        extract: &Extract,
        options: RestoreOptions,
    ) -> Report {
        self.open(saved).await.restore_with(self.path("target"), extract, &options).await.unwrap()
    }

    /// Saves the source and restores it.
    async fn save_and_restore(&self) -> Saved {
        let saved = Box::pin(self.save()).await;
        self.assert_restores(&saved).await;
        saved
    }
}

fn overwrite(rule: Overwrite) -> RestoreOptions {
    RestoreOptions::new().overwrite(rule)
}

fn delete() -> RestoreOptions {
    RestoreOptions::new().delete(true)
}

/// Each path's inode and change time, which show any change at all.
fn versions(top: &Path) -> Vec<(PathBuf, u64, i64, i64)> {
    let version = |path: PathBuf| {
        let status = top.join(&path).symlink_metadata().unwrap();
        (path, status.ino(), status.ctime(), status.ctime_nsec())
    };
    describe(top).into_keys().map(version).collect()
}

/// Changes one byte, and keeps the size and the time.
fn rot(path: &Path, offset: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (time, mut byte) = (file.metadata().unwrap().modified().unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
    file.set_modified(time).unwrap();
}

#[tokio::test]
async fn a_restore_over_an_unchanged_tree_fetches_and_touches_nothing() {
    for setup in [StoreSetup::default(), StoreSetup::default().public_cuts()] {
        let bench = Bench::with_setup(setup).await;
        bench.fill();
        bench.write("long", random(1, 5 << 20));
        let saved = bench.save_and_restore().await;
        let before = versions(&bench.path("target"));
        let Report { totals, problems, .. } = bench.update(&saved, delete().verify(true)).await;
        assert_eq!(
            (totals.bytes_read, totals.files_unchanged, problems),
            (0, totals.files, vec![])
        );
        assert_eq!(totals.bytes, saved.report.totals.bytes);
        assert_eq!(versions(&bench.path("target")), before);
    }
}

#[tokio::test]
async fn content_that_differs_under_the_same_size_and_time_is_mended_by_default() {
    let bench = Bench::new().await;
    bench.fill();
    let saved = bench.save_and_restore().await;
    let rotten = [("tiny/3", 39), ("sizes/700000", 699_999), ("only-hole", 5000), ("sparse", 9)];
    rotten.iter().for_each(|(name, offset)| rot(&bench.restored().join(name), *offset));

    let trusting = bench.update(&saved, overwrite(Overwrite::IfChanged)).await;
    assert_eq!((trusting.totals.files_changed, trusting.is_complete()), (0, true));
    let verified = bench.update(&saved, overwrite(Overwrite::IfChanged).verify(true)).await;
    assert_eq!(verified.totals.failures, 4, "{verified:?}");
    assert!(
        rotten.iter().all(|(name, _)| verified.problems.iter().any(|it| it.path.ends_with(name)))
    );

    let totals = bench.update(&saved, RestoreOptions::new()).await.totals;
    assert_eq!(totals.files_changed, 4);
    assert!((700_040..1_200_000).contains(&totals.bytes_read), "{totals:?}");
    assert_same(&bench.source, &bench.restored());
}

#[tokio::test]
async fn metadata_and_hard_links_are_mended_without_fetching_or_harming_other_names() {
    let bench = Bench::new().await;
    bench.fill();
    for name in ["twin-1", "twin-2"] {
        set_mtime(&bench.write(name, random(5, 40_000)), 9, 9);
    }
    let saved = bench.save_and_restore().await;
    let (at, outside) = (|name| bench.restored().join(name), bench.path("outside"));
    chmod(&at("sizes/700000"), 0o666);
    set_mtime(&at("tiny/1"), 5, 0);
    set_xattr(&at("tiny/2"), "user.stray", b"1");
    set_xattr(&at("tiny/4"), "system.posix_acl_access", &acl());
    set_xattr(&at("sizes/65537"), "user.stray", b"1");
    fs::hard_link(at("sizes/65537"), &outside).unwrap();
    fs::remove_file(at("twin-2")).unwrap();
    fs::hard_link(at("twin-1"), at("twin-2")).unwrap();
    fs::remove_file(at("third")).unwrap();
    fs::copy(at("a/first"), at("third")).unwrap();
    chmod(&outside, 0o604);
    let before = describe(&outside);

    let report = bench.update(&saved, RestoreOptions::new()).await;
    assert_eq!((report.totals.bytes_read, report.problems), (0, vec![]));
    assert_same(&bench.source, &bench.restored());
    assert_eq!(describe(&outside), before);
}

#[tokio::test]
async fn who_loses_the_right_to_write_cannot_go_on_through_an_open_file() {
    let bench = Bench::new().await;
    let modes =
        [("mode", 0o644), ("acl", 0o664), ("owner", 0o644), ("group", 0o664), ("time", 0o664)];
    modes.iter().for_each(|(name, mode)| chmod(&bench.write(name, "saved"), *mode));
    let saved = bench.save_and_restore().await;
    let at = |name: &str| bench.restored().join(name);
    chmod(&at("mode"), 0o666);
    set_xattr(&at("acl"), "system.posix_acl_access", &acl());
    chmod(&at("acl"), 0o664);
    set_mtime(&at("time"), 5, 0);
    let mut revoked = vec!["mode"];
    if rustix::fs::getxattr(at("acl"), "system.posix_acl_access", &mut [0; 99]).is_ok() {
        revoked.push("acl");
    }
    if is_root() {
        chown(at("owner"), Some(1234), None).unwrap();
        chown(at("group"), None, Some(1234)).unwrap();
        revoked.extend(["owner", "group"]);
    }
    let open = |name: &&str| File::options().write(true).open(at(name)).unwrap();
    let writers: Vec<_> = revoked.iter().map(open).collect();
    let inode = at("time").metadata().unwrap().ino();

    let report = bench.update(&saved, RestoreOptions::new()).await;
    writers.iter().for_each(|file| file.write_all_at(b"later", 0).unwrap());
    assert_eq!((report.totals.bytes_read, report.problems), (0, vec![]));
    assert_same(&bench.source, &bench.restored());
    assert_eq!(at("time").metadata().unwrap().ino(), inode);
}

#[tokio::test]
async fn what_stands_in_the_place_of_an_entry_that_is_left_out_is_not_deleted() {
    let bench = Bench::new().await;
    ["a/cache/f", "b/f"].iter().for_each(|name| drop(bench.write(name, "")));
    let (saved, at) = (bench.save_and_restore().await, |name| bench.restored().join(name));
    fs::remove_dir_all(at("a/cache")).unwrap();
    symlink("elsewhere", at("a/cache")).unwrap();
    let all_but = Extract::new().also_include("a").also_include("b").also_include("!cache/");
    for extract in [Extract::new().also_exclude("cache/"), all_but] {
        symlink("elsewhere", at("b/cache")).unwrap();
        assert_eq!(bench.update_part(&saved, &extract, delete()).await.problems, []);
        assert!(at("a/cache").is_symlink() && !at("b/cache").is_symlink(), "{extract:?}");
    }
}

#[tokio::test]
async fn an_include_deletes_only_in_the_directories_that_it_restores() {
    let bench = Bench::new().await;
    ["some/a.txt", "none/b.log"].iter().for_each(|name| drop(bench.write(name, "")));
    let (saved, at) = (bench.save_and_restore().await, |name| bench.restored().join(name));
    fs::create_dir(at("new")).unwrap();
    let stale = ["some/stale.txt", "none/stale.txt", "new/stale.txt"].map(at);
    stale.iter().for_each(|path| fs::write(path, "").unwrap());
    bench.update_part(&saved, &Extract::new().also_include("*.txt"), delete()).await;
    assert_eq!(stale.map(|path| path.exists()), [false, true, true]);
}

#[tokio::test]
async fn the_mark_of_an_interrupted_restore_does_not_come_back_from_a_backup() {
    let (bench, mark) = (Bench::new().await, "user.sealstore.restoring");
    bench.write("d/f", "f");
    ["", "d"].iter().for_each(|name| set_xattr(&bench.source.join(name), mark, b"0"));
    let (saved, extract) = (bench.save().await, Extract::new().subfolder(&bench.source));
    assert_eq!(bench.update_part(&saved, &extract, RestoreOptions::new()).await.problems, []);
    for name in ["target", "target/d"] {
        assert!(rustix::fs::getxattr(bench.path(name), mark, &mut [0; 40]).is_err(), "{name}");
    }
}

#[tokio::test]
async fn each_rule_replaces_only_what_it_may() {
    let bench = Bench::new().await;
    let names = ["missing", "newer", "older", "same-time"];
    names.iter().for_each(|name| set_mtime(&bench.write(name, "saved"), 100, 0));
    fs::hard_link(bench.source.join("newer"), bench.source.join("z-link")).unwrap();
    let saved = bench.save_and_restore().await;
    let at = |name: &str| bench.restored().join(name);
    for (rule, expected, kept) in [
        (Overwrite::Always, ["saved", "saved", "saved", "saved"], 0),
        (Overwrite::IfChanged, ["saved", "saved", "saved", "local"], 0),
        (Overwrite::IfNewer, ["saved", "local", "saved", "local"], 2),
        (Overwrite::Never, ["saved", "local", "local", "local"], 3),
    ] {
        ["missing", "z-link"].iter().for_each(|name| fs::remove_file(at(name)).unwrap());
        for (name, time) in [("newer", 200), ("older", 50), ("same-time", 100)] {
            fs::write(at(name), "local").unwrap();
            set_mtime(&at(name), time, 0);
        }
        let report =
            bench.update(&saved, overwrite(rule).verify(rule != Overwrite::IfChanged)).await;
        assert_eq!(names.map(|name| fs::read_to_string(at(name)).unwrap()), expected, "{rule:?}");
        assert_eq!((report.totals.kept, report.problems), (kept, vec![]), "{rule:?}");
        assert_eq!(fs::read(at("z-link")).unwrap(), b"saved", "no link is made to a kept file");
    }
}

#[tokio::test]
async fn a_dry_run_changes_nothing_and_tells_what_a_restore_then_does() {
    let bench = Bench::new().await;
    bench.fill();
    let saved = bench.save().await;
    let run = async |options: RestoreOptions| {
        let actions = Arc::new(Mutex::new(Vec::new()));
        let seen = actions.clone();
        let mut archive = bench.open(&saved).await.on_event(move |event| match event {
            Event::Action(Action::Unchanged, _) => {}
            Event::Action(action, path) => seen.lock().unwrap().push(format!("{action:?} {path}")),
            _ => {}
        });
        let report = archive.restore_with(bench.path("target"), &Extract::new(), &options).await;
        let mut actions = actions.lock().unwrap().clone();
        actions.sort();
        (report.unwrap().totals, actions)
    };
    let foretold = run(delete().dry_run(true)).await;
    assert!(!bench.path("target").exists());
    assert_eq!(foretold, run(delete()).await);

    let at = |name| bench.restored().join(name);
    rot(&at("sizes/65537"), 7);
    chmod(&at("tiny/1"), 0o777);
    fs::remove_file(at("tiny/2")).unwrap();
    fs::create_dir_all(at("tiny/2/in/the/way")).unwrap();
    fs::create_dir_all(at("extra/deep")).unwrap();
    let before = versions(&bench.path("target"));
    let foretold = run(delete().dry_run(true)).await;
    assert_eq!(versions(&bench.path("target")), before);
    assert_eq!((foretold.0.deleted, foretold.0.bytes_read), (6, 65_537 + 40));
    assert_eq!(foretold, run(delete()).await);
    assert_same(&bench.source, &bench.restored());
}

#[tokio::test]
async fn deleting_spares_all_that_was_not_asked_for() {
    let bench = Bench::new().await;
    let [_, secret, _] = ["d/f", "d/secret", "d/saved.log"].map(|name| bench.write(name, name));
    bench.save_and_restore().await;
    chmod(&secret, 0);
    obey_permissions();
    let saved = bench.save().await;
    let at = |name: &str| bench.restored().join(name);
    let doomed = ["d/extra", "gone/closed/f", "mixed/f"];
    let spared = ["../beside", "d/new.log", "mixed/a.log", "keys/key", "old/s/sealstore.format"];
    for name in doomed.iter().chain(&spared).chain(&["../../outside/f"]) {
        fs::create_dir_all(at(name).parent().unwrap()).unwrap();
        fs::write(at(name), "").unwrap();
    }
    symlink(at("../../outside"), at("link")).unwrap();
    chmod(&at("gone/closed"), 0);

    let only = Extract::new().also_include("f").also_include("extra").also_exclude("gone");
    assert_eq!(bench.update_part(&saved, &only, delete()).await.totals.deleted, 1);
    let extract = Extract::new().exclude(Patterns::new(["*.log"]).unwrap());
    let report = bench.update_part(&saved, &extract, delete().protect(at("keys"))).await;
    assert_eq!((report.totals.deleted, report.totals.failures), (5, 1), "{report:?}");
    assert!(
        ["d/extra", "gone", "mixed/f", "link"].iter().all(|it| at(it).symlink_metadata().is_err())
    );
    for name in spared.iter().chain(&["d/secret", "d/saved.log", "../../outside/f"]) {
        assert!(at(name).exists(), "{name}");
    }
}

#[tokio::test]
async fn a_rerun_finishes_what_a_power_loss_has_left_under_any_rule() {
    for rule in [Overwrite::Never, Overwrite::IfNewer, Overwrite::IfChanged] {
        let bench = Bench::new().await;
        ["d/cut", "d/edited"]
            .iter()
            .for_each(|name| set_mtime(&bench.write(name, "saved"), 100, 0));
        let saved = bench.save_and_restore().await;
        let at = |name: &str| bench.restored().join(name);
        let (target, flags) = (bench.path("target"), rustix::fs::XattrFlags::empty());
        if rustix::fs::setxattr(&target, "user.sealstore.restoring", b"0", flags).is_err() {
            return;
        }
        fs::write(at("d/cut"), [0; 5]).unwrap();
        set_mtime(&at("d/cut"), 100, 0);
        fs::write(at("d/edited"), "by the user").unwrap();
        fs::write(at("d/.sealstore-0123456789abcdef"), "sav").unwrap();
        for unfinished in ["d", "", ".."] {
            chmod(&at(unfinished), 0o1700);
        }

        assert_eq!(bench.update(&saved, overwrite(rule)).await.problems, []);
        let is_kept = fs::read(at("d/edited")).unwrap() == b"by the user";
        assert_eq!(is_kept, rule != Overwrite::IfChanged);
        let (mut actual, mut expected) = (describe(&at("")), describe(&bench.source));
        for all in [&mut actual, &mut expected] {
            all.remove(Path::new("d/edited"));
        }
        assert_eq!((actual, mode(&at(".."))), (expected, mode(&bench.path(""))));
        assert!(rustix::fs::getxattr(&target, "user.sealstore.restoring", &mut [0; 40]).is_err());
    }
}

#[tokio::test]
async fn a_stream_is_replaced_and_verified_although_it_has_no_digest() {
    let bench = Bench::new().await;
    let source = Source::reader(std::io::Cursor::new(random(1, 300_000)));
    let saved = bench.backup().run(&bench.client, source).await.unwrap();
    assert_eq!(bench.update(&saved, delete().verify(true)).await.problems, []);
    rot(&bench.path("target/test"), 299_999);
    let verified = bench.update(&saved, overwrite(Overwrite::IfChanged).verify(true)).await;
    assert_eq!((verified.totals.bytes_read, verified.totals.failures), (0, 1));
    bench.update(&saved, RestoreOptions::new()).await;
    assert!(fs::read(bench.path("target/test")).unwrap() == random(1, 300_000));
}

/// Changes a file's flags. It fails without the privilege, or where there are no flags.
fn chattr(path: &Path, add: IFlags, remove: IFlags) -> rustix::io::Result<IFlags> {
    let file = File::open(path).unwrap();
    ioctl_setflags(&file, ioctl_getflags(&file)? & !remove | add)?;
    Ok(ioctl_getflags(&file)? & (IFlags::IMMUTABLE | IFlags::APPEND | IFlags::NODUMP))
}

#[tokio::test]
async fn flags_come_back_and_only_the_snapshot_s_own_locks_are_lifted() {
    let (bench, none) = (Bench::new().await, IFlags::empty());
    let [file, ..] = ["d/file", "d/log", "d/other", "plain"].map(|name| bench.write(name, name));
    fs::hard_link(&file, bench.source.join("link")).unwrap();
    let (frozen, append) = (IFlags::IMMUTABLE | IFlags::NODUMP, IFlags::APPEND);
    let flags = [("d/file", frozen), ("d/log", append), ("d/other", none), ("d", frozen)];
    if flags.iter().any(|(name, flags)| chattr(&bench.source.join(name), *flags, none).is_err()) {
        return;
    }
    let saved = bench.save().await;
    let unlock = |top: &Path| {
        for name in ["d/file", "d/log", "d", "plain"] {
            chattr(&top.join(name), none, IFlags::IMMUTABLE | append).unwrap();
        }
    };
    unlock(&bench.source);
    let at = |name: &str| bench.restored().join(name);
    let present = || flags.map(|(name, _)| (name, chattr(&at(name), none, none).unwrap()));
    let first = (bench.update(&saved, RestoreOptions::new()).await.problems, present());

    unlock(&bench.restored());
    ["d/other", "link"].iter().for_each(|name| fs::remove_file(at(name)).unwrap());
    ["d/log", "plain"].iter().for_each(|name| fs::write(at(name), "changed").unwrap());
    for (name, flags) in [flags[0], flags[1], flags[3], ("plain", IFlags::IMMUTABLE)] {
        chattr(&at(name), flags, none).unwrap();
    }
    let second = (bench.update(&saved, RestoreOptions::new()).await.problems, present());
    unlock(&bench.restored());

    assert_eq!((first, second.1), ((vec![], flags), flags));
    let [locked] = &second.0[..] else { panic!("{second:?}") };
    assert!(locked.kind == ProblemKind::Skipped && locked.reason.contains("chattr -i"));
    assert_eq!(fs::read(at("plain")).unwrap(), b"changed");
    assert_same(&bench.source.join("d"), &at("d"));
    assert_eq!(at("link").metadata().unwrap().nlink(), 2);
}
