//! Inputs with no data, and sources that have become empty.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::process::Command;

use sealstore_agent::{Backup, Error, ProblemKind, Source};

use crate::support::*;

/// Backs up with no cache, and returns what was reported as emptied.
async fn emptied(bench: &Bench, allow: bool, paths: &[&Path]) -> Vec<PathBuf> {
    let backup = Backup::new("test").allow_empty(allow);
    let saved = backup.run(&bench.client, Source::paths(paths)).await.unwrap();
    assert_eq!(saved.snapshot.incomplete, !saved.report.is_complete());
    let problems = saved.report.problems.into_iter();
    problems.filter(|it| it.kind == ProblemKind::Emptied).map(|it| it.path).collect()
}

#[tokio::test]
async fn no_data_is_refused_unless_it_is_allowed() {
    let bench = Bench::new().await;
    let empty_file = bench.write("dump.sql", "");
    fs::create_dir_all(bench.path("hollow/sub")).unwrap();
    let output = |script: &str| {
        let ran = Command::new("sh").args(["-c", script]).current_dir(bench.path("")).output();
        Cursor::new(ran.unwrap().stdout)
    };
    let inputs: [&dyn Fn() -> Source; 8] = [
        &|| Source::reader(std::io::empty()),
        &|| Source::command(Command::new("true")),
        &|| Source::reader(output("false | gzip")),
        &|| Source::reader(output("tar cf - missing")),
        &|| Source::tar(output("tar cf - missing")),
        &|| Source::tar(output("tar cf - hollow")),
        &|| Source::paths([&empty_file]),
        &|| Source::paths(["/dev/null"]),
    ];
    for (index, input) in inputs.iter().enumerate() {
        let refused = bench.backup().run(&bench.client, input()).await;
        assert!(matches!(refused, Err(Error::NoData(_))), "{index}: {refused:?}");
        assert_eq!(bench.client.snapshots().await.unwrap().len(), index);
        let saved = bench.backup().allow_empty(true).run(&bench.client, input()).await.unwrap();
        assert!(!saved.snapshot.incomplete);
        assert!(bench.open(&saved).await.list("").await.unwrap().next().await.unwrap().is_some());
    }
    let failed = bench.backup().run(&bench.client, Source::command(Command::new("false"))).await;
    assert!(matches!(failed, Err(Error::CommandFailed(_))), "{failed:?}");
    bench.backup().run(&bench.client, Source::reader(output("printf x | gzip"))).await.unwrap();
}

#[tokio::test]
async fn an_emptied_source_is_reported_each_time_until_it_is_allowed() {
    let bench = Bench::new().await;
    let [a, b, never] = ["a", "b", "never"].map(|name| bench.source.join(name));
    let [_, _, file] = ["a/f", "b/sub/f", "file"].map(|name| bench.write(name, name));
    let all: &[&Path] = &[&a, &b, &never, &file];
    fs::create_dir(&never).unwrap();
    assert!(emptied(&bench, false, all).await.is_empty());

    fs::remove_file(b.join("sub/f")).unwrap();
    bench.write("b/lost+found/#12", "x");
    bench.write("file", "");
    for _ in 0..2 {
        assert_eq!(emptied(&bench, false, all).await, [b.as_path(), &file]);
    }
    let other_job = Backup::new("other").run(&bench.client, Source::paths(all)).await;
    assert!(!other_job.unwrap().snapshot.incomplete);
    for allow in [true, false] {
        assert!(emptied(&bench, allow, all).await.is_empty());
    }
}

#[tokio::test]
async fn a_job_with_changing_paths_or_no_complete_snapshot_is_watched_too() {
    for is_complete in [true, false] {
        let bench = Bench::new().await;
        let [monday, tuesday, typo] = ["monday", "tuesday", "typo"].map(|it| bench.source.join(it));
        bench.write("monday/f", "f");
        fs::create_dir(&tuesday).unwrap();
        let first: &[&Path] = if is_complete { &[&monday] } else { &[&monday, &typo] };
        assert!(emptied(&bench, false, first).await.is_empty());
        for _ in 0..2 {
            assert_eq!(emptied(&bench, false, &[&tuesday]).await, [tuesday.as_path()]);
        }
    }
}

#[tokio::test]
async fn a_snapshot_with_no_hashes_is_read_to_see_which_sources_had_files() {
    let bench = Bench::new().await;
    let [a, b, never] = ["a", "b", "never"].map(|name| bench.source.join(name));
    let [_, gone] = ["a/f", "b/f"].map(|name| bench.write(name, name));
    fs::create_dir(&never).unwrap();
    // An imported archive has no hashes either.
    let tar = Command::new("tar").args(["cf", "-"]).arg(&bench.source).output().unwrap().stdout;
    bench.backup().run(&bench.client, Source::tar(Cursor::new(tar))).await.unwrap();
    fs::remove_file(gone).unwrap();
    assert_eq!(emptied(&bench, false, &[&a, &b, &never]).await, [b]);
}
