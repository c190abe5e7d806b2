//! What a walk takes, leaves out and complains of.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::Duration;

use sealstore_agent::{Backup, Error, Event, Extract, Kind, Patterns, ProblemKind, Report, Source};

use crate::support::*;

/// Progress is reported as time passes, so a pause this long makes the next read report some.
const PAUSE: Duration = Duration::from_millis(110);

fn problems(report: &Report) -> Vec<(PathBuf, ProblemKind)> {
    report.problems.iter().map(|problem| (problem.path.clone(), problem.kind)).collect()
}

#[tokio::test]
async fn excludes_and_cache_tags() {
    let bench = Bench::new().await;
    for name in ["a.o", "keep.o", "build/x", "src/build", "src/gen/y", "cached/z", "fake/z", "abs"]
    {
        bench.write(name, name);
    }
    bench.write("cached/CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55\n");
    bench.write("fake/CACHEDIR.TAG", "no signature");
    let absolute = format!("{}/abs", bench.source.display());
    let patterns = Patterns::new(["*.o", "!keep.o", "build/", "src/gen", "source", &absolute]);
    let saved =
        bench.save_with(bench.backup().exclude(patterns.unwrap()).exclude_caches(true)).await;
    let kept = "cached cached/CACHEDIR.TAG fake fake/CACHEDIR.TAG fake/z keep.o src src/build";
    assert_eq!(bench.names(&saved).await.join(" "), kept);
}

#[tokio::test]
async fn a_dry_run_names_what_a_backup_saves_and_reads_nothing() {
    let bench = Bench::new().await;
    bench.fill();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let backup = bench.backup().on_event(move |event| {
        if let Event::Entry(entry) = event {
            log.lock().unwrap().push((entry.path.clone(), entry.size));
        }
    });
    let dry = backup.dry_run([&bench.source]).await.unwrap();
    let rehearsed = std::mem::take(&mut *seen.lock().unwrap());
    assert!(dry.totals.bytes_read == 0 && !bench.path("cache").exists());
    let saved = bench.save_with(backup).await;
    assert_eq!(rehearsed, *seen.lock().unwrap());
    assert_eq!(dry.totals.bytes, saved.snapshot.size);
}

#[tokio::test]
async fn a_mount_that_is_left_out_is_named() {
    // Only /dev is sure to have a mount under it, and a dry run reads no content.
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let backup = Backup::new("dev").on_event(move |event| {
        if let Event::Entry(entry) = event {
            log.lock().unwrap().push(entry.path.to_string());
        }
    });
    let backup = backup.exclude(Patterns::new(["/dev/*", "!/dev/pts"]).unwrap());
    for (stay, no_system) in [(false, false), (true, false), (false, true)] {
        let backup = backup.clone().one_file_system(stay).exclude_system(no_system);
        let report = backup.dry_run(["/dev"]).await.unwrap();
        let named = (stay || no_system).then(|| ("/dev/pts".into(), ProblemKind::MountLeftOut));
        assert!(problems(&report) == named.as_slice() && report.is_complete());
        let seen = std::mem::take(&mut *seen.lock().unwrap());
        assert!(seen.contains(&"dev/pts".to_owned()));
        assert_eq!(seen.contains(&"dev/pts/ptmx".to_owned()), named.is_none());
    }
}

#[tokio::test]
async fn unreadable_and_mistyped_sources_are_named() {
    let bench = Bench::new().await;
    let [_, secret, _] = ["a", "b", "c"].map(|name| bench.write(name, name));
    let closed = bench.write("closed/f", "f").parent().unwrap().to_owned();
    let typo = bench.path("no/such");
    chmod(&secret, 0);
    chmod(&closed, 0);
    obey_permissions();
    let saved = bench.backup().run(&bench.client, Source::paths([&bench.source, &typo])).await;
    let saved = saved.unwrap();
    let expected = [&typo, &secret, &closed].map(|path| (path.clone(), ProblemKind::Skipped));
    assert_eq!(problems(&saved.report), expected);
    assert!(!saved.report.is_complete() && saved.snapshot.incomplete);
    assert_eq!(bench.names(&saved).await, ["a", "c", "closed"]);

    for path in [&typo, &secret, &closed] {
        let error = bench.backup().run(&bench.client, Source::paths([path])).await.unwrap_err();
        assert!(matches!(&error, Error::NothingSaved(Some(problem)) if problem.path == *path));
    }
    assert_eq!(bench.client.snapshots().await.unwrap().len(), 1);
    chmod(&closed, 0o700);
}

#[tokio::test]
async fn files_that_vanish_or_are_swapped_during_the_walk() {
    let bench = Bench::new().await;
    // This one is too long to be read ahead, so it is saved before the walk goes on.
    bench.write("a", random(1, 600_000));
    let [gone, gone_dir, swapped] = ["b", "c/f", "d"].map(|name| bench.write(name, [1; 2000]));
    let gone_dir = gone_dir.parent().unwrap().to_owned();
    let expected = [&gone, &gone_dir].map(|path| (path.clone(), ProblemKind::Vanished));
    let backup = bench.backup().on_event(move |event| {
        if matches!(event, Event::Entry(entry) if entry.path.name() == b"a") {
            fs::remove_file(&gone).unwrap();
            fs::remove_dir_all(&gone_dir).unwrap();
            fs::remove_file(&swapped).unwrap();
            symlink("a", &swapped).unwrap();
        }
    });
    let saved = bench.save_with(backup).await;
    assert_eq!(problems(&saved.report), expected);
    assert!(saved.report.is_complete());
    assert_eq!(bench.names(&saved).await, ["a", "d"]);
}

#[tokio::test]
async fn files_that_vanish_or_change_while_they_wait_for_their_turn() {
    let bench = Bench::new().await;
    bench.write("a", [1; 2000]);
    let [gone, changed] = ["b", "c"].map(|name| bench.write(name, random(1, 600_000)));
    let expected = [(gone.clone(), ProblemKind::Vanished)];
    let backup = bench.backup().on_event(move |event| {
        if matches!(event, Event::Entry(entry) if entry.path.name() == b"a") {
            fs::remove_file(&gone).unwrap();
            fs::write(&changed, "new").unwrap();
        }
    });
    let saved = bench.save_with(backup).await;
    assert_eq!(problems(&saved.report), expected);
    assert_eq!(bench.cat(&saved, Some(&bench.source.join("c"))).await, b"new");
}

/// A backup that calls `change` in the middle of each of the first `times` reads of a large file.
fn disturbed(bench: &Bench, times: usize, change: impl Fn() + Send + Sync + 'static) -> Backup {
    let changes = AtomicUsize::new(0);
    bench.backup().on_event(move |event| match event {
        Event::Progress(totals) if totals.files == 1 => {
            let is_early = (2001..1 << 20).contains(&totals.bytes);
            if is_early && changes.fetch_add(1, Ordering::Relaxed) < times {
                change();
            }
            sleep(PAUSE);
        }
        Event::Entry(entry) if entry.path.name() == b"a" => sleep(PAUSE),
        _ => {}
    })
}

#[tokio::test]
async fn a_file_that_changes_while_read_is_read_again() {
    let changes: [fn(&Path) -> std::io::Result<()>; 3] = [
        |path| File::options().append(true).open(path)?.write_all(b"more"),
        |path| File::options().write(true).open(path)?.set_len(600_000),
        |path| File::options().write(true).open(path)?.write_all(b"in place"),
    ];
    for change in changes {
        let bench = Bench::new().await;
        bench.write("a", [1; 2000]);
        let log = bench.write("log", random(1, 1_100_000));
        bench.write("z", random(2, 3000));
        let path = log.clone();
        let saved = bench.save_with(disturbed(&bench, 1, move || change(&path).unwrap())).await;
        assert!(saved.report.problems.is_empty() && !saved.snapshot.incomplete);
        assert!(fs::read(&log).unwrap() != random(1, 1_100_000));
        assert_eq!(saved.report.totals.bytes, 5000 + log.metadata().unwrap().len());
        bench.assert_restores(&saved).await;
        bench.assert_restores(&bench.save().await).await;
    }
}

#[tokio::test]
async fn a_file_that_keeps_changing_is_reported_and_harms_no_other() {
    let bench = Bench::new().await;
    bench.write("a", [1; 2000]);
    let (log, after) =
        (bench.write("log", random(1, 1_100_000)), bench.write("z", random(2, 3000)));
    let file = File::options().write(true).open(&log).unwrap();
    let change = move || (&file).write_all(b"in place").unwrap();
    let saved = bench.save_with(disturbed(&bench, usize::MAX, change)).await;
    assert_eq!(problems(&saved.report), [(log.clone(), ProblemKind::Changed)]);
    assert!(saved.snapshot.incomplete);
    assert_eq!(bench.cat(&saved, Some(&after)).await, random(2, 3000));
    let mut archive = bench.open(&saved).await;
    assert_eq!(archive.unsaved_at(&log).await.unwrap().len(), 1);
    assert_eq!(archive.unsaved_at(&after).await.unwrap(), []);

    let next = bench.save().await;
    assert_eq!(next.report.totals.bytes_read, 1_100_000, "the cache must not vouch for it");
    bench.assert_restores(&next).await;
}

#[tokio::test]
async fn a_file_that_is_replaced_while_read_is_kept_as_it_was() {
    let bench = Bench::new().await;
    bench.write("a", [1; 2000]);
    let log = bench.write("log", random(1, 1_100_000));
    let (path, new) = (log.clone(), bench.path("new"));
    let replace = move || fs::write(&new, "new").and_then(|()| fs::rename(&new, &path)).unwrap();
    let saved = bench.save_with(disturbed(&bench, 1, replace)).await;
    assert!(saved.report.problems.is_empty() && fs::read(&log).unwrap() == b"new");
    assert!(bench.cat(&saved, Some(&log)).await == random(1, 1_100_000));
}

#[tokio::test]
async fn the_store_and_the_cache_are_left_out_of_a_source_that_holds_them() {
    let bench = Bench::new().await;
    bench.write("f", "f");
    symlink(bench.path("store"), bench.path("alias")).unwrap();
    let backup = bench.backup().skip_store(bench.path("alias"));
    let saved = backup.run(&bench.client, Source::paths([bench.path("")])).await.unwrap();
    assert_eq!(problems(&saved.report), [(bench.path("store"), ProblemKind::Notice)]);
    let mut archive = bench.open(&saved).await;
    assert!(matches!(archive.entry(bench.path("store")).await, Err(Error::NotFound(_))));
    assert!(archive.children(bench.path("cache")).await.unwrap().next().await.unwrap().is_none());
    archive.entry(bench.source.join("f")).await.unwrap();
}

#[tokio::test]
async fn overlapping_sources_are_saved_once_and_colliding_ones_refused() {
    let bench = Bench::new().await;
    for name in ["a/x", "a/y", "a-b", "skip/deep/wanted", "skip/not", "other/a/z", "other/sub/f"] {
        bench.write(name, name);
    }
    let backup = bench.backup().exclude(Patterns::new(["skip", "other"]).unwrap());
    let run = async |names: &[&str]| {
        let paths = names.iter().map(|name| bench.source.join(name));
        backup.run(&bench.client, Source::paths(paths)).await
    };
    let saved = run(&["a/x", "", "skip/deep/wanted", "a", "a/"]).await.unwrap();
    assert_eq!(saved.report.problems, []);
    assert_eq!(
        bench.names(&saved).await.join(" "),
        "a a/x a/y a-b skip skip/deep skip/deep/wanted"
    );
    let collision = run(&["skip/../a", "other/sub/../a"]).await;
    assert!(matches!(collision, Err(Error::SourcesCollide(_))), "{collision:?}");
}

#[tokio::test]
async fn a_source_that_is_a_link_is_followed_only_with_a_slash() {
    let bench = Bench::new().await;
    bench.write("f", "f");
    let link = bench.path("link");
    symlink(&bench.source, &link).unwrap();
    let saved =
        bench.backup().allow_empty(true).run(&bench.client, Source::paths([&link])).await.unwrap();
    assert_eq!(problems(&saved.report), [(link.clone(), ProblemKind::Notice)]);
    assert!(matches!(bench.open(&saved).await.entry(&link).await.unwrap().kind, Kind::Symlink(_)));
    for through in [link.join(""), link.join("f")] {
        let saved = bench.backup().run(&bench.client, Source::paths([through])).await.unwrap();
        assert_eq!(bench.cat(&saved, Some(&link.join("f"))).await, b"f");
    }
}

#[tokio::test]
#[ignore = "needs root and a free loop device"]
async fn a_block_device_is_read_as_a_file() {
    use std::process::Command;
    let bench = Bench::new().await;
    let image = bench.write("image", random(1, 1 << 20));
    let attached = Command::new("losetup").args(["--find", "--show"]).arg(&image).output().unwrap();
    let device = Path::new(str::from_utf8(&attached.stdout).unwrap().trim());
    symlink(device, bench.path("volume")).unwrap();
    let save = async || {
        tokio::time::sleep(Duration::from_millis(30)).await;
        bench.backup().run(&bench.client, Source::paths([bench.path("volume")])).await
    };
    let first = save().await;
    let written = fs::write(device, random(2, 1 << 20));
    let second = save().await;
    assert!(Command::new("losetup").arg("-d").arg(device).status().unwrap().success());
    written.unwrap();
    assert!(bench.cat(&first.unwrap(), None).await == random(1, 1 << 20));
    bench.restore(&second.unwrap(), &Extract::new()).await;
    let restored = bench.restored().with_file_name("volume");
    assert!(fs::read(restored).unwrap() == random(2, 1 << 20));
}

#[tokio::test]
async fn a_file_whose_size_is_wrong_is_saved_as_it_reads() {
    let bench = Bench::new().await;
    // The first two have the size 0, and the third 4,096.
    let paths = ["/proc/version", "/proc/sys/kernel/ostype", "/sys/devices/system/cpu/online"];
    for path in paths.map(Path::new).into_iter().filter(|path| path.exists()) {
        let saved = bench.backup().run(&bench.client, Source::paths([path])).await.unwrap();
        assert_eq!(saved.report.problems, []);
        assert_eq!(bench.cat(&saved, Some(path)).await, fs::read(path).unwrap());
    }
    let (folder, mut uuids) = (Path::new("/proc/sys/kernel/random"), Vec::new());
    for _ in 0..2 {
        let sources = Source::paths([folder, Path::new("/proc/self/pagemap")]);
        let saved = bench.backup().run(&bench.client, sources).await.unwrap();
        assert_eq!(problems(&saved.report), [("/proc/self/pagemap".into(), ProblemKind::Skipped)]);
        uuids.push(bench.cat(&saved, Some(&folder.join("uuid"))).await);
    }
    assert!(uuids[0].len() == 37 && uuids[0] != uuids[1]);
}

#[tokio::test]
async fn a_file_that_becomes_a_fifo_is_named_and_holds_nothing_up() {
    let bench = Bench::new().await;
    bench.write("a", [1; 2000]);
    let swapped = bench.write("b", random(1, 600_000));
    let expected = [(swapped.clone(), ProblemKind::Skipped)];
    let backup = bench.backup().on_event(move |event| {
        if matches!(event, Event::Entry(entry) if entry.path.name() == b"a") {
            fs::remove_file(&swapped).unwrap();
            rustix::fs::mkfifoat(rustix::fs::CWD, &swapped, 0o600.into()).unwrap();
        }
    });
    assert_eq!(problems(&bench.save_with(backup).await.report), expected);
}

#[tokio::test]
async fn access_times_stay_as_they_were() {
    let bench = Bench::new().await;
    let files = [("d/tiny", 10), ("d/short", 5000), ("long", 5 << 20), ("d/CACHEDIR.TAG", 50)];
    let mut paths = files.map(|(name, len)| bench.write(name, random(1, len))).to_vec();
    paths.extend([bench.source.join("d"), bench.source.clone()]);
    paths.iter().for_each(|path| set_mtime(path, 1000, 0));
    bench.save_with(bench.backup().exclude_caches(true).estimate(true)).await;
    for path in paths {
        assert_eq!(path.metadata().unwrap().atime(), 1000, "{path:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_estimate_is_what_the_totals_come_to() {
    let bench = Bench::new().await;
    bench.fill();
    let expected = Arc::new(OnceLock::new());
    let told = expected.clone();
    let backup = bench.backup().exclude(Patterns::new(["700000"]).unwrap()).estimate(true);
    let backup = backup.on_event(move |event| match event {
        Event::Expected { files, bytes } => told.set((files, bytes)).unwrap(),
        // The backup waits here, since it would drop an estimate that it had overtaken.
        Event::Entry(_) => _ = told.wait(),
        _ => {}
    });
    let totals = bench.save_with(backup).await.report.totals;
    assert_eq!(expected.get(), Some(&(totals.files, totals.bytes)));
}
