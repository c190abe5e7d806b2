//! Streams, commands, and backups that are cut short.

use std::fs;
use std::io::Cursor;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use sealstore_agent::{Backup, Error, Event, Extract, Retry, Source};
use tokio::sync::Notify;

use crate::support::*;

fn shell(script: &str, pid_file: &Path) -> Source {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("echo $$ > \"$0\"; {script}")]).arg(pid_file);
    Source::command(command)
}

async fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(value) = ready() {
            return value;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened");
}

async fn started(pid_file: &Path) -> u32 {
    until(|| fs::read_to_string(pid_file).ok()?.trim().parse().ok()).await
}

async fn ended(pid: u32) {
    let status = || fs::read_to_string(format!("/proc/{pid}/stat"));
    until(|| status().map_or(true, |status| status.contains(") Z ")).then_some(())).await;
}

#[tokio::test]
async fn streams_of_any_length_come_back() {
    let bench = Bench::new().await;
    for bytes in [vec![], vec![1], random(1, 512 << 10), vec![0; 5 << 20], vec![0; 9 << 20]] {
        let source = Source::reader(Cursor::new(bytes.clone()));
        let backup = bench.backup().tags(vec!["t".into()]).allow_empty(bytes.is_empty());
        let saved = backup.run(&bench.client, source).await.unwrap();
        assert_eq!(
            (saved.snapshot.manifest_size, &saved.snapshot.tags[..]),
            (0, &["t".into()][..])
        );
        assert!(bench.cat(&saved, None).await == bytes);
    }
}

#[tokio::test]
async fn the_cache_does_not_change_where_a_stream_is_cut() {
    let (bench, mut bytes) = (Bench::new().await, random(1, 4 << 20));
    bytes[1 << 20..2 << 20].fill(0);
    for round in 0..4 {
        let mut stored = Vec::new();
        for force in [false, true] {
            let source = Source::reader(Cursor::new(bytes.clone()));
            let saved = bench.backup().force(force).run(&bench.client, source).await.unwrap();
            assert!(bench.cat(&saved, None).await == bytes);
            assert!(force || round == 0 || saved.report.totals.bytes_new < 3 << 20);
            stored.push(bench.client.stats().await.unwrap().store.unwrap().chunks);
        }
        assert_eq!(stored[0], stored[1], "without the cache it found other chunks");
        // Edits in place make new cuts inside known chunks, and an insertion moves those after it.
        for (seed, at) in (round * 100..).zip((0..bytes.len() - 9000).step_by(200_000)) {
            bytes[at..at + 9000].copy_from_slice(&random(seed + 2, 9000));
        }
        bytes.insert(3 << 20, 7);
    }
}

#[tokio::test]
async fn a_stream_restores_as_one_private_file_with_a_harmless_name() {
    let bench = Bench::new().await;
    let long = "é".repeat(2000);
    for (name, file) in
        [("db.sql", "db.sql"), ("../x\n", ".._x_"), ("..", "stream"), (&long, &long[..200])]
    {
        let saved =
            Backup::new(name).run(&bench.client, Source::reader(&b"data"[..])).await.unwrap();
        bench.restore(&saved, &Extract::new()).await;
        let path = bench.path("target").join(file);
        assert_eq!((fs::read(&path).unwrap(), mode(&path)), (b"data".to_vec(), 0o600));
    }
}

#[tokio::test]
async fn a_command_is_saved_only_if_it_exits_with_0() {
    let bench = Bench::new().await;
    let run = async |source| bench.backup().run(&bench.client, source).await;
    let pid = bench.path("pid");
    for script in ["echo half; exit 3", "echo all; exec >&-; sleep 0.1; exit 1", "kill -9 $$"] {
        let result = run(shell(script, &pid)).await;
        assert!(matches!(result, Err(Error::CommandFailed(_))), "{result:?}");
    }
    let missing = run(Source::command(Command::new("/no/such"))).await.unwrap_err();
    assert!(missing.to_string().starts_with("cannot run /no/such"), "{missing}");
    assert!(bench.client.snapshots().await.unwrap().is_empty());
    let saved = run(shell("echo early; (sleep 0.1; echo late) &", &pid)).await.unwrap();
    assert_eq!(bench.cat(&saved, None).await, b"early\nlate\n");
}

#[tokio::test]
async fn a_command_is_ended_when_the_daemon_goes_away() {
    for script in ["exec sleep 1000", "exec >&-; exec sleep 1000", "exec yes"] {
        let bench = Bench::new().await;
        let (backup, pid) = (bench.backup().retry(Retry::times(0)), bench.path("pid"));
        let (result, pid) = tokio::join!(backup.run(&bench.client, shell(script, &pid)), async {
            let pid = started(&pid).await;
            bench.client.clone().close().await.unwrap();
            pid
        });
        assert!(matches!(result, Err(Error::Client(_))), "{result:?}");
        ended(pid).await;
    }
}

#[tokio::test]
async fn a_dropped_backup_leaves_no_snapshot_and_no_child() {
    let bench = Bench::new().await;
    let (backup, pid) = (bench.backup(), bench.path("pid"));
    tokio::select! {
        result = backup.run(&bench.client, shell("echo some; exec sleep 1000", &pid)) => panic!("{result:?}"),
        _ = started(&pid) => {}
    }
    ended(started(&pid).await).await;

    bench.fill();
    for last_name in ["source", "700000", "tiny"] {
        let reached = Arc::new(Notify::new());
        let signal = reached.clone();
        let backup = bench.backup().checkpoint_bytes(100_000).on_event(move |event| {
            if matches!(event, Event::Entry(entry) if entry.path.name() == last_name.as_bytes()) {
                signal.notify_one();
            }
        });
        tokio::select! {
            biased;
            () = reached.notified() => {}
            result = backup.run(&bench.client, Source::paths([&bench.source])) => panic!("{result:?}"),
        }
    }
    assert!(bench.client.snapshots().await.unwrap().is_empty());
    let backup = bench.backup();
    let client = bench.client.clone();
    let source = Source::paths([&bench.source]);
    let saved = tokio::spawn(async move { backup.run(&client, source).await }).await.unwrap();
    bench.assert_restores(&saved.unwrap()).await;
}

#[tokio::test]
async fn a_stream_comes_back_wherever_it_ends_in_a_block_and_however_it_repeats() {
    let bench = Bench::new().await;
    let pattern = random(2, 30_000).repeat(60);
    let around = [(512 << 10) - 1, 512 << 10, (512 << 10) + 1, 3 << 20].map(|len| random(1, len));
    for data in around.into_iter().chain([pattern]) {
        let source = Source::reader(std::io::Cursor::new(data.clone()));
        let saved = bench.backup().run(&bench.client, source).await.unwrap();
        assert!(bench.cat(&saved, None).await == data, "{} bytes", data.len());
    }
}
