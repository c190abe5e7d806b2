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

fn shell(bench: &Bench, script: &str) {
    let ran = Command::new("sh").args(["-c", script]).current_dir(&bench.source).output().unwrap();
    assert!(ran.status.success(), "{script}: {ran:?}");
}

#[tokio::test]
async fn what_a_failed_dump_leaves_is_no_data_as_a_stream_a_file_or_in_a_folder() {
    let bench = Bench::new().await;
    let (dump, folder) = (bench.write("dumps/db", "the dump"), bench.source.join("dumps"));
    assert!(emptied(&bench, false, &[&folder]).await.is_empty());
    let mut scripts = vec!["true".to_owned(), ": >db.sql; gzip -c db.sql".into()];
    let is_installed = |tool: &&str| Command::new(tool).arg("--help").output().is_ok();
    for tool in ["gzip", "zstd", "xz", "bzip2", "lz4"].into_iter().filter(is_installed) {
        for input in ["false", "tar cf - missing", "head -c 1024 /dev/zero"] {
            scripts.extend([1, 9].map(|level| format!("{input} | {tool} -{level}")));
        }
    }
    for script in scripts {
        shell(&bench, &format!("({script}) >dumps/db"));
        let stream = Source::reader(Cursor::new(fs::read(&dump).unwrap()));
        for input in [stream, Source::paths([&dump])] {
            let refused = bench.backup().run(&bench.client, input).await;
            assert!(matches!(refused, Err(Error::NoData(_))), "{script}: {refused:?}");
        }
        assert_eq!(emptied(&bench, false, &[&folder]).await, [folder.as_path()], "{script}");
    }
    for script in ["echo x | gzip; false | gzip", "tar czf - db.sql"] {
        shell(&bench, &format!("({script}) >dumps/db"));
        assert!(emptied(&bench, false, &[&folder, &dump]).await.is_empty(), "{script}");
    }
}

#[tokio::test]
async fn a_folder_that_only_ever_had_empty_files_is_fine_until_they_go() {
    let bench = Bench::new().await;
    let (flag, folder) = (bench.write("flags/done", ""), bench.source.join("flags"));
    for _ in 0..2 {
        assert!(emptied(&bench, false, &[&folder]).await.is_empty());
    }
    fs::remove_file(flag).unwrap();
    assert_eq!(emptied(&bench, false, &[&folder]).await, [folder]);
}

#[tokio::test]
async fn a_link_alone_is_no_data() {
    let bench = Bench::new().await;
    bench.write("folder/db.sql", "the dump");
    shell(&bench, "ln -s folder/db.sql file; ln -s folder directory; ln -s gone dangling");
    for link in ["file", "directory", "dangling"] {
        let source = || Source::paths([bench.source.join(link)]);
        let refused = bench.backup().run(&bench.client, source()).await.unwrap_err();
        assert!(refused.to_string().contains("to save its target"), "{refused}");
        bench.backup().allow_empty(true).run(&bench.client, source()).await.unwrap();
    }
}
